"""A pass's layout as the attention kernels read it, made once for all layers.

A `Layout` is planned on the host and sent in one transfer. A `FixedLayout` is planned by a kernel.
"""

from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft.core.layout import Layout
from foredraft.kernels.gpu import launcher
from foredraft.kernels.operands import BLOCK, Pages
from foredraft.kernels.step_operands import FixedLayout

# The columns of `Plan.tokens`.
TABLE = tl.constexpr(0)  # the token's row of the block tables
PREFIX = tl.constexpr(1)  # it attends to all entries below this one
ENTRY = tl.constexpr(2)  # where its key and value go
POSITION = tl.constexpr(3)
END = tl.constexpr(4)  # it attends to no entry from this one on
NUM_FIELDS = tl.constexpr(5)


class Plan(NamedTuple):
    """Where a pass's T tokens lie in the KV cache, and what each attends to."""

    tables: Tensor  # [requests, blocks], with any strides
    tokens: Tensor  # [T, NUM_FIELDS] int32
    # [T, W] int32. For the entry `prefix + j`: its position less the prefix, or -1 if it is unseen.
    branches: Tensor
    # [tiles, 2] int32: the first token and the number of tokens. A tile's tokens are of one
    # request, and read its keys together.
    tiles: Tensor
    tile_tokens: int  # in the largest tile
    max_end: int | None  # the most entries that a token attends to, if the host knows it


def plan_on_host(pages: Pages, layout: Layout, max_tile_tokens: int) -> Plan:
    slots = list(dict.fromkeys(token.slot for token in layout))
    table_rows = {slot: row for row, slot in enumerate(slots)}
    tokens = np.array(
        [
            (table_rows[slot], prefix, branch[-1], prefix + len(branch) - 1, branch[-1] + ahead + 1)
            for slot, prefix, branch, ahead in layout
        ]
    )
    ends = tokens[:, END.value]
    max_end = int(ends.max())
    tables = pages.tables[slots, : triton.cdiv(max_end, BLOCK)]
    branches = _branches(layout, width=int((ends - tokens[:, PREFIX.value]).max()))
    tiles = np.array(_tiles(layout, max_tile_tokens))

    arrays = (tables, tokens, branches, tiles)
    flat = np.concatenate([array.ravel() for array in arrays], dtype=np.int32)
    parts = torch.from_numpy(flat).to(pages.keys.device).split([array.size for array in arrays])
    sent = [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]
    return Plan(sent[0], sent[1], sent[2], sent[3], int(tiles[:, 1].max()), max_end)


def _branches(layout: Layout, width: int) -> np.ndarray:
    branches = np.full((len(layout), width), -1, np.int32)
    for index, (_, prefix, branch, ahead) in enumerate(layout):
        entries_ahead = range(branch[-1] + 1, branch[-1] + 1 + ahead)
        for depth, entry in enumerate((*branch, *entries_ahead)):
            branches[index, entry - prefix] = depth
    return branches


def _tiles(layout: Layout, max_tokens: int) -> list[tuple[int, int]]:
    tiles = []
    start = 0
    for _, run in groupby(token.slot for token in layout):
        end = start + len(list(run))
        tiles += [(first, min(max_tokens, end - first)) for first in range(start, end, max_tokens)]
        start = end
    return tiles


def plan_on_device(layout: FixedLayout, max_tile_tokens: int) -> Plan:
    batch_size, num_tokens, num_scratch = layout.mask.shape
    tile_tokens = min(num_tokens, max_tile_tokens)
    num_tiles = batch_size * triton.cdiv(num_tokens, tile_tokens)

    def new(*shape: int) -> Tensor:
        return layout.lengths.new_empty(shape, dtype=torch.int32)

    plan = Plan(
        tables=layout.tables,
        tokens=new(batch_size * num_tokens, NUM_FIELDS.value),
        branches=new(batch_size * num_tokens, num_scratch),
        tiles=new(num_tiles, 2),
        tile_tokens=tile_tokens,
        max_end=None,
    )
    # A drafter's depths and masks are often one request's, expanded.
    depths = layout.depths if layout.depths.stride(1) == 1 else layout.depths.contiguous()
    mask = layout.mask if layout.mask[0].is_contiguous() else layout.mask.contiguous()
    launcher.launch(
        plan_kernel,
        (batch_size, num_tokens),
        lengths=layout.lengths.contiguous(),
        depths=depths,
        mask=mask,
        tokens=plan.tokens,
        branches=plan.branches,
        tiles=plan.tiles,
        depths_stride=depths.stride(0),
        mask_stride=mask.stride(0),
        num_scratch=num_scratch,
        tile_tokens=tile_tokens,
        SCRATCH=launcher.padded(num_scratch, least=32),
        num_warps=1,
    )
    return plan


@triton.jit(do_not_specialize=["depths_stride", "mask_stride", "num_scratch", "tile_tokens"])
def plan_kernel(
    lengths: tl.tensor,
    depths: tl.tensor,
    mask: tl.tensor,
    tokens: tl.tensor,
    branches: tl.tensor,
    tiles: tl.tensor,
    depths_stride: tl.tensor,
    mask_stride: tl.tensor,
    num_scratch: tl.tensor,
    tile_tokens: tl.tensor,
    SCRATCH: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    index = tl.program_id(1)  # among the request's tokens
    num_tokens = tl.num_programs(1)
    token = request * num_tokens + index

    scratch = tl.arange(0, SCRATCH)
    in_scratch = scratch < num_scratch
    own_depths = depths + request * depths_stride
    own_mask = mask + request * mask_stride + index * num_scratch
    is_seen = tl.load(own_mask + scratch, mask=in_scratch, other=0) != 0
    branch = tl.where(is_seen, tl.load(own_depths + scratch, mask=in_scratch, other=0), -1)
    tl.store(branches + token * num_scratch + scratch, branch, mask=in_scratch)

    length = tl.load(lengths + request)
    written = num_scratch - num_tokens + index
    fields = tokens + token * NUM_FIELDS
    tl.store(fields + TABLE, request)
    tl.store(fields + PREFIX, length)
    tl.store(fields + ENTRY, length + written)
    tl.store(fields + POSITION, length + tl.load(own_depths + written))
    tl.store(fields + END, length + num_scratch)

    if index % tile_tokens == 0:
        tile = request * tl.cdiv(num_tokens, tile_tokens) + index // tile_tokens
        tl.store(tiles + 2 * tile, token)
        tl.store(tiles + 2 * tile + 1, tl.minimum(tile_tokens, num_tokens - index))
