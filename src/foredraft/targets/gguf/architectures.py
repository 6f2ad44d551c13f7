"""The architectures that are read from GGUF files, and what each adds to its config.

Where a file does not hold a setting, the value is the one that llama.cpp assumes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from foredraft.targets.gguf.file import GgufFile
from foredraft.targets.gguf.header import damaged
from foredraft.targets.gguf.rope import read_proportional_rope, read_rope, read_theta

Config = dict[str, Any]

# The depths of Gemma 2 and Gemma 3 27B, which scale attention by the width over the heads.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


class Architecture(NamedTuple):
    model_type: str  # in transformers
    complete: Callable[[GgufFile], Config]  # gives the fields that transformers' table lacks


def _size(file: GgufFile, key: str) -> int:
    size = file.require(f"{{arch}}.{key}", int)
    if not size:
        raise damaged(file.path, f"its {file.architecture}.{key} is 0")
    return size


def _per_layer(file: GgufFile, key: str) -> list[int]:
    """A size that may be given once, or for each layer."""
    num_layers = _size(file, "block_count")
    if not isinstance(file.metadata.get(f"{file.architecture}.{key}"), list):
        return [_size(file, key)] * num_layers
    sizes = file.get_list(f"{{arch}}.{key}", int) or []
    if len(sizes) != num_layers:
        raise damaged(file.path, f"its {key} does not have one value for each layer")
    return sizes


def _has(file: GgufFile, name: str, layer: int = 0) -> bool:
    return f"blk.{layer}.{name}" in file.tensors


def _head_dim(file: GgufFile) -> int:
    stated = file.get("{arch}.attention.key_length", int)
    return stated or _size(file, "embedding_length") // _size(file, "attention.head_count")


def _kv_heads(file: GgufFile) -> int:
    return file.get("{arch}.attention.head_count_kv", int) or _size(file, "attention.head_count")


def _window(file: GgufFile) -> int | None:
    return file.get("{arch}.attention.sliding_window", int) or None


def _rms_eps(file: GgufFile) -> float:
    return file.require("{arch}.attention.layer_norm_rms_epsilon", float)


def _layer_norm_eps(file: GgufFile) -> float:
    return file.require("{arch}.attention.layer_norm_epsilon", float)


def _attention(file: GgufFile) -> Config:
    """The fields of grouped-query attention with RoPE."""
    head_dim = _head_dim(file)
    return {
        "hidden_size": _size(file, "embedding_length"),
        "num_attention_heads": _size(file, "attention.head_count"),
        "num_key_value_heads": _kv_heads(file),
        "head_dim": head_dim,
        "max_position_embeddings": _size(file, "context_length"),
        "rope_parameters": read_rope(file, head_dim),
    }


def _rms_attention(file: GgufFile) -> Config:
    return _attention(file) | {"rms_norm_eps": _rms_eps(file)}


def _layer_types(file: GgufFile, period: int, window: int | None) -> list[str]:
    """By default, each `period`-th layer attends to all the text, and the others to a window."""
    key = "{arch}.attention.sliding_window_pattern"
    num_layers = _size(file, "block_count")
    slides = file.metadata.get(key.format(arch=file.architecture))
    if not isinstance(slides, list):
        period = file.get(key, int) or period
        slides = [(layer + 1) % period != 0 for layer in range(num_layers)]
    if len(slides) != num_layers:
        raise damaged(file.path, "its sliding_window_pattern is not one value for each layer")
    return ["sliding_attention" if window and each else "full_attention" for each in slides]


def _experts(file: GgufFile, count_field: str, width_field: str) -> Config:
    """The experts' width is read from a tensor, since older files do not state it."""
    experts = file.tensors.get("blk.0.ffn_down_exps.weight")
    if experts is None:
        raise file.refusal("does not have its experts as one tensor in each layer")
    count = _size(file, "expert_count")
    used = _size(file, "expert_used_count")
    if used > count:
        raise damaged(file.path, f"it uses {used} of {count} experts")
    return {count_field: count, "num_experts_per_tok": used, width_field: experts.shape[-1]}


def _llama(file: GgufFile) -> Config:
    """Mistral and Mixtral are stored as Llama too."""
    config = _rms_attention(file)
    if "partial_rotary_factor" in config["rope_parameters"]:
        raise file.refusal("turns only part of each head with RoPE, as no Llama does")
    if file.get("{arch}.expert_count", int):
        config |= _experts(file, "num_local_experts", "intermediate_size")
        return config | {"model_type": "mixtral", "sliding_window": _window(file)}
    if _window(file):
        return config | {"model_type": "mistral", "sliding_window": _window(file)}
    return config | {
        "attention_bias": _has(file, "attn_q.bias"),
        "mlp_bias": _has(file, "ffn_up.bias"),
    }


