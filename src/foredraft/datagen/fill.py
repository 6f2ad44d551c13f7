"""Filling a feature set. Each row is stored once, however often the process is killed."""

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
from foredraft.datagen.answer_generator import AnswerGenerator, Written
from foredraft.datagen.clock import Clock, SaveSchedule
from foredraft.datagen.server_answers import ServerAnswers
from foredraft.datagen.storage.stored_records import Origins
from foredraft.datagen.tasks import Task, Tasks
from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.targets.interface import Target

log = logging.getLogger(__name__)


class _Shards:
    """The two that one rank has open."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.bytes = self.rows = self.answer_tokens = 0
        self._folder, self._storage = folder, manifest.storage or "float32"
        self._stamp = manifest.stamp
        self._open: dict[str, ShardWriter] = {}

    def add(self, row: Written) -> None:
        split, origin = HELD_OUT if row.task.held_out else TRAINING, row.task.origin
        if split not in self._open:
            # Held-out features keep every bit, so that their replay is exactly decoding.
            storage = "float32" if row.task.held_out else self._storage
            self._open[split] = ShardWriter(self._folder, split, storage, origin, self._stamp)
        shard = self._open.pop(split)  # so that half a row is never finished
        self.bytes -= shard.size
        try:
            for conversation, features in row.results:
                shard.add(conversation, features, origin)
                self.answer_tokens += sum(conversation.mask)
        except BaseException:
            shard.discard()
            raise
        self._open[split], self.bytes, self.rows = shard, self.bytes + shard.size, self.rows + 1
        if shard.full:
            self.finish()

    def finish(self) -> None:
        while self._open:
            shard = self._open.popitem()[1]
            try:
                shard.finish()
            except OSError:
                shard.discard()
                raise


@dataclass
class Filling:
    folder: Path
    manifest: Manifest
    tasks: Tasks
    target: Target | None
    server: Server | None
    ranks: ParallelDims
    clock: Clock

    def run(
        self, done: Origins, limit: int | None, expected: int | None, until: float | None
    ) -> None:
        """Until `limit` rows are stored, the rows run out, or the clock reads `until`.

        `done` has the sorted origins of the rows that are stored already.
        """
        ranks, manifest = self.ranks, self.manifest
        held, budget = stored_bytes(self.folder), self.tasks.options.disk_gb
        room = (1e9 * budget if budget else (shutil.disk_usage(self.folder).free + held) / 2) - held
        manifest.complete = False
        ranks.run_on_first_rank(
            lambda: manifest.write(self.folder)
        )  # no shard may appear before this
        if len(done):
            log.info("Going on from %d rows that are stored already.", len(done))
        try:
            with ExitStack() as stack:
                shards = _Shards(self.folder, manifest)
                stop = stack.enter_context(deferred_signals())
                stack.callback(self._save, shards)
                pending = stack.enter_context(closing(self._pending(limit, done)))
                left = expected and max(1, (expected - len(done)) // ranks.data_parallel.size)
                for _ in self._write(pending, shards, left, until, room):
                    if number := max(ranks.tensor_parallel.all_gather_object(stop.number)):
                        raise Stopped(number)
        except OSError as error:
            raise ForedraftError(
                f"cannot store features in {self.folder} ({error.strerror}); "
                "free some space there, and run the same command to go on"
            ) from None
        skipped = sum(ranks.data_parallel.all_gather_object(self.tasks.skipped), Counter[str]())
        ranks.world.all_gather_object(None)
        stored = FeatureSet(self.folder, manifest)
        skipped += Counter(repeated=stored.written - len(stored.lengths))
        manifest.conversations, manifest.tokens = len(stored.lengths), int(stored.lengths.sum())
        manifest.skipped, manifest.complete = ranks.world.broadcast(dict(skipped)), True
        manifest.content_digest = stored.content_digest
        manifest.seconds = self.clock.now()
        ranks.run_on_first_rank(lambda: manifest.write(self.folder))

    def _pending(self, limit: int | None, done: Origins) -> Generator[Task, None, None]:
        pending, group = self.tasks.pending(limit, done), self.ranks.tensor_parallel
        if self.server is None:
            yield from pending
            return
        with closing(ServerAnswers(self.server, self.tasks).answered(pending)) as answered:
            while task := group.broadcast(next(answered, None) if group.is_first_rank else None):
                yield task

    def _write(
        self,
        pending: Iterator[Task],
        shards: _Shards,
        rows: int | None,
        until: float | None,
        room: float,
    ) -> Iterator[None]:
        """Yields between passes, where it is safe to stop. `room` is in bytes, for all ranks."""
        manifest, group, start = self.manifest, self.ranks.tensor_parallel, self.clock.now()
        writer = AnswerGenerator(self.target, manifest.taps, bool(manifest.storage), self.tasks)
        allowed = group.broadcast(math.inf if until is None else max(1e-9, until - start))
        saving = SaveSchedule(longest=60)
        with progress_bar("Writing ", self.ranks.world.is_first_rank) as show:
            for passes in itertools.count():
                # Only a timed run stops for space: any other had its size estimated.
                full = until is not None and shards.bytes * self.ranks.data_parallel.size > room
                elapsed, full = group.broadcast((self.clock.now() - start, full))
                if full:
                    log.warning("Features fill the disk space that they may, so writing stops.")
                over = full or (elapsed >= allowed and passes > 0)
                finished = writer.cut_short() if over else writer.step(pending, elapsed, allowed)
                for row in (finished or ()) if group.is_first_rank else ():
                    shards.add(row)
                if over or finished is None:
                    return
                if saving.due:
                    with saving:
                        self._save(shards)
                note = f"{shards.rows:,} rows, {shards.answer_tokens:,} answer tokens"
                show(max(elapsed / allowed, shards.rows / (rows or math.inf)), note)
                yield

    def _save(self, shards: _Shards) -> None:
        shards.finish()
        if self.ranks.world.is_first_rank:
            self.manifest.seconds = self.clock.now()
            self.manifest.write(self.folder)
