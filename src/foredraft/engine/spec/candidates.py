"""The pool of guesses for one step, from which a policy picks each request's tree."""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from foredraft.core.draft_node import DraftNode
from foredraft.core.tree import Tree
from foredraft.engine.request import Request
from foredraft.engine.spec.calibration import AcceptanceCalibrator
from foredraft.kernels.torch_ops import Kernels
from foredraft.methods.base import Drafter, Lookup


class Candidate(NamedTuple):
    reach: float  # the chance that it and all its ancestors are accepted
    guess: DraftNode
    parent: DraftNode


class CandidatePool:
    """The drafter adds children when asked to `expand`. The lookup adds one to any guess, free."""

    def __init__(
        self,
        requests: Sequence[Request],
        kernels: Kernels,
        drafter: Drafter | None,
        token_ids: Sequence[int],
        lookup: Lookup | None,
        calibrator: Mapping[bool, AcceptanceCalibrator],
        catch_up: Callable[[Sequence[Request]], None],
        chains: bool,
        scratch: int,
        other_rows: int,
    ) -> None:
        self.requests = {request.slot: request for request in requests}
        self.roots = [DraftNode(request.slot, request.tokens[-1]) for request in requests]
        self.drafter, self.chains = drafter, chains  # with `chains`, only a best child is offered
        self._kernels, self._token_ids, self._lookup = kernels, token_ids, lookup
        self.other_rows = other_rows  # of prompts, in the same pass
        self._calibrator, self._catch_up = calibrator, catch_up
        self._left = dict.fromkeys(self.requests, scratch)  # entries in the drafter's cache

    def can_expand(self, guess: DraftNode, parent: DraftNode | None) -> bool:
        return (
            self.drafter is not None
            and guess.ranked is None
            and guess.depth != self.drafter.max_depth
            and (parent is None or parent.ranked is not None)
            and guess.depth < self.requests[guess.slot].room
            and self._left[guess.slot] > 0
        )

    def expand(self, guesses: Sequence[DraftNode], width: int) -> None:
        """One pass of the drafter gives each guess its `width` best children."""
        assert self.drafter
        requests = [self.requests[guess.slot] for guess in guesses]
        if guesses[0].depth == 0:
            self._catch_up(requests)
        scores = self.drafter.expand(guesses)
        if not all(request.sampler.greedy for request in requests):
            # Under the target's own noise, the best guess is the drafter's idea of the sample.
            ids, ops = self.drafter.vocabulary, self._kernels
            noisy = zip(scores, guesses, requests, strict=True)
            scores = torch.stack(
                [r.sampler.perturb(row, len(r.tokens) + g.depth, ids, ops) for row, g, r in noisy]
            )
        best = self._kernels.top_k(scores, min(width, len(self._token_ids)))
        for guess, columns, probabilities in zip(guesses, *best, strict=True):
            self._left[guess.slot] -= 1
            guess.ranked = [self._token_ids[column] for column in columns]
            if guess.confidence is not None:
                probabilities = [guess.confidence * each for each in probabilities]
            self._add_children(guess, dict(zip(guess.ranked, probabilities, strict=True)))

    def best_first(self, roots: Sequence[DraftNode], depth: int) -> Iterator[Candidate]:
        """Guesses down to `depth`, likeliest first. A parent always comes before its children."""
        heap: list[tuple[float, int, int, DraftNode, DraftNode]] = []
        order = 0

        def push_children(parent: DraftNode, reach: float) -> None:
            nonlocal order
            if parent.depth < depth:
                children = self.children(parent)
                if self.chains and children:
                    children = [max(children, key=lambda child: child.prob)]
                for child in children:
                    order += 1
                    heapq.heappush(heap, (-reach * child.prob, child.depth, order, child, parent))

        for root in roots:
            push_children(root, 1.0)
        while heap:
            cost, _, _, guess, parent = heapq.heappop(heap)
            yield Candidate(-cost, guess, parent)
            push_children(guess, -cost)

    def children(self, parent: DraftNode) -> list[DraftNode]:
        if not parent.children and parent.depth < self.requests[parent.slot].room:
            self._add_children(parent, {})
        return list(parent.children.values())

    def suggested(self, parent: DraftNode) -> DraftNode | None:
        """The child that the lookup suggests."""
        suggestion = self._suggestion(parent)
        return parent.children[suggestion[0]] if suggestion and self.children(parent) else None

    def trees(self, chosen: Sequence[DraftNode]) -> list[Tree]:
        """Depth first, so that the likeliest path needs no moving in the cache when accepted."""
        rank = {guess: index for index, guess in enumerate(chosen)}
        trees = []
        for root in self.roots:
            tree, stack = Tree([], []), [(root, -1)]
            while stack:
                guess, parent = stack.pop()
                kept = [child for child in guess.children.values() if child in rank]
                kept.sort(key=rank.__getitem__, reverse=True)
                stack += [(child, len(tree.tokens)) for child in kept]
                tree.tokens.append(guess.token)
                tree.parents.append(parent)
            trees.append(tree)
        return trees

    def _suggestion(self, parent: DraftNode) -> tuple[int, int] | None:
        if not self._lookup:
            return None
        if not parent.matched:
            parent.match, parent.matched = self._lookup.advance(parent.match, parent.token), True
        return self._lookup.suggest(parent.match)

    def _add_children(self, parent: DraftNode, probabilities: dict[int, float]) -> None:
        suggested, matched = self._suggestion(parent) or (None, 0)
        rated: dict[int, float | None] = {**probabilities}
        if suggested is not None:
            rated.setdefault(suggested, 0.0 if probabilities else None)
        calibrator = self._calibrator[self.requests[parent.slot].sampler.greedy]
        for token, probability in rated.items():
            if token not in parent.children:
                parent.children[token] = DraftNode(
                    parent.slot, token, parent.depth + 1, parent.match
                )
            child = parent.children[token]
            child.given = parent.state
            calibrator.rate(child, probability, matched, token == suggested)
