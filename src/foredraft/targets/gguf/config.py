"""A GGUF file's metadata as the config.json of its model.

The sizes come through transformers' table of GGUF keys. Its `gguf_file=` stops there, and leaves
the rest at the config class's defaults: RoPE scaling, most head sizes, biases, experts' sizes. So
each architecture has a function here that completes the config, and any other is refused.
"""

import re
from collections.abc import Callable
from typing import Any

from foredraft.targets.gguf.file import GgufFile
from foredraft.targets.gguf.header import damaged
from foredraft.targets.gguf.rope import read_rope
from foredraft.targets.gguf.tokenizer import read_end_tokens, read_token_id, read_tokens

Config = dict[str, Any]

_MAX_SIZE = 1 << 31  # no count or length of a model comes near this


def read_config(file: GgufFile) -> Config:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if file.architecture not in _ARCHITECTURES:
        raise file.refusal(
            f"has the architecture {file.architecture!r:.40}, which is not read from GGUF files"
        )
    _check_sizes(file)
    model_type, complete = _ARCHITECTURES[file.architecture]
    config = {"model_type": model_type} | _mapped_fields(file, model_type)
    config |= {
        "vocab_size": len(read_tokens(file)),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "bos_token_id": read_token_id(file, "bos"),
        "eos_token_id": read_end_tokens(file),
        "pad_token_id": None,
    }
    config |= complete(file)
    if "rope_parameters" in config:
        config.pop("rope_theta", None)
    config["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]]
    return config


def _check_sizes(file: GgufFile) -> None:
    """Refuse sizes that even a model on the meta device would be slow to build with."""
    for key, value in file.metadata.items():
        is_size = key.startswith(f"{file.architecture}.") and isinstance(value, int)
        if is_size and not 0 <= value < _MAX_SIZE:
            raise damaged(file.path, f"its {key!r:.80} is {value}")
    stated = file.require("{arch}.block_count", int)
    layers = {match[1] for name in file.tensors if (match := re.match(r"blk\.(\d+)\.", name))}
    if stated != len(layers) or not layers:
        raise damaged(file.path, f"it claims {stated:,} layers, and has tensors for {len(layers)}")


def _mapped_fields(file: GgufFile, model_type: str) -> Config:
    from transformers.integrations import GGUF_CONFIG_MAPPING

    names = GGUF_CONFIG_MAPPING.get(model_type) or GGUF_CONFIG_MAPPING[file.architecture]
    fields = {name: file.metadata.get(f"{file.architecture}.{key}") for key, name in names.items()}
    return {name: value for name, value in fields.items() if name and value is not None}


def _size(file: GgufFile, key: str) -> int:
    size = file.require(f"{{arch}}.{key}", int)
    if not size:
        raise damaged(file.path, f"its {file.architecture}.{key} is 0")
    return size


def _attention(file: GgufFile) -> Config:
    """The fields of grouped-query attention with RoPE."""
    heads = _size(file, "attention.head_count")
    head_dim = file.get("{arch}.attention.key_length", int)
    head_dim = head_dim or _size(file, "embedding_length") // heads
    return {
        "head_dim": head_dim,
        "num_key_value_heads": file.get("{arch}.attention.head_count_kv", int) or heads,
        "max_position_embeddings": _size(file, "context_length"),
        "rope_parameters": read_rope(file, head_dim),
    }


def _rms_attention(file: GgufFile) -> Config:
    eps = file.require("{arch}.attention.layer_norm_rms_epsilon", float)
    return _attention(file) | {"rms_norm_eps": eps}


def _llama(file: GgufFile) -> Config:
    """Mistral and Mixtral are stored as Llama too."""
    config = _rms_attention(file)
    window = file.get("{arch}.attention.sliding_window", int) or None
    if experts := file.get("{arch}.expert_count", int):
        return config | {
            "model_type": "mixtral",
            "num_local_experts": experts,
            "num_experts_per_tok": _size(file, "expert_used_count"),
            "sliding_window": window,
        }
    if window:
        return config | {"model_type": "mistral", "sliding_window": window}
    return config | {
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
    }


def _qwen3(file: GgufFile) -> Config:
    return _rms_attention(file) | {"attention_bias": "blk.0.attn_q.bias" in file.tensors}


# By GGUF's name: transformers' model type, and the fields that its table lacks.
_ARCHITECTURES: dict[str, tuple[str, Callable[[GgufFile], Config]]] = {
    "llama": ("llama", _llama),
    "qwen2": ("qwen2", _rms_attention),
    "qwen3": ("qwen3", _qwen3),
}
