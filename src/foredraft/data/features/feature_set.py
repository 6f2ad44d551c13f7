"""A feature set: a folder of shards, and the manifest that says what they hold."""

import hashlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError, field_validator
from safetensors import SafetensorError, safe_open
from torch import Tensor

from foredraft.core.digest import digest_value
from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import read_json, write_json
from foredraft.core.options import describe
from foredraft.core.span import HiddenStates
from foredraft.core.versions import check_format_version
from foredraft.data.features import shards
from foredraft.data.features.samples import Conversation, Sample
from foredraft.data.features.shards import HELD_OUT, SHARD_NAME, TRAINING
from foredraft.targets.interface import EmbeddingAndHead, TargetSpec

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

_FINGERPRINT_TOKENS = 128  # about this many embeddings, spread over the vocabulary
# The settings that change a shard's content. Their order is part of the stored stamp.
_STAMPED_SETTINGS = (
    "answers",
    "seed",
    "answer_tokens",
    "answer_temperature",
    "max_length",
    "chat_template_kwargs",
)

# What `FeatureSet` keeps in memory for each conversation.
_ENTRY = np.dtype(
    [
        ("key", np.int64),
        ("origin", np.int64),  # the key of the data record that gave it
        ("shard", np.int32),
        ("length", np.int32),
        ("first_token", np.int32),  # in its shard's `tokens` and `mask`
        ("first_row", np.int32),  # in its shard's `features`
        ("training", np.bool_),
    ]
)


class Manifest(BaseModel):
    """A feature set's manifest.json. `FeatureSet` checks it against the shards."""

    format: Literal["foredraft-features"] = "foredraft-features"
    format_version: PositiveInt = FORMAT_VERSION
    target: str
    target_fingerprint: str | None = None
    ends_fingerprint: str | None = None  # see `embedding_fingerprint`
    taps: tuple[NonNegativeInt, ...]  # the aux layers: k is the residual stream entering layer k
    widths: tuple[PositiveInt, PositiveInt]  # of one aux hidden state, and of the final state
    final_state_normed: Literal[True] = True
    storage: shards.Storage | None  # None if the shards hold only tokens
    own_held_out: bool  # whether the held-out answers are the target's greedy ones
    settings: dict[str, Any]  # that decided which conversations it has
    inputs: dict[str, str] = {}  # digests of the target's parts and the data; none from 0.1.0
    # Where the data lay, if some records keep keys from release 0.1.0 that are not today's.
    released_data: str | None = None
    complete: bool = False
    seconds: float = 0.0
    conversations: int = 0
    tokens: int = 0
    skipped: dict[str, int] = {}  # records, by reason
    content_digest: str | None = None  # of the conversations, once it is complete

    @field_validator("taps")
    @classmethod
    def _ascending(cls, aux_layers: tuple[int, ...]) -> tuple[int, ...]:
        if list(aux_layers) != sorted(set(aux_layers)):
            raise ValueError("it should be ascending")
        return aux_layers

    @property
    def row_width(self) -> int:
        """The values stored for a token: its aux hidden states and its final state."""
        aux_width, final_width = self.widths
        return len(self.taps) * aux_width + final_width

    @property
    def stamp(self) -> str:
        """A digest of all that decides a shard's content beyond its shapes. Each shard has it."""
        settings = [self.settings.get(name) for name in _STAMPED_SETTINGS]
        return digest_value([self.taps, self.widths, self.target_fingerprint, settings])

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """The folder's manifest, or None if the folder is no feature set."""
        raw = read_json(folder / MANIFEST) if (folder / MANIFEST).exists() else {}
        if raw.get("format") != "foredraft-features":
            return None
        check_format_version(f"the feature set {folder}", raw.get("format_version"), FORMAT_VERSION)
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            raise ForedraftError(
                f"{folder / MANIFEST} is damaged ({describe(error)}); restore it"
            ) from None

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, self.model_dump(mode="json"))


