"""Folders of features from ModelOpt, SpecForge and speculators, with a file a conversation."""

import gzip
import io
import re
import zipfile
from collections.abc import Generator, Iterable, Iterator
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

_DUMP = re.compile(r"(?!(token_freq|d2t|t2d)\b).*\.(pt|ckpt|ckpt\.gz)|hs_\d+\.safetensors")


def dump_files(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if _DUMP.fullmatch(path.name))


class Dumps:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        names = (str(path.relative_to(folder)) for path in dump_files(folder))
        self.names = dict(sorted((key_of(name), name) for name in names))
        # speculators keeps its masks in a data set beside the states, matched by row number.
        beside = [*filter(tables.is_saved_dataset, (folder, folder.parent))]
        numbered = any(name.endswith(".safetensors") for name in self.names.values())
        self._masks = tables.saved_dataset(beside[0]) if beside and numbered else None
        self.mask_files = data_files(beside[0]) if beside and numbered else []

    def where(self, key: int) -> str:
        return str(self._folder / self.names[key])

    def text(self, key: int, masker: Masker, vocabulary: int) -> Masked:
        """Where the producer gives no mask, the chat template does."""
        held, where = _load(self._folder / self.names[key]), self.where(key)
        tokens = token_ids(held, where)
        if not tokens or not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise ForedraftError(f"{where} has tokens outside the target's vocabulary")
        if self._masks is not None and (found := re.search(r"hs_(\d+)\.safetensors$", where)):
            held = self._masks[int(found[1])] if int(found[1]) < len(self._masks) else {}
            if held.get("input_ids") != tokens:
                raise ForedraftError(f"{where} has other tokens than its row of the data set")
        if held.get("loss_mask") is None:
            return masker.ids(tokens)
        mask = torch.as_tensor(held["loss_mask"]).flatten().bool().tolist()
        if len(mask) != len(tokens):
            raise ForedraftError(f"{where} has a loss_mask of another length than its tokens")
        return Masked(tokens, mask)

    def tensors(self, conversation: Conversation) -> dict[str, Any]:
        name, tokens = self.names.get(conversation.key), conversation.tokens
        held = _load(self._folder / name) if name else {}
        if not name or token_ids(held, name)[: len(tokens)] != tokens:
            raise ForedraftError(
                f"the files in {self._folder} have changed since the run began; "
                "restore them, or train in another folder"
            )
        return held


@dataclass(frozen=True)
class DumpedFeatures:
    dumps: Dumps
    planes: StateConverter

    def fetch(self, wanted: Iterable[Conversation]) -> Generator[Sample, None, None]:
        for each in wanted:
            yield self.planes.sample(each, self.dumps.tensors(each), self.dumps.where(each.key))


def _load(path: Path) -> dict[str, Any]:
    """PyTorch's restricted unpickler builds tensors and plain containers, and runs no code."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if path.suffix == ".gz":
            data = io.BytesIO(gzip.decompress(path.read_bytes()))
            return dict(torch.load(data, "cpu", weights_only=True))
        return dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except Exception:  # a damaged pickle may raise anything
        raise ForedraftError(
            f"{path} is damaged, or holds more than tensors and so could run code; remove it"
        ) from None
