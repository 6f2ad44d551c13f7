"""The draft nodes of one step, from which a tree policy picks what the target verifies."""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.core.draft_node import DraftNode
from foredraft.core.span import Span
from foredraft.core.tree import Tree
from foredraft.engine.request import Request
from foredraft.engine.spec.calibration import AcceptanceCalibrator
from foredraft.kernels.torch_ops import Kernels
from foredraft.methods.base import Drafter, Lookup

# The nodes that a drafter pass is to expand, each as (path_prob, node).
Frontier = list[tuple[float, DraftNode]]


class Candidate(NamedTuple):
    """A draft node, as `CandidatePool.best_first` finds it."""

    path_prob: float  # the probability that it and all its ancestors are accepted
    node: DraftNode
    parent: DraftNode


class CandidatePool:
    """One growing tree of draft nodes for each request, rooted at its last token.

    Nodes have two sources. The drafter gives a node its top-k children when a policy calls
    `expand`, which costs a drafter pass. The lookup (the suffix automaton) gives any node one child
    as soon as the node's children are read, at almost no cost. A token from both is one node.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        *,
        kernels: Kernels,
        drafter: Drafter | None,
        draft_vocabulary: Sequence[int],
        lookup: Lookup | None,
        calibrators: Mapping[bool, AcceptanceCalibrator],
        take_spans: Callable[[Sequence[Request]], Mapping[int, Span]],
        chains: bool,
        scratch: int,
        num_prefill_tokens: int,
    ) -> None:
        self.requests = {request.slot: request for request in requests}
        self.roots = [DraftNode(request.slot, request.tokens[-1]) for request in requests]
        self.drafter = drafter
        self.chains = chains  # whether `best_first` follows only each node's best child
        self.num_prefill_tokens = num_prefill_tokens  # that share this step's target pass
        self._kernels = kernels
        self._draft_vocabulary = draft_vocabulary  # the token id of each of the drafter's logits
        self._lookup = lookup
        self._calibrators = calibrators  # by whether a request is greedy
        self._take_spans = take_spans  # gives the positions that the drafter has yet to observe
        # By slot. Each expanded node takes one scratch entry of the drafter's KV cache.
        self.scratch_left = dict.fromkeys(self.requests, scratch)

    def can_expand(self, node: DraftNode, parent: DraftNode | None = None) -> bool:
        """Whether the drafter can give `node` children. Pass `parent` unless it is known to have
        been expanded: the drafter needs its state, which a node from the lookup may lack.
        """
        return (
            self.drafter is not None
            and not node.is_expanded
            and node.depth != self.drafter.max_depth
            and (parent is None or parent.is_expanded)
            and node.depth < self.requests[node.slot].max_draft_depth
            and self.scratch_left[node.slot] > 0
        )

    def expand(self, nodes: Sequence[DraftNode], width: int) -> int:
        """Give each node its `width` best children in one drafter pass, as `Drafter.expand` does.

        Returns the number of tokens in that pass. With roots, it has all that the drafter missed.
        """
        assert self.drafter
        requests = [self.requests[node.slot] for node in nodes]
        num_tokens = len(nodes)
        if nodes[0].depth == 0:
            spans = self._take_spans([self.requests[node.slot] for node in nodes if not node.depth])
            num_tokens += sum(len(span) - 1 for span in spans.values())
            logits = self.drafter.observe_and_expand(spans, nodes)  # [nodes, draft vocabulary]
        else:
            logits = self.drafter.expand(nodes)
        if not all(request.sampler.greedy for request in requests):
            logits = self._add_sampling_noise(logits, nodes, requests)
        top_columns, top_probs = self._kernels.top_k(
            logits, min(width, len(self._draft_vocabulary))
        )
        for node, columns, probs in zip(nodes, top_columns, top_probs, strict=True):
            self.scratch_left[node.slot] -= 1
            node.ranked = [self._draft_vocabulary[column] for column in columns]
            if node.confidence is not None:
                probs = [node.confidence * prob for prob in probs]
            self._add_children(node, dict(zip(node.ranked, probs, strict=True)))
        return num_tokens

    def best_first(self, roots: Sequence[DraftNode], max_depth: int) -> Iterator[Candidate]:
        """The nodes under `roots` by falling `path_prob`. A parent comes before its children."""
        # (-path_prob, depth, order of arrival, node, parent). The first three settle every tie.
        heap: list[tuple[float, int, int, DraftNode, DraftNode]] = []
        order = 0

        def push_children(parent: DraftNode, path_prob: float) -> None:
            nonlocal order
            if parent.depth >= max_depth:
                return
            children = self.children(parent)
            if self.chains and children:
                children = [max(children, key=lambda child: child.prob)]
            for child in children:
                order += 1
                heapq.heappush(heap, (-path_prob * child.prob, child.depth, order, child, parent))

        for root in roots:
            push_children(root, 1.0)
        while heap:
            negated_path_prob, _, _, node, parent = heapq.heappop(heap)
            path_prob = -negated_path_prob
            yield Candidate(path_prob, node, parent)
            push_children(node, path_prob)

    def children(self, parent: DraftNode) -> list[DraftNode]:
        """The node's children. If it has none yet, the lookup is asked for one."""
        if not parent.children and parent.depth < self.requests[parent.slot].max_draft_depth:
            self._add_children(parent, {})
        return list(parent.children.values())

    def lookup_child(self, parent: DraftNode) -> DraftNode | None:
        """The child that the lookup suggests, if there is one."""
        suggestion = self._suggestion(parent)
        if suggestion is None or not self.children(parent):
            return None
        token, _ = suggestion
        return parent.children[token]

    def lookup_chain(
        self, root: DraftNode, max_length: int, min_prob: float = 0.0
    ) -> list[DraftNode]:
        """The lookup's continuation of `root`, cut before its first node below `min_prob`."""
        chain: list[DraftNode] = []
        node = root
        while len(chain) < max_length:
            child = self.lookup_child(node)
            if child is None or child.prob < min_prob:
                break
            chain.append(child)
            node = child
        return chain

    def trees(self, chosen: Sequence[DraftNode]) -> list[Tree]:
        """Each request's `Tree` of the chosen nodes.

        Nodes are numbered depth first, and siblings in the order of `chosen`. So the likeliest path
        is contiguous in the KV cache, and nothing has to move if it is accepted.
        """
        rank = {node: index for index, node in enumerate(chosen)}
        trees = []
        for root in self.roots:
            tree = Tree(tokens=[], parents=[])
            stack = [(root, -1)]
            while stack:
                node, parent_index = stack.pop()
                children = [child for child in node.children.values() if child in rank]
                children.sort(key=rank.__getitem__, reverse=True)  # the best is popped first
                stack += [(child, len(tree.tokens)) for child in children]
                tree.tokens.append(node.token)
                tree.parents.append(parent_index)
            trees.append(tree)
        return trees

    def _add_sampling_noise(
        self, logits: Tensor, nodes: Sequence[DraftNode], requests: Sequence[Request]
    ) -> Tensor:
        """Add the Gumbel noise that the target will sample with at the same positions.

        The drafter's best token is then its prediction of the target's very sample.
        """
        assert self.drafter
        token_ids = self.drafter.vocabulary
        noisy = [
            request.sampler.perturb(row, len(request.tokens) + node.depth, token_ids, self._kernels)
            for row, node, request in zip(logits, nodes, requests, strict=True)
        ]
        return torch.stack(noisy)

    def _suggestion(self, parent: DraftNode) -> tuple[int, int] | None:
        """The token that the lookup expects after `parent`, and the length of its match."""
        if not self._lookup:
            return None
        if not parent.matched:
            parent.match = self._lookup.advance(parent.match, parent.token)
            parent.matched = True
        return self._lookup.suggest(parent.match)

    def _add_children(self, parent: DraftNode, drafter_probs: dict[int, float]) -> None:
        """Add the drafter's tokens and the lookup's under `parent`, and set each one's `prob`."""
        lookup_token, match_length = self._suggestion(parent) or (None, 0)
        probs: dict[int, float | None] = dict(drafter_probs)
        if lookup_token is not None and lookup_token not in probs:
            # Outside the drafter's top k it counts as 0. None says that the drafter has not run.
            probs[lookup_token] = 0.0 if drafter_probs else None
        calibrator = self._calibrators[self.requests[parent.slot].sampler.greedy]
        for token, drafter_prob in probs.items():
            child = parent.children.get(token)
            if child is None:
                child = DraftNode(parent.slot, token, parent.depth + 1, parent.match)
                parent.children[token] = child
            child.given = parent.state
            calibrator.estimate(child, drafter_prob, match_length, token == lookup_token)
