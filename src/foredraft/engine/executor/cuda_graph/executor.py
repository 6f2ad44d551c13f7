"""The CUDA-graph executor: it pads a batch to fixed shapes, replays a graph, and reads the result.

In the shapes here, N is the number of requests, B is N padded to a bucket, and D the tree's depth.
"""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.core.sampling import noise_keys
from foredraft.core.span import HiddenStates
from foredraft.engine.executor import ExecutionResult, ScheduledBatch
from foredraft.engine.executor.cuda_graph.graph_cache import GraphCache
from foredraft.engine.executor.cuda_graph.size_policy import PLAIN
from foredraft.engine.executor.cuda_graph.step import FixedStep, SamplingMode
from foredraft.engine.executor.eager import EagerExecutor
from foredraft.engine.request import Pass, Request
from foredraft.engine.spec.adaptive_tree import AdaptiveTreePolicy
from foredraft.engine.spec.fixed_trees import BatchSizeSchedule, TreeSize
from foredraft.engine.spec.proposer import TreePolicy
from foredraft.kernels.operands import BLOCK, Pages
from foredraft.methods.base import Drafter

_Array = NDArray[Any]

# The most that a parallel drafter writes to its KV cache past the text, whatever the tree's size.
_MAX_PARALLEL_DRAFT_LENGTH = 32
_MIN_TABLE_BLOCKS = 8  # so that all short texts share one graph
# A tree is cut to the drafter's greatest depth, but to no less than this: the lookup goes deeper.
_LOOKUP_DEPTH = 8


