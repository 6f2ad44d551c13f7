"""Medusa on disk, in the layout of the vLLM releases that had it."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.methods import fields
from foredraft.methods.medusa.config import MedusaConfig
from foredraft.methods.medusa.model import Medusa
from foredraft.nn import weights
from foredraft.nn.weights import Stored
from foredraft.targets.interface import Ends, TargetSpec

_MAP = "token_map"  # the target's id for each row of a head: ids, not offsets


class _File(fields.Fields):
    hidden_size: PositiveInt
    vocab_size: PositiveInt
    num_heads: PositiveInt
    num_hidden_layers: PositiveInt
    truncated_vocab_size: PositiveInt | None = None
    medusa_fc_bias: bool = False
    original_lm_head: Literal[False] = False


def recognizes(name: str, config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == "medusa"


def read(
    name: str, raw: Mapping[str, Any], spec: TargetSpec
) -> tuple[MedusaConfig, dict[str, Stored], Tensor]:
    with fields.reading(name):
        file = _File.read(raw)
    widths, size = (
        (file.hidden_size, spec.end_widths[1]),
        file.truncated_vocab_size or file.vocab_size,
    )
    fields.check_sizes(name, spec, width=widths, vocabulary=(file.vocab_size, spec.vocabulary))
    config = MedusaConfig(
        file.hidden_size, file.num_heads, file.num_hidden_layers, size, file.medusa_fc_bias
    )
    stored = weights.open_weights(name, "drafter")
    with torch.device("meta"):
        weights.check(Medusa(config), stored, f"drafter {name}", extra=[_MAP])
    ids = stored[_MAP].read() if _MAP in stored else torch.arange(spec.vocabulary)
    known = torch.isin(torch.arange(spec.vocabulary), ids)
    if ids.shape != (size,) or ids.is_floating_point() or known.sum() != size:
        raise ForedraftError(f"drafter {name} has no {_MAP} of {size} distinct tokens; restore it")
    return config, stored, ids


def write(
    config: MedusaConfig, tensors: dict[str, Tensor], ids: Tensor, target: Ends
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    vocabulary = target.spec.vocabulary
    return {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "hidden_size": config.width,
        "vocab_size": vocabulary,
        "truncated_vocab_size": config.draft_vocabulary,
        "num_heads": config.heads,
        "num_hidden_layers": config.blocks,
        "medusa_fc_bias": config.bias,
        "original_lm_head": False,
        "torch_dtype": str(target.dtype).removeprefix("torch."),
    }, tensors | ({_MAP: ids.cpu()} if len(ids) < vocabulary else {})
