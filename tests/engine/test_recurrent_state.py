"""Hybrid models in the engine: batches, drafts, preemption, shared prefixes and KV transfer."""

import random
from contextlib import closing

import families
import pytest
import tiny
import torch
from safetensors.torch import load, save

from foredraft import Engine, ForedraftError
from foredraft.core.sampling import Sampler
from foredraft.data.readers.prompts import as_examples
from foredraft.engine import proposer_factory
from foredraft.engine.config import DecodingConfig
from foredraft.engine.core import run_to_completion
from foredraft.engine.request import Request
from foredraft.engine.spec import cost_model
from foredraft.engine.spec.cost_model import PassCosts

START = list(range(10, 80))
TREE = {"depth": 3, "width": 2, "nodes": 5, "suffix": False}
CHAIN = {"depth": 3, "width": 1, "suffix": False}


def make(name, folder, **more):
    """With states that decay slowly, so that a wrong one shows in the text."""

    def slow_down(tensors):
        for key in tensors:
            if key.endswith("A_log"):
                tensors[key] -= 3

    tiny.edit_tensors(families.make(name, folder, **more), slow_down)
    tiny.remove_end_tokens(folder)
    return folder


def blurred(folder):
    """Its drafts for the original are then accepted to every depth, and rejected at each."""
    torch.manual_seed(1)
    head = "lm_head.weight"
    tiny.edit_tensors(folder, lambda t: t[head].add_(0.05 * torch.randn_like(t[head])))
    return folder


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return make("qwen3.5", tmp_path_factory.mktemp("qwen"))


def request(engine, prompt, **options):
    return engine._runner.setup.requests(as_examples([prompt]), DecodingConfig(**options))[0]


@pytest.mark.parametrize(
    ("name", "num_requests"),
    [("qwen3.5", 24), ("qwen3-next", 7), ("lfm2", 7), ("bamba", 7), ("glm-5", 7)],
)
def test_any_traffic_gives_each_request_its_solo_answer(name, num_requests, tmp_path):
    """Under a budget that preempts, and with a drafter of the target's own kind."""
    options = {"tie_word_embeddings": False}
    folder = make(name, tmp_path / "target", **options)
    engine = Engine.load(folder, blurred(make(name, tmp_path / "drafter", **options)))
    kv_manager, rng = engine._runner.kv_manager, random.Random(0)
    kv_manager.reserve_states(7 * max(2 * kv_manager.state_bytes, 200 * kv_manager.token_bytes))
    kv_manager.reserve(8)
    sent = {}
    with closing(engine._runner.new_core(DecodingConfig(batch_size=4, **TREE))) as core:
        for seed in range(num_requests):
            prompt = START[: rng.choice([20, 40, 40])] + [seed + 4] * rng.randint(0, 12)
            options = {"max_new_tokens": rng.randint(20, 36), "seed": seed, "temperature": seed % 2}
            new = request(engine, prompt, **options)
            sent[new] = prompt, options
            core.add_request(new)
            for _ in range(rng.randint(0, 3)):
                core.step()
        run_to_completion(core, [])
    assert core.stats.num_preemptions and sum(each.num_cached_tokens for each in sent) > 50
    assert {each.accepted for done in sent for each in done.passes} == {0, 1, 2, 3}
    assert (kv_manager.num_used_slots, kv_manager.used_bytes) == (0, 0)
    plain = Engine.load(folder)
    for each, (prompt, options) in sent.items():
        assert each.new_tokens == plain.generate(prompt, **options).token_ids


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_prefix_is_computed_once_and_drafts_as_if_it_were_not(qwen, batch_size):
    engine = Engine.load(qwen, qwen)
    sent = [request(engine, START[:50] + [n] * 20, max_new_tokens=13) for n in (4, 5, 6)]
    engine._runner.decode(sent, DecodingConfig(batch_size=batch_size, **CHAIN), drafting=True)
    assert [each.num_cached_tokens for each in sent] == [0, 49, 49]
    assert [len(each.passes) for each in sent] == [3] * 3  # as its own drafter, it is always right


