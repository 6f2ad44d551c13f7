"""Whole conversations packed end to end for training."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from foredraft.core.sampling import derive_seed
from foredraft.core.span import HiddenStates
from foredraft.distributed.group import SINGLE_RANK, Group


@dataclass(frozen=True)
class Batch:
    """Row indices, and all that says which rows are which, stay on the CPU.

    Under context parallelism each member of `team` has the whole batch, and runs its `own` rows.
    """

    next_tokens: Tensor  # [T]
    features: HiddenStates  # [T], in any precision
    lengths: list[int]  # rows of each conversation; they sum to T
    mask: Tensor  # [T]: whether the row's next token is an answer's. Decoding drafts from these
    seeds: tuple[int, ...] = ()  # one for each conversation
    logits: Tensor | None = None  # [T, V]: the target's, where the features' producer gave them
    group: Group = SINGLE_RANK

    def __len__(self) -> int:
        return len(self.next_tokens)

    @cached_property
    def positions(self) -> Tensor:
        """[T]: each row's place in its conversation."""
        return torch.cat([torch.arange(length) for length in self.lengths])

    @cached_property
    def conversations(self) -> Tensor:
        """[T]: which conversation each row is of."""
        return torch.repeat_interleave(torch.tensor(self.lengths))

    @cached_property
    def scored(self) -> Tensor:
        """[S]: the indices of the scored rows."""
        return self.mask.nonzero()[:, 0]

    @cached_property
    def offsets(self) -> Tensor:
        """[T]: how far each row lies past its answer's first, or -1 if it is not scored."""
        rows = torch.arange(len(self))
        first = self.mask & ((self.positions == 0) | ~self.mask.roll(1))
        return torch.where(self.mask, rows - (rows * first).cummax(0).values, -1)

    @property
    def own(self) -> slice:
        return self.group.shard_slice(len(self))

    def own_of(self, rows: Tensor) -> Tensor:
        """Those of these rows that this member runs.

        If there are none, one stands in and gets no weight, so that all members run the same ops.
        """
        rows = rows[(rows >= self.own.start) & (rows < self.own.stop)]
        return rows if len(rows) else torch.tensor([self.own.start])

    def tokens_after(self, rows: Tensor | slice, step: int) -> Tensor:
        """The token `step` places past each row's next.

        A row that runs off its answer's end reads a stranger's token. Only rows like it see the
        result, and none of them is scored.
        """
        return self.next_tokens.roll(-step)[rows]

    def teachers(self, rows: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """[depth, rows]: the row that teaches each guess, and whether it is of the same answer."""
        ahead = torch.arange(1, depth + 1)[:, None]
        later = (rows + ahead).clamp(max=len(self) - 1)
        return later, self.offsets[later] == self.offsets[rows] + ahead

    def noise(self, salt: int) -> Tensor:
        """[T], uniform. A conversation's depends on its seed, and not on its company or rank."""
        seeds = self.seeds or range(len(self.lengths))
        generators = (torch.Generator().manual_seed(derive_seed(seed, salt)) for seed in seeds)
        pairs = zip(self.lengths, generators, strict=True)
        return torch.cat([torch.rand(n, generator=each, dtype=torch.float64) for n, each in pairs])
