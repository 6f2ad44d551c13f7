"""Which conversations make each optimiser step, and this rank's micro-batches of them.

A step's conversations follow from the seed and the step's size alone. Only their division depends
on the number of ranks and micro-batches.
"""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from foredraft.core.sampling import derive_seed
from foredraft.data.features.samples import Conversation, FeatureSource, Sample, filler, pack
from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.nn.batch import Batch

EVAL_BATCH_TOKENS = 2048


class _Widths(Protocol):
    @property
    def widths(self) -> tuple[int, int]:
        """Of one aux hidden state, and of the final state."""


class Conversations(Protocol):
    """What the loader needs of a feature set, or of the conversations that a server has stored."""

    lengths: np.ndarray  # in tokens, by index
    training: np.ndarray  # the indices of one epoch
    held_out: np.ndarray

    @property
    def manifest(self) -> _Widths: ...

    def conversation(self, index: int) -> Conversation: ...


class Position(NamedTuple):
    """A place in the shuffled training data."""

    epoch: int
    cursor: int  # conversations used in this epoch


class Step(NamedTuple):
    """This rank's data for one optimiser step."""

    batches: list[Batch]
    num_tokens: int  # over all ranks
    next_position: Position


class _Assignment(NamedTuple):
    """A `Step` before its hidden states are fetched."""

    micro_batches: list[list[int]]  # each has the indices of its conversations
    num_tokens: int
    next_position: Position


@dataclass
class BatchLoader:
    """Packs conversations and their hidden states into batches on `device`."""

    conversations: Conversations
    hidden_states: FeatureSource
    num_aux_layers: int
    parallel_dims: ParallelDims
    device: torch.device

    def steps(
        self, seed: int, batch_tokens: int, accumulate: int, start: Position
    ) -> Generator[Step, None, None]:
        """Steps without end, each of about `batch_tokens` over all ranks.

        A step has up to `accumulate` micro-batches, and the same number on every rank.
        """
        # One fetch runs through all steps, so that the source can read ahead of the training.
        assignments, ahead = itertools.tee(self._assign(seed, batch_tokens, accumulate, start))
        indices = (
            index
            for assignment in ahead
            for micro_batch in assignment.micro_batches
            for index in micro_batch
        )
        context_parallel = self.parallel_dims.context_parallel
        with closing(self._fetch(indices)) as samples:
            for assignment in assignments:
                epoch, cursor = assignment.next_position
                step_seed = derive_seed(seed, epoch * len(self.conversations.training) + cursor)
                batches = []
                for micro_batch in assignment.micro_batches:
                    fetched = self._padded(itertools.islice(samples, len(micro_batch)))
                    batches.append(pack(fetched, self.device, step_seed, context_parallel))
                yield Step(batches, assignment.num_tokens, assignment.next_position)

    def held_out(self) -> Iterator[Batch]:
        """This data-parallel rank's share of the held-out conversations."""
        group = self.parallel_dims.drafter_data_parallel
        own = self.conversations.held_out[group.rank :: group.size]
        return self.batches(own, EVAL_BATCH_TOKENS)

    def batches(self, indices: Iterable[int], batch_tokens: int) -> Generator[Batch, None, None]:
        """These conversations in order, in batches that are not split over any ranks."""
        pending: list[Sample] = []
        with closing(self._fetch(indices)) as samples:
            for sample in samples:
                if sample is None:
                    continue
                pending.append(sample)
                if _num_tokens(pending) >= batch_tokens:
                    yield pack(pending, self.device)
                    pending = []
        if pending:
            yield pack(pending, self.device)

    def _fetch(self, indices: Iterable[int]) -> Generator[Sample | None, None, None]:
        return self.hidden_states.fetch(map(self.conversations.conversation, indices))

    def _assign(
        self, seed: int, batch_tokens: int, accumulate: int, start: Position
    ) -> Iterator[_Assignment]:
        """Divide each step's conversations into micro-batches, and keep this rank's."""
        group = self.parallel_dims.drafter_data_parallel
        for indices, next_position in self._global_batches(seed, batch_tokens, start):
            per_rank = min(accumulate, math.ceil(len(indices) / group.size))
            micro_batches = self._balance(indices, per_rank * group.size)
            yield _Assignment(
                micro_batches=micro_batches[group.rank :: group.size],
                num_tokens=int(self.conversations.lengths[indices].sum()),
                next_position=next_position,
            )

    def _global_batches(
        self, seed: int, batch_tokens: int, start: Position
    ) -> Iterator[tuple[list[int], Position]]:
        """Each step's conversations over all ranks, and where the next step starts.

        A step ends with the conversation that brings it to `batch_tokens`, or with its epoch.
        """
        cursor = start.cursor
        for epoch in itertools.count(start.epoch):
            order = np.random.default_rng([seed, epoch]).permutation(self.conversations.training)
            sizes = self.conversations.lengths[order] - 1  # a last token has no hidden states
            offsets = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
            while cursor < len(order):
                end = int(np.searchsorted(offsets, offsets[cursor] + batch_tokens))
                next_position = Position(epoch, end) if end < len(order) else Position(epoch + 1, 0)
                yield order[cursor:end].tolist(), next_position
                cursor = end
            cursor = 0

    def _balance(self, indices: Sequence[int], num_parts: int) -> list[list[int]]:
        """Parts of about equal size: the longest conversation first, each to the smallest part."""
        lengths = self.conversations.lengths
        parts: list[list[int]] = [[] for _ in range(num_parts)]
        sizes = [0] * num_parts
        for index in sorted(indices, key=lambda index: -lengths[index]):
            smallest = sizes.index(min(sizes))
            parts[smallest].append(index)
            sizes[smallest] += int(lengths[index])
        return parts

    def _padded(self, samples: Iterable[Sample | None]) -> list[Sample]:
        """The fetched samples, with filler until each context-parallel rank has a token."""
        fetched = [sample for sample in samples if sample is not None]
        missing = self.parallel_dims.context_parallel.size - _num_tokens(fetched)
        if missing > 0:
            aux_width, final_width = self.conversations.manifest.widths
            fetched.append(filler(missing, self.num_aux_layers * aux_width, final_width))
        return fetched


def _num_tokens(samples: Iterable[Sample]) -> int:
    return sum(len(sample.features) for sample in samples)
