"""Every tier through the real entry points, against transformers."""

import inspect
import json
import logging

import families
import pytest
import tiny
import torch
from transformers import Cache

from foredraft import Engine, benchmark, train_drafter
from foredraft.core.layout import causal_layout
from foredraft.targets.source import DeviceConfig, TargetSource

PROMPT, COUNT = list(range(10, 31)), 31  # past every window


@pytest.fixture(scope="module", params=families.NAMES)
def case(request, tmp_path_factory):
    folder = families.make(request.param, tmp_path_factory.mktemp("family"), shard="40KB")
    tiny.remove_end_tokens(folder)
    return request.param, folder


def test_output_is_transformers_whichever_draft_token_is_rejected(case, caplog):
    name, folder = case
    answer = tiny.greedy(folder, PROMPT, COUNT)
    drafter = tiny.Scripted(PROMPT + answer, lambda step, depth: depth >= step % 5)
    with caplog.at_level(logging.INFO, "foredraft"):
        engine = tiny.engine_with(folder, drafter)
    assert f"): {families.tier_of(name)} tier" in caplog.text and "whole text" not in caplog.text
    # A broken crop would only drop to a slower way, with the same text.
    records = inspect.signature(Cache.activate_past_recording).parameters.keys() - {"self"}
    assert not (records and "copies of its state" in caplog.text)

    options = {"max_new_tokens": COUNT, "depth": 4, "suffix": False}
    result = engine.generate(PROMPT, width=1, **options)
    assert (result.token_ids, result.target_passes) == (answer, 10)
    drafter.rank = lambda *_: 1  # the truth is never the first draft token
    result = engine.generate(PROMPT, width=1, **options)
    assert (result.token_ids, result.target_passes) == (answer, 30)
    result = engine.generate(PROMPT, **options | {"depth": 2, "width": 2, "nodes": 6})
    chains = families.tier_of(name) == "opaque"
    assert (result.token_ids, result.target_passes) == (answer, 30 if chains else 10)
    assert ("only chains" in caplog.text) == chains


def test_a_drafter_trains_and_changes_no_output(case, prompts_file, tmp_path):
    _, folder = case
    options = {"steps": 30, "answer_tokens": 16, "learning_rate": 0.01, "device": "cpu"}
    train_drafter(folder, tmp_path, data=prompts_file, **options)
    shape = {"max_new_tokens": 16, "batch_size": 3, "nodes": 4, "suffix": False, "device": "cpu"}
    report = benchmark(folder, tmp_path, tiny.PROMPTS, **shape)
    assert report["identical"] == len(tiny.PROMPTS) and report["acceptance_length"] > 1.1


@torch.no_grad()
def test_the_head_only_target_rebuilds_the_models_logits(case):
    _, folder = case
    source = TargetSource(folder, DeviceConfig(device="cpu"))
    layers, model = source.spec.layers, tiny.reference(folder)
    hidden = source.load().forward(PROMPT, causal_layout(0, 0, len(PROMPT)), (0, 2, layers))
    out = model(torch.tensor([PROMPT]), output_hidden_states=True)
    first, second, last = hidden.aux_states.chunk(3, dim=1)
    close = {"atol": 1e-3, "rtol": 1e-3}
    torch.testing.assert_close(first, out.hidden_states[0][0], **close)
    torch.testing.assert_close(second, out.hidden_states[2][0], **close)

    head_only = source.load_embedding_and_head()
    ids = torch.arange(3, 200, 3)
    for final in (hidden.final, head_only.final_norm(last.contiguous())):
        torch.testing.assert_close(head_only.logits(final), out.logits[0], **close)
    torch.testing.assert_close(head_only.head(ids)(hidden.final), out.logits[0, :, ids], **close)
    assert torch.equal(head_only.embed(ids), model.get_input_embeddings().weight[ids])


@pytest.mark.parametrize("name", ["gemma2", "gemma4", "gpt-oss", "deepseek-v3", "llama4"])
def test_the_pytorch_kernels_sample_the_same_text(name, tmp_path):
    folder, options = families.make(name, tmp_path), {"temperature": 0.7, "max_new_tokens": 24}
    expected = Engine.load(folder, device="cpu", tier="opaque").generate_batch(
        tiny.PROMPTS, **options
    )
    engine = Engine.load(folder, "suffix", device="cpu", tier="hooked", kernels="torch")
    results = engine.generate_batch(tiny.PROMPTS, batch_size=3, depth=3, **options)
    assert [each.token_ids for each in results] == [each.token_ids for each in expected]


def test_a_drafter_is_sized_like_the_last_full_attention_layer(prompts_file, tmp_path):
    folder = families.make("gemma4", tmp_path / "target")
    layers = tiny.reference(folder).model.layers
    assert [layers[n].self_attn.k_proj.out_features for n in (0, 1)] == [2 * 12, 1 * 32]
    assert [layers[n].self_attn.num_key_value_groups for n in (0, -1)] == [2, 4]

    def config(name, **options):
        train_drafter(folder, tmp_path / name, data=prompts_file, steps=1, **options)
        Engine.load(folder, tmp_path / name).generate("hi", nodes=3, max_new_tokens=8)
        saved = json.loads((tmp_path / name / "config.json").read_text())
        assert "per_layer_config" not in saved and "layer_types" not in saved
        return saved["head_dim"], saved["num_key_value_heads"], saved["rope_parameters"]

    assert config("default") == (32, 1, {"rope_type": "default", "rope_theta": 1e6})
    own = {"head_dim": 8, "num_key_value_heads": 2, "rope_parameters": {"rope_theta": 500}}
    assert config("own", **own) == (8, 2, {"rope_type": "default", "rope_theta": 500})
