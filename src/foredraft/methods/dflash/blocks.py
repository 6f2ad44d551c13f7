"""Attention for training on many blocks at once, with the masks that decoding will have."""

from functools import partial

import torch
from torch import Tensor

from foredraft.kernels.operands import Heads
from foredraft.methods.dflash.config import DFlashConfig
from foredraft.nn.attention.flex import FlexBranches, uses_flex
from foredraft.nn.attention.unrolled import KeysValues, attend_in_chunks, rotated, whole_context
from foredraft.nn.batch import Batch


class BlockAttend:
    """The `Attend` of one training step, with a block for each of the ascending batch `indices`.

    Each layer calls it twice. The first call stores the context's keys and values, and the second
    runs the blocks.

    The block at index t is anchored on token t + 1. It sees itself, and its own conversation's
    context up to t. The context at t + 1 would give the next token away, as would another block.
    """

    def __init__(self, batch: Batch, indices: Tensor, config: DFlashConfig) -> None:
        self._batch = batch
        self._indices = indices
        self._config = config
        self._context: dict[int, KeysValues] = {}  # by layer
        self._flex = FlexBranches(batch)

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        batch = self._batch
        rope = self._config.rope
        if heads.layer not in self._context:
            _, k, v = rotated(heads, qkv, rope, batch.positions[batch.own])
            self._context[heads.layer] = whole_context(batch, k, v)
            return qkv[:, :0]  # the context's own attention output is never used

        q, k, v = rotated(heads, qkv, rope, self._block_positions(batch.positions[self._indices]))
        keys_values = [self._context[heads.layer], (k, v)]
        if uses_flex(heads, q):
            return self._flex(heads, self._indices, q, keys_values)
        mask = partial(self._mask, heads)
        return attend_in_chunks(heads, batch, self._indices, q, keys_values, mask)

    def _mask(self, heads: Heads, context_ends: Tensor, context_positions: Tensor) -> Tensor:
        """[N * block, C + N * block]: which keys each query of N blocks sees, the context's first.

        `context_ends` [N] is the last position of the context that each block sees, and so also
        tells the blocks apart. `context_positions` is [C].
        """
        query_positions = self._block_positions(context_ends)
        query_ends = context_ends.repeat_interleave(self._config.block)
        sees_context = context_positions <= query_ends[:, None]
        same_block = query_ends == query_ends[:, None]
        visible = torch.cat([sees_context, same_block], dim=1)
        distances = query_positions[:, None] - torch.cat([context_positions, query_positions])
        if heads.causal:
            visible &= distances >= 0
        if heads.window:
            visible &= distances < heads.window
        return visible

    def _block_positions(self, context_ends: Tensor) -> Tensor:
        """[N] -> [N * block]: the positions of the blocks that follow these positions."""
        offsets = torch.arange(1, self._config.block + 1, device=context_ends.device)
        return (context_ends[:, None] + offsets).flatten()
