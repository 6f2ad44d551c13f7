"""The parts of `doctor`'s report, as the JSON that docs/engines.md describes."""

from typing import Any

from foredraft.doctor.evidence import Evidence, Score
from foredraft.doctor.search import Choices, Search, without

Finding = dict[str, Any]

_FIRST_BUCKET_END = 64  # context positions are bucketed by powers of two, from this one up


def finding(setting: str, message: str, *, repairable: bool) -> Finding:
    return {"setting": setting, "message": message, "repairable": repairable}


def search_finding(
    setting: str, complaint: str | None, search: Search, choices: Choices, held_out: Evidence
) -> Finding:
    """The finding for a setting that the search changed. `complaint` is what the files showed."""
    reading = choices[setting]
    message = f"{complaint}; best if {reading}" if complaint else f"it drafts better if {reading}"
    return {
        **finding(setting, message, repairable=True),
        "reading": reading,
        "held_out_acceptance_length": {
            "without": search.score(without(choices, setting), held_out).acceptance_length,
            "with": search.score(choices, held_out).acceptance_length,
        },
    }


def by_depth(original: Score, fixed: Score) -> list[dict[str, Any]]:
    """The acceptance rate at each depth of the chain, as the files read and once repaired."""
    deepest = max(each.proposed for each in original.passes + fixed.passes)
    return [
        {
            "depth": depth,
            "rate": _rate_at_depth(original, depth),
            "fixed_rate": _rate_at_depth(fixed, depth),
        }
        for depth in range(1, deepest + 1)
    ]


def by_position(original: Score, fixed: Score) -> list[dict[str, Any]]:
    """The acceptance length in each bucket of positions, as the files read and once repaired."""
    bucket_ends = sorted({_bucket_end(each.position) for each in original.passes})
    return [
        {
            "below": end,
            "acceptance_length": _length_in_bucket(original, end),
            "fixed_acceptance_length": _length_in_bucket(fixed, end),
        }
        for end in bucket_ends
    ]


def _rate_at_depth(score: Score, depth: int) -> float | None:
    accepted = [each.accepted >= depth for each in score.passes if each.proposed >= depth]
    return sum(accepted) / len(accepted) if accepted else None


def _length_in_bucket(score: Score, end: int) -> float | None:
    emitted = [each.emitted for each in score.passes if _bucket_end(each.position) == end]
    return sum(emitted) / len(emitted) if emitted else None


def _bucket_end(position: int) -> int:
    return max(_FIRST_BUCKET_END, 2 ** position.bit_length())
