"""The CUDA-graph executor against the eager one. Without CUDA, its steps run uncaptured."""

from contextlib import closing

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from foredraft import Engine, ForedraftError
from foredraft.data.readers.prompts import as_examples
from foredraft.engine.config import DecodingConfig
from foredraft.engine.executor.cuda_graph import executor, graph, size_policy, step

TREE = {"depth": 3, "width": 3, "nodes": 7, "suffix": False}
METHODS = {
    "eagle3": {"layers": 2, "sliding_window": 12},
    "dflash": {"method": "dflash", "markov_rank": 4, "sliding_window": 12},
    "dflash2": {"method": "dflash2", "selector_rank": 4},
    "medusa": {"method": "medusa"},
    "mtp": {"method": "mtp"},
}


@pytest.fixture(scope="module", params=METHODS)
def drafter(request, target_folder, prompts_file, tmp_path_factory):
    options = {"steps": 40, "answer_tokens": 40, **METHODS[request.param]}
    out = tmp_path_factory.mktemp(request.param)
    return tiny.overfit(target_folder, out, data=prompts_file, **options)


def both(target, drafter, device, **more):
    place = {"device": device, "kernels": "torch"}
    return [
        Engine.load(target, drafter, graphs="off", **place),
        Engine.load(target, drafter, graphs="on", **place, **more),
    ]


def test_both_executors_give_the_same_tokens_and_acceptance(drafter, each_device, target_folder):
    engines = both(target_folder, drafter, each_device)
    for options in (
        TREE | {"batch_size": 5},
        TREE | {"batch_size": 2, "temperature": 0.5},
        {"depth": 3, "width": 1, "suffix": False, "temperature": 1, "top_k": 9, "top_p": 0.6},
    ):
        eager, graphed = (
            e.generate_batch(tiny.PROMPTS, max_new_tokens=30, **options) for e in engines
        )
        assert eager == graphed
        assert "temperature" in options or sum(c.target_passes for c in graphed) < 5 * 29 / 1.3
    assert engines[1]._runner._graphs._captured


def test_both_executors_draft_the_same_tokens(drafter, target_folder, monkeypatch):
    """Acceptance hardly notices a fault in the deeper, less likely draft tokens."""
    trees = [], []
    for engine, seen in zip(both(target_folder, drafter, "cpu"), trees, strict=True):
        target = engine._runner.target

        def run(attend, ids, aux_layers, seen=seen, run=target.run):
            seen.append(sorted(ids.tolist()))
            return run(attend, ids, aux_layers)

        monkeypatch.setattr(target, "run", run)
        engine.generate(list(range(20, 50)), max_new_tokens=40, **TREE | {"nodes": 21})
    assert trees[0][:9] == trees[1][:9] and len(trees[0][8]) == 22


@pytest.mark.parametrize("name", ["trained", "suffix", None])
def test_the_default_tree_under_a_budget_changes_no_token(
    name, each_device, plain, target_folder, drafter_folder
):
    place = {"device": each_device, "kernels": "torch", "graphs": "on", "cache_gb": 5e-4}
    engine = Engine.load(target_folder, drafter_folder if name == "trained" else name, **place)
    found = engine.generate_batch(tiny.PROMPTS, max_new_tokens=100, batch_size=5)
    expected = plain.generate_batch(tiny.PROMPTS, max_new_tokens=100)
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    assert (sum(len(c.token_ids) - 1 - c.target_passes for c in found) > 0) == bool(name)


def test_compiled_graphs(gpu, target_folder, drafter_folder):
    eager, graphed = both(target_folder, drafter_folder, gpu, compile=True)
    assert eager.generate_batch(tiny.PROMPTS, **TREE) == graphed.generate_batch(
        tiny.PROMPTS, **TREE
    )


