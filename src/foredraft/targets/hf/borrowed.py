"""A decoder layer of the target's own HF class, for drafters that are built from one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from foredraft.kernels.operands import Attend, Heads
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.layers import Foreign
from foredraft.targets.config import ModelConfig
from foredraft.targets.hf.hooks import configs_of, fuse_qkv, replace_attention
from foredraft.targets.hf.loading import compute_in_fp32
from foredraft.targets.hf.parts import find_parts
from foredraft.targets.interface import UnsupportedModel

_MROPE_AXES = 3  # time, height and width, which are all equal for text


class BorrowedLayer(Foreign):
    """A layer like the target's layer `index`, on the meta device until `install`.

    It applies its own RoPE, and calls our attention.
    """

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        kind = config.layer_kinds[index] if config.layer_kinds else "full_attention"
        parts = find_parts(config.skeleton())
        rotary = getattr(parts.decoder, "rotary_emb", None)
        if rotary is None:
            raise UnsupportedModel("it has no RoPE")
        if kind not in ("full_attention", "sliding_attention"):
            raise UnsupportedModel(f"its layers are of type {kind}")
        self.layer = parts.layers[index]
        # The skeleton's has no values, so it is built again. The tuple keeps it from becoming a
        # submodule, which would put it among the drafter's weights.
        with torch.device("cpu"):
            self._rotary = (type(rotary)(config=rotary.config),)
        self._configs = configs_of(parts.decoder, self.layer)
        for layer_config in self._configs:
            layer_config._experts_implementation = "eager"

    def set_window(self, window: int | None) -> None:
        """Make the layer slide, or with None attend in full.

        This is for EXAONE, whose full-attention layers also go without RoPE.
        """
        attention: Any = self.layer.get_submodule("self_attn")
        attention.is_sliding = window is not None
        if window:
            attention.sliding_window = window

    def install(self, kernels: Kernels, tensors: Mapping[str, Tensor]) -> None:
        """Load these weights for decoding on `kernels`."""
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
        """Hidden states [T, H] at `positions` [T] -> [T, H]."""

        def attention(
            _module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
        ) -> Tensor:
            head_dim = max(query.shape[3], value.shape[3])
            heads = Heads(
                layer=0,
                queries=query.shape[1],
                kv=key.shape[1],
                dim=head_dim,
                window=options.get("sliding_window"),
                scale=options["scaling"],
            )
            output = attend(heads, fuse_qkv(query, key, value, head_dim))
            return output.view(1, len(x), -1, head_dim)[..., : value.shape[3]]

        rotary = self._rotary[0]
        position_ids = positions[None].to(x.device)  # [1, T]
        rope_positions = position_ids
        if hasattr(rotary, "mrope_section"):
            rope_positions = position_ids.expand(_MROPE_AXES, 1, -1)
        cos_sin = rotary(x[None], rope_positions)
        with replace_attention(self._configs, attention):
            output = self.layer(
                x[None], position_embeddings=cos_sin, attention_mask=None, position_ids=position_ids
            )
        return output[0].contiguous()

    @torch.no_grad()
    def heads(self, example: Tensor) -> Heads:
        """The attention's sizes, which a KV cache needs. It runs the layer on `example` [1, H]."""
        calls = []

        def record(heads: Heads, qkv: Tensor) -> Tensor:
            calls.append(heads)
            return qkv[:, : heads.queries * heads.dim]  # any tensor of the output's shape

        self(example, record, torch.zeros(1, dtype=torch.long))
        return calls[0]
