"""A suffix automaton: finds a text's longest repeated suffix in amortised constant time a token."""

from collections.abc import Sequence
from typing import NamedTuple


class Match(NamedTuple):
    """The last `length` tokens of some sequence, which also occur in the automaton's text."""

    automaton: "Automaton"
    state: int  # the state that those tokens lead to
    length: int


class Automaton:
    """The suffix automaton of a text that grows at its end.

    A state stands for all substrings that end at the same set of positions, and is an index into
    the three lists. State 0 is the empty string.
    """

    def __init__(self) -> None:
        # Token -> next state. Each dict is ordered so that its last edge was followed last.
        self._edges: list[dict[int, int]] = [{}]
        # The suffix link: the state of the longest suffix that ends at more positions, or -1.
        self._links = [-1]
        self._lengths = [0]  # the length of the state's longest substring
        self._last = 0  # the state of the whole text

    def append(self, token: int) -> None:
        """Add a token to the text, by the standard online construction."""
        edges = self._edges
        links = self._links
        lengths = self._lengths
        state = self._last
        new_state = self._add_state({}, 0, lengths[state] + 1)
        self._last = new_state

        # Each suffix that this token has never followed gets an edge to the new state.
        while state >= 0 and token not in edges[state]:
            edges[state][token] = new_state
            state = links[state]
        if state < 0:  # the token is new to the text
            return

        # It has followed this suffix before. Inserting the edge again makes it the latest.
        successor = edges[state].pop(token)
        edges[state][token] = successor
        if lengths[successor] == lengths[state] + 1:
            links[new_state] = successor
            return

        # Only the successor's shorter substrings also end here, so they move to a clone of it.
        clone = self._add_state(dict(edges[successor]), links[successor], lengths[state] + 1)
        while state >= 0 and edges[state].get(token) == successor:
            edges[state][token] = clone
            state = links[state]
        links[successor] = clone
        links[new_state] = clone

    def end(self) -> Match:
        """The longest suffix of the text that also occurred earlier."""
        return self._continuable(self._last, self._lengths[self._last])

    def advance(self, match: Match, token: int) -> Match:
        """The longest match once `token` follows the matched tokens. The text does not change."""
        _, state, length = match
        while token not in self._edges[state]:
            if state == 0:
                return Match(self, 0, 0)
            state = self._links[state]
            length = self._lengths[state]
        return self._continuable(self._edges[state][token], length + 1)

    def following(self, match: Match) -> int:
        """A token that followed the match in the text, favouring recent ones."""
        return next(reversed(self._edges[match.state]))

    def first_ends(self, text: Sequence[int]) -> list[int]:
        """By state, the position after its substrings' first occurrence in the automaton's text."""
        ends = [0] * len(self._links)
        prefix = 0
        for end, token in enumerate(text, start=1):
            prefix = self._edges[prefix][token]
            state = prefix
            while state > 0 and not ends[state]:
                ends[state] = end
                state = self._links[state]
        return ends

    def _continuable(self, state: int, length: int) -> Match:
        """Make a match. If it occurs only at the text's end, where nothing follows, shorten it."""
        if state != 0 and not self._edges[state]:
            state = self._links[state]
            length = self._lengths[state]
        return Match(self, state, length)

    def _add_state(self, edges: dict[int, int], link: int, length: int) -> int:
        self._edges.append(edges)
        self._links.append(link)
        self._lengths.append(length)
        return len(self._links) - 1
