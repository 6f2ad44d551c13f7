"""The texts of finished requests, which later ones may match."""

from collections.abc import Sequence

from foredraft.methods.suffix.automaton import Automaton

END = -1  # of a text; no path holds it, so no match crosses it


class Pool:
    """An automaton cannot forget, so there are two, and the older goes when the newer fills."""

    def __init__(self, tokens: int) -> None:
        self.automata: list[Automaton] = []  # the newer first
        self.version = 0
        self._half, self._room = tokens // 2, 0

    def add(self, text: Sequence[int]) -> None:
        text = text[-self._half :]
        if len(text) > self._room:
            self.automata, self._room = [Automaton(), *self.automata[:1]], self._half
        for token in (*text, END):
            self.automata[0].append(token)
        self._room -= len(text)
        self.version += 1
