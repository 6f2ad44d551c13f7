"""A drafter's files: what is written, and what is refused."""

import json

import pytest
import tiny
import torch
from safetensors.torch import load_file

from foredraft import Engine, ForedraftError
from foredraft.methods.checkpoint import store
from foredraft.targets.source import DeviceConfig, TargetSource

AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture(scope="module")
def source(target_folder):
    return TargetSource(target_folder, DeviceConfig(device="cpu"))


def test_format_version_1(drafter_folder):
    """Users keep these files, and other engines read them: this layout may only ever grow."""
    assert {path.name for path in drafter_folder.iterdir()} == {
        *("config.json", "model.safetensors"),
        *("metrics.jsonl", "run.json", "training.png", "held_out_prompts.jsonl"),
    }
    config = json.loads((drafter_folder / "config.json").read_text())
    assert config["architectures"] == ["LlamaForCausalLMEagle3"]
    assert (config[AUX_LAYERS], config["eagle_config"][AUX_LAYERS]) == ([0, 2, 4], [-1, 1, 3])
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 10000
    assert config["foredraft"].pop("target_sample")["format_version"] == 1
    assert config["foredraft"] | {
        "target": "",
        "target_fingerprint": "",
        "max_trained_length": 0,
    } == {
        "format_version": 1,
        "method": "eagle3",
        "taps": [0, 2, 4],
        "target": "",
        "target_fingerprint": "",
        "max_trained_length": 0,
        "chat_template_kwargs": {},
    }
    tensors = load_file(drafter_folder / "model.safetensors")
    layer = ["input_layernorm", "hidden_norm", "post_attention_layernorm"]
    layer += [f"self_attn.{n}_proj" for n in "qkvo"] + [
        f"mlp.{n}_proj" for n in ("gate", "up", "down")
    ]
    names = ["fc", "norm", "lm_head", *(f"fc_norm.{n}" for n in range(3))]
    names += [f"midlayer.{name}" for name in layer]
    assert tensors.keys() == {f"{name}.weight" for name in names} | {"d2t", "t2d"}
    assert torch.equal(torch.arange(200) + tensors["d2t"], tensors["t2d"].nonzero()[:, 0])


def test_every_missing_or_misshapen_tensor_is_named(source, drafter_folder, copy_of):
    folder = copy_of(drafter_folder)
    whole = (folder / "model.safetensors").read_bytes()
    for name in load_file(drafter_folder / "model.safetensors").keys() - {"t2d"}:
        for change in (
            lambda t, n=name: t.pop(n),
            lambda t, n=name: t.update({n: t[n][1:].clone()}),
        ):
            (folder / "model.safetensors").write_bytes(whole)
            tiny.edit_tensors(folder, change)
            with pytest.raises(ForedraftError, match=name.removeprefix("midlayer.")):
                store.open_drafter(folder, source, False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.update({"enorm.weight": torch.ones(56)}), "nothing uses, enorm.weight"),
        (lambda t: t.update(d2t=t["d2t"] + torch.arange(200)), "must hold offsets"),
    ],
)
def test_bad_tensors_are_refused(source, drafter_folder, copy_of, change, message):
    tiny.edit_tensors(folder := copy_of(drafter_folder), change)
    with pytest.raises(ForedraftError, match=message):
        store.open_drafter(folder, source, False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 64}, "made for another target"),
        ({"vocab_size": 300}, "made for another target"),
        ({AUX_LAYERS: [2, 15, 27]}, "taps layers"),
        ({"fc_norm": False}, "nothing uses, fc_norm.0"),
        ({"layer_types": ["chunked_attention"]}, "layer_types"),
        ({"num_attention_heads": "many"}, "num_attention_heads"),
        ({"eagle_config": {"use_last_layernorm": False}}, "use_last_layernorm"),
        ({"architectures": ["DominoDraftModel"]}, "is Domino"),
        ({"architectures": ["HydraDraftModel"]}, "not a drafter that foredraft reads"),
        ({"foredraft": {"format_version": 2}}, "upgrade foredraft"),
    ],
)
def test_bad_configs_are_refused(source, drafter_folder, copy_of, change, message):
    tiny.edit_json((folder := copy_of(drafter_folder)) / "config.json", **change)
    with pytest.raises(ForedraftError, match=message):
        store.open_drafter(folder, source, False)


def test_other_spellings_draft_alike(target_folder, drafter_folder, copy_of):
    def respell(tensors):
        order = torch.randperm(200)
        tensors["d2t"] = (torch.arange(200) + tensors["d2t"])[order] - torch.arange(200)
        tensors["lm_head.weight"] = tensors["lm_head.weight"][order]
        del tensors["t2d"]
        for name in list(tensors):
            tensors[name.replace("midlayer", "layers.0")] = tensors.pop(name)

    tiny.edit_tensors(folder := copy_of(drafter_folder), respell)
    tiny.edit_json(folder / "config.json", drop=[AUX_LAYERS, "foredraft", "rope_parameters"])
    ours, theirs = (
        Engine.load(target_folder, each).generate_batch(tiny.PROMPTS, depth=3, max_new_tokens=30)
        for each in (drafter_folder, folder)
    )
    assert ours == theirs
    num_accepted = sum(len(each.token_ids) - 1 - each.target_passes for each in ours)
    assert num_accepted > 20


def test_other_weights_of_the_same_shape_need_consent(drafter_folder, tmp_path, caplog):
    other = tiny.make_target(tmp_path, seed=1)
    with pytest.raises(ForedraftError, match="`allow_other_target=True`"):
        Engine.load(other, drafter_folder)
    Engine.load(other, drafter_folder, allow_other_target=True)
    assert "fewer draft tokens" in caplog.text


def test_a_failed_save_leaves_the_old_drafter(target, drafter_folder, copy_of, monkeypatch):
    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    folder = copy_of(drafter_folder)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(store, "save_file", full_disk)
    with pytest.raises(ForedraftError, match="No space left"):
        tiny.save_trainable(tiny.make_trainable(target), target, folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
