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

_TOKEN_MAP = "token_map"  # the target's id for each row of a head: ids, not offsets


class _ConfigJson(fields.Fields):
    """The keys of config.json in vLLM's layout, to which other layouts are converted."""

    hidden_size: PositiveInt
    vocab_size: PositiveInt
    num_heads: PositiveInt
    num_hidden_layers: PositiveInt  # residual blocks in each head
    truncated_vocab_size: PositiveInt | None = None
    medusa_fc_bias: bool = False
    original_lm_head: bool = False  # whether all heads share one projection to the vocabulary


def recognizes(files: DrafterFiles) -> bool:
    config = files.config
    return (
        config.get("model_type") == "medusa" or "medusa" in config or "medusa_num_heads" in config
    )


def read(
    files: DrafterFiles, spec: TargetSpec
) -> tuple[MedusaConfig, dict[str, Stored], Tensor, tuple[str, ...]]:
    """The config, the tensors by our names, the target's id [Vd] for each row of a head, and the
    names of the tensors that the files lack and that are the target's head.
    """
    with fields.reading(files.name):
        is_vllm_layout = "num_heads" in files.config and "medusa" not in files.config
        if is_vllm_layout:
            config_json = files.config
            stored = dict(files.stored)
        else:
            stored = _convert_original_tensors(files)
            config_json = _convert_original_config(files, stored, spec)
        parsed = _ConfigJson.read(config_json)
    fields.check_sizes(
        files.name,
        spec,
        width=(parsed.hidden_size, spec.end_widths[1]),
        vocabulary=(parsed.vocab_size, spec.vocabulary),
    )
    config = MedusaConfig(
        width=parsed.hidden_size,
        heads=parsed.num_heads,
        blocks=parsed.num_hidden_layers,
        draft_vocabulary=parsed.truncated_vocab_size or parsed.vocab_size,
        bias=parsed.medusa_fc_bias,
    )
    with torch.device("meta"):
        model = Medusa(config)

    borrowed: tuple[str, ...] = ()
    if parsed.original_lm_head:
        head_names = tuple(f"lm_heads.{head}.weight" for head in range(config.heads))
        shared_head = stored.pop("lm_head.weight", None) or stored.pop(head_names[0], None)
        if shared_head is not None:
            stored |= dict.fromkeys(head_names, shared_head)
        else:
            files.assume("it has no heads of its own, so all use the target's")
            borrowed = head_names
            del model.lm_heads  # so that the check below does not ask for them
    stored = files.checked(model, stored, [_TOKEN_MAP])
    return config, stored, _read_token_map(files, stored, config.draft_vocabulary, spec), borrowed


def _read_token_map(
    files: DrafterFiles, stored: dict[str, Stored], size: int, spec: TargetSpec
) -> Tensor:
    """[size]. Only the whole vocabulary, or a config with no weights, may go without a map."""
    has_map = _TOKEN_MAP in stored
    needs_map = size != spec.vocabulary and not files.config_only
    ids = stored[_TOKEN_MAP].read() if has_map else torch.arange(size)
    is_valid = ids.shape == (size,) and not ids.is_floating_point() and ids_fit(ids, spec)
    if not is_valid or (needs_map and not has_map):
        raise ForedraftError(
            f"drafter {files.name} has no {_TOKEN_MAP} of {size} distinct tokens; restore it"
        )
    return ids


def _convert_original_tensors(files: DrafterFiles) -> dict[str, Stored]:
    """Rename the first release's tensors, which ModelOpt keeps in a copy of the target."""
    is_inside_target = any(key.startswith("medusa_head") for key in files.stored)
    stored = {}
    for key, tensor in files.stored.items():
        name = re.sub(r"^medusa_heads?\.", "", key)
        if is_inside_target and name == key:  # one of the target's tensors
            continue
        name = re.sub(r"^(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2.", name)
        name = re.sub(r"^(\d+)\.\d+\.weight", r"lm_heads.\1.weight", name)
        stored[name] = tensor
    if len(stored) < len(files.stored):
        files.assume("its other tensors are taken to be the target's, and are left out")
    return stored


def _convert_original_config(
    files: DrafterFiles, stored: dict[str, Stored], spec: TargetSpec
) -> dict[str, Any]:
    """The first release's or ModelOpt's config in vLLM's layout. `stored` has our names already."""
    config = files.config
    modelopt = config.get("medusa") or {}
    heads = config.get("medusa_num_heads") or dict(modelopt).get("num_medusa_heads")
    blocks = config.get("medusa_num_layers") or dict(modelopt).get("num_medusa_layers")
    stored_heads = len({name.split(".")[1] for name in stored if name.startswith("blocks.")})
    if stored_heads and stored_heads != heads:  # the first published config understates them
        files.assume(
            f"its config says {heads} heads, and the {stored_heads} in its weights are used"
        )
    has_lm_heads = any(name.startswith("lm_heads.") for name in stored)
    return {
        "hidden_size": config.get("hidden_size", spec.end_widths[1]),
        "vocab_size": config.get("vocab_size", spec.vocabulary),
        "num_heads": stored_heads or heads,
        "num_hidden_layers": blocks,
        "medusa_fc_bias": True,
        "original_lm_head": bool(stored) and not has_lm_heads,
    }


def write(
    config: MedusaConfig, tensors: dict[str, Tensor], vocabulary: Tensor, target: EmbeddingAndHead
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of config.json and model.safetensors."""
    config_json = {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "hidden_size": config.width,
        "vocab_size": target.spec.vocabulary,
        "truncated_vocab_size": config.draft_vocabulary,
        "num_heads": config.heads,
        "num_hidden_layers": config.blocks,
        "medusa_fc_bias": config.bias,
        "original_lm_head": False,
        "torch_dtype": str(target.dtype).removeprefix("torch."),
    }
    if len(vocabulary) < target.spec.vocabulary:
        tensors = tensors | {_TOKEN_MAP: vocabulary.cpu()}
    return config_json, tensors
