"""Trained MTP modules on disk. No engine loads them apart from a target, so the layout is ours."""

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeInt
from torch import Tensor

from foredraft.methods import fields
from foredraft.methods.mtp.config import MtpConfig
from foredraft.methods.mtp.native import NATIVE, skeleton
from foredraft.nn import weights
from foredraft.nn.rope import Rope
from foredraft.nn.weights import Stored
from foredraft.targets.interface import Ends
from foredraft.targets.source import TargetSource

_ARCHITECTURE = "ForedraftMtpModel"


class _File(fields.LlamaFields):
    """`num_hidden_layers` counts the modules."""

    like_target_layer: NonNegativeInt | None = None


def recognizes(name: str, config: Mapping[str, Any]) -> bool:
    return (name == NATIVE and not config) or config.get("architectures") == [_ARCHITECTURE]


def read(
    name: str, raw: Mapping[str, Any], source: TargetSource
) -> tuple[MtpConfig, dict[str, Stored], Tensor]:
    spec = source.spec
    with fields.reading(name):
        file = _File.read(raw)
        if (file.like_target_layer or 0) >= spec.layers:
            raise ValueError(f"{spec.name} has no layer {file.like_target_layer}")
        sizes = file.num_hidden_layers, file.vocab_size, file.draft_vocab_size or file.vocab_size
        config = MtpConfig(file.shape, Rope.from_config(raw), *sizes, file.like_target_layer)
    widths = file.hidden_size, spec.end_widths[1]
    fields.check_sizes(name, spec, width=widths, vocabulary=(file.vocab_size, spec.vocabulary))
    stored = weights.open_weights(name, "drafter")
    weights.check(skeleton(config, source), stored, f"drafter {name}", fields.VOCABULARY_MAPS)
    return config, stored, fields.read_vocabulary(name, stored, config.draft_vocabulary, spec)


def write(
    config: MtpConfig, tensors: dict[str, Tensor], ids: Tensor, target: Ends
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    return {
        "architectures": [_ARCHITECTURE],
        **fields.write_sizes(config.shape, config.rope, config.modules, target),
        "draft_vocab_size": config.draft_vocabulary,
        "like_target_layer": config.like_layer,
    }, tensors | fields.write_vocabulary(ids, target.spec)
