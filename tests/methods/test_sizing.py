"""A new drafter has a shape that the engines load, and an older one keeps the shape that it has."""

import json
import os
import signal
from dataclasses import replace

import families
import pytest
import tiny
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from foredraft import Engine, ForedraftError, diagnose, export_drafter, train_drafter
from foredraft.methods.training.sizing import Sizing
from foredraft.train.learner import Learner

# The target's own attention, which earlier releases gave to a new drafter.
COPIED = {
    "num_attention_heads": 6,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5},
}


@pytest.fixture(scope="module")
def odd_target(tmp_path_factory):
    """Six heads in a width of 56, of which RoPE turns half."""
    folder = families.make("phi", tmp_path_factory.mktemp("odd"), num_attention_heads=6)
    return tiny.load_target(folder)


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("width", "heads", "kv_heads", "expected"),
    [
        (5120, 24, 4, (20, 4)),  # Qwen3.5-27B
        (5120, 96, 8, (80, 8)),  # GLM-4.5
        (4096, 96, 8, (64, 8)),  # GLM-4.5-Air
        (2560, 32, 8, (32, 8)),  # Qwen3-4B, whose count divides already
        (80, 6, 3, (5, 1)),
        (80, 6, 6, (5, 5)),
    ],
)
def test_the_head_count_divides_the_width(width, heads, kv_heads, expected, target):
    like = replace(target.spec.shape, width=width, heads=heads, kv_heads=kv_heads)
    shape, _ = Sizing().layer(replace(target.spec, shape=like))
    assert (shape.heads, shape.kv_heads, shape.head_dim) == (*expected, like.head_dim)


@pytest.mark.parametrize("method", ["eagle3", "dflash", "mtp"])
def test_a_new_drafter_has_plain_rope_over_the_whole_head(method, odd_target):
    config, _ = tiny.make_trainable(odd_target, method=method).export()
    assert (config["num_attention_heads"], config["num_key_value_heads"]) == (4, 2)
    assert config["rope_parameters"] == {"rope_type": "default", "rope_theta": 1e4}
    assert "partial_rotary_factor" not in config


@pytest.mark.parametrize(("options", "heads"), [({}, 4), ({"hidden_size": 50}, 2)])
def test_the_default_eagle3_opens_in_transformers(options, heads, odd_target, tmp_path):
    folder = tiny.save_trainable(
        tiny.make_trainable(odd_target, **options), odd_target, tmp_path / "d"
    )
    exported = export_drafter(folder, tmp_path / "out", to="vllm").folder
    assert AutoConfig.from_pretrained(exported).num_attention_heads == heads


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm", "speculators", "llamacpp"])
def test_export_refuses_what_transformers_rejects(engine, odd_target, tmp_path, caplog):
    trainable = tiny.make_trainable(odd_target, num_attention_heads=6, fc_norm=False)
    assert "6 heads do not divide the width of 56" in caplog.text
    folder = tiny.save_trainable(trainable, odd_target, tmp_path / "d")
    with pytest.raises(ForedraftError, match=r"not a multiple.*`num_attention_heads` divides 56"):
        export_drafter(folder, tmp_path / "out", to=engine)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "engine"),
    [
        ({}, "sglang"),
        ({}, "speculators"),
        ({"fc_norm": False}, "llamacpp"),
        ({"method": "dflash", "draft_vocab_size": tiny.VOCABULARY}, "sglang"),
    ],
)
def test_partial_rope_goes_only_to_engines_that_read_it(options, engine, target, tmp_path):
    options = options | {"rope_parameters": COPIED["rope_parameters"], "taps": (1, 2, 3)}
    folder = tiny.save_trainable(tiny.make_trainable(target, **options), target, tmp_path / "d")
    with pytest.raises(ForedraftError, match=r"takes partial_rotary_factor to be 1\.0, not 0\.5"):
        export_drafter(folder, tmp_path / "refused", to=engine)
    exported = export_drafter(folder, tmp_path / "out", to="vllm").folder
    assert config_in(exported)["rope_parameters"]["partial_rotary_factor"] == 0.5


def test_an_older_drafter_decodes_and_doctor_says_that_engines_reject_it(odd_target, tmp_path):
    trainable, name = tiny.make_trainable(odd_target, **COPIED), odd_target.spec.name
    folder = tiny.save_trainable(trainable, odd_target, tmp_path)
    tiny.assert_decodes_as_trained(trainable, Engine.load(name, folder)._runner.drafter, odd_target)
    report = diagnose(name, folder, tiny.PROMPTS[:2], max_new_tokens=8)
    (difference,) = report["engines"]["vllm"]
    assert difference.startswith("transformers rejects its config")


def interrupt(target, out, monkeypatch, **options):
    """Train for two more steps, and stop as a user would."""
    update, steps = Learner.update, []

    def counted(self, rate):
        steps.append(rate)
        if len(steps) == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return update(self, rate)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "update", counted)
        train_drafter(target, out, **options)


@pytest.mark.parametrize("method", ["eagle3", "dflash", "mtp"])
def test_an_older_run_resumes_with_the_targets_attention(method, odd_target, tmp_path, monkeypatch):
    name, old = odd_target.spec.name, tmp_path / "old"
    run = {"method": method, "steps": 6, "limit": 6, "answer_tokens": 8, "device": "cpu"}
    straight = train_drafter(name, tmp_path / "straight", **run, **COPIED).folder

    # An older checkpoint has such weights, with neither the flags nor `fits_engines`.
    interrupt(name, old, monkeypatch, **run, **COPIED)
    path = old / "unfinished" / "checkpoint.safetensors"
    with safe_open(path, "pt") as file:
        progress = json.loads(file.metadata()["foredraft"])
    assert progress.pop("fits_engines")
    progress["settings"] |= dict.fromkeys(COPIED)
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors, path, metadata={"foredraft": json.dumps(progress)})

    interrupt(name, old, monkeypatch, **run)  # its next checkpoint must remember the shape too
    train_drafter(name, old, **run)
    assert (old / "model.safetensors").read_bytes() == (straight / "model.safetensors").read_bytes()
    assert config_in(old)["rope_parameters"] == config_in(straight)["rope_parameters"]
