import logging
import shutil

import families
import pytest
import tiny

import foredraft
from foredraft import Engine
from foredraft.cli.main import main
from foredraft.engine.setup import EngineConfig, Setup
from foredraft.methods.checkpoint.cache import cache_folder, cached_drafter
from foredraft.targets.source import DeviceConfig, TargetSource


def chosen(target, name="auto"):
    return Setup(target, name, EngineConfig()).drafter_name


def put_in_cache(drafter, target, method="eagle3"):
    return shutil.copytree(drafter, cached_drafter(TargetSource(target, DeviceConfig()), method))


def test_train_with_no_out_saves_where_auto_looks(
    target_folder, prompts_file, copy_of, user_cache, tmp_path, capfd
):
    flags = ["--data", str(prompts_file), "--steps", "1", "--answer-tokens", "8"]
    assert main(["train", str(target_folder), *flags, "--dry-run"]) == 0
    assert not user_cache.exists()
    assert main(["train", str(target_folder), *flags]) == 0
    (folder,) = user_cache.glob("drafters/*/eagle3")
    assert f"Saved in {folder}" in capfd.readouterr().out

    moved = copy_of(target_folder)
    assert main(["train", str(moved), *flags]) == 0
    assert "finished already" in capfd.readouterr().err
    assert main(["generate", str(moved), "--drafter", "auto", "--prompt", "hi"]) == 0
    assert f"trained here for this model, in {folder}" in capfd.readouterr().err
    assert chosen(tiny.make_target(tmp_path / "other", seed=1)) == "suffix"
    assert main(["train", str(moved), "--out", ""]) == 2  # as from a variable that is not set


def test_with_nothing_better_it_is_the_suffix_automaton(target_folder, caplog):
    caplog.set_level(logging.INFO, "foredraft")
    assert Engine.load(target_folder, "auto")._runner.setup.drafter_name == "suffix"
    assert f"run `foredraft train {target_folder}`" in caplog.text
    assert chosen(target_folder, "none") is None
    with pytest.raises(foredraft.ForedraftError, match="no trained drafter"):
        foredraft.diagnose(target_folder, "auto")


def test_the_models_own_modules_come_next(tmp_path, caplog):
    folder = families.make_with_mtp(tmp_path, 1)
    assert chosen(folder) == "native"
    tiny.edit_tensors(folder, lambda tensors: tensors.pop("mtp.fc.weight"))
    assert chosen(folder) == "suffix" and "Passing over the model's own MTP" in caplog.text


def test_the_best_of_several_is_taken(target_folder, drafter_folder):
    folders = [put_in_cache(drafter_folder, target_folder, name) for name in "abc"]
    for folder, length in zip(folders, (1.2, 1.9, 1.5), strict=True):
        tiny.edit_json(folder / "run.json", result={"acceptance_length": length})
    assert chosen(target_folder) == str(folders[1])


def flip_a_weight(folder):
    weights = bytearray((folder / "model.safetensors").read_bytes())
    weights[-1] ^= 0x40
    (folder / "model.safetensors").write_bytes(weights)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "run.json").unlink(), "has not finished"),
        (lambda folder: (folder / "run.json").write_text("{"), "run.json is damaged"),
        (lambda folder: (folder / "config.json").unlink(), "config.json is not as"),
        (flip_a_weight, "model.safetensors is not as"),
    ],
)
def test_an_unsound_one_is_passed_over(damage, cause, target_folder, drafter_folder, caplog):
    damage(put_in_cache(drafter_folder, target_folder))
    assert chosen(target_folder) == "suffix" and cause in caplog.text


def test_one_in_another_targets_place_is_passed_over(drafter_folder, tmp_path, caplog):
    other = tiny.make_target(tmp_path, seed=1)
    put_in_cache(drafter_folder, other)
    assert chosen(other) == "suffix" and "whose weights differ" in caplog.text


def test_a_drafters_folder_may_have_that_name(target_folder, drafter_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(drafter_folder, "auto")
    assert chosen(target_folder) == "auto"


def test_the_cache_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("FOREDRAFT_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache_folder() == tmp_path / ".cache/foredraft/drafters"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "foredraft/drafters"
