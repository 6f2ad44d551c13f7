"""Trained MTP modules on disk. No engine loads them apart from a target, so the layout is ours."""

from typing import Any

from pydantic import NonNegativeInt
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.methods.checkpoint import fields
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.checkpoint.saved_rope import read_rope
from foredraft.methods.mtp.config import MtpConfig
from foredraft.methods.mtp.model import skeleton
from foredraft.methods.training.vocabulary import VOCABULARY_MAPS, read_vocabulary, write_vocabulary
from foredraft.nn.weights import Stored
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import TargetSource

_ARCHITECTURE = "ForedraftMtpModel"
_SPECULATORS_PREFIX = "mtp_layers.0."
# From speculators' name for each part of a module outside its decoder layer, to Qwen's.
_SPECULATORS_PARTS = {
    "input_proj": "fc",
    "final_layernorm": "norm",
    "hidden_layernorm": "pre_fc_norm_hidden",
    "token_layernorm": "pre_fc_norm_embedding",
}


class _ConfigJson(fields.LlamaFields):
    """The keys of our config.json, in which `num_hidden_layers` counts the modules."""

    like_target_layer: NonNegativeInt | None = None


def recognizes(files: DrafterFiles) -> bool:
    return files.speculator == "mtp" or files.raw.get("architectures") == [_ARCHITECTURE]


def from_speculator(files: DrafterFiles) -> dict[str, Stored]:
    """The tensors of speculators' layout, under the names that they had in the Qwen target."""
    stored = {}
    for key, tensor in files.stored.items():
        part, _, rest = key.removeprefix(_SPECULATORS_PREFIX).partition(".")
        if key.startswith(_SPECULATORS_PREFIX):
            qwen_part = _SPECULATORS_PARTS.get(part, f"layers.0.{part}")
            stored[f"mtp.{qwen_part}.{rest}"] = tensor
        elif part in ("embed_tokens", "lm_head"):
            files.assume(f"its {key} is taken to be the target's")
        else:
            raise ForedraftError(
                f"drafter {files.name} has a tensor that nothing uses, {key}; remove it"
            )
    return stored


def read(files: DrafterFiles, source: TargetSource) -> tuple[MtpConfig, dict[str, Stored], Tensor]:
    """The config, the tensors by our names, and the target's id [Vd] for each row of the head."""
    spec = source.spec
    with fields.reading(files.name):
        parsed = _ConfigJson.read(files.config)
        like_layer = parsed.like_target_layer
        if like_layer is not None and like_layer >= spec.layers:
            raise ValueError(f"{spec.name} has no layer {like_layer}")
        config = MtpConfig(
            shape=parsed.shape,
            rope=read_rope(files),
            modules=parsed.num_hidden_layers,
            vocabulary=parsed.vocab_size,
            draft_vocabulary=parsed.draft_vocab_size or parsed.vocab_size,
            like_layer=like_layer,
        )
    fields.check_sizes(
        files.name,
        spec,
        width=(parsed.hidden_size, spec.end_widths[1]),
        vocabulary=(parsed.vocab_size, spec.vocabulary),
    )
    stored = files.checked(skeleton(config, source), files.stored, VOCABULARY_MAPS)
    return config, stored, read_vocabulary(files, config.draft_vocabulary, spec)


def write(
    config: MtpConfig, tensors: dict[str, Tensor], vocabulary: Tensor, target: EmbeddingAndHead
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of config.json and model.safetensors."""
    config_json = {
        "architectures": [_ARCHITECTURE],
        **fields.write_sizes(config.shape, config.rope, config.modules, target),
        "draft_vocab_size": config.draft_vocabulary,
        "like_target_layer": config.like_layer,
    }
    return config_json, tensors | write_vocabulary(vocabulary, target.spec)
