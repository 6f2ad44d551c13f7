"""OpenAI's `prediction`: a text that the answer is expected to repeat, with some changes.

The answer is followed through the prediction. Where it departs, a token is taken to have been
replaced. The place is found again by a token nearby, or anywhere by the suffix automaton.
"""

from collections.abc import Sequence
from typing import NamedTuple

from foredraft.methods.suffix.automaton import Automaton, Match

_NEARBY_TOKENS = 12  # past the last place that was right, where one token is enough to go on from
_JUMP_LENGTH = 3  # a match this long is followed to any place
_FIRST_TRUST = 10
_MAX_TRUST = 40


class Prediction:
    """The predicted tokens, indexed."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = list(tokens)
        self.automaton = Automaton()
        for token in tokens:
            self.automaton.append(token)
        self.first_ends = self.automaton.first_ends(tokens)

    def start(self) -> "Place":
        return Place(self, 0, 0, Match(self.automaton, 0, 0), _FIRST_TRUST, num_found=0)

    def count_accepted(self, answer: Sequence[int]) -> int:
        """How many of the predicted tokens appear in the answer."""
        positions: set[int] = set()
        place = self.start()
        for token in answer:
            place = place.after(token)
            positions.update(range(place.position - place.num_found, place.position))
        return len(positions)


class Place(NamedTuple):
    """Where an answer has got to in a prediction."""

    prediction: Prediction
    position: int  # of the token that is expected next
    last_right: int  # the position after the last token that the answer had
    match: Match  # the longest ending of the answer that the prediction has anywhere
    # Rises by one with each right guess, and halves with a wrong one. To the calibrator, it is the
    # length of a match.
    trust: int
    num_found: int  # predicted tokens, just before `position`, that the last token accounts for

    @property
    def suggestion(self) -> tuple[int, int] | None:
        """As `Lookup.suggest` gives one."""
        if self.trust and self.position < len(self.prediction.tokens):
            return self.prediction.tokens[self.position], self.trust
        return None

    def after(self, token: int) -> "Place":
        prediction = self.prediction
        match = prediction.automaton.advance(self.match, token)
        if prediction.tokens[self.position : self.position + 1] == [token]:
            position = self.position + 1
            return Place(prediction, position, position, match, min(self.trust + 1, _MAX_TRUST), 1)

        trust = self.trust // 2
        if match.length >= _JUMP_LENGTH:
            position = prediction.first_ends[match.state]
            trust = min(max(trust, match.length), _MAX_TRUST)
            return Place(prediction, position, position, match, trust, match.length)
        nearby = prediction.tokens[self.last_right : self.last_right + _NEARBY_TOKENS]
        was_wrong_before = self.position != self.last_right
        if was_wrong_before and token in nearby:  # so tokens were inserted or left out
            position = self.last_right + nearby.index(token) + 1
            num_found = match.length if prediction.first_ends[match.state] == position else 1
            return Place(prediction, position, position, match, max(trust, 1), num_found)
        return Place(prediction, self.position + 1, self.last_right, match, trust, num_found=0)
