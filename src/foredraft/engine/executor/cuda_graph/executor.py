"""The host's side of fixed steps: buckets, padding, and handing the results to the requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
import torch

from foredraft.core.sampling import noise_keys
from foredraft.core.span import HiddenStates
from foredraft.engine.executor import ExecutionResult, ScheduledBatch
from foredraft.engine.executor.cuda_graph.graph import StepGraph
from foredraft.engine.executor.cuda_graph.size_policy import PLAIN, GraphSizePolicy
from foredraft.engine.executor.cuda_graph.step import FixedStep, SamplingMode
from foredraft.engine.executor.eager import EagerExecutor
from foredraft.engine.request import Pass, Request
from foredraft.engine.spec.adaptive_tree import AdaptiveTreePolicy
from foredraft.engine.spec.fixed_trees import BatchSizeSchedule, TreeSize
from foredraft.engine.spec.proposer import TreePolicy
from foredraft.kernels.operands import BLOCK
from foredraft.methods.base import Drafter
from foredraft.targets.native.decoder import NativeTarget

_LONGEST_BLOCK = 32  # of a drafter that writes a block of its own past the text


def bucket(size: int, least: int = 1) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12 and so on, so that padding is a third at most."""
    size = max(size, least)
    unit = 1 << max(0, (size - 1).bit_length() - 2)
    return -(-size // unit) * unit


@dataclass
class Graphs:
    """Those of one target and drafter, captured as they are first needed."""

    target: NativeTarget
    drafter: Drafter | None
    compiles: bool
    padding_slot: int  # its one block takes all that a batch's padding writes
    size_policies: dict[bool, GraphSizePolicy] = field(
        default_factory=dict
    )  # with a lookup and without
    _captured: dict[tuple[Any, ...], StepGraph] = field(default_factory=dict)
    _storage: tuple[int, ...] = ()
    _pool: Any = None

    def get(self, step: FixedStep, inputs: list[Any]) -> StepGraph:
        storage = tuple(len(x) for p in step.pages for x in (p.keys[0, 0], p.rope))
        if storage[: len(self._storage)] != self._storage[: len(storage)]:  # a cache has grown
            self._captured, self._storage, self._pool = {}, (), None
        self._storage = max(storage, self._storage, key=len)
        if self._pool is None and self.target.kernels.device.type == "cuda":
            self._pool = torch.cuda.graph_pool_handle()
        key = step.size, step.sampling, step.aux_layers, step.drafter is None, inputs[-1].shape
        if key not in self._captured:
            self._captured[key] = StepGraph(step, inputs, self.compiles, self._pool)
        return self._captured[key]


class CudaGraphExecutor:
    def __init__(self, graphs: Graphs, eager: EagerExecutor, *, uses_lookup: bool) -> None:
        self._graphs, self._proposer, self._eager = graphs, eager.proposer, eager
        self._size_policy = graphs.size_policies.setdefault(uses_lookup, GraphSizePolicy())

    def execute(self, batch: ScheduledBatch) -> ExecutionResult:
        if not batch.decodes or not self.takes(batch.decodes):
            return self._eager.execute(batch)
        start = perf_counter()
        new_tokens = {}
        for request, states in zip(batch.decodes, self.decode(batch.decodes), strict=True):
            self._eager.advance(request, states)
            new_tokens[request] = request.tokens[-len(states) :]
        if batch.prefills:
            new_tokens |= self._eager.execute(ScheduledBatch([], batch.prefills)).new_tokens
        return ExecutionResult(new_tokens, len(batch.decodes), perf_counter() - start)

    def takes(self, requests: Sequence[Request]) -> bool:
        """The others need each walked node's logits on the host, or a static tree."""
        policy = self._policy(len(requests))
        shaped = policy is None or isinstance(policy, AdaptiveTreePolicy) or hasattr(policy, "size")
        needy = (r.penalties or r.relaxed or r.top_logprobs is not None for r in requests)
        return shaped and not any(needy)

    def decode(self, requests: Sequence[Request]) -> list[HiddenStates]:
        start, batch, proposer = perf_counter(), bucket(len(requests)), self._proposer
        policy = self._policy(len(requests))
        planned = isinstance(policy, AdaptiveTreePolicy)
        size = self._size_policy.choose(batch) if planned else getattr(policy, "size", PLAIN)
        drafter = proposer.drafter if proposer and size.nodes else None
        if drafter and drafter.max_depth and not planned:
            size = size._replace(depth=min(size.depth, max(drafter.max_depth, 8)))
        rows, unheard = size.depth + 1, None
        if proposer:
            proposer.policy.drafter_idle = not size.nodes
            proposer.limit_backlog(requests)
            unheard = proposer.take_pending_states(requests, rows) if drafter else None

        padded = [*range(len(requests)), *[0] * (batch - len(requests))]
        counts = np.array([len(each) for each in unheard] if unheard else [1] * len(requests))
        caches = [*self._graphs.target.caches, *(drafter.caches if drafter else ())]
        parallel = drafter and drafter.parallel
        ahead = max(rows, 1 + size.nodes, _LONGEST_BLOCK if parallel else size.depth * size.width)
        spare = self._graphs.padding_slot
        wanted = [
            (spare, 1),
            *((request.slot, request.num_computed_tokens + ahead) for request in requests),
        ]
        pages = [cache.pages(wanted) for cache in caches]
        blocks = bucket(-(-max(entries for _, entries in wanted) // BLOCK), least=8)
        inputs = [each[padded] for each in self._inputs(requests, size, counts)]
        for each in (pages[0], pages[-1]):
            inputs.append(np.full((batch, blocks), each.tables[spare, 0]))
            own = each.tables[[request.slot for request in requests], :blocks]
            inputs[-1][: len(own), : own.shape[1]] = own
        aux_layers = proposer.aux_layers if proposer else ()
        step = FixedStep(self._graphs.target, drafter, aux_layers, size, _sampling(requests), pages)
        picked = (counts.cumsum() - counts)[:, None] + np.minimum(
            np.arange(rows), counts[:, None] - 1
        )
        joined = HiddenStates.join(unheard) if unheard else None
        results, features = self._graphs.get(step, inputs)(inputs, joined, picked[padded].ravel())

        committed = []
        for at, request in enumerate(requests):
            count, depth, guesses, *tokens = results[at]
            emitted = 0
            while emitted < count and not request.finish_reason:
                request.emit(tokens[emitted], from_draft=emitted < count - 1)
                emitted += 1
            request.passes.append(Pass(depth, min(emitted, count - 1), guesses))
            committed.append(features[at * rows : at * rows + emitted])
        if planned:
            mean = sum(result[0] for result in results) / batch
            self._size_policy.learn(batch, size, mean, perf_counter() - start)
        return committed

    def _policy(self, batch: int) -> TreePolicy | None:
        policy = self._proposer.policy if self._proposer else None
        return policy.at(batch) if isinstance(policy, BatchSizeSchedule) else policy

    def _inputs(self, requests: Sequence[Request], size: TreeSize, counts: Any) -> list[Any]:
        """The fields of `StepInputs` before the tables."""
        batch, depth, vocabulary = len(requests), size.depth, self._graphs.target.spec.vocabulary
        next_tokens, branch = (np.zeros((batch, n), int) for n in (depth + 1, depth))
        reach, keys = np.zeros((batch, depth)), np.zeros((batch, depth + 1, 2), int)
        chains = self._proposer.lookup_chains(requests, depth) if self._proposer else [[]] * batch
        for at, (request, chain) in enumerate(zip(requests, chains, strict=True)):
            next_tokens[at, : counts[at]] = request.tokens[-counts[at] :]
            branch[at, : len(chain)] = [guess.token for guess in chain]
            reach[at, : len(chain)] = np.cumprod([guess.prob for guess in chain])
            if not request.sampler.greedy:
                first = len(request.tokens)
                keys[at] = [noise_keys(request.sampler.seed, first + n) for n in range(depth + 1)]
        samplers = [request.sampler for request in requests]
        return [
            *np.array(
                [(r.num_computed_tokens, r.tokens[-1], r.max_draft_depth) for r in requests]
            ).T,
            *(counts, next_tokens, branch, reach, keys),
            np.array([0.0 if s.greedy else s.temperature for s in samplers], float),
            np.array([min(s.top_k or vocabulary, vocabulary) for s in samplers]),
            np.array([s.top_p for s in samplers], float),
        ]


def _sampling(requests: Sequence[Request]) -> SamplingMode:
    sampled = [request.sampler for request in requests if not request.sampler.greedy]
    if any(sampler.top_k or sampler.top_p < 1 for sampler in sampled):
        return "filtered"
    return "sampled" if sampled else "greedy"
