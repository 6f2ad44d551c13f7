"""Trained MTP modules on disk. No engine loads them apart from a target, so the layout is ours."""

from typing import Any

from pydantic import NonNegativeInt
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.methods.checkpoint import fields
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.checkpoint.saved_rope import read_rope
from foredraft.methods.mtp.config import MtpConfig
from foredraft.methods.mtp.native import skeleton
from foredraft.methods.training.vocabulary import VOCABULARY_MAPS, read_vocabulary, write_vocabulary
from foredraft.nn.weights import Stored
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import TargetSource

_ARCHITECTURE = "ForedraftMtpModel"
_SPECULATOR = {"input_proj": "fc", "final_layernorm": "norm"}
_SPECULATOR |= {
    "hidden_layernorm": "pre_fc_norm_hidden",
    "token_layernorm": "pre_fc_norm_embedding",
}


class _File(fields.LlamaFields):
    """`num_hidden_layers` counts the modules."""

    like_target_layer: NonNegativeInt | None = None


def recognizes(files: DrafterFiles) -> bool:
    return files.speculator == "mtp" or files.raw.get("architectures") == [_ARCHITECTURE]


def from_speculator(files: DrafterFiles) -> dict[str, Stored]:
    """Its tensors under the names that they had in the Qwen target."""
    stored = {}
    for key, tensor in files.stored.items():
        part, _, rest = key.removeprefix("mtp_layers.0.").partition(".")
        if key.startswith("mtp_layers.0."):
            stored[f"mtp.{_SPECULATOR.get(part, f'layers.0.{part}')}.{rest}"] = tensor
        elif part in ("embed_tokens", "lm_head"):
            files.assume(f"its {key} is taken to be the target's")
        else:
            raise ForedraftError(
                f"drafter {files.name} has a tensor that nothing uses, {key}; remove it"
            )
    return stored


def read(files: DrafterFiles, source: TargetSource) -> tuple[MtpConfig, dict[str, Stored], Tensor]:
    name, raw, spec = files.name, files.config, source.spec
    with fields.reading(name):
        file = _File.read(raw)
        if (file.like_target_layer or 0) >= spec.layers:
            raise ValueError(f"{spec.name} has no layer {file.like_target_layer}")
        sizes = file.num_hidden_layers, file.vocab_size, file.draft_vocab_size or file.vocab_size
        config = MtpConfig(file.shape, read_rope(files), *sizes, file.like_target_layer)
    widths = file.hidden_size, spec.end_widths[1]
    fields.check_sizes(name, spec, width=widths, vocabulary=(file.vocab_size, spec.vocabulary))
    stored = files.checked(skeleton(config, source), files.stored, VOCABULARY_MAPS)
    return config, stored, read_vocabulary(files, config.draft_vocabulary, spec)


def write(
    config: MtpConfig, tensors: dict[str, Tensor], ids: Tensor, target: EmbeddingAndHead
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    return {
        "architectures": [_ARCHITECTURE],
        **fields.write_sizes(config.shape, config.rope, config.modules, target),
        "draft_vocab_size": config.draft_vocabulary,
        "like_target_layer": config.like_layer,
    }, tensors | write_vocabulary(ids, target.spec)
