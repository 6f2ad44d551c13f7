"""Attention over padded batches with no cache. Nothing in it branches on a size, so it exports."""

from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.kernels.operands import Heads
from foredraft.kernels.torch_attention import masked_attention, split_heads
from foredraft.nn.rope import Rope


class Inputs(NamedTuple):
    """A drafter's padded batch. Position t has the aux hidden states at t, and token t + 1."""

    ids: Tensor  # [B, T]
    aux_states: Tensor  # [B, S, aux layers * H]
    real: Tensor  # [B, T]: false for padding, which may lie on either side
    vocabulary: Tensor  # [Vd]: the target's id for each logit
    embeds: Tensor | None = None  # [B, T, H], in place of the ids' embeddings
    # [B, T - S, H]: the drafter's own states, in place of aux states at the last positions
    drafted: Tensor | None = None


class BatchedAttend:
    """Attention for B padded texts of T tokens, flattened to [B * T, ...].

    At first each token attends causally to its own text, and each layer's keys and values are kept
    as the context. After `start_block`, the tokens are a block that follows that context.
    """

    def __init__(self, rope: Rope, real: Tensor) -> None:
        """`real` [B, T] is false for padding."""
        self._rope = rope
        self._real = real
        self._context_positions = (real.long().cumsum(1) - 1).clamp(min=0)
        self._positions = self._context_positions
        self._context: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values, by layer
        self._in_block = False

    def start_block(self, size: int) -> None:
        """From here on, each text has `size` tokens after it, which may attend to each other."""
        lengths = self._real.sum(1, keepdim=True)
        self._positions = lengths + torch.arange(size, device=lengths.device)
        self._in_block = True

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        positions = self._positions
        table = self._rope.table(heads.dim, positions.flatten()).to(qkv.device)
        q, k, v = (x.unflatten(0, positions.shape) for x in split_heads(heads, qkv, table))
        if self._in_block:
            context_k, context_v = self._context[heads.layer]
            k = torch.cat([context_k, k], dim=1)
            v = torch.cat([context_v, v], dim=1)
            key_positions = torch.cat([self._context_positions, positions], dim=1)
            real_keys = torch.cat([self._real, torch.ones_like(positions, dtype=torch.bool)], dim=1)
        else:
            self._context[heads.layer] = k, v
            key_positions = positions
            real_keys = self._real

        distance = positions[:, :, None] - key_positions[:, None]  # [B, queries, keys]
        mask = real_keys[:, None].expand_as(distance)
        if heads.causal or not self._in_block:
            mask = mask & (distance >= 0)
        if heads.window:
            mask = mask & (distance < heads.window)
        out = masked_attention(heads, q, k.transpose(1, 2), v.transpose(1, 2), mask[:, None])
        return out.flatten(2).flatten(0, 1)
