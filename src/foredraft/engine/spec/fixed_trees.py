"""Trees of a shape that the user chose. They never depend on the clock."""

import heapq
from collections.abc import Callable, Mapping
from itertools import islice
from typing import NamedTuple

from foredraft.core.draft_node import DraftNode
from foredraft.engine.config import MAX_NODES, DecodingConfig
from foredraft.engine.spec.candidates import CandidatePool
from foredraft.engine.spec.proposer import TreePolicy
from foredraft.methods.base import Drafter

_CHILDREN = 64  # of a guess in a best-first tree, or a large one would take quadratic time
_MERGE_ABOVE = 0.25  # the least chance for which a lookup guess is added to a static tree


class TreeSize(NamedTuple):
    depth: int
    width: int
    nodes: int


class DynamicTree(TreePolicy):
    """EAGLE-2's rule: expand the `width` likeliest guesses of each depth, keep the best `nodes`."""

    def __init__(self, depth: int | None, width: int | None, nodes: int | None) -> None:
        self._width = width or min(4, nodes or 4)
        self._depth = depth or (nodes if nodes and self._width == 1 else 6)
        self._nodes = min(self._depth * self._width, MAX_NODES) if nodes is None else nodes
        self._depth = min(self._depth, self._nodes)
        self.size = TreeSize(self._depth, self._width, self._nodes)

    def choose(self, pool: CandidatePool) -> list[DraftNode]:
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

    def _next_level(self, level: list[tuple[float, DraftNode]]) -> list[tuple[float, DraftNode]]:
        expanded = [(reach, guess) for reach, guess in level if guess.ranked is not None]
        children = ((reach * c.prob, c) for reach, g in expanded for c in g.children.values())
        return heapq.nlargest(self._width, children, key=lambda pair: pair[0])


class BestFirstTree(TreePolicy):
    """The likeliest `nodes` of all the paths, for a drafter whose deeper guesses cost nothing."""

    def __init__(self, depth: int | None, nodes: int | None) -> None:
        self._nodes = nodes or min(4 * (depth or 6), MAX_NODES)
        self._depth = depth or self._nodes
        self.size = TreeSize(self._depth, min(self._nodes, _CHILDREN), self._nodes)

    def choose(self, pool: CandidatePool) -> list[DraftNode]:
        guesses, best = [root for root in pool.roots if pool.can_expand(root, None)], None
        # No child is likelier than its parent, so only a guess that is in the tree can add to it.
        while guesses or best is None:
            if guesses:
                pool.expand(
                    guesses, min(self._nodes, _CHILDREN) if guesses[0].depth else self._nodes
                )
            ranked = (pool.best_first([root], self._depth) for root in pool.roots)
            best = [candidate for each in ranked for candidate in islice(each, self._nodes)]
            guesses = [g for _, g, up in best if g.depth < self._depth and pool.can_expand(g, up)]
        return [candidate.guess for candidate in best]


class BatchSizeSchedule(TreePolicy):
    """The policy of the first batch size that is not below the step's, and above all none."""

    def __init__(self, policies: Mapping[int, TreePolicy | None]) -> None:
        self._policies = sorted(policies.items())

    def choose(self, pool: CandidatePool) -> list[DraftNode]:
        policy = self.at(len(pool.roots))
        self.drafter_idle = policy is None
        return policy.choose(pool) if policy else []

    def at(self, batch: int) -> TreePolicy | None:
        return next((each for size, each in self._policies if size >= batch), None)


class StaticTree(TreePolicy):
    """A path of ranks names each guess: [1, 0] is the best child of the root's second best."""

    def __init__(self, paths: list[list[int]]) -> None:
        unique = sorted({tuple(path) for path in paths})
        depth = max(map(len, unique))
        self._levels = [[p for p in unique if len(p) == d + 1] for d in range(depth)]

    def choose(self, pool: CandidatePool) -> list[DraftNode]:
        found: list[dict[tuple[int, ...], DraftNode]] = [{(): root} for root in pool.roots]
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

    def _lookup_branch(self, pool: CandidatePool, guess: DraftNode) -> list[DraftNode]:
        branch: list[DraftNode] = []
        while len(branch) < len(self._levels) and (child := pool.suggested(guess)):
            if child.prob < _MERGE_ABOVE:
                break
            branch.append(guess := child)
        return branch


def fixed_tree_policy(
    options: DecodingConfig, drafter: Drafter | None, branches: bool, warn: Callable[..., None]
) -> TreePolicy:
    """Cut to what the drafter can guess, and to a chain where the target has no `branches`."""
    schedule = options.draft_schedule or {}
    tree, width = options.tree, options.width if drafter else 1
    if not branches:
        if (width or 1) > 1 or any(map(any, tree or ())):
            warn("This target verifies only chains, so the tree keeps its best branch.")
        tree, width = tree and [[0] * len(path) for path in tree], 1
    deepest = max([options.depth or 0, *map(len, tree or ()), *schedule.values()])
    if drafter and drafter.max_depth and deepest > drafter.max_depth:
        warn("This drafter guesses at most %d tokens ahead.", drafter.max_depth)

    def sized(depth: int | None, width: int | None) -> TreePolicy:
        if drafter and drafter.parallel and not width:
            return BestFirstTree(depth, options.nodes)
        return DynamicTree(depth, width, options.nodes)

    if schedule:
        width = width or (None if options.nodes else 1)
        return BatchSizeSchedule({n: sized(d, width) if d else None for n, d in schedule.items()})
    return StaticTree(tree) if tree else sized(options.depth, width)
