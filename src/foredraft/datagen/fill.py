"""Filling a feature set. Each record is stored once, however often the process is killed."""

import itertools
import logging
import math
import shutil
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from foredraft.core.errors import ForedraftError
from foredraft.core.progress import progress_bar
from foredraft.core.stop import Stopped, deferred_signals
from foredraft.data.features.feature_set import FeatureSet, Manifest, stored_bytes
from foredraft.data.features.shards import HELD_OUT, TRAINING, ShardWriter
from foredraft.data.remote import Server
from foredraft.datagen.answer_generator import AnswerGenerator, RecordJob
from foredraft.datagen.clock import Clock, SaveSchedule
from foredraft.datagen.server_answers import ServerAnswers
from foredraft.datagen.storage.partial_answers import (
    PartialAnswers,
    remove_partial_answers,
    save_partial_answers,
)
from foredraft.datagen.tasks import Origins, Task, Tasks
from foredraft.datagen.write_batch import WriteBatch
from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.targets.interface import Target

log = logging.getLogger(__name__)

_LONGEST_SAVE_INTERVAL = 60  # seconds


class _Shards:
    """One rank's open shards, at most one for each split, and the totals of what it added."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.num_bytes = 0
        self.num_records = 0
        self.num_answer_tokens = 0
        self._folder = folder
        self._storage = manifest.storage or "float32"
        self._stamp = manifest.stamp
        self._open: dict[str, ShardWriter] = {}

    def add(self, job: RecordJob) -> None:
        """Add all of a record's conversations to one shard, or on an error discard that shard."""
        origin = job.task.origin
        split = HELD_OUT if job.task.held_out else TRAINING
        # It is out of `_open` meanwhile, so that `finish` never stores half a record.
        shard = self._open.pop(split, None)
        if shard is None:
            # Held-out states keep every bit, so that their replay is exactly decoding.
            storage = "float32" if job.task.held_out else self._storage
            shard = ShardWriter(self._folder, split, storage, origin, self._stamp)
        size_before = shard.size
        try:
            for conversation, states in job.results:
                shard.add(conversation, states, origin)
                self.num_answer_tokens += sum(conversation.mask)
        except BaseException:
            shard.discard()
            raise
        self._open[split] = shard
        self.num_bytes += shard.size - size_before
        self.num_records += 1
        if shard.full:
            self.finish()

    def finish(self) -> None:
        """Close the open shards, which makes them visible."""
        while self._open:
            _, shard = self._open.popitem()
            try:
                shard.finish()
            except OSError:
                shard.discard()
                raise


