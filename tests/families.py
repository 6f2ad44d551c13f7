"""Tiny models of the families that differ most, each with the traits that make it hard."""

import tiny
import torch
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    CLIPImageProcessorPil,
    LlavaProcessor,
)

HYBRID = ["linear_attention", "full_attention"] * 2
WINDOWED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"] * 2}
MIXTURE = {"moe_intermediate_size": 24, "num_experts_per_tok": 2}
GEMMA4 = WINDOWED | {
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 3.0,
}
QWEN35 = {
    "layer_types": HYBRID,
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
UNSET = {"head_dim": tiny.UNSET}
NO_GQA = UNSET | {"num_key_value_heads": tiny.UNSET, "intermediate_size": tiny.UNSET}
MLA = (
    MIXTURE
    | UNSET
    | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 2, "topk_group": 1}
    | {"first_k_dense_replace": 1, "q_lora_rank": 20, "kv_lora_rank": 16, "v_head_dim": 10}
    | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4}
)
# With few heads, an indexer's scores tie at zero, and any of the tied keys may be picked.
SPARSE = MLA | {"index_topk": 12, "index_head_dim": 16, "index_n_heads": 32}
QWEN35_MOE = QWEN35 | MIXTURE | {"num_experts": 4, "shared_expert_intermediate_size": 24}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 14, "mamba_d_state": 6, "mamba_n_groups": 2}
MAMBA2 |= {"mamba_chunk_size": 16}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 7,
    "long_factor": [4.0] * 7,
}

# name: (model type, its tier as `--tier` and the log spell it, config)
TEXT = {
    "llama": ("llama", "dense", {}),
    "llama-gelu": ("llama", "hooked", {"hidden_act": "gelu"}),
    "mistral": ("mistral", "dense", {"sliding_window": 7}),
    "qwen3": ("qwen3", "dense", {}),
    "qwen3-moe": ("qwen3_moe", "hooked", MIXTURE | {"num_experts": 4}),
    "qwen3.5": ("qwen3_5_text", "dense", QWEN35),
    "gemma2": ("gemma2", "hooked", WINDOWED | {"attn_logit_softcapping": 0.3}),
    "gemma3": ("gemma3_text", "hooked", WINDOWED | {"query_pre_attn_scalar": 5}),
    "gemma4": ("gemma4_text", "hooked", GEMMA4),
    "gpt-oss": ("gpt_oss", "hooked", WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "deepseek-v3": ("deepseek_v3", "hooked", MLA),
    "llama4": (
        "llama4_text",
        "hooked",
        {"attention_chunk_size": 8, "floor_scale": 16, "attn_scale": 1.0, "num_local_experts": 2}
        | {"intermediate_size_mlp": 40},
    ),
    "granite": ("granite", "hooked", UNSET | {"logits_scaling": 4.0, "embedding_multiplier": 3.0}),
    "phi": ("phi", "hooked", {"head_dim": 16}),  # a biased head, and partial RoPE
    "phi3": ("phi3", "hooked", UNSET | {"pad_token_id": 0}),
    "gpt2": ("gpt2", "hooked", NO_GQA),
    "bloom": ("bloom", "opaque", NO_GQA),
    "jamba": (
        "jamba",
        "opaque",
        UNSET | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
    ),
    "lfm2": ("lfm2", "hooked", UNSET | {"layer_types": ["conv", "full_attention"] * 2}),
}
NAMES = [*TEXT, "llava"]
# More, for the tests of recurrent and sparse layers alone.
STATEFUL = {
    "qwen3.5-moe": ("qwen3_5_moe_text", "hooked", QWEN35_MOE | {"intermediate_size": tiny.UNSET}),
    "qwen3-next": ("qwen3_next", "hooked", QWEN35_MOE),
    "bamba": ("bamba", "hooked", UNSET | MAMBA2 | {"attn_layer_indices": [1], "head_dim": 16}),
    "falcon-h1": ("falcon_h1", "hooked", MAMBA2 | {"mamba_d_ssm": 112}),  # both in each layer
    "nemotron-h": (
        "nemotron_h",
        "hooked",
        {"layers_block_type": ["mamba", "attention", "mlp", "mamba"], "time_step_limit": [0.3, 2.0]}
        | {"mamba_num_heads": 8, "mamba_head_dim": 14, "ssm_state_size": 6, "n_groups": 2}
        | {"chunk_size": 16, "num_hidden_layers": tiny.UNSET},
    ),
    "deepseek-v3.2": ("deepseek_v32", "hooked", SPARSE),
    "glm-5": ("glm_moe_dsa", "hooked", SPARSE | {"indexer_types": ["full", "shared"] * 2}),
}

VISION_TEMPLATE = tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{% for p in m.content %}{{ '<think>' if p.type == 'image' else p.text }}{% endfor %}",
)
IMAGE_TOKEN = tiny.SPECIAL.index("<think>")
VISION_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
VISION_TOWER |= {"image_size": 16, "patch_size": 4}


def tier_of(name):
    return TEXT[name][1] if name in TEXT else "hooked"


def make(name, folder, **more):
    if name == "llava":
        return make_llava(folder, **more)
    family, _, config = (TEXT | STATEFUL)[name]
    return tiny.make_target(folder, family, **config | more)


def save_vision_model(folder, family, shard="1GB", **config):
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **config))
    tiny.randomize(model).save_pretrained(folder, max_shard_size=shard)
    tiny.byte_tokenizer(VISION_TEMPLATE).save_pretrained(folder)
    return folder


def make_llava(folder, **more):
    save_vision_model(
        folder,
        "llava",
        text_config=tiny.SIZES | {"model_type": "llama"},
        vision_config=VISION_TOWER | {"model_type": "clip_vision_model"},
        image_token_index=IMAGE_TOKEN,
        **more,
    )
    LlavaProcessor(
        CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16),
        tiny.byte_tokenizer(None),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        image_token="<think>",
        chat_template=VISION_TEMPLATE,
    ).save_pretrained(folder)
    return folder


def make_with_mtp(folder, count):
    """A Qwen3 MoE with `count` MTP modules, whose layers are copies of its own."""
    parts = {"pre_fc_norm_embedding": (56,), "pre_fc_norm_hidden": (56,), "norm": (56,)}

    def add(tensors):
        for key, tensor in list(tensors.items()):
            for module in range(count):
                if name := key.partition(f".layers.{module}.")[2]:
                    tensors[f"mtp.layers.{module}.{name}"] = tensor.clone()
        tensors.update({f"mtp.{name}.weight": torch.ones(shape) for name, shape in parts.items()})
        tensors["mtp.fc.weight"] = 0.3 * torch.randn(56, 112)

    tiny.edit_tensors(make("qwen3-moe", folder), add)
    return folder
