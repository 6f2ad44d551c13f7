"""Stored work is known by its content: it may move, and changed inputs are never taken as done."""

import json
import shutil
from pathlib import Path

import families
import pytest
import stored
import tiny
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from stored import collect, refused, train, train_on, weights

from foredraft import export_drafter
from foredraft.cli.main import main
from foredraft.core import digest
from foredraft.data.readers import tables

pytestmark = pytest.mark.usefixtures("workspace")


def scale_a_norm():
    """No sign changes, so the target keeps its fingerprint."""
    tiny.edit_tensors(Path("model"), lambda tensors: tensors["model.norm.weight"].mul_(2))


def change_the_template():
    Path("model/chat_template.jinja").write_text("<think>" + tiny.TEMPLATE)


def swap_two_tokens():
    tokenizer = json.loads(Path("model/tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["p"] = ids["p"], ids["a"]
    Path("model/tokenizer.json").write_text(json.dumps(tokenizer))


def change_the_config():
    tiny.edit_json(Path("model/config.json"), rms_norm_eps=0.1)


CHANGES = {
    "rows": (lambda: stored.write_rows("melon"), "other data"),
    "one-row-less": (lambda: stored.write_rows("apple", 5), "other data"),
    "weights": (scale_a_norm, "other target weights"),
    "template": (change_the_template, "another tokenizer or chat template"),
    "tokenizer": (swap_two_tokens, "another tokenizer or chat template"),
    "config": (change_the_config, "another target config"),
}


def leave_a_run(stage, **options):
    if stage == "finished":
        train(**options)
        return
    with stored.stopped_after_rows(6) if stage == "writing" else stored.stopped_after_steps(3):
        train(**options)


def move_everything(monkeypatch):
    here = Path.cwd()
    monkeypatch.chdir(shutil.copytree(here, here.with_name("somewhere else")))
    shutil.rmtree(here)


@pytest.mark.parametrize("stage", ["writing", "training", "finished"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_run_is_not_passed_off_as_one_on_changed_inputs(name, stage):
    change, message = CHANGES[name]
    leave_a_run(stage)
    change()
    with refused(message, "out"):
        train()
    train(overwrite=True)
    train("fresh")
    assert weights("out") == weights("fresh")


@pytest.mark.parametrize("name", CHANGES)
def test_a_feature_set_keeps_nothing_of_changed_inputs(name):
    change, message = CHANGES[name]
    collect()
    change()
    with refused(message, "set"):
        collect()
    collect(overwrite=True)
    collect("fresh")
    assert stored.tokens_in("set") == stored.tokens_in("fresh")


def test_added_rows_extend_a_feature_set_and_are_other_data_to_a_run():
    collect()
    leave_a_run("training")
    stored.write_rows("apple", 8)
    with stored.counting_rows() as written:
        assert collect().conversations == 8
    assert len(written) == 2
    with refused("other data", "out"):
        train()


def test_a_lower_limit_is_not_met_by_a_larger_set():
    collect()
    with refused("`limit=6`", "set"):
        collect(limit=4)
    assert collect(limit=4, overwrite=True).conversations == 4


def test_a_changed_answer_counts_only_where_answers_are_used():
    def write(answer):
        rows = [{"prompt": f"q{number}", "response": answer} for number in range(4)]
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    write("yes, surely")
    collect("given", answers="data")
    collect("written")
    write("no, never")
    with refused("4 of the 4 stored rows", "given"):
        collect("given", answers="data")
    with stored.counting_rows() as written:
        collect("written")
    assert not written


@pytest.mark.parametrize(("stage", "steps"), [("writing", 6), ("training", 3), ("finished", 0)])
def test_a_moved_and_renamed_run_goes_on(stage, steps, monkeypatch):
    Path("d2t.json").write_text(json.dumps([5] * 200))
    train("straight", draft_vocab="d2t.json")
    leave_a_run(stage, draft_vocab="d2t.json")
    move_everything(monkeypatch)
    for old, new in {
        "model": "m",
        "rows.jsonl": "r.jsonl",
        "out": "o",
        "d2t.json": "v.json",
    }.items():
        Path(old).rename(new)
    with stored.counting_steps() as taken, stored.counting_rows() as written:
        train("o", "m", data="r.jsonl", draft_vocab="v.json")
    assert (len(written), len(taken)) == (0, steps)
    assert weights("o") == weights("straight")
    assert main(["export", "o", "--to", "vllm", "--out", "served", "--target", "m"]) == 0


def test_a_moved_feature_set_and_the_run_on_it_go_on(monkeypatch):
    with stored.stopped_after_rows(2):
        collect()
    move_everything(monkeypatch)
    with stored.counting_rows() as written:
        assert collect().conversations == 6
    assert len(written) == 4
    with stored.stopped_after_steps(3):
        train_on()
    Path("set").rename("renamed")
    with stored.counting_steps() as taken:
        train_on("renamed")
    assert len(taken) == 3
    stored.write_rows("melon")
    collect("renamed", overwrite=True)
    with refused("other data", "out"):
        train_on("renamed")


def test_a_moved_drafter_asks_where_its_target_is(workspace, monkeypatch):
    train(target=workspace / "model")
    move_everything(monkeypatch)
    with refused("which is not there; pass `target`", "."):
        export_drafter("out", "served", to="vllm")


def test_a_folder_named_as_the_answers_changes_nothing():
    leave_a_run("training")
    Path("target").mkdir()
    with stored.counting_steps() as taken:
        train()
    assert len(taken) == 3


def test_a_run_past_writing_needs_its_data_no_more(workspace, caplog):
    data = workspace / "rows.jsonl"
    leave_a_run("training", data=data)
    data.unlink()
    with refused("with `data` .*rows.jsonl", "out"):
        train(data="misspelt.jsonl")
    assert train(data=data).steps == 6
    assert caplog.text.count("only its name was compared") == 1
    stored.write_rows("melon")
    with refused("other data", "out"):
        train(data=data)


def test_a_data_folder_is_known_by_its_data_files():
    Path("rows").mkdir()
    Path("rows.jsonl").rename("rows/a.jsonl")
    train(data="rows")
    Path("rows/README.md").write_text("notes")
    with stored.counting_steps() as taken:
        train(data="rows")
    assert not taken
    stored.write_rows("melon", path="rows/b.jsonl")
    with refused("other data", "out"):
        train(data="rows")


def test_a_hub_data_set_is_known_by_its_rows(monkeypatch):
    rows = [{"prompt": f"apple {number}"} for number in range(6)]
    monkeypatch.setattr(tables, "dataset_records", lambda _: iter(rows))
    result = train(data="owner/name")
    assert train(data="mirror/name") == result
    rows[2] = {"prompt": "melon"}
    with refused("other data", "out"):
        train(data="owner/name")


def test_a_draft_vocabulary_is_known_by_its_file():
    Path("d2t.json").write_text(json.dumps([5] * 20))
    leave_a_run("training", draft_vocab="d2t.json")
    Path("d2t.json").write_text(json.dumps([6] * 20))
    with refused("another `draft_vocab`", "out"):
        train(draft_vocab="d2t.json")


def test_a_warm_start_is_known_by_its_files():
    train("start")
    leave_a_run("training", warm_start="start")
    shutil.copytree("start", "same")
    tiny.edit_tensors(Path("start"), lambda tensors: tensors["fc.weight"].mul_(2))
    with refused("another `warm_start`", "out"):
        train(warm_start="start")
    with stored.counting_steps() as taken:
        train(warm_start="same")
    assert len(taken) == 3


def test_a_run_in_its_warm_starts_own_folder_goes_on():
    train()
    leave_a_run("training", warm_start="out", overwrite=True)
    with stored.counting_steps() as taken:
        train(warm_start="out", overwrite=True)
    assert len(taken) == 3


def test_an_adapter_is_known_by_its_files():
    torch.manual_seed(0)
    lora = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(tiny.reference(Path("model")), lora).save_pretrained("lora")
    result = train(adapter="lora")
    shutil.copytree("lora", "same")
    assert train(adapter="same") == result
    with refused("another adapter", "out"):
        train()
    tiny.edit_json(Path("lora/adapter_config.json"), lora_alpha=1)
    with refused("another adapter", "out"):
        train(adapter="lora")


def test_images_are_known_by_their_bytes(monkeypatch):
    families.make_llava(Path("llava"))
    colours = ["red", "green", "blue"]
    for colour in colours:
        Image.new("RGB", (20, 20), colour).save(f"{colour}.png")
    rows = ({"prompt": "what?", "image": f"{colour}.png"} for colour in colours)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    collect(target="llava", data=Path("rows.jsonl").resolve())
    train(target="llava")
    move_everything(monkeypatch)
    with stored.counting_rows() as written:
        assert collect(target="llava").conversations == 3
        train(target="llava")
    assert not written
    Image.new("RGB", (20, 20), "black").save("red.png")
    with refused("1 of the 3 stored rows", "set"):
        collect(target="llava")
    with refused("other data", "out"):
        train(target="llava")


def test_dumps_are_known_by_their_files():
    def dump(folder, seed):
        Path(folder).mkdir(exist_ok=True)
        torch.manual_seed(seed)
        for number in range(3):
            held = {"input_ids": torch.arange(9) + 10 * number, "loss_mask": torch.ones(9)}
            states = {"hidden_states": torch.randn(9, 56), "aux_hidden_states": torch.randn(9, 56)}
            torch.save(held | states, f"{folder}/{number}.pt")

    options = {"taps": (1,), "ignore_sanity": True}
    dump("dumps", seed=0)
    result = train_on("dumps", **options)
    shutil.copytree("dumps", "same")
    assert train_on("same", **options) == result
    dump("dumps", seed=1)
    with refused("other data", "out"):
        train_on("dumps", **options)


def test_files_too_large_to_read_are_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(digest, "_BLOCK_BYTES", 4)
    monkeypatch.setattr(digest, "_SAMPLED_BYTES", 40)
    paths = [Path(f"{number}.bin") for number in range(4)]
    for path in paths:
        path.write_bytes(bytes(100))
    digests = [digest.digest_large_files(paths)]
    for path in paths:
        path.write_bytes(bytes(50) + b"x" * 50)
        digests.append(digest.digest_large_files(paths))
    assert len(set(digests)) == 5
