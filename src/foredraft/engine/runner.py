"""Wiring a target, a drafter and the user's options into a loop."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache, cached_property
from typing import Any, TypeVar

from foredraft.core.errors import ForedraftError
from foredraft.engine.costs import ContextCosts, measure_costs
from foredraft.engine.fixed.decoder import FixedDecoder, Graphs
from foredraft.engine.fleet import Fleet, Replica
from foredraft.engine.loop import KEPT, Loop
from foredraft.engine.odds import Odds
from foredraft.engine.options import Decoding
from foredraft.engine.planner import Planner
from foredraft.engine.proposer import Proposer
from foredraft.engine.request import Request
from foredraft.engine.setup import Setup
from foredraft.engine.shapes import DynamicTree, shape_for
from foredraft.engine.slots import Slots
from foredraft.kernels.operands import BLOCK
from foredraft.methods.registry import new_lookup, new_pool
from foredraft.targets.dense import DenseTarget
from foredraft.targets.interface import Target
from foredraft.targets.led import Led

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_RELAXED_DEPTH = 3


class Runner:
    def __init__(self, setup: Setup) -> None:
        """This reads the weights."""
        team, saved, setup.saved = setup.crew.target, setup.saved, None  # it may hold large tensors
        target: Any = setup.source.load(team)
        self.drafter = saved.load(target) if saved and team.leads else None
        self.target: Target = Led(target, team) if team.size > 1 and team.leads else target
        self.setup, self.slots = setup, Slots(self.target, self.drafter)
        if setup.loading.quantize == "all":
            log.warning("8-bit weights are lossy: the text may differ from the original target's.")
        self._graphs = self._make_graphs()
        self._odds = {True: Odds(), False: Odds()}  # greedy and sampled guesses differ
        self._pools = cache(new_pool)  # by size; they outlive a call
        self._warn = cache(log.warning)  # each only once
        if setup.loading.cache_gb:
            self.bound(1e9 * setup.loading.cache_gb)

    def bound(self, size: float) -> None:
        """Keep the caches within this many bytes. Every rank calls it."""
        crew = self.setup.crew
        blocks = int(size / (self.slots.token_bytes or 1)) // BLOCK
        blocks = min(crew.world.everyones(blocks))
        self.setup.capacity = (blocks - bool(self._graphs)) * BLOCK  # one is for padding
        if crew.target.leads:
            self.slots.bound(blocks)

    def together(self, work: Callable[[], _T]) -> _T:
        """Loops are used inside this, so that any other ranks take their part."""
        return self.setup.crew.together(work, self.target, self._replica)

    def loop(self, options: Decoding, drafting: bool = True, keeps: int = KEPT) -> Loop | Fleet:
        replicas = self.setup.crew.replicas
        if replicas.size == 1:
            return self.local_loop(options, drafting, keeps)
        return Fleet(self._replica(options, drafting, keeps), replicas, options, drafting, keeps)

    def local_loop(self, options: Decoding, drafting: bool = True, keeps: int = KEPT) -> Loop:
        drafting = drafting and self.setup.drafts and options.nodes != 0
        proposer = self._proposer(options) if drafting else None
        whole = FixedDecoder(self._graphs, proposer, options.suffix) if self._graphs else None
        kept = keeps if options.share_prefixes else None
        return Loop(
            self.target, self.slots, options.batch_size, proposer, keeps=kept, whole_step=whole
        )

    def run(
        self, requests: Sequence[Request], options: Decoding, drafting: bool = True
    ) -> Iterator[Request]:
        """Yield the requests in order, each as soon as it is finished."""
        with closing(self.loop(options, drafting)) as loop:
            loop.waiting += requests
            for request in requests:
                while not request.finish_reason:
                    loop.step()
                yield request

    def decode(self, requests: Sequence[Request], options: Decoding, drafting: bool) -> None:
        for _ in self.run(requests, options, drafting):
            pass

    def steps(self, request: Request, options: Decoding) -> Iterator[None]:
        with closing(self.loop(options)) as loop:
            loop.waiting.append(request)
            while not request.finish_reason:
                loop.step()
                yield

    def _replica(self, options: Decoding, drafting: bool, keeps: int) -> Replica:
        return Replica(self.local_loop(options, drafting, keeps), self.setup.chat)

    def _make_graphs(self) -> Graphs | None:
        loading, target, drafter = self.setup.loading, self.target, self.drafter
        asked = loading.graphs == "on" or loading.compile
        if loading.graphs == "off" and asked:
            raise ForedraftError("--compile applies to what --graphs off turns off; drop one")
        if not asked and (loading.graphs == "off" or target.kernels.device.type != "cuda"):
            return None
        obstacles = {
            "the target is split over ranks": self.setup.crew.target.size > 1,
            "the target is not on the dense tier": not isinstance(target, DenseTarget),
            "the native kernels replay passes already": target.kernels.exact,
            "this kind of drafter has no fixed step": drafter and not drafter.fixed,
        }
        for reason in (reason for reason, holds in obstacles.items() if holds):
            if asked:
                raise ForedraftError(
                    f"there are no graphs, as {reason}; drop --graphs and --compile"
                )
            log.info("No CUDA graphs, since %s.", reason)
            return None
        assert isinstance(target, DenseTarget)
        return Graphs(target, drafter, loading.compile, self.slots.take())

    def _proposer(self, options: Decoding) -> Proposer:
        lookup = None
        # Loosely accepted copies would feed on themselves, so that merge must be asked for.
        asked = options.model_fields_set & {"suffix", "suffix_threshold", "suffix_pool"}
        if options.suffix and (asked or not (options.relaxed_thinking and self.drafter)):
            pool = self._pools(options.suffix_pool) if options.suffix_pool else None
            lookup = new_lookup(options.suffix_threshold, pool)
        if options.relaxed_thinking:
            self._warn(
                "Relaxed acceptance is on, which is lossy: the text may not be the target's."
            )
        sources = self.target, self.drafter, lookup
        if options.tree or options.sized or options.draft_schedule:
            shape = shape_for(options, self.drafter, self.target.branches, self._warn)
            return Proposer(*sources, shape, options.scratch)
        # The text now depends on the tree, so the clock must not pick it.
        if options.relaxed_thinking:
            return Proposer(*sources, DynamicTree(_RELAXED_DEPTH, 1, None), options.scratch)
        return Proposer(*sources, self._planner, options.scratch, self._odds)

    @cached_property
    def _planner(self) -> Planner:
        costs = measure_costs(self.target, self.slots)
        return Planner(costs, ContextCosts(self.target, costs), not self.target.branches)
