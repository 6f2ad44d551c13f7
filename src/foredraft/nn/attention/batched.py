"""Attention over padded batches with no cache. Nothing in it branches on a size, so it exports."""

from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.kernels.operands import Heads
from foredraft.kernels.torch_ops import masked_attention, split_heads
from foredraft.nn.rope import Rope


class Inputs(NamedTuple):
    """Row t has the target's taps at t, and token t + 1."""

    ids: Tensor  # [B, T]
    aux_states: Tensor  # [B, S, taps * H]
    real: Tensor  # [B, T]: false for padding, which may lie on either side
    vocabulary: Tensor  # [Vd]: the target's id for each logit
    embeds: Tensor | None = None  # [B, T, H], in place of the ids' embeddings
    drafted: Tensor | None = None  # [B, T - S, H]: the drafter's own states, for the last rows


class BatchedAttend:
    """Rows are [B * T]. They see their own text causally, or else follow a remembered context."""

    def __init__(self, rope: Rope, real: Tensor) -> None:
        self._rope, self._real = rope, real
        self._positions = self._context_positions = (real.long().cumsum(1) - 1).clamp(min=0)
        self._context: dict[int, tuple[Tensor, Tensor]] = {}
        self._in_block = False

    def start_block(self, size: int) -> None:
        """From here on, rows are a block after each text, whose slots may see each other."""
        ahead = torch.arange(size, device=self._real.device)
        self._positions, self._in_block = self._real.sum(1, keepdim=True) + ahead, True

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        positions = keys = self._positions
        table = self._rope.table(heads.dim, positions.flatten()).to(qkv.device)
        q, k, v = (x.unflatten(0, positions.shape) for x in split_heads(heads, qkv, table))
        real = self._real
        if self._in_block:
            k, v = (torch.cat(x, 1) for x in zip(self._context[heads.layer], (k, v), strict=True))
            keys = torch.cat([self._context_positions, positions], 1)
            real = torch.cat([real, torch.ones_like(positions, dtype=torch.bool)], 1)
        else:
            self._context[heads.layer] = k, v
        back = positions[:, :, None] - keys[:, None]
        seen = real[:, None] & ((back >= 0) | (self._in_block and not heads.causal))
        seen = seen & (back < heads.window) if heads.window else seen
        out = masked_attention(heads, q, k.transpose(1, 2), v.transpose(1, 2), seen[:, None])
        return out.flatten(2).flatten(0, 1)
