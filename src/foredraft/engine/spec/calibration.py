"""How likely a guess is to be accepted, from what the drafter and the lookup say of it."""

from bisect import bisect
from collections import defaultdict

from foredraft.core.draft_node import DraftNode

_PROBABILITY_BINS = (0.05, 0.12, 0.25, 0.4, 0.55, 0.7, 0.85, 0.95)
_UNRATED = -1  # the drafter has not been asked
_MATCH_BINS = (1, 2, 3, 4, 6, 10, 20)
# For each bin: about how often a match of that length goes on as before.
_MATCH_PRIORS = (0.0, 0.15, 0.3, 0.45, 0.55, 0.7, 0.8, 0.9)
_PRIOR_WEIGHT = 3.0  # in accepted guesses
_MEMORY = 0.998


class AcceptanceCalibrator:
    """A prior, corrected bin by bin from outcomes if `learn` is ever called."""

    def __init__(self) -> None:
        self._hits: dict[tuple[int, int], float] = defaultdict(float)
        self._expected: dict[tuple[int, int], float] = defaultdict(float)

    def rate(
        self, guess: DraftNode, probability: float | None, matched: int, suggested: bool
    ) -> None:
        """Set the guess's chance.

        `probability` is the drafter's. `matched` is the length of the lookup's match at the
        parent, and `suggested` says whether that match goes on with this guess or a sibling.
        """
        match_bin = bisect(_MATCH_BINS, matched)
        repeats = _MATCH_PRIORS[match_bin]
        if probability is None:
            guess.prior, guess.evidence = repeats, (_UNRATED, match_bin)
        else:
            # Either the text repeats, or it goes as the drafter thinks. The drafter has seen the
            # text too, so the match counts for less beside it.
            repeats *= repeats
            guess.prior = (1 - repeats) * probability + repeats * suggested
            side = match_bin if suggested else -match_bin
            guess.evidence = bisect(_PROBABILITY_BINS, probability), side
        hits, expected = self._hits[guess.evidence], self._expected[guess.evidence]
        guess.prob = min(0.99, guess.prior * (hits + _PRIOR_WEIGHT) / (expected + _PRIOR_WEIGHT))

    def learn(self, root: DraftNode, emitted: list[int]) -> None:
        """Every child along the true text has a known outcome, whether it was verified or not."""
        parent: DraftNode | None = root
        for token in emitted:
            if parent is None:
                return
            for child in parent.children.values():
                key = child.evidence
                self._hits[key] = _MEMORY * self._hits[key] + (child.token == token)
                self._expected[key] = _MEMORY * self._expected[key] + child.prior
            parent = parent.children.get(token)
