"""Estimates the probability that a draft token is accepted, given that its parent is.

The drafter's softmax is not that probability: a drafter may be over- or underconfident, and a token
from the lookup has no softmax at all. So the estimate has two stages.

1. The prior combines the drafter's probability with the length of the lookup's match.
2. Nodes are binned by those same two things. Each bin counts how many of its nodes were accepted,
   and how many their priors predicted. A node's `prob` is its prior times the ratio of the two.
"""

from bisect import bisect
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from foredraft.core.draft_node import DraftNode
from foredraft.kernels.step_operands import MAX_PROB

DRAFTER_PROB_EDGES = (0.05, 0.12, 0.25, 0.4, 0.55, 0.7, 0.85, 0.95)
_NO_DRAFTER_PROB = -1  # the bin for a lookup's token whose parent the drafter has not expanded
_MATCH_LENGTH_EDGES = (1, 2, 3, 4, 6, 10, 20)
# For each bin of match lengths: about how often the text goes on as it did after the match.
_REPEAT_PRIORS = (0.0, 0.15, 0.3, 0.45, 0.55, 0.7, 0.8, 0.9)
# Added to both of a bin's counts, so that its ratio stays near 1 until it has seen several nodes.
_PSEUDO_COUNT = 3.0
_DECAY = 0.998  # of a bin's counts at each new outcome, so that they follow the recent text


class AcceptanceCalibrator:
    """Sets each draft node's `prob`. Until `update` is called, that is the node's prior."""

    def __init__(self) -> None:
        self._accepted: dict[tuple[int, int], float] = defaultdict(float)  # by bin
        self._predicted: dict[tuple[int, int], float] = defaultdict(float)

    def estimate(
        self, node: DraftNode, drafter_prob: float | None, match_length: int, from_lookup: bool
    ) -> None:
        """Set the node's `prob`, `prior` and `evidence` (its bin).

        `drafter_prob` is None if the drafter has not expanded the parent. `match_length` is that of
        the lookup's match at the parent, and `from_lookup` says whether that match goes on with
        this node's token, rather than with a sibling's.
        """
        match_bin = bisect(_MATCH_LENGTH_EDGES, match_length)
        repeat_prob = _REPEAT_PRIORS[match_bin]
        if drafter_prob is None:
            prior = repeat_prob
            bin_key = (_NO_DRAFTER_PROB, match_bin)
        else:
            # Either the text repeats, or it goes as the drafter predicts.
            repeat_prob = self.beside_drafter(repeat_prob)
            prior = (1 - repeat_prob) * drafter_prob
            drafter_bin = bisect(DRAFTER_PROB_EDGES, drafter_prob)
            if from_lookup:
                prior += repeat_prob
                bin_key = (drafter_bin, match_bin)
            else:
                bin_key = (drafter_bin, -match_bin)  # the match is evidence against this token
        accepted = self._accepted[bin_key] + _PSEUDO_COUNT
        predicted = self._predicted[bin_key] + _PSEUDO_COUNT
        node.match_length = match_length
        node.prior = prior
        node.evidence = bin_key
        node.prob = min(MAX_PROB, prior * accepted / predicted)

    @staticmethod
    def force(node: DraftNode) -> None:
        """Mark the only token that the grammar allows. No other node falls in its bin."""
        node.prior = 1.0
        node.evidence = (_NO_DRAFTER_PROB, 0)
        node.prob = MAX_PROB

    @staticmethod
    def beside_drafter(repeat_prob: float) -> float:
        """The drafter has seen the text too, so beside it a match counts for less."""
        return repeat_prob * repeat_prob

    def ratios(self) -> NDArray[np.float32]:
        """Each bin's ratio, as [match bin, drafter's bin], for `Kernels.grow` to apply.

        A negative match bin, which is that of the lookup's siblings, counts from the end.
        """
        ratios = np.ones((2 * len(_REPEAT_PRIORS) - 1, len(DRAFTER_PROB_EDGES) + 1), np.float32)
        for (drafter_bin, match_bin), accepted in self._accepted.items():
            if drafter_bin != _NO_DRAFTER_PROB:
                predicted = self._predicted[drafter_bin, match_bin] + _PSEUDO_COUNT
                ratios[match_bin, drafter_bin] = (accepted + _PSEUDO_COUNT) / predicted
        return ratios

    def update(self, root: DraftNode, emitted: list[int]) -> None:
        """Learn from the tokens that a step emitted after `root`.

        Every child of a node on that path has a known outcome, whether it was verified or not. So
        a bin whose nodes are never chosen for verification is still corrected.
        """
        parent = root
        for token in emitted:
            for child in parent.children.values():
                bin_key = child.evidence
                outcome = 1.0 if child.token == token else 0.0
                self._accepted[bin_key] = _DECAY * self._accepted[bin_key] + outcome
                self._predicted[bin_key] = _DECAY * self._predicted[bin_key] + child.prior
            if token not in parent.children:
                return
            parent = parent.children[token]
