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
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError, field_validator
from safetensors import SafetensorError, safe_open
from torch import Tensor

from foredraft.core.digest import digest_value
from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import read_json, write_json
from foredraft.core.options import describe
from foredraft.core.span import HiddenStates
from foredraft.data.features import shards
from foredraft.data.features.samples import Conversation, Sample
from foredraft.data.features.shards import HELD_OUT, SHARD_NAME, TRAINING
from foredraft.targets.interface import EmbeddingAndHead, TargetSpec

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

_ENTRY = np.dtype(
    [
        *((name, np.int64) for name in ("key", "origin")),
        *((name, np.int32) for name in ("shard", "length", "token", "row")),
        ("training", np.bool_),
    ]
)


class Manifest(BaseModel):
    """A feature set's manifest.json. `FeatureSet` checks it against the shards."""

    format: Literal["foredraft-features"] = "foredraft-features"
    format_version: PositiveInt = FORMAT_VERSION
    target: str
    target_fingerprint: str | None = None
    ends_fingerprint: str | None = None
    taps: tuple[NonNegativeInt, ...]  # tap k is the residual stream entering layer k
    widths: tuple[PositiveInt, PositiveInt]  # of a tap, and of the final state
    final_state_normed: Literal[True] = True
    storage: shards.Storage | None  # None if the shards hold only tokens
    own_held_out: bool  # whether the held-out answers are the target's greedy ones
    settings: dict[str, Any]  # that decided which conversations it has
    inputs: dict[str, str] = {}  # digests of the target's parts and the data; none from 0.1.0
    # Where the data lay, if some rows keep keys from release 0.1.0 that are not today's.
    released_data: str | None = None
    complete: bool = False
    seconds: float = 0.0
    conversations: int = 0
    tokens: int = 0
    skipped: dict[str, int] = {}
    content_digest: str | None = None  # of the conversations, once it is complete

    @field_validator("taps")
    @classmethod
    def _ascending(cls, aux_layers: tuple[int, ...]) -> tuple[int, ...]:
        if list(aux_layers) != sorted(set(aux_layers)):
            raise ValueError("it should be ascending")
        return aux_layers

    @property
    def stamp(self) -> str:
        """A digest of what no shape in a shard shows. Each shard carries it."""
        decisive = ("answers", "seed", "answer_tokens", "answer_temperature", "max_length")
        settings = [self.settings.get(name) for name in (*decisive, "chat_template_kwargs")]
        return digest_value([self.taps, self.widths, self.target_fingerprint, settings])

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        raw = read_json(folder / MANIFEST) if (folder / MANIFEST).exists() else {}
        if raw.get("format") != "foredraft-features":
            return None
        if isinstance(version := raw.get("format_version"), int) and version > FORMAT_VERSION:
            raise ForedraftError(
                f"the feature set {folder} has format version {version}, and this release reads "
                f"up to {FORMAT_VERSION}; upgrade foredraft"
            )
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            raise ForedraftError(
                f"{folder / MANIFEST} is damaged ({describe(error)}); restore it"
            ) from None

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, self.model_dump(mode="json"))


