"""Conversations with their features, wherever those came from, and packing them into batches."""

import hashlib
import json
import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from foredraft.core.digest import digest_file
from foredraft.core.errors import ForedraftError
from foredraft.core.sampling import derive_seed
from foredraft.core.span import HiddenStates, Span
from foredraft.distributed.group import SINGLE_RANK, Group
from foredraft.nn.batch import Batch


@dataclass(frozen=True)
class Conversation:
    key: int  # the same for any two that must not land on both sides of the held-out split
    tokens: list[int]
    mask: list[bool]  # for each token, whether it is an answer's

    @property
    def teaches(self) -> bool:
        """An answer's first token is never drafted, so it takes two."""
        return any(map(all, zip(self.mask[1:], self.mask[2:], strict=False)))


@dataclass(frozen=True)
class Sample:
    conversation: Conversation
    features: HiddenStates  # the last token has none
    logits: Tensor | None = None


class FeatureSource(Protocol):
    def fetch(self, wanted: Iterable[Conversation]) -> Generator[Sample | None, None, None]:
        """One for each, in order, and None for one that failed. It may read ahead."""


def key_of(*content: Any) -> int:
    """A 63-bit hash of the values. A `Path`, such as an image's, stands for its file's bytes."""
    text = json.dumps(content, sort_keys=True, default=_as_text)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def _as_text(value: Any) -> str:
    if isinstance(value, Path) and os.path.isfile(value):
        with suppress(ForedraftError):  # its row is reported when the image is opened
            return digest_file(value)
    return str(value)


def pack(
    samples: Sequence[Sample], device: torch.device, seed: int = 0, group: Group = SINGLE_RANK
) -> Batch:
    spans = [Span.cut(each.conversation.tokens, 0, each.features) for each in samples]
    logits = [each.logits for each in samples if each.logits is not None]
    return Batch(
        next_tokens=torch.tensor([t for span in spans for t in span.next_tokens], device=device),
        features=HiddenStates(
            torch.cat([span.features.aux_states.to(device) for span in spans]),
            torch.cat([span.features.final.to(device) for span in spans]),
        ),
        lengths=[len(span) for span in spans],
        mask=torch.tensor([flag for each in samples for flag in each.conversation.mask[1:]]),
        seeds=tuple(derive_seed(seed, each.conversation.key) for each in samples),
        logits=torch.cat(logits) if len(logits) == len(samples) else None,
        group=group,
    )


def filler(rows: int, aux_width: int, final_width: int) -> Sample:
    """Nothing in it is scored. It lets a rank with too little data join the others' collectives."""
    features = HiddenStates(torch.ones(rows, aux_width), torch.ones(rows, final_width))
    return Sample(Conversation(0, [0] * (rows + 1), [False] * (rows + 1)), features)
