"""Requests that join, leave, share prefixes and are preempted, against each alone."""

import random
from contextlib import closing

import pytest
import tiny
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from foredraft import Engine, ForedraftError
from foredraft.data.readers.prompts import as_examples
from foredraft.engine import proposer_factory
from foredraft.engine.config import DecodingConfig
from foredraft.engine.spec import adaptive_tree
from foredraft.engine.spec.cost_model import PassCosts

START = list(range(10, 80))
TREE = {"depth": 3, "width": 2, "nodes": 5}


def request(engine, prompt, **options):
    return engine._runner.setup.requests(as_examples([prompt]), DecodingConfig(**options))[0]


def add_all(core, requests):
    for each in requests:
        core.add_request(each)


def finish(core):
    while core.stats.num_unfinished:
        core.step()


@pytest.mark.parametrize("tokens", [None, 448])
@pytest.mark.parametrize("tree", [{}, TREE])
def test_any_traffic_gives_each_request_its_solo_answer(
    tokens, tree, plain, target_folder, drafter_folder
):
    engine, generator = Engine.load(target_folder, drafter_folder), random.Random(0)
    kv_manager = engine._runner.kv_manager
    if tokens:
        engine._runner.limit_kv_cache(tokens * kv_manager.token_bytes)
    sent, cancelled = {}, set()
    with closing(
        engine._runner.new_core(DecodingConfig(batch_size=6, **tree), max_cached_prefixes=8)
    ) as core:
        for seed in range(30):
            prompt = START[: generator.randint(1, 70)] + [seed + 4] * generator.randint(0, 40)
            options = {"max_new_tokens": generator.randint(1, 90), "seed": seed}
            options |= generator.choice([{}, {"temperature": 0.8}, {"frequency_penalty": 1}])
            new = request(engine, prompt, **options)
            sent[new] = prompt, options
            core.add_request(new)
            for _ in range(generator.randint(0, 6)):
                core.step()
                assert not tokens or kv_manager.used_bytes <= tokens * kv_manager.token_bytes
            running = [
                r for r in sent if r.was_admitted and not r.finish_reason and r not in cancelled
            ]
            if seed % 5 == 0 and running:
                victim = generator.choice(running)
                cancelled.add(victim)
                core.abort(victim)
        finish(core)
    assert (core.stats.num_preemptions > 0) == bool(tokens)
    assert (kv_manager.num_used_slots, kv_manager.used_bytes) == (0, 0) and sum(
        r.num_cached_tokens for r in sent
    ) > 200
    for each in sent.keys() - cancelled:
        assert each.new_tokens == plain.generate(sent[each][0], **sent[each][1]).token_ids


@pytest.mark.parametrize("method", ["eagle3", "dflash", "mtp", "assistant"])
@pytest.mark.parametrize("shared", [20, 32, 33, 70])
def test_a_prefix_is_computed_once_and_drafts_as_if_it_were_not(
    method, shared, target, target_folder, tmp_path, monkeypatch
):
    drafter = target_folder
    if method != "assistant":
        drafter = tiny.save_trainable(tiny.make_trainable(target, method=method), target, tmp_path)
    engine = Engine.load(target_folder, drafter)
    runner = engine._runner
    prefix_tokens = {"target": 0, "drafter": 0}  # how many tokens of the prefix each has run
    logits = []
    forward, observe, expand = runner.target.forward, runner.drafter.observe, runner.drafter.expand

    def counted_forward(tokens, layout, *rest):
        prefix_tokens["target"] += sum(token.position < shared - 1 for token in layout)
        return forward(tokens, layout, *rest)

    def counted_observe(spans):
        prefix_tokens["drafter"] += sum(
            len(range(s.start, shared - 1)[: len(s)]) for s in spans.values()
        )
        observe(spans)

    monkeypatch.setattr(runner.target, "forward", counted_forward)
    monkeypatch.setattr(runner.drafter, "observe", counted_observe)
    monkeypatch.setattr(runner.drafter, "expand", lambda g: logits.append(expand(g)) or logits[-1])
    prompts, seen = [START[:shared] + [n] * 3 for n in (4, 5, 6)], {}
    for shares, batch in ((False, 1), (True, 1), (True, 3)):
        prefix_tokens.update(target=0, drafter=0)
        engine.generate_batch(
            prompts, max_new_tokens=9, share_prefixes=shares, batch_size=batch, **TREE
        )
        assert set(prefix_tokens.values()) == {(shared - 1) * (1 if shares else 3)}
        seen[shares, batch] = sorted(tuple(row.tolist()) for each in logits for row in each)
        logits.clear()
    assert seen[False, 1] == seen[True, 1] == seen[True, 3]


