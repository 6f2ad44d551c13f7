"""A proposal. Plain decoding is a tree of one node, and a chain is a tree with one leaf."""

from dataclasses import dataclass

from foredraft.core.layout import Layout, TokenPosition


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

    def children(self, node: int) -> dict[int, int]:
        """Their nodes, by token."""
        return {self.tokens[n]: n for n, parent in enumerate(self.parents) if parent == node}

    def layout(self, slot: int, length: int) -> Layout:
        """Node n is written at cache entry `length + n`, and sees only its ancestors there."""
        rows = [TokenPosition(slot, length, (length,))]
        for node in range(1, len(self.tokens)):
            rows.append(rows[self.parents[node]].child(length + node))
        return rows
