"""Conversations with their hidden states, from any source, and packing them into batches."""

import hashlib
import itertools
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
from foredraft.nn.transfer import upload


@dataclass(frozen=True)
class Conversation:
    """The tokens of one training sequence, with its loss mask."""

    key: int  # the same for any two that must not land on both sides of the held-out split
    tokens: list[int]
    mask: list[bool]  # for each token, whether it belongs to an answer

    @property
    def teaches(self) -> bool:
        """Whether any token is scored. An answer's first is never drafted, so that takes two."""
        return any(first and second for first, second in itertools.pairwise(self.mask[1:]))


@dataclass(frozen=True)
class Sample:
    """A conversation with the target's hidden states for it."""

    conversation: Conversation
    features: HiddenStates  # [tokens - 1, ...]: the last token has none
    logits: Tensor | None = None  # [tokens - 1, vocabulary], if the source has them


class FeatureSource(Protocol):
    """Where the trainer gets the hidden states of its conversations."""

    def fetch(self, wanted: Iterable[Conversation]) -> Generator[Sample | None, None, None]:
        """A sample for each, in order, and None for one that failed. It may read ahead."""


def key_of(*content: Any) -> int:
    """A 63-bit hash of the values. A `Path`, such as an image's, stands for its file's bytes."""
    text = json.dumps(content, sort_keys=True, default=_as_text)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def _as_text(value: Any) -> str:
    if isinstance(value, Path) and os.path.isfile(value):
        with suppress(ForedraftError):  # its record is reported when the image is opened
            return digest_file(value)
    return str(value)


def pack(
    samples: Sequence[Sample], device: torch.device, seed: int = 0, group: Group = SINGLE_RANK
) -> Batch:
    """Join samples end to end, with no padding.

    Position t of a sample has the hidden states of token t, and token t + 1 as its next token.
    """
    spans = [Span.cut(each.conversation.tokens, 0, each.features) for each in samples]
    next_tokens = [token for span in spans for token in span.next_tokens]
    logits = [each.logits for each in samples if each.logits is not None]
    return Batch(
        next_tokens=upload(torch.tensor(next_tokens), device),
        features=HiddenStates(
            torch.cat([upload(span.features.aux_states, device) for span in spans]),
            torch.cat([upload(span.features.final, device) for span in spans]),
        ),
        lengths=[len(span) for span in spans],
        mask=torch.tensor([flag for each in samples for flag in each.conversation.mask[1:]]),
        seeds=tuple(derive_seed(seed, each.conversation.key) for each in samples),
        logits=torch.cat(logits) if len(logits) == len(samples) else None,
        group=group,
    )


def filler(length: int, aux_width: int, final_width: int) -> Sample:
    """A sample with nothing scored, so that a rank with too little data can join collectives."""
    states = HiddenStates(torch.ones(length, aux_width), torch.ones(length, final_width))
    conversation = Conversation(key=0, tokens=[0] * (length + 1), mask=[False] * (length + 1))
    return Sample(conversation, states)
