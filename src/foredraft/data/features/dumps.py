"""Folders of other tools' hidden states.

ModelOpt, SpecForge and speculators write a file for each conversation. TensorRT-LLM writes a list
of several into each.
"""

import gzip
import io
import re
import zipfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.masks import Masked, Masker
from foredraft.data.features.converter import StateConverter, token_ids
from foredraft.data.features.samples import Conversation, Sample, key_of
from foredraft.data.readers import tables
from foredraft.data.readers.records import data_files

# Token counts and vocabulary maps may lie among the dumps, with the same suffixes.
_DUMP_NAME = re.compile(r"(?!(token_freq|d2t|t2d)\b).*\.(pt|ckpt|ckpt\.gz)|hs_\d+\.safetensors")
_TRTLLM_NAME = re.compile(r".*_\d+\.pt")
_SPECULATORS_NAME = re.compile(r"hs_(\d+)\.safetensors$")


def dump_files(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if _DUMP_NAME.fullmatch(path.name))


class Dumps:
    """The conversations of such a folder. Each has a key, which is a hash of its place there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        places = _places(folder)
        self.names = {key: name for key, (name, _) in places.items()}  # of the files, by key
        self._indices = {key: index for key, (_, index) in places.items() if index is not None}
        # speculators keeps its loss masks in a data set, in this folder or in its parent.
        # Record n belongs to hs_n.safetensors.
        self._masks: Any = None
        self.mask_files: list[Path] = []
        datasets = [path for path in (folder, folder.parent) if tables.is_saved_dataset(path)]
        if datasets and any(name.endswith(".safetensors") for name in self.names.values()):
            self._masks = tables.saved_dataset(datasets[0])
            self.mask_files = data_files(datasets[0])

    @property
    def files(self) -> list[Path]:
        return [self._folder / name for name in dict.fromkeys(self.names.values())]

    def where(self, key: int) -> str:
        """The path of a conversation's file, and its place in a list."""
        path = str(self._folder / self.names[key])
        return f"{path}, entry {self._indices[key] + 1}" if key in self._indices else path

    def text(self, key: int, masker: Masker, vocabulary: int) -> Masked:
        """A file's tokens and loss mask. If the producer gives no mask, the chat template does."""
        where = self.where(key)
        tensors = self._read(key)
        tokens = token_ids(tensors, where)
        if not tokens or not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise ForedraftError(f"{where} has tokens outside the target's vocabulary")
        loss_mask = tensors.get("loss_mask")
        numbered = _SPECULATORS_NAME.search(where)
        if self._masks is not None and numbered:
            index = int(numbered[1])
            record = self._masks[index] if index < len(self._masks) else {}
            if record.get("input_ids") != tokens:
                raise ForedraftError(f"{where} has other tokens than its row of the data set")
            loss_mask = record.get("loss_mask")
        if loss_mask is None:
            return masker.ids(tokens)
        mask = torch.as_tensor(loss_mask).flatten().bool().tolist()
        if len(mask) != len(tokens):
            raise ForedraftError(f"{where} has a loss_mask of another length than its tokens")
        return Masked(tokens, mask)

    def tensors(self, conversation: Conversation) -> dict[str, Any]:
        """All that a conversation's file holds, once its tokens prove to be unchanged."""
        name = self.names.get(conversation.key)
        if name:
            tensors = self._read(conversation.key)
            if token_ids(tensors, name)[: len(conversation.tokens)] == conversation.tokens:
                return tensors
        raise ForedraftError(
            f"the files in {self._folder} have changed since the run began; "
            "restore them, or train in another folder"
        )

    def _read(self, key: int) -> dict[str, Any]:
        content = _load(self._folder / self.names[key])
        index = self._indices.get(key)
        if index is not None and isinstance(content, list) and index < len(content):
            content = content[index]
        if not isinstance(content, Mapping):
            raise ForedraftError(f"{self.where(key)} holds no named tensors; remove it")
        return dict(content)


@dataclass(frozen=True)
class DumpedFeatures:
    """A `FeatureSource` that reads dumps where they lie."""

    dumps: Dumps
    converter: StateConverter

    def fetch(self, wanted: Iterable[Conversation]) -> Generator[Sample, None, None]:
        for conversation in wanted:
            tensors = self.dumps.tensors(conversation)
            yield self.converter.sample(conversation, tensors, self.dumps.where(conversation.key))


def _places(folder: Path) -> dict[int, tuple[str, int | None]]:
    """By key, in order: each conversation's file, and its index if that holds a list."""
    places: dict[int, tuple[str, int | None]] = {}
    # Opening every file is slow. So a subfolder's others are not, once one proves to hold no list.
    without_lists: set[Path] = set()
    for path in sorted(dump_files(folder)):
        name = str(path.relative_to(folder))
        content = None
        if _TRTLLM_NAME.fullmatch(path.name) and path.parent not in without_lists:
            with suppress(ForedraftError):  # it is reported when its conversation is read
                content = _load(path)
        if isinstance(content, list):
            places |= {key_of(name, index): (name, index) for index in range(len(content))}
            continue
        places[key_of(name)] = (name, None)
        if content is not None:
            without_lists.add(path.parent)
    return dict(sorted(places.items()))


def _load(path: Path) -> Any:
    """Read a dump. `weights_only` builds tensors and plain containers, and runs no code."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if path.suffix == ".gz":
            data = io.BytesIO(gzip.decompress(path.read_bytes()))
            return torch.load(data, "cpu", weights_only=True)
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # a damaged pickle may raise anything
        raise ForedraftError(
            f"{path} is damaged, or holds more than tensors and so could run code; remove it"
        ) from None
