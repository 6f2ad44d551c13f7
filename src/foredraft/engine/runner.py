"""Loading the models, and building engine cores on them."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import TypeVar

import torch

from foredraft.core.errors import ForedraftError
from foredraft.engine.config import DecodingConfig
from foredraft.engine.core import EngineCore
from foredraft.engine.data_parallel import CoreArguments, DataParallelEngine, Replica
from foredraft.engine.driver import run_on_driver
from foredraft.engine.executor import Executor
from foredraft.engine.executor.cuda_graph.executor import CudaGraphExecutor
from foredraft.engine.executor.cuda_graph.graph_cache import GraphCache
from foredraft.engine.executor.eager import EagerExecutor
from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.engine.proposer_factory import ProposerFactory
from foredraft.engine.request import Request, RequestOutput
from foredraft.engine.scheduler import DEFAULT_CACHED_PREFIXES, Scheduler
from foredraft.engine.setup import Setup
from foredraft.engine.spec.proposer import Proposer
from foredraft.kernels.operands import BLOCK
from foredraft.methods.base import Drafter
from foredraft.targets.interface import Target
from foredraft.targets.native.decoder import NativeTarget
from foredraft.targets.tensor_parallel_driver import TensorParallelDriver

log = logging.getLogger(__name__)

_T = TypeVar("_T")


class Runner:
    """The loaded target and drafter, with their KV caches and CUDA graphs, on this rank.

    These last as long as the engine. Speculative and scheduling options may change from call to
    call, so each call gets an `EngineCore` of its own from `new_core`; a server keeps one. Unlike
    vLLM's model runner, this takes no part in a step.
    """

    def __init__(self, setup: Setup) -> None:
        """Read the weights."""
        self.setup = setup
        if setup.announcement:
            log.info("%s", setup.announcement)
        self.target, self.drafter = _load_models(setup)
        self.kv_manager = KVCacheManager(self.target, self.drafter)
        # Requests that collect hidden states get these layers', if the drafter reads no others.
        self.collected_aux_layers: tuple[int, ...] = ()
        config = setup.engine_config
        if config.quantize == "all":
            lossy = "%d-bit weights are lossy: the text may differ from the original target's."
            log.warning(lossy, config.bits)
        self._proposers = ProposerFactory(self.target, self.drafter, self.kv_manager)
        self._graphs = self._new_graph_cache()
        if config.cache_gb:
            self.limit_kv_cache(1e9 * config.cache_gb)

    def limit_kv_cache(self, max_bytes: float) -> None:
        """Keep this rank's KV caches within a budget. Every rank must call it."""
        dims = self.setup.parallel_dims
        token_bytes = self.kv_manager.token_bytes or 1  # with no paged cache, `reserve` refuses
        max_bytes -= self.kv_manager.reserve_states(max_bytes)
        num_blocks = int(max_bytes / token_bytes) // BLOCK
        num_blocks = min(dims.world.all_gather_object(num_blocks))
        num_padding_blocks = 1 if self._graphs is not None else 0
        self.setup.capacity = (num_blocks - num_padding_blocks) * BLOCK
        if dims.tensor_parallel.is_first_rank:  # it passes the call on to its group
            self.kv_manager.reserve(num_blocks)

    @torch.inference_mode()
    def capture_graphs(self, options: DecodingConfig) -> None:
        """Capture the common CUDA graphs now, so that no request waits for one.

        The KV cache must have a budget, or its first growth would drop them. With --compile, each
        graph takes too long to make one that may never run.
        """
        if self._graphs is None or self._graphs.compiles:
            return
        start = time.perf_counter()
        log.info("Capturing CUDA graphs.")
        self.kv_manager.reserve_positions(self.setup.context(options) + options.scratch)
        with closing(self.new_local_core(options)) as core:
            assert isinstance(core.executor, CudaGraphExecutor)
            core.executor.capture_common_graphs(options.batch_size)
        log.info("Captured %d graphs in %.0f s.", len(self._graphs), time.perf_counter() - start)

    def run_on_driver(self, work: Callable[[], _T]) -> _T:
        """Call `work` on rank 0 while any other ranks serve it. Cores are used only inside this."""
        return run_on_driver(self.setup.parallel_dims, work, self.target, self._new_replica)

    def new_core(
        self,
        options: DecodingConfig,
        drafting: bool = True,
        max_cached_prefixes: int = DEFAULT_CACHED_PREFIXES,
    ) -> EngineCore | DataParallelEngine:
        """An engine core over all replicas. With `drafting` off it decodes plainly."""
        replicas = self.setup.parallel_dims.data_parallel
        if replicas.size == 1:
            return self.new_local_core(options, drafting, max_cached_prefixes)
        arguments = CoreArguments(options, drafting, max_cached_prefixes)
        return DataParallelEngine(self._new_replica(arguments), replicas, arguments)

    def new_local_core(
        self,
        options: DecodingConfig,
        drafting: bool = True,
        max_cached_prefixes: int = DEFAULT_CACHED_PREFIXES,
        for_chat: bool = False,
    ) -> EngineCore:
        """An engine core on this replica alone. `Scheduler` says what `for_chat` changes."""
        proposer = None
        if drafting and self.setup.needs_proposer(options):
            proposer = self._proposers.new_proposer(options)
        scheduler = Scheduler(
            self.target,
            self.kv_manager,
            proposer,
            batch_size=options.batch_size,
            prefix_caching=options.share_prefixes,
            max_cached_prefixes=max_cached_prefixes,
            for_chat=for_chat,
        )
        return EngineCore(scheduler, self._new_executor(proposer, options))

    def swap_drafter(
        self, drafter: Drafter | None, core: EngineCore, options: DecodingConfig
    ) -> None:
        """Between two steps of `core`, which must be the only one, give it another drafter.

        No request is dropped. If this raises an error, the old drafter is still in place.
        """
        if self._graphs is not None and drafter and not drafter.fixed:
            raise ForedraftError("this kind of drafter cannot run in the graphs; restart with it")
        proposers = self._proposers.for_drafter(drafter)
        proposer = proposers.new_proposer(options) if self.setup.needs_proposer(options) else None
        if drafter:
            self.kv_manager.reserve_for(drafter)
        self.target.kernels.synchronize()  # a step that was started ahead is dropped

        reads_collected = drafter is None or drafter.aux_layers in ((), self.collected_aux_layers)
        # A recurrent state could be shared only at the target's checkpoints, which it has missed.
        is_recurrent = drafter is not None and any(cache.states for cache in drafter.caches)
        core.scheduler.replace_proposer(proposer, reads_collected and not is_recurrent)
        self.kv_manager.replace_drafter(drafter)
        if self._graphs is not None:
            self._graphs.change_drafter(drafter)
        self.drafter = drafter
        self._proposers = proposers
        core.executor = self._new_executor(proposer, options)

    def run(
        self, requests: Sequence[Request], options: DecodingConfig, drafting: bool = True
    ) -> Iterator[Request]:
        """Decode on a new core, and yield the requests in order, each as soon as it is finished."""
        with closing(self.new_core(options, drafting)) as core:
            for request in requests:
                core.add_request(request)
            for request in requests:
                while not request.finish_reason:
                    core.step()
                yield request

    def decode(self, requests: Sequence[Request], options: DecodingConfig, drafting: bool) -> None:
        """As `run`, but return only when all are finished."""
        for _ in self.run(requests, options, drafting):
            pass

    def steps(self, request: Request, options: DecodingConfig) -> Iterator[RequestOutput]:
        """Decode one request on a new core, and yield whenever it gets new tokens."""
        with closing(self.new_core(options)) as core:
            core.add_request(request)
            while not request.finish_reason:
                yield from core.step()

    def _new_executor(self, proposer: Proposer | None, options: DecodingConfig) -> Executor:
        eager = EagerExecutor(self.target, proposer, self.collected_aux_layers)
        if self._graphs is None:
            return eager
        return CudaGraphExecutor(self._graphs, eager, uses_lookup=options.suffix)

    def _new_replica(self, arguments: CoreArguments) -> Replica:
        return Replica(self.new_local_core(*arguments), self.setup.chat)

    def _new_graph_cache(self) -> GraphCache | None:
        """None if every step is to run eagerly."""
        config = self.setup.engine_config
        required = config.graphs == "on" or config.compile
        if config.graphs == "off":
            if required:
                raise ForedraftError("--compile applies to what --graphs off turns off; drop one")
            return None
        if not required and self.target.kernels.device.type != "cuda":
            return None

        reason = self._why_no_graphs()
        if reason and required:
            raise ForedraftError(f"there are no graphs, as {reason}; drop --graphs and --compile")
        if reason:
            log.info("No CUDA graphs, since %s.", reason)
            return None
        assert isinstance(self.target, NativeTarget)
        compiles = config.compile and not self.target.kernels.fused
        if config.compile and not compiles:
            log.info("--compile does nothing, since the Triton kernels are fused already.")
        return GraphCache(self.target, self.kv_manager, compiles)

    def _why_no_graphs(self) -> str | None:
        if self.setup.parallel_dims.tensor_parallel.size > 1:
            return "the target is split over ranks"
        if not isinstance(self.target, NativeTarget):
            return "the target is not on the dense tier"
        if not self.target.has_fixed_step:
            return "the target has recurrent layers"
        if self.target.kernels.exact:
            return "the native kernels replay passes already"
        if self.drafter and not self.drafter.fixed:
            return "this kind of drafter has no fixed step"
        return None


def _load_models(setup: Setup) -> tuple[Target, Drafter | None]:
    """In a tensor-parallel group, only the first rank has the drafter, and it drives the others."""
    group = setup.parallel_dims.tensor_parallel
    saved = setup.saved
    setup.saved = None  # it may hold large tensors, which must not outlive loading
    target = setup.source.load(group)
    if not group.is_first_rank:
        return target, None
    drafter = saved.load(target) if saved else None
    if group.size > 1:
        return TensorParallelDriver(target, group), drafter
    return target, drafter
