"""Wiring a target, a drafter and the user's options into a loop."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache, cached_property
from typing import Any, TypeVar

from foredraft.core.errors import ForedraftError
from foredraft.engine.config import DecodingConfig
from foredraft.engine.core import EngineCore
from foredraft.engine.data_parallel import DataParallelEngine, Replica
from foredraft.engine.driver import run_on_driver
from foredraft.engine.executor import Executor
from foredraft.engine.executor.cuda_graph.executor import CudaGraphExecutor, Graphs
from foredraft.engine.executor.eager import EagerExecutor
from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.engine.request import Request
from foredraft.engine.scheduler import DEFAULT_CACHED_PREFIXES, Scheduler
from foredraft.engine.setup import Setup
from foredraft.engine.spec.adaptive_tree import AdaptiveTreePolicy
from foredraft.engine.spec.calibration import AcceptanceCalibrator
from foredraft.engine.spec.cost_model import AttentionCosts, measure_costs
from foredraft.engine.spec.fixed_trees import DynamicTree, fixed_tree_policy
from foredraft.engine.spec.proposer import Proposer
from foredraft.kernels.operands import BLOCK
from foredraft.methods.registry import new_lookup, new_pool
from foredraft.targets.interface import Target
from foredraft.targets.native.decoder import NativeTarget
from foredraft.targets.tensor_parallel_driver import TensorParallelDriver

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_RELAXED_DEPTH = 3


class Runner:
    def __init__(self, setup: Setup) -> None:
        """This reads the weights."""
        group, saved, setup.saved = (
            setup.parallel_dims.tensor_parallel,
            setup.saved,
            None,
        )  # it may hold large tensors
        target: Any = setup.source.load(group)
        self.drafter = saved.load(target) if saved and group.is_first_rank else None
        self.target: Target = (
            TensorParallelDriver(target, group)
            if group.size > 1 and group.is_first_rank
            else target
        )
        self.setup, self.kv_manager = setup, KVCacheManager(self.target, self.drafter)
        if setup.engine_config.quantize == "all":
            log.warning("8-bit weights are lossy: the text may differ from the original target's.")
        self._graphs = self._make_graphs()
        self._calibrator = {
            True: AcceptanceCalibrator(),
            False: AcceptanceCalibrator(),
        }  # greedy and sampled guesses differ
        self._pools = cache(new_pool)  # by size; they outlive a call
        self._warn = cache(log.warning)  # each only once
        if setup.engine_config.cache_gb:
            self.limit_kv_cache(1e9 * setup.engine_config.cache_gb)

    def limit_kv_cache(self, size: float) -> None:
        """Keep the caches within this many bytes. Every rank calls it."""
        parallel_dims = self.setup.parallel_dims
        blocks = int(size / (self.kv_manager.token_bytes or 1)) // BLOCK
        blocks = min(parallel_dims.world.all_gather_object(blocks))
        self.setup.capacity = (blocks - bool(self._graphs)) * BLOCK  # one is for padding
        if parallel_dims.tensor_parallel.is_first_rank:
            self.kv_manager.bound(blocks)

    def run_on_driver(self, work: Callable[[], _T]) -> _T:
        """Loops are used inside this, so that any other ranks take their part."""
        return run_on_driver(self.setup.parallel_dims, work, self.target, self._replica)

    def new_core(
        self,
        options: DecodingConfig,
        drafting: bool = True,
        max_cached_prefixes: int = DEFAULT_CACHED_PREFIXES,
    ) -> EngineCore | DataParallelEngine:
        replicas = self.setup.parallel_dims.data_parallel
        if replicas.size == 1:
            return self.new_local_core(options, drafting, max_cached_prefixes)
        return DataParallelEngine(
            self._replica(options, drafting, max_cached_prefixes),
            replicas,
            options,
            drafting,
            max_cached_prefixes,
        )

    def new_local_core(
        self,
        options: DecodingConfig,
        drafting: bool = True,
        max_cached_prefixes: int = DEFAULT_CACHED_PREFIXES,
    ) -> EngineCore:
        drafting = drafting and self.setup.drafts and options.nodes != 0
        proposer = self._proposer(options) if drafting else None
        eager = EagerExecutor(self.target, proposer)
        executor: Executor = eager
        if self._graphs:
            executor = CudaGraphExecutor(self._graphs, eager, uses_lookup=options.suffix)
        scheduler = Scheduler(
            self.target,
            self.kv_manager,
            proposer,
            batch_size=options.batch_size,
            prefix_caching=options.share_prefixes,
            max_cached_prefixes=max_cached_prefixes,
        )
        return EngineCore(scheduler, executor)

    def run(
        self, requests: Sequence[Request], options: DecodingConfig, drafting: bool = True
    ) -> Iterator[Request]:
        """Yield the requests in order, each as soon as it is finished."""
        with closing(self.new_core(options, drafting)) as loop:
            for request in requests:
                loop.add_request(request)
            for request in requests:
                while not request.finish_reason:
                    loop.step()
                yield request

    def decode(self, requests: Sequence[Request], options: DecodingConfig, drafting: bool) -> None:
        for _ in self.run(requests, options, drafting):
            pass

    def steps(self, request: Request, options: DecodingConfig) -> Iterator[None]:
        with closing(self.new_core(options)) as loop:
            loop.add_request(request)
            while not request.finish_reason:
                loop.step()
                yield

    def _replica(
        self, options: DecodingConfig, drafting: bool, max_cached_prefixes: int
    ) -> Replica:
        return Replica(self.new_local_core(options, drafting, max_cached_prefixes), self.setup.chat)

    def _make_graphs(self) -> Graphs | None:
        engine_config, target, drafter = self.setup.engine_config, self.target, self.drafter
        asked = engine_config.graphs == "on" or engine_config.compile
        if engine_config.graphs == "off" and asked:
            raise ForedraftError("--compile applies to what --graphs off turns off; drop one")
        if not asked and (engine_config.graphs == "off" or target.kernels.device.type != "cuda"):
            return None
        obstacles = {
            "the target is split over ranks": self.setup.parallel_dims.tensor_parallel.size > 1,
            "the target is not on the dense tier": not isinstance(target, NativeTarget),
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
        assert isinstance(target, NativeTarget)
        return Graphs(target, drafter, engine_config.compile, self.kv_manager.allocate_slot())

    def _proposer(self, options: DecodingConfig) -> Proposer:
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
            shape = fixed_tree_policy(options, self.drafter, self.target.branches, self._warn)
            return Proposer(*sources, shape, options.scratch)
        # The text now depends on the tree, so the clock must not pick it.
        if options.relaxed_thinking:
            return Proposer(*sources, DynamicTree(_RELAXED_DEPTH, 1, None), options.scratch)
        return Proposer(*sources, self._tree_policy, options.scratch, self._calibrator)

    @cached_property
    def _tree_policy(self) -> AdaptiveTreePolicy:
        costs = measure_costs(self.target, self.kv_manager)
        return AdaptiveTreePolicy(
            costs, AttentionCosts(self.target, costs), not self.target.branches
        )
