"""Multi-head latent attention, as in DeepSeek-V2 and its descendants."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.kernels.operands import Attend, Heads
from foredraft.nn.layers import LayerShape, Linear, RMSNorm
from foredraft.nn.rope import Rope


@dataclass(frozen=True)
class Latent:
    """The fields have the names that configs give them."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int

    @property
    def dim(self) -> int:
        """Of a head in the cache, where keys and values are expanded and padded alike."""
        dim = max(self.qk_rope_head_dim + self.qk_nope_head_dim, self.v_head_dim)
        return dim + dim % 2

    def narrow(self, rope: Rope) -> Rope:
        """For such a head, whose turning part comes first. The half guards against rounding."""
        return rope.model_copy(
            update={"partial_rotary_factor": (self.qk_rope_head_dim + 0.5) / self.dim}
        )


class LatentAttention(nn.Module):
    def __init__(
        self, shape: LayerShape, sizes: Latent, rope: Rope, layer: int, inputs: int
    ) -> None:
        super().__init__()
        self.sizes, heads = sizes, shape.heads
        qk = sizes.qk_nope_head_dim + sizes.qk_rope_head_dim
        if sizes.q_lora_rank:
            self.q_a_proj = Linear(inputs, sizes.q_lora_rank)
            self.q_a_layernorm = RMSNorm(sizes.q_lora_rank, shape.eps)
            self.q_b_proj = Linear(sizes.q_lora_rank, heads * qk)
        else:
            self.q_proj = Linear(inputs, heads * qk)
        self.kv_a_proj_with_mqa = Linear(inputs, sizes.kv_lora_rank + sizes.qk_rope_head_dim)
        self.kv_a_layernorm = RMSNorm(sizes.kv_lora_rank, shape.eps)
        expanded = heads * (sizes.qk_nope_head_dim + sizes.v_head_dim)
        self.kv_b_proj = Linear(sizes.kv_lora_rank, expanded)
        self.o_proj = Linear(heads * sizes.v_head_dim, shape.width)
        # This family applies YaRN's temperature to the whole score, not only to the turning part.
        heat = 1 + 0.1 * (rope.mscale_all_dim or 0) * math.log(max(rope.factor or 1, 1))
        self.heads = Heads(layer, heads, heads, sizes.dim, scale=heat**2 * qk**-0.5)

    def forward(self, x: Tensor, attend: Attend, norm: RMSNorm | None, residual: Tensor) -> Tensor:
        sizes, count = self.sizes, self.heads.queries
        if sizes.q_lora_rank:
            q = self.q_b_proj(self.q_a_proj(x, norm), self.q_a_layernorm)
        else:
            q = self.q_proj(x, norm)
        latent, k_turning = self.kv_a_proj_with_mqa(x, norm).tensor_split([sizes.kv_lora_rank], 1)
        kv = self.kv_b_proj(latent.contiguous(), self.kv_a_layernorm)
        q_still, q_turning = q.unflatten(1, (count, -1)).tensor_split([sizes.qk_nope_head_dim], 2)
        k_still, v = kv.unflatten(1, (count, -1)).tensor_split([sizes.qk_nope_head_dim], 2)

        def head(turning: Tensor, still: Tensor) -> Tensor:
            # Checkpoints pair neighbours, and our RoPE pairs the two halves.
            return torch.cat([turning[..., 0::2], turning[..., 1::2], still], dim=2)

        parts = head(q_turning, q_still), head(k_turning[:, None].expand(-1, count, -1), k_still), v
        qkv = torch.cat([F.pad(part, (0, sizes.dim - part.shape[2])) for part in parts], dim=1)
        out = attend(self.heads, qkv.flatten(1)).unflatten(1, (count, -1))[..., : sizes.v_head_dim]
        return self.o_proj(out.flatten(1).contiguous(), residual=residual)
