"""The engine core, mostly under a scripted drafter whose every hit and miss is known."""

from contextlib import closing

import pytest
import tiny

from foredraft import Engine
from foredraft.core.sampling import Sampler
from foredraft.engine.config import DecodingConfig
from foredraft.engine.core import EngineCore
from foredraft.engine.request import Request

PROMPT = list(range(10, 40))
CHAIN = {"depth": 4, "width": 1, "suffix": False}


@pytest.fixture(scope="module")
def answer(plain):
    tokens = plain.generate(PROMPT, max_new_tokens=61).token_ids
    assert len(tokens) == 61
    return tokens


@pytest.fixture
def scripted(target_folder, answer):
    def generate(rank=lambda step, depth: 0, folder=target_folder, kernels="auto", **options):
        drafter = tiny.Scripted(PROMPT + answer, rank)
        result = tiny.engine_with(folder, drafter, kernels=kernels).generate(PROMPT, **options)
        assert drafter.heard == (PROMPT + answer)[1 : 1 + len(drafter.heard)]
        return result

    return generate


def greedy_request(max_new_tokens):
    return Request(list(PROMPT), len(PROMPT) + max_new_tokens, Sampler(), frozenset())


def test_a_step_returns_its_new_tokens(target_folder, answer):
    engine = tiny.engine_with(target_folder, tiny.Scripted(PROMPT + answer))
    request = greedy_request(9)
    with closing(engine._runner.new_core(DecodingConfig(**CHAIN))) as core:
        core.add_request(request)
        assert core.step() == [(request, answer[:1], None)]
        assert core.step() == [(request, answer[1:6], None)]
        assert core.step() == [(request, answer[6:9], "length")]
        assert core.step() == []


def test_an_aborted_request_gets_no_more_tokens_and_makes_room(target, answer):
    running, waiting, last = (greedy_request(5) for _ in range(3))
    with closing(EngineCore.without_drafter(target, batch_size=1)) as core:
        for request in (running, waiting, last):
            core.add_request(request)
        core.step()
        assert (core.stats.num_running, core.stats.num_waiting) == (1, 2)
        for request in (running, waiting, running):  # the second time does nothing
            core.abort(request)
        assert core.step() == [(last, answer[:1], None)]
        assert core.stats.num_unfinished == 1
    assert running.new_tokens == answer[:1]
    assert waiting.new_tokens == []


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("hits", range(5))
def test_every_accept_length(scripted, answer, hits, kernels):
    result = scripted(lambda _, depth: depth >= hits, kernels=kernels, max_new_tokens=61, **CHAIN)
    assert (result.token_ids, result.target_passes) == (answer, 60 // (hits + 1))


def test_accept_lengths_that_change_every_step(scripted, answer):
    result = scripted(lambda step, depth: depth >= step % 5, max_new_tokens=61, **CHAIN)
    assert (result.token_ids, result.target_passes) == (answer, 20)


@pytest.mark.parametrize(
    ("shape", "passes"),
    [
        ({"tree": [[0], [1], [0, 0], [1, 0], [1, 1], [1, 1, 1]]}, 15),
        ({"tree": [[0], [1], [1, 0], [0, 1]]}, 30),
        ({"tree": [[0], [0, 0], [2]]}, 60),
        ({"depth": 2, "width": 2, "nodes": 6}, 20),  # all k + k * k candidates
        ({"depth": 2, "width": 2, "nodes": 5}, 30),  # [1, 1] is the least likely
        ({"depth": 3, "width": 2, "nodes": 99}, 20),  # [1, 1] is not among the two expanded
        # [0, 0, 0] is likelier than [1], until the length limit leaves no room for it.
        ({"depth": 3, "width": 2, "nodes": 3}, 59),
    ],
)
def test_trees_when_the_truth_is_always_second_best(scripted, answer, shape, passes):
    result = scripted(lambda *_: 1, max_new_tokens=61, suffix=False, **shape)
    assert (result.token_ids, result.target_passes) == (answer, passes)


@pytest.mark.parametrize("count", range(1, 13))
def test_the_length_limit_at_every_place_in_a_path(scripted, answer, count):
    result = scripted(max_new_tokens=count, **CHAIN)
    assert (result.token_ids, result.finish_reason) == (answer[:count], "length")
    assert result.target_passes == (count + 3) // 5


def test_an_end_token_at_every_place_in_a_path(scripted, answer, target_folder, copy_of):
    folder = copy_of(target_folder)
    firsts = [at for at in range(25) if answer[at] not in answer[:at]]
    assert {at % 5 for at in firsts} == set(range(5))
    for at in firsts:
        tiny.edit_json(folder / "generation_config.json", eos_token_id=[0, answer[at]])
        for limit in (at + 1, at + 2, 61):
            result = scripted(folder=folder, max_new_tokens=limit, **CHAIN)
            assert (result.token_ids, result.finish_reason) == (answer[: at + 1], "stop")


def test_a_stop_string_at_every_place_in_a_path(scripted, answer):
    decode, places = tiny.byte_tokenizer().decode, set()
    for end in range(2, 62):
        text = decode(answer[:end], skip_special_tokens=True)
        stop = text[-3:]
        if text[-1].isascii() and answer[end - 1] > 3 and text.index(stop) == len(text) - 3:
            result = scripted(stop=[stop, "never"], **CHAIN)
            assert (result.token_ids, result.text) == (answer[:end], text[:-3])
            assert result.finish_reason == "stop"
            places.add(end % 5)
    assert places == set(range(5))


def test_decoding_ends_with_the_context(target_folder, drafter_folder):
    engine = Engine.load(target_folder, drafter_folder)
    result = engine.generate([7] * 250, depth=8, width=3)
    assert (len(result.token_ids), result.finish_reason) == (6, "length")


def test_chunked_prefill_changes_nothing(tmp_path):
    folder = tiny.make_target(tmp_path / "long", max_position_embeddings=2048)
    target, prompts = tiny.load_target(folder), [list(range(4, 204)) * 6, [9] * 300, [5]]
    drafter = tiny.save_trainable(tiny.make_trainable(target), target, tmp_path / "drafter")
    results = Engine.load(folder, drafter).generate_batch(
        prompts, max_new_tokens=8, batch_size=3, nodes=4
    )
    for prompt, result in zip(prompts, results, strict=True):
        assert result.token_ids == tiny.greedy(folder, prompt, 8)
