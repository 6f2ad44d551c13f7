"""Tensor parallelism, data parallelism and KV transfer, against one engine alone."""

import json
from contextlib import closing
from dataclasses import asdict

import pytest
import ranks
import tiny
import torch.distributed as dist

import foredraft
from foredraft import Engine, ForedraftError
from foredraft.data.readers.prompts import as_examples
from foredraft.engine.config import DecodingConfig

TREE = {"depth": 3, "width": 2, "max_new_tokens": 12}
# The second leaves a replica idle throughout, and the third lets each choose its own depth.
RUNS = [
    (tiny.PROMPTS, TREE | {"batch_size": 2}),
    (tiny.PROMPTS[:1], TREE | {"temperature": 0.8, "stop": "zz"}),
    (tiny.PROMPTS[:3], {"max_new_tokens": 12}),
]


@pytest.fixture(scope="module")
def drafters(target_folder, drafter_folder, prompts_file, tmp_path_factory):
    found = {"eagle3": drafter_folder}
    options = {"data": prompts_file, "steps": 40, "answer_tokens": 16}
    kinds = {"mtp": {}, "vanilla": {"modules": 2}, "dflash": {"method": "dflash"}}
    for name, own in kinds.items():
        found[name] = tmp_path_factory.mktemp(name)
        tiny.overfit(target_folder, found[name], **{"method": "mtp", **options, **own})
    return found


def results(engine):
    done = [[asdict(each) for each in engine.generate_batch(p, **options)] for p, options in RUNS]
    return [*done[:2], [each["token_ids"] for each in done[2]]]


def decode(folder, target, *drafters):
    found = {}
    for mode in ("tensor_parallel", "data_parallel"):
        for drafter in drafters:
            engine = Engine.load(target, drafter, cache_gb=0.001, **{mode: 2})
            found[f"{mode} {drafter}"] = results(engine)
        check_outputs_and_abort(engine._runner)
        if mode == "data_parallel":
            check_a_replica_gets_all_of_a_request(engine, Engine.load(target, drafters[-1]))
        with pytest.raises(ForedraftError, match="planted"):
            engine._runner.run_on_driver(planted)
        report = foredraft.benchmark(target, drafters[0], tiny.PROMPTS, **TREE, **{mode: 2})
        assert report["identical"] == 5
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(found))


def check_a_replica_gets_all_of_a_request(engine, alone):
    options = TREE | {"regex": "[a-c]{2,9}", "min_tokens": 5, "prediction": "abc"}
    options |= {"logprobs": 1, "prompt_logprobs": True}
    found = engine.generate_batch(tiny.PROMPTS[:2], **options)
    assert found == alone.generate_batch(tiny.PROMPTS[:2], **options)


def check_outputs_and_abort(runner):
    """The server relies on both, with replicas as without."""
    options = DecodingConfig(batch_size=2, **TREE)
    requests = runner.setup.requests(as_examples(tiny.PROMPTS[:3]), options)

    def work():
        streamed = {request: [] for request in requests}
        with closing(runner.new_core(options)) as core:
            for request in requests:
                core.add_request(request)
            while core.stats.num_unfinished:
                for output in core.step():
                    streamed[output.request] += output.new_tokens
                core.abort(requests[1])  # with two replicas, it is on the second
        return list(streamed.values()), [request.new_tokens for request in requests]

    streamed, new_tokens = runner.run_on_driver(work)
    assert streamed == new_tokens
    assert [len(tokens) for tokens in streamed] == [12, 1, 12]


def planted():
    raise ForedraftError("planted")


def test_two_ranks_give_one_ranks_tokens_and_acceptance(target_folder, drafters, tmp_path):
    names = drafters["eagle3"], drafters["mtp"]
    ranks.launch(decode, 2, tmp_path, target_folder, *names)
    alone = {name: results(Engine.load(target_folder, name)) for name in names}
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        modes = "tensor_parallel", "data_parallel"
        assert found == {f"{mode} {name}": alone[name] for mode in modes for name in names}


def test_parallelism_without_ranks_is_refused(target_folder):
    with pytest.raises(ForedraftError, match="torchrun"):
        Engine.load(target_folder, tensor_parallel=2)


@pytest.mark.parametrize("name", ["eagle3", "mtp", "vanilla", "dflash", "assistant", "suffix"])
def test_a_transferred_request_goes_on_as_one_that_stayed(name, target_folder, drafters):
    drafter = drafters.get(name, target_folder if name == "assistant" else name)
    first, second = (Engine.load(target_folder, drafter) for _ in range(2))
    tree = TREE | ({"width": 1} if name == "suffix" else {"suffix": False})
    accepted = 0
    for prompt in (*tiny.PROMPTS, [7]):
        for options in (tree, tree | {"temperature": 0.3, "seed": 4}, {"max_new_tokens": 1}):
            moved = second.resume(first.prefill(prompt, **options))
            assert moved == first.generate(prompt, **options)
            accepted += len(moved.token_ids) - 1 - moved.target_passes
    assert accepted > (0 if name == "suffix" else 10)
    assert first._runner.kv_manager.num_used_slots == second._runner.kv_manager.num_used_slots == 0


def test_a_transfer_to_another_engine_or_of_rubbish_is_refused(target_folder, drafters):
    data = Engine.load(target_folder, drafters["eagle3"]).prefill("hi")
    other = Engine.load(target_folder, drafters["mtp"])
    with pytest.raises(ForedraftError, match="another drafter"):
        other.resume(data)
    with pytest.raises(ForedraftError, match="no prefilled request"):
        other.resume(data[:-9])
