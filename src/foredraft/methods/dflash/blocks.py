"""Attention for training on many blocks at once, with the masks that decoding will have."""

import torch
from torch import Tensor

from foredraft.kernels.operands import Heads
from foredraft.methods.dflash.config import DFlashConfig
from foredraft.nn.attention.unrolled import KeysValues, attend_in_chunks, rotated, whole_context
from foredraft.nn.batch import Batch


class BlockAttend:
    """A layer's first call gives the context. Its second runs the blocks of the ascending `rows`.

    The block of row t is anchored on token t+1. It sees its own conversation's context up to row t,
    and itself. Row t+1 would give the next token away, and so would another block.
    """

    def __init__(self, batch: Batch, rows: Tensor, config: DFlashConfig) -> None:
        self._batch, self._rows, self._config = batch, rows, config
        self._context: dict[int, KeysValues] = {}

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        batch, rope = self._batch, self._config.rope
        if heads.layer not in self._context:
            _, k, v = rotated(heads, qkv, rope, batch.positions[batch.own])
            self._context[heads.layer] = whole_context(batch, k, v)
            return qkv[:, :0]

        def mask(positions: Tensor, context: Tensor) -> Tensor:
            slots, owners = (
                self._kv_manager(positions),
                positions.repeat_interleave(self._config.block),
            )
            seen = torch.cat([context <= owners[:, None], owners == owners[:, None]], dim=1)
            back = slots[:, None] - torch.cat([context, slots])
            if heads.causal:
                seen &= back >= 0
            return seen & (back < heads.window) if heads.window else seen

        q, k, v = rotated(heads, qkv, rope, self._kv_manager(batch.positions[self._rows]))
        stored = [self._context[heads.layer], (k, v)]
        return attend_in_chunks(heads, batch, self._rows, q, stored, mask)

    def _kv_manager(self, positions: Tensor) -> Tensor:
        """The positions in the blocks of the rows at these positions."""
        ahead = torch.arange(1, self._config.block + 1, device=positions.device)
        return (positions[:, None] + ahead).flatten()
