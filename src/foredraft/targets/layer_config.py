"""Reading a layer's sizes and RoPE from a transformers config, under any family's field names."""

import math
from typing import Any

from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope

# For a config that states none, as a recurrent model's may not.
_DEFAULT_HEAD_DIM = 64
_DEFAULT_MLP_RATIO = 4
_DEFAULT_NORM_EPS = 1e-6


def read_size(config: Any, *names: str) -> int | None:
    """The first of these fields that is a positive integer. Of a per-layer list, the last entry."""
    for name in names:
        value = getattr(config, name, None)
        if isinstance(value, list | tuple) and value:
            value = value[-1]
        if isinstance(value, int) and value > 0:
            return value
    return None


def read_layer_shape(config: Any, width: int) -> LayerShape:
    """A plain Llama layer of about the size of the layer that `config` describes."""
    heads = read_size(config, "num_attention_heads") or max(1, width // _DEFAULT_HEAD_DIM)
    kv_heads = read_size(config, "num_key_value_heads", "num_kv_heads") or heads
    # MLA's head_dim is only the rotated part of a head.
    head_dim_field = "v_head_dim" if _uses_mla(config) else "head_dim"
    head_dim = read_size(config, head_dim_field) or max(2, width // heads)
    return LayerShape(
        width=width,
        mlp_width=_mlp_width(config, width),
        heads=heads,
        kv_heads=math.gcd(heads, kv_heads),
        head_dim=head_dim + head_dim % 2,  # RoPE rotates pairs
        eps=_norm_eps(config),
    )


def read_rope_parameters(config: Any, layer_type: str | None) -> dict[str, Any]:
    """`rope_parameters`. Where they are keyed by layer type, this type's, or else the last."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_type = {key: value for key, value in parameters.items() if isinstance(value, dict)}
    if not by_type:
        return parameters
    return by_type.get(layer_type) or list(by_type.values())[-1]


def read_unscaled_rope(config: Any, layer_type: str | None, head_dim: int) -> Rope:
    """The layer's RoPE without context scaling, which a drafter trained on short texts omits."""
    parameters = read_rope_parameters(config, layer_type)
    rotated_share = parameters.get("partial_rotary_factor") or 1
    is_partial = rotated_share < 1 and head_dim * rotated_share >= 2 and not _uses_mla(config)
    return Rope(
        rope_type="proportional" if parameters.get("rope_type") == "proportional" else "default",
        rope_theta=parameters.get("rope_theta") or Rope().rope_theta,
        partial_rotary_factor=rotated_share if is_partial else None,
    )


def _uses_mla(config: Any) -> bool:
    return read_size(config, "kv_lora_rank") is not None


def _mlp_width(config: Any, width: int) -> int:
    if stated := read_size(config, "intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner"):
        return stated
    # Where every layer is a mixture, the experts that one token uses stand in for its MLP.
    if expert_width := read_size(config, "moe_intermediate_size"):
        active_experts = read_size(config, "num_experts_per_tok") or 1
        return active_experts * expert_width
    return _DEFAULT_MLP_RATIO * width


def _norm_eps(config: Any) -> float:
    for name in ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_eps"):
        if eps := getattr(config, name, None):
            return eps
    return _DEFAULT_NORM_EPS
