"""A candidate for the tree, while the tree is still being grown."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False, slots=True)
class DraftNode:
    """The root holds the pending token. Children are owned by their parent, never the reverse."""

    slot: int
    token: int
    depth: int = 0
    match: Any = None  # the lookup's place: after this token once `matched`, before it until then
    matched: bool = False
    given: Any = None  # the parent's `state`
    state: Any = None  # whatever the drafter keeps once it has expanded this guess
    ranked: list[int] | None = None  # the drafter's next tokens, best first, once expanded
    confidence: float | None = None  # how far its probabilities for them hold, if the drafter says
    children: dict[int, "DraftNode"] = field(default_factory=dict)
    prob: float = 1.0  # of being accepted, if the parent is
    prior: float = 1.0  # the same before calibration
    evidence: tuple[int, int] = (0, 0)  # the calibration bin that `prior` fell in
