"""The engine core: continuous batching, in which requests join and leave at every step."""

from collections.abc import Iterable
from typing import Self

import torch

from foredraft.engine.executor import Executor
from foredraft.engine.executor.cuda_graph.executor import CudaGraphExecutor
from foredraft.engine.executor.cuda_graph.graph_cache import GraphCache
from foredraft.engine.executor.eager import EagerExecutor
from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.engine.request import Request, RequestOutput
from foredraft.engine.scheduler import Scheduler, SchedulerStats
from foredraft.targets.interface import Target
from foredraft.targets.native.decoder import NativeTarget


class EngineCore:
    """Decodes the requests that it is given, one target pass at a time.

    `Runner.new_core` builds one from a user's options. Several cores may share the same models and
    KV cache, so close each one to free its part.
    """

    def __init__(
        self, scheduler: Scheduler, executor: Executor, own_graphs: GraphCache | None = None
    ) -> None:
        """`own_graphs` are graphs that no other core shares, and so are closed with this one."""
        self.scheduler = scheduler
        self.executor = executor
        self._own_graphs = own_graphs

    @classmethod
    def without_drafter(
        cls,
        target: Target,
        batch_size: int,
        *,
        aux_layers: tuple[int, ...] = (),
        prefix_caching: bool = True,
        kv_manager: KVCacheManager | None = None,
        graphs: bool = False,
    ) -> Self:
        """A core for plain decoding, as used to generate training data.

        Requests that collect hidden states get those of `aux_layers`. Pass the target's
        `kv_manager` if it has one already. With `graphs`, our own decoder on one rank and on the
        Triton kernels decodes with CUDA graphs, which last as long as the core.
        """
        kv_manager = kv_manager or KVCacheManager(target)
        scheduler = Scheduler(
            target, kv_manager, batch_size=batch_size, prefix_caching=prefix_caching
        )
        eager = EagerExecutor(target, aux_layers=aux_layers)
        wants_graphs = graphs and target.kernels.fused
        if wants_graphs and isinstance(target, NativeTarget) and target.has_fixed_step:
            cache = GraphCache(target, kv_manager, compiles=False)
            return cls(scheduler, CudaGraphExecutor(cache, eager, uses_lookup=False), cache)
        return cls(scheduler, eager)

    def add_request(self, request: Request) -> None:
        """Queue a request. Later steps append its new tokens to it."""
        self.scheduler.add_request(request)

    def abort(self, request: Request) -> None:
        """Drop a waiting or running request. Any other is ignored."""
        self.scheduler.abort(request)

    @torch.inference_mode()
    def step(self) -> list[RequestOutput]:
        """Run one batch, and return an output for each request that got new tokens."""
        batch = self.scheduler.schedule()  # preemption, admission, prefix caching, chunked prefill
        result = self.executor.execute(batch)  # draft, verify, accept, commit
        return self.scheduler.finish(batch, result)

    @property
    def stats(self) -> SchedulerStats:
        return self.scheduler.stats

    def close(self) -> None:
        """Drop every request, and free the KV cache that they and the cached prefixes hold."""
        self.scheduler.close()
        if self._own_graphs is not None:
            self._own_graphs.close()
            self._own_graphs = None


def run_to_completion(core: EngineCore, requests: Iterable[Request]) -> None:
    """Add the requests, and step until the core has none left."""
    for request in requests:
        core.add_request(request)
    while core.stats.num_unfinished:
        core.step()