def embedding_fingerprint(ends: EmbeddingAndHead) -> str:
    """Like the target's, but known without its layers."""
    ids = torch.arange(0, ends.spec.vocabulary, ends.spec.vocabulary // 128 + 1)
    return hashlib.sha256(ends.embed(ids).cpu().signbit().numpy().tobytes()).hexdigest()[:16]


def shard_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.safetensors") if SHARD_NAME.fullmatch(path.name))


class FeatureSet:
    """The conversations of a folder of shards, checked against its manifest.

    It holds 33 bytes a conversation. Their order is that of their keys, whoever wrote them when.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, aux_layers: tuple[int, ...] | None = None
    ) -> None:
        """`taps` picks among the manifest's."""
        self.folder, self.manifest = folder, manifest
        self._files = shard_files(folder)
        self._planes = [
            manifest.taps.index(tap)
            for tap in (manifest.taps if aux_layers is None else aux_layers)
        ]
        entries = np.concatenate([np.empty(0, _ENTRY), *map(self._index, range(len(self._files)))])
        self.origins, self.written = np.unique(entries["origin"]), len(entries)
        # Of two with one key, the held-out one stays.
        entries.sort(order=["key", "training", "origin"])
        self._entries = entries[np.unique(entries["key"], return_index=True)[1]]
        if len(self._entries) and self._entries["training"].all():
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
        """Of every conversation's tokens and mask, however the shards divide them."""
        hashes = []
        for shard in range(len(self._files)):
            with self._open(shard) as file:
                ends = file.get_tensor("lengths").cumsum(0).tolist()
                tokens, mask = file.get_tensor("tokens").numpy(), file.get_tensor("mask").numpy()
                for start, end in itertools.pairwise([0, *ends]):
                    text = tokens[start:end].tobytes() + mask[start:end].tobytes()
                    hashes.append(hashlib.blake2b(text, digest_size=8).hexdigest())
        return digest_value(sorted(hashes))

    @property
    def digest(self) -> str:
        """Of the order, the lengths and the held-out split, which decide each step's batch."""
        parts = (self._entries[name].tobytes() for name in ("key", "length", "training"))
        return hashlib.sha256(b"".join(parts)).hexdigest()[:16]

    def conversation(self, index: int) -> Conversation:
        entry = self._entries[index]
        own = slice(int(entry["token"]), int(entry["token"] + entry["length"]))
        with self._open(entry["shard"]) as file:
            tokens, mask = (file.get_slice(name)[own] for name in ("tokens", "mask"))
            return Conversation(int(entry["key"]), tokens.tolist(), mask.bool().tolist())

    def conversations_of(self, origin: int, held_out_only: bool) -> list[Conversation]:
        """Those that one row of the data gave."""
        wanted = self._entries["origin"] == origin
        if held_out_only:
            is_held_out = np.array([path.name.startswith(HELD_OUT) for path in self._files])
            wanted &= is_held_out[self._entries["shard"]]
        return [self.conversation(index) for index in np.flatnonzero(wanted).tolist()]

    def token_counts(self, vocabulary: int) -> Tensor:
        """Of the training answers."""
        counts, kept = torch.zeros(vocabulary, dtype=torch.long), self._entries[self.training]
        kept = np.sort(kept, order="shard")
        for part in np.split(kept, np.flatnonzero(np.diff(kept["shard"])) + 1):
            with self._open(part["shard"][0]) as file:
                tokens, mask = file.get_tensor("tokens"), file.get_tensor("mask").bool()
                spans = (slice(at, at + n) for at, n in part[["token", "length"]].tolist())
                answers = torch.cat([tokens[span][mask[span]] for span in spans])
            counts += answers.bincount(minlength=vocabulary)[:vocabulary]
        return counts

    def fetch(self, wanted: Iterable[Conversation]) -> Generator[Sample, None, None]:
        (width, final), keys = self.manifest.widths, np.ascontiguousarray(self._entries["key"])
        for conversation in wanted:
            entry = self._entries[np.searchsorted(keys, conversation.key)]
            own = slice(int(entry["row"]), int(entry["row"] + entry["length"] - 1))
            with self._open(entry["shard"]) as file:
                stored = file.get_slice("features")[own].clone()
            rows = shards.decode(stored, len(self.manifest.taps) * width + final)
            planes = [rows[:, at * width : (at + 1) * width] for at in self._planes]
            aux_layers = torch.cat(planes, dim=1) if planes else rows[:, :0]
            yield Sample(conversation, HiddenStates(aux_layers, rows[:, -final:]))

    def _check_totals(self) -> None:
        manifest = self.manifest
        fix = "restore them, or run the command that wrote them with --overwrite"
        conversations, tokens = len(self.lengths), int(self.lengths.sum())
        if (conversations, tokens) != (manifest.conversations, manifest.tokens):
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
        manifest, storage = self.manifest, self.manifest.storage
        if storage and path.name.startswith(HELD_OUT):
            storage = "float32"
        width = len(manifest.taps) * manifest.widths[0] + manifest.widths[1]
        if fault := shards.find_fault(file, storage, width, manifest.stamp):
            raise ForedraftError(
                f"{path} does not match its {MANIFEST}: it {fault}; "
                "restore both, or run the command that wrote them with --overwrite"
            )

    def _index(self, shard: int) -> Any:
        with self._open(shard) as file:
            self._check_shard(self._files[shard], file)
            lengths = file.get_tensor("lengths").numpy()
            entries = np.empty(len(lengths), _ENTRY)
            entries["key"], entries["origin"] = (file.get_tensor(n) for n in ("keys", "origins"))
            entries["shard"], entries["length"] = shard, lengths
            entries["token"] = lengths.cumsum() - lengths
        entries["row"] = entries["token"] - np.arange(len(entries))
        entries["training"] = self._files[shard].name.startswith(TRAINING)
        return entries

    @contextmanager
    def _open(self, shard: int) -> Iterator[Any]:
        """Mapped for each read, so that its pages leave our memory again."""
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
