"""Training for a quantised GGUF file, on the kernels that decode it."""

import json

import pytest
import stored
import tiny
import tiny_gguf
import torch

from foredraft import Engine
from foredraft.targets.source import TargetSource


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    return tiny_gguf.make_gguf(tmp_path_factory.mktemp("gguf"))


def test_it_learns_from_the_quantised_models_own_states(gguf_file, workspace, monkeypatch):
    held_out, _ = tiny.watch_writing(monkeypatch)
    with stored.counting(TargetSource, "load") as loads:
        result = stored.train(target=gguf_file, steps=30, answer_tokens=24, write_batch_size=None)
    assert len(loads) == 1

    (tokens, prompt_length, states), *_ = held_out
    aux_layers = tuple(json.loads((workspace / "out/config.json").read_text())["foredraft"]["taps"])
    own, widened = (
        tiny.features_of(tiny.load_target(name), tokens, aux_layers).aux_states[: len(states)]
        for name in (gguf_file, tiny_gguf.widened_twin(gguf_file))
    )
    assert torch.equal(states.aux_states, own) and not torch.equal(own, widened)

    engine = Engine.load(gguf_file, result.folder, device="cpu")
    completion = engine.generate(tokens[:prompt_length], max_new_tokens=24)
    assert completion.token_ids == tokens[prompt_length:]


def test_its_stored_features_pass_the_hidden_state_check(gguf_file, workspace):
    stored.collect(target=gguf_file, answer_tokens=48, write_batch_size=None)
    stored.train_on(target=gguf_file, steps=1)
    report = json.loads((workspace / "out/hidden_state_sanity.json").read_text())
    assert report["fault"] is None and report["top1_agreement"] > 0.9
