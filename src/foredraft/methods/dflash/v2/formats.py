"""DFlash 2 on disk: DFlash's layout, with its own architecture name and four more sizes."""

from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from foredraft.methods.checkpoint import fields
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.dflash import formats
from foredraft.methods.dflash.v2.config import DFlash2Config
from foredraft.methods.dflash.v2.model import DFlash2
from foredraft.nn.weights import Stored
from foredraft.targets.interface import EmbeddingAndHead, TargetSpec

DFLASH2 = "DFlash2DraftModel"
ARCHITECTURES = {"qwen3": (DFLASH2,)}
# These have the same names in config.json and in `DFlash2Config`.
SIZE_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")


class _ConfigJson(formats.BackboneFields):
    """The keys of config.json that DFlash 2 adds."""

    conv_kernel_size: PositiveInt
    conv_group_size: PositiveInt
    selector_rank: PositiveInt
    selector_top_k: PositiveInt
    output_multiplier: PositiveFloat = 1.0
    final_logit_softcapping: NonNegativeFloat | None = None
    # Other values of these select variants that are not implemented.
    projector_type: Literal["dflash2"] | None = None
    no_rope_layers: None = None
    mtp_t1_residual: Literal[False] = False


def read(files: DrafterFiles, spec: TargetSpec) -> tuple[DFlash2Config, dict[str, Stored], Tensor]:
    """The config, the tensors by our names, and the target's id [Vd] for each row of the head."""
    with fields.reading(files.name):
        parsed = formats.parse(files, _ConfigJson)
        if files.speculator and parsed.sliding_window_non_causal is None:
            parsed.sliding_window_non_causal = True  # its default for DFlash 2, but not for DFlash
        config = DFlash2Config(
            **vars(formats.read_config(files, parsed, spec)),
            **{key: getattr(parsed, key) for key in SIZE_KEYS},
            output_multiplier=parsed.output_multiplier,
            final_logit_softcapping=parsed.final_logit_softcapping or None,
        )
    if not formats.names_dflash2(files):
        cause = f"has a selector, which engines run only under the architecture {DFLASH2}"
        files.complain("architectures", cause, fatal=False)
    with torch.device("meta"):
        model = DFlash2(config)
    return config, *formats.read_tensors(files, model, spec)


def write(
    config: DFlash2Config, tensors: dict[str, Tensor], vocabulary: Tensor, target: EmbeddingAndHead
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of config.json and model.safetensors."""
    config_json, tensors = formats.write(config, tensors, vocabulary, target)
    config_json["architectures"] = [DFLASH2]
    section = config_json["dflash_config"]
    section["block_size"] = config.block
    section |= {key: getattr(config, key) for key in SIZE_KEYS}
    if config.output_multiplier != 1:
        section["output_multiplier"] = config.output_multiplier
    if config.final_logit_softcapping:
        section["final_logit_softcapping"] = config.final_logit_softcapping
    return config_json, tensors
