"""One safetensors file of conversations, written as they come and visible only once whole.

`keys`, `origins` and `lengths` have an entry for each conversation, `tokens` and `mask` for each
token, and `features` a row for all but a conversation's last: the taps, then the final state.
"""

import json
import os
import re
from array import array
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from foredraft.core.span import HiddenStates
from foredraft.data.features.samples import Conversation
from foredraft.kernels.packing import round_groups

Storage = Literal["float32", "bfloat16", "int8"]

FORMAT_VERSION = 1
HELD_OUT, TRAINING = "held-out", "training"
SHARD_NAME = re.compile(rf"({HELD_OUT}|{TRAINING})-[0-9a-f]{{16}}\.safetensors")

_HEADER = 1024  # bytes kept free, since the library's own writer wants every tensor in memory
_BLOCK = 32  # 8-bit values that share a scale: few, because residual streams have huge outliers
_TYPES = {"float32": "F32", "bfloat16": "BF16", "int8": "U8"}
_LIST_TYPES = {"keys": "I64", "origins": "I64", "lengths": "I32", "tokens": "I32", "mask": "U8"}


def row_bytes(width: int, storage: Storage) -> int:
    if storage == "int8":
        return -(-width // _BLOCK) * (_BLOCK + 2)
    return width * getattr(torch, storage).itemsize


def encode(rows: Tensor, storage: Storage) -> Tensor:
    """An 8-bit row is its blocks of signed bytes, and then a bf16 scale for each."""
    if storage != "int8":
        return rows.to("cpu", getattr(torch, storage))
    return torch.cat([x.view(torch.uint8) for x in round_groups(rows, _BLOCK)], dim=1).cpu()


def decode(rows: Tensor, width: int) -> Tensor:
    if rows.dtype != torch.uint8:
        return rows
    values, scales = rows.tensor_split([width + -width % _BLOCK], dim=1)
    blocks = values.view(torch.int8).unflatten(1, (-1, _BLOCK))
    return (blocks * scales.view(torch.bfloat16).float()[..., None]).flatten(1)[:, :width]


def find_fault(file: Any, storage: Storage | None, width: int, stamp: str) -> str | None:
    """How an open shard differs from what its manifest says, in words that follow "it".

    `width` is the number of values in a row of features.
    """
    metadata = file.metadata() or {}  # release 0.1.0 wrote none
    if metadata.get("format_version", str(FORMAT_VERSION)) != str(FORMAT_VERSION):
        return f"has format version {metadata['format_version']}, which needs a later foredraft"
    if missing := {*_LIST_TYPES, "features"} - set(file.keys()):
        return f"lacks the tensor {min(missing)}"
    lengths = file.get_tensor("lengths").flatten()
    conversations, tokens = len(lengths), int(lengths.sum())
    for name, kind in _LIST_TYPES.items():
        tensor = file.get_slice(name)
        size = tokens if name in ("tokens", "mask") else conversations
        if (tensor.get_dtype(), tensor.get_shape()) != (kind, [size]):
            return f"has {name} that do not fit its {conversations} conversations"
    if (lengths < 2).any():
        return "has a conversation of under two tokens"
    features = file.get_slice("features")
    expected = [0, 0]
    if storage is not None:
        if features.get_dtype() != _TYPES[storage]:
            return f"has {features.get_dtype()} features, and the manifest says {storage}"
        columns = row_bytes(width, storage) if storage == "int8" else width
        expected = [tokens - conversations, columns]
    if features.get_shape() != expected:
        return f"has features of shape {features.get_shape()}, and the manifest gives {expected}"
    if metadata.get("stamp", stamp) != stamp:
        return "was made with other taps, settings or weights than the manifest says"
    return None


class ShardWriter:
    """Writes one shard. It appears under its name at `finish`."""

    def __init__(self, folder: Path, split: str, storage: Storage, origin: int, stamp: str) -> None:
        """The first row's `origin` names the file, which no other rank or run can then repeat.

        `stamp` is the manifest's, and ties the shard to it.
        """
        self.size, self._storage = 0, storage
        self._metadata = {"format_version": str(FORMAT_VERSION), "stamp": stamp}
        self._path = folder / f"{split}-{origin:016x}.safetensors"
        self._partial = folder / f".{self._path.name}.partial"
        self._file = self._partial.open("wb")
        self._file.seek(_HEADER)
        self._shape = [0, 0]
        self._lists = {"keys": array("q"), "origins": array("q"), "lengths": array("i")}
        self._lists |= {"tokens": array("i"), "mask": array("B")}

    def add(self, conversation: Conversation, features: HiddenStates | None, origin: int) -> None:
        tokens = conversation.tokens
        if features is not None:
            assert len(features) == len(tokens) - 1
            rows = encode(torch.cat([features.aux_states, features.final], dim=1), self._storage)
            self.size += self._file.write(rows.view(torch.uint8).numpy().data)
            self._shape = [self._shape[0] + len(rows), rows.shape[1]]
        entries: Any = [conversation.key], [origin], [len(tokens)], tokens, conversation.mask
        for held, values in zip(self._lists.values(), entries, strict=True):
            held.extend(values)

    @property
    def full(self) -> bool:
        return self.size >= 4 << 30 or len(self._lists["tokens"]) >= 1 << 21

    def finish(self) -> None:
        header: dict[str, Any] = {"__metadata__": self._metadata}
        start = self.size
        for name, values in self._lists.items():
            end = start + self._file.write(values)
            header[name] = _header_entry(_LIST_TYPES[name], [len(values)], start, end)
            start = end
        header["features"] = _header_entry(_TYPES[self._storage], self._shape, 0, self.size)
        text = json.dumps(header)
        self._file.seek(0)
        self._file.write((_HEADER - 8).to_bytes(8, "little") + text.encode().ljust(_HEADER - 8))
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()
        self._partial.replace(self._path)

    def discard(self) -> None:
        self._partial.unlink(missing_ok=True)
        try:
            self._file.close()
        except OSError:  # the disk is full, which is why it is being discarded
            return


def _header_entry(kind: str, shape: list[int], start: int, end: int) -> dict[str, Any]:
    return {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
