"""What llama.cpp's converter does to each architecture: its keys, and how it lays tensors out."""

import math
import re

import gguf
import numpy as np

# By model type, where GGUF has another name.
_ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "minimax_m2": "minimax-m2",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
}
# The converter renames these before it looks them up in `gguf`'s table.
_RENAMED = {
    r"block_sparse_moe\.experts\.w1": "mlp.experts.gate_proj",
    r"block_sparse_moe\.experts\.w2": "mlp.experts.down_proj",
    r"block_sparse_moe\.experts\.w3": "mlp.experts.up_proj",
    r"(experts\.\w+_proj)_bias$": r"\1.bias",
    r"(experts\.\w+_proj|sinks|layer_scalar)$": r"\1.weight",
    r"e_score_correction_bias": "e_score_correction.bias",
    r"dt_bias": "dt_proj.bias",
    r"language_model\.": "",
}
# A key, and the config fields that may hold its value.
_KEYS = {
    "context_length": ["max_position_embeddings"],
    "embedding_length": ["hidden_size"],
    "block_count": ["num_hidden_layers"],
    "feed_forward_length": ["intermediate_size"],
    "attention.head_count": ["num_attention_heads"],
    "attention.head_count_kv": ["num_key_value_heads", "num_kv_heads"],
    "attention.key_length": ["head_dim"],
    "attention.value_length": ["head_dim"],
    "attention.sliding_window": ["sliding_window"],
    "attn_logit_softcapping": ["attn_logit_softcapping"],
    "final_logit_softcapping": ["final_logit_softcapping"],
    "expert_count": ["num_local_experts", "num_experts"],
    "expert_used_count": ["num_experts_per_tok"],
    "expert_feed_forward_length": ["moe_intermediate_size"],
    "expert_shared_feed_forward_length": ["shared_expert_intermediate_size"],
    "shortconv.l_cache": ["conv_L_cache"],
    "ssm.conv_kernel": ["conv_kernel", "linear_conv_kernel_dim"],
    "ssm.state_size": ["state_size", "linear_key_head_dim"],
    "ssm.time_step_rank": ["time_step_rank", "linear_num_value_heads"],
    "ssm.group_count": ["linear_num_key_heads"],
}
_EPSILONS = ["rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon"]
_LAYER_NORMED = ("bloom", "falcon", "gpt2", "nemotron", "stablelm", "starcoder2")
_ADDS_ONE_TO_GAINS = ("gemma2", "gemma3", "nemotron", "qwen35", "qwen35moe")


def architecture_of(config):
    return _ARCHITECTURES.get(config.model_type, config.model_type)


def role_of(name):
    """As "attn_q" of blk.0.attn_q.weight."""
    return name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]


def laid_out(config, arrays):
    """A checkpoint's arrays under the file's names. Their values are moved, and not changed."""
    architecture = architecture_of(config)
    (member,) = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(member, config.num_hidden_layers)
    tensors = {}
    for name, array in _stacked_experts(arrays).items():
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        for part, values in _split_gate_up(architecture, name, array).items():
            spellings = (part, part.removeprefix("transformer."))
            found = [names.get_name(each, (".weight", ".bias")) for each in spellings]
            in_file = found[0] or found[1]
            tensors[in_file] = _rearranged(config, in_file, values)
    return tensors


def stored_values(config, name, values):
    """What the file holds for the values of a tensor that is never quantised."""
    is_gain = name.endswith("norm.weight") and role_of(name) != "ssm_norm"
    if is_gain and architecture_of(config) in _ADDS_ONE_TO_GAINS:
        return values + 1
    return -np.exp(values) if role_of(name) == "ssm_a" else values


def _stacked_experts(arrays):
    stacked, experts = {}, {}
    for name, array in arrays.items():
        if match := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            experts.setdefault(match[1] + match[3], {})[int(match[2])] = array
        else:
            stacked[name] = array
    for name, by_index in experts.items():
        stacked[name] = np.stack([by_index[index] for index in sorted(by_index)])
    return stacked


def _split_gate_up(architecture, name, array):
    """GPT-OSS has its experts as [inputs, outputs], with gate and up interleaved."""
    if architecture != "gpt-oss" or ".experts." not in name:
        return {name: array}
    if array.ndim == 3:
        array = array.swapaxes(1, 2)
    if "gate_up" not in name:
        return {name: array}
    return {
        name.replace("gate_up", "gate"): array[:, ::2],
        name.replace("gate_up", "up"): array[:, 1::2],
    }