@dataclass
class FeatureSetWriter:
    """Generates this rank's records and stores them in a feature set. Every rank runs one.

    Each copy of the target has its own records. The ranks of a tensor-parallel group take the
    same steps, so their first rank makes each choice that depends on time, and writes the shards.
    """

    folder: Path
    manifest: Manifest
    tasks: Tasks
    target: Target | None
    server: Server | None  # that answers in the target's place
    batch: WriteBatch
    ranks: ParallelDims
    clock: Clock

    def run(
        self,
        done: Origins,
        resumable: PartialAnswers,
        limit: int | None,
        expected: int | None,
        until: float | None,
    ) -> None:
        """Write until `limit` records are stored, the data ends, or the clock reads `until`.

        `done` has the origins of the records that are stored already, and `resumable` the answers
        that a stop left. `expected` is the number of records in the end, for the progress bar.
        """
        room = self._disk_room()
        self.manifest.complete = False
        self._write_manifest()  # no shard may appear before this
        if len(done):
            log.info("Going on from %d rows that are stored already.", len(done))
        if resumable:
            log.info("Going on with %s under way.", _counted(len(resumable), "answer"))
        own_records = None
        if expected:
            own_records = max(1, (expected - len(done)) // self.ranks.data_parallel.size)
        try:
            with ExitStack() as stack:
                shards = _Shards(self.folder, self.manifest)
                stop = stack.enter_context(deferred_signals())
                stack.callback(self._save, shards)
                pending = stack.enter_context(closing(self._pending(limit, done)))
                keeps_states = self.manifest.storage is not None
                generator = AnswerGenerator(
                    self.target, self.manifest.taps, keeps_states, self.tasks, self.batch, resumable
                )
                for _ in self._steps(generator, pending, shards, own_records, until, room):
                    signal_number = max(self.ranks.tensor_parallel.all_gather_object(stop.number))
                    if signal_number:
                        saved = self._keep_partial_answers(
                            generator, len(done) + shards.num_records
                        )
                        raise Stopped(signal_number, saved)
                generator.close()
        except OSError as error:
            raise ForedraftError(
                f"cannot store features in {self.folder} ({error.strerror}); "
                "free some space there, and run the same command to go on"
            ) from None
        self._complete_manifest()

    def _disk_room(self) -> float:
        """The bytes that all ranks may add: up to --disk-gb, or to half of the available space."""
        stored = stored_bytes(self.folder)
        if self.tasks.options.disk_gb:
            budget = 1e9 * self.tasks.options.disk_gb
        else:
            budget = (shutil.disk_usage(self.folder).free + stored) / 2
        return budget - stored

    def _pending(self, limit: int | None, done: Origins) -> Generator[Task, None, None]:
        """This rank's tasks. With a server, one rank of the group asks it and tells the others."""
        pending = self.tasks.pending(limit, done)
        if self.server is None:
            yield from pending
            return
        group = self.ranks.tensor_parallel
        with closing(ServerAnswers(self.server, self.tasks).answered(pending)) as answered:
            while True:
                task = next(answered, None) if group.is_first_rank else None
                task = group.broadcast(task)
                if task is None:
                    return
                yield task

    def _steps(
        self,
        generator: AnswerGenerator,
        pending: Iterator[Task],
        shards: _Shards,
        expected: int | None,
        until: float | None,
        room: float,
    ) -> Iterator[None]:
        """Generate and store. It yields after each step, where it is safe to stop."""
        group = self.ranks.tensor_parallel
        start = self.clock.now()
        allowed = group.broadcast(math.inf if until is None else max(1e-9, until - start))
        schedule = SaveSchedule(longest=_LONGEST_SAVE_INTERVAL)
        with progress_bar("Writing ", self.ranks.world.is_first_rank) as show:
            for step in itertools.count():
                # Only a timed run stops for space: any other had its size estimated.
                all_ranks_bytes = shards.num_bytes * self.ranks.data_parallel.size
                disk_full = until is not None and all_ranks_bytes > room
                elapsed, disk_full = group.broadcast((self.clock.now() - start, disk_full))
                if disk_full:
                    log.warning("Features fill the disk space that they may, so writing stops.")
                if disk_full or (elapsed >= allowed and step > 0):
                    self._store(generator.cut_short(), shards)
                    return
                finished = generator.step(pending, elapsed, allowed)
                if finished is None:
                    return
                self._store(finished, shards)
                if schedule.due:
                    with schedule:
                        self._save(shards)
                share_of_records = shards.num_records / expected if expected else 0.0
                note = f"{shards.num_records:,} rows, {shards.num_answer_tokens:,} answer tokens"
                show(max(elapsed / allowed, share_of_records), note)
                yield

    def _store(self, jobs: list[RecordJob], shards: _Shards) -> None:
        if self.ranks.tensor_parallel.is_first_rank:
            for job in jobs:
                shards.add(job)

    def _keep_partial_answers(self, generator: AnswerGenerator, num_records: int) -> str:
        """Save the answers under way. Returns what a stop leaves, in words that follow "with"."""
        answers = generator.partial_answers()
        if answers and self.ranks.tensor_parallel.is_first_rank:
            save_partial_answers(self.folder, self.ranks.data_parallel.rank, self.manifest, answers)
        if self.ranks.world.size > 1:  # the ranks stop in their own time, so there is no total
            return "this rank's rows and answers under way saved"
        rows = _counted(num_records, "row")
        if not answers:
            return f"{rows} saved" if num_records else "nothing written yet"
        num_tokens = sum(len(tokens) for tokens in answers.values())
        under_way = (
            f"{_counted(len(answers), 'answer')} under way ({_counted(num_tokens, 'token')})"
        )
        return f"{rows} and {under_way} saved"

    def _save(self, shards: _Shards) -> None:
        """Make the work so far survive a kill. Each rank does so at times of its own."""
        shards.finish()
        if self.ranks.world.is_first_rank:
            self.manifest.seconds = self.clock.now()
            self.manifest.write(self.folder)

    def _complete_manifest(self) -> None:
        """Record the totals of all ranks' shards."""
        each_rank_skipped = self.ranks.data_parallel.all_gather_object(self.tasks.skipped)
        skipped = sum(each_rank_skipped, Counter[str]())
        self.ranks.world.all_gather_object(None)  # a barrier: every rank's shards are now visible
        manifest = self.manifest
        stored = FeatureSet(self.folder, manifest)
        skipped += Counter(repeated=stored.written - len(stored.lengths))
        manifest.conversations = len(stored.lengths)
        manifest.tokens = int(stored.lengths.sum())
        manifest.skipped = self.ranks.world.broadcast(dict(skipped))
        manifest.complete = True
        manifest.content_digest = stored.content_digest
        manifest.seconds = self.clock.now()
        self._write_manifest()
        self.ranks.run_on_first_rank(lambda: remove_partial_answers(self.folder))

    def _write_manifest(self) -> None:
        self.ranks.run_on_first_rank(lambda: self.manifest.write(self.folder))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
