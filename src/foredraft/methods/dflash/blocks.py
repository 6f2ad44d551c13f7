"""Attention for training on many blocks at once, with the masks that decoding will have."""

import torch
from torch import Tensor

from foredraft.core.span import Batch
from foredraft.kernels.operands import Heads
from foredraft.methods.dflash.config import DFlashConfig
from foredraft.nn.unroll import attention, rotated

_QUERIES = 256  # at a time, since each block brings keys that only it can see


class BlockAttend:
    """A layer's first call gives the context of all rows. Its second runs the blocks.

    The block of row t is anchored on token t+1. It sees its own conversation's context up to row t,
    and itself. Row t+1 would give the next token away, and so would another block.
    """

    def __init__(self, batch: Batch, rows: Tensor, config: DFlashConfig) -> None:
        """`rows` is ascending, and on the CPU."""
        self._batch, self._rows, self._config = batch, rows, config
        self._context: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        batch, config, size = self._batch, self._config, self._config.block
        if heads.layer not in self._context:
            self._context[heads.layer] = rotated(heads, qkv, config.rope, batch.positions)[1:]
            return qkv[:, :0]

        anchors = batch.positions[self._rows] + 1
        positions = (anchors[:, None] + torch.arange(size)).flatten()
        q, k, v = rotated(heads, qkv, config.rope, positions)
        counts = batch.conversations[self._rows].unique_consecutive(return_counts=True)[1]
        outputs = []
        for conversation in torch.arange(len(anchors)).split(counts.tolist()):
            for blocks in conversation.split(max(1, _QUERIES // size)):
                first, last = int(blocks[0]), int(blocks[-1])
                own, end = slice(first * size, (last + 1) * size), int(self._rows[last]) + 1
                context = slice(end - int(anchors[last]), end)
                keys, values = (
                    torch.cat([earlier[context], new[own]])
                    for earlier, new in zip(self._context[heads.layer], (k, v), strict=True)
                )
                mask = self._mask(anchors[blocks], positions[own], heads)
                outputs.append(attention(heads, q[own], keys, values, mask.to(q.device)))
        return torch.cat(outputs)

    def _mask(self, anchors: Tensor, positions: Tensor, heads: Heads) -> Tensor:
        context = torch.arange(int(anchors[-1]))
        anchors = anchors.repeat_interleave(self._config.block)
        seen = torch.cat([context < anchors[:, None], anchors == anchors[:, None]], dim=1)
        back = positions[:, None] - torch.cat([context, positions])
        if heads.causal:
            seen &= back >= 0
        return seen & (back < heads.window) if heads.window else seen
