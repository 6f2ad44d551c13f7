"""Whole conversations packed end to end for training."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from foredraft.core.sampling import derive_seed
from foredraft.core.span import HiddenStates
from foredraft.distributed.group import SINGLE_RANK, Group
from foredraft.nn.transfer import take


@dataclass(frozen=True)
class Batch:
    """A training batch of T tokens. Each tensor has one row for each token.

    Row indices, and the tensors that say which token is where, stay on the CPU, so that a step
    never waits for the device; `nn.transfer.take` indexes by them. Under context parallelism every
    rank of `group` has the whole batch, and runs its `own` slice of it.
    """

    next_tokens: Tensor  # [T]
    features: HiddenStates  # [T], in any precision
    lengths: list[int]  # the tokens of each conversation; they sum to T
    # [T]: the loss mask. True where the next token is an answer's, which is where decoding drafts.
    mask: Tensor
    seeds: tuple[int, ...] = ()  # one for each conversation
    logits: Tensor | None = None  # [T, V]: the target's, if they came with the hidden states
    group: Group = SINGLE_RANK

    def __len__(self) -> int:
        return len(self.next_tokens)

    @cached_property
    def positions(self) -> Tensor:
        """[T]: each token's position in its conversation."""
        return torch.cat([torch.arange(length) for length in self.lengths])

    @cached_property
    def conversations(self) -> Tensor:
        """[T]: the index of each token's conversation."""
        return torch.repeat_interleave(torch.tensor(self.lengths))

    @cached_property
    def scored(self) -> Tensor:
        """[S]: the rows where `mask` is true."""
        return self.mask.nonzero()[:, 0]

    @cached_property
    def offsets(self) -> Tensor:
        """[T]: how far each row lies past the first of its answer, or -1 if it is not scored."""
        rows = torch.arange(len(self))
        starts_answer = self.mask & ((self.positions == 0) | ~self.mask.roll(1))
        answer_start = torch.where(starts_answer, rows, 0).cummax(0).values
        return torch.where(self.mask, rows - answer_start, -1)

    @property
    def own(self) -> slice:
        """The rows that this rank runs."""
        return self.group.shard_slice(len(self))

    def own_of(self, rows: Tensor) -> Tensor:
        """Those of `rows` that this rank runs.

        If there are none, one stands in and gets no weight, so that all ranks run the same ops.
        """
        own = self.own
        rows = rows[(rows >= own.start) & (rows < own.stop)]
        return rows if len(rows) else torch.tensor([own.start])

    def tokens_after(self, rows: Tensor | slice, step: int) -> Tensor:
        """For each of `rows`, the token `step` places after its next token.

        Past the end of an answer this is an unrelated token. That is harmless: only draft tokens
        that are also past the end depend on it, and none of those is scored.
        """
        return take(self.next_tokens.roll(-step), rows)

    def teachers(self, rows: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """Where the labels are for a chain of `depth` draft tokens from each of `rows`.

        Returns two tensors [depth, rows]: the row at which the target predicts each draft token,
        and whether that row is in the same answer.
        """
        depths = torch.arange(1, depth + 1)[:, None]
        teacher_rows = (rows + depths).clamp(max=len(self) - 1)
        in_same_answer = self.offsets[teacher_rows] == self.offsets[rows] + depths
        return teacher_rows, in_same_answer

    def noise(self, salt: int) -> Tensor:
        """Uniform noise [T]. A conversation's depends on its seed, and not on its batch or rank."""
        seeds = self.seeds or range(len(self.lengths))
        parts = []
        for length, seed in zip(self.lengths, seeds, strict=True):
            generator = torch.Generator().manual_seed(derive_seed(seed, salt))
            parts.append(torch.rand(length, generator=generator, dtype=torch.float64))
        return torch.cat(parts)
