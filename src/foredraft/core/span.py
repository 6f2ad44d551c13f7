"""The target's hidden states, as drafters are given them in decoding and in training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class HiddenStates:
    """The target's aux and final hidden states for T tokens, one row each.

    The aux hidden state of layer k is the residual stream entering that layer.
    """

    aux_states: Tensor  # [T, aux layers * H], shallow to deep
    final: Tensor  # [T, H], after the final norm

    def __getitem__(self, rows: slice | Tensor) -> "HiddenStates":
        return HiddenStates(self.aux_states[rows], self.final[rows])

    def __len__(self) -> int:
        return self.final.shape[0]

    def copy(self) -> "HiddenStates":
        """A copy that owns its memory. A view would keep the whole pass's states alive."""
        return HiddenStates(self.aux_states.clone(), self.final.clone())

    def take(self, rows: Sequence[int]) -> "HiddenStates":
        """The given rows, which must ascend. Consecutive ones, the usual case, are not copied."""
        if rows[-1] - rows[0] + 1 != len(rows):
            return self[torch.tensor(rows, device=self.final.device)]
        if len(rows) == len(self):
            return self
        return self[rows[0] : rows[-1] + 1]

    @staticmethod
    def cut(parts: Sequence["HiddenStates"], start: int, stop: int) -> list["HiddenStates"]:
        """Rows `start` to `stop` of the parts end to end, as views of them."""
        views = []
        for part in parts:
            if start < len(part) and stop > 0:
                views.append(part[max(0, start) : stop])
            start -= len(part)
            stop -= len(part)
        return views

    @staticmethod
    def join(parts: Sequence["HiddenStates"]) -> "HiddenStates":
        """The parts' rows, end to end."""
        if len(parts) == 1:
            return parts[0]
        return HiddenStates(
            aux_states=torch.cat([part.aux_states for part in parts]),
            final=torch.cat([part.final for part in parts]),
        )


@dataclass(frozen=True)
class Span:
    """T consecutive committed positions of one text: each one's hidden states and next token.

    Row t of `features` is for position `start + t`, and goes with `next_tokens[t]`.
    """

    start: int
    tokens: list[int]  # [T + 1]: the token at `start`, then each that came next
    features: HiddenStates  # [T]

    @classmethod
    def cut(cls, tokens: Sequence[int], start: int, features: HiddenStates) -> Self:
        """Pair the hidden states from `start` on with their next tokens in the whole text."""
        covered = list(tokens[start : start + 1 + len(features)])
        assert len(covered) == len(features) + 1, "a committed position needs its next token"
        return cls(start, covered, features)

    @property
    def next_tokens(self) -> list[int]:
        return self.tokens[1:]

    def __len__(self) -> int:
        return len(self.tokens) - 1
