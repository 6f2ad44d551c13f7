"""Other tools' layouts. Each is made from one of ours, and must decode as that trains."""

import json

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from foredraft import Engine, ForedraftError, train_drafter
from foredraft.methods.checkpoint.files import DrafterFiles

AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"
WHOLE = {"draft_vocab_size": tiny.VOCABULARY}


def rewrite(folder, name, rename=lambda key: key):
    path = folder / "model.safetensors"
    held = {rename(key): t.clone() for key, t in load_file(path).items() if rename(key)}
    path.unlink()
    (save_file if name.endswith(".safetensors") else torch.save)(held, folder / name)


def check(trainable, folder, target, **options):
    engine = Engine.load(target.spec.name, folder, device="cpu", **options)
    tiny.assert_decodes_as_trained(trainable, engine._runner.drafter, target)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "drafter.pt", "eagle.safetensors"])
def test_the_original_eagle3_with_no_head(name, target, tmp_path, caplog):
    trainable = tiny.make_trainable(target, fc_norm=False, taps=(1, 2, 3), **WHOLE)
    folder = tiny.save_trainable(trainable, target, tmp_path)
    rewrite(folder, name, lambda key: None if "lm_head" in key else f"model.{key}")
    torch.save({"step": torch.ones(1)}, folder / "training_state.pt")
    drop = ["foredraft", AUX_LAYERS, "rope_parameters", "rope_theta"]
    tiny.edit_json(folder / "config.json", drop=drop, architectures=["LlamaForCausalLM"])
    check(trainable, folder, target)
    for assumption in ("uses the target's", "so the taps are [1, 2, 3]", "no RoPE base"):
        assert assumption in caplog.text


@pytest.mark.parametrize("layout", ["original", "shared head", "modelopt"])
def test_medusa(layout, target, tmp_path, caplog):
    trainable = tiny.make_trainable(target, method="medusa", blocks=2, **WHOLE)
    for head in trainable.model.lm_heads if layout == "shared head" else ():
        head.weight.data = target.head(torch.arange(tiny.VOCABULARY)).weight
    folder = tiny.save_trainable(trainable, target, tmp_path)

    def rename(key):
        kind, head, *rest = key.split(".")
        name = f"{head}.2.weight" if kind == "lm_heads" else f"{head}.{rest[1]}.linear.{rest[2]}"
        kept = kind != "lm_heads" or layout != "shared head"
        return kept and "medusa_heads." * (layout == "modelopt") + name

    config = {"medusa_num_heads": 2, "medusa_num_layers": 2}
    rewrite(folder, "model.safetensors" if layout == "modelopt" else "medusa_lm_head.pt", rename)
    if layout == "modelopt":
        tiny.edit_tensors(
            folder, lambda t: t.update(load_file(f"{target.spec.name}/model.safetensors"))
        )
        config = {"model_type": "llama", "medusa": {"num_medusa_heads": 3, "num_medusa_layers": 2}}
    (folder / "config.json").write_text(json.dumps(config))
    check(trainable, folder, target)
    assert ("left out" if layout == "modelopt" else "the 3 in its weights") in caplog.text


def test_set_overrides_every_spelling_and_notices_a_typo(target, tmp_path, caplog):
    options = {"taps": (0, 1, 3), "rope_parameters": {"rope_theta": 50}, "norm_output": True}
    trainable = tiny.make_trainable(target, **options)
    folder = tiny.save_trainable(trainable, target, tmp_path)
    wrong = {"rope_theta": 9, "rope_parameters": {"rope_theta": 9}, "norm_output": False}
    tiny.edit_json(folder / "config.json", **wrong, **{AUX_LAYERS: [1, 2, 3]})
    check(trainable, folder, target, set={"taps": [0, 1, 3], "rope_theta": 50, "norm_output": True})
    assert "changes nothing" not in caplog.text
    Engine.load(target.spec.name, folder, set="norm_outptu=true")
    assert "norm_outptu=true changes nothing" in caplog.text
    with pytest.raises(ForedraftError, match="KEY=VALUE"):
        Engine.load(target.spec.name, folder, set="norm_output")


@pytest.mark.parametrize("method", ["eagle3", "dflash", "medusa", "mtp"])
def test_a_config_alone_gives_random_weights(method, target, plain, tmp_path, caplog):
    folder = tiny.save_trainable(tiny.make_trainable(target, method=method), target, tmp_path / "d")
    engine = Engine.load(target.spec.name, folder / "config.json")
    assert engine.generate("hi", depth=2).text == plain.generate("hi").text
    assert "random ones" in caplog.text
    (folder / "model.safetensors").rename(folder / "README.md")
    with pytest.raises(ForedraftError, match=r"has no model\.safetensors"):
        Engine.load(target.spec.name, folder)


def test_a_warm_start_takes_overrides(target_folder, drafter_folder, prompts_file, tmp_path):
    options = {"data": prompts_file, "steps": 1, "answer_tokens": 8, "set": "sliding_window=16"}
    train_drafter(target_folder, tmp_path, warm_start=drafter_folder, **options)
    assert json.loads((tmp_path / "config.json").read_text())["layer_types"] == [
        "sliding_attention"
    ]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"architectures": ["PEagleDraftModel"]}, "P-EAGLE"),
        ({"architectures": ["DFlash2BeamDraftModel"]}, "Beam's variant of DFlash 2"),
        ({"architectures": ["DFlashDraftModel"], "projector_type": "domino"}, "Domino"),
        ({"architectures": None, "speculators_model_type": "eagle"}, "EAGLE-1"),
    ],
)
def test_other_variants_are_refused_by_name(change, name, target_folder, drafter_folder, copy_of):
    tiny.edit_json((folder := copy_of(drafter_folder)) / "config.json", **change)
    with pytest.raises(ForedraftError, match=f"is {name},"):
        Engine.load(target_folder, folder)


def test_megatron_is_refused_by_name(target_folder, tmp_path):
    (tmp_path / "iter_0000100").mkdir()
    with pytest.raises(ForedraftError, match="Megatron"):
        Engine.load(target_folder, tmp_path)


def test_a_mask_embedding_is_not_dropped_silently(target, tmp_path):
    folder = tiny.save_trainable(tiny.make_trainable(target, method="dflash"), target, tmp_path)
    torch.save({}, folder / "mask_embedding.pt")
    with pytest.raises(ForedraftError, match="mask_embedding"):
        Engine.load(target.spec.name, folder)


@pytest.mark.parametrize("name", ["pretrained.safetensors", "state_dict.safetensors"])
def test_weights_are_not_taken_for_a_trainers_state(name, drafter_folder, copy_of):
    folder = copy_of(drafter_folder)
    (folder / "model.safetensors").rename(folder / name)
    assert "fc.weight" in DrafterFiles(folder).stored


def test_a_state_file_beside_the_weights_is_left_alone(drafter_folder, copy_of):
    folder = copy_of(drafter_folder)
    (folder / "model.safetensors").rename(folder / "draft.safetensors")
    save_file({"fc.weight": torch.ones(1)}, folder / "ema_state.safetensors")
    assert DrafterFiles(folder).stored["fc.weight"].file.name == "draft.safetensors"