@pytest.mark.parametrize("tier", ["dense", "opaque"])
def test_a_short_request_sent_late_finishes_before_a_long_one(tier, tmp_path):
    engine = Engine.load(tiny.make_target(tmp_path, max_position_embeddings=4096), tier=tier)
    early = [request(engine, START), request(engine, START[::-1] * 40, max_new_tokens=2)]
    with closing(engine._runner.new_core(DecodingConfig(batch_size=3))) as core:
        add_all(core, early)
        core.step()
        late = request(engine, [5, 6], max_new_tokens=2)
        core.add_request(late)
        while not late.finish_reason:
            core.step()
    assert not any(each.finish_reason for each in early) and early[0].new_tokens


def test_prefill_is_chunked_shortest_first_with_a_share_for_the_oldest(tmp_path):
    engine = Engine.load(tiny.make_target(tmp_path, max_position_embeddings=2048), device="cpu")
    requests = [request(engine, [token] * size) for token, size in ((5, 1500), (6, 900), (7, 100))]
    with closing(engine._runner.new_core(DecodingConfig(batch_size=3))) as core:
        add_all(core, requests)
        core.step()  # 512 tokens
        assert [each.num_computed_tokens for each in requests] == [128, 284, 100]
        core.step()  # half as many, since the last request now decodes
        assert [each.num_computed_tokens for each in requests] == [192, 476, 101]


def test_the_budget_falls_to_none_under_load_and_comes_back(
    target_folder, drafter_folder, monkeypatch
):
    monkeypatch.setattr(
        proposer_factory, "measure_costs", lambda *_: PassCosts({1: 1.0, 6: 1.0, 7: 2.0, 99: 94.0})
    )
    monkeypatch.setattr(adaptive_tree, "perf_counter", lambda: 0.0)
    engine = Engine.load(target_folder, drafter_folder)
    lasting = request(engine, tiny.PROMPTS[1], max_new_tokens=70)
    with closing(engine._runner.new_core(DecodingConfig(batch_size=32, suffix=False))) as core:
        core.add_request(lasting)
        add_all(core, [request(engine, [n, 9], max_new_tokens=30) for n in range(4, 35)])
        finish(core)
    drafted = [each.draft_tokens for each in lasting.passes]
    assert not any(drafted[5:20]) and all(drafted[-8:-1])


def test_draft_tokens_go_to_the_request_that_gains_most(plain, target_folder, monkeypatch):
    class SureOfTheFirst(tiny.Scripted):
        def observe(self, spans):
            super().observe({slot: span for slot, span in spans.items() if slot == 0})

        def expand(self, nodes):
            return super().expand(nodes) * torch.tensor([[g.slot == 0] for g in nodes])

    costs = PassCosts({1: 1.0, 5: 1.0, 6: 3.0, 99: 300.0})
    monkeypatch.setattr(proposer_factory, "measure_costs", lambda *_: costs)
    monkeypatch.setattr(adaptive_tree, "perf_counter", lambda: 0.0)
    text = START + plain.generate(START, max_new_tokens=41).token_ids
    engine = tiny.engine_with(target_folder, SureOfTheFirst(text))
    known, strange = (request(engine, p, max_new_tokens=41) for p in (START, START[::-1]))
    engine._runner.decode(
        [known, strange], DecodingConfig(batch_size=2, suffix=False), drafting=True
    )
    assert [each.draft_tokens for each in known.passes[:8]] == [3] * 8
    assert not any(each.draft_tokens for each in strange.passes)


