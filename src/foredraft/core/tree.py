"""A proposal. Plain decoding is a tree of one node, and a chain is a tree with one leaf."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from foredraft.core.layout import Layout, Row


@dataclass(frozen=True)
class Tree:
    """Node 0 is the pending token. Parents come first, and siblings hold different tokens."""

    tokens: list[int]
    parents: list[int]  # -1 for the root

    @property
    def depth(self) -> int:
        depths = [0]
        for parent in self.parents[1:]:
            depths.append(depths[parent] + 1)
        return max(depths)

    def children(self, node: int) -> list[int]:
        """Their tokens."""
        return [t for t, parent in zip(self.tokens, self.parents, strict=True) if parent == node]

    def hits(self, path: list[int], last_token: int) -> int:
        """Guesses that were right. A walk cut short by a stop may end on one without entering."""
        return (
            len(path) - 1 + ((path[-1], last_token) in zip(self.parents, self.tokens, strict=True))
        )

    def layout(self, slot: int, length: int) -> Layout:
        """Node n is written at cache entry `length + n`, and sees only its ancestors there."""
        rows = [Row(slot, length, (length,))]
        for node in range(1, len(self.tokens)):
            rows.append(rows[self.parents[node]].child(length + node))
        return rows

    def walk(self, sample: Callable[[int], int]) -> Iterator[tuple[int, int]]:
        """Yield (node, the target's token after it), descending while a child holds that token.

        Every token comes from `sample`, so the text is the target's own whatever the tree. The
        walk is lazy: a caller that stops at an end token never samples past it.
        """
        children = {edge: n for n, edge in enumerate(zip(self.parents, self.tokens, strict=True))}
        node: int | None = 0
        while node is not None:
            token = sample(node)
            yield node, token
            node = children.get((node, token))
