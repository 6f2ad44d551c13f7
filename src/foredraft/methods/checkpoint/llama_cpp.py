"""What every drafter's GGUF file for llama.cpp has: its layers' sizes, its RoPE and its names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope
from foredraft.targets.interface import TargetSpec

GGUF_FILE = "drafter.gguf"
GGUF_VERSION_KEY = "foredraft.format_version"  # it also marks the file as ours

# llama.cpp's name for each of our modules. Those of a layer follow "blk.N.".
_NAMES = {
    "embed_tokens": "token_embd",
    "fc": "fc",
    "norm": "output_norm",
    "lm_head": "output",
}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "hidden_norm": "attn_norm_2",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_LAYER_WEIGHT = re.compile(r"layers\.(\d+)\.(.+)\.weight")
_STOPPED = 1e30  # divides the frequency of a pair that does not rotate


@dataclass(frozen=True)
class GgufContents:
    """A drafter as llama.cpp loads it."""

    architecture: str
    settings: dict[str, Any]  # by their keys, less the architecture that each starts with
    tensors: dict[str, Tensor]
    mask_token: int | None = None


def layer_settings(shape: LayerShape, layers: int, spec: TargetSpec) -> dict[str, Any]:
    return {
        "vocab_size": spec.vocabulary,
        "context_length": spec.context,
        "block_count": layers,
        "embedding_length": shape.width,
        "feed_forward_length": shape.mlp_width,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "attention.layer_norm_rms_epsilon": float(shape.eps),
    }


def rope_contents(rope: Rope, head_dim: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """RoPE's settings and tensors.

    Every scaling is written as a divisor for each frequency and an amplitude, so that nothing
    depends on llama.cpp's own formulas for it.
    """
    frequencies = rope.frequencies(head_dim)
    num_pairs = len(frequencies)
    amplitude = rope.table(head_dim, torch.zeros(1))[0, 0]  # its cosine at position 0
    settings = {
        "rope.freq_base": float(rope.rope_theta),
        "rope.dimension_count": 2 * num_pairs,
        "rope.scaling.attn_factor": float(amplitude),
    }
    if rope.rope_type == "default":
        return settings, {}
    plain = Rope(rope_theta=rope.rope_theta).frequencies(2 * num_pairs)
    divisors = torch.ones(head_dim // 2)
    divisors[:num_pairs] = (plain / frequencies).clamp(max=_STOPPED)
    return settings, {"rope_freqs.weight": divisors}


def renamed(tensors: Mapping[str, Tensor], own_names: Mapping[str, str]) -> dict[str, Tensor]:
    """Our tensors under llama.cpp's names. `own_names` are those of one method's own modules."""
    names = _NAMES | dict(own_names)
    result = {}
    for name, tensor in tensors.items():
        in_layer = _LAYER_WEIGHT.fullmatch(name)
        module, _, kind = name.rpartition(".")
        if in_layer and in_layer[2] in _LAYER_NAMES:
            result[f"blk.{in_layer[1]}.{_LAYER_NAMES[in_layer[2]]}.weight"] = tensor
        elif module in names:
            result[f"{names[module]}.{kind}"] = tensor
        else:
            raise ForedraftError(f"llama.cpp has no place for {name}; choose another engine")
    return result


def vocabulary_tensors(ids: Tensor, spec: TargetSpec) -> dict[str, Tensor]:
    """llama.cpp's `d2t` holds token ids, where the safetensors' holds offsets."""
    return {"d2t": ids.long()} if len(ids) < spec.vocabulary else {}
