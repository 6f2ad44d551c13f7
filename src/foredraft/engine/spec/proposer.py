"""The drafting half of a step: keeps the drafter and the lookup up to date, and proposes trees."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from foredraft.core.draft_node import DraftNode
from foredraft.core.span import HiddenStates, Span
from foredraft.core.tree import Tree
from foredraft.engine.request import Request
from foredraft.engine.spec.calibration import AcceptanceCalibrator
from foredraft.engine.spec.candidates import CandidatePool
from foredraft.methods.base import Drafter, Lookup
from foredraft.targets.interface import Target

_MAX_BACKLOG = 1024  # pending positions of one request, whose hidden states take memory
_MAX_SYNC_TOKENS = 512  # of one request in one drafter pass


class TreePolicy(Protocol):
    """Decides how far to draft at each step, and which draft nodes the target verifies."""

    drafter_idle: bool = False  # whether it is not running the drafter at present

    def skips_drafting(self, requests: Collection[Request], num_prefill_tokens: int) -> bool:
        """Whether it would choose no node whatever the pool held, so that none need be built."""
        return False

    def choose(self, pool: CandidatePool) -> list[DraftNode]:
        """Grow the pool, and return the nodes to verify, each after its parent."""

    def after_verification(self) -> None:
        """Called as soon as the target's pass over this step's trees has ended."""
        return  # only a policy that times passes needs it


@dataclass
class _SlotState:
    """How much of one request the drafter and the lookup have been given."""

    num_synced: int = 0  # committed positions that the drafter has observed
    pending_states: list[HiddenStates] = field(default_factory=list)  # of the positions after those
    num_lookup_tokens: int = 0  # tokens that the lookup has indexed
    match: Any = None  # the lookup's match at the end of those
    root: DraftNode | None = None  # of this step's pool, kept until the calibrator has learnt


class Proposer:
    """Proposes a draft tree for each request, from a drafter, a lookup or both.

    The drafter is synced lazily: the target's hidden states wait in `pending_states` until it next
    drafts. The lookup reads new tokens just as late. So a step that does not draft costs little.
    """

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None,
        lookup: Lookup | None,
        policy: TreePolicy,
        scratch: int,
        calibrators: Mapping[bool, AcceptanceCalibrator] | None = None,
    ) -> None:
        """`scratch` is how many KV cache entries a request may use past its committed length.

        `calibrators` are keyed by whether a request is greedy, and are updated at every step.
        Without them, nodes keep their priors, and so a tree depends on its own request alone.
        """
        self.drafter = drafter
        self.policy = policy
        self.num_lookahead_tokens = scratch
        self.aux_layers = drafter.aux_layers if drafter else ()
        self.supports_prefix_caching = drafter.forks if drafter else True
        self.reads_ahead = drafter.reads_ahead if drafter else 0
        self.calibrates = calibrators is not None
        self._target = target
        self._lookup = lookup
        self._calibrators = calibrators or dict.fromkeys((True, False), AcceptanceCalibrator())
        self._draft_vocabulary = np.array(drafter.vocabulary.tolist() if drafter else [], np.int64)
        self._slots: dict[int, _SlotState] = {}

    def propose(
        self,
        requests: Sequence[Request],
        num_prefill_tokens: int = 0,
        policy: TreePolicy | None = None,
    ) -> list[Tree]:
        """Each request's tree, for a target pass that also holds `num_prefill_tokens`.

        `policy` takes the place of the proposer's own for this step.
        """
        policy = policy or self.policy
        self.limit_backlog(requests)
        may_draft = any(request.may_draft for request in requests)
        if not may_draft or policy.skips_drafting(requests, num_prefill_tokens):
            return [Tree(request.tokens[-1:], [-1]) for request in requests]
        pool = self._new_pool(requests, num_prefill_tokens)
        for root in pool.roots:
            self._slots[root.slot].root = root
        return pool.trees(policy.choose(pool))

    def lookup_chains(self, requests: Sequence[Request], depth: int) -> list[list[DraftNode]]:
        """Each request's chain of at most `depth` nodes, from the lookup alone."""
        pool = self._new_pool(requests, num_prefill_tokens=0)
        return [pool.lookup_chain(root, depth) for root in pool.roots]

    def calibrator(self, request: Request) -> AcceptanceCalibrator:
        return self._calibrators[request.sampler.greedy]

    def observe(self, request: Request, hidden_states: HiddenStates) -> None:
        """Record newly committed positions, which start at `request.num_computed_tokens`.

        Call it once the token after each is in `request.tokens`, and before that count advances.
        """
        state = self._slots.setdefault(request.slot, _SlotState())
        first_new_token = request.num_computed_tokens + 1
        end = first_new_token + len(hidden_states)
        if self.drafter:
            state.pending_states.append(hidden_states)
        if self._lookup and self._lookup.pools:  # it must have the whole text when the request ends
            self._sync_lookup(request, end)
        if state.root and self.calibrates:
            self.calibrator(request).update(state.root, request.tokens[first_new_token:end])
        state.root = None

    def after_prefill(self, requests: Sequence[Request]) -> None:
        """Give the drafter the chunks that were just prefilled, unless it is idle."""
        if self.policy.drafter_idle:
            self.limit_backlog(requests)
        else:
            self._sync_drafter(requests, leave_pending=1)

    def limit_backlog(self, requests: Sequence[Request], max_length: int = _MAX_BACKLOG) -> None:
        """Sync the drafter for each request that has more than `max_length` pending positions."""
        if self.drafter is None:
            return
        behind = [
            request
            for request in requests
            if request.num_computed_tokens - self._slots[request.slot].num_synced > max_length
        ]
        self._sync_drafter(behind, leave_pending=1)

    def take_pending_states(
        self, requests: Sequence[Request], max_length: int
    ) -> list[HiddenStates]:
        """Each request's pending hidden states, for a caller that gives them to the drafter itself.

        They count as synced from here on. A backlog longer than `max_length` is first synced here.
        """
        self.limit_backlog(requests, max_length)
        taken = []
        for request in requests:
            state = self._slots[request.slot]
            taken.append(HiddenStates.join(state.pending_states))
            state.num_synced = request.num_computed_tokens
            state.pending_states = []
        return taken

    def fork(self, prefix_source: Request, request: Request) -> None:
        """On a prefix cache hit, share the drafter's KV cache for the request's computed tokens."""
        num_needed = request.num_computed_tokens + self.reads_ahead
        leave_pending = max(0, prefix_source.num_computed_tokens - num_needed)
        self._sync_drafter([prefix_source], leave_pending)
        self._slots[request.slot] = _SlotState(num_synced=request.num_computed_tokens)
        if self.drafter:
            self.drafter.fork(prefix_source.slot, request.slot, request.num_computed_tokens)
            self.drafter.inherit(request.slot, request.tokens[: request.num_computed_tokens + 1])

    def finish(self, slot: int) -> None:
        """The slot's request has ended. The drafter's state stays, for the prefix cache."""
        if self._lookup:
            self._lookup.reset(slot)
            if slot in self._slots:  # a chat's next request may go on in this slot
                self._slots[slot].num_lookup_tokens = 0

    def reset(self, slot: int) -> None:
        """Forget the slot, so that another request can take it."""
        self.finish(slot)
        self._slots.pop(slot, None)
        if self.drafter:
            self.drafter.reset(slot)

    def adopt(self, request: Request, last: HiddenStates) -> None:
        """Take on a request that arrived by KV transfer.

        The drafter's caches have all its positions but the last, whose hidden states are `last`.
        """
        request.num_computed_tokens -= 1  # as `observe` expects it
        self._slots[request.slot] = _SlotState(num_synced=request.num_computed_tokens)
        if self.drafter:
            self.drafter.inherit(request.slot, request.tokens[: request.num_computed_tokens + 1])
        self.observe(request, last)
        request.num_computed_tokens += 1

    def take_over(self, request: Request) -> None:
        """Take on another proposer's request. The drafter catches up from its hidden states."""
        assert request.hidden_states is not None
        pending_states = list(request.hidden_states) if self.drafter else []
        self._slots[request.slot] = _SlotState(pending_states=pending_states)

    def _new_pool(self, requests: Sequence[Request], num_prefill_tokens: int) -> CandidatePool:
        pool = CandidatePool(
            requests,
            kernels=self._target.kernels,
            drafter=self.drafter,
            draft_vocabulary=self._draft_vocabulary,
            lookup=self._lookup,
            calibrators=self._calibrators,
            take_spans=self._take_spans,
            chains=not self._target.branches,
            scratch=self.num_lookahead_tokens,
            num_prefill_tokens=num_prefill_tokens,
        )
        for root in pool.roots:
            request = pool.requests[root.slot]
            if request.may_draft:
                root.match = self._sync_lookup(request, len(request.tokens))
        return pool

    def _sync_drafter(self, requests: Sequence[Request], leave_pending: int) -> None:
        """Let the drafter observe each request's pending positions, but the last `leave_pending`.

        A drafter computes a root's children in the pass that observes the last position. So that
        position is left pending by every sync but the one that starts drafting.
        """
        if self.drafter and (spans := self._take_spans(requests, leave_pending)):
            self.drafter.observe(spans)

    def _take_spans(self, requests: Sequence[Request], leave_pending: int = 0) -> dict[int, Span]:
        """By slot, the pending positions for the drafter's next pass. They now count as synced."""
        assert self.drafter
        spans = {}
        for request in requests:
            state = self._slots[request.slot]
            start = state.num_synced
            count = request.num_computed_tokens - leave_pending - start
            if count <= 0:
                continue
            hidden_states = HiddenStates.join(state.pending_states)
            state.num_synced = start + count
            state.pending_states = [hidden_states[count:].copy()] if leave_pending else []
            while count > _MAX_SYNC_TOKENS:  # after the drafter has long been idle
                chunk = Span.cut(request.tokens, start, hidden_states[:_MAX_SYNC_TOKENS])
                self.drafter.observe({request.slot: chunk})
                hidden_states = hidden_states[_MAX_SYNC_TOKENS:]
                start += _MAX_SYNC_TOKENS
                count -= _MAX_SYNC_TOKENS
            spans[request.slot] = Span.cut(request.tokens, start, hidden_states[:count])
        return spans

    def _sync_lookup(self, request: Request, end: int) -> Any:
        """Let the lookup index the request's tokens up to `end`, and return its match there."""
        state = self._slots[request.slot]
        if self._lookup and state.num_lookup_tokens < end:
            new_tokens = request.tokens[state.num_lookup_tokens : end]
            state.match = self._lookup.extend(request.slot, new_tokens)
            state.num_lookup_tokens = end
        return state.match