def _qwen3(file: GgufFile) -> Config:
    return _rms_attention(file) | {"attention_bias": _has(file, "attn_q.bias")}


def _qwen2_moe(file: GgufFile) -> Config:
    config = _rms_attention(file) | _experts(file, "num_experts", "moe_intermediate_size")
    shared = file.get("{arch}.expert_shared_feed_forward_length", int)
    return config | {
        "shared_expert_intermediate_size": shared or _size(file, "feed_forward_length"),
        "norm_topk_prob": False,
    }


def _qwen3_moe(file: GgufFile) -> Config:
    experts = _experts(file, "num_experts", "moe_intermediate_size")
    return _qwen3(file) | experts | {"norm_topk_prob": True}


def _qwen35(file: GgufFile) -> Config:
    """The file counts its MTP modules as layers."""
    config = _rms_attention(file)
    sections = file.get_list("{arch}.rope.dimension_sections", int) or []
    config["rope_parameters"] |= {
        "mrope_section": [section for section in sections if section],
        "mrope_interleaved": True,
    }
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    mtp_modules = file.get("{arch}.nextn_predict_layers", int) or 0
    value_heads = _size(file, "ssm.time_step_rank")
    if file.get("{arch}.expert_count", int):
        config |= _experts(file, "num_experts", "moe_intermediate_size")
        config["shared_expert_intermediate_size"] = _size(file, "expert_shared_feed_forward_length")
    else:
        config["intermediate_size"] = _size(file, "feed_forward_length")
    return config | {
        "num_hidden_layers": _size(file, "block_count") - mtp_modules,
        "full_attention_interval": _size(file, "full_attention_interval"),
        "linear_conv_kernel_dim": _size(file, "ssm.conv_kernel"),
        "linear_key_head_dim": _size(file, "ssm.state_size"),
        "linear_num_key_heads": _size(file, "ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": _size(file, "ssm.inner_size") // value_heads,
    }


def _gemma(file: GgufFile) -> Config:
    config = _rms_attention(file)
    is_27b = _size(file, "block_count") == _GEMMA_27B_LAYERS[file.architecture]
    width_per_head = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": width_per_head if is_27b else config["head_dim"],
        "attn_logit_softcapping": file.get("{arch}.attn_logit_softcapping", float),
        "final_logit_softcapping": file.get("{arch}.final_logit_softcapping", float),
    }


def _gemma2(file: GgufFile) -> Config:
    """Its first files state neither the window nor the soft caps."""
    config = _gemma(file)
    window = _window(file) or 4096
    return config | {
        "sliding_window": window,
        "layer_types": _layer_types(file, period=2, window=window),
        "attn_logit_softcapping": config["attn_logit_softcapping"] or 50.0,
        "final_logit_softcapping": config["final_logit_softcapping"] or 30.0,
    }


def _gemma3(file: GgufFile) -> Config:
    config = _gemma(file)
    return config | {
        "layer_types": _layer_types(file, period=6, window=_window(file)),
        "rope_parameters": _with_local_rope(file, config["rope_parameters"]),
    }


def _with_local_rope(file: GgufFile, full_attention: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": read_theta(file, "freq_base_swa")}
    return {"full_attention": full_attention, "sliding_attention": local}


def _gemma4(file: GgufFile) -> Config:
    """Its full-attention layers, of which the last is one, have heads of another size."""
    kv_heads = _per_layer(file, "attention.head_count_kv")
    mlp_widths = _per_layer(file, "feed_forward_length")
    layer_types = _layer_types(file, period=6, window=_window(file))
    first_full = layer_types.index("full_attention") if "full_attention" in layer_types else 0
    config = {
        "head_dim": _size(file, "attention.key_length_swa"),
        "global_head_dim": _head_dim(file),
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[-1],
        "attention_k_eq_v": not _has(file, "attn_v.weight", first_full),
        "num_kv_shared_layers": file.get("{arch}.attention.shared_kv_layers", int) or 0,
        "intermediate_size": mlp_widths[0],
        "use_double_wide_mlp": mlp_widths[-1] != mlp_widths[0],
        "hidden_size_per_layer_input": file.get("{arch}.embedding_length_per_layer_input", int),
        "vocab_size_per_layer_input": len(file.require("tokenizer.ggml.tokens", list)),
        "layer_types": layer_types,
        "final_logit_softcapping": file.get("{arch}.final_logit_softcapping", float),
        "rope_parameters": _with_local_rope(file, read_proportional_rope(file, _head_dim(file))),
    }
    if file.get("{arch}.expert_count", int):
        config |= _experts(file, "num_experts", "moe_intermediate_size")
        config |= {"enable_moe_block": True, "top_k_experts": config["num_experts_per_tok"]}
    return config


def _phi3(file: GgufFile) -> Config:
    original = file.get("{arch}.rope.scaling.original_context_length", int)
    return _rms_attention(file) | {
        "sliding_window": _window(file),
        "original_max_position_embeddings": original or _size(file, "context_length"),
    }


def _gpt_oss(file: GgufFile) -> Config:
    config = _rms_attention(file) | _experts(file, "num_local_experts", "intermediate_size")
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)
    window = _size(file, "attention.sliding_window")
    layer_types = _layer_types(file, period=2, window=window)
    return config | {"sliding_window": window, "layer_types": layer_types}


