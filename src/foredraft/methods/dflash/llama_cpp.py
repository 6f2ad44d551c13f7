"""A DFlash or DSpark drafter in llama.cpp's `dflash` architecture."""

from typing import Any

from torch import Tensor

from foredraft.methods.checkpoint import llama_cpp
from foredraft.methods.checkpoint.llama_cpp import GgufContents
from foredraft.methods.dflash.config import DFlashConfig
from foredraft.targets.source import TargetSource

NEEDS_PLAIN_ROPE = "for a target with M-RoPE, it takes only plain RoPE"

_NAMES = {
    "hidden_norm": "enc.output_norm",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
}


def ignores_rope_scaling(config: DFlashConfig, source: TargetSource) -> bool:
    """llama.cpp's M-RoPE, which such a target's drafter must use, reads no divisors."""
    return source.config.has_mrope and config.rope.rope_type != "default"


def as_gguf(
    config: DFlashConfig, tensors: dict[str, Tensor], ids: Tensor, source: TargetSource
) -> GgufContents:
    """For a config that `engines.as_read_by` has passed. `ids` [Vd] is the draft vocabulary."""
    rope_settings, rope_tensors = llama_cpp.rope_contents(config.rope, config.shape.head_dim)
    settings: dict[str, Any] = {
        **llama_cpp.layer_settings(config.shape, len(config.windows), source.spec),
        **rope_settings,
        "target_layers": list(config.taps),
        "block_size": config.block,
        "embedding_scale": float(config.embedding_scale),
        "attention.causal": bool(config.causal),
    }
    if source.config.has_mrope:  # its positions have four axes, and all pairs follow the first
        num_pairs = rope_settings["rope.dimension_count"] // 2
        settings["rope.dimension_sections"] = [num_pairs, 0, 0, 0]
    if any(config.windows):
        settings["attention.sliding_window"] = max(filter(None, config.windows))
        settings["attention.sliding_window_pattern"] = [bool(each) for each in config.windows]
    if config.is_dspark:
        settings["sample_from_anchor"] = config.sample_from_anchor
        settings["has_confidence_head"] = config.confidence
    tensors = llama_cpp.renamed(tensors, _NAMES)
    tensors |= rope_tensors | llama_cpp.vocabulary_tensors(ids, source.spec)
    return GgufContents("dflash", settings, tensors, config.mask_token)
