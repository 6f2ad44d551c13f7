"""An HF model's multi-head latent attention, run on its latent and not on what that expands to.

A head's key is a linear map of the latent, so its query can be mapped the other way instead. Its
value is another, which can wait until after the weighted sum. All heads then share one vector for
each token: the latent, and the rotated part of the key.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.targets.hf.hooks import replace_methods


class LatentMaps:
    """One attention module's maps from its latent to each head's key and value."""

    def __init__(self, module: Any, like: Tensor) -> None:
        """`like` has the dtype and the device of the module's activations."""
        rank = module.kv_lora_rank
        # Running the projection reads it whatever form it has: quantised, or with an adapter.
        identity = torch.eye(rank, dtype=like.dtype, device=like.device)[None, None]
        no_rope = like.new_zeros(1, 1, rank, module.qk_rope_head_dim)
        keys, values = type(module).expand_kv(module, identity, no_rope)
        self._to_latent = keys[
            ..., : module.qk_nope_head_dim
        ].mT.contiguous()  # [1, heads, _, rank]
        self._to_values = values.contiguous()  # [1, heads, rank, value size]

    def queries(self, query: Tensor) -> Tensor:
        """[1, heads, T, unrotated + rotated] -> [1, heads, T, rank + rotated]"""
        unrotated, rotated = query.tensor_split([self._to_latent.shape[2]], dim=3)
        return torch.cat([unrotated @ self._to_latent, rotated], dim=3)

    def outputs(self, mixed: Tensor) -> Tensor:
        """Attention's output [1, T, heads, rank or more] -> [1, T, heads, value size]"""
        latents = mixed[..., : self._to_values.shape[2]].transpose(1, 2)
        return (latents @ self._to_values).transpose(1, 2)


def find_latent_attention(layers: nn.Module) -> list[nn.Module]:
    """The MLA modules in `layers`, known by the method with which transformers expands them."""
    return [module for module in layers.modules() if hasattr(module, "expand_kv")]


def keep_latent(modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Have these modules pass [1, 1, T, rank + rotated] to attention, as both key and value."""

    def join(latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        vector = torch.cat([latent, rotated], dim=3)
        return vector, vector

    return replace_methods("expand_kv", dict.fromkeys(modules, join))
