"""Reading a GGUF file's tensors. They are copied and never mapped, so no page of it stays."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.kernels.quantized import Blocks, widen
from foredraft.targets.gguf.file import FLOAT_TYPES
from foredraft.targets.gguf.header import TensorEntry, damaged


def read_rows(entry: TensorEntry) -> Tensor | Blocks:
    """A tensor in the file's own type, as a matrix with all but its last dimension flattened."""
    data = torch.empty(entry.num_bytes, dtype=torch.uint8)
    try:
        with entry.file.open("rb") as file:
            file.seek(entry.offset)
            num_read = file.readinto(data.numpy().data)
    except OSError as error:
        raise ForedraftError(f"cannot read {entry.file} ({error.strerror}); restore it") from None
    if num_read != len(data):
        raise damaged(entry.file, f"it ends within {entry.name}")
    rows = data.view(-1, entry.row_bytes)
    if entry.ggml_type in FLOAT_TYPES:
        return rows.view(FLOAT_TYPES[entry.ggml_type])
    return Blocks(entry.ggml_type.name, rows, entry.shape[-1])


def read_values(entry: TensorEntry) -> Tensor:
    """A tensor in its own shape. A quantised one is widened to fp32."""
    return widen(read_rows(entry)).view(entry.shape)


def first(entry: TensorEntry, count: int) -> TensorEntry:
    """The first `count` of a matrix's rows, or of a stack's matrices."""
    return replace(entry, shape=(min(count, entry.shape[0]), *entry.shape[1:]))


def split(entry: TensorEntry, rows_by_name: dict[str, int]) -> list[TensorEntry]:
    """A matrix or a vector as the parts that were fused into it."""
    parts = []
    offset = entry.offset
    for name, rows in rows_by_name.items():
        parts.append(replace(entry, name=name, shape=(rows, *entry.shape[1:]), offset=offset))
        offset += parts[-1].num_bytes
    return parts


def matrices_of(entry: TensorEntry) -> list[TensorEntry]:
    """The matrices of a stack, such as a layer's experts."""
    shape = entry.shape[1:]
    num_bytes = math.prod(shape[:-1]) * entry.row_bytes
    offsets = range(entry.offset, entry.offset + entry.num_bytes, num_bytes)
    return [replace(entry, shape=shape, offset=offset) for offset in offsets]
