"""Prefix caching with MTP modules in vanilla mode, whose cache entries depend on later tokens."""

import random
from contextlib import closing
from unittest import mock

import families
import pytest
import tiny
import torch

from foredraft import Engine
from foredraft.data.readers.prompts import as_examples
from foredraft.engine.config import DecodingConfig
from foredraft.engine.core import run_to_completion
from foredraft.engine.spec.candidates import CandidatePool

CHAIN = {"depth": 3, "width": 1, "suffix": False}
START = list(range(10, 80))


@pytest.fixture(scope="module", params=["llama", "qwen3.5"])
def engine(request, tmp_path_factory):
    folder = families.make(request.param, tmp_path_factory.mktemp("target"))
    tiny.remove_end_tokens(folder)
    target = tiny.load_target(folder)
    trainable = tiny.make_trainable(target, method="mtp", modules=3)
    drafter = tiny.save_trainable(trainable, target, tmp_path_factory.mktemp("drafter"))
    engine = Engine.load(folder, drafter, device="cpu")
    engine._runner.kv_manager.reserve(8)
    return engine


def add(engine, core, prompt):
    config = DecodingConfig(max_new_tokens=5, **CHAIN)
    (request,) = engine._runner.setup.requests(as_examples([prompt]), config)
    core.add_request(request)
    return request


def new_core(engine, **options):
    return closing(engine._runner.new_core(DecodingConfig(**CHAIN, **options)))


def test_a_prefix_ends_a_token_earlier_for_each_later_module(engine):
    """A hybrid shares from its checkpoint, so the first two are admitted together."""
    with new_core(engine, batch_size=2) as core:
        first, second = (add(engine, core, START[:40] + [token] * 25) for token in (4, 5))
        run_to_completion(core, [])
        continuation = add(engine, core, [*second.tokens, 6])
        run_to_completion(core, [])
    assert [first.num_cached_tokens, second.num_cached_tokens] == [0, 40 - 3]
    assert continuation.num_cached_tokens == len(second.tokens) - 1


def test_every_module_drafts_as_if_nothing_were_shared(engine, monkeypatch):
    """Prompts branch around a block's edge, from texts that are themselves forked or half done."""
    drafted = {}  # by (request, length of its text, depth)
    expand = CandidatePool.expand

    def recorded(pool, nodes, width):
        drafter = engine._runner.drafter
        outputs = []
        head = drafter._head
        with mock.patch.object(drafter, "_head", lambda x: outputs.append(x.clone()) or head(x)):
            num_tokens = expand(pool, nodes, width)
        for node, output in zip(nodes, outputs[0], strict=True):
            request = pool.requests[node.slot]
            drafted[request, len(request.tokens), node.depth] = output
        return num_tokens

    monkeypatch.setattr(CandidatePool, "expand", recorded)
    rng = random.Random(0)
    requests = []
    with new_core(engine, batch_size=4) as core:
        for _ in range(40):
            text = rng.choice(requests[-3:]).tokens if requests and rng.random() < 0.8 else START
            length = rng.choice([rng.randint(29, 38), rng.randint(1, 9), len(text), len(text)])
            prompt = text[:length] + [rng.randint(4, 6)] * rng.randint(0, 2)
            requests.append(add(engine, core, prompt))
            for _ in range(rng.randint(0, 6)):
                core.scheduler._prefill_budget = rng.choice([4, 64, 64])
                core.step()
        run_to_completion(core, [])
    assert sum(each.num_cached_tokens > 0 for each in requests) >= 8

    shared = dict(drafted)
    with new_core(engine, batch_size=4, share_prefixes=False) as core:
        twins = {each: add(engine, core, each.tokens[: each.prompt_length]) for each in requests}
        run_to_completion(core, [])
    assert all(each.tokens == twin.tokens for each, twin in twins.items())
    compared = [key for key in shared if (twins[key[0]], *key[1:]) in drafted]
    assert len(compared) > 0.9 * len(shared) and {depth for *_, depth in compared} == {0, 1, 2}
    for request, *place in compared:
        expected = drafted[twins[request], *place]
        torch.testing.assert_close(shared[request, *place], expected, atol=1e-3, rtol=1e-3)
