"""Conversations with their features, kept on disk during a run and packed into batches."""

import random
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from foredraft.core.errors import ForedraftError
from foredraft.core.span import Batch, Features, Span


@dataclass(frozen=True)
class Conversation:
    tokens: list[int]
    prompt_length: int
    offset: int  # of its features in the file; the last token has none

    @property
    def rows(self) -> int:
        return len(self.tokens) - 1

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :]


class FeatureStore:
    """Features far outgrow memory. The file has no name, so even a killed run leaves nothing."""

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self.conversations: list[Conversation] = []
        self._folder, self._dtype = folder, dtype
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (see close)
        self._size, self._widths = 0, [0, 0]

    def close(self) -> None:
        self._file.close()

    @property
    def full(self) -> bool:
        """Whether it has taken half of the disk's free space."""
        return self._size > shutil.disk_usage(self._folder).free

    def add(self, tokens: list[int], prompt_length: int, features: Features) -> None:
        assert len(features) == len(tokens) - 1
        self._widths = [features.taps.shape[1], features.final.shape[1]]
        rows = torch.cat([features.taps, features.final], dim=1).to("cpu", self._dtype)
        try:
            self._file.seek(self._size)
            self._file.write(rows.view(torch.uint8).numpy().data)
        except OSError as error:
            raise ForedraftError(
                f"cannot store features in {self._folder} ({error.strerror}); free some space there"
            ) from None
        self.conversations.append(Conversation(tokens, prompt_length, self._size))
        self._size += rows.nbytes

    def groups(self, rows: int, shuffle: random.Random | None = None) -> list[list[Conversation]]:
        """One epoch. A group is closed by the conversation that brings it to `rows`."""
        order = list(self.conversations)
        if shuffle:
            shuffle.shuffle(order)
        groups: list[list[Conversation]] = []
        room = 0
        for conversation in order:
            if room <= 0:
                groups.append([])
                room = rows
            groups[-1].append(conversation)
            room -= conversation.rows
        return groups

    def pack(self, group: Sequence[Conversation], device: torch.device) -> Batch:
        spans = [Span.cut(each.tokens, 0, self._read(each, device)) for each in group]
        return Batch(
            next_tokens=torch.tensor([t for s in spans for t in s.next_tokens], device=device),
            features=Features.join([span.features for span in spans]),
            lengths=[len(span) for span in spans],
            unscored=[each.prompt_length - 1 for each in group],
        )

    def _read(self, conversation: Conversation, device: torch.device) -> Features:
        rows = torch.empty(conversation.rows, sum(self._widths), dtype=self._dtype)
        self._file.seek(conversation.offset)
        self._file.readinto(rows.view(torch.uint8).numpy().data)
        return Features(*rows.to(device).float().split(self._widths, dim=1))
