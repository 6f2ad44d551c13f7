"""Shrinking any family's default config, while keeping each kind of layer that it has."""

import dataclasses
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
)

LAYERS, VOCABULARY = 4, 260
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks"

# Each size, with the names that families give it.
SIZES = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    (256, "max_position_embeddings n_positions max_seq_len max_target_positions context_length"),
    (128, "mamba_d_ssm"),
    (96, """intermediate_size ffn_dim n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff
        d_inner intermediate_size_mlp dense_intermediate_size mlp_intermediate_size dim_ff"""),
    (64, """hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim embed_dim
        input_embedding_size output_embedding_size embedding_dim lru_width"""),
    (32, """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank o_lora_rank
        expert_intermediate_size"""),
    (16, """head_dim kv_channels kv_lora_rank v_head_dim linear_key_head_dim linear_value_head_dim
        linear_head_dim mamba_d_head mamba_head_dim index_head_dim dim_head d_head swa_head_dim
        hidden_size_per_layer_input"""),
    # Out of reach of the check at load, as in real models, but within the sweep's.
    (24, """sliding_window attention_chunk_size window_size attention_window_size local_attention
        sliding_window_size index_topk"""),
    # With few heads, an indexer's ReLU scores tie at zero, and any of the tied keys may be picked.
    (32, "index_n_heads"),
    (8, """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads state_size
        mamba_d_state ssm_state_size chunk_size mamba_chunk_size num_experts num_local_experts
        n_routed_experts moe_num_experts laurel_rank"""),
    (LAYERS, DEPTHS),
    (4, """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads linear_num_value_heads linear_num_heads
        swa_num_attention_heads"""),
    (2, """num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k moe_topk top_k_experts
        n_group o_groups swa_num_key_value_heads index_num_heads"""),
    (1, "topk_group first_k_dense_replace n_groups mamba_n_groups depth"),
]  # fmt: skip
BY_NAME = {name: size for size, names in SIZES for name in names.split()}

# What the rules above cannot know, by the model type of a config or of a part of one.
HYBRID = ["linear_attention", "full_attention"] * 2
CONVOLVING = ["conv", "full_attention"] * 2
SHARING = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16}
SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 100},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": {
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
            for kind in ("full_attention", "sliding_attention")
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_output_size": 64},
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 2, "<image>": 3, "<|visual token 000000|>": 4}},
    "gemma3n_text": SHARING,
    "gemma4_text": SHARING,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": HYBRID},
    "inkling2_loop_text": {"unpadded_vocab_size": 250},
    "inkling2_text": {"unpadded_vocab_size": 250},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "layer_types": None},
    "lfm2": {"layer_types": CONVOLVING},
    "lfm2_moe": {"layer_types": CONVOLVING},
    "mamba2": {"num_heads": 8},
    "moshi": {"sliding_window": 256},  # as in the real model, it spans the context
    "qwen4_exp_text": INDEXER | {"indexer_budget": 24, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 16]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def shrink(config_class: Any, default: Any = None) -> dict[str, Any]:
    try:
        default = default or config_class()
        values = vars(default)
    except Exception:  # a few have no valid default
        values = {}
    declared = {field.name: field.default for field in dataclasses.fields(config_class)}
    layers = next((values[n] for n in DEPTHS.split() if n in values), None)
    small: dict[str, Any] = {}
    for name in declared.keys() - vars(PreTrainedConfig).keys():
        value = values.get(name)
        if isinstance(value, PreTrainedConfig):
            small[name] = shrink(type(value), value) | {"model_type": value.model_type}
        elif name in BY_NAME and not (value is None and "window" in name):
            small[name] = BY_NAME[name]
        elif isinstance(value, list | tuple) and len(value) == layers:
            kinds = list({repr(each): each for each in value}.values())
            small[name] = [kinds[n * len(kinds) // LAYERS] for n in range(LAYERS)]
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id"):
            small[name] = None if value is None else 1
    if "kv_lora_rank" in small:  # MLA has a key for each head, and rotates only a part
        small |= {name: size for name, size in [("num_key_value_heads", 4)] if name in small}
        small |= {name: size for name, size in [("head_dim", 8)] if name in small}
    if "is_decoder" in declared:
        small["is_decoder"] = True
    return small | SPECIAL.get(config_class.model_type, {})


def tiny_model(family: str) -> Any:
    config_class = CONFIG_MAPPING[family]
    config = config_class(**shrink(config_class))
    # Real checkpoints of a family that also sees images hold the whole model.
    sees = config_class in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    with torch.device("meta"):
        size = sum(p.numel() for p in auto.from_config(config).parameters())
    if size > 300e6:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    for weight in model.parameters():
        # Default weights are so small that the context barely matters, which would hide faults.
        weight.data += torch.randn_like(weight) * (0.15 if weight.ndim > 1 else 0.1)
    model.generation_config = GenerationConfig(pad_token_id=1, eos_token_id=VOCABULARY + 1)
    return model
