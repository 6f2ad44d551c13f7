"""The draft nodes of one step, from which a tree policy picks what the target verifies."""

import heapq
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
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

# Processor time for one request's masks in a step, after which its tree stops growing.
_MAX_MASK_SECONDS = 0.025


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
    A request's prediction takes the lookup's place wherever it is trusted more.

    Under a grammar, a node's children are tokens that its own mask allows. Where that allows only
    one, the child is certain and needs no source.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        *,
        kernels: Kernels,
        drafter: Drafter | None,
        draft_vocabulary: NDArray[np.int64],
        lookup: Lookup | None,
        calibrators: Mapping[bool, AcceptanceCalibrator],
        take_spans: Callable[[Sequence[Request]], Mapping[int, Span]],
        chains: bool,
        scratch: int,
        num_prefill_tokens: int,
    ) -> None:
        self.requests = {request.slot: request for request in requests}
        self.roots = [_root(request) for request in requests]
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
        self._mask_seconds = dict.fromkeys(self.requests, 0.0)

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
        if any(request.constraint for request in requests):
            logits = self._mask(logits, nodes)
        top_columns, top_probs = self._kernels.top_k(
            logits, min(width, len(self._draft_vocabulary))
        )
        for node, columns, probs in zip(nodes, top_columns, top_probs, strict=True):
            self.scratch_left[node.slot] -= 1
            tokens = self._draft_vocabulary[columns].tolist()
            if node.confidence is not None:
                probs = [node.confidence * prob for prob in probs]
            allowed = {
                token: prob
                for token, prob in zip(tokens, probs, strict=True)
                if self._may_follow(node, token)
            }
            node.ranked = list(allowed)
            self._add_children(node, allowed)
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
        if not self.children(parent):
            return None
        suggestion = self._suggestion(parent)
        return parent.children[suggestion[0]] if suggestion else None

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

    def _mask(self, logits: Tensor, nodes: Sequence[DraftNode]) -> Tensor:
        """Spread the drafter's probability over what each node's grammar allows."""
        barred = np.zeros(logits.shape, bool)
        for row, node in enumerate(nodes):
            self._advance(node)
            if node.constraint:
                barred[row] = node.constraint.barred()[self._draft_vocabulary]
        masked = logits.masked_fill(torch.from_numpy(barred).to(logits.device), -torch.inf)
        # A drafter may score only a shortlist. If all of that is barred, a softmax would give NaNs.
        return torch.where(masked.amax(1, keepdim=True) > -torch.inf, masked, logits)

    def _may_follow(self, parent: DraftNode, token: int) -> bool:
        """Whether to draft this token under a node that has been advanced."""
        constraint = parent.constraint
        if constraint is None:
            return True
        if constraint.error or self._mask_seconds[parent.slot] > _MAX_MASK_SECONDS:
            return False
        # The parent's own pass gives an end token, and nothing can follow that.
        return constraint.allows(token) and token not in constraint.rules.end_tokens

    def _advance(self, node: DraftNode) -> None:
        """Move the node's places, which it has from its parent, past its own token."""
        if node.advanced:
            return
        node.advanced = True
        if self._lookup:
            node.match = self._lookup.advance(node.match, node.token)
        if node.prediction:
            node.prediction = node.prediction.after(node.token)
        if node.constraint:
            start = time.thread_time()
            node.constraint = node.constraint.after(node.token)
            self._mask_seconds[node.slot] += time.thread_time() - start

    def _suggestion(self, parent: DraftNode) -> tuple[int, int] | None:
        """The token expected after `parent` with no drafter, and the length of its match."""
        self._advance(parent)
        if parent.constraint and parent.constraint.forced is not None:
            suggestions = [(parent.constraint.forced, 0)]
        else:
            predicted = parent.prediction.suggestion if parent.prediction else None
            looked_up = self._lookup.suggest(parent.match) if self._lookup else None
            suggestions = [each for each in (predicted, looked_up) if each]
        best = None
        for token, length in suggestions:
            if (best is None or length > best[1]) and self._may_follow(parent, token):
                best = token, length
        return best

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
                places = parent.match, parent.constraint, parent.prediction
                child = DraftNode(parent.slot, token, parent.depth + 1, *places)
                parent.children[token] = child
            child.given = parent.state
            if parent.constraint and parent.constraint.forced is not None:
                calibrator.force(child)
            else:
                calibrator.estimate(child, drafter_prob, match_length, token == lookup_token)


def _root(request: Request) -> DraftNode:
    """The caller sets its `match`."""
    return DraftNode(
        request.slot,
        request.tokens[-1],
        constraint=request.constraint,
        prediction=request.prediction,
        advanced=True,
    )
