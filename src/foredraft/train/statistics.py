"""How sure a held-out acceptance length is, and what would raise it."""

import math
from collections.abc import Sequence
from statistics import NormalDist, stdev
from typing import Literal

from foredraft.train.forecast import MIN_USEFUL_ANSWER_TOKENS

Counts = Sequence[tuple[int, int]]  # each conversation's emitted tokens, and target passes
Interval = tuple[float, float]

MIN_ANSWERS_FOR_INTERVAL = 5
_Z = NormalDist().inv_cdf(0.975)
# Up to about four epochs, repeated data teaches nearly as much as new data, and then ever less
# (Muennighoff et al., "Scaling Data-Constrained Language Models", 2023).
EPOCHS_THAT_USE_DATA_UP = 4


def acceptance_length(counts: Counts) -> float:
    return sum(tokens for tokens, _ in counts) / max(1, sum(passes for _, passes in counts))


def interval(counts: Counts) -> Interval | None:
    """The 95% interval of the acceptance length over other prompts like these."""
    if len(counts) < MIN_ANSWERS_FOR_INTERVAL:
        return None
    low, high = _around(acceptance_length(counts), _influences(counts))
    return max(1.0, low), high


def gain_interval(before: Counts, after: Counts) -> Interval | None:
    """The 95% interval of the rise. Pairing the answers cancels how easy each one is."""
    are_paired = [tokens for tokens, _ in before] == [tokens for tokens, _ in after]
    if not are_paired or len(after) < MIN_ANSWERS_FOR_INTERVAL:
        return None
    pairs = zip(_influences(before), _influences(after), strict=True)
    gain = acceptance_length(after) - acceptance_length(before)
    return _around(gain, [new - old for old, new in pairs])


def more_would_help(
    answer_tokens: int, epochs: float, ended_at_its_best: bool
) -> Literal["data", "time"]:
    """More data, if there is little or the drafter has used it up. Else more time on the same."""
    if answer_tokens < MIN_USEFUL_ANSWER_TOKENS:
        return "data"
    has_overfitted = epochs > 1 and not ended_at_its_best
    return "data" if has_overfitted or epochs >= EPOCHS_THAT_USE_DATA_UP else "time"


def _influences(counts: Counts) -> list[float]:
    """How far each conversation pulls the ratio, to first order. Its passes are not independent."""
    length = acceptance_length(counts)
    mean_passes = sum(passes for _, passes in counts) / len(counts)
    return [(tokens - length * passes) / mean_passes for tokens, passes in counts]


def _around(estimate: float, influences: Sequence[float]) -> Interval:
    count = len(influences)
    margin = _student_quantile(count - 1) * stdev(influences) / math.sqrt(count)
    return estimate - margin, estimate + margin


def _student_quantile(degrees: int) -> float:
    """Student's t at 97.5%, by its expansion around the normal's. From 4 degrees on it is within
    0.01."""
    z = _Z
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return z + sum(term / degrees**power for power, term in enumerate(terms, start=1))
