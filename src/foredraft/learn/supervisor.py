"""Learning's side of a server: it stores conversations, runs rounds, and publishes the winners.

All of that is done on one thread, so the engine's never waits for a disk.
"""

import logging
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from foredraft.core.errors import ForedraftError, cause_of
from foredraft.engine.config import DecodingConfig
from foredraft.engine.request import Request
from foredraft.engine.runner import Runner
from foredraft.engine.setup import Setup
from foredraft.kernels.choose import choose_devices
from foredraft.learn.folder import LearnFolder
from foredraft.learn.options import LearnConfig
from foredraft.learn.process import TrainerProcess
from foredraft.learn.round import ORDER, VERDICT, Order, Verdict, new_drafter_aux_layers
from foredraft.learn.store import ConversationStore, Served, StoreManifest
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint
from foredraft.methods.checkpoint.learning_record import LearningRecord, Window
from foredraft.methods.checkpoint.provenance import provenance_for
from foredraft.methods.checkpoint.store import save_drafter
from foredraft.targets.source import DeviceConfig
from foredraft.train.statistics import MIN_ANSWERS_FOR_INTERVAL

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_MAX_UNWRITTEN_BYTES = 1 << 29  # that wait for a slow disk. Later conversations are dropped
_WINDOW_REQUESTS = 16
_FIRST_BACK_OFF_SECONDS = 5.0
_MAX_BACK_OFF_SECONDS = 3600.0
_MIN_RATE_SCALE = 1 / 8
_KEPT_VERSIONS = 3  # one that is offered, the live one, and the one to go back to
_MIN_NEW_HELD_OUT = 2  # so that the comparison has some of the traffic that was learnt


class Offer(NamedTuple):
    """A drafter in the folder that the engine has not loaded yet."""

    version: int
    verdict: Verdict


@contextmanager
def supervising(
    config: LearnConfig, folder: LearnFolder, setup: Setup, options: DecodingConfig
) -> Iterator["Supervisor"]:
    """Check that this engine can learn, and claim the folder. Use it before the weights load."""
    if setup.parallel_dims.world.size > 1:
        raise ForedraftError("--learn runs on one rank; drop it, or serve without torchrun")
    if options.nodes == 0:
        raise ForedraftError("--nodes 0 makes no draft tokens; drop it or --learn")
    if options.relaxed_thinking:
        raise ForedraftError(
            "under --relaxed-thinking the text would change as the drafter learns; drop it or "
            "--learn"
        )
    saved = setup.saved
    if saved is not None and not isinstance(saved, DrafterCheckpoint):
        raise ForedraftError(
            f"--learn cannot train {setup.drafter_name}, which is a language model; drop --drafter "
            "to start from nothing"
        )
    device = _trainer_device(config, setup)
    with folder.claimed() as record:
        with folder.reporting_os_errors():
            supervisor = Supervisor(config, folder, record, setup, options, device, saved)
        del saved  # it may hold large tensors
        try:
            yield supervisor
        finally:
            supervisor.close()


