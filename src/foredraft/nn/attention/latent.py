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
    """The sizes of multi-head latent attention, under the names that configs give them."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int

    @property
    def dim(self) -> int:
        """The head size in the KV cache, where keys and values are expanded and padded alike."""
        dim = max(self.qk_rope_head_dim + self.qk_nope_head_dim, self.v_head_dim)
        return dim + dim % 2

    def narrow(self, rope: Rope) -> Rope:
        """`rope` for a head of size `dim`, of which only the first `qk_rope_head_dim` rotate."""
        # The half keeps dim * share from being rounded down to one dimension too few.
        share = (self.qk_rope_head_dim + 0.5) / self.dim
        return rope.model_copy(update={"partial_rotary_factor": share})


class LatentAttention(nn.Module):
    """A drop-in for `Attention` that expands the latent to keys and values before caching."""

    def __init__(
        self, shape: LayerShape, sizes: Latent, rope: Rope, layer: int, inputs: int
    ) -> None:
        super().__init__()
        self.sizes = sizes
        heads = shape.heads
        qk_dim = sizes.qk_nope_head_dim + sizes.qk_rope_head_dim
        if sizes.q_lora_rank:
            self.q_a_proj = Linear(inputs, sizes.q_lora_rank)
            self.q_a_layernorm = RMSNorm(sizes.q_lora_rank, shape.eps)
            self.q_b_proj = Linear(sizes.q_lora_rank, heads * qk_dim)
        else:
            self.q_proj = Linear(inputs, heads * qk_dim)
        self.kv_a_proj_with_mqa = Linear(inputs, sizes.kv_lora_rank + sizes.qk_rope_head_dim)
        self.kv_a_layernorm = RMSNorm(sizes.kv_lora_rank, shape.eps)
        expanded = heads * (sizes.qk_nope_head_dim + sizes.v_head_dim)
        self.kv_b_proj = Linear(sizes.kv_lora_rank, expanded)
        self.o_proj = Linear(heads * sizes.v_head_dim, shape.width)
        # This family applies YaRN's temperature to the whole score, not only to the rotated part.
        mscale = 1 + 0.1 * (rope.mscale_all_dim or 0) * math.log(max(rope.factor or 1, 1))
        self.heads = Heads(layer, heads, heads, sizes.dim, scale=mscale**2 * qk_dim**-0.5)

    def forward(self, x: Tensor, attend: Attend, norm: RMSNorm | None, residual: Tensor) -> Tensor:
        sizes = self.sizes
        num_heads = self.heads.queries
        if sizes.q_lora_rank:
            q = self.q_b_proj(self.q_a_proj(x, norm), self.q_a_layernorm)
        else:
            q = self.q_proj(x, norm)
        latent, k_rope = self.kv_a_proj_with_mqa(x, norm).tensor_split([sizes.kv_lora_rank], 1)
        kv = self.kv_b_proj(latent.contiguous(), self.kv_a_layernorm)
        # Each of these is [T, heads, its size]. All heads share `k_rope`.
        q_nope, q_rope = q.unflatten(1, (num_heads, -1)).tensor_split([sizes.qk_nope_head_dim], 2)
        k_nope, v = kv.unflatten(1, (num_heads, -1)).tensor_split([sizes.qk_nope_head_dim], 2)
        q = _join_head(q_rope, q_nope)
        k = _join_head(k_rope[:, None].expand(-1, num_heads, -1), k_nope)

        padded = [F.pad(part, (0, sizes.dim - part.shape[2])) for part in (q, k, v)]
        out = attend(self.heads, torch.cat(padded, dim=1).flatten(1))
        out = out.unflatten(1, (num_heads, -1))[..., : sizes.v_head_dim]
        return self.o_proj(out.flatten(1).contiguous(), residual=residual)


def _join_head(rope_part: Tensor, nope_part: Tensor) -> Tensor:
    # These checkpoints rotate neighbouring dimensions together, and our RoPE pairs the two halves.
    return torch.cat([rope_part[..., 0::2], rope_part[..., 1::2], nope_part], dim=2)
