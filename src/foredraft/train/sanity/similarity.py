"""Statistical tests of whether hidden states resemble each other. States are [tokens, width]."""

import torch
import torch.nn.functional as F
from torch import Tensor

# States this many judged tokens apart stand for the states of unrelated tokens.
FAR_SHIFT = 7
# Margins on a mean cosine.
SMALL_MARGIN = 0.02
LARGE_MARGIN = 0.05
_STANDARD_ERRORS = 4.0  # that a mean must lie above zero to be more than luck
_MIN_PAIRS = 4


def clearly_above(values: Tensor, baseline: Tensor, margin: float) -> bool:
    """Whether `values` exceed their paired `baseline` on average, by `margin` and beyond luck."""
    gaps = values - baseline
    if len(gaps) < _MIN_PAIRS:
        return False
    luck = _STANDARD_ERRORS * gaps.std() / len(gaps) ** 0.5
    return bool(gaps.mean() > max(margin, luck))


def directions(states: Tensor, indices: Tensor | slice) -> Tensor:
    """Unit vectors, each dimension standardised over `indices` so that no outlier rules them."""
    states = F.normalize(states, dim=1)
    spread, mean = torch.std_mean(states[indices], dim=0, correction=0)
    return F.normalize((states - mean) / (spread + 1e-6), dim=1)


def cosines(first: Tensor, second: Tensor) -> Tensor:
    """Of paired `directions`: [tokens]."""
    return (first * second).sum(1)


def follow_tokens(states: Tensor, token_ids: Tensor) -> bool:
    """Whether the states of equal token ids are more alike than others are."""
    order = token_ids.argsort(stable=True)
    sorted_states = directions(states, slice(None))[order]
    same_id_as_next = token_ids[order].diff() == 0
    alike = cosines(sorted_states[1:], sorted_states[:-1])[same_id_as_next]
    return clearly_above(alike, torch.zeros_like(alike), LARGE_MARGIN)


def of_same_tokens(first: Tensor, second: Tensor, indices: Tensor) -> bool:
    """Whether two layers' states are of the same tokens, judged at `indices`."""
    first = directions(first, indices)[indices]
    second = directions(second, indices)[indices]
    unrelated = cosines(first.roll(FAR_SHIFT, 0), second)
    return clearly_above(cosines(first, second), unrelated, SMALL_MARGIN)