def embedding_fingerprint(model: EmbeddingAndHead) -> str:
    """A hash of the signs of some embeddings. It identifies a target without loading its layers."""
    vocabulary = model.spec.vocabulary
    ids = torch.arange(0, vocabulary, vocabulary // _FINGERPRINT_TOKENS + 1)
    signs = model.embed(ids).cpu().signbit()
    return hashlib.sha256(signs.numpy().tobytes()).hexdigest()[:16]


def shard_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.safetensors") if SHARD_NAME.fullmatch(path.name))


class FeatureSet:
    """The conversations of a folder of shards, checked against its manifest.

    It keeps 33 bytes in memory for each. They are indexed in the order of their keys, whichever
    rank wrote them and when. `training` and `held_out` list the indices of each split.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, aux_layers: tuple[int, ...] | None = None
    ) -> None:
        """`aux_layers` are those that `fetch` gives, among the manifest's. Default: all."""
        self.folder = folder
        self.manifest = manifest
        self._files = shard_files(folder)
        if aux_layers is None:
            aux_layers = manifest.taps
        self._aux_indices = [manifest.taps.index(layer) for layer in aux_layers]

        per_shard = [self._read_entries(shard) for shard in range(len(self._files))]
        entries = np.concatenate([np.empty(0, _ENTRY), *per_shard])
        self.origins = np.unique(entries["origin"])
        self.written = len(entries)  # conversations, with their repeats
        # Of two with one key, the held-out one stays.
        entries.sort(order=["key", "training", "origin"])
        _, first_of_each_key = np.unique(entries["key"], return_index=True)
        self._entries = entries[first_of_each_key]
        if len(self._entries) and self._entries["training"].all():  # at least one is held out
            self._entries["training"][0] = False

        self.lengths = self._entries["length"]
        self.training = np.flatnonzero(self._entries["training"])
        self.held_out = np.flatnonzero(~self._entries["training"])
        if manifest.complete:
            self._check_totals()

    def check_tokens(self, spec: TargetSpec) -> None:
        """Refuse tokens outside the target's vocabulary."""
        fix = "restore it, or name the target that it was made for"
        for shard, path in enumerate(self._files):
            with self._open(shard) as file:
                tokens = file.get_tensor("tokens")
                if ((tokens < 0) | (tokens >= spec.vocabulary)).any():
                    raise ForedraftError(f"{path} has tokens that {spec.name} lacks; {fix}")

    @cached_property
    def content_digest(self) -> str:
        """A digest of every conversation's tokens and mask, however the shards divide them."""
        hashes = []
        for shard in range(len(self._files)):
            with self._open(shard) as file:
                boundaries = [0, *file.get_tensor("lengths").cumsum(0).tolist()]
                tokens = file.get_tensor("tokens").numpy()
                mask = file.get_tensor("mask").numpy()
                for start, end in itertools.pairwise(boundaries):
                    text = tokens[start:end].tobytes() + mask[start:end].tobytes()
                    hashes.append(hashlib.blake2b(text, digest_size=8).hexdigest())
        return digest_value(sorted(hashes))

    @property
    def digest(self) -> str:
        """A digest of the order, the lengths and the held-out split, which decide each batch."""
        parts = (self._entries[name].tobytes() for name in ("key", "length", "training"))
        return hashlib.sha256(b"".join(parts)).hexdigest()[:16]

    def conversation(self, index: int) -> Conversation:
        entry = self._entries[index]
        start = int(entry["first_token"])
        end = start + int(entry["length"])
        with self._open(entry["shard"]) as file:
            tokens = file.get_slice("tokens")[start:end]
            mask = file.get_slice("mask")[start:end]
            return Conversation(int(entry["key"]), tokens.tolist(), mask.bool().tolist())

    def conversations_of(self, origin: int, held_out_only: bool) -> list[Conversation]:
        """The conversations that one record of the data gave."""
        wanted = self._entries["origin"] == origin
        if held_out_only:
            is_held_out = np.array([path.name.startswith(HELD_OUT) for path in self._files])
            wanted &= is_held_out[self._entries["shard"]]
        return [self.conversation(index) for index in np.flatnonzero(wanted).tolist()]

    def token_counts(self, vocabulary: int) -> Tensor:
        """[vocabulary]: how often each token occurs in the training answers."""
        counts = torch.zeros(vocabulary, dtype=torch.long)
        training = np.sort(self._entries[self.training], order="shard")
        shard_starts = np.flatnonzero(np.diff(training["shard"])) + 1
        for entries in np.split(training, shard_starts):
            extents = entries[["first_token", "length"]].tolist()
            spans = [slice(start, start + length) for start, length in extents]
            with self._open(entries["shard"][0]) as file:
                tokens = file.get_tensor("tokens")
                mask = file.get_tensor("mask").bool()
                answers = torch.cat([tokens[span][mask[span]] for span in spans])
            counts += answers.bincount(minlength=vocabulary)[:vocabulary]
        return counts

    def fetch(self, wanted: Iterable[Conversation]) -> Generator[Sample, None, None]:
        """Each conversation with its stored hidden states. This makes it a `FeatureSource`."""
        keys = np.ascontiguousarray(self._entries["key"])
        for conversation in wanted:
            entry = self._entries[np.searchsorted(keys, conversation.key)]
            yield Sample(conversation, self._read_states(entry))

    def _read_states(self, entry: np.void) -> HiddenStates:
        start = int(entry["first_row"])
        end = start + int(entry["length"]) - 1
        with self._open(entry["shard"]) as file:
            stored = file.get_slice("features")[start:end].clone()
        rows = shards.decode(stored, self.manifest.row_width)  # [tokens - 1, row_width]
        width, final_width = self.manifest.widths
        layers = [rows[:, index * width : (index + 1) * width] for index in self._aux_indices]
        aux_states = torch.cat(layers, dim=1) if layers else rows[:, :0]
        return HiddenStates(aux_states, rows[:, -final_width:])

    def _check_totals(self) -> None:
        manifest = self.manifest
        fix = "restore them, or run the command that wrote them with --overwrite"
        conversations = len(self.lengths)
        tokens = int(self.lengths.sum())
        if conversations != manifest.conversations or tokens != manifest.tokens:
            raise ForedraftError(
                f"the shards in {self.folder} hold {conversations} conversations of {tokens} "
                f"tokens, and its manifest says {manifest.conversations} of {manifest.tokens}; "
                + fix
            )
        if manifest.content_digest and manifest.content_digest != self.content_digest:
            raise ForedraftError(
                f"the shards in {self.folder} hold other conversations than its manifest "
                f"records; {fix}"
            )

    def _check_shard(self, path: Path, file: Any) -> None:
        storage = self.manifest.storage
        if storage and path.name.startswith(HELD_OUT):
            storage = "float32"
        fault = shards.find_fault(file, storage, self.manifest.row_width, self.manifest.stamp)
        if fault:
            raise ForedraftError(
                f"{path} does not match its {MANIFEST}: it {fault}; "
                "restore both, or run the command that wrote them with --overwrite"
            )

    def _read_entries(self, shard: int) -> NDArray[np.void]:
        """Check a shard, and give an `_ENTRY` for each of its conversations."""
        with self._open(shard) as file:
            self._check_shard(self._files[shard], file)
            lengths = file.get_tensor("lengths").numpy()
            entries = np.empty(len(lengths), _ENTRY)
            entries["key"] = file.get_tensor("keys")
            entries["origin"] = file.get_tensor("origins")
            entries["shard"] = shard
            entries["length"] = lengths
            entries["first_token"] = lengths.cumsum() - lengths
        # Each earlier conversation has one row fewer than it has tokens.
        entries["first_row"] = entries["first_token"] - np.arange(len(entries))
        entries["training"] = self._files[shard].name.startswith(TRAINING)
        return entries

    @contextmanager
    def _open(self, shard: int) -> Iterator[Any]:
        """Map a shard for one read only, so that its pages leave our memory again."""
        try:
            with safe_open(self._files[shard], "pt") as file:
                yield file
        except (OSError, SafetensorError) as error:
            raise ForedraftError(
                f"cannot read {self._files[shard]} ({first_line(error):.100}); "
                "delete it, and run the command that wrote it again"
            ) from None


def stored_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in shard_files(folder))
