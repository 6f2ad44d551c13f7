"""What the graph executor does before it is asked: the next step, and capture at start-up."""

import random
from contextlib import closing

import pytest
import tiny

from foredraft import Engine
from foredraft.data.readers.prompts import as_examples
from foredraft.engine.config import DecodingConfig
from foredraft.engine.executor.cuda_graph import executor
from foredraft.engine.executor.cuda_graph.graph import StepGraph

PLACE = {"device": "cpu", "kernels": "torch", "graphs": "on"}


def test_the_next_step_is_under_way_when_a_step_returns(target_folder, monkeypatch):
    runner = Engine.load(target_folder, **PLACE)._runner
    launches = []
    launch = StepGraph.__call__
    monkeypatch.setattr(StepGraph, "__call__", lambda *args: launches.append(1) or launch(*args))
    options = DecodingConfig(max_new_tokens=4)
    (request,) = runner.setup.requests(as_examples(["hi"]), options)
    assert [len(launches) for _ in runner.steps(request, options)] == [0, 2, 3, 3]


def test_the_time_in_which_a_step_ran_ahead_counts_as_decoding(target_folder, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(executor, "perf_counter", lambda: now[0])
    runner = Engine.load(target_folder, **PLACE)._runner
    options = DecodingConfig(max_new_tokens=5)
    (request,) = runner.setup.requests(as_examples(["hi"]), options)
    for _ in runner.steps(request, options):
        now[0] += 1
    assert request.decode_seconds == 3  # all of the four steps but the first ran ahead


@pytest.mark.parametrize(
    ("tree", "cache_gb"),
    [({}, 4.5e-4), ({"depth": 3, "width": 2}, 4.5e-4), ({"nodes": 0}, 2.8e-4)],
    ids=["default", "fixed", "plain"],
)
def test_arrivals_aborts_and_preemption_change_no_token(
    each_device, plain, target_folder, drafter_folder, tree, cache_gb
):
    """Each comes while a step is under way. Some arrivals need the eager executor."""
    place = PLACE | {"device": each_device, "cache_gb": cache_gb}
    runner = Engine.load(target_folder, drafter_folder, **place)._runner
    options = DecodingConfig(batch_size=4, max_new_tokens=70, **tree)
    expected = [each.token_ids for each in plain.generate_batch(tiny.PROMPTS, max_new_tokens=70)]
    requests = runner.setup.requests(as_examples(tiny.PROMPTS * 3), options)
    requests[6].top_logprobs = 1
    rng = random.Random(0)
    waiting = list(requests)
    aborted = set()
    with closing(runner.new_core(options)) as core:
        while waiting or core.stats.num_unfinished:
            if waiting and rng.random() < 0.2:
                core.add_request(waiting.pop(0))
            for request in requests[1::4]:
                if request.num_new_tokens > 20 and not request.finish_reason:
                    core.abort(request)
                    aborted.add(request)
            core.step()
        assert core.stats.num_preemptions > 0
    assert aborted
    for request, tokens in zip(requests, expected * 3, strict=True):
        length = request.num_new_tokens if request in aborted else len(tokens)
        assert request.new_tokens == tokens[:length]


def test_no_request_waits_for_a_graph_that_was_captured_at_the_start(
    each_device, plain, target_folder, drafter_folder
):
    place = PLACE | {"device": each_device, "cache_gb": 0.01}
    engine = Engine.load(target_folder, drafter_folder, **place)
    options = {"batch_size": 3, "max_new_tokens": 12}
    engine._runner.capture_graphs(DecodingConfig(**options))
    captured = dict(engine._runner._graphs._captured)
    assert len(captured) == 3 * 3 * 3  # batch sizes, tree sizes and sampling modes
    for sampling in ({}, {"temperature": 0.7, "top_p": 0.9}):
        found = engine.generate_batch(tiny.PROMPTS[:3], **options, **sampling)
        expected = plain.generate_batch(tiny.PROMPTS[:3], **options, **sampling)
        assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    assert engine._runner._graphs._captured == captured
