"""A DFlash 2 drafter in llama.cpp's `dflash` architecture, which knows it by its selector."""

from dataclasses import replace

from torch import Tensor

from foredraft.methods.checkpoint.llama_cpp import GgufContents
from foredraft.methods.dflash import llama_cpp
from foredraft.methods.dflash.v2.config import DFlash2Config
from foredraft.methods.dflash.v2.formats import SIZE_KEYS
from foredraft.targets.source import TargetSource

_SELECTOR_NAMES = {
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "candidate_selector.hidden_projection.weight": "selector_hidden.weight",
}
_CONVOLUTION_NAMES = {"attention_conv": "attn_conv", "mlp_conv": "ffn_conv"}


def as_gguf(
    config: DFlash2Config, tensors: dict[str, Tensor], ids: Tensor, source: TargetSource
) -> GgufContents:
    """For a config that llama.cpp reads as we do. `ids` [V] is the whole vocabulary."""
    backbone = dict(tensors)
    added = {theirs: backbone.pop(ours) for ours, theirs in _SELECTOR_NAMES.items()}
    for layer in range(len(config.windows)):
        for ours, theirs in _CONVOLUTION_NAMES.items():
            base = backbone.pop(f"layers.{layer}.{ours}.base_kernel")
            projection = backbone.pop(f"layers.{layer}.{ours}.kernel_projection.weight")
            added[f"blk.{layer}.{theirs}_base"] = base.float()  # it is added to fp32 activations
            added[f"blk.{layer}.{theirs}_proj.weight"] = projection

    contents = llama_cpp.as_gguf(config, backbone, ids, source)
    settings = contents.settings | {key: getattr(config, key) for key in SIZE_KEYS}
    if config.output_multiplier != 1:
        settings["logit_scale"] = float(config.output_multiplier)
    if config.final_logit_softcapping:
        settings["final_logit_softcapping"] = float(config.final_logit_softcapping)
    return replace(contents, settings=settings, tensors=contents.tensors | added)
