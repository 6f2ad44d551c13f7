"""The drafting side of the loop: keeps the drafter and the lookup informed, and asks for trees."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from foredraft.core.draft_node import DraftNode
from foredraft.core.span import HiddenStates, Span
from foredraft.core.tree import Tree
from foredraft.engine.request import Request
from foredraft.engine.spec.calibration import AcceptanceCalibrator
from foredraft.engine.spec.candidates import CandidatePool
from foredraft.methods.base import Drafter, Lookup
from foredraft.targets.interface import Target

_BACKLOG = 1024  # positions of a request that the drafter may not have heard of
_ROWS = 512  # of one request, in one pass of the drafter


class TreePolicy(Protocol):
    drafter_idle: bool = False  # whether it has no use for the drafter for now

    def skips_drafting(self, requests: Collection[Request], other_rows: int) -> bool:
        """Whether it would choose nothing, whatever the pool held."""
        return False

    def choose(self, pool: CandidatePool) -> list[DraftNode]:
        """Grow the pool, and return the guesses to verify, each after its parent."""


@dataclass
class _Slot:
    heard: int = 0  # positions that the drafter knows
    unheard: list[HiddenStates] = field(default_factory=list)  # those that follow
    read: int = 0  # tokens that the lookup knows
    match: Any = None
    root: DraftNode | None = None


class Proposer:
    """The drafter and the lookup catch up only when they are next used, so idling is cheap."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None,
        lookup: Lookup | None,
        policy: TreePolicy,
        scratch: int,
        learning: Mapping[bool, AcceptanceCalibrator] | None = None,
    ) -> None:
        """`learning` has odds to calibrate, for greedy requests and for the others."""
        self.aux_layers, self.forks = (drafter.aux_layers, drafter.forks) if drafter else ((), True)
        self.drafter, self.policy, self.scratch = drafter, policy, scratch
        self._target, self._lookup, self._learns = target, lookup, learning is not None
        self._calibrator = learning or dict.fromkeys((True, False), AcceptanceCalibrator())
        self._token_ids: list[int] = drafter.vocabulary.tolist() if drafter else []
        self._kv_manager: dict[int, _Slot] = {}

    def propose(self, requests: Sequence[Request], other_rows: int = 0) -> list[Tree]:
        self.limit_backlog(requests)
        if self.policy.skips_drafting(requests, other_rows):
            return [Tree(request.tokens[-1:], [-1]) for request in requests]
        pool = self._pool(requests, other_rows)
        for root in pool.roots:
            self._kv_manager[root.slot].root = root
        return pool.trees(self.policy.choose(pool))

    def lookup_chains(self, requests: Sequence[Request], depth: int) -> list[list[DraftNode]]:
        """Each request's chain from the lookup alone."""
        pool, chains = self._pool(requests, 0), []
        for guess in pool.roots:
            chains.append(chain := list[DraftNode]())
            while len(chain) < depth and (child := pool.suggested(guess)):
                chain.append(guess := child)
        return chains

    def observe(self, request: Request, features: HiddenStates) -> None:
        """Hear of the positions from `request.length` on, whose next tokens are now known."""
        held, start = self._kv_manager.setdefault(request.slot, _Slot()), request.length
        end = start + 1 + len(features)
        if self.drafter:
            held.unheard.append(features)
        if self._lookup and self._lookup.pools:  # it must have the whole text when that ends
            self._read(request, end)
        if held.root and self._learns:
            self._calibrator[request.sampler.greedy].learn(
                held.root, request.tokens[start + 1 : end]
            )
        held.root = None

    def after_prefill(self, requests: Sequence[Request]) -> None:
        if self.policy.drafter_idle:
            self.limit_backlog(requests)
        else:
            self.catch_up(requests, but=1)

    def limit_backlog(self, requests: Sequence[Request]) -> None:
        """Features that wait would fill memory."""
        self.catch_up(
            [r for r in requests if r.length - self._kv_manager[r.slot].heard > _BACKLOG], 1
        )

    def catch_up(self, requests: Sequence[Request], but: int = 0) -> None:
        """The drafter finds a root's guesses as it hears its last position, so that may wait."""
        spans = {}
        for request in requests if self.drafter else ():
            held = self._kv_manager[request.slot]
            if (count := request.length - but - held.heard) <= 0:
                continue
            features, start = HiddenStates.join(held.unheard), held.heard
            held.heard, held.unheard = start + count, [features[count:].copy()] if but else []
            while count > _ROWS and self.drafter:  # after a long rest
                self.drafter.observe(
                    {request.slot: Span.cut(request.tokens, start, features[:_ROWS])}
                )
                start, count, features = start + _ROWS, count - _ROWS, features[_ROWS:]
            spans[request.slot] = Span.cut(request.tokens, start, features[:count])
        if spans and self.drafter:
            self.drafter.observe(spans)

    def take_pending_states(
        self, requests: Sequence[Request], max_length: int
    ) -> list[HiddenStates]:
        """For a caller that tells the drafter itself."""
        self.catch_up(
            [r for r in requests if r.length - self._kv_manager[r.slot].heard > max_length], but=1
        )
        taken = []
        for request in requests:
            held = self._kv_manager[request.slot]
            taken.append(HiddenStates.join(held.unheard))
            held.heard, held.unheard = request.length, []
        return taken

    def fork(self, prefix_source: Request, request: Request) -> None:
        self.catch_up([prefix_source], but=prefix_source.length - request.length)
        self._kv_manager[request.slot] = _Slot(request.length)
        for cache in self.drafter.caches if self.drafter else ():
            cache.fork(prefix_source.slot, request.slot, request.length)

    def finish(self, slot: int) -> None:
        if self._lookup:
            self._lookup.reset(slot)

    def reset(self, slot: int) -> None:
        self.finish(slot)
        self._kv_manager.pop(slot, None)
        if self.drafter:
            self.drafter.reset(slot)

    def adopt(self, request: Request, last: HiddenStates) -> None:
        """For a request whose drafter's caches have all but its last position."""
        request.length -= 1
        self._kv_manager[request.slot] = _Slot(request.length)
        self.observe(request, last)
        request.length += 1

    def _pool(self, requests: Sequence[Request], other_rows: int) -> CandidatePool:
        pool = CandidatePool(
            requests,
            self._target.kernels,
            self.drafter,
            self._token_ids,
            self._lookup,
            self._calibrator,
            self.catch_up,
            chains=not self._target.branches,
            scratch=self.scratch,
            other_rows=other_rows,
        )
        for root in pool.roots:
            request = pool.requests[root.slot]
            root.match, root.matched = self._read(request, len(request.tokens)), True
        return pool

    def _read(self, request: Request, end: int) -> Any:
        held = self._kv_manager[request.slot]
        if self._lookup and held.read < end:
            held.match = self._lookup.extend(request.slot, request.tokens[held.read : end])
            held.read = end
        return held.match