def _rearranged(config, name, array):
    architecture, role = architecture_of(config), role_of(name)
    if role in ("ssm_conv1d", "conv") and array.ndim == 3:
        array = array[:, 0]
    if architecture == "llama" and role in ("attn_q", "attn_k"):
        halves = array.reshape(-1, 2, config.head_dim // 2, *array.shape[1:])
        return halves.swapaxes(1, 2).reshape(array.shape)
    if architecture == "gpt2" and name.startswith("blk."):
        return array.T
    if architecture == "bloom" and role == "attn_qkv":
        heads = array.reshape(config.n_head, 3, -1, *array.shape[1:])
        return heads.swapaxes(0, 1).reshape(array.shape)
    if architecture == "falcon" and role == "attn_qkv":
        groups = array.reshape(config.num_kv_heads, -1, config.head_dim, config.hidden_size)
        parts = (groups[:, :-2], groups[:, -2], groups[:, -1])
        return np.concatenate([part.reshape(-1, config.hidden_size) for part in parts])
    if architecture.startswith("qwen35"):
        return _with_tiled_value_heads(config, role, array)
    return array


def _with_tiled_value_heads(config, role, array):
    key_heads = config.linear_num_key_heads

    def tiled(rows):
        by_key_head = rows.reshape(key_heads, config.linear_num_value_heads // key_heads, -1)
        return by_key_head.swapaxes(0, 1).reshape(rows.shape)

    if role in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return tiled(array)
    if role in ("attn_qkv", "ssm_conv1d"):
        first_value = 2 * key_heads * config.linear_key_head_dim
        return np.concatenate([array[:first_value], tiled(array[first_value:])])
    return tiled(array.T).T if role == "ssm_out" else array


def model_keys(config):
    """The keys under the architecture's name. None stands for one that is left out."""
    architecture = architecture_of(config)
    if architecture == "gemma4":
        return _gemma4_keys(config)
    keys = {key: _first_field(config, fields) for key, fields in _KEYS.items()}
    norm = "layer_norm" if architecture in _LAYER_NORMED else "layer_norm_rms"
    keys[f"attention.{norm}_epsilon"] = _first_field(config, _EPSILONS)
    keys |= _rope_keys(config)
    if architecture in ("bloom", "falcon", "gpt2"):
        keys["feed_forward_length"] = 4 * config.hidden_size
    elif architecture in ("gpt-oss", "minimax-m2"):
        keys["expert_feed_forward_length"] = config.intermediate_size
    elif architecture == "mamba":
        keys["ssm.inner_size"] = config.intermediate_size
        keys |= {"feed_forward_length": 0, "attention.head_count": 0}
    elif architecture == "lfm2":
        heads = config.num_key_value_heads
        keys["attention.head_count_kv"] = [0 if t == "conv" else heads for t in config.layer_types]
    elif architecture.startswith("qwen35"):
        keys["ssm.inner_size"] = config.linear_value_head_dim * config.linear_num_value_heads
        keys["full_attention_interval"] = config.layer_types.index("full_attention") + 1
        keys["rope.dimension_sections"] = [*config.rope_parameters["mrope_section"], 0]
    return keys


def _first_field(config, fields):
    values = [getattr(config, field, None) for field in fields]
    return next((value for value in values if value is not None), None)


def _rope_keys(config):
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        return {}
    keys = {}
    if "full_attention" in rope:
        keys["rope.freq_base_swa"] = float(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    keys["rope.freq_base"] = float(rope["rope_theta"])
    if "partial_rotary_factor" in rope:
        width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        keys["rope.dimension_count"] = int(width * rope["partial_rotary_factor"])
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope["rope_type"]
        keys["rope.scaling.factor"] = float(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "longrope":
        original = rope["original_max_position_embeddings"]
        stretch = config.max_position_embeddings / original
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(stretch, original))
    return keys


def _gemma4_keys(config):
    layers = config.per_layer_config
    rope = config.rope_parameters
    return {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.key_length": layers[-1].head_dim,
        "attention.key_length_swa": layers[0].head_dim,
        "attention.value_length": layers[-1].head_dim,
        "attention.value_length_swa": layers[0].head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [t == "sliding_attention" for t in config.layer_types],
        "final_logit_softcapping": config.final_logit_softcapping,
        "rope.dimension_count": layers[-1].head_dim,
        "rope.dimension_count_swa": layers[0].head_dim,
        "rope.freq_base": float(rope["full_attention"]["rope_theta"]),
        "rope.freq_base_swa": float(rope["sliding_attention"]["rope_theta"]),
    }


def rope_tensors(config):
    """The divisors of RoPE's frequencies, for the types of scaling that are stored so."""
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)
    if rope.get("rope_type") == "llama3":
        return {"rope_freqs.weight": _llama3_divisors(rope, config.head_dim)}
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{n}.weight": rope[f"{n}_factor"] for n in ("long", "short")}
    if rope.get("rope_type") == "proportional":
        pairs = config.per_layer_config[-1].head_dim // 2
        turned = int(pairs * rope["partial_rotary_factor"])
        return {"rope_freqs.weight": [1] * turned + [1e30] * (pairs - turned)}
    return {}


def _llama3_divisors(rope, head_dim):
    divisors = []
    for pair in range(0, head_dim, 2):
        wavelength = math.tau * rope["rope_theta"] ** (pair / head_dim)
        turns = rope["original_max_position_embeddings"] / wavelength
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = min(1, max(0, (turns - low) / (high - low)))
        divisors.append(1 / ((1 - kept) / rope["factor"] + kept))
    return divisors
