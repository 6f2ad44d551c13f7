"""A node of a draft tree that is still being grown. The finished tree is a `Tree`."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False, slots=True)
class DraftNode:
    """A draft token, or at the root the request's last token, which the target has not yet run.

    A node refers to its children and never to its parent, so a dropped tree is freed at once.
    """

    slot: int  # the request's
    token: int
    depth: int = 0

    # Its places in the lookup's text, in the request's grammar and in its prediction. They are
    # advanced past `token` only when that is first needed.
    match: Any = None
    constraint: Any = None
    prediction: Any = None
    advanced: bool = False  # whether those are past `token`, or are still the parent's

    given: Any = None  # the parent's `state`
    # These three are set when the drafter expands the node.
    state: Any = None  # whatever the drafter needs in order to expand the children
    ranked: list[int] | None = None  # the drafter's next tokens, best first
    confidence: float | None = None  # scales its probabilities for them, if the drafter gives one
    children: dict[int, "DraftNode"] = field(default_factory=dict)  # by token

    # These four are set by `AcceptanceCalibrator`.
    prob: float = 1.0  # that the token is accepted, given that its parent is
    prior: float = 1.0  # the same before calibration
    evidence: tuple[int, int] = (0, 0)  # the calibration bin that the node falls in
    match_length: int = 0  # of the lookup's match at its parent

    @property
    def is_expanded(self) -> bool:
        """Whether the drafter has given the tokens that may follow this one."""
        return self.ranked is not None
