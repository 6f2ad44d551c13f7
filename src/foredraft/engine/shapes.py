"""Trees of a shape that the user chose. They depend on nothing but the request itself."""

import heapq
from itertools import islice

from foredraft.core.guess import Guess
from foredraft.engine.candidates import Candidates
from foredraft.engine.options import MAX_NODES

_MERGE_ABOVE = 0.25  # the least chance for which a lookup guess is added to a static tree


class DynamicTree:
    """EAGLE-2's rule: expand the `width` likeliest guesses of each depth, keep the best `nodes`."""

    def __init__(self, depth: int | None, width: int | None, nodes: int | None) -> None:
        self._width = width or min(4, nodes or 4)
        self._depth = depth or (nodes if nodes and self._width == 1 else 6)
        self._nodes = min(self._depth * self._width, MAX_NODES) if nodes is None else nodes
        self._depth = min(self._depth, self._nodes)

    def choose(self, pool: Candidates) -> list[Guess]:
        frontiers = [[(1.0, root)] for root in pool.roots]
        for _ in range(self._depth):
            guesses = [g for level in frontiers for _, g in level if pool.can_expand(g, None)]
            if not guesses:
                break
            pool.expand(guesses, self._width)
            frontiers = [self._next_level(level) for level in frontiers]
        return [
            candidate.guess
            for root in pool.roots
            for candidate in islice(pool.best_first([root], self._depth), self._nodes)
        ]

    def _next_level(self, level: list[tuple[float, Guess]]) -> list[tuple[float, Guess]]:
        children = ((reach * c.chance, c) for reach, g in level for c in g.children.values())
        return heapq.nlargest(self._width, children, key=lambda pair: pair[0])


class StaticTree:
    """A path of ranks names each guess: [1, 0] is the best child of the root's second best."""

    def __init__(self, paths: list[list[int]]) -> None:
        unique = sorted({tuple(path) for path in paths})
        depth = max(map(len, unique))
        self._levels = [[p for p in unique if len(p) == d + 1] for d in range(depth)]

    def choose(self, pool: Candidates) -> list[Guess]:
        found: list[dict[tuple[int, ...], Guess]] = [{(): root} for root in pool.roots]
        for level in self._levels:
            inner = dict.fromkeys(path[:-1] for path in level)
            parents = [at[path] for at in found for path in inner if path in at]
            if parents := [guess for guess in parents if pool.can_expand(guess, None)]:
                pool.expand(parents, 1 + max(path[-1] for path in level))
            for at in found:
                for path in level:
                    parent = at.get(path[:-1])
                    if parent and parent.ranked and path[-1] < len(parent.ranked):
                        at[path] = parent.children[parent.ranked[path[-1]]]
        chosen = [guess for at in found for path, guess in at.items() if path]
        if pool.chains:
            return chosen
        return chosen + [guess for root in pool.roots for guess in self._lookup_branch(pool, root)]

    def _lookup_branch(self, pool: Candidates, guess: Guess) -> list[Guess]:
        branch: list[Guess] = []
        while len(branch) < len(self._levels) and (child := pool.suggested(guess)):
            if child.chance < _MERGE_ABOVE:
                break
            branch.append(guess := child)
        return branch
