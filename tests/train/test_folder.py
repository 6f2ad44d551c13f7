"""Commands replace and delete only files that we wrote."""

import os
import shutil
from pathlib import Path

import pytest
import stored
import tiny
from stored import collect, contents, refused, train, train_on, weights

from foredraft import DrafterModel, ForedraftError, diagnose, export_drafter
from foredraft.core.files import atomic_folder
from foredraft.train import trainer
from foredraft.train.folder import RunFolder
from foredraft.train.held_out_prompts import HELD_OUT_FILE

pytestmark = pytest.mark.usefixtures("workspace")


def write(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("left_by", ["mkdir", "a run"])
def test_a_model_beside_unfinished_work_is_not_replaced(left_by, overwrite):
    if left_by == "mkdir":
        Path("out/unfinished/data").mkdir(parents=True)
    else:
        with stored.stopped_after_steps(3):
            train()
    shutil.copytree("model", "out", dirs_exist_ok=True)
    with refused(r"holds something else \(config.json\)", "out"):
        train(overwrite=overwrite)


def test_an_empty_work_folder_is_no_leave_to_replace_a_drafter():
    train()
    Path("out/run.json").unlink()
    Path("out/metrics.jsonl").unlink()
    Path("out/unfinished/data").mkdir(parents=True)
    with refused("already holds a drafter", "out"):
        train(seed=1)


@pytest.mark.parametrize(
    "name",
    [
        "unfinished/data/notes.txt",
        "unfinished/data/manifest.json",
        "unfinished/data/training-notes.safetensors",
        "unfinished/data/training-0123456789abcdef.safetensors",
        "unfinished/thesis.partial",
        "unfinished/.tmp-notes",
        "unfinished/.lock",
        "unfinished/drafter.json",
        "unfinished/checkpoint.safetensors",
        "unfinished",
        "download.partial",
        "model.safetensors",
    ],
)
def test_a_users_file_under_a_name_like_ours_is_kept(name):
    write(f"out/{name}", '{"mine": 1}')
    with refused(name, "out"):
        train(overwrite=True)


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "training.png", "run.json", "hidden_state_sanity.json", HELD_OUT_FILE]
)
def test_overwrite_spares_a_users_file_beside_a_drafter(name, drafter_folder):
    shutil.copytree(drafter_folder, "out")
    write(f"out/{name}", '{"step": 1, "loss": 2}\n')
    with refused(f"holds something else \\({name}\\)", "out"):
        train(overwrite=True)


def test_a_feature_set_within_the_work_folder_is_kept():
    collect()
    Path("out/unfinished").mkdir(parents=True)
    Path("out/unfinished/data").symlink_to(Path("set").resolve())
    with refused("holds something else", "set"):
        train(overwrite=True)
    Path("out/unfinished/data").unlink()
    Path("set").rename("out/unfinished/data")
    with refused("is deleted when the run ends", "out"):
        train_on("out/unfinished/data", overwrite=True)


def test_answers_that_another_run_wrote_are_not_dropped_unasked():
    collect()
    with stored.stopped_after_rows(3):
        train()
    with refused("unfinished run with other data", "out"):
        train_on()


def test_files_that_appear_during_a_run_outlive_it(monkeypatch, caplog):
    mine = ["notes.txt", "unfinished/notes.txt", "unfinished/data/a/b", ".unfinished.partial/c"]
    run = trainer.Trainer.run

    def run_and_write(self):
        run(self)
        for name in mine:
            write(f"out/{name}")

    monkeypatch.setattr(trainer.Trainer, "run", run_and_write)
    train()
    ours = {"config.json", "model.safetensors", "metrics.jsonl", "run.json", HELD_OUT_FILE}
    assert contents("out").keys() == ours | set(mine)
    assert "files that the run did not write" in caplog.text


def test_work_that_a_kill_left_after_the_record_is_cleared(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "remove_work", lambda _: None)
        result = train()
    write("out/unfinished/.tmpA1b2C3")  # the safetensors library's
    write("out/unfinished/.checkpoint.safetensors.partial")
    assert train() == result
    assert not Path("out/unfinished").exists()


def test_collect_replaces_only_its_shards():
    collect()
    mine = {"training-notes.safetensors": b"mine", ".thesis.partial": b"mine", "a.txt": b"mine"}
    for name in mine:
        write(f"set/{name}")
    write("set/.training-0123456789abcdef.safetensors.partial")
    assert collect(answer_tokens=3, overwrite=True).conversations == 6
    assert mine.items() <= contents("set").items()
    assert not Path("set/.training-0123456789abcdef.safetensors.partial").exists()


def test_collect_does_not_empty_a_users_lock_file():
    write("set/.lock")
    with refused("holds something else", "set"):
        collect()


@pytest.mark.parametrize("replace", ["train", "save_pretrained"])
def test_a_replaced_export_loses_its_card_and_engine_settings(replace):
    train("first", taps=(1, 2, 3))
    export_drafter("first", "out", to="trtllm")
    write("out/LICENSE")
    if replace == "train":
        train(overwrite=True, seed=1)
    else:
        DrafterModel.from_pretrained("first").save_pretrained("out")
    left = contents("out").keys() - {"metrics.jsonl", "run.json", HELD_OUT_FILE}
    assert left == {"config.json", "model.safetensors", "LICENSE"}


@pytest.mark.parametrize("name", ["README.md", "speculative_config.yaml"])
def test_an_edited_description_is_neither_deleted_nor_left_stale(name):
    train("first", taps=(1, 2, 3))
    export_drafter("first", "out", to="trtllm")
    write(f"out/{name}", Path("out", name).read_text().replace("\n", "\n# Mine.\n", 1))
    with refused(f"{name} was edited", "out"):
        train(overwrite=True)


def test_a_users_own_readme_stays():
    train()
    write("out/README.md")
    before = weights("out")
    train(overwrite=True, seed=1)
    assert weights("out") != before
    assert Path("out/README.md").read_text() == "mine"


@pytest.mark.parametrize("command", ["export", "doctor"])
def test_the_working_folder_is_filled_and_not_replaced(command, workspace, monkeypatch):
    train(target=workspace / "model", taps=(1, 2, 3))
    Path("empty").mkdir(mode=0o750)
    monkeypatch.chdir("empty")
    before = os.stat(".")
    if command == "export":
        export_drafter(workspace / "out", ".", to="vllm")
    else:
        diagnose(
            workspace / "model", workspace / "out", tiny.PROMPTS[:2], fix=".", max_new_tokens=8
        )
    assert {"config.json", "model.safetensors"} <= set(os.listdir("."))
    after = (workspace / "empty").stat()
    assert (after.st_ino, after.st_mode) == (before.st_ino, before.st_mode)
    assert not list(workspace.glob(".*"))


def test_a_file_that_appears_during_an_export_is_kept():
    with (
        pytest.raises(ForedraftError, match="now holds a b"),
        atomic_folder(Path("out")) as partial,
    ):
        write(partial / "a", "ours")
        write(partial / "b", "ours")
        write("out/b")
    assert contents("out") == {"b": b"mine"}


def test_a_mount_point_is_filled_from_within(monkeypatch):
    Path("out").mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda _: True)
    with atomic_folder(Path("out")) as partial:
        assert partial.parent == Path("out").resolve()
        write(partial / "a", "ours")
    assert os.listdir("out") == ["a"]
