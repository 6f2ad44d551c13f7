"""A decoder layer of the target's own type, for drafters that are built from one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from foredraft.kernels.operands import Attend, Heads
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.layers import Foreign
from foredraft.targets.config import ModelConfig
from foredraft.targets.hf.hooks import configs_of, fused, hooked
from foredraft.targets.hf.loading import compute_in_fp32
from foredraft.targets.hf.parts import find_parts
from foredraft.targets.interface import UnsupportedModel


class BorrowedLayer(Foreign):
    """Like the target's layer `index`, on the meta device. It does its own RoPE, and we attend."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        kind = config.layer_kinds[index] if config.layer_kinds else "full_attention"
        parts = find_parts(config.skeleton())
        rotary = getattr(parts.decoder, "rotary_emb", None)
        if rotary is None or kind not in ("full_attention", "sliding_attention"):
            raise UnsupportedModel(f"its layers are of type {kind}" if rotary else "it has no RoPE")
        self.layer = parts.layers[index]
        with torch.device("cpu"):  # in a tuple, so that it is not among the weights
            self._rotary = (type(rotary)(config=rotary.config),)
        self._configs = configs_of(parts.decoder, self.layer)
        for each in self._configs:
            each._experts_implementation = "eager"

    def set_window(self, window: int | None) -> None:
        """For EXAONE, whose full-attention layers also go without RoPE."""
        attention: Any = self.layer.get_submodule("self_attn")
        attention.is_sliding = window is not None
        attention.sliding_window = window or attention.sliding_window

    def install(self, kernels: Kernels, tensors: Mapping[str, Tensor]) -> None:
        if not kernels.exact:
            buffers = dict(self.layer.named_buffers())  # a router's bias needs its precision
            tensors = {
                name: tensor.to(kernels.device) if name in buffers else kernels.place(tensor)
                for name, tensor in tensors.items()
            }
        self.layer.load_state_dict(tensors, assign=True)
        self.layer.requires_grad_(False)
        if kernels.exact:
            compute_in_fp32(self.layer, kernels)

    def forward(self, x: Tensor, attend: Attend, positions: Tensor) -> Tensor:
        def attention(_: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, **more: Any) -> Tensor:
            dim, window = max(q.shape[3], v.shape[3]), more.get("sliding_window")
            heads = Heads(0, q.shape[1], k.shape[1], dim, window, scale=more["scaling"])
            out = attend(heads, fused(q, k, v, dim))
            return out.view(1, len(x), -1, dim)[..., : v.shape[3]]

        (rotary,), positions = self._rotary, positions[None].to(x.device)
        axes = positions.expand(3, 1, -1) if hasattr(rotary, "mrope_section") else positions
        angles = rotary(x[None], axes)
        with hooked(self._configs, attention):
            out = self.layer(
                x[None], position_embeddings=angles, attention_mask=None, position_ids=positions
            )
        return out[0].contiguous()

    @torch.no_grad()
    def heads(self, example: Tensor) -> Heads:
        """What it asks of a cache. `example` is one row of input."""
        seen = []

        def note(heads: Heads, qkv: Tensor) -> Tensor:
            seen.append(heads)
            return qkv[:, : heads.queries * heads.dim]

        self(example, note, torch.zeros(1, dtype=torch.long))
        return seen[0]
