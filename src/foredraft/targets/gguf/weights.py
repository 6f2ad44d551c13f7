"""A GGUF file's tensors under transformers' names, with what llama.cpp's converter did undone."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from foredraft.kernels.quantized import Blocks, Weight, stack, widen
from foredraft.nn.weights import Stored
from foredraft.targets.gguf.file import FLOAT_TYPES, GgufFile
from foredraft.targets.gguf.header import TensorEntry, damaged
from foredraft.targets.gguf.tensors import first, matrices_of, read_rows

# These are read into the config.
_ROPE_TENSORS = {"rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"}


@dataclass(frozen=True, kw_only=True)
class GgufStored(Stored):
    """A tensor of the model that lies in a GGUF file. `read` gives its values, widened."""

    # One, unless the model fuses what the file keeps apart, as it does experts' gate and up.
    entries: tuple[TensorEntry, ...]
    row_order: Tensor | None = field(default=None, compare=False)  # the file's row for each row
    transposed: bool = False
    adjust: Callable[[Tensor], Tensor] | None = field(default=None, compare=False)
    cast: torch.dtype | None = None  # what --dtype asks for. Otherwise nothing is rounded again

    @property
    def keeps_blocks(self) -> bool:
        """Whether `read_matrices` may be used, and gives quantised matrices."""
        is_quantised = any(entry.ggml_type not in FLOAT_TYPES for entry in self.entries)
        is_changed = self.make or self.adjust or self.cast
        return is_quantised and not is_changed and len(self.entries[0].shape) in (2, 3)

    def read_matrices(self) -> Iterator[Weight]:
        """The matrix, or each of a stack, as [outputs, inputs] even if it is `transposed`."""
        if len(self.entries[0].shape) < 3:
            rows = read_rows(self.entries[0])
            yield rows if self.row_order is None else rows[self.row_order]
            return
        for parts in zip(*map(matrices_of, self.entries), strict=True):
            yield stack([read_rows(part) for part in parts])

    def read(self, rows: slice = slice(None)) -> Tensor:
        if self.make:
            return super().read(rows)
        entries = self.entries
        shape = self.shape
        in_file_order = self.row_order is None and not self.transposed
        if in_file_order and len(shape) == len(entries[0].shape) > 1:
            _, stop, _ = rows.indices(shape[0])
            entries = tuple(first(entry, stop) for entry in entries)  # no more is read
            shape = (stop, *shape[1:])
        matrices = [widen(matrix) for matrix in replace(self, entries=entries).read_matrices()]
        values = matrices[0] if len(matrices) == 1 else torch.stack(matrices)
        values = values.T if self.transposed else values.view(shape)
        if self.adjust:
            values = self.adjust(values.float())
        return values[rows]

    def read_weight(self, dtype: torch.dtype | None) -> Tensor | Blocks:
        if self.make:
            return super().read_weight(dtype)
        if self.keeps_blocks and len(self.shape) == 2 and not self.transposed:
            (matrix,) = self.read_matrices()
            assert isinstance(matrix, Blocks)
            return matrix
        return super().read_weight(self.cast)


def open_tensors(file: GgufFile, skeleton: Any, cast: torch.dtype | None) -> dict[str, Stored]:
    """The parameters of `skeleton`, which is the file's model, by name. A tied one is there once.

    A tensor that is missing, misshapen, unused or of a type that cannot be read is refused.
    """
    names = _name_map(file)
    stored: dict[str, Stored] = {}
    unused = file.tensors.keys() - _ROPE_TENSORS
    for name, parameter in skeleton.named_parameters():
        entries = _entries_for(file, names, name)
        unused -= {entry.name for entry in entries}
        tensor = GgufStored(
            file=entries[0].file,
            name=name,
            shape=tuple(parameter.shape),
            dtype=FLOAT_TYPES.get(entries[0].ggml_type, torch.float32),
            entries=entries,
            cast=cast,
        )
        stored[name] = _undo_conversion(file, tensor, skeleton.config)
    if unused:
        raise file.refusal(f"has a tensor that its model does not use, {min(unused)}")
    _check_types(file)
    return stored


def _name_map(file: GgufFile) -> gguf.TensorNameMap:
    architectures = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    num_layers = file.require("{arch}.block_count", int)
    return gguf.get_tensor_name_map(architectures[file.architecture], num_layers)


def _entries_for(file: GgufFile, names: gguf.TensorNameMap, name: str) -> tuple[TensorEntry, ...]:
    """The file's tensors that make up the parameter `name`."""
    in_file = names.get_name(name, try_suffixes=(".weight", ".bias"))
    if in_file not in file.tensors:
        raise damaged(file.path, f"it lacks the tensor {in_file or name}")
    return (file.tensors[in_file],)


def _undo_conversion(file: GgufFile, tensor: GgufStored, config: Any) -> GgufStored:
    """Check the tensor's shape, and note how its values differ from the model's."""
    entry = tensor.entries[0]
    if entry.shape != tensor.shape:
        raise damaged(
            file.path, f"{entry.name} has shape {list(entry.shape)}, not {list(tensor.shape)}"
        )
    role = entry.name.split(".")[-2]
    if file.architecture == "llama" and role in ("attn_q", "attn_k"):
        # The file has the two values that RoPE turns together side by side, not half a head apart.
        rows = torch.arange(tensor.shape[0]).view(-1, config.head_dim // 2, 2)
        order = rows.transpose(1, 2).flatten()
        if len(tensor.shape) == 1:
            return replace(tensor, adjust=lambda bias: bias[order])
        return replace(tensor, row_order=order)
    return tensor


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


def top_left_corners(stored: Mapping[str, Stored], skeleton: Any) -> dict[str, Stored]:
    """Widened weights for a smaller model of the family: the first rows and columns of each."""
    corners = {}
    for name, parameter in skeleton.named_parameters():
        tensor = stored[name]
        assert isinstance(tensor, GgufStored)
        if parameter.ndim == 2 and parameter.shape[1] < tensor.shape[1]:
            values = _first_columns(tensor, parameter.shape[1])
        else:
            values = tensor.read(slice(len(parameter)))
        corners[name] = Stored.of(tensor.file, name, values.float())
    return corners


def _first_columns(tensor: GgufStored, count: int) -> Tensor:
    (matrix,) = tensor.read_matrices()
    if isinstance(matrix, Blocks):  # widen only the blocks that hold them
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor.entries[0].ggml_type]
        num_blocks = math.ceil(count / block_size)
        data = matrix.data[:, : num_blocks * block_bytes]
        matrix = Blocks(matrix.type_name, data, num_blocks * block_size)
    return widen(matrix)[:, :count].contiguous()
