"""Block masks against the dense masks that a CPU trains with."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import torch
import torch.nn.functional as F
from live_memory import LiveMemory

from foredraft.distributed.group import Group
from foredraft.kernels.operands import Heads
from foredraft.methods.dflash.blocks import BlockAttend
from foredraft.nn.attention.block_mask import BLOCK_SIZE, branch_ranges, sparse_mask
from foredraft.nn.attention.unrolled import UnrolledAttend

CPU = torch.device("cpu")
LENGTHS = [3, 420, 1, 88, 37]  # one is long enough for full blocks, and one ends with a block


class NumberedRank(Group):
    """A context-parallel rank whose tokens, like the others', hold their one-hot row numbers."""

    def all_gather(self, shard, total):
        return torch.eye(total, shard.shape[-1])[:, None, None].expand(-1, *shard.shape[1:])


def packed(group):
    generator = torch.Generator().manual_seed(0)
    mask = torch.rand(sum(LENGTHS), generator=generator) < 0.6
    return replace(tiny.unfeatured(LENGTHS), mask=mask, group=group)


def keys_seen(attend, heads, key_numbers):
    """[queries, keys]: with equal scores and one-hot values, the output shows the mask."""
    values = F.one_hot(key_numbers, heads.dim).float()
    return attend(heads, F.pad(values, (2 * heads.dim, 0))) > 0


def listed(lists):
    """[rows, columns]: which blocks the lists name."""
    columns = lists.columns[0, 0].long()
    is_entry = torch.arange(columns.shape[1]) < lists.counts[0, 0, :, None]
    return torch.zeros_like(is_entry).scatter(1, columns, is_entry)


def assert_is_the_mask(ranges, dense):
    """Each entry is as in `dense`, and each block is listed as what it is. Returns the mask."""
    num_queries, num_keys = dense.shape
    mask = sparse_mask(ranges, num_keys, CPU)
    dense = F.pad(dense, (0, mask.num_keys - num_keys, 0, mask.num_queries - num_queries))
    entries = mask.ranges.sees(torch.arange(mask.num_queries)[:, None], torch.arange(mask.num_keys))
    assert torch.equal(entries, dense)

    blocks = dense.unflatten(1, (-1, BLOCK_SIZE)).unflatten(0, (-1, BLOCK_SIZE))
    is_full = blocks.all(dim=(1, 3))
    is_partial = blocks.any(dim=(1, 3)) & ~is_full
    assert torch.equal(listed(mask.full), is_full)
    assert torch.equal(listed(mask.partial), is_partial)
    assert torch.equal(listed(mask.full_by_key), is_full.T)
    assert torch.equal(listed(mask.partial_by_key), is_partial.T)
    return mask


@pytest.mark.parametrize("group", [Group(), NumberedRank(0, 2), NumberedRank(2, 3)])
@pytest.mark.parametrize("window", [None, 2, 300])
def test_the_training_time_test_has_its_dense_masks(window, group):
    batch = packed(group)
    rows = batch.own_of(batch.scored)
    for steps in (0, 1, 3):
        attend = UnrolledAttend(batch, rope=None)
        heads = Heads(0, 1, 1, dim=len(batch) + steps * len(rows), window=window)
        dense = keys_seen(attend, heads, attend.rows(0))
        for step in range(steps):
            dense = keys_seen(attend, heads, len(batch) + steps * torch.arange(len(rows)) + step)
        ranges = branch_ranges(batch, attend.rows(steps), steps, 1, window, causal=False)
        assert_is_the_mask(ranges, dense)


@pytest.mark.parametrize("group", [Group(), NumberedRank(1, 2)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 3, 300])
def test_dflash_has_its_dense_masks(window, causal, group):
    batch = packed(group)
    anchors = batch.own_of(batch.scored[::2])
    block = 5
    attend = BlockAttend(batch, anchors, SimpleNamespace(block=block, rope=None))
    heads = Heads(0, 1, 1, dim=len(batch) + block * len(anchors), window=window, causal=causal)
    keys_seen(attend, heads, torch.arange(len(batch))[batch.own])
    dense = keys_seen(attend, heads, torch.arange(len(batch), heads.dim))
    mask = assert_is_the_mask(branch_ranges(batch, anchors, block, block, window, causal), dense)
    assert mask.full.counts.any() or window == 3


def test_a_mask_is_built_in_less_than_a_bit_for_each_pair_of_tokens():
    tokens = 32_768
    batch = tiny.unfeatured([tokens // 2] * 2)
    with LiveMemory() as memory:
        sparse_mask(branch_ranges(batch, batch.scored, 2, 1, None, False), 3 * tokens, CPU)
    assert tokens < memory.peak_bytes < tokens * tokens / 32
