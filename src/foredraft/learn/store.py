"""The bounded store of served conversations and their hidden states.

It is a folder with a manifest, and a safetensors file for each distinct prompt:

    tokens       [T]: the end of the prompt, and the answer
    aux_states   [T - 1, aux layers * H], in bf16
    final        [T - 1, H], in bf16

A file's name says all that eviction and the held-out split need, so there is no index to lose. One
process writes, and the trainer's reads without a lock: a file may be gone by the time it is opened.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple, Self

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from foredraft.core.errors import ForedraftError
from foredraft.core.files import read_json, write_json
from foredraft.core.options import describe
from foredraft.core.span import HiddenStates
from foredraft.core.versions import check_format_version
from foredraft.data.features.samples import Conversation, key_of
from foredraft.engine.request import Request

FORMAT_VERSION = 1
MAX_TOKENS = 2048  # of a longer conversation, the end is kept

_MANIFEST = "manifest.json"
_PARTIAL = ".conversation.partial"
_NAME = re.compile(r"(\d{12})-([0-9a-f]{16})-(\d+)\.safetensors")
_HELD_OUT_ONE_IN = 8
_RECENT_SHARE = 0.5  # of the bytes. The rest is a uniform sample of all earlier traffic


class StoreManifest(BaseModel):
    """What all the hidden states of a store have in common."""

    format: Literal["foredraft-served"] = "foredraft-served"
    format_version: int = FORMAT_VERSION
    target_fingerprint: str
    taps: tuple[int, ...]  # the aux layers
    widths: tuple[int, int]  # of one aux hidden state, and of the final state

    @classmethod
    def read(cls, folder: Path) -> Self:
        raw = read_json(folder / _MANIFEST)
        check_format_version(f"the store {folder}", raw.get("format_version"), FORMAT_VERSION)
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            raise ForedraftError(
                f"{folder / _MANIFEST} is damaged ({describe(error)}); delete {folder}"
            ) from None


class Entry(NamedTuple):
    """One stored conversation, as its file's name describes it."""

    serial: int  # counts up from 1
    key: int  # a hash of the whole prompt
    answer_tokens: int

    @property
    def name(self) -> str:
        return f"{self.serial:012d}-{self.key:016x}-{self.answer_tokens}.safetensors"

    @property
    def held_out(self) -> bool:
        """It follows from the prompt, so no repeat of a held-out one is ever trained on."""
        return self.key % _HELD_OUT_ONE_IN == 0


class Served(NamedTuple):
    """A finished request, as it is stored."""

    key: int
    tokens: list[int]
    answer_tokens: int
    states: HiddenStates  # on the CPU

    @property
    def num_bytes(self) -> int:
        return self.states.aux_states.nbytes + self.states.final.nbytes

    @classmethod
    def of(cls, request: Request) -> Self:
        assert request.hidden_states
        tokens = request.tokens[-MAX_TOKENS:]
        num_rows = len(request.tokens) - 1
        assert sum(map(len, request.hidden_states)) == num_rows
        parts = HiddenStates.cut(request.hidden_states, num_rows + 1 - len(tokens), num_rows)
        states = HiddenStates.join(parts)
        aux_states, final = (
            each.to("cpu", torch.bfloat16, copy=True) for each in (states.aux_states, states.final)
        )
        return cls(
            key=key_of(request.tokens[: request.prompt_length]),
            tokens=tokens,
            answer_tokens=min(request.num_new_tokens, len(tokens) - 1),
            states=HiddenStates(aux_states, final),
        )