def bucket(size: int, least: int = 1) -> int:
    """Round up to one of 1, 2, 3, 4, 6, 8, 12 and so on, so that padding is a third at most."""
    size = max(size, least)
    unit = 1 << max(0, (size - 1).bit_length() - 2)
    return math.ceil(size / unit) * unit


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

    def execute(self, batch: ScheduledBatch) -> ExecutionResult:
        if not batch.decodes or not self._supports(batch.decodes):
            return self._eager.execute(batch)
        start = perf_counter()
        new_tokens = self._decode(batch.decodes)
        if batch.prefills:
            prefilled = self._eager.execute(ScheduledBatch(decodes=[], prefills=batch.prefills))
            new_tokens |= prefilled.new_tokens
        return ExecutionResult(new_tokens, len(batch.decodes), perf_counter() - start)

    def _supports(self, requests: Sequence[Request]) -> bool:
        for request in requests:
            # These need the logits of each accepted node on the host.
            if request.penalties or request.relaxed or request.top_logprobs is not None:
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

    def _decode(self, requests: Sequence[Request]) -> dict[Request, list[int]]:
        """Run one step for the requests, and return their new tokens."""
        start = perf_counter()
        batch_size = bucket(len(requests))
        policy = self._tree_policy(len(requests))
        adaptive = isinstance(policy, AdaptiveTreePolicy)
        # The adaptive policy grows trees on the host, so here the size policy stands in for it.
        size = self._size_policy.choose(batch_size) if adaptive else self._fixed_size(policy)

        results, states = self._run_graph(requests, batch_size, size)
        new_tokens = {
            request: _emit_result(request, result)
            for request, result in zip(requests, results, strict=False)  # padding comes last
        }
        if adaptive:
            mean_tokens = sum(result[0] for result in results) / batch_size
            self._size_policy.learn(batch_size, size, mean_tokens, perf_counter() - start)
        for index, request in enumerate(requests):
            first = index * (size.depth + 1)
            self._eager.advance(request, states[first : first + len(new_tokens[request])])
        return new_tokens

    def _fixed_size(self, policy: TreePolicy | None) -> TreeSize:
        size: TreeSize = getattr(policy, "size", PLAIN)
        drafter = self._drafter_for(size)
        if drafter and drafter.max_depth:
            max_depth = max(drafter.max_depth, _LOOKUP_DEPTH)
            return size._replace(depth=min(size.depth, max_depth))
        return size

    def _drafter_for(self, size: TreeSize) -> Drafter | None:
        return self.proposer.drafter if self.proposer and size.nodes else None

    def _run_graph(
        self, requests: Sequence[Request], batch_size: int, size: TreeSize
    ) -> tuple[list[list[int]], HiddenStates]:
        """The outputs of `FixedStep`: B results, and B * (D + 1) tokens' hidden states."""
        drafter = self._drafter_for(size)
        pending_states = None
        num_pending = np.ones(len(requests), int)
        if self.proposer:
            self.proposer.policy.drafter_idle = size.nodes == 0
            self.proposer.limit_backlog(requests)
            if drafter:  # the graph begins by giving the drafter what the last step accepted
                by_request = self.proposer.take_pending_states(requests, size.depth + 1)
                num_pending = np.array([len(states) for states in by_request])
                pending_states = HiddenStates.join(by_request)

        pages, num_blocks = self._reserve_blocks(requests, size, drafter)
        # Padding repeats the first request's inputs, but has the padding slot's block table.
        padded = list(range(len(requests))) + [0] * (batch_size - len(requests))
        inputs = [array[padded] for array in self._request_inputs(requests, size, num_pending)]
        inputs.append(self._block_tables(pages[0], requests, batch_size, num_blocks))
        # A drafter with no KV cache gets the target's tables, and ignores them.
        inputs.append(self._block_tables(pages[-1], requests, batch_size, num_blocks))
        pending_indices = _pending_indices(num_pending, size.depth + 1)[padded].ravel()

        aux_layers = self.proposer.aux_layers if self.proposer else ()
        sampling = _sampling_mode(requests)
        step = FixedStep(self._graphs.target, drafter, aux_layers, size, sampling, pages)
        graph = self._graphs.get(step, inputs)
        return graph(inputs, pending_states, pending_indices)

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
                drafter_tokens = _MAX_PARALLEL_DRAFT_LENGTH
        lookahead = max(size.depth + 1, size.nodes + 1, drafter_tokens)
        tokens_by_slot = {self._graphs.padding_slot: 1}
        for request in requests:
            tokens_by_slot[request.slot] = request.num_computed_tokens + lookahead
        pages = [cache.pages(tokens_by_slot.items()) for cache in caches]
        most_blocks = math.ceil(max(tokens_by_slot.values()) / BLOCK)
        return pages, bucket(most_blocks, least=_MIN_TABLE_BLOCKS)

    def _block_tables(
        self, pages: Pages, requests: Sequence[Request], batch_size: int, num_blocks: int
    ) -> _Array:
        """[B, num_blocks], padded with the padding slot's block."""
        padding_block = pages.tables[self._graphs.padding_slot, 0]
        tables = np.full((batch_size, num_blocks), padding_block)
        own = pages.tables[[request.slot for request in requests], :num_blocks]
        tables[: own.shape[0], : own.shape[1]] = own
        return tables

    def _request_inputs(
        self, requests: Sequence[Request], size: TreeSize, num_pending: _Array
    ) -> list[_Array]:
        """The fields of `StepInputs` before the block tables, in its order, for N requests."""
        depth = size.depth
        next_tokens = np.zeros((len(requests), depth + 1), int)  # of the pending hidden states
        keys = np.zeros((len(requests), depth + 1, 2), int)
        for index, request in enumerate(requests):
            count = num_pending[index]
            next_tokens[index, :count] = request.tokens[-count:]
            if not request.sampler.greedy:
                positions = range(len(request.tokens), len(request.tokens) + depth + 1)
                keys[index] = [noise_keys(request.sampler.seed, position) for position in positions]
        lookup_tokens, lookup_path_probs = self._lookup_chains(requests, depth)

        vocabulary = self._graphs.target.spec.vocabulary
        samplers = [request.sampler for request in requests]
        return [
            np.array([request.num_computed_tokens for request in requests]),
            np.array([request.tokens[-1] for request in requests]),
            np.array([request.max_draft_depth for request in requests]),
            num_pending,
            next_tokens,
            lookup_tokens,
            lookup_path_probs,
            keys,
            np.array([0 if sampler.greedy else sampler.temperature for sampler in samplers], float),
            np.array([min(sampler.top_k or vocabulary, vocabulary) for sampler in samplers]),
            np.array([sampler.top_p for sampler in samplers], float),
        ]

    def _lookup_chains(self, requests: Sequence[Request], depth: int) -> tuple[_Array, _Array]:
        """The lookup runs on the host. Its tokens and path probabilities, each [N, D], 0-padded."""
        tokens = np.zeros((len(requests), depth), int)
        path_probs = np.zeros((len(requests), depth))
        if self.proposer:
            for index, chain in enumerate(self.proposer.lookup_chains(requests, depth)):
                tokens[index, : len(chain)] = [node.token for node in chain]
                path_probs[index, : len(chain)] = np.cumprod([node.prob for node in chain])
        return tokens, path_probs


def _pending_indices(counts: _Array, width: int) -> _Array:
    """[N, width]: indices into the joined pending states. Each request's last is repeated."""
    starts = counts.cumsum() - counts
    offsets = np.minimum(np.arange(width), counts[:, None] - 1)
    indices: _Array = starts[:, None] + offsets
    return indices


def _emit_result(request: Request, result: Sequence[int]) -> list[int]:
    """Emit the tokens that the graph accepted, up to one that ends the request, and return them."""
    num_tokens, tree_depth, num_draft_tokens, *tokens = result
    num_accepted = num_tokens - 1  # the last one is the bonus token
    emitted = []
    for index, token in enumerate(tokens[:num_tokens]):
        request.emit(token, from_draft=index < num_accepted)
        emitted.append(token)
        if request.finish_reason:
            break
    request.passes.append(Pass(tree_depth, min(len(emitted), num_accepted), num_draft_tokens))
    return emitted


def _sampling_mode(requests: Sequence[Request]) -> SamplingMode:
    """The cheapest mode that serves all the requests."""
    sampled = [request.sampler for request in requests if not request.sampler.greedy]
    if any(sampler.top_k or sampler.top_p < 1 for sampler in sampled):
        return "filtered"
    return "sampled" if sampled else "greedy"
