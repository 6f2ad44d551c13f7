"""The texts of finished requests, which later requests may match."""

from collections.abc import Sequence

from foredraft.methods.suffix.automaton import Automaton

END = -1  # follows each text. No real token equals it, so no match runs from one text into another


class Pool:
    """Holds up to `tokens` tokens of the latest texts.

    An automaton cannot drop its oldest tokens. So there are two, of half that size each, and the
    older one is discarded when the newer one is full.
    """

    def __init__(self, tokens: int) -> None:
        self.automata: list[Automaton] = []  # the newer one first
        self.version = 0  # rises with each change, which invalidates earlier matches
        self._tokens_per_automaton = tokens // 2
        self._free_tokens = 0  # in the newer automaton

    def add(self, text: Sequence[int]) -> None:
        """Add a text, or as much of its end as one automaton holds."""
        text = text[-self._tokens_per_automaton :]
        if len(text) > self._free_tokens:
            self.automata = [Automaton(), *self.automata[:1]]
            self._free_tokens = self._tokens_per_automaton
        newest = self.automata[0]
        for token in text:
            newest.append(token)
        newest.append(END)
        self._free_tokens -= len(text)
        self.version += 1