def _minimax_m2(file: GgufFile) -> Config:
    return _rms_attention(file) | _experts(file, "num_local_experts", "intermediate_size")


def _lfm2(file: GgufFile) -> Config:
    """Its convolution layers are those with no KV heads."""
    kv_heads = _per_layer(file, "attention.head_count_kv")
    return {
        "num_key_value_heads": max(kv_heads),
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "block_auto_adjust_ff_dim": False,
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in file.tensors),
        "norm_eps": _rms_eps(file),
        "rope_parameters": read_rope(file, _head_dim(file)),
    }


def _stablelm(file: GgufFile) -> Config:
    config = _attention(file)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config | {
        "use_qkv_bias": _has(file, "attn_q.bias"),
        "use_parallel_residual": not _has(file, "ffn_norm.weight"),
    }


def _starcoder2(file: GgufFile) -> Config:
    use_bias = _has(file, "attn_q.bias")
    return _attention(file) | {"use_bias": use_bias, "sliding_window": _window(file)}


def _nemotron(file: GgufFile) -> Config:
    config = _attention(file)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config | {"norm_eps": _layer_norm_eps(file)}


def _falcon(file: GgufFile) -> Config:
    has_two_norms = _has(file, "attn_norm_2.weight")
    return {
        "num_kv_heads": _kv_heads(file),
        "new_decoder_architecture": has_two_norms or _kv_heads(file) > 1,
        "num_ln_in_parallel_attn": 2 if has_two_norms else 1,
        "layer_norm_epsilon": _layer_norm_eps(file),
        "rope_parameters": read_rope(file, _head_dim(file)),
    }


def _bloom(file: GgufFile) -> Config:
    """No tensor's shape would show a wrong number of heads, here or in GPT-2."""
    return {"n_head": _size(file, "attention.head_count")}


def _gpt2(file: GgufFile) -> Config:
    return {
        "n_head": _size(file, "attention.head_count"),
        "n_positions": _size(file, "context_length"),
        "n_inner": _size(file, "feed_forward_length"),
    }


def _mamba(file: GgufFile) -> Config:
    if file.get("{arch}.ssm.dt_b_c_rms", bool):
        return {"model_type": "falcon_mamba"}
    return {}


# By their names in GGUF.
ARCHITECTURES = {
    "bloom": Architecture("bloom", _bloom),
    "falcon": Architecture("falcon", _falcon),
    "gemma2": Architecture("gemma2", _gemma2),
    "gemma3": Architecture("gemma3_text", _gemma3),
    "gemma4": Architecture("gemma4_text", _gemma4),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "gpt2": Architecture("gpt2", _gpt2),
    "lfm2": Architecture("lfm2", _lfm2),
    "llama": Architecture("llama", _llama),
    "mamba": Architecture("mamba", _mamba),
    "minimax-m2": Architecture("minimax_m2", _minimax_m2),
    "nemotron": Architecture("nemotron", _nemotron),
    "phi3": Architecture("phi3", _phi3),
    "qwen2": Architecture("qwen2", _rms_attention),
    "qwen2moe": Architecture("qwen2_moe", _qwen2_moe),
    "qwen3": Architecture("qwen3", _qwen3),
    "qwen35": Architecture("qwen3_5_text", _qwen35),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen35),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "stablelm": Architecture("stablelm", _stablelm),
    "starcoder2": Architecture("starcoder2", _starcoder2),
}
