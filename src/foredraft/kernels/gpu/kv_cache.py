"""The kernels that write to the paged KV cache, whose layers are [KV heads, blocks, BLOCK, dim]."""

import triton
import triton.language as tl
from torch import Tensor

from foredraft.kernels import operands
from foredraft.kernels.gpu import launcher
from foredraft.kernels.gpu.plan import ENTRY, NUM_FIELDS, POSITION, TABLE, Plan
from foredraft.kernels.operands import Heads, Pages

BLOCK = tl.constexpr(operands.BLOCK)
_ELEMENTS_PER_WARP = 1024


def rotate_and_write(heads: Heads, qkv: Tensor, pages: Pages, plan: Plan) -> Tensor:
    """Apply QK norm and RoPE, store the keys and values, and return the queries [T, heads, dim]."""
    num_tokens = len(qkv)
    queries = qkv.new_empty(num_tokens, heads.queries, heads.dim)
    rotary = pages.rope.shape[1]
    launcher.launch(
        rotate_and_write_kernel,
        (num_tokens, heads.queries + heads.kv),
        qkv=qkv.contiguous(),
        queries=queries,
        keys=pages.keys[heads.layer],
        values=pages.values[heads.layer],
        rope=pages.rope if rotary else None,
        q_gains=heads.q_norm.weight if heads.q_norm else None,
        k_gains=heads.k_norm.weight if heads.k_norm else None,
        tokens=plan.tokens,
        tables=plan.tables,
        table_stride=plan.tables.stride(0),
        block_stride=plan.tables.stride(1),
        num_blocks=pages.keys.shape[2],
        q_eps=heads.q_norm.eps if heads.q_norm else 0.0,
        k_eps=heads.k_norm.eps if heads.k_norm else 0.0,
        HEADS=heads.queries,
        KV_HEADS=heads.kv,
        DIM=heads.dim,
        COLUMNS=launcher.padded(heads.dim),
        ROTARY=rotary,
        num_warps=1,
    )
    return queries


def commit(pages: Pages, tables: Tensor, lengths: Tensor, paths: Tensor) -> None:
    layers, kv_heads, num_blocks, _, dim = pages.keys.shape
    batch_size, path_length = paths.shape
    steps = launcher.padded(path_length)
    columns = launcher.padded(dim)
    launcher.launch(
        commit_kernel,
        (batch_size, layers * kv_heads),
        keys=pages.keys,
        values=pages.values,
        lengths=lengths.contiguous(),
        paths=paths.contiguous(),
        tables=tables,
        table_stride=tables.stride(0),
        block_stride=tables.stride(1),
        num_blocks=num_blocks,
        path_length=path_length,
        STEPS=steps,
        DIM=dim,
        COLUMNS=columns,
        num_warps=min(16, max(1, steps * columns // _ELEMENTS_PER_WARP)),
    )


@triton.jit
def entry_offsets(
    blocks: tl.tensor, entries: tl.tensor, head: tl.tensor, num_blocks: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Where `entries`, which lie in `blocks`, start. A layer may have over 2**31 elements."""
    return ((head.to(tl.int64) * num_blocks + blocks) * BLOCK + entries % BLOCK) * DIM


@triton.jit
def _norm_and_rotate(
    head: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    rope: tl.tensor,
    position: tl.tensor,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROTARY: tl.constexpr,
) -> tl.tensor:
    """One head in fp32. RoPE pairs each of its first ROTARY / 2 columns with one of the next."""
    columns = tl.arange(0, COLUMNS)
    is_first = columns < ROTARY // 2
    turns = columns < ROTARY
    partners = tl.where(is_first, columns + ROTARY // 2, columns - ROTARY // 2)
    own = tl.load(head + columns, mask=columns < DIM, other=0.0).to(tl.float32)
    other = tl.load(head + partners, mask=turns, other=0.0).to(tl.float32)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(own * own, 0) / DIM + eps)
        own *= scale * tl.load(gains + columns, mask=columns < DIM, other=0.0).to(tl.float32)
        other *= scale * tl.load(gains + partners, mask=turns, other=0.0).to(tl.float32)
    if rope is not None:
        cosines = rope + position.to(tl.int64) * ROTARY + tl.minimum(columns, partners)
        cos = tl.load(cosines, mask=turns, other=1.0)
        sin = tl.load(cosines + ROTARY // 2, mask=turns, other=0.0)
        own = own * cos + tl.where(is_first, -other, other) * sin
    return own


@triton.jit(do_not_specialize=["tokens", "tables", "table_stride", "block_stride", "num_blocks"])
def rotate_and_write_kernel(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rope: tl.tensor,
    q_gains: tl.tensor,
    k_gains: tl.tensor,
    tokens: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    block_stride: tl.tensor,
    num_blocks: tl.tensor,
    q_eps: tl.tensor,
    k_eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROTARY: tl.constexpr,
) -> None:
    """One program for each token and each query or KV head."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    fields = tokens + token * NUM_FIELDS
    position = tl.load(fields + POSITION)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM
    columns = tl.arange(0, COLUMNS)
    in_head = columns < DIM
    if head < HEADS:
        query = _norm_and_rotate(source, q_gains, q_eps, rope, position, DIM, COLUMNS, ROTARY)
        tl.store(queries + (token * HEADS + head) * DIM + columns, query, mask=in_head)
    else:
        key = _norm_and_rotate(source, k_gains, k_eps, rope, position, DIM, COLUMNS, ROTARY)
        value = tl.load(source + KV_HEADS * DIM + columns, mask=in_head)
        entry = tl.load(fields + ENTRY)
        table = tables + tl.load(fields + TABLE) * table_stride
        block = tl.load(table + entry // BLOCK * block_stride)
        offsets = entry_offsets(block, entry, head - HEADS, num_blocks, DIM) + columns
        tl.store(keys + offsets, key, mask=in_head)
        tl.store(values + offsets, value, mask=in_head)


@triton.jit(
    do_not_specialize=["tables", "table_stride", "block_stride", "num_blocks", "path_length"]
)
def commit_kernel(
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    paths: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    block_stride: tl.tensor,
    num_blocks: tl.tensor,
    path_length: tl.tensor,
    STEPS: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program for each request and each KV head of each layer."""
    request = tl.program_id(0)
    head = tl.program_id(1)
    steps = tl.arange(0, STEPS)
    nodes = tl.load(paths + request * path_length + steps, mask=steps < path_length, other=0)
    moves = nodes > steps  # the others are in place, or are padding
    length = tl.load(lengths + request)
    table = tables + request * table_stride
    from_blocks = tl.load(table + (length + nodes) // BLOCK * block_stride, mask=moves, other=0)
    to_blocks = tl.load(table + (length + steps) // BLOCK * block_stride, mask=moves, other=0)

    columns = tl.arange(0, COLUMNS)[None, :]
    sources = entry_offsets(from_blocks, length + nodes, head, num_blocks, DIM)[:, None] + columns
    targets = entry_offsets(to_blocks, length + steps, head, num_blocks, DIM)[:, None] + columns
    mask = moves[:, None] & (columns < DIM)
    moved_keys = tl.load(keys + sources, mask=mask)
    moved_values = tl.load(values + sources, mask=mask)
    # One node's source may be another's target, so every warp must have read before any writes.
    tl.debug_barrier()
    tl.store(keys + targets, moved_keys, mask=mask)
    tl.store(values + targets, moved_values, mask=mask)
