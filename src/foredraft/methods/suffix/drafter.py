"""One automaton for each slot, over its prompt and output."""

from collections import defaultdict
from collections.abc import Sequence

from foredraft.methods.suffix.automaton import Automaton, Match


class SuffixLookup:
    def __init__(self) -> None:
        self._automata: dict[int, Automaton] = defaultdict(Automaton)

    def reset(self, slot: int) -> None:
        self._automata.pop(slot, None)

    def extend(self, slot: int, tokens: Sequence[int]) -> Match:
        automaton = self._automata[slot]
        for token in tokens:
            automaton.append(token)
        return automaton.end()

    def advance(self, match: Match, token: int) -> Match:
        return match.automaton.advance(match, token)

    def suggest(self, match: Match) -> tuple[int, int] | None:
        return (match.automaton.following(match), match.length) if match.length else None
