"""The draft tree that the target verifies for one request."""

from dataclasses import dataclass

from foredraft.core.layout import Layout, TokenPosition


@dataclass(frozen=True)
class Tree:
    """Draft tokens under a root. Plain decoding is the root alone, and a chain has one leaf.

    Node 0 is the root: the request's last token, sampled but not yet run. A parent comes before its
    children, and siblings hold different tokens.
    """

    tokens: list[int]
    parents: list[int]  # each node's parent node; -1 for the root

    @property
    def depths(self) -> list[int]:
        """Each node's; the root's is 0."""
        depths = [0]
        for parent in self.parents[1:]:
            depths.append(depths[parent] + 1)
        return depths

    @property
    def depth(self) -> int:
        return max(self.depths)

    def children(self, node: int) -> dict[int, int]:
        """Maps the token of each child of `node` to that child."""
        return {
            self.tokens[child]: child for child, parent in enumerate(self.parents) if parent == node
        }

    def layout(self, slot: int, length: int) -> Layout:
        """Tree attention after `length` committed positions.

        Node n is written at KV cache entry `length + n`, and of the tree sees only its ancestors.
        """
        layout = [TokenPosition(slot, length, (length,))]
        for node in range(1, len(self.tokens)):
            layout.append(layout[self.parents[node]].child(length + node))
        return layout
