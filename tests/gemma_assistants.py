"""A tiny random assistant of Gemma 4, saved by transformers."""

import families
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

CLUSTERED = {"use_ordered_embeddings": True, "num_centroids": 20, "centroid_intermediate_top_k": 3}


def make_assistant(folder, heads=(), **config):
    """For `families`' Gemma 4. `heads` gives another target's head sizes."""
    text = tiny.SIZES | families.GEMMA4 | {"hidden_size": 24, "intermediate_size": 40}
    text |= {"num_hidden_layers": 3, "num_kv_shared_layers": 3, "final_logit_softcapping": None}
    text |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    torch.manual_seed(1)
    settings = {
        "text_config": text | dict(heads) | {"model_type": "gemma4_text"},
        "backbone_hidden_size": 56,
    }
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("gemma4_assistant", **settings | config)
    )
    for layer in tiny.randomize(model).model.layers:
        layer.layer_scalar.uniform_(0.5, 1.5)
    if model.masked_embedding:
        model.masked_embedding.token_ordering.copy_(torch.randperm(tiny.VOCABULARY))
    model.save_pretrained(folder)
    return folder
