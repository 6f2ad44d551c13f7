"""The captured CUDA graphs of one engine."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from foredraft.engine.executor.cuda_graph.graph import StepGraph
from foredraft.engine.executor.cuda_graph.size_policy import GraphSizePolicy
from foredraft.engine.executor.cuda_graph.step import FixedStep
from foredraft.methods.base import Drafter
from foredraft.targets.native.decoder import NativeTarget


class GraphCache:
    """The graphs of one target and drafter, each captured when it is first needed.

    All of an engine's cores share it, so nothing is captured or timed twice.
    """

    def __init__(
        self, target: NativeTarget, drafter: Drafter | None, compiles: bool, padding_slot: int
    ) -> None:
        self.target = target
        self.drafter = drafter
        self.padding_slot = padding_slot  # its one block takes all that a batch's padding writes
        # Keyed by whether the lookup is used, which changes the best tree size.
        self.size_policies: dict[bool, GraphSizePolicy] = defaultdict(GraphSizePolicy)
        self._compiles = compiles
        self._captured: dict[Hashable, StepGraph] = {}
        self._storage_sizes: tuple[int, ...] = ()
        self._memory_pool: Any = None  # shared by the graphs

    def get(self, step: FixedStep, inputs: Sequence[NDArray[Any]]) -> StepGraph:
        """The graph that runs this step on inputs of these shapes."""
        self._drop_graphs_if_caches_grew(step)
        if self._memory_pool is None and self.target.kernels.device.type == "cuda":
            self._memory_pool = torch.cuda.graph_pool_handle()
        table_shape = inputs[-1].shape  # [batch size, blocks]
        key = (step.size, step.sampling, step.aux_layers, step.drafter is None, table_shape)
        if key not in self._captured:
            self._captured[key] = StepGraph(step, inputs, self._compiles, self._memory_pool)
        return self._captured[key]

    def _drop_graphs_if_caches_grew(self, step: FixedStep) -> None:
        """A graph holds the addresses of the KV caches and RoPE tables, which move as they grow."""
        sizes: tuple[int, ...] = ()
        for pages in step.pages:
            sizes += (pages.keys.shape[2], len(pages.rope))
        # A step that does not draft lists only the target's, which come first.
        pairs = zip(sizes, self._storage_sizes, strict=False)
        if any(now != before for now, before in pairs):
            self._captured = {}
            self._storage_sizes = ()
            self._memory_pool = None
        if len(sizes) >= len(self._storage_sizes):
            self._storage_sizes = sizes
