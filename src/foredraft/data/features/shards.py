"""One safetensors file of conversations, written as they come and visible only once whole.

    keys, origins, lengths   [conversations]
    tokens, mask             [tokens]
    features                 [tokens - conversations, width]

`features` has a row for each token but a conversation's last: the aux hidden states, and then the
final state. An origin is the key of the data record that a conversation came from.
"""

import json
import math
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
HELD_OUT = "held-out"
TRAINING = "training"
SHARD_NAME = re.compile(rf"({HELD_OUT}|{TRAINING})-[0-9a-f]{{16}}\.safetensors")

# safetensors' own writer wants every tensor in memory, so we write the format ourselves, and keep
# this much free at the start of the file for the header.
_HEADER_BYTES = 1024
_HEADER_LENGTH_BYTES = 8  # the format opens with the length of its JSON header
_MAX_FEATURE_BYTES = 4 << 30
_MAX_TOKENS = 1 << 21  # they stay in memory until the shard is finished

_BLOCK = 32  # 8-bit values that share a scale: few, because residual streams have huge outliers
_SCALE_BYTES = 2  # bf16
_FEATURE_DTYPES = {"float32": "F32", "bfloat16": "BF16", "int8": "U8"}
_LIST_DTYPES = {"keys": "I64", "origins": "I64", "lengths": "I32", "tokens": "I32", "mask": "U8"}


def row_bytes(width: int, storage: Storage) -> int:
    """The stored size of one token's `width` values."""
    if storage == "int8":
        return math.ceil(width / _BLOCK) * (_BLOCK + _SCALE_BYTES)
    return width * getattr(torch, storage).itemsize


def encode(rows: Tensor, storage: Storage) -> Tensor:
    """[tokens, width] as it is stored, on the CPU.

    An 8-bit row is its blocks of signed bytes, and then a bf16 scale for each block.
    """
    if storage != "int8":
        return rows.to("cpu", getattr(torch, storage))
    values, scales = round_groups(rows, _BLOCK)
    return torch.cat([values.view(torch.uint8), scales.view(torch.uint8)], dim=1).cpu()


def decode(rows: Tensor, width: int) -> Tensor:
    """Stored rows as [tokens, width]. 8-bit ones become float32, and others keep their dtype."""
    if rows.dtype != torch.uint8:
        return rows
    padded_width = math.ceil(width / _BLOCK) * _BLOCK
    values, scales = rows.tensor_split([padded_width], dim=1)
    blocks = values.view(torch.int8).unflatten(1, (-1, _BLOCK))  # [tokens, blocks, _BLOCK]
    scales = scales.view(torch.bfloat16).float()  # [tokens, blocks]
    return (blocks * scales[..., None]).flatten(1)[:, :width]


def find_fault(file: Any, storage: Storage | None, width: int, stamp: str) -> str | None:
    """How an open shard differs from what its manifest says, in words that follow "it".

    `width` is the number of values in a row of features.
    """
    metadata = file.metadata() or {}  # release 0.1.0 wrote none
    if metadata.get("format_version", str(FORMAT_VERSION)) != str(FORMAT_VERSION):
        return f"has format version {metadata['format_version']}, which needs a later foredraft"
    if missing := {*_LIST_DTYPES, "features"} - set(file.keys()):
        return f"lacks the tensor {min(missing)}"
    lengths = file.get_tensor("lengths").flatten()
    conversations = len(lengths)
    tokens = int(lengths.sum())
    for name, dtype in _LIST_DTYPES.items():
        tensor = file.get_slice(name)
        size = tokens if name in ("tokens", "mask") else conversations
        if tensor.get_dtype() != dtype or tensor.get_shape() != [size]:
            return f"has {name} that do not fit its {conversations} conversations"
    if (lengths < 2).any():
        return "has a conversation of under two tokens"
    features = file.get_slice("features")
    expected = [0, 0]
    if storage is not None:
        if features.get_dtype() != _FEATURE_DTYPES[storage]:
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
        """`origin` is the first record's. It names the file, so no other rank or run repeats it.

        `stamp` is the manifest's, and ties the shard to it.
        """
        self.size = 0  # bytes of hidden states so far
        self._storage = storage
        self._metadata = {"format_version": str(FORMAT_VERSION), "stamp": stamp}
        self._path = folder / f"{split}-{origin:016x}.safetensors"
        self._partial = folder / f".{self._path.name}.partial"
        self._file = self._partial.open("wb")
        self._file.seek(_HEADER_BYTES)
        self._features_shape = [0, 0]
        self._lists = {
            "keys": array("q"),
            "origins": array("q"),
            "lengths": array("i"),
            "tokens": array("i"),
            "mask": array("B"),
        }

    def add(self, conversation: Conversation, states: HiddenStates | None, origin: int) -> None:
        """Append a conversation. Its hidden states go to the file at once."""
        if states is not None:
            assert len(states) == len(conversation.tokens) - 1
            rows = encode(torch.cat([states.aux_states, states.final], dim=1), self._storage)
            self.size += self._file.write(rows.view(torch.uint8).numpy().data)
            self._features_shape = [self._features_shape[0] + len(rows), rows.shape[1]]
        self._lists["keys"].append(conversation.key)
        self._lists["origins"].append(origin)
        self._lists["lengths"].append(len(conversation.tokens))
        self._lists["tokens"].extend(conversation.tokens)
        self._lists["mask"].extend(conversation.mask)

    @property
    def full(self) -> bool:
        return self.size >= _MAX_FEATURE_BYTES or len(self._lists["tokens"]) >= _MAX_TOKENS

    def finish(self) -> None:
        """Write the lists and the header, and give the file its final name."""
        header: dict[str, Any] = {"__metadata__": self._metadata}
        start = self.size
        for name, values in self._lists.items():
            end = start + self._file.write(values)
            header[name] = _header_entry(_LIST_DTYPES[name], [len(values)], start, end)
            start = end
        dtype = _FEATURE_DTYPES[self._storage]
        header["features"] = _header_entry(dtype, self._features_shape, 0, self.size)
        json_bytes = _HEADER_BYTES - _HEADER_LENGTH_BYTES
        self._file.seek(0)
        self._file.write(json_bytes.to_bytes(_HEADER_LENGTH_BYTES, "little"))
        self._file.write(json.dumps(header).encode().ljust(json_bytes))
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()
        self._partial.replace(self._path)

    def discard(self) -> None:
        """Delete the unfinished file."""
        self._partial.unlink(missing_ok=True)
        try:
            self._file.close()
        except OSError:  # the disk is full, which is why it is being discarded
            return


def _header_entry(dtype: str, shape: list[int], start: int, end: int) -> dict[str, Any]:
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
