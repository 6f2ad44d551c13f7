"""Matching a GGUF file's tensors to those of its model in transformers. Each is accounted for."""

import re
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np
import torch

from foredraft.nn.weights import Stored
from foredraft.targets.gguf.conversions import is_transposed, undo_conversion
from foredraft.targets.gguf.file import FLOAT_TYPES, GgufFile
from foredraft.targets.gguf.header import TensorEntry, damaged
from foredraft.targets.gguf.stored import GgufStored
from foredraft.targets.gguf.tensors import split

_SUFFIXES = (".weight", ".bias")
# These are read into the config.
_ROPE_TENSORS = {"rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"}
# The tensors of a layer that `gguf`'s table does not find, by the end of their names in the model.
_UNMAPPED = {
    "experts.gate_up_proj": ["ffn_gate_exps.weight", "ffn_up_exps.weight"],
    "experts.gate_up_proj_bias": ["ffn_gate_exps.bias", "ffn_up_exps.bias"],
    "experts.down_proj": ["ffn_down_exps.weight"],
    "experts.down_proj_bias": ["ffn_down_exps.bias"],
    "e_score_correction_bias": ["exp_probs_b.bias"],
    "linear_attn.dt_bias": ["ssm_dt.bias"],
    "router.scale": ["ffn_gate_inp.scale"],
    "router.per_expert_scale": ["ffn_down_exps.scale"],
}
_FUSED_EXPERTS = "ffn_gate_up_exps.weight"  # in place of the two, in newer files
# The converter may fuse these, where the model keeps them apart.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_KV_ROLES = ("attn_k", "attn_v", "attn_k_norm")


def open_tensors(file: GgufFile, skeleton: Any, cast: torch.dtype | None) -> dict[str, Stored]:
    """The weights of `skeleton`, which is the file's model, by name. A tied one is there once.

    A tensor that is missing, misshapen, unused or of a type that cannot be read is refused.
    """
    names = _name_map(file)
    shapes = _shapes(skeleton)
    available = _unfused(file, names, shapes)
    stored: dict[str, GgufStored] = {}
    used = set(_ROPE_TENSORS)
    for name, shape in shapes.items():
        entries = _entries_for(file, available, names, name)
        used.update(entry.name for entry in entries)
        tensor = GgufStored(
            file=entries[0].file,
            name=name,
            shape=shape,
            dtype=FLOAT_TYPES.get(entries[0].ggml_type, torch.float32),
            entries=entries,
            transposed=is_transposed(file.architecture, entries[0].name),
            cast=cast,
        )
        _check_shape(file, tensor)
        stored[name] = tensor
    for name in sorted(available.keys() - used):
        if not _is_spare(name, skeleton.config):
            raise file.refusal(f"has a tensor that its model does not use, {name}")
    _check_types(file)
    return {
        name: undo_conversion(file.architecture, tensor, skeleton.config)
        for name, tensor in stored.items()
    }


def top_left_corners(stored: Mapping[str, Stored], skeleton: Any) -> dict[str, Stored]:
    """Widened weights for a smaller model of the family: the first rows and columns of each."""
    corners = {}
    for name, shape in _shapes(skeleton).items():
        tensor = stored[name]
        assert isinstance(tensor, GgufStored)
        if shape[1:] == tensor.shape[1:]:
            values = tensor.read(slice(shape[0]))
        else:
            values = tensor.read_first_columns(shape[1])
        corners[name] = Stored.of(tensor.file, name, values.float())
    return corners


def _shapes(skeleton: Any) -> dict[str, tuple[int, ...]]:
    """Of each tensor that a checkpoint would hold, under the first of its names."""
    first_names: dict[torch.Tensor, str] = {}
    for name, tensor in skeleton.state_dict(keep_vars=True).items():
        first_names.setdefault(tensor, name)
    return {name: tuple(tensor.shape) for tensor, name in first_names.items()}


def _name_map(file: GgufFile) -> gguf.TensorNameMap:
    architectures = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    if file.architecture not in architectures:
        raise file.refusal(f"has the architecture {file.architecture}, which needs a newer gguf")
    num_layers = file.require("{arch}.block_count", int)
    return gguf.get_tensor_name_map(architectures[file.architecture], num_layers)


