"""Parsing the header of one GGUF file. No count, size or offset is used before it is checked.

`gguf.GGUFReader` does not do this job for us. It trusts the file's counts, takes many seconds over
a large vocabulary, and leaves the file mapped.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from gguf import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFValueType,
)

from foredraft.core.errors import ForedraftError

MAGIC = b"GGUF"
_VERSIONS = (2, 3)  # they differ only in that 3 may be big-endian
_OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")  # GGML, GGMF, GGJT and GGLA
_LFS_POINTER = b"version https://git-lfs"

# These bound the time and memory that a damaged file can cost, however long it is. Real headers
# reach 16 MB, with arrays of half a million merges, a hundred keys and two thousand tensors.
_MAX_HEADER_BYTES = 64 << 20
_MAX_ARRAY_LENGTH = 1 << 21
_MAX_ENTRIES = 1 << 16  # keys, or tensors
_MAX_DIMENSIONS = 4

# The fewest bytes that each of these takes.
_STRING_BYTES = 8
_KEY_BYTES = _STRING_BYTES + 4 + 1
_TENSOR_BYTES = _STRING_BYTES + 4 + 4 + 8

_STRUCT_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True)
class TensorEntry:
    """Where a tensor lies in its file."""

    file: Path
    name: str
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    ggml_type: GGMLQuantizationType
    offset: int  # from the start of the file

    @property
    def row_bytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.ggml_type]
        return self.shape[-1] // block_size * block_bytes

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    """A file's metadata, and its tensors, all of which lie within it."""

    metadata: dict[str, Any]
    tensors: list[TensorEntry]


def damaged(path: Path | str, cause: str) -> ForedraftError:
    return ForedraftError(f"{path} is damaged or cut short ({cause}); download or convert it again")


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            _check_magic(path, file.read(len(_LFS_POINTER)))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except OSError as error:
        raise ForedraftError(f"cannot read {path} ({error.strerror}); check the path") from None


def _check_magic(path: Path, start: bytes) -> None:
    if start.startswith(MAGIC):
        return
    if start == _LFS_POINTER:
        raise ForedraftError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    if start.startswith(_OLDER_MAGICS):
        raise ForedraftError(f"{path} is in the GGML format that came before GGUF; get a GGUF file")
    if not start:
        raise damaged(path, "it is empty")
    raise ForedraftError(f"{path} is not a GGUF file; check the path, or download it again")


