"""The drafter that an engine is serving with, and swapping it between two steps."""

import logging
from bisect import bisect_right
from collections import Counter, deque
from contextlib import nullcontext, suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.span import HiddenStates
from foredraft.engine.config import DecodingConfig
from foredraft.engine.core import EngineCore
from foredraft.engine.data_parallel import DataParallelEngine
from foredraft.engine.request import Request
from foredraft.engine.runner import Runner
from foredraft.learn.probation import Probation
from foredraft.learn.supervisor import Supervisor
from foredraft.methods.base import Drafter
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.methods.registry import LOOKUP_NAME
from foredraft.train.statistics import acceptance_length

log = logging.getLogger(__name__)

_RECENT_REQUESTS = 64
# A step's hidden states are a view, which keeps those of its whole batch in memory.
_MAX_STATE_PARTS = 64


class _Start(NamedTuple):
    """How things stood when a request entered the engine."""

    num_swaps: int
    load: int  # requests in the engine, with this one


class _Previous(NamedTuple):
    """What to go back to. It stays loaded during probation, since its files may be gone."""

    drafter: Drafter | None
    version: int


class LiveDrafter:
    """Follows an engine's requests, and swaps its drafter when there is reason to.

    The reasons are that `supervisor` has a better one, that a reload was asked for, and that live
    acceptance has fallen since the last swap. Its methods are for the engine's thread.
    """

    def __init__(
        self, runner: Runner, options: DecodingConfig, supervisor: Supervisor | None = None
    ) -> None:
        self.supervisor = supervisor
        self.version = supervisor.record.version if supervisor else 0
        self.swaps = Counter(dict.fromkeys(("learnt", "reloaded", "went_back"), 0))  # by reason
        self.acceptance_length = 0.0  # of the last requests
        self._runner = runner
        self._options = options
        self._started: dict[Request, _Start] = {}
        self._recent: deque[tuple[int, int]] = deque(maxlen=_RECENT_REQUESTS)
        self._probation = Probation()
        self._previous: _Previous | None = None
        self._fall: tuple[float, float] | None = None  # the acceptance lengths before and after

    def begin(self, request: Request) -> None:
        """Call it before the request is added to the core."""
        if self.supervisor:
            request.hidden_states = []
            if not self._started:
                self.supervisor.trainer.set_busy(True)
        self._started[request] = _Start(self.swaps.total(), len(self._started) + 1)

    def end(self, request: Request, may_store: bool = True) -> None:
        """Call it when the request has left the core, finished or not."""
        if request not in self._started:
            return
        load = len(self._started)
        start = self._started.pop(request)
        _compact_states(request, max_parts=1)  # the prefix cache keeps them
        is_finished = request.finish_reason is not None and not request.failure
        if is_finished and request.passes:
            self._count(request, start._replace(load=max(load, start.load)))
        if self.supervisor and is_finished:
            self.supervisor.add(request, self.version, may_store)
        if self.supervisor and not self._started:
            self.supervisor.trainer.set_busy(False)

    def between_steps(self, core: EngineCore | DataParallelEngine) -> None:
        """Make any swap that is due. If it fails, the old drafter goes on."""
        if self._fall:
            self._go_back(core, *self._fall)
        elif not self._probation.is_on:
            self._previous = None
        if self.supervisor is None:
            return
        self.supervisor.log_notes()
        for request in self._started:
            _compact_states(request, _MAX_STATE_PARTS)
        if self.supervisor.has_offer and self.supervisor.files_lock.acquire(blocking=False):
            try:
                self._take_offer(core, self.supervisor)
            finally:
                self.supervisor.files_lock.release()

    def reload(self, core: EngineCore | DataParallelEngine) -> None:
        """Read `--drafter` again and swap it in. Under `--learn`, that is learning's folder."""
        name = self._runner.setup.drafter_name
        supervisor = self.supervisor
        with supervisor.files_lock if supervisor else nullcontext():
            if supervisor and not supervisor.was_replaced:
                log.info("The drafter in %s has not changed, so it is not reloaded.", name)
            elif self._swap_in(core, name, "reloaded"):
                self.version = supervisor.adopt() if supervisor else self.swaps["reloaded"]
                log.info("Drafter version %d is live, reloaded from %s.", self.version, name)

    def _count(self, request: Request, start: _Start) -> None:
        counts = (request.num_new_tokens - 1, len(request.passes))
        self._recent.append(counts)
        self.acceptance_length = acceptance_length(self._recent)
        if start.num_swaps == self.swaps.total():  # one drafter served all of it
            self._fall = self._probation.add(*counts, start.load) or self._fall

    def _take_offer(self, core: EngineCore | DataParallelEngine, supervisor: Supervisor) -> None:
        with supervisor.taking_offer() as offer:
            if offer is None:
                return
            if not self._swap_in(core, supervisor.folder.path, "learnt"):
                supervisor.return_to(self.version)
                return
            self.version = offer.version
        log.info(
            "Drafter version %d is live: its acceptance length is %.2f against %.2f, on %d "
            "held-out conversations.",
            offer.version,
            offer.verdict.after,
            offer.verdict.before,
            offer.verdict.held_out,
        )

    def _swap_in(
        self, core: EngineCore | DataParallelEngine, name: str | Path | None, reason: str
    ) -> bool:
        previous = _Previous(self._runner.drafter, self.version)
        try:
            if not isinstance(core, EngineCore) or self._runner.setup.parallel_dims.world.size > 1:
                raise ForedraftError("the server has several ranks; restart it")
            self._runner.swap_drafter(self._load(name), core, self._options)
        except Exception as error:  # any file may be there, and memory may run out
            log.error("The drafter is not swapped, and the old one goes on: %s.", first_line(error))
            return False
        self._previous = previous
        self._fall = None
        self._probation.begin()
        self.swaps[reason] += 1
        return True

    def _load(self, name: str | Path | None) -> Drafter:
        if name is None or name == LOOKUP_NAME:
            raise ForedraftError("there is no drafter with files to read again")
        setup = self._runner.setup
        config = setup.engine_config
        if self.supervisor:
            if not self.supervisor.folder.has_drafter:  # learning moves only those two files
                raise ForedraftError(f"{name} lacks config.json or model.safetensors")
            config = config.model_copy(update={"set": ()})  # its files have those settings
        saved = open_drafter(name, setup.source, config.allow_other_target, config)
        aux_layers = None
        if isinstance(saved, DrafterCheckpoint):
            _check_weights(saved)
            aux_layers = saved.aux_layers
        if self.supervisor and aux_layers != self.supervisor.aux_layers:
            raise ForedraftError(f"{name} now holds a drafter that does not read the stored taps")
        return saved.load(self._runner.target)

    def _go_back(self, core: EngineCore | DataParallelEngine, before: float, after: float) -> None:
        previous = self._previous
        self._previous = None
        self._fall = None
        if previous is None:
            return
        assert isinstance(core, EngineCore)
        try:
            self._runner.swap_drafter(previous.drafter, core, self._options)
        except Exception as error:  # its KV cache has to be allocated again
            log.error("Live acceptance has fallen, and going back failed: %s.", first_line(error))
            return
        log.warning(
            "Drafter version %d is live again: under version %d, the acceptance length fell from "
            "%.2f to %.2f.",
            previous.version,
            self.version,
            before,
            after,
        )
        if self.supervisor:
            self.supervisor.return_to(previous.version)
        self._probation.revert()
        self.version = previous.version
        self.swaps["went_back"] += 1


def _compact_states(request: Request, max_parts: int) -> None:
    """Join a request's own hidden states. Those of a cached prefix stay shared with its source."""
    parts = request.hidden_states
    if parts is None or len(parts) <= max_parts:
        return
    num_shared = bisect_right(list(accumulate(map(len, parts))), request.num_cached_tokens)
    if len(parts) - num_shared > max_parts:
        with suppress(RuntimeError, MemoryError):  # with no memory for a copy, the parts will do
            parts[num_shared:] = [HiddenStates.join(parts[num_shared:])]


def _check_weights(checkpoint: DrafterCheckpoint) -> None:
    """Refuse what a start would let pass, but what would only do harm in a working one's place."""
    name = checkpoint.files.name
    if checkpoint.files.config_only:
        raise ForedraftError(f"drafter {name} has no weights; restore them")
    for key, stored in checkpoint.stored.items():
        if stored.dtype and not stored.read().isfinite().all():
            raise ForedraftError(f"drafter {name} has values in {key} that are not finite")
