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
    """Replaces a drafter's logits, and keeps its own by (committed text, path below the root)."""

    def __init__(self, drafter, texts):
        self.texts = texts  # plain decoding's, by request
        self.logits = {}
        self._pool = None
        self._expand = drafter.expand
        self._depths = min(3, drafter.max_depth or 3) + 1
        self._step = {}

    def expand_pool(self, pool, nodes, width, expand=CandidatePool.expand):
        self._pool = pool
        return expand(pool, nodes, width)

    def expand(self, nodes):
        logits = self._expand(nodes)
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
    """Decode `PROMPTS`, and return the requests, the core's statistics and the drafter's logits."""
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
        mock.patch.object(runner.drafter, "expand", steering.expand),
        mock.patch.object(CandidatePool, "expand", lambda *given: steering.expand_pool(*given)),
        closing(runner.new_core(DecodingConfig(**SHAPE, **options))) as core,
    ):
        for request in requests:
            core.add_request(request)
        while core.stats.num_unfinished:
            core.step()
    assert [request.tokens for request in requests] == texts
    return requests, core.stats, steering.logits


def assert_decodes_exactly(folder, drafter, reference, samples=6, **load):
    """Plain decoding's tokens, and `reference(text, path)`'s logits, however requests are run.

    They are greedy and seeded, alone, in a batch with a shared prefix, and under preemption, with
    a rejection at every depth. `text` ends with the root, and `path` is the draft tokens below it.
    The target must have no end token.
    """
    engine = Engine.load(folder, drafter, device="cpu", **load)
    runner = engine._runner
    texts = [
        prompt + engine.generate(prompt, max_new_tokens=NEW_TOKENS, nodes=0, **sampling).token_ids
        for prompt, sampling in zip(PROMPTS, SAMPLING, strict=True)
    ]
    requests, _, alone = _decode(engine, texts, batch_size=1, share_prefixes=False)
    accepted = {each.accepted for request in requests for each in request.passes}
    assert accepted == set(range(min(3, runner.drafter.max_depth or 3) + 1))

    runs = [alone]
    if runner.target.branches:  # the opaque tier has no batches, and no budget
        requests, _, shared = _decode(engine, texts, batch_size=4)
        assert any(each.num_cached_tokens for each in requests) or not runner.drafter.forks
        _, stats, preempted = _decode(engine, texts, 6, batch_size=4, share_prefixes=False)
        assert stats.num_preemptions
        runs += [shared, preempted]

    close = {"atol": 2e-3, "rtol": 1e-3}
    for run in runs[1:]:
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