def test_a_prompt_dropped_in_prefill_does_not_hold_up_its_retry(tmp_path):
    engine = Engine.load(tiny.make_target(tmp_path, max_position_embeddings=2048))
    first, again = (request(engine, START * 12, max_new_tokens=1) for _ in range(2))
    with closing(engine._runner.new_core(DecodingConfig())) as core:
        core.add_request(first)
        core.step()
        core.abort(first)
        core.add_request(again)
        assert core.step() == [(again, again.new_tokens, "length")]
        assert again.num_cached_tokens == first.num_computed_tokens


@pytest.mark.parametrize("graphs", ["off", "on"])
def test_identical_requests_that_preempt_each_other(graphs, plain, target_folder, drafter_folder):
    engine = Engine.load(
        target_folder, drafter_folder, device="cpu", kernels="torch", graphs=graphs
    )
    engine._runner.limit_kv_cache(384 * engine._runner.kv_manager.token_bytes)
    found = engine.generate_batch([START[:20]] * 2, max_new_tokens=150, batch_size=2, **TREE)
    assert {each.text for each in found} == {plain.generate(START[:20], max_new_tokens=150).text}


def test_a_prefix_that_the_idle_drafter_never_read_stays_in_budget(tmp_path):
    folder = tiny.make_target(tmp_path / "t", max_position_embeddings=2048)
    target = tiny.load_target(folder)
    drafter = tiny.save_trainable(tiny.make_trainable(target), target, tmp_path / "d")
    engine = Engine.load(folder, drafter, device="cpu")
    engine._runner.limit_kv_cache(1100 * engine._runner.kv_manager.token_bytes)
    prefix, options = (START * 9)[:600], DecodingConfig(batch_size=4, draft_schedule={1: 2})
    waves = [[[5], [6]], [prefix], [[7]], [[*prefix, 8], [*prefix, 9]]]
    with closing(engine._runner.new_core(options, max_cached_prefixes=8)) as core:
        for number, wave in enumerate(waves):
            sent = [request(engine, prompt, max_new_tokens=12) for prompt in wave]
            add_all(core, sent)
            if number == 0:  # the first wave goes on, so that the drafter idles during the second
                for _ in range(3):
                    core.step()
            else:
                finish(core)
    assert [each.num_cached_tokens for each in sent] == [599, 599]


@pytest.mark.parametrize("extreme", [{"top_p": 1e-50}, {"temperature": 1e39, "top_k": 2}])
def test_sampling_settings_beyond_fp32(extreme, plain):
    options = {"temperature": 1.0, "max_new_tokens": 3} | extreme
    assert len(plain.generate(START, **options).token_ids) == 3


def test_long_chunks_beside_trees_on_the_pytorch_kernels(target_folder, drafter_folder, plain):
    engine = Engine.load(target_folder, drafter_folder, device="cpu", kernels="torch")
    prompts = [[5], START * 3, [6, 7], START[::-1] * 3, (START[9:] * 3)]
    found = engine.generate_batch(prompts, max_new_tokens=9, batch_size=4, **TREE)
    assert [c.text for c in found] == [
        c.text for c in plain.generate_batch(prompts, max_new_tokens=9)
    ]


def test_penalties_are_transformers_and_openais(target_folder, drafter_folder):
    engine, model = Engine.load(target_folder, drafter_folder), tiny.reference(target_folder)
    prompt, weights = START[:9], {"repetition_penalty": 1.3, "presence_penalty": -0.9}
    found = engine.generate(prompt, max_new_tokens=40, frequency_penalty=0.2, **weights, **TREE)
    ids = torch.tensor([prompt])
    for token in found.token_ids:
        logits = RepetitionPenaltyLogitsProcessor(1.3)(ids, model(ids).logits[:, -1].detach())[0]
        counts = ids[0, 9:].bincount(minlength=len(logits))
        assert token == (logits + 0.9 * (counts > 0) - 0.2 * counts).argmax()
        ids = torch.cat([ids, torch.tensor([[token]])], dim=1)
    assert found.token_ids != engine.generate(prompt, max_new_tokens=40).token_ids


def test_a_prompt_that_the_cache_cannot_hold_is_refused(target_folder):
    with pytest.raises(ForedraftError, match="raise `cache_gb`"):
        Engine.load(target_folder, cache_gb=3e-4).generate(START * 3)
