"""Multi-head latent attention, as in DeepSeek-V2 and its descendants."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.kernels.operands import Attend, Heads
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.latent_cache import LatentCache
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
        """The head size once keys and values are expanded, and padded alike."""
        dim = max(self.qk_rope_head_dim + self.qk_nope_head_dim, self.v_head_dim)
        return dim + dim % 2

    @property
    def latent_dim(self) -> int:
        """The size of the one key that all heads share: the rotated part, and the latent."""
        return self.qk_rope_head_dim + self.kv_lora_rank

    def narrow(self, rope: Rope, dim: int | None = None) -> Rope:
        """`rope` for a head of size `dim`, of which only the first `qk_rope_head_dim` rotate."""
        # The half keeps dim * share from being rounded down to one dimension too few.
        share = (self.qk_rope_head_dim + 0.5) / (dim or self.dim)
        return rope.model_copy(update={"partial_rotary_factor": share})


class LatentAttention(nn.Module):
    """A drop-in for `Attention`, in two forms that compute the same function.

    Training expands the latent to each head's key and value, which takes the fewest operations.
    After `absorb`, attention runs on the latent itself, so that is all that a KV cache holds.
    """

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
        # [heads, unrotated key size, rank] and [heads, rank, value size], once it is absorbed.
        self._maps: tuple[Tensor, Tensor] | None = None

    @torch.no_grad()
    def absorb(self, kernels: Kernels) -> None:
        """Move `kv_b_proj` out of the keys and values, into the queries and the output."""
        sizes = self.sizes
        # Running the projection reads its weights however they are packed.
        weights = self.kv_b_proj(kernels.place(torch.eye(sizes.kv_lora_rank)))
        by_head = weights.unflatten(1, (self.heads.queries, -1)).transpose(0, 1)
        to_keys, to_values = by_head.tensor_split([sizes.qk_nope_head_dim], dim=2)
        self._maps = to_keys.mT.contiguous(), to_values.contiguous()
        self.heads = self.heads._replace(kv=1, dim=sizes.latent_dim)

    def forward(self, x: Tensor, attend: Attend, norm: RMSNorm | None, residual: Tensor) -> Tensor:
        sizes = self.sizes
        if sizes.q_lora_rank:
            q = self.q_b_proj(self.q_a_proj(x, norm), self.q_a_layernorm)
        else:
            q = self.q_proj(x, norm)
        q = q.unflatten(1, (self.heads.queries, -1))
        q_nope, q_rope = q.tensor_split([sizes.qk_nope_head_dim], 2)
        latent, k_rope = self.kv_a_proj_with_mqa(x, norm).tensor_split([sizes.kv_lora_rank], 1)
        form = self._attend_expanded if self._maps is None else self._attend_absorbed
        out = form(attend, q_nope, q_rope, latent.contiguous(), k_rope[:, None])
        return self.o_proj(out.flatten(1).contiguous(), residual=residual)

    def _attend_expanded(
        self, attend: Attend, q_nope: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor
    ) -> Tensor:
        """[T, heads, value size]. `latent` is [T, rank], and the rest are [T, heads or 1, size]."""
        sizes = self.sizes
        num_heads = self.heads.queries
        kv = self.kv_b_proj(latent, self.kv_a_layernorm).unflatten(1, (num_heads, -1))
        k_nope, v = kv.tensor_split([sizes.qk_nope_head_dim], 2)
        q = _join_head(q_rope, q_nope)
        k = _join_head(k_rope.expand(-1, num_heads, -1), k_nope)
        padded = [F.pad(part, (0, sizes.dim - part.shape[2])) for part in (q, k, v)]
        out = attend(self.heads, torch.cat(padded, dim=1).flatten(1))
        return out.unflatten(1, (num_heads, -1))[..., : sizes.v_head_dim]

    def _attend_absorbed(
        self, attend: Attend, q_nope: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor
    ) -> Tensor:
        """The same, with one vector for each token as the key and the value of every head."""
        assert self._maps is not None
        to_latent, to_values = self._maps
        q = _join_head(q_rope, torch.einsum("thn,hnr->thr", q_nope, to_latent))
        shared = _join_head(k_rope, self.kv_a_layernorm(latent)[:, None])
        out = attend(self.heads, torch.cat([q, shared, shared], dim=1).flatten(1))
        mixed = out.unflatten(1, (self.heads.queries, -1))[..., self.sizes.qk_rope_head_dim :]
        return torch.einsum("thr,hrv->thv", mixed, to_values)


def cache_latents(model: nn.Module, rope: Rope, kernels: Kernels) -> LatentCache:
    """Absorb the `LatentAttention` layers of a loaded model, and make their KV cache."""
    layers = [module for module in model.modules() if isinstance(module, LatentAttention)]
    for layer in layers:
        layer.absorb(kernels)
    sizes = layers[0].sizes
    dim = sizes.latent_dim
    return LatentCache(kernels, len(layers), dim, rope=sizes.narrow(rope, dim))


def _join_head(rope_part: Tensor, nope_part: Tensor) -> Tensor:
    # These checkpoints rotate neighbouring dimensions together, and our RoPE pairs the two halves.
    return torch.cat([rope_part[..., 0::2], rope_part[..., 1::2], nope_part], dim=2)
