"""Paged tree attention: FlashAttention's loop over the block table, split over the keys.

A program takes one tile of tokens, one KV head and one split of the keys. Its rows are the tile's
tokens times that KV head's query heads, so each key is read once for all of them. The number of
splits is fixed by the shapes alone, as a CUDA graph needs. Each tile divides its own keys among
them, and a split that gets none ends at once. A second kernel merges the splits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft.kernels.gpu import launcher
from foredraft.kernels.gpu.kv_cache import BLOCK, entry_offsets
from foredraft.kernels.gpu.plan import END, NUM_FIELDS, POSITION, PREFIX, TABLE, Plan
from foredraft.kernels.operands import Heads, Pages

_MIN_DOT_SIZE = 16  # of each side of `tl.dot`
# What fits the registers and shared memory: bytes of a tile of queries, and of one of keys.
_QUERY_TILE_BYTES = 16384
_KEY_TILE_BYTES = 16384
_MAX_TILE_SIZE = 64
_NUM_MULTIPROCESSORS = 128  # about those of an A100 or an H100
# Far more than one for each, since most of a short request's programs have nothing to do.
_PROGRAMS_PER_MULTIPROCESSOR = 16
_MAX_SPLITS = 32
# A split's output costs traffic, so splits are short only where the device would otherwise idle.
_MIN_SPLIT_KEYS_IF_IDLE = 128
_MIN_SPLIT_KEYS_IF_BUSY = 512

_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a row which has seen no key yet gives no NaN


class _Splits(NamedTuple):
    number: int  # a power of two
    min_keys: int


def max_tile_tokens(heads: Heads, dtype: torch.dtype) -> int:
    """How many tokens of a request can share one reading of its keys."""
    return max(1, _tile_size(_QUERY_TILE_BYTES, heads, dtype) // (heads.queries // heads.kv))


def attend(heads: Heads, queries: Tensor, pages: Pages, plan: Plan) -> Tensor:
    """Attention of `queries` [T, heads, dim] over the cache, which has their keys: [T, width]."""
    num_tokens = len(queries)
    group = heads.queries // heads.kv
    columns = launcher.padded(heads.dim, _MIN_DOT_SIZE)
    rows = launcher.padded(plan.tile_tokens * group, _MIN_DOT_SIZE)
    splits = _choose_splits(len(plan.tiles) * heads.kv, plan.max_end)
    sinks = None if heads.sinks is None else heads.sinks.contiguous()
    out = torch.empty_like(queries)
    partial = out
    log_sums = None
    if splits.number > 1:
        shape = (num_tokens, heads.queries, splits.number)
        partial = queries.new_empty((*shape, heads.dim), dtype=torch.float32)
        log_sums = queries.new_empty(shape, dtype=torch.float32)

    launcher.launch(
        attention_kernel,
        (len(plan.tiles), heads.kv, splits.number),
        queries=queries,
        keys=pages.keys[heads.layer],
        values=pages.values[heads.layer],
        sinks=sinks if log_sums is None else None,
        out=partial,
        log_sums=log_sums,
        tokens=plan.tokens,
        branches=plan.branches,
        tiles=plan.tiles,
        tables=plan.tables,
        table_stride=plan.tables.stride(0),
        block_stride=plan.tables.stride(1),
        branch_width=plan.branches.shape[1],
        num_blocks=pages.keys.shape[2],
        min_split_keys=splits.min_keys,
        scale=heads.scale or heads.dim**-0.5,
        WINDOW=heads.window or 0,
        CHUNKED=heads.chunked,
        CAUSAL=heads.causal,
        CAP=float(heads.cap or 0),
        GROUP=group,
        DIM=heads.dim,
        ROWS=rows,
        KEYS=_tile_size(_KEY_TILE_BYTES, heads, queries.dtype),
        COLUMNS=columns,
        num_warps=4,
        num_stages=3,
    )
    if log_sums is not None:
        launcher.launch(
            merge_kernel,
            (num_tokens, heads.queries),
            partial=partial,
            log_sums=log_sums,
            sinks=sinks,
            out=out,
            SPLITS=splits.number,
            DIM=heads.dim,
            COLUMNS=columns,
        )
    return out.flatten(1)


def _tile_size(tile_bytes: int, heads: Heads, dtype: torch.dtype) -> int:
    size = tile_bytes // (launcher.padded(heads.dim) * dtype.itemsize)
    return max(_MIN_DOT_SIZE, min(_MAX_TILE_SIZE, size))


def _choose_splits(num_programs: int, max_keys: int | None) -> _Splits:
    """`num_programs` is that of one split."""
    is_busy = num_programs >= _NUM_MULTIPROCESSORS
    min_keys = _MIN_SPLIT_KEYS_IF_BUSY if is_busy else _MIN_SPLIT_KEYS_IF_IDLE
    count = min(_MAX_SPLITS, _PROGRAMS_PER_MULTIPROCESSOR * _NUM_MULTIPROCESSORS // num_programs)
    if max_keys is not None:
        count = min(count, triton.cdiv(max_keys, min_keys))
    return _Splits(launcher.padded(max(1, count)), min_keys)


@triton.jit
def _scores(query: tl.tensor, key: tl.tensor, scale: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    # Without "ieee", fp32 would be rounded to TF32. It changes nothing for 16-bit inputs.
    scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
    if CAP > 0:
        scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # CAP * tanh(scores / CAP)
    return scores


@triton.jit
def _accumulate(
    mixed: tl.tensor, total: tl.tensor, peak: tl.tensor, scores: tl.tensor, value: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One round of the online softmax. `mixed` and `total` are relative to exp(`peak`)."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp(scores - new_peak[:, None])
    fade = tl.exp(peak - new_peak)
    mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")
    return mixed, total * fade + tl.sum(weights, 1), new_peak


@triton.jit(
    do_not_specialize=[
        "tokens",
        "branches",
        "tiles",
        "tables",
        "table_stride",
        "block_stride",
        "branch_width",
        "num_blocks",
    ]
)
def attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    tokens: tl.tensor,
    branches: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    block_stride: tl.tensor,
    branch_width: tl.tensor,
    num_blocks: tl.tensor,
    min_split_keys: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    CAUSAL: tl.constexpr,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`out` is [T, heads, splits, DIM], and `log_sums` [T, heads, splits] or None for one split."""
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    first_token = tl.load(tiles + 2 * tl.program_id(0))
    num_tokens = tl.load(tiles + 2 * tl.program_id(0) + 1)
    table = tables + tl.load(tokens + first_token * NUM_FIELDS + TABLE) * table_stride

    # Spare rows repeat the last token, and are not stored.
    rows = tl.arange(0, ROWS)
    is_row = rows < num_tokens * GROUP
    token = first_token + tl.minimum(rows // GROUP, num_tokens - 1)
    head = kv_head * GROUP + rows % GROUP
    query_index = token.to(tl.int64) * (tl.num_programs(1) * GROUP) + head
    out_index = query_index * num_splits + split
    prefix = tl.load(tokens + token * NUM_FIELDS + PREFIX)
    position = tl.load(tokens + token * NUM_FIELDS + POSITION)
    horizon = tl.zeros_like(position)  # the first position that a row attends to
    if WINDOW > 0 and CHUNKED:
        horizon = position - position % WINDOW
    elif WINDOW > 0:
        horizon = tl.maximum(position + 1 - WINDOW, 0)

    tile_start = tl.min(horizon, 0) // KEYS * KEYS
    tile_end = tl.max(tl.load(tokens + token * NUM_FIELDS + END), 0)
    split_keys = tl.maximum(tl.cdiv(tile_end - tile_start, num_splits), min_split_keys)
    split_keys = tl.cdiv(split_keys, KEYS) * KEYS
    start = tile_start + split * split_keys
    end = tl.minimum(start + split_keys, tile_end)
    if start >= end:
        if log_sums is not None:
            tl.store(log_sums + out_index, float("-inf"), mask=is_row)
        return

    columns = tl.arange(0, COLUMNS)[None, :]
    in_head = columns < DIM
    query = tl.load(queries + query_index[:, None] * DIM + columns, mask=in_head, other=0.0)
    mixed = tl.zeros([ROWS, COLUMNS], tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    peak = tl.full([ROWS], _NO_PEAK, tl.float32)

    # The keys in every row's prefix, which are nearly all of them, need no tree mask.
    shared_end = tl.maximum(tl.minimum(tl.min(prefix, 0), end) // KEYS * KEYS, start)
    for first in range(start, shared_end, KEYS):
        entries = first + tl.arange(0, KEYS)
        blocks = tl.load(table + entries // BLOCK * block_stride)
        offsets = entry_offsets(blocks, entries, kv_head, num_blocks, DIM)[:, None] + columns
        scores = _scores(query, tl.load(keys + offsets, mask=in_head, other=0.0), scale, CAP)
        if WINDOW > 0:
            scores = tl.where(entries[None, :] >= horizon[:, None], scores, float("-inf"))
        value = tl.load(values + offsets, mask=in_head, other=0.0)
        mixed, total, peak = _accumulate(mixed, total, peak, scores, value)

    # The rest are few, so they go in small tiles, which leaves registers for the mask.
    for first in tl.range(shared_end, end, 16, num_stages=1):
        last_entries = first + tl.arange(0, 16)
        is_key = last_entries < end
        last_blocks = tl.load(table + last_entries // BLOCK * block_stride, mask=is_key, other=0)
        last_offsets = entry_offsets(last_blocks, last_entries, kv_head, num_blocks, DIM)
        last_mask = is_key[:, None] & in_head
        last_key = tl.load(keys + last_offsets[:, None] + columns, mask=last_mask, other=0.0)
        last_value = tl.load(values + last_offsets[:, None] + columns, mask=last_mask, other=0.0)

        past_prefix = last_entries[None, :] - prefix[:, None]  # [ROWS, 16]
        in_branch = (past_prefix >= 0) & (past_prefix < branch_width)
        branch = branches + token[:, None] * branch_width + past_prefix
        depth = tl.load(branch, mask=in_branch, other=-1)
        key_position = prefix[:, None] + tl.where(past_prefix < 0, past_prefix, depth)
        is_seen = ((past_prefix < 0) | (depth >= 0)) & (key_position >= horizon[:, None])
        if CAUSAL:
            is_seen &= key_position <= position[:, None]
        last_scores = _scores(query, last_key, scale, CAP)
        last_scores = tl.where(is_seen & is_key[None, :], last_scores, float("-inf"))
        mixed, total, peak = _accumulate(mixed, total, peak, last_scores, last_value)

    if sinks is not None:
        # A sink far above the peak overflows to infinity, which rightly leaves no weight.
        total += tl.exp(tl.load(sinks + head).to(tl.float32) - peak)
    saw_a_key = total > 0
    total = tl.where(saw_a_key, total, 1.0)
    if log_sums is not None:
        log_sum = tl.where(saw_a_key, peak + tl.log(total), float("-inf"))
        tl.store(log_sums + out_index, log_sum, mask=is_row)
    outputs = out + out_index[:, None] * DIM + columns
    tl.store(outputs, mixed / total[:, None], mask=is_row[:, None] & in_head)


@triton.jit
def merge_kernel(
    partial: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    SPLITS: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program for each token and query head. A split with no keys wrote only its log-sum."""
    head = tl.program_id(1)
    index = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + head
    splits = index * SPLITS + tl.arange(0, SPLITS)
    columns = tl.arange(0, COLUMNS)
    log_sum = tl.load(log_sums + splits)
    peak = tl.max(log_sum, 0)
    weights = tl.exp(log_sum - peak)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head).to(tl.float32) - peak)
    is_written = (log_sum > float("-inf"))[:, None] & (columns < DIM)[None, :]
    parts = tl.load(partial + splits[:, None] * DIM + columns[None, :], mask=is_written, other=0.0)
    merged = tl.sum(parts * weights[:, None], 0) / total
    tl.store(out + index * DIM + columns, merged, mask=columns < DIM)
