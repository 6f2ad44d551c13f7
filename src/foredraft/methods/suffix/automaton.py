"""A suffix automaton: finds a text's longest repeated suffix in amortised constant time a token."""

from typing import NamedTuple


class Match(NamedTuple):
    """The last `length` tokens of a path, which also occur in the text."""

    automaton: "Automaton"
    state: int
    length: int


class Automaton:
    """A state stands for the substrings that end at the same places. State 0 is the empty one."""

    def __init__(self) -> None:
        # Each state's edges, ordered so that the last one is the most recently followed.
        self._edges: list[dict[int, int]] = [{}]
        self._links = [-1]  # the state of its longest suffix that ends in more places
        self._lengths = [0]  # of its longest substring
        self._whole = 0  # the state of the whole text

    def append(self, token: int) -> None:
        edges, links, lengths = self._edges, self._links, self._lengths
        state, self._whole = self._whole, self._add({}, 0, lengths[self._whole] + 1)
        while state >= 0 and token not in edges[state]:
            edges[state][token] = self._whole
            state = links[state]
        if state < 0:
            return
        seen = edges[state][token] = edges[state].pop(token)
        if lengths[seen] > lengths[state] + 1:
            # Only the shorter substrings of `seen` end here too, so they split off.
            shorter = self._add(dict(edges[seen]), links[seen], lengths[state] + 1)
            while state >= 0 and edges[state].get(token) == seen:
                edges[state][token] = shorter
                state = links[state]
            links[seen] = seen = shorter
        links[self._whole] = seen

    def end(self) -> Match:
        """The longest suffix of the text that occurred earlier."""
        return self._continuable(self._whole, self._lengths[self._whole])

    def advance(self, match: Match, token: int) -> Match:
        """The longest match once `token` is added to the path. The text does not change."""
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

    def _continuable(self, state: int, length: int) -> Match:
        """Shorten a match that occurs only at the very end, where nothing follows it."""
        if state and not self._edges[state]:
            state = self._links[state]
            length = self._lengths[state]
        return Match(self, state, length)

    def _add(self, edges: dict[int, int], link: int, length: int) -> int:
        self._edges.append(edges)
        self._links.append(link)
        self._lengths.append(length)
        return len(self._links) - 1
