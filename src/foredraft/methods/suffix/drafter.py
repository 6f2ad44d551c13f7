"""One automaton for each slot, over its prompt and output, and optionally a pool of others."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from foredraft.methods.suffix.automaton import Automaton, Match
from foredraft.methods.suffix.pool import END, Pool

_REMATCHED = 64  # the last tokens of a text that are looked up again when the pool has changed

Matches = Sequence[Match]  # the slot's own, then the pool's


@dataclass
class _Slot:
    automaton: Automaton = field(default_factory=Automaton)
    text: list[int] = field(default_factory=list)
    pooled: Matches = ()
    version: int = 0


class SuffixLookup:
    def __init__(self, threshold: int = 1, pool: Pool | None = None) -> None:
        self._threshold, self._pool, self.pools = threshold, pool, pool is not None
        self._kv_manager: dict[int, _Slot] = {}

    def reset(self, slot: int) -> None:
        if (held := self._kv_manager.pop(slot, None)) and self._pool:
            self._pool.add(held.text)

    def extend(self, slot: int, tokens: Sequence[int]) -> Matches:
        held = self._kv_manager.get(slot) or self._kv_manager.setdefault(slot, _Slot())
        for token in tokens:
            held.automaton.append(token)
        if self._pool:
            held.text += tokens
            if held.version != self._pool.version:
                held.pooled = [Match(automaton, 0, 0) for automaton in self._pool.automata]
                held.version, tokens = self._pool.version, held.text[-_REMATCHED:]
            for token in tokens:
                held.pooled = self.advance(held.pooled, token)
        return held.automaton.end(), *held.pooled

    def advance(self, matches: Matches, token: int) -> Matches:
        return [match.automaton.advance(match, token) for match in matches]

    def suggest(self, matches: Matches) -> tuple[int, int] | None:
        """The longest match wins, and of equals the request's own."""
        best = None
        for match in matches:
            if match.length >= (best[1] + 1 if best else self._threshold):
                token = match.automaton.following(match)
                best = best if token == END else (token, match.length)
        return best