def _unfused(
    file: GgufFile, names: gguf.TensorNameMap, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, TensorEntry]:
    """The file's tensors, with each that fuses several of the model's replaced by those."""
    rows = {names.get_name(name, _SUFFIXES): shape[0] for name, shape in shapes.items() if shape}
    tensors = dict(file.tensors)
    for name, entry in file.tensors.items():
        match = re.fullmatch(r"(blk\.\d+)\.(\w+)\.(\w+)", name)
        if not match or match[2] not in _FUSED:
            continue
        parts = [f"{match[1]}.{role}.{match[3]}" for role in _FUSED[match[2]]]
        if not all(part in rows and part not in tensors for part in parts):
            continue
        rows_by_part = {part: rows[part] for part in parts}
        is_splittable = len(entry.shape) > 1 or entry.ggml_type in FLOAT_TYPES
        if entry.shape[0] != sum(rows_by_part.values()) or not is_splittable:
            raise damaged(file.path, f"{name} has shape {list(entry.shape)}")
        del tensors[name]
        tensors |= {part.name: part for part in split(entry, rows_by_part)}
    return tensors


def _entries_for(
    file: GgufFile, available: Mapping[str, TensorEntry], names: gguf.TensorNameMap, name: str
) -> tuple[TensorEntry, ...]:
    """The file's tensors that make up the model's tensor `name`."""
    candidates = _unmapped_names(name)
    # The table has some families' names without their base model's prefix.
    for spelling in (name, name.partition(".")[2]):
        if mapped := names.get_name(spelling, _SUFFIXES):
            candidates += [[mapped], [f"{mapped}.weight"]]
    for candidate in candidates:
        if all(part in available for part in candidate):
            return tuple(available[part] for part in candidate)
    raise damaged(file.path, f"it lacks the tensor {candidates[0][0] if candidates else name}")


def _unmapped_names(name: str) -> list[list[str]]:
    """Each set of the file's names that may make up the model's tensor `name`."""
    layer = re.search(r"\.(\d+)\.", name)
    for ending, parts in _UNMAPPED.items():
        if layer and name.endswith(ending):
            choices = [parts, [_FUSED_EXPERTS]] if ending == "experts.gate_up_proj" else [parts]
            return [[f"blk.{layer[1]}.{part}" for part in choice] for choice in choices]
    return []


def _check_shape(file: GgufFile, tensor: GgufStored) -> None:
    """The converter drops dimensions of size one."""
    expected = list(tensor.shape)
    if tensor.transposed:
        expected[-2:] = expected[:-3:-1]
    if len(tensor.entries) > 1:
        expected[1] //= len(tensor.entries)
    for entry in tensor.entries:
        if [size for size in entry.shape if size != 1] != [size for size in expected if size != 1]:
            raise damaged(file.path, f"{entry.name} has shape {list(entry.shape)}, not {expected}")


def _is_spare(name: str, config: Any) -> bool:
    """Whether the model rightly has no use for this tensor of the file."""
    match = re.match(r"blk\.(\d+)\.(\w+)", name)
    if not match:
        return False
    layer = int(match[1])
    if layer >= config.num_hidden_layers:  # an MTP module
        return True
    num_shared = getattr(config, "num_kv_shared_layers", 0)  # these read an earlier layer's cache
    return match[2] in _KV_ROLES and layer >= config.num_hidden_layers - num_shared


def _check_types(file: GgufFile) -> None:
    """Try each quantised type on a block of zeros, since `gguf` cannot widen them all."""
    examples = {entry.ggml_type: entry for entry in file.tensors.values()}
    for ggml_type in examples.keys() - FLOAT_TYPES.keys():
        _, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
        try:
            gguf.dequantize(np.zeros((1, block_bytes), np.uint8), ggml_type)
        except NotImplementedError:
            raise file.refusal(
                f"has {examples[ggml_type].name} in {ggml_type.name}, which gguf cannot widen"
            ) from None
