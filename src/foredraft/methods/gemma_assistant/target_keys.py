"""The target's keys and values in training, where there is no KV cache to read them from.

They are a function of one layer's input, which a feature set stores as an aux hidden state.
"""

import re

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.kernels.operands import Heads
from foredraft.methods.gemma_assistant.config import Reading
from foredraft.nn.attention.unrolled import KeysValues, rotated
from foredraft.nn.rope import Rope
from foredraft.nn.weights import open_weights
from foredraft.targets.source import TargetSource

_TEXT_LAYER = r"(?:model\.|language_model\.)*layers\.{}\.(?:self_attn\.)?({})"
_NORMS = ("input_layernorm.weight", "k_norm.weight")
_KEYS = "k_proj.weight"
_VALUES = "v_proj.weight"  # a full-attention layer may lack it, and take its keys as its values


class TargetKeys:
    """The frozen weights with which one layer of the target makes its keys and values."""

    def __init__(self, source: TargetSource, reading: Reading, device: torch.device) -> None:
        text_config = source.config.text
        kind = source.config.layer_kinds[reading.target_layer]
        self._rope = Rope.from_config({"rope_parameters": text_config.rope_parameters[kind]})
        self._eps = text_config.rms_norm_eps
        self._heads = Heads(layer=0, queries=0, kv=reading.kv_heads, dim=reading.head_dim)
        weights = _read_weights(source, reading.target_layer)
        self._weights = {name: tensor.to(device, torch.float32) for name, tensor in weights.items()}

    @torch.no_grad()
    def __call__(self, inputs: Tensor, positions: Tensor) -> KeysValues:
        """From the layer's `inputs` [T, H] at `positions` [T]."""
        weights = self._weights
        input_norm, key_norm = (weights[name] for name in _NORMS)
        normed = F.rms_norm(inputs, inputs.shape[1:], input_norm, self._eps)
        by_head = (self._heads.kv, self._heads.dim)
        keys = F.linear(normed, weights[_KEYS]).unflatten(1, by_head)
        values = keys
        if _VALUES in weights:
            values = F.linear(normed, weights[_VALUES]).unflatten(1, by_head)
        keys = F.rms_norm(keys, by_head[1:], key_norm.to(keys.dtype), self._eps)
        values = F.rms_norm(values, by_head[1:], None, self._eps)
        both = torch.cat([keys, values], dim=1).flatten(1)
        _, keys, values = rotated(self._heads, both, self._rope, positions)
        return keys, values


def _read_weights(source: TargetSource, layer: int) -> dict[str, Tensor]:
    """By the ends of their names. Only the shards that hold them are fetched."""
    name = source.spec.name
    if len(source.folders) > 1:
        raise ForedraftError(
            f"outside decoding, Gemma 4's assistant needs the key weights of {name} as they are "
            "used; merge the adapter into it"
        )
    parts = "|".join(map(re.escape, (*_NORMS, _KEYS, _VALUES)))
    pattern = re.compile(_TEXT_LAYER.format(layer, parts))
    if source.is_gguf:
        stored = source.checkpoint.stored
    else:
        stored = open_weights(name, "target", lambda key: bool(pattern.fullmatch(key)))
    found = {}
    for key, tensor in stored.items():
        match = pattern.fullmatch(key)
        if match and (tensor.dtype is not None or source.is_gguf):  # GGUF's blocks are widened
            found[match[1]] = tensor.read()
    if not found.keys() >= {*_NORMS, _KEYS} or getattr(source.config.text, "attention_bias", False):
        raise ForedraftError(
            f"outside decoding, Gemma 4's assistant needs the key weights of layer {layer} of "
            f"{name}, unquantised and with no bias; give the original checkpoint"
        )
    return found
