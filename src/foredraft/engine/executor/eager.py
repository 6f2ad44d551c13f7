"""The eager executor: trees are built on the host, and the whole batch is one target pass."""

from collections.abc import Iterable, Sequence
from time import perf_counter

from torch import Tensor

from foredraft.core.layout import causal_layout
from foredraft.core.span import HiddenStates
from foredraft.core.tree import Tree
from foredraft.engine.executor import ExecutionResult, PrefillChunk, ScheduledBatch
from foredraft.engine.executor.sampling import Draw, sample_rows
from foredraft.engine.request import Choice, Pass, Request, logprobs_of
from foredraft.engine.spec.acceptance import accept_path
from foredraft.engine.spec.proposer import Proposer
from foredraft.targets.interface import Target

_PROMPT_LOGIT_ROWS = 64  # at once, since a whole chunk's logits take hundreds of megabytes


class EagerExecutor:
    """An `Executor` for any batch, on any device and tier.

    The target's input has no padding: it is the nodes of each draft tree, and then the tokens of
    each prefill chunk, end to end.
    """

    def __init__(
        self, target: Target, proposer: Proposer | None = None, aux_layers: tuple[int, ...] = ()
    ) -> None:
        """The target returns the states of the proposer's aux layers, or with none, of these."""
        self.proposer = proposer
        self.aux_layers = proposer.aux_layers if proposer and proposer.aux_layers else aux_layers
        self._target = target

    def execute(self, batch: ScheduledBatch) -> ExecutionResult:
        if not batch.decodes and not batch.prefills:
            return ExecutionResult(new_tokens={}, num_decode_tokens=0, seconds=0.0)
        start = perf_counter()
        trees = self._draft(batch)
        num_tree_tokens = sum(len(tree.tokens) for tree in trees)
        states = self._forward(batch, trees)

        # Logits are needed at every tree node, and at the last token of a prefill that completes.
        prefill_ends = _completed_prefills(batch.prefills, offset=num_tree_tokens)
        logit_indices = [*range(num_tree_tokens), *prefill_ends.values()]
        new_tokens: dict[Request, list[int]] = {}
        if logit_indices:
            logits = self._target.logits(states.take(logit_indices).final)
            choices = self._choose(logits, batch.decodes, trees, prefill_ends)
            if self.proposer and batch.decodes:
                self.proposer.policy.after_verification()
            new_tokens = self._accept_and_commit(batch.decodes, trees, states, logits, choices)
            for index, request in enumerate(prefill_ends, start=num_tree_tokens):
                token = self._sample_after_prefill(request, logits[index], choices[index])
                new_tokens[request] = [token]
        if batch.prefills:
            self._commit_prefills(batch.prefills, states, offset=num_tree_tokens)
            # A chunk that samples nothing has not waited for the device yet.
            self._target.kernels.synchronize()
        return ExecutionResult(new_tokens, num_tree_tokens, perf_counter() - start)

    def advance(self, request: Request, states: HiddenStates) -> None:
        """Count the request's next `len(states)` tokens as computed, and pass their states on."""
        if request.hidden_states is not None:
            request.hidden_states.append(states)
        if self.proposer:
            self.proposer.observe(request, states)
        request.num_computed_tokens += len(states)

    def _draft(self, batch: ScheduledBatch) -> list[Tree]:
        """A tree for each decoding request. Its root is the request's last token."""
        if self.proposer and batch.decodes:
            return self.proposer.propose(batch.decodes, batch.num_prefill_tokens)
        # Plain decoding verifies the root alone.
        return [Tree(tokens=request.tokens[-1:], parents=[-1]) for request in batch.decodes]

    def _forward(self, batch: ScheduledBatch, trees: Sequence[Tree]) -> HiddenStates:
        """Run the target. It writes each token's keys and values past those already computed."""
        tokens = []
        layout = []  # for each token: its slot, its position, and what it attends to
        for request, tree in zip(batch.decodes, trees, strict=True):
            tokens += tree.tokens
            layout += tree.layout(request.slot, request.num_computed_tokens)
        media = None
        for request, num_tokens in batch.prefills:
            start = request.num_computed_tokens
            tokens += request.tokens[start : start + num_tokens]
            layout += causal_layout(request.slot, start, num_tokens)
            if request.media and start == 0:  # the scheduler gives it a batch of its own
                media = request.media()
        return self._target.forward(tokens, layout, self.aux_layers, media)

    def _choose(
        self,
        logits: Tensor,
        decodes: Sequence[Request],
        trees: Sequence[Tree],
        prefilled: Iterable[Request],
    ) -> list[Choice]:
        """A token from each row of `logits`: the trees' nodes, and then the prefills' ends.

        A fused sampler takes all rows for the price of one transfer. With any other, it is cheaper
        to sample later, and only at the accepted nodes.
        """
        kernels = self._target.kernels
        if not kernels.fused:
            return [Choice(token, is_sample=False) for token in kernels.argmax(logits)]
        draws = []
        for request, tree in zip(decodes, trees, strict=True):
            draws += [Draw(request.sampler, len(request.tokens) + depth) for depth in tree.depths]
        draws += [Draw(request.sampler, len(request.tokens)) for request in prefilled]
        return [Choice(token, is_sample=True) for token in sample_rows(logits, draws, kernels)]

    def _accept_and_commit(
        self,
        requests: Sequence[Request],
        trees: Sequence[Tree],
        states: HiddenStates,
        logits: Tensor,
        choices: Sequence[Choice],
    ) -> dict[Request, list[int]]:
        """Accept a path of each tree, and return the requests' new tokens.

        Committing moves the path's keys and values next to each other in the KV cache. Those of
        rejected nodes need no rollback: they lie past the computed tokens, and get overwritten.
        """
        new_tokens = {}
        paths = []
        offset = 0
        for request, tree in zip(requests, trees, strict=True):
            path = accept_path(request, tree, logits, choices, offset, self._target.kernels)
            new_tokens[request] = request.tokens[-len(path) :]
            paths.append((request.slot, request.num_computed_tokens, path))
            self.advance(request, states.take([offset + node for node in path]))
            offset += len(tree.tokens)
        if paths:
            self._target.commit(paths)
        return new_tokens

    def _sample_after_prefill(self, request: Request, logits: Tensor, choice: Choice) -> int:
        if request.num_new_tokens:  # it was preempted, and recomputing it cost a target pass
            request.passes.append(Pass(depth=0, accepted=0, draft_tokens=0))
        return request.sample_next(logits, choice, (), self._target.kernels)

    def _commit_prefills(
        self, chunks: Sequence[PrefillChunk], states: HiddenStates, offset: int
    ) -> None:
        """A chunk's keys and values are in place. The drafter is next, unless it is idle."""
        for request, num_tokens in chunks:
            chunk_states = states[offset : offset + num_tokens]
            if request.prompt_logprobs is not None:
                self._score_prompt(request, chunk_states.final)
            self.advance(request, chunk_states)
            offset += num_tokens
        if self.proposer:
            self.proposer.after_prefill([chunk.request for chunk in chunks])

    def _score_prompt(self, request: Request, final: Tensor) -> None:
        """Add a chunk's log-probabilities, unless they are there from before a preemption."""
        scored = request.prompt_logprobs
        assert scored is not None
        first = request.num_computed_tokens
        end = min(first + len(final), request.prompt_length - 1)
        for start in range(len(scored), end, _PROMPT_LOGIT_ROWS):
            stop = min(start + _PROMPT_LOGIT_ROWS, end)
            logits = self._target.logits(final[start - first : stop - first])
            following = request.tokens[start + 1 : stop + 1]
            scored += logprobs_of(logits, following, request.top_logprobs or 0)


def _completed_prefills(chunks: Sequence[PrefillChunk], offset: int) -> dict[Request, int]:
    """The requests whose chunk is their last, each with its last token's index in the pass."""
    last_indices = {}
    for request, num_tokens in chunks:
        offset += num_tokens
        if request.num_computed_tokens + num_tokens == len(request.tokens):
            last_indices[request] = offset - 1
    return last_indices
