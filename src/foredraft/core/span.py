"""Committed positions, as drafters see them in decoding and in training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class HiddenStates:
    """What the target computed for some rows."""

    aux_states: (
        Tensor  # [T, taps * H], shallow to deep; tap k is the residual stream entering layer k
    )
    final: Tensor  # [T, H], after the final norm

    def __getitem__(self, rows: slice | Tensor) -> "HiddenStates":
        return HiddenStates(self.aux_states[rows], self.final[rows])

    def __len__(self) -> int:
        return self.final.shape[0]

    def copy(self) -> "HiddenStates":
        """A view would keep all of a pass's rows alive."""
        return HiddenStates(self.aux_states.clone(), self.final.clone())

    def take(self, rows: Sequence[int]) -> "HiddenStates":
        """Ascending rows. A run of neighbours, the usual case, needs no copy."""
        if rows[-1] - rows[0] + 1 == len(rows):
            return self if len(rows) == len(self) else self[rows[0] : rows[-1] + 1]
        return self[torch.tensor(rows, device=self.final.device)]

    @staticmethod
    def join(parts: Sequence["HiddenStates"]) -> "HiddenStates":
        if len(parts) == 1:
            return parts[0]
        return HiddenStates(
            torch.cat([p.aux_states for p in parts]), torch.cat([p.final for p in parts])
        )


@dataclass(frozen=True)
class Span:
    """Row t pairs the features at position `start + t` with the token that came next."""

    start: int
    tokens: list[int]  # [T + 1]: the token at `start`, then each that came next
    features: HiddenStates  # [T]

    @classmethod
    def cut(cls, tokens: Sequence[int], start: int, features: HiddenStates) -> Self:
        """Shifts tokens against features. `tokens` is the whole text."""
        covered = list(tokens[start : start + 1 + len(features)])
        assert len(covered) == len(features) + 1, "a committed position needs its next token"
        return cls(start, covered, features)

    @property
    def next_tokens(self) -> list[int]:
        return self.tokens[1:]

    def __len__(self) -> int:
        return len(self.tokens) - 1