def one_step(engine, options, watch):
    """Calls `watch(graph)` inside the third step, when its inputs are in place."""
    runner, decoding, calls = engine._runner, DecodingConfig(batch_size=3, **options), []
    run = graph.StepGraph._checked_run

    def watched(graph):
        calls.append(graph)
        if len(calls) == 3:
            watch(graph, requests)
        return run(graph)

    with pytest.MonkeyPatch.context() as patch, closing(runner.new_core(decoding)) as core:
        patch.setattr(graph.StepGraph, "_checked_run", watched)
        requests = runner.setup.requests(as_examples(tiny.PROMPTS[:3]), decoding)
        for request in requests:
            core.add_request(request)
        while len(calls) < 3:
            core.step()


def test_it_traces_as_one_graph_with_no_host_sync(drafter, target_folder):
    class NoSync(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output} & {*op.tags}, op
            masked = op.name().startswith("aten::index") and "bool" in str([*map(kinds, args)])
            assert not masked and op.name().split(".")[0] not in SYNCING, op
            return op(*args, **kwargs or {})

    def kinds(value):
        return [getattr(each, "dtype", "") for each in value] if isinstance(value, list) else ""

    def watch(graph, _):
        traced = []
        with NoSync():
            expected = graph._call()[0]
        compiled = torch.compile(
            graph._call, fullgraph=True, backend=lambda g, _: traced.append(g) or g
        )
        assert compiled()[0].equal(expected) and len(traced) == 1

    torch.compiler.reset()
    engine = Engine.load(target_folder, drafter, device="cpu", kernels="torch", graphs="on")
    one_step(engine, {"depth": 2, "width": 2, "temperature": 0.7, "top_p": 0.9}, watch)


# Those that read a value, and the one that brings a tensor from the host.
SYNCING = ("aten::nonzero", "aten::masked_select", "aten::_unique2", "aten::lift_fresh")


def test_drafting_leaves_the_target_alone(drafter, target_folder, monkeypatch):
    def watch(graph, requests):
        def state():
            pages = graph._step.pages[0]
            tensors = pages.keys, pages.values, torch.from_numpy(pages.tables)
            lengths = [request.num_computed_tokens for request in requests]
            return [each.tolist() for each in tensors], lengths

        def watched(self, given, pending_states):
            before, lengths = state(), given.lengths.clone()
            tree = draft(self, given, pending_states)
            assert state() == before and given.lengths.equal(lengths)
            sizes.append(int(tree.is_real.sum()))
            return tree

        monkeypatch.setattr(step.FixedStep, "draft", watched)

    draft, sizes = step.FixedStep.draft, []
    one_step(
        Engine.load(target_folder, drafter, device="cpu", kernels="torch", graphs="on"), TREE, watch
    )
    assert sizes == [3 * 8]


def test_attention_reads_the_cache_in_use_and_not_its_budget(target_folder):
    def watch(graph, _):
        assert graph._step.pages[0].keys.shape[2] > 1000
        assert graph._inputs.tables.shape == (8, 2, 3)

    place = {"device": "cpu", "kernels": "torch", "graphs": "on", "cache_gb": 0.05}
    one_step(Engine.load(target_folder, **place), {}, watch)


def test_sizes_are_padded_to_buckets():
    buckets = [executor.bucket(size) for size in (1, 2, 3, 4, 5, 7, 9, 13, 33)]
    assert buckets == [1, 2, 3, 4, 6, 8, 12, 16, 48]


def test_the_size_policy_finds_the_fastest_size_for_each_load():
    policy, last = size_policy.GraphSizePolicy(), {}
    for batch in (1, 64, 1) * 200:
        size = last[batch] = policy.choose(batch)
        policy.learn(
            batch,
            size,
            1 + size.nodes**0.3,
            max(16, batch * (1 + size.nodes) * (1 + 0.1 * size.depth) / 1.5),
        )
    assert (last[1].nodes, last[64].nodes) == (15, 0)


def test_graphs_that_cannot_be_had_are_refused(target_folder):
    with pytest.raises(ForedraftError, match="not on the dense tier"):
        Engine.load(target_folder, graphs="on", tier="hooked")
