"""The CUDA-graph executor: it pads a batch to fixed shapes, replays a graph, and reads the result.

It starts a batch's next step as soon as the tokens of one are known. So the device is at work while
the host calibrates, streams the text, takes in new requests and schedules.

A grammar runs on the host, and a node's mask depends on the draft tokens above it. So for a batch
with a constrained request, the host drafts, and the graph gets the trees with their nodes' masks.
"""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple, get_args

from torch import Tensor

from foredraft.core.span import HiddenStates
from foredraft.core.tree import Tree
from foredraft.engine.executor import ExecutionResult, ScheduledBatch
from foredraft.engine.executor.cuda_graph.graph_cache import GraphCache
from foredraft.engine.executor.cuda_graph.inputs import (
    Draft,
    SamplingMode,
    block_tables,
    gather_inputs,
    sampling_mode,
)
from foredraft.engine.executor.cuda_graph.results import StepResult
from foredraft.engine.executor.cuda_graph.size_policy import PLAIN, GraphSizePolicy, first_sizes
from foredraft.engine.executor.cuda_graph.step import FixedStep
from foredraft.engine.executor.eager import EagerExecutor
from foredraft.engine.request import Request
from foredraft.engine.spec.adaptive_tree import AdaptiveTreePolicy
from foredraft.engine.spec.fixed_trees import BatchSizeSchedule, DynamicTree, TreeSize
from foredraft.engine.spec.proposer import TreePolicy
from foredraft.kernels.operands import BLOCK, Pages
from foredraft.kernels.torch_ops import FusionLost
from foredraft.methods.base import Drafter

# A parallel drafter writes a whole block past the text, whatever the tree's size. It gets this many
# entries, or more if it drafts deeper.
_PARALLEL_DRAFT_LENGTH = 32
_MIN_TABLE_BLOCKS = 8  # so that all short texts share one graph
# A tree is cut to the drafter's greatest depth, but to no less than this: the lookup goes deeper.
_LOOKUP_DEPTH = 8
_MAX_COMMON_BATCH = 8


def bucket(size: int, least: int = 1) -> int:
    """Round up to one of 1, 2, 3, 4, 6, 8, 12 and so on, so that padding is a third at most."""
    size = max(size, least)
    unit = 1 << max(0, (size - 1).bit_length() - 2)
    return math.ceil(size / unit) * unit


class _Launch(NamedTuple):
    """A step that the device has been given. B is its batch size with the padding."""

    text_lengths: dict[Request, int]  # its requests in order, each with its tokens before the step
    drafts: list[Draft]
    step: FixedStep
    results: Tensor  # [B, any]
    hidden_states: HiddenStates  # [B * (depth + 1)]
    size_policy: GraphSizePolicy | None = None  # that chose the tree's size, and is to learn
    start: float = 0.0


