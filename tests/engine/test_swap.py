"""Swapping the drafter between two steps, with requests under way and prefixes cached."""

import random
from contextlib import closing

import families
import pytest
import tiny

from foredraft import Engine, ForedraftError
from foredraft.data.readers.prompts import as_examples
from foredraft.engine.config import DecodingConfig
from foredraft.engine.core import run_to_completion
from foredraft.methods.checkpoint.store import open_drafter

CHAIN = DecodingConfig(depth=3, width=1, suffix=False, batch_size=4)
GRAPHS = {"kernels": "torch", "graphs": "on"}


def request(runner, prompt, collects, **options):
    (new,) = runner.setup.requests(as_examples([prompt]), DecodingConfig(**options))
    new.hidden_states = [] if collects else None
    return new


def load(runner, folder):
    return open_drafter(folder, runner.setup.source, None).load(runner.target)


def accepted(request):
    return [each.accepted for each in request.passes]


@pytest.fixture(scope="module")
def useless(target, tmp_path_factory):
    """With the trained drafter's shape and aux layers."""
    return tiny.save_trainable(tiny.make_trainable(target), target, tmp_path_factory.mktemp("bad"))


@pytest.fixture(scope="module")
def drafter_folder(target_folder, prompts_file, tmp_path_factory):
    """It knows the test prompts by heart, and needs their whole context for that."""
    options = {"data": prompts_file, "steps": 40, "answer_tokens": 40, "ttt_start": 0}
    return tiny.overfit(target_folder, tmp_path_factory.mktemp("good"), **options)


@pytest.mark.parametrize("place", [{}, GRAPHS], ids=["eager", "graphs"])
@pytest.mark.parametrize("collects", [True, False])
def test_the_new_drafter_drafts_as_if_it_had_been_there_all_along(
    place, collects, target_folder, drafter_folder, useless
):
    prompt = tiny.PROMPTS[2]
    runner = Engine.load(target_folder, useless, device="cpu", **place)._runner
    reference = Engine.load(target_folder, drafter_folder, device="cpu", **place)._runner
    if collects:
        runner.collected_aux_layers = runner.drafter.aux_layers
    cached, later = (request(runner, prompt, collects, max_new_tokens=30) for _ in range(2))
    running = request(runner, tiny.PROMPTS[1], collects, max_new_tokens=40)
    with closing(runner.new_core(CHAIN)) as core:
        run_to_completion(core, [cached])
        core.add_request(running)
        while running.num_new_tokens < 6:
            core.step()
        runner.swap_drafter(load(runner, drafter_folder), core, CHAIN)
        # A request that is prefilled again gets one more token from that pass.
        num_tokens = len(running.tokens) - (1 if collects else 0)
        num_passes = len(running.passes) + (0 if collects else 1)
        assert running.num_computed_tokens == (len(running.tokens) - 1 if collects else 0)
        run_to_completion(core, [later])
        assert core.stats.num_preemptions == 0

    assert later.tokens == cached.tokens
    assert later.num_cached_tokens == (later.prompt_length - 1 if collects else 0)
    fresh = request(reference, prompt, False, max_new_tokens=30)
    left = len(running.tokens) - num_tokens
    rest = request(reference, running.tokens[:num_tokens], False, max_new_tokens=left)
    reference.decode([fresh, rest], CHAIN, drafting=True)
    assert accepted(later) == accepted(fresh) and later.accepted > cached.accepted + 5
    assert running.tokens == rest.tokens
    assert accepted(running)[num_passes:] == accepted(rest) and rest.accepted > 5


@pytest.mark.parametrize("kind", ["collecting", "any", "graphs", "hybrid"])
def test_no_answer_changes_under_swaps_and_a_tight_budget(kind, target_folder, tmp_path):
    folder = target_folder
    if kind == "hybrid":
        folder = families.make("qwen3.5", tmp_path / "target")
    target = tiny.load_target(folder)
    methods = ["eagle3", "eagle3"] if kind in ("collecting", "hybrid") else ["eagle3", "dflash2"]
    names = [
        tiny.save_trainable(tiny.make_trainable(target, seed, method), target, tmp_path / str(seed))
        for seed, method in enumerate(methods)
    ]
    place = GRAPHS if kind == "graphs" else {}
    runner = Engine.load(folder, names[0], device="cpu", **place)._runner
    drafters = [runner.drafter, load(runner, names[1]), None]
    if kind in ("any", "hybrid"):
        drafters.append(load(runner, folder))  # a language model
    collects = kind in ("collecting", "hybrid")
    if collects:
        runner.collected_aux_layers = runner.drafter.aux_layers
    runner.kv_manager.reserve(9)
    rng, sent = random.Random(0), {}
    with closing(runner.new_core(CHAIN, max_cached_prefixes=4)) as core:
        for seed in range(10):
            prompt = list(range(10, 50)) + [seed + 4] * rng.randint(0, 12)
            options = {"max_new_tokens": rng.randint(8, 20), "seed": seed, "temperature": seed % 2}
            new = request(runner, prompt, collects, **options)
            sent[new] = prompt, options
            core.add_request(new)
            for _ in range(rng.randint(1, 6)):
                core.step()
            others = [each for each in drafters if each is not runner.drafter]
            runner.swap_drafter(rng.choice(others), core, CHAIN)
        run_to_completion(core, [])
    assert runner.kv_manager.num_used_slots == (1 if kind == "graphs" else 0)  # the padding's
    plain = Engine.load(folder, device="cpu")
    for each, (prompt, options) in sent.items():
        assert each.new_tokens == plain.generate(prompt, **options).token_ids


def test_a_drafter_that_the_graphs_cannot_run_is_refused(target_folder, drafter_folder, plain):
    runner = Engine.load(target_folder, drafter_folder, device="cpu", **GRAPHS)._runner
    running = request(runner, tiny.PROMPTS[1], False, max_new_tokens=20)
    with closing(runner.new_core(CHAIN)) as core:
        core.add_request(running)
        core.step()
        with pytest.raises(ForedraftError, match="cannot run in the graphs"):
            runner.swap_drafter(load(runner, target_folder), core, CHAIN)
        run_to_completion(core, [])
    assert running.new_tokens == plain.generate(tiny.PROMPTS[1], max_new_tokens=20).token_ids
    assert running.accepted > 3
