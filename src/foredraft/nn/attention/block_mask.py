"""Training's attention masks in FlexAttention's form, built without a queries-by-keys tensor.

Every query sees one range of the batch's tokens and one range of draft tokens. So packed
conversations, the training-time test and DFlash's blocks differ only in those ranges' bounds, and
one compiled kernel serves them all. A block here is a square tile of the mask.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.nn.batch import Batch
from foredraft.nn.transfer import upload

BLOCK_SIZE = 128
_MIN_BLOCKS = 2  # torch.compile would compile a size of one separately


class KeyRanges(NamedTuple):
    """The keys that each of Q queries sees, as two half-open ranges. Each bound is [Q]."""

    context_start: Tensor
    context_end: Tensor
    draft_start: Tensor
    draft_end: Tensor

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """Whether the query at each index sees the key at the other."""
        in_context = (key >= self.context_start[query]) & (key < self.context_end[query])
        in_draft = (key >= self.draft_start[query]) & (key < self.draft_end[query])
        return in_context | in_draft


class BlockLists(NamedTuple):
    """Some of the blocks in each row of a grid. The leading dimensions are batch and heads."""

    counts: Tensor  # [1, 1, rows]
    columns: Tensor  # [1, 1, rows, columns]: a row's first `counts` entries are its blocks


class SparseMask(NamedTuple):
    """The int32 tensors of a `BlockMask`, for queries and keys that are padded to whole blocks.

    A full block needs no masking, and a partial one is masked by `ranges`. The rest are skipped.
    """

    ranges: KeyRanges
    partial: BlockLists  # a row for each block of queries
    full: BlockLists
    partial_by_key: BlockLists  # a row for each block of keys, which the backward pass reads
    full_by_key: BlockLists

    @property
    def num_queries(self) -> int:
        return BLOCK_SIZE * self.partial.counts.shape[-1]

    @property
    def num_keys(self) -> int:
        return BLOCK_SIZE * self.partial_by_key.counts.shape[-1]


def branch_ranges(
    batch: Batch, rows: Tensor, length: int, queries_per_row: int, window: int | None, causal: bool
) -> KeyRanges:
    """The ranges for a branch of `length` draft tokens after each of the batch's `rows`.

    The keys are the batch's tokens, and then the branches one after another. The queries are each
    branch's last `queries_per_row` tokens, or with a `length` of 0 the rows themselves.
    """
    window = window or len(batch) + length
    # [queries_per_row]: how many positions each query lies past its row.
    depths = torch.arange(length - queries_per_row, length) + 1
    rows = rows[:, None]
    context_seen = (batch.positions[rows] + 1).minimum(window - depths).clamp(min=0)
    context_end = rows + 1

    branch_start = len(batch) + length * torch.arange(len(rows))[:, None]
    draft_start = branch_start + (depths - window).clamp(min=0)
    draft_end = branch_start + (depths if causal else length)
    bounds = torch.broadcast_tensors(
        context_end - context_seen, context_end, draft_start, draft_end
    )
    return KeyRanges(*(bound.flatten() for bound in bounds))


def sparse_mask(ranges: KeyRanges, num_keys: int, device: torch.device) -> SparseMask:
    """The mask of `ranges`, which are on the host. A padding query sees no key."""
    num_queries = len(ranges.context_start)
    padding = BLOCK_SIZE * _num_blocks(num_queries) - num_queries
    ranges = KeyRanges(*(F.pad(bound, (0, padding)) for bound in ranges))
    starts = torch.stack([ranges.context_start, ranges.draft_start], dim=1)  # [Q, 2]
    ends = torch.stack([ranges.context_end, ranges.draft_end], dim=1)

    key_blocks = _num_blocks(num_keys)
    first_touched = starts // BLOCK_SIZE
    end_touched = torch.where(starts < ends, _blocks_rounded_up(ends), first_touched)
    is_touched = _count_ranges(first_touched, end_touched, key_blocks) > 0
    first_covered = _blocks_rounded_up(starts)
    end_covered = (ends // BLOCK_SIZE).maximum(first_covered)
    is_full = _count_ranges(first_covered, end_covered, key_blocks) == BLOCK_SIZE
    is_partial = is_touched & ~is_full
    return SparseMask(
        ranges=KeyRanges(*(upload(bound.int(), device) for bound in ranges)),
        partial=_block_lists(is_partial, device),
        full=_block_lists(is_full, device),
        partial_by_key=_block_lists(is_partial.T, device),
        full_by_key=_block_lists(is_full.T, device),
    )


def _num_blocks(tokens: int) -> int:
    return max(_MIN_BLOCKS, math.ceil(tokens / BLOCK_SIZE))


def _blocks_rounded_up(indices: Tensor) -> Tensor:
    return (indices + BLOCK_SIZE - 1) // BLOCK_SIZE


def _count_ranges(starts: Tensor, ends: Tensor, key_blocks: int) -> Tensor:
    """[query blocks, key blocks]: how many of a query block's ranges hold each key block.

    `starts` and `ends` [Q, 2] count in blocks of keys.
    """
    starts = starts.view(-1, 2 * BLOCK_SIZE)
    ends = ends.view(-1, 2 * BLOCK_SIZE)
    # A range adds one where it starts and takes it away where it ends, so a running sum counts.
    changes = starts.new_zeros(len(starts), key_blocks + 1)
    changes.scatter_add_(1, starts, torch.ones_like(starts))
    changes.scatter_add_(1, ends, -torch.ones_like(ends))
    return changes.cumsum(1)[:, :key_blocks]


def _block_lists(is_listed: Tensor, device: torch.device) -> BlockLists:
    """The lists of the blocks at which `is_listed` [rows, columns] is true."""
    flags = is_listed.contiguous()[None, None].int()
    counts = flags.sum(-1).int()
    columns = flags.argsort(dim=-1, descending=True, stable=True).int()
    return BlockLists(upload(counts, device), upload(columns, device))