class CudaGraphExecutor:
    """An `Executor` that drafts, verifies, accepts and commits on the device, in one graph.

    `FixedStep` is what the graph runs. Prefill, and any batch that fixed shapes cannot express,
    go to the eager executor.
    """

    def __init__(self, graphs: GraphCache, eager: EagerExecutor, *, uses_lookup: bool) -> None:
        self.proposer = eager.proposer
        self._graphs = graphs
        self._eager = eager
        self._size_policy = graphs.size_policies[uses_lookup]
        self._ahead: _Launch | None = None  # the step that was started before it was scheduled
        self._last_return = 0.0

    def execute(self, batch: ScheduledBatch) -> ExecutionResult:
        if not batch.decodes:
            return self._eager.execute(batch)
        launch, requests = self._take_step_ahead(batch.decodes)
        # The device has been at work on a step ahead since the last call, so that time counts too.
        start = self._last_return if launch else perf_counter()
        if launch is None:
            if not self._supports(batch.decodes):
                return self._eager.execute(batch)
            launch = self._launch(batch.decodes)
            requests = batch.decodes

        results = self._read(launch, requests)
        new_tokens = self._emit(launch, results)
        if batch.prefills:
            prefilled = self._eager.execute(ScheduledBatch(decodes=[], prefills=batch.prefills))
            new_tokens |= prefilled.new_tokens
        else:  # after a prefill, the next step may have requests that only the scheduler knows
            self._launch_ahead([request for request in batch.decodes if not request.finish_reason])
        self._calibrate(launch, results)
        self._last_return = perf_counter()
        return ExecutionResult(new_tokens, len(batch.decodes), self._last_return - start)

    def capture_common_graphs(self, max_requests: int) -> None:
        """Capture what small batches use first, by running steps that are all padding."""
        for num_requests in range(1, min(max_requests, _MAX_COMMON_BATCH) + 1):
            policy = self._tree_policy(num_requests)
            batch_size = bucket(num_requests)
            if isinstance(policy, AdaptiveTreePolicy):
                sizes = first_sizes(batch_size)
            else:
                sizes = [self._fixed_size(policy)]
            for size in sizes:
                for sampling in get_args(SamplingMode):
                    self._run_graph([], batch_size, size, sampling)

    def _take_step_ahead(self, decodes: Sequence[Request]) -> tuple[_Launch | None, list[Request]]:
        """The step that is under way, and those of `decodes` that it is for. Others sit it out.

        For a request that has been aborted or preempted since, it wrote only scratch entries.
        """
        launch = self._ahead
        self._ahead = None
        if launch is None:
            return None, []
        requests = [each for each in decodes if launch.text_lengths.get(each) == len(each.tokens)]
        return (launch if requests else None), requests

    def _launch_ahead(self, requests: Sequence[Request]) -> None:
        """Start the next step, unless the scheduler must first make room for it."""
        lookahead = self.proposer.num_lookahead_tokens if self.proposer else 0
        demand = {request.slot: len(request.tokens) + lookahead for request in requests}
        if requests and self._supports(requests) and self._graphs.kv_manager.can_fit(demand):
            self._ahead = self._launch(requests)

    def _supports(self, requests: Sequence[Request]) -> bool:
        for request in requests:
            # These need the logits of each accepted node on the host.
            if request.relaxed or request.top_logprobs is not None:
                return False
        policy = self._tree_policy(len(requests))
        # A static tree is the one policy that no `TreeSize` describes.
        return policy is None or isinstance(policy, AdaptiveTreePolicy) or hasattr(policy, "size")

    def _tree_policy(self, num_requests: int) -> TreePolicy | None:
        """None for plain decoding."""
        if self.proposer is None:
            return None
        if isinstance(self.proposer.policy, BatchSizeSchedule):
            return self.proposer.policy.at(num_requests)
        return self.proposer.policy

    def _fixed_size(self, policy: TreePolicy | None) -> TreeSize:
        size: TreeSize = getattr(policy, "size", PLAIN)
        drafter = self._drafter_for(size)
        if drafter and drafter.max_depth:
            max_depth = max(drafter.max_depth, _LOOKUP_DEPTH)
            return size._replace(depth=min(size.depth, max_depth))
        return size

    def _drafter_for(self, size: TreeSize) -> Drafter | None:
        return self.proposer.drafter if self.proposer and size.nodes else None

    def _launch(self, requests: Sequence[Request]) -> _Launch:
        batch_size = bucket(len(requests))
        policy = self._tree_policy(len(requests))
        if not any(request.may_draft for request in requests):
            policy = None
        is_constrained = any(request.constraint for request in requests)
        size_policy = None
        if isinstance(policy, AdaptiveTreePolicy):
            # It gives each step a tree of any size, so here a size policy stands in for it.
            size_policy = self._graphs.host_size_policy if is_constrained else self._size_policy
            size = size_policy.choose(batch_size)
            policy = DynamicTree(*size)
        elif is_constrained:
            size = getattr(policy, "size", PLAIN)
        else:
            size = self._fixed_size(policy)
        if self.proposer:
            self.proposer.policy.drafter_idle = size.nodes == 0
            self.proposer.limit_backlog(requests)

        start = perf_counter()
        trees = self._draft_on_host(requests, policy, size) if is_constrained else []
        launch = self._run_graph(requests, batch_size, size, sampling_mode(requests), trees)
        return launch._replace(size_policy=size_policy, start=start)

    def _draft_on_host(
        self, requests: Sequence[Request], policy: TreePolicy | None, size: TreeSize
    ) -> list[Tree]:
        if self.proposer and size.nodes:
            return self.proposer.propose(requests, policy=policy)
        return [Tree(request.tokens[-1:], [-1]) for request in requests]

    def _run_graph(
        self,
        requests: Sequence[Request],
        batch_size: int,
        size: TreeSize,
        sampling: SamplingMode,
        trees: Sequence[Tree] = (),
    ) -> _Launch:
        """The graph drafts, unless it is given `trees`."""
        target = self._graphs.target
        drafted_size = PLAIN if trees else size
        drafter = self._drafter_for(drafted_size)
        drafts, pending_states = self._prepare_drafts(requests, drafted_size)
        slots = [request.slot for request in requests]
        aux_layers = self._eager.aux_layers
        calibrates = bool(self.proposer and self.proposer.calibrates and drafted_size.nodes)

        def run() -> tuple[FixedStep, Tensor, HiddenStates]:
            pages, num_blocks = self._reserve_blocks(requests, size, drafter)
            tables = block_tables(pages, slots, self._graphs.padding_slot, batch_size, num_blocks)
            inputs = gather_inputs(
                requests, drafts, tables, size.depth, target.spec.vocabulary, trees, size.nodes
            )
            step = FixedStep(target, drafter, aux_layers, size, sampling, calibrates, pages)
            return step, *self._graphs.get(step, inputs)(inputs, pending_states)

        try:
            step, results, hidden_states = run()
        except FusionLost:  # it comes before the commit, so the second run writes the same
            step, results, hidden_states = run()
        text_lengths = {request: len(request.tokens) for request in requests}
        return _Launch(text_lengths, drafts, step, results, hidden_states)

    def _prepare_drafts(
        self, requests: Sequence[Request], size: TreeSize
    ) -> tuple[list[Draft], HiddenStates | None]:
        """Run the lookup, and take the hidden states that the graph is to give the drafter."""
        proposer = self.proposer
        if not (proposer and size.nodes and requests):
            return [Draft(num_pending=1, chain=(), calibrator=None)] * len(requests), None
        counts = [1] * len(requests)
        pending_states = None
        if proposer.drafter:
            by_request = proposer.take_pending_states(requests, size.depth + 1)
            counts = [len(states) for states in by_request]
            pending_states = HiddenStates.join(by_request)
        chains = proposer.lookup_chains(requests, size.depth)
        calibrators = [proposer.calibrator(request) for request in requests]
        return list(map(Draft, counts, chains, calibrators)), pending_states

    def _reserve_blocks(
        self, requests: Sequence[Request], size: TreeSize, drafter: Drafter | None
    ) -> tuple[list[Pages], int]:
        """Allocate all that the step may write, since a graph cannot.

        Returns the storage of each KV cache, the target's first, and the block tables' width.
        """
        caches = list(self._graphs.target.caches)
        drafter_tokens = size.depth * size.width
        if drafter:
            caches += drafter.caches
            if drafter.parallel:
                drafter_tokens = max(_PARALLEL_DRAFT_LENGTH, 1 + (drafter.max_depth or 0))
        lookahead = max(size.depth + 1, size.nodes + 1, drafter_tokens)
        tokens_by_slot = {self._graphs.padding_slot: 1}
        for request in requests:
            tokens_by_slot[request.slot] = request.num_computed_tokens + lookahead
        pages = [cache.pages(tokens_by_slot.items()) for cache in caches]
        most_blocks = math.ceil(max(1 + lookahead, *tokens_by_slot.values()) / BLOCK)
        if self._graphs.target.kernels.fused:
            return pages, most_blocks
        return pages, bucket(most_blocks, least=_MIN_TABLE_BLOCKS)

    def _read(self, launch: _Launch, requests: Sequence[Request]) -> dict[Request, StepResult]:
        """Wait for the step. This is its one transfer to the host."""
        rows = launch.results.cpu().numpy()
        size = launch.step.size
        results = {
            request: StepResult(row, size.depth)
            for request, row in zip(launch.text_lengths, rows, strict=False)  # padding comes last
        }
        if launch.size_policy:
            mean_tokens = sum(len(result.tokens) for result in results.values()) / len(results)
            launch.size_policy.learn(len(rows), size, mean_tokens, perf_counter() - launch.start)
        return {request: results[request] for request in requests}

    def _emit(
        self, launch: _Launch, results: dict[Request, StepResult]
    ) -> dict[Request, list[int]]:
        new_tokens = {}
        for index, request in enumerate(launch.text_lengths):
            if request in results:
                new_tokens[request] = results[request].emit(request)
                first = index * (launch.step.size.depth + 1)
                states = launch.hidden_states[first : first + len(new_tokens[request])]
                self._eager.advance(request, states)
        return new_tokens

    def _calibrate(self, launch: _Launch, results: dict[Request, StepResult]) -> None:
        if not launch.step.calibrates:
            return
        for request, draft in zip(launch.text_lengths, launch.drafts, strict=True):
            if request in results and draft.calibrator:
                results[request].calibrate(draft.calibrator, draft.chain)