class Supervisor:
    """The public methods are for the engine's thread. The attributes may be read from any.

    Attributes:
        files_lock: Held while the folder's drafter is replaced or read. The engine holds it to
            call `taking_offer`, `was_replaced` and `adopt`.
        rounds: How many have ended since the start, by outcome.
    """

    def __init__(
        self,
        config: LearnConfig,
        folder: LearnFolder,
        record: LearningRecord,
        setup: Setup,
        options: DecodingConfig,
        device: DeviceConfig,
        start_from: DrafterCheckpoint | None,
    ) -> None:
        source = setup.source
        self.folder = folder
        self.record = record
        self.aux_layers = start_from.aux_layers if start_from else new_drafter_aux_layers(source)
        manifest = StoreManifest(
            target_fingerprint=source.fingerprint,
            taps=self.aux_layers,
            widths=(source.spec.shape.width, source.spec.end_widths[1]),
        )
        max_bytes = int(1e9 * config.learn_gb)
        self.store = ConversationStore(folder.store, manifest, max_bytes, record.learnt_through)
        self.trainer = TrainerProcess(shares_device=device.device == str(source.device))
        self.files_lock = threading.Lock()
        self.rounds = Counter(dict.fromkeys(("better", "not_better", "failed"), 0))

        self._config = config
        self._target = source.spec.name
        self._device = device
        self._suffix_threshold = options.suffix_threshold if options.suffix else None
        self._start_from = start_from
        self._tasks: queue.Queue[Callable[[], None]] = queue.Queue()
        # Of the conversations among the tasks, so far. Each thread changes only one of them.
        self._queued_bytes = 0
        self._taken_bytes = 0
        self._offer: Offer | None = None
        # How often the engine has overruled the folder, and how often the folder has followed.
        self._num_overruled = 0
        self._num_followed = 0
        self._signature = folder.signature  # of the files as we last left them
        self._kept_versions = deque([record.version], maxlen=_KEPT_VERSIONS)
        self._has_warned_of_size = False
        self._notes: queue.SimpleQueue[tuple[int, str]] = queue.SimpleQueue()
        self._window = Window(requests=record.windows[-1].requests if record.windows else 0)
        self._round_is_due = self._has_enough_for_a_round()
        self._num_failures = 0  # of rounds, in a row
        self._retry_at = 0.0
        self._problem: str | None = None  # the last that was reported, until a write succeeds
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="learn", daemon=True)

    @property
    def has_work(self) -> bool:
        """Whether anything is still to be stored, trained or swapped in."""
        return bool(self._tasks.unfinished_tasks or self._round_is_due or self._offer)

    def start(self, runner: Runner) -> None:
        """Have the engine return the hidden states, and give a new folder its first drafter."""
        runner.collected_aux_layers = self.aux_layers
        start_from = self._start_from
        self._start_from = None  # it may hold large tensors
        if self.folder.has_drafter:
            beginning = f"going on from version {self.record.version}"
        elif start_from:
            with self.folder.reporting_os_errors():
                staging = self.folder.new_round()
                save_drafter(staging, *start_from.write(runner.target), provenance_for(start_from))
                self.folder.keep_version(self.record.version, staging)
                self._switch_to(self.record)
            beginning = f"starting from {start_from.files.name}"
        else:
            beginning = "with no drafter yet"
        log.info(
            "Learning in %s, %s. It stores hidden states, which reveal the text.",
            self.folder.path,
            beginning,
        )
        self._tasks.put(partial(self.folder.keep_version, self.record.version, self.folder.path))
        runner.setup.drafter_name = str(self.folder.path)
        self._thread.start()

    def close(self) -> None:
        """Write what is waiting. A round under way is dropped, and the next start repeats it."""
        if self._thread.is_alive():
            self._tasks.put(self._end_window)
            self._closing.set()
            self._thread.join()
        self.log_notes()

    def add(self, request: Request, version: int, may_store: bool) -> None:
        """Count a finished request, which was served by the drafter of `version`."""
        tokens = request.num_new_tokens - 1
        self._tasks.put(
            partial(self._count, version, tokens, len(request.passes), request.decode_seconds)
        )
        # An answer's first token is never drafted, so one of a single token teaches nothing.
        if may_store and tokens and self._queued_bytes - self._taken_bytes < _MAX_UNWRITTEN_BYTES:
            with self._reporting_problems():  # the copy takes memory
                served = Served.of(request)
                self._queued_bytes += served.num_bytes
                self._tasks.put(partial(self._write, served))

    @property
    def has_offer(self) -> bool:
        """Whether the folder has a better drafter than the engine."""
        return self._offer is not None and self._num_followed == self._num_overruled

    @contextmanager
    def taking_offer(self) -> Iterator[Offer | None]:
        """The offer counts as work until the block has ended."""
        try:
            yield self._offer if self.has_offer else None
        finally:
            self._offer = None

    @property
    def was_replaced(self) -> bool:
        """Whether someone else has changed the folder's drafter."""
        return self.folder.signature != self._signature

    def adopt(self) -> int:
        """The engine has loaded what someone else put in the folder. Returns its version."""
        self._signature = self.folder.signature
        self.record.last_version += 1
        self._num_overruled += 1
        self._tasks.put(partial(self._follow, self.record.last_version, is_in_folder=True))
        return self.record.last_version

    def return_to(self, version: int) -> None:
        """The engine has gone back to this version, or stayed at it, so the folder should too."""
        self._num_overruled += 1
        self._tasks.put(partial(self._follow, version, is_in_folder=False))

    def log_notes(self) -> None:
        """Log what has happened since the last call. A chat's prompt is so never written over."""
        while not self._notes.empty():
            level, text = self._notes.get()
            log.log(level, "%s", text)

    # The supervisor's thread

    def _run(self) -> None:
        try:
            while not (self._closing.is_set() and self._tasks.empty()):
                with self._reporting_problems():
                    self._do_next_task()
                with self._reporting_problems():
                    self._tend_round()
        finally:
            self.trainer.kill()

    def _do_next_task(self) -> None:
        try:
            task = self._tasks.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return
        try:
            task()
        finally:
            self._tasks.task_done()

    @contextmanager
    def _reporting_problems(self) -> Iterator[None]:
        """Serving matters more, so nothing is raised. A lasting problem is reported once."""
        try:
            yield
        except Exception as error:
            if self._problem is None:
                self._problem = cause_of(error)
                note = f"Learning is held up ({self._problem}). Serving goes on."
                self._notes.put((logging.WARNING, note))

    def _write(self, served: Served) -> None:
        self._taken_bytes += served.num_bytes
        self.store.add(served)
        self._problem = None
        self._round_is_due = self._round_is_due or self._has_enough_for_a_round()

    def _count(self, version: int, tokens: int, passes: int, seconds: float) -> None:
        window = self._window
        window.requests += 1
        window.version = version
        window.tokens += tokens
        window.passes += passes
        window.seconds += seconds
        if window.requests % _WINDOW_REQUESTS == 0:
            self._end_window()

    def _end_window(self) -> None:
        window = self._window
        self._window = Window(requests=window.requests)
        if window.passes:
            self.record.add_window(window)
            self.record.write(self.folder.path)

    def _follow(self, version: int, is_in_folder: bool) -> None:
        """Make the engine's drafter the folder's, and drop all that was made from another."""
        try:
            self.trainer.kill()
            with self.files_lock:
                self._offer = None
                self.folder.drop_candidate()
                if is_in_folder:
                    self.folder.keep_version(version, self.folder.path)
                self._switch_to(self.record.model_copy(update={"version": version}))
        finally:
            self._num_followed += 1

    def _switch_to(self, record: LearningRecord) -> None:
        """If the disk is full, the folder and `self.record` stay as they were."""
        self.folder.switch_to(record)
        self.record = record
        self._signature = self.folder.signature
        if record.version in self._kept_versions:
            self._kept_versions.remove(record.version)
        self._kept_versions.append(record.version)
        self.folder.drop_versions(but=self._kept_versions)

    # Rounds

    def _has_enough_for_a_round(self) -> bool:
        store = self.store
        num_held_out = sum(entry.held_out for entry in store.entries)
        if num_held_out < MIN_ANSWERS_FOR_INTERVAL:
            if store.has_evicted and not self._has_warned_of_size:
                self._has_warned_of_size = True
                note = "The store holds too few conversations to learn from; raise --learn-gb."
                self._notes.put((logging.WARNING, note))
            return False
        new = [entry for entry in store.entries if entry.serial > self.record.learnt_through]
        num_to_train = sum(not entry.held_out for entry in new)
        if not num_to_train:
            return False
        if store.fill_recent_part(new):  # waiting for more would only lose these
            return True
        num_new_held_out = len(new) - num_to_train
        return num_to_train >= self._config.learn_after and num_new_held_out >= _MIN_NEW_HELD_OUT

    def _tend_round(self) -> None:
        try:
            ended = self.trainer.poll()
            if ended and ended.failure:
                self._back_off(ended.failure)
            elif ended:
                self._conclude_round()
            elif self._may_start_round():
                self._start_round()
        except (OSError, ForedraftError) as error:
            self._back_off(cause_of(error))

    def _may_start_round(self) -> bool:
        if not self._round_is_due or self.trainer.exists or self._closing.is_set():
            return False
        # The round should have the conversations that are waiting, and start from the live drafter.
        if not self._tasks.empty() or self._offer:
            return False
        return self.trainer.may_run and time.monotonic() >= self._retry_at

    def _start_round(self) -> None:
        record = self.record
        order = Order(
            target=self._target,
            device=self._device,
            store=self.folder.store,
            live=self.folder.path,
            candidate=self.folder.candidate,
            suffix_threshold=self._suffix_threshold,
            learnt_through=record.learnt_through,
            learning_rate=self._config.learn_rate,
            rate_scale=record.rate_scale,
            seed=record.learnt_through + self._num_failures,
        )
        folder = self.folder.new_round()
        (folder / ORDER).write_text(order.model_dump_json(), encoding="utf-8")
        self.trainer.start(folder)

    def _conclude_round(self) -> None:
        verdict = Verdict.model_validate_json((self.folder.round / VERDICT).read_bytes())
        with self.files_lock:
            if self._num_followed != self._num_overruled:  # it is against a drafter that is gone
                return
            record = self.record.model_copy()
            record.learnt_tokens += verdict.learnt_tokens
            record.learnt_through = verdict.learnt_through
            if verdict.is_better:
                self._publish(verdict, record)
            else:
                self._pass_over(verdict, record)
        self._num_failures = 0
        self.rounds["better" if verdict.is_better else "not_better"] += 1
        self._round_is_due = self._has_enough_for_a_round()

    def _publish(self, verdict: Verdict, record: LearningRecord) -> None:
        record.last_version += 1
        record.version = record.last_version
        record.rate_scale = min(1.0, 2 * record.rate_scale)
        self.folder.keep_version(record.version, self.folder.round)
        self._switch_to(record)
        self._offer = Offer(record.version, verdict)
        self.folder.drop_candidate()

    def _pass_over(self, verdict: Verdict, record: LearningRecord) -> None:
        """Small gains add up in the candidate. One that has lost ground is dropped."""
        if verdict.after >= verdict.before or not self.folder.has_drafter:
            self.folder.keep_candidate(self.folder.round)
        else:
            self.folder.drop_candidate()
            record.rate_scale = max(_MIN_RATE_SCALE, record.rate_scale / 2)
        record.write(self.folder.path)
        self.record = record
        note = (
            f"A candidate drafter is not clearly better: its acceptance length is "
            f"{verdict.after:.2f} against {verdict.before:.2f}, on {verdict.held_out} held-out "
            "conversations."
        )
        self._notes.put((logging.INFO, note))

    def _back_off(self, cause: str) -> None:
        doublings = min(self._num_failures, 16)
        seconds = min(_FIRST_BACK_OFF_SECONDS * 2**doublings, _MAX_BACK_OFF_SECONDS)
        self._num_failures += 1
        self._retry_at = time.monotonic() + seconds
        self.rounds["failed"] += 1
        note = f"The trainer failed ({cause}). Serving goes on, and it restarts in {seconds:.0f} s."
        self._notes.put((logging.WARNING, note))


def _trainer_device(config: LearnConfig, setup: Setup) -> DeviceConfig:
    """The target's settings, on the device that the trainer is to use."""
    settings = setup.engine_config.model_dump(include=set(DeviceConfig.model_fields))
    device = setup.source.device
    if config.learn_device:
        device = choose_devices(config.learn_device)[0]
    if device.type != setup.source.device.type:
        settings["kernels"] = "auto"
    return DeviceConfig.parse(settings | {"device": str(device)})