class ConversationStore:
    """The writer's side. Use it from one thread."""

    def __init__(
        self, folder: Path, manifest: StoreManifest, max_bytes: int, last_serial: int = 0
    ) -> None:
        """Open or make the store. New serial numbers are above `last_serial`."""
        self.folder = folder
        self._max_bytes = max_bytes
        folder.mkdir(mode=0o700, exist_ok=True)
        if (folder / _MANIFEST).exists():
            _check_same(folder, StoreManifest.read(folder), manifest)
        else:
            write_json(folder / _MANIFEST, manifest.model_dump(mode="json"))
        (folder / _PARTIAL).unlink(missing_ok=True)
        # In bytes, the oldest first.
        self._sizes = {each: (folder / each.name).stat().st_size for each in list_entries(folder)}
        self._by_key = {entry.key: entry for entry in self._sizes}
        self.num_bytes = sum(self._sizes.values())
        self._last_serial = max([last_serial, *(entry.serial for entry in self._sizes)])
        self.has_evicted = False
        self._make_room(0)  # the limit may have been lowered

    @property
    def entries(self) -> list[Entry]:
        """The oldest first."""
        return list(self._sizes)

    def fill_recent_part(self, entries: Iterable[Entry]) -> bool:
        """Whether these take so much room that a few more would push the oldest of them out."""
        return sum(map(self._sizes.__getitem__, entries)) >= _RECENT_SHARE * self._max_bytes * 3 / 4

    def add(self, served: Served) -> None:
        """A repeated prompt is stored once, with its longest answer. It may raise `OSError`."""
        earlier = self._by_key.get(served.key)
        if earlier and earlier.answer_tokens >= served.answer_tokens:
            return
        tensors = {
            "tokens": torch.tensor(served.tokens, dtype=torch.int32),
            "aux_states": served.states.aux_states,
            "final": served.states.final,
        }
        content = save(tensors, metadata={"format_version": str(FORMAT_VERSION)})
        if len(content) > _RECENT_SHARE * self._max_bytes:
            raise ForedraftError("one conversation takes over half of --learn-gb; raise that")
        if earlier:
            self._remove(earlier)
        self._make_room(len(content))

        entry = Entry(self._last_serial + 1, served.key, served.answer_tokens)
        partial = self.folder / _PARTIAL
        try:
            with open(
                partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)
            ) as file:
                file.write(content)
            partial.replace(self.folder / entry.name)
        finally:
            partial.unlink(missing_ok=True)
        self._last_serial = entry.serial
        self._sizes[entry] = len(content)
        self._by_key[entry.key] = entry
        self.num_bytes += len(content)

    def _make_room(self, num_bytes: int) -> None:
        """Evict, of all but the recent conversations, those with the highest keys.

        Keys are hashes, so those that stay are a uniform sample, however long ago they came.
        """
        if self.num_bytes + num_bytes <= self._max_bytes:
            return
        self.has_evicted = True
        older = list(self._sizes)
        recent_bytes = num_bytes
        while older and recent_bytes + self._sizes[older[-1]] <= _RECENT_SHARE * self._max_bytes:
            recent_bytes += self._sizes[older.pop()]
        older.sort(key=lambda entry: entry.key)
        while self.num_bytes + num_bytes > self._max_bytes:
            self._remove(older.pop())

    def _remove(self, entry: Entry) -> None:
        (self.folder / entry.name).unlink(missing_ok=True)
        self.num_bytes -= self._sizes.pop(entry)
        self._by_key.pop(entry.key, None)


def list_entries(folder: Path) -> list[Entry]:
    """The store's conversations, the oldest first."""
    matches = (_NAME.fullmatch(name) for name in os.listdir(folder))
    return sorted(Entry(int(each[1]), int(each[2], 16), int(each[3])) for each in matches if each)


def read_conversation(folder: Path, entry: Entry) -> Conversation | None:
    """None if its file has been evicted, or was cut short by a power failure."""
    try:
        with safe_open(folder / entry.name, "pt") as file:
            tokens = file.get_tensor("tokens").tolist()
    except (OSError, SafetensorError):
        return None
    mask = [False] * (len(tokens) - entry.answer_tokens) + [True] * entry.answer_tokens
    return Conversation(entry.key, tokens, mask)


def read_states(folder: Path, entry: Entry) -> HiddenStates | None:
    """None in the same cases, and if the target had overflowed, which would spoil the weights."""
    try:
        with safe_open(folder / entry.name, "pt") as file:
            states = HiddenStates(file.get_tensor("aux_states"), file.get_tensor("final")).copy()
    except (OSError, RuntimeError, SafetensorError):  # PyTorch opens it again, to map it
        return None
    is_finite = states.aux_states.isfinite().all() and states.final.isfinite().all()
    return states if is_finite else None


def _check_same(folder: Path, stored: StoreManifest, wanted: StoreManifest) -> None:
    fix = "give --learn another folder, or delete that one"
    if stored.target_fingerprint != wanted.target_fingerprint:
        raise ForedraftError(f"{folder} holds the hidden states of another target; {fix}")
    if stored.taps != wanted.taps:
        raise ForedraftError(
            f"{folder} holds the taps {list(stored.taps)}, and the drafter reads "
            f"{list(wanted.taps)}; {fix}"
        )
