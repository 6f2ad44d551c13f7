"""Decoding with a real drafter whose draft tokens are made right down to a chosen depth.

A random drafter is always wrong, so alone it would never have a draft token committed.
"""

import math
from contextlib import closing
from unittest import mock

import torch

from foredraft import Engine
from foredraft.data.readers.prompts import as_examples
from foredraft.engine.config import DecodingConfig
from foredraft.engine.spec.candidates import CandidatePool

SHARED = list(range(10, 50))
PROMPTS = [[*SHARED, 4, 5], SHARED + [6] * 9, [7], [*SHARED[:35], 8]]
SAMPLING = [{}, {"temperature": 0.8, "seed": 3}, {}, {"temperature": 1.0, "seed": 5}]
NEW_TOKENS = 26
SHAPE = {"depth": 3, "width": 2, "nodes": 6, "suffix": False}


class Steering:
    """Stands in for a drafter, whose logits it keeps by (committed text, path below the root)."""

    def __init__(self, drafter, texts):
        self.texts = texts  # plain decoding's, by request
        self.logits = {}
        self.largest_batch = 0  # of requests in one of the drafter's passes
        self._pool = None
        self._drafter = drafter
        self._depths = min(3, drafter.max_depth or 3) + 1
        self._step = {}

    def expand_pool(self, pool, nodes, width, expand=CandidatePool.expand):
        self._pool = pool
        with mock.patch.object(pool, "drafter", self):
            return expand(pool, nodes, width)

    def __getattr__(self, name):
        return getattr(self._drafter, name)

    def observe_and_expand(self, spans, nodes):
        return self._steer(nodes, self._drafter.observe_and_expand(spans, nodes))

    def expand(self, nodes):
        return self._steer(nodes, self._drafter.expand(nodes))

    def _steer(self, nodes, logits):
        self.largest_batch = max(self.largest_batch, len({node.slot for node in nodes}))
        paths = {}
        stack = [(root, ()) for root in self._pool.roots]
        while stack:
            node, path = stack.pop()
            paths[node] = path
            stack += [(child, (*path, token)) for token, child in node.children.items()]

        steered = torch.full_like(logits, -1e4)
        for node, own, row in zip(nodes, logits, steered, strict=True):
            request = self._pool.requests[node.slot]
            self.logits[tuple(request.tokens), paths[node]] = own.clone()
            if not node.depth:
                self._step[request] = self._step.get(request, -1) + 1
            truth = [*self.texts[request], 0, 0, 0][len(request.tokens) + node.depth]
            is_right = node.depth < self._step[request] % self._depths
            best = truth if is_right else (truth + 1) % len(row)
            row[best] = 0.0
            row[(truth + 2) % len(row)] = -100.0  # a sibling, which is always wrong
        return steered


def _decode(engine, texts, blocks=None, **options):
    """Decode `PROMPTS`, and return the requests, the core's statistics and the `Steering`."""
    runner = engine._runner
    if blocks:
        runner.kv_manager.reserve(blocks)
    requests = [
        runner.setup.requests(
            as_examples([prompt]), DecodingConfig(max_new_tokens=NEW_TOKENS, **sampling, **SHAPE)
        )[0]
        for prompt, sampling in zip(PROMPTS, SAMPLING, strict=True)
    ]
    steering = Steering(runner.drafter, dict(zip(requests, texts, strict=True)))
    with (
        mock.patch.object(CandidatePool, "expand", lambda *given: steering.expand_pool(*given)),
        closing(runner.new_core(DecodingConfig(**SHAPE, **options))) as core,
    ):
        for request in requests:
            core.add_request(request)
        while core.stats.num_unfinished:
            core.step()
    assert [request.tokens for request in requests] == texts
    return requests, core.stats, steering


def assert_decodes_exactly(folder, drafter, reference, *, forks, batches, samples=6, **load):
    """Plain decoding's tokens, and `reference(text, path)`'s logits, however requests are run.

    They are greedy and seeded, alone, in a batch with a shared prefix, and under preemption, with
    a rejection at every depth. `text` ends with the root, and `path` is the draft tokens below it.
    The target must have no end token.

    `forks` and `batches` say whether requests must share a prefix and a pass, or must not. A target
    that does not batch has no budget either, so nothing is preempted.
    """
    engine = Engine.load(folder, drafter, device="cpu", **load)
    runner = engine._runner
    texts = [
        prompt + engine.generate(prompt, max_new_tokens=NEW_TOKENS, nodes=0, **sampling).token_ids
        for prompt, sampling in zip(PROMPTS, SAMPLING, strict=True)
    ]
    requests, _, steering = _decode(engine, texts, batch_size=1, share_prefixes=False)
    alone = steering.logits
    accepted = {each.accepted for request in requests for each in request.passes}
    assert accepted == set(range(min(3, runner.drafter.max_depth or 3) + 1))

    requests, _, together = _decode(engine, texts, batch_size=4)
    assert [each.num_cached_tokens > 0 for each in requests] == [False, forks, False, forks]
    assert together.largest_batch == (len(PROMPTS) if batches else 1)
    runs = [together.logits]
    if batches:
        _, stats, preempted = _decode(engine, texts, 6, batch_size=4, share_prefixes=False)
        assert stats.num_preemptions
        runs.append(preempted.logits)

    close = {"atol": 2e-3, "rtol": 1e-3}
    for run in runs:
        assert len(run.keys() & alone.keys()) > len(alone) / 2
        for key in run.keys() & alone.keys():
            torch.testing.assert_close(run[key], alone[key], **close)
    by_depth = {}
    for key in reversed(alone):  # a late step shows what the earlier ones left wrong
        by_depth.setdefault(len(key[1]), []).append(key)
    for keys in by_depth.values():
        for text, path in keys[:: math.ceil(len(keys) * len(by_depth) / samples)]:
            with torch.no_grad():
                expected = reference(list(text), list(path))
            torch.testing.assert_close(alone[text, path], expected, **close)
