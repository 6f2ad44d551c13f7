"""The one decoding loop. Requests take a slot when one is free, and leave when they finish."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import torch

from foredraft.core.layout import causal_rows
from foredraft.core.span import Features
from foredraft.core.tree import Tree
from foredraft.engine.proposer import Proposer
from foredraft.engine.request import Request
from foredraft.engine.slots import Slots
from foredraft.targets.interface import Target


class Loop:
    def __init__(
        self,
        target: Target,
        slots: Slots,
        batch_size: int,
        proposer: Proposer | None = None,
        taps: tuple[int, ...] = (),
        prefill_rows: int | None = None,
    ) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._target, self._slots, self._proposer = target, slots, proposer
        # A target that runs one chain a pass gains nothing from a batch.
        self._batch_size = batch_size if target.branches else 1
        self._prefill_rows = prefill_rows or (512 if target.kernels.device.type == "cpu" else 2048)
        self._taps = proposer.taps if proposer else taps

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Run one target pass, and return the requests that it finished."""
        while self.waiting and len(self.running) < self._batch_size:
            self._slots.admit(self.waiting[0])
            self.running.append(self.waiting.popleft())

        start = time.perf_counter()
        if prompts := [r for r in self.running if r.length < r.prompt_length]:
            starting = [r for r in self.running if len(r.tokens) == r.prompt_length]
            self._prefill(prompts)
            self._target.kernels.synchronize()
            for request in starting:
                request.first_token_seconds += time.perf_counter() - start
        else:
            self._decode(self.running)
            share = (time.perf_counter() - start) / len(self.running)
            for request in self.running:
                request.decode_seconds += share

        finished = [request for request in self.running if request.finish_reason]
        for request in finished:
            self._release(request)
        return finished

    def close(self) -> None:
        """Abandon whatever is unfinished, and free its slots."""
        self.waiting.clear()
        for request in list(self.running):
            self._release(request)

    def _decode(self, requests: Sequence[Request]) -> None:
        if self._proposer:
            trees = self._proposer.propose(requests)
        else:
            trees = [Tree(request.tokens[-1:], [-1]) for request in requests]
        pairs = list(zip(requests, trees, strict=True))
        layout = [row for r, tree in pairs for row in tree.layout(r.slot, r.length)]
        tokens = [token for tree in trees for token in tree.tokens]
        features = self._target.forward(tokens, layout, self._taps)
        sample = self._sampler(features)

        paths, first = [], 0
        for request, tree in pairs:
            path = []
            for node, token in tree.walk(partial(sample, request, tree, first)):
                path.append(node)
                request.emit(token)
                if request.finish_reason:
                    break
            paths.append((request.slot, request.length, path))
            request.passes.append((tree.depth, tree.hits(path, request.tokens[-1])))
            self._advance(request, features.take([first + node for node in path]))
            first += len(tree.tokens)
        self._target.commit(paths)

    def _prefill(self, requests: Sequence[Request]) -> None:
        """Run one chunk of prompt rows, so that activations stay small however long the prompts."""
        chunks, layout = [], []
        tokens: list[int] = []
        rows_left, media = self._prefill_rows, None
        # The tokens of an image may attend to each other, so such a prompt runs whole, and alone.
        if seeing := next((request for request in requests if request.media), None):
            assert seeing.media
            requests, rows_left, media = [seeing], seeing.prompt_length, seeing.media()
        for request in requests:
            count = min(request.prompt_length - request.length, rows_left - len(tokens))
            if count:
                chunks.append((request, slice(len(tokens), len(tokens) + count)))
                tokens += request.tokens[request.length : request.length + count]
                layout += causal_rows(request.slot, request.length, count)
        features = self._target.forward(tokens, layout, self._taps, media)

        ends = [(r, rows.stop - 1) for r, rows in chunks if _completes_prompt(r, rows)]
        if ends:
            sample = self._sampler(features.take([row for _, row in ends]))
            for index, (request, _) in enumerate(ends):
                request.emit(sample(request, None, index, 0))
        for request, rows in chunks:
            self._advance(request, features[rows])
        if self._proposer:
            self._proposer.catch_up([request for request, _ in chunks])

    def _sampler(self, features: Features) -> Callable[[Request, Tree | None, int, int], int]:
        """(request, tree, its first row, node) -> the next token. Only walked rows draw noise."""
        logits = self._target.logits(features.final)
        best = self._target.kernels.argmax(logits)

        def sample(request: Request, tree: Tree | None, first: int, node: int) -> int:
            row, token = first + node, best[first + node]
            if not request.sampler.greedy:
                token = request.sampler.sample(logits[row], position=len(request.tokens))
            if request.relaxed and tree:
                guesses = tree.children(node)
                return request.relaxed.choose(token, logits[row], guesses, request.end_tokens)
            return token

        return sample

    def _advance(self, request: Request, committed: Features) -> None:
        if request.features is not None:
            request.features.append(committed)
        if self._proposer:
            self._proposer.observe(request, committed)
        request.length += len(committed)

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        if self._proposer:
            self._proposer.reset(request.slot)
        self._slots.release(request)


def _completes_prompt(request: Request, rows: slice) -> bool:
    return request.length + rows.stop - rows.start == request.prompt_length
