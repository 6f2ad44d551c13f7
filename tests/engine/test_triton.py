"""Whole models on the Triton kernels, against transformers and against the CPU's own ops."""

from unittest import mock

import families
import pytest
import stored
import tiny
import torch

from foredraft import Engine, collect_features
from foredraft.core.layout import causal_layout
from foredraft.core.sampling import Sampler
from foredraft.engine import setup
from foredraft.engine.executor.cuda_graph.graph import StepGraph
from foredraft.kernels import torch_fixed_attention
from foredraft.targets import source

TREE = {"depth": 3, "width": 2, "nodes": 5, "suffix": False, "max_new_tokens": 6}


@pytest.fixture
def on_triton(triton_on, each_device, monkeypatch):
    """The options that load a model onto the kernels."""
    kernels = triton_on(each_device)
    # These texts are too short to split, and the interpreter takes long even over an empty split.
    monkeypatch.setattr("foredraft.kernels.gpu.attention._MAX_SPLITS", 1)
    choose = source.choose_kernels

    def choose_triton(device, dtype, wanted):
        return kernels if wanted == "auto" else choose(device, dtype, wanted)

    monkeypatch.setattr(source, "choose_kernels", choose_triton)
    return {"device": each_device, "dtype": "float32"}


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss"])
def test_logits_are_transformers(on_triton, name, tmp_path):
    """On our decoder, and inside transformers' forward with windows and sinks."""
    folder = families.make(name, tmp_path)
    target = tiny.load_target(folder, tier=families.tier_of(name), **on_triton)
    tokens = list(range(20, 30))
    with torch.inference_mode():
        found = target.logits(target.forward(tokens, causal_layout(0, 0, len(tokens)), ()).final)
        expected = tiny.reference(folder)(torch.tensor([tokens])).logits[0]
    assert target.kernels.name == "Triton"
    torch.testing.assert_close(found.cpu(), expected, atol=2e-4, rtol=2e-4)


def test_a_hybrid_decodes_trees_on_our_decoder(on_triton, tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": families.HYBRID[:2]}
    folder, prompt = families.make("qwen3.5", tmp_path, **layers), list(range(20, 26))
    answer = tiny.greedy(folder, prompt, 7)
    drafter = tiny.Scripted(prompt + answer, lambda *_: 1)  # the truth is each node's second child
    with mock.patch.object(setup, "open_drafter", return_value=mock.Mock(load=lambda _: drafter)):
        engine = Engine.load(folder, "scripted", tier="dense", **on_triton)
    found = engine.generate(prompt, max_new_tokens=7, depth=2, width=2, nodes=6, suffix=False)
    assert (found.token_ids, found.target_passes) == (answer, 2)
    assert engine._runner.target.kernels.name == "Triton"


def test_graphs_give_the_cpus_tokens_and_acceptance(
    on_triton, target_folder, drafter_folder, caplog
):
    caplog.set_level("INFO")
    reference = Engine.load(target_folder, drafter_folder, device="cpu", kernels="torch")
    engine = Engine.load(target_folder, drafter_folder, compile=True, **on_triton)
    assert "--compile does nothing" in caplog.text
    for options in (TREE, TREE | {"temperature": 0.3, "top_k": 9, "top_p": 0.9}):
        found = engine.generate("hi", **options)
        assert found == reference.generate("hi", **options)
        assert "temperature" in options or found.target_passes < 5


def test_an_eager_step_samples_all_its_nodes_at_once(
    on_triton, target_folder, drafter_folder, monkeypatch
):
    reference = Engine.load(target_folder, drafter_folder, device="cpu", kernels="torch")
    engine = Engine.load(target_folder, drafter_folder, graphs="off", **on_triton)
    options = TREE | {"temperature": 5.0, "top_k": 200, "batch_size": 2, "seed": 1}
    expected = reference.generate_batch(["hi", "first"], **options)
    assert any(each.target_passes < 5 for each in expected), "no draft token was accepted"
    with monkeypatch.context() as patch:
        patch.delattr(Sampler, "sample")
        assert engine.generate_batch(["hi", "first"], **options) == expected
    options |= {"repetition_penalty": 5.0, "max_new_tokens": 3}
    assert engine.generate("hi", **options) == reference.generate("hi", **options)


@pytest.mark.parametrize("graphs", ["on", "off"])
def test_the_sampler_takes_logits_that_a_grammar_and_min_p_have_masked(
    on_triton, graphs, plain, target_folder
):
    engine = Engine.load(target_folder, graphs=graphs, **on_triton)
    options = {"temperature": 3.0, "min_p": 0.3, "top_p": 0.9, "max_new_tokens": 3}
    options |= {"regex": "[a-z]+", "nodes": 0} if graphs == "on" else {}
    assert engine.generate([5], **options) == plain.generate([5], **options)


def test_data_is_written_with_graphs_and_equals_the_cpus(on_triton, target_folder, tmp_path):
    (data := tmp_path / "rows.txt").write_text("a\nb c\nd e f")
    options = {"data": data, "answer_tokens": 4, "answer_temperature": 0.7, "write_batch_size": 3}
    collect_features(target_folder, tmp_path / "cpu", device="cpu", kernels="torch", **options)
    with stored.counting(StepGraph, "__call__") as steps:
        collect_features(target_folder, tmp_path / "triton", **options | on_triton)
    assert len(steps) >= 3
    found, expected = (stored.samples_in(tmp_path / name) for name in ("triton", "cpu"))
    assert len(found) == 3
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)


def test_a_graph_whose_attention_fails_gets_tables_that_suit_pytorch(
    triton_on, plain, target_folder, monkeypatch, caplog
):
    """The probe and prefill pass, since only a graph plans on the device."""
    from foredraft.kernels.gpu import launcher, ops

    def fail(*_):
        raise launcher.KernelFailure("plan_kernel: out of resources")

    kernels = triton_on("cpu")
    widths = []
    attend = torch_fixed_attention.FixedAttend
    monkeypatch.setattr(source, "choose_kernels", lambda *_: kernels)
    monkeypatch.setattr(ops, "plan_on_device", fail)
    monkeypatch.setattr(
        torch_fixed_attention,
        "FixedAttend",
        lambda pages, layout: widths.append(layout.tables.shape[1]) or attend(pages, layout),
    )
    engine = Engine.load(target_folder, device="cpu", graphs="on")
    engine._runner.kv_manager.reserve_positions(100_000)
    assert engine.generate("hi", max_new_tokens=4) == plain.generate("hi", max_new_tokens=4)
    assert widths == [8, 8, 8] and caplog.text.count("attention uses PyTorch's ops") == 1
    kernels._failed_ops.remove("attention")


@pytest.mark.gpu
def test_long_batches_keep_the_cpus_tokens_and_acceptance(target_folder, drafter_folder):
    """It would take minutes in the interpreter."""
    reference = Engine.load(target_folder, drafter_folder, device="cpu", kernels="torch")
    options = TREE | {"batch_size": 5, "max_new_tokens": 150}
    expected = reference.generate_batch(tiny.PROMPTS, **options)
    for graphs in ("on", "off"):
        engine = Engine.load(target_folder, drafter_folder, dtype="float32", graphs=graphs)
        assert engine.generate_batch(tiny.PROMPTS, **options) == expected
        assert engine._runner.target.kernels.name == "Triton"
        assert not engine._runner.target.kernels._failed_ops
