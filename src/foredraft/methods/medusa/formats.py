"""Medusa on disk. We write the layout of the vLLM releases that had it."""

import re
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.methods.checkpoint import fields
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.medusa.config import MedusaConfig
from foredraft.methods.medusa.model import Medusa
from foredraft.methods.training.vocabulary import ids_fit
from foredraft.nn.weights import Stored
from foredraft.targets.interface import EmbeddingAndHead, TargetSpec

_MAP = "token_map"  # the target's id for each row of a head: ids, not offsets


class _File(fields.Fields):
    hidden_size: PositiveInt
    vocab_size: PositiveInt
    num_heads: PositiveInt
    num_hidden_layers: PositiveInt
    truncated_vocab_size: PositiveInt | None = None
    medusa_fc_bias: bool = False
    original_lm_head: bool = False  # one head for all


def recognizes(files: DrafterFiles) -> bool:
    config = files.config
    return config.get("model_type") == "medusa" or bool({"medusa", "medusa_num_heads"} & {*config})


def read(
    files: DrafterFiles, spec: TargetSpec
) -> tuple[MedusaConfig, dict[str, Stored], Tensor, tuple[str, ...]]:
    """The config, the tensors by our names, each head row's token, and the borrowed tensors."""
    with fields.reading(files.name):
        ours = "num_heads" in files.config and "medusa" not in files.config
        raw, stored = (files.config, dict(files.stored)) if ours else _from_original(files, spec)
        file = _File.read(raw)
    size, widths = (
        file.truncated_vocab_size or file.vocab_size,
        (file.hidden_size, spec.end_widths[1]),
    )
    fields.check_sizes(
        files.name, spec, width=widths, vocabulary=(file.vocab_size, spec.vocabulary)
    )
    config = MedusaConfig(
        file.hidden_size, file.num_heads, file.num_hidden_layers, size, file.medusa_fc_bias
    )
    with torch.device("meta"):
        model = Medusa(config)
    heads, borrowed = tuple(f"lm_heads.{n}.weight" for n in range(config.heads)), False
    if file.original_lm_head:
        if shared := stored.pop("lm_head.weight", None) or stored.pop(heads[0], None):
            stored |= dict.fromkeys(heads, shared)
        else:
            files.assume("it has no heads of its own, so all use the target's")
            borrowed = True
            del model.lm_heads
    stored = files.checked(model, stored, [_MAP])
    ids = stored[_MAP].read() if _MAP in stored else torch.arange(size)
    mapped = _MAP in stored or size == spec.vocabulary or files.config_only
    if not mapped or ids.shape != (size,) or ids.is_floating_point() or not ids_fit(ids, spec):
        raise ForedraftError(
            f"drafter {files.name} has no {_MAP} of {size} distinct tokens; restore it"
        )
    return config, stored, ids, heads * borrowed


def _from_original(
    files: DrafterFiles, spec: TargetSpec
) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The first release's layout, which ModelOpt keeps inside a copy of the target."""
    raw, nested = files.config, files.config.get("medusa") or {}
    heads = raw.get("medusa_num_heads") or dict(nested).get("num_medusa_heads")
    blocks = raw.get("medusa_num_layers") or dict(nested).get("num_medusa_layers")
    inside = any(key.startswith("medusa_head") for key in files.stored)
    stored: dict[str, Stored] = {}
    for key, tensor in files.stored.items():
        name = re.sub(r"^medusa_heads?\.", "", key)
        if name != key or not inside:
            name = re.sub(r"^(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2.", name)
            stored[re.sub(r"^(\d+)\.\d+\.weight", r"lm_heads.\1.weight", name)] = tensor
    if len(stored) < len(files.stored):
        files.assume("its other tensors are taken to be the target's, and are left out")
    counted = len({key.split(".")[1] for key in stored if key.startswith("blocks.")})
    if counted and counted != heads:  # the first published config understates them
        files.assume(f"its config says {heads} heads, and the {counted} in its weights are used")
    return {
        "hidden_size": raw.get("hidden_size", spec.end_widths[1]),
        "vocab_size": raw.get("vocab_size", spec.vocabulary),
        "num_heads": counted or heads,
        "num_hidden_layers": blocks,
        "medusa_fc_bias": True,
        "original_lm_head": bool(stored) and not any(k.startswith("lm_heads.") for k in stored),
    }, stored


def write(
    config: MedusaConfig, tensors: dict[str, Tensor], ids: Tensor, target: EmbeddingAndHead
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
