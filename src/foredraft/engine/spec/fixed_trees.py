"""Tree policies whose size or shape the user chose. Unlike the default, they use no timings."""

import heapq
from collections.abc import Callable, Mapping
from itertools import islice
from typing import NamedTuple

from foredraft.core.draft_node import DraftNode
from foredraft.engine.config import MAX_NODES, DecodingConfig
from foredraft.engine.spec.candidates import Candidate, CandidatePool, Frontier
from foredraft.engine.spec.proposer import TreePolicy
from foredraft.methods.base import Drafter

_DEFAULT_DEPTH = 6
_DEFAULT_WIDTH = 4
# Of a node below the root of a best-first tree. Without a bound, a large tree takes quadratic time.
_MAX_CHILDREN = 64
_MIN_LOOKUP_PROB = 0.25  # for a node from the lookup to be added to a static tree

_RankPath = tuple[int, ...]  # (1, 0) is the best child of the root's second best child


class TreeSize(NamedTuple):
    """The bounds of one request's tree."""

    depth: int
    width: int  # the nodes expanded at each depth, and the children that each gets
    nodes: int  # the draft tokens verified; the root is not counted


class DynamicTree(TreePolicy):
    """EAGLE-2's rule: expand the `width` likeliest nodes of each depth, keep the best `nodes`."""

    def __init__(self, depth: int | None, width: int | None, nodes: int | None) -> None:
        if not width:
            width = min(_DEFAULT_WIDTH, nodes or _DEFAULT_WIDTH)
        if not depth:
            depth = nodes if nodes and width == 1 else _DEFAULT_DEPTH
        if nodes is None:
            nodes = min(depth * width, MAX_NODES)
        self.size = TreeSize(depth=min(depth, nodes), width=width, nodes=nodes)

    def choose(self, pool: CandidatePool) -> list[DraftNode]:
        frontiers = [[(1.0, root)] for root in pool.roots]  # one for each request
        for _ in range(self.size.depth):
            nodes = [
                node for frontier in frontiers for _, node in frontier if pool.can_expand(node)
            ]
            if not nodes:
                break
            pool.expand(nodes, self.size.width)
            frontiers = [self._next_frontier(frontier) for frontier in frontiers]
        return [candidate.node for candidate in _best_of_each_request(pool, self.size)]

    def _next_frontier(self, frontier: Frontier) -> Frontier:
        children = (
            (path_prob * child.prob, child)
            for path_prob, node in frontier
            if node.is_expanded
            for child in node.children.values()
        )
        return heapq.nlargest(self.size.width, children, key=lambda pair: pair[0])


class BestFirstTree(TreePolicy):
    """The likeliest `nodes` of all paths, for a parallel drafter, whose depth costs nothing."""

    def __init__(self, depth: int | None, nodes: int | None) -> None:
        if not nodes:
            nodes = min(_DEFAULT_WIDTH * (depth or _DEFAULT_DEPTH), MAX_NODES)
        self.size = TreeSize(depth=depth or nodes, width=min(nodes, _MAX_CHILDREN), nodes=nodes)

    def choose(self, pool: CandidatePool) -> list[DraftNode]:
        roots = [root for root in pool.roots if pool.can_expand(root)]
        if roots:
            pool.expand(roots, self.size.nodes)
        while True:
            best = _best_of_each_request(pool, self.size)
            # No child is likelier than its parent, so only a node in the tree can improve it.
            unexpanded = [
                node
                for _, node, parent in best
                if node.depth < self.size.depth and pool.can_expand(node, parent)
            ]
            if not unexpanded:
                return [candidate.node for candidate in best]
            pool.expand(unexpanded, self.size.width)


def _best_of_each_request(pool: CandidatePool, size: TreeSize) -> list[Candidate]:
    best: list[Candidate] = []
    for root in pool.roots:
        best += islice(pool.best_first([root], size.depth), size.nodes)
    return best


class BatchSizeSchedule(TreePolicy):
    """Picks a policy by the step's batch size, and does not draft above the largest one listed."""

    def __init__(self, policies: Mapping[int, TreePolicy | None]) -> None:
        """Each key is the largest batch size for its policy. None means no drafting."""
        self._policies = sorted(policies.items())

    def choose(self, pool: CandidatePool) -> list[DraftNode]:
        policy = self.at(len(pool.roots))
        self.drafter_idle = policy is None
        return policy.choose(pool) if policy else []

    def at(self, batch_size: int) -> TreePolicy | None:
        for max_batch_size, policy in self._policies:
            if batch_size <= max_batch_size:
                return policy
        return None


class StaticTree(TreePolicy):
    """The same shape at every step, as in Medusa and EAGLE-1, plus one branch from the lookup.

    A path of ranks names each node: [1, 0] is the best child of the root's second best child.
    """

    def __init__(self, paths: list[list[int]]) -> None:
        unique = sorted({tuple(path) for path in paths})
        max_depth = max(len(path) for path in unique)
        self._levels = [
            [path for path in unique if len(path) == depth] for depth in range(1, max_depth + 1)
        ]

    def choose(self, pool: CandidatePool) -> list[DraftNode]:
        trees: list[dict[_RankPath, DraftNode]] = [{(): root} for root in pool.roots]
        for level in self._levels:
            self._add_level(pool, trees, level)
        chosen = [node for tree in trees for node in tree.values() if node.depth > 0]
        if not pool.chains:
            for root in pool.roots:
                chosen += pool.lookup_chain(root, len(self._levels), _MIN_LOOKUP_PROB)
        return chosen

    @staticmethod
    def _add_level(
        pool: CandidatePool, trees: list[dict[_RankPath, DraftNode]], level: list[_RankPath]
    ) -> None:
        """Add the nodes at the paths of `level` to each request's tree, with one drafter pass."""
        parent_paths = dict.fromkeys(path[:-1] for path in level)
        parents = [tree[path] for tree in trees for path in parent_paths if path in tree]
        parents = [parent for parent in parents if pool.can_expand(parent)]
        if parents:
            pool.expand(parents, width=1 + max(path[-1] for path in level))
        for tree in trees:
            for path in level:
                parent = tree.get(path[:-1])
                rank = path[-1]
                if parent and parent.ranked and rank < len(parent.ranked):
                    tree[path] = parent.children[parent.ranked[rank]]


def fixed_tree_policy(
    options: DecodingConfig, drafter: Drafter | None, branches: bool, warn: Callable[..., None]
) -> TreePolicy:
    """The policy that the options ask for, cut to a chain if the target verifies no `branches`."""
    schedule = options.draft_schedule or {}
    paths = options.tree or []
    width = options.width if drafter else 1  # the lookup alone gives a chain
    if not branches:
        has_branches = any(rank > 0 for path in paths for rank in path)
        if (width or 1) > 1 or has_branches:
            warn("This target verifies only chains, so the tree keeps its best branch.")
        paths = [[0] * len(path) for path in paths]
        width = 1
    deepest = max([options.depth or 0, *(len(path) for path in paths), *schedule.values()])
    if drafter and drafter.max_depth and deepest > drafter.max_depth:
        warn("This drafter drafts at most %d tokens ahead.", drafter.max_depth)

    def sized_tree(depth: int | None, width: int | None) -> TreePolicy:
        if drafter and drafter.parallel and not width:
            return BestFirstTree(depth, options.nodes)
        return DynamicTree(depth, width, options.nodes)

    if schedule:
        if not width and not options.nodes:
            width = 1
        return BatchSizeSchedule(
            {size: sized_tree(depth, width) if depth else None for size, depth in schedule.items()}
        )
    if paths:
        return StaticTree(paths)
    return sized_tree(options.depth, width)
