"""Where the rows of one forward pass sit in the cache, and what each may see.

Rows of all requests are laid end to end, so a ragged batch has no padding to compute.
"""

from typing import NamedTuple


class TokenPosition(NamedTuple):
    """Sees its slot's cache entries [0, prefix), then those of its branch."""

    slot: int
    prefix: int
    branch: tuple[int, ...]  # ascending entries, none below `prefix`; the last is the row's own
    ahead: int = 0  # it also sees this many entries after its own, written in the same pass

    @property
    def position(self) -> int:
        """What RoPE and sliding windows use. In a tree it is below the row's cache entry."""
        return self.prefix + len(self.branch) - 1

    def child(self, entry: int) -> "TokenPosition":
        return TokenPosition(self.slot, self.prefix, (*self.branch, entry))


Layout = list[TokenPosition]


def causal_layout(slot: int, start: int, count: int) -> Layout:
    return [TokenPosition(slot, position, (position,)) for position in range(start, start + count)]
