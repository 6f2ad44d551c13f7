"""Which conversations make each step, and this rank's batches of them.

A step's conversations follow from the seed and the step's size alone. Only their division depends
on the number of ranks and passes.
"""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from foredraft.core.sampling import derive_seed
from foredraft.core.span import HiddenStates
from foredraft.data.features.feature_set import FeatureSet
from foredraft.data.features.samples import Conversation, FeatureSource, Sample, filler, pack
from foredraft.datagen.answer_generator import reading_request
from foredraft.distributed.group import Group
from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.engine.core import EngineCore, run_to_completion
from foredraft.nn.batch import Batch
from foredraft.targets.interface import Target

_REPLAYED_ROWS = 2048


class Step(NamedTuple):
    batches: list[Batch]
    tokens: int  # over all ranks
    epoch: int  # with the cursor, where the next step starts
    cursor: int


class Online:
    """Features from the target, as they are needed."""

    def __init__(self, target: Target, aux_layers: tuple[int, ...]) -> None:
        self._core = EngineCore.without_drafter(target, batch_size=1, aux_layers=aux_layers)

    def fetch(self, wanted: Iterable[Conversation]) -> Generator[Sample, None, None]:
        for conversation in wanted:
            request = reading_request(conversation, None)
            run_to_completion(self._core, [request])
            assert request.hidden_states
            yield Sample(conversation, HiddenStates.join(request.hidden_states))


@dataclass
class Shared:
    """One member fetches for a team, so that a failure is the same for all."""

    source: FeatureSource
    group: Group

    def fetch(self, wanted: Iterable[Conversation]) -> Generator[Sample | None, None, None]:
        with closing(self.source.fetch(wanted)) as samples:
            for sample in samples if self.group.is_first_rank else (None for _ in wanted):
                yield self.group.broadcast(sample)


@dataclass
class BatchLoader:
    stored: FeatureSet
    source: FeatureSource
    aux_layers: int
    ranks: ParallelDims
    device: torch.device

    def steps(
        self, seed: int, tokens: int, passes: int, epoch: int, cursor: int
    ) -> Generator[Step, None, None]:
        replicas, context = self.ranks.drafter_data_parallel, self.ranks.context_parallel

        def divided() -> Iterator[tuple[list[list[int]], int, int, int]]:
            for group, *place in self._groups(seed, tokens, epoch, cursor):
                count = min(passes, -(-len(group) // replicas.size)) * replicas.size
                own = self._divide(group, count)[replicas.rank :: replicas.size]
                yield own, int(self.stored.lengths[group].sum()), place[0], place[1]

        ahead, steps = itertools.tee(divided())
        indices = (index for own, *_ in ahead for part in own for index in part)
        with closing(self.source.fetch(map(self.stored.conversation, indices))) as samples:
            for own, size, *place in steps:
                parts = [self._padded(itertools.islice(samples, len(part))) for part in own]
                noise = derive_seed(seed, place[0] * len(self.stored.training) + place[1])
                yield Step([pack(p, self.device, noise, context) for p in parts], size, *place)

    def held_out(self) -> Iterator[Batch]:
        """This replica's share, each batch whole."""
        replicas = self.ranks.drafter_data_parallel
        return self.batches(self.stored.held_out[replicas.rank :: replicas.size], _REPLAYED_ROWS)

    def batches(self, indices: Iterable[int], rows: int) -> Generator[Batch, None, None]:
        held: list[Sample] = []
        with closing(self.source.fetch(map(self.stored.conversation, indices))) as samples:
            for sample in filter(None, samples):
                held.append(sample)
                if sum(len(each.features) for each in held) >= rows:
                    yield pack(held, self.device)
                    held = []
        if held:
            yield pack(held, self.device)

    def _groups(
        self, seed: int, tokens: int, first_epoch: int, cursor: int
    ) -> Iterator[tuple[list[int], int, int]]:
        """A group is closed by the conversation that brings it to `tokens`."""
        for epoch in itertools.count(first_epoch):
            order = np.random.default_rng([seed, epoch]).permutation(self.stored.training)
            rows = np.concatenate([[0], np.cumsum(self.stored.lengths[order] - 1, dtype=np.int64)])
            while cursor < len(order):
                end = min(len(order), int(np.searchsorted(rows, rows[cursor] + tokens)))
                group, cursor = order[cursor:end].tolist(), end
                yield (group, epoch, cursor) if cursor < len(order) else (group, epoch + 1, 0)
            cursor = 0

    def _divide(self, group: Sequence[int], count: int) -> list[list[int]]:
        """The longest first, each to the part that has least."""
        parts, sizes = [list[int]() for _ in range(count)], [0] * count
        for index in sorted(group, key=lambda index: -self.stored.lengths[index]):
            least = sizes.index(min(sizes))
            parts[least].append(index)
            sizes[least] += int(self.stored.lengths[index])
        return parts

    def _padded(self, samples: Iterable[Sample | None]) -> list[Sample]:
        """Every member of the context team needs a row."""
        kept, (tap, final) = list(filter(None, samples)), self.stored.manifest.widths
        missing = self.ranks.context_parallel.size - sum(len(each.features) for each in kept)
        return [*kept, filler(missing, self.aux_layers * tap, final)] if missing > 0 else kept
