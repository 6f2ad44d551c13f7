"""FlexAttention, compiled once for any numbers of queries and keys. Importing it is slow."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch._dynamo import maybe_mark_dynamic
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from foredraft.nn.attention.block_mask import BLOCK_SIZE, SparseMask


def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: SparseMask, scale: float | None
) -> Tensor:
    """[tokens, heads, dim] in, padded as `mask` is and of one dtype. [queries, heads * dim] out."""
    for tensor in (q, k, v, *mask.ranges):
        maybe_mark_dynamic(tensor, 0)
    for lists in (mask.partial, mask.full, mask.partial_by_key, mask.full_by_key):
        maybe_mark_dynamic(lists.counts, 2)
        maybe_mark_dynamic(lists.columns, [2, 3])
    with torch.autocast(q.device.type, enabled=False):
        return _compiled()(q, k, v, mask, scale)


@cache
def _compiled() -> Callable[..., Tensor]:
    # Only the marked sizes are dynamic. With `dynamic=True`, sizes that were equal at first would
    # share a symbol, and be compiled again once they differ. Without `fullgraph`, a failure could
    # leave FlexAttention to run uncompiled, which holds all the scores.
    return torch.compile(_attention, dynamic=False, fullgraph=True)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: SparseMask, scale: float | None) -> Tensor:
    def mask_mod(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mask.ranges.sees(query, key)

    # Passed in from outside, its lengths would be constants of the compiled code.
    block_mask = BlockMask(
        seq_lengths=(q.shape[0], k.shape[0]),
        kv_num_blocks=mask.partial.counts,
        kv_indices=mask.partial.columns,
        full_kv_num_blocks=mask.full.counts,
        full_kv_indices=mask.full.columns,
        q_num_blocks=mask.partial_by_key.counts,
        q_indices=mask.partial_by_key.columns,
        full_q_num_blocks=mask.full_by_key.counts,
        full_q_indices=mask.full_by_key.columns,
        BLOCK_SIZE=(BLOCK_SIZE, BLOCK_SIZE),
        mask_mod=mask_mod,
    )
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    out = flex_attention(q, k, v, block_mask=block_mask, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1).flatten(1)
