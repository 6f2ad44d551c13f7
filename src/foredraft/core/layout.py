"""Where each token of a forward pass is written in the KV cache, and which entries it attends to.

The tokens of all requests are laid end to end, so a ragged batch has no padding to compute.
"""

from typing import NamedTuple


class TokenPosition(NamedTuple):
    """One token's attention mask: its slot's KV cache entries [0, prefix), then those of `branch`.

    For a node of a draft tree, the prefix is the committed text, and the branch is the entries of
    its ancestors and itself.
    """

    slot: int
    prefix: int
    branch: tuple[int, ...]  # ascending entries, none below `prefix`; the last is the token's own
    ahead: int = 0  # it also attends to this many entries after its own, written in the same pass

    @property
    def position(self) -> int:
        """The position for RoPE and sliding windows. In a tree it may be below the cache entry."""
        return self.prefix + len(self.branch) - 1

    def child(self, entry: int) -> "TokenPosition":
        """A token that follows this one, and is written at `entry`."""
        return TokenPosition(self.slot, self.prefix, (*self.branch, entry))


Layout = list[TokenPosition]  # one for each token of a pass


def causal_layout(slot: int, start: int, count: int) -> Layout:
    """For `count` consecutive tokens from `start` on, each attending to all before it."""
    return [TokenPosition(slot, position, (position,)) for position in range(start, start + count)]
