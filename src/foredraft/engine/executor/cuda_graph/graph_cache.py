"""The captured CUDA graphs of one engine."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch

from foredraft.engine.executor.cuda_graph.graph import StepGraph
from foredraft.engine.executor.cuda_graph.inputs import Array, StepInputs
from foredraft.engine.executor.cuda_graph.size_policy import GraphSizePolicy
from foredraft.engine.executor.cuda_graph.step import FixedStep
from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.kernels.operands import BLOCK
from foredraft.methods.base import Drafter
from foredraft.targets.native.decoder import NativeTarget


class GraphCache:
    """The graphs of one target and drafter, each captured when it is first needed.

    All of an engine's cores share it, so nothing is captured or timed twice.
    """

    def __init__(self, target: NativeTarget, kv_manager: KVCacheManager, compiles: bool) -> None:
        self.target = target
        self.kv_manager = kv_manager
        self.compiles = compiles
        # Its one block takes all that a batch's padding writes.
        self.padding_slot = kv_manager.allocate_slot()
        # Keyed by whether the lookup is used, which changes the best tree size.
        self.size_policies: dict[bool, GraphSizePolicy] = defaultdict(GraphSizePolicy)
        # Drafting on the host has other costs, and a grammar gives other acceptance.
        self.host_size_policy = GraphSizePolicy()
        self._captured: dict[Hashable, StepGraph] = {}
        self._storage_sizes: tuple[int, ...] = ()
        self._memory_pool: Any = None  # shared by the graphs

    def __len__(self) -> int:
        return len(self._captured)

    def get(self, step: FixedStep, inputs: StepInputs[Array]) -> StepGraph:
        """The graph that runs this step on inputs of these shapes."""
        self._drop_graphs_if_caches_grew(step)
        if self._memory_pool is None and self.target.kernels.device.type == "cuda":
            self._memory_pool = torch.cuda.graph_pool_handle()
        table_width = len(inputs.tables)
        if self.target.kernels.fused:  # a wide table costs nothing, so one graph fits every context
            table_width = max(table_width, len(step.pages[0].rope) // BLOCK)
        kind = (step.size, step.sampling, step.calibrates, step.aux_layers, step.drafter is None)
        # These shapes have the batch size too.
        shapes = (inputs.penalty_ids.shape, inputs.masks.shape, inputs.logit_gaps.shape)
        key = (kind, shapes, table_width)
        if key not in self._captured:
            graph = StepGraph(step, inputs, table_width, self.compiles, self._memory_pool)
            self._captured[key] = graph
        return self._captured[key]

    def change_drafter(self, drafter: Drafter | None) -> None:
        """Forget the graphs, which hold the old drafter's weights, and the sizes that suited it."""
        self._drop_graphs()
        self.size_policies.clear()
        self.host_size_policy = GraphSizePolicy()
        for cache in drafter.caches if drafter else ():
            cache.pages([(self.padding_slot, 1)])  # before requests can take every block

    def close(self) -> None:
        """Free the graphs' memory, and the padding's block of the KV cache."""
        self._drop_graphs()
        self.kv_manager.free_slot(self.padding_slot)

    def _drop_graphs(self) -> None:
        self._captured = {}
        self._storage_sizes = ()
        self._memory_pool = None

    def _drop_graphs_if_caches_grew(self, step: FixedStep) -> None:
        """A graph holds the addresses of the KV caches and RoPE tables, which move as they grow."""
        sizes: tuple[int, ...] = ()
        for pages in step.pages:
            sizes += (pages.keys.shape[2], len(pages.rope))
        # A step that does not draft lists only the target's, which come first.
        pairs = zip(sizes, self._storage_sizes, strict=False)
        if any(now != before for now, before in pairs):
            self._drop_graphs()
        if len(sizes) >= len(self._storage_sizes):
            self._storage_sizes = sizes