def test_where_later_requests_can_start(qwen):
    engine = Engine.load(qwen)
    with closing(engine._runner.new_core(DecodingConfig())) as core:

        def run(prompt):
            new = request(engine, prompt, max_new_tokens=5)
            run_to_completion(core, [new])
            assert new.new_tokens == tiny.greedy(qwen, prompt, 5)
            return new

        first = run(START)
        assert run([*first.tokens, 5]).num_cached_tokens == 74  # the state after its answer
        assert run([*START[:-3], 6]).num_cached_tokens == 62  # the checkpoint near its prompt's end
        # A branch is seen once, and then kept, although the requests that had it are evicted.
        branched = [run(START[:30] + [n] * 9).num_cached_tokens for n in range(4, 9)]
        assert branched == [0, 29, 29, 29, 29]


def test_a_budget_covers_the_states(qwen):
    engine = Engine.load(qwen, "suffix", cache_gb=5e-4)
    kv_manager = engine._runner.kv_manager
    (cache,) = engine._runner.target.caches
    states, records = cache.states._states.rows, cache.states._records.rows
    allocated = kv_manager.num_blocks * cache.block_bytes + states.nbytes + records.nbytes
    assert 4.5e5 < allocated == kv_manager.reserved_bytes <= 5e5 and 1 < len(states) < 6
    prompts = [START[start : start + 30] for start in range(8)]
    found = engine.generate_batch(prompts, max_new_tokens=6, batch_size=8, depth=2)
    expected = Engine.load(qwen).generate_batch(prompts, max_new_tokens=6)
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    with pytest.raises(ForedraftError, match=r"recurrent state takes .* raise `cache_gb`"):
        Engine.load(qwen, cache_gb=1e-6)


def test_the_budget_for_a_batch_runs_it_whole(qwen):
    runner = Engine.load(qwen)._runner
    runner.limit_kv_cache(runner.kv_manager.budget_for(num_requests=5, num_tokens=96))
    with closing(runner.new_core(DecodingConfig(batch_size=5))) as core:
        for token in range(4, 9):
            core.add_request(Request([token] * 90, 96, Sampler(), frozenset()))
        core.step()
        assert core.stats.num_running == 5


def test_timing_attention_leaves_the_state_as_it_is(qwen, monkeypatch):
    monkeypatch.setattr(cost_model, "_LONG_CONTEXT", 8)
    monkeypatch.setattr(proposer_factory, "measure_costs", lambda *_: PassCosts({1: 1, 64: 1}))
    found = Engine.load(qwen, qwen).generate(START, max_new_tokens=12)
    assert found.token_ids == tiny.greedy(qwen, START, 12)


@pytest.mark.parametrize("prompt", [[9], START], ids=["one token", "long"])
def test_a_state_is_handed_over_even_between_tiers(qwen, prompt):
    first, second = (Engine.load(qwen, qwen, tier=tier) for tier in ("dense", "hooked"))
    options = CHAIN | {"max_new_tokens": 13}
    moved = second.resume(first.prefill(prompt, **options))
    assert (moved.token_ids, moved.target_passes) == (tiny.greedy(qwen, prompt, 13), 3)


def test_a_latent_cache_is_handed_over_and_an_expanded_one_is_computed_again(tmp_path, caplog):
    folder = make("deepseek-v3", tmp_path)
    engine, expected = Engine.load(folder), tiny.greedy(folder, START, 6)
    data = engine.prefill(START, max_new_tokens=6)
    assert engine.resume(data).token_ids == expected and "again" not in caplog.text
    as_released = load(data) | {"cache.0": torch.zeros(2, 4, 4, len(START), 12)}
    assert engine.resume(save(as_released)).token_ids == expected and "again" in caplog.text


def test_graphs_are_refused(qwen):
    with pytest.raises(ForedraftError, match="no graphs, as the target has recurrent layers"):
        Engine.load(qwen, device="cpu", kernels="torch", graphs="on")
