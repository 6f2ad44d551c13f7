"""The one decoding loop. Requests join and leave at every step."""

import time
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from foredraft.core.layout import causal_layout
from foredraft.core.span import HiddenStates
from foredraft.core.tree import Tree
from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.engine.request import Pass, Request
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.spec.proposer import Proposer
from foredraft.targets.interface import Target

KEPT = 2  # finished requests whose prefixes stay in the cache
Chunk = tuple[Request, int]  # and how many rows of its prefill run now


class Executor(Protocol):
    """A faster way to decode some batches, on the device from end to end."""

    def takes(self, requests: Sequence[Request]) -> bool: ...

    def decode(self, requests: Sequence[Request]) -> list[HiddenStates]:
        """Emit each request's tokens, commit them, and return their positions' features."""


class EngineCore:
    def __init__(
        self,
        target: Target,
        slots: KVCacheManager,
        batch_size: int,
        proposer: Proposer | None = None,
        *,
        aux_layers: tuple[int, ...] = (),
        keeps: int | None = KEPT,
        whole_step: Executor | None = None,
    ) -> None:
        """`taps` are for requests that keep features, where no proposer names its own."""
        self.scheduler = Scheduler(target, slots, batch_size, proposer, keeps)
        self.waiting, self.running = self.scheduler.waiting, self.scheduler.running
        self.cancel, self.close = self.scheduler.cancel, self.scheduler.close
        self.proposer, self._target, self._whole_step = proposer, target, whole_step
        self._prefill_rows = 512 if target.kernels.device.type == "cpu" else 2048
        self._aux_layers, self._turn = proposer.aux_layers if proposer else aux_layers, 0

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Advance the running requests, and return those that finished."""
        self.scheduler.admit()
        start, (decoding, chunks) = time.perf_counter(), self._plan()
        starting = [request for request in self.running if not request.guessed]
        rows = len(decoding)
        if decoding and self._whole_step and self._whole_step.takes(decoding):
            for request, features in zip(decoding, self._whole_step.decode(decoding), strict=True):
                self._advance(request, features)
            self._pass([], chunks)
        else:
            rows = self._pass(decoding, chunks)
        if chunks:
            self._target.kernels.synchronize()
        seconds = time.perf_counter() - start
        for request in starting:
            request.first_token_seconds += seconds
        for request in decoding:
            request.decode_seconds += (
                seconds * rows / (rows + sum(n for _, n in chunks)) / len(decoding)
            )

        finished = [request for request in self.running if request.finish_reason]
        for request in finished:
            self.scheduler.finish(request)
        return finished

    def complete(self, *requests: Request) -> None:
        """Add these, and step until all are finished."""
        self.waiting += requests
        while self.waiting or self.running:
            self.step()

    def _plan(self) -> tuple[list[Request], list[Chunk]]:
        """Prompts run in chunks, so that activations stay small and decoding never stalls long."""
        requests, self._turn = self.running, self._turn + 1
        if requests and not self._target.branches:  # it runs one chain a pass, so they take turns
            requests = [requests[self._turn % len(requests)]]
        # The tokens of an image may attend to each other, so such a prompt runs whole, and alone.
        for request in (request for request in requests if request.media and not request.length):
            return [], [(request, request.prompt_length)]
        decoding = [request for request in requests if request.decoding]
        left = {r: len(r.tokens) - r.length for r in requests if not r.decoding}
        # The shortest go first, but the oldest is sure of a share.
        room = self._prefill_rows // (2 if decoding else 1)
        counts = {oldest: min(left[oldest], room // 4) for oldest in [*left][:1]}
        for request in sorted(left, key=left.__getitem__):
            others = sum(counts.values()) - counts.get(request, 0)
            counts[request] = min(left[request], room - others)
        return decoding, [(request, count) for request, count in counts.items() if count]

    def _pass(self, decoding: Sequence[Request], chunks: Sequence[Chunk]) -> int:
        """Verify the trees and run the chunks, rows end to end. Returns the trees' rows."""
        if not decoding and not chunks:
            return 0
        if self.proposer and decoding:
            trees = self.proposer.propose(decoding, sum(count for _, count in chunks))
        else:
            trees = [Tree(request.tokens[-1:], [-1]) for request in decoding]
        pairs = list(zip(decoding, trees, strict=True))
        layout = [row for r, tree in pairs for row in tree.layout(r.slot, r.length)]
        tokens = [token for tree in trees for token in tree.tokens]
        tree_rows, ends, media = len(tokens), {}, None
        for request, count in chunks:
            tokens += request.tokens[request.length : request.length + count]
            layout += causal_layout(request.slot, request.length, count)
            media = request.media() if request.media and not request.length else None
            if request.length + count == len(request.tokens):
                ends[request] = len(tokens) - 1
        features = self._target.forward(tokens, layout, self._aux_layers, media)

        if sampled := [*range(tree_rows), *ends.values()]:
            logits = self._target.logits(features.take(sampled).final)
            best = self._target.kernels.argmax(logits)
            self._accept(pairs, features, logits, best)
            for row, request in enumerate(ends, start=tree_rows):
                request.passes += [Pass(0, 0, 0)] * bool(request.guessed)  # it had given way
                request.choose(logits[row], best[row], (), self._target.kernels)
        first = tree_rows
        for request, count in chunks:
            self._advance(request, features[first : first + count])
            first += count
        if self.proposer and chunks:
            self.proposer.after_prefill([request for request, _ in chunks])
        return tree_rows

    def _accept(
        self,
        pairs: Sequence[tuple[Request, Tree]],
        features: HiddenStates,
        logits: Tensor,
        best: list[int],
    ) -> None:
        """Walk each tree while a child holds the target's own sample, which is exact for any."""
        paths, first = [], 0
        for request, tree in pairs:
            path, node = [], 0
            while True:
                path.append(node)
                children = tree.children(node)
                row = first + node
                token = request.choose(logits[row], best[row], [*children], self._target.kernels)
                if request.finish_reason or token not in children:
                    break
                node = children[token]
            paths.append((request.slot, request.length, path))
            accepted = len(path) - 1 + (token in children)
            request.passes.append(Pass(tree.depth, accepted, len(tree.tokens) - 1))
            self._advance(request, features.take([first + node for node in path]))
            first += len(tree.tokens)
        if paths:
            self._target.commit(paths)

    def _advance(self, request: Request, committed: HiddenStates) -> None:
        if request.features is not None:
            request.features.append(committed)
        if self.proposer:
            self.proposer.observe(request, committed)
        request.length += len(committed)
