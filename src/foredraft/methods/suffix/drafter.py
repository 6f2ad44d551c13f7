"""The lookup that drafts from a request's own text, and optionally from finished requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from foredraft.methods.suffix.automaton import Automaton, Match
from foredraft.methods.suffix.pool import END, Pool

# A change to the pool invalidates the matches in it. This many of a text's last tokens are then
# matched again, which bounds the work for a long text.
_REMATCHED_TOKENS = 64

Matches = Sequence[Match]  # one for each automaton: the slot's own first, then the pool's


@dataclass
class _Slot:
    """One request's prompt and output. The last three fields are used only with a pool."""

    automaton: Automaton = field(default_factory=Automaton)
    text: list[int] = field(default_factory=list)
    pool_matches: Matches = ()  # for the end of `text`
    pool_version: int = 0  # the version of the pool that those matches belong to


class SuffixLookup:
    """A `Lookup` with a suffix automaton for each slot.

    A match must be at least `threshold` tokens long to give a draft token.
    """

    def __init__(self, threshold: int = 1, pool: Pool | None = None) -> None:
        self.pools = pool is not None
        self._threshold = threshold
        self._pool = pool
        self._slots: dict[int, _Slot] = {}

    def reset(self, slot: int) -> None:
        finished = self._slots.pop(slot, None)
        if finished is not None and self._pool is not None:
            self._pool.add(finished.text)

    def extend(self, slot: int, tokens: Sequence[int]) -> Matches:
        if slot not in self._slots:
            self._slots[slot] = _Slot()
        state = self._slots[slot]
        for token in tokens:
            state.automaton.append(token)
        if self._pool is not None:
            state.text += tokens
            self._match_in_pool(state, self._pool, tokens)
        return state.automaton.end(), *state.pool_matches

    def advance(self, matches: Matches, token: int) -> Matches:
        return [match.automaton.advance(match, token) for match in matches]

    def suggest(self, matches: Matches) -> tuple[int, int] | None:
        """The longest match wins. In a tie the earlier does, so the request's own text first."""
        best = None
        min_length = self._threshold
        for match in matches:
            if match.length < min_length:
                continue
            token = match.automaton.following(match)
            if token != END:
                best = token, match.length
                min_length = match.length + 1
        return best

    def _match_in_pool(self, state: _Slot, pool: Pool, new_tokens: Sequence[int]) -> None:
        """Move the slot's matches in the pool on to the end of its text."""
        unmatched = new_tokens
        if state.pool_version != pool.version:
            state.pool_matches = [Match(automaton, 0, 0) for automaton in pool.automata]
            state.pool_version = pool.version
            unmatched = state.text[-_REMATCHED_TOKENS:]
        for token in unmatched:
            state.pool_matches = self.advance(state.pool_matches, token)