class _Parser:
    """Reads a header from front to back."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._position = len(MAGIC)
        self._limit = min(len(data), _MAX_HEADER_BYTES)

    def header(self) -> Header:
        self._check_version()
        num_tensors = self._count("tensors", _TENSOR_BYTES, _MAX_ENTRIES)
        num_keys = self._count("keys", _KEY_BYTES, _MAX_ENTRIES)
        metadata: dict[str, Any] = {}
        for _ in range(num_keys):
            key = self._string()
            if key in metadata:
                raise damaged(self._path, f"it has the key {key!r:.80} twice")
            metadata[key] = self._value(key)
        described = [self._tensor() for _ in range(num_tensors)]

        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise damaged(self._path, f"its alignment, {alignment!r:.20}, is no power of two")
        data_start = self._position + -self._position % alignment
        tensors = []
        for name, shape, ggml_type, offset in described:
            if offset % alignment:
                raise damaged(self._path, f"the tensor {name} is not aligned")
            tensors.append(TensorEntry(self._path, name, shape, ggml_type, data_start + offset))
        self._check_extents(tensors)
        return Header(metadata, tensors)

    def _check_version(self) -> None:
        version = self._scalar("I")
        if version in _VERSIONS:
            return
        if version and version % (1 << 16) == 0:  # a small number, with its bytes reversed
            raise ForedraftError(
                f"{self._path} is big-endian; run `gguf-convert-endian FILE little` on a copy"
            )
        fix = "upgrade foredraft" if version > max(_VERSIONS) else "convert the model again"
        raise ForedraftError(
            f"{self._path} has GGUF version {version}, and this release reads 2 and 3; {fix}"
        )

    def _check_extents(self, tensors: list[TensorEntry]) -> None:
        """Tensors must not overlap, or a small file could claim any amount of memory."""
        in_order = sorted(tensors, key=lambda tensor: tensor.offset)
        needed = max((tensor.offset + tensor.num_bytes for tensor in tensors), default=0)
        if needed > len(self._data):
            raise damaged(
                self._path, f"its tensors need {needed:,} bytes, and it has {len(self._data):,}"
            )
        for first, second in pairwise(in_order):
            if first.offset + first.num_bytes > second.offset:
                raise damaged(self._path, f"the tensors {first.name} and {second.name} overlap")

    def _tensor(self) -> tuple[str, tuple[int, ...], GGMLQuantizationType, int]:
        """A tensor's name, shape and type, and its offset in the data section."""
        name = self._string()
        if not name.isprintable() or len(name) > 128:
            raise damaged(self._path, f"a tensor is named {name!r:.40}")
        num_dimensions = self._scalar("I")
        if not 1 <= num_dimensions <= _MAX_DIMENSIONS:
            raise damaged(self._path, f"the tensor {name} has {num_dimensions} dimensions")
        shape = self._scalars("Q", num_dimensions)[::-1]
        type_code = self._scalar("I")
        if type_code not in GGML_QUANT_SIZES:
            raise ForedraftError(
                f"{self._path} has {name} in type {type_code}, which the gguf package does not "
                "know; upgrade that package, or use another quantisation such as Q4_K_M"
            )
        ggml_type = GGMLQuantizationType(type_code)
        block_size, _ = GGML_QUANT_SIZES[ggml_type]
        if not all(shape) or shape[-1] % block_size:
            raise damaged(self._path, f"the {ggml_type.name} tensor {name} has shape {list(shape)}")
        return name, shape, ggml_type, self._scalar("Q")

    def _value(self, key: str) -> Any:
        value_type = self._scalar("I")
        if value_type == GGUFValueType.STRING:
            return self._string()
        if value_type != GGUFValueType.ARRAY:
            return self._scalar(self._struct_code(value_type, key))

        item_type = self._scalar("I")
        items = f"items in {key!r:.80}"
        if item_type == GGUFValueType.STRING:
            count = self._count(items, _STRING_BYTES, _MAX_ARRAY_LENGTH)
            return [self._string() for _ in range(count)]
        code = self._struct_code(item_type, key)  # as in llama.cpp, arrays do not nest
        count = self._count(items, struct.calcsize(code), _MAX_ARRAY_LENGTH)
        return list(self._scalars(code, count))

    def _struct_code(self, value_type: int, key: str) -> str:
        if value_type not in _STRUCT_CODES:
            raise damaged(self._path, f"the key {key!r:.80} holds a value of type {value_type}")
        return _STRUCT_CODES[GGUFValueType(value_type)]

    def _count(self, what: str, item_bytes: int, maximum: int) -> int:
        """A number of items, all of which must fit in what is left."""
        count: int = self._scalar("Q")
        if count > maximum or count * item_bytes > self._limit - self._position:
            raise damaged(self._path, f"it claims {count:,} {what}, which it cannot hold")
        return count

    def _string(self) -> str:
        length = int.from_bytes(self._take(_STRING_BYTES), "little")
        return self._take(length).decode(errors="replace")

    def _scalar(self, code: str) -> Any:
        return self._scalars(code, 1)[0]

    def _scalars(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        return layout.unpack(self._take(layout.size))

    def _take(self, num_bytes: int) -> bytes:
        start = self._position
        self._position += num_bytes
        if self._position > self._limit:
            raise damaged(self._path, f"its header breaks off at byte {start:,}")
        return self._data[start : self._position]
