"""Release 0.1.0 recorded no digests. Changed inputs must show in what it did store."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import stored
import tiny
import vllm_like
from stored import refused

from foredraft import collect_features, train_drafter
from foredraft.datagen import tasks


def change_one_row():
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("row 3", "row 9"))


def change_the_weights():
    tiny.edit_tensors(Path("target"), lambda tensors: [each.neg_() for each in tensors.values()])


def change_the_template():
    Path("target/chat_template.jinja").write_text("<think>" + tiny.TEMPLATE)


CHANGES = {
    "one-row": (change_one_row, "other data"),
    "fewer-rows": (lambda: stored.write_rows("row", 4), "other data"),
    "more-rows": (lambda: stored.write_rows("row", 7), "other data"),
    "weights": (change_the_weights, "other target weights"),
    "template": (change_the_template, "another tokenizer or chat template"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_stopped_run_refuses_changed_inputs(name, anywhere, values):
    change, message = CHANGES[name]
    change()
    with refused(message, "half-run"):
        train_drafter("target", "half-run", **values["runs"]["half-run"]["options"])


@pytest.mark.parametrize("name", [name for name in CHANGES if name != "more-rows"])
def test_a_feature_set_refuses_changed_inputs(name, moved, values):
    (change, message), options = CHANGES[name], values["features"]["options"]
    change()
    with refused(message, "features"):
        collect_features("target", "features", **options)
    collect_features("target", "features", overwrite=True, **options)
    collect_features("target", "fresh", **options)
    assert stored.tokens_in("features") == stored.tokens_in("fresh")


FINISHED = {name: CHANGES[name] for name in ("fewer-rows", "more-rows", "weights")}
FINISHED["no-weights"] = (lambda: Path("drafters/eagle3/model.safetensors").unlink(), "is gone")


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_refuses_changed_inputs(name, moved, values):
    change, message = FINISHED[name]
    change()
    with refused(message, "drafters"):
        train_drafter("target", "drafters/eagle3", **values["drafters"]["eagle3"]["options"])


@pytest.mark.parametrize("name", ["rows.jsonl", "target/chat_template.jinja"])
def test_a_finished_run_is_older_than_a_changed_input(name, in_place, values, caplog):
    options = values["drafters"]["eagle3"]["options"]
    train_drafter("target", "drafters/eagle3", **options)
    assert "has no digest of the data" in caplog.text
    os.utime(name, (time.time() + 5,) * 2)
    with refused("has changed since it was trained", "drafters"):
        train_drafter("target", "drafters/eagle3", **options)


def test_rows_that_are_read_otherwise_now_are_stored_once(moved, values, caplog):
    """The release read these rows as it read those of rows.jsonl."""
    options = values["features"]["options"] | {"data": "richer.jsonl"}
    before = stored.tokens_in("half-features")
    for _ in range(2):
        assert collect_features("target", "half-features", **options).conversations == 6
    assert all(tokens in stored.tokens_in("half-features") for tokens in before)
    assert "3 rows are kept as an earlier release read them" in caplog.text
    collect_features("target", "half-features", overwrite=True, **options)
    assert not any(tokens in stored.tokens_in("half-features") for tokens in before)


def test_text_added_to_a_prompt_is_no_other_reading(moved, values):
    stored.write_rows("A context.\n\nrow")
    with refused("6 of the 6 stored rows", "features"):
        collect_features("target", "features", **values["features"]["options"])


def test_untouched_data_resumes_however_it_is_read_now(in_place, values, monkeypatch):
    for shard in Path("half-run/unfinished/data").glob("*.safetensors"):
        os.utime(shard, (time.time() + 5,) * 2)  # as it was written: after its data
    monkeypatch.setattr(tasks.Tasks, "origin", lambda *_: 1)
    monkeypatch.setattr(tasks.Tasks, "to_answer", None)
    with stored.counting_steps() as taken:
        train_drafter("target", "half-run", **values["runs"]["half-run"]["options"])
    assert len(taken) == 6


@pytest.mark.parametrize("reason", ["date", "server"])
def test_tokens_that_may_rightly_differ_are_no_sign_of_another_template(reason, moved, values):
    """A server's answers were stored as the template renders a history, not as it prompts."""
    options = values["features"]["options"]
    if reason == "date":
        Path("target/chat_template.jinja").write_text("{{ strftime_now('%Y') }}" + tiny.TEMPLATE)
    else:
        change_the_template()
        manifest = Path("features/manifest.json")
        settings = json.loads(manifest.read_text())["settings"]
        tiny.edit_json(manifest, settings=settings | {"answers": "a server"})
    before = stored.tokens_in("features")
    with vllm_like.serving(moved / "target", (1, 3), moved / "states") as server:
        answers = server.url if reason == "server" else "target"
        collect_features("target", "features", answers=answers, **options)
    assert stored.tokens_in("features") == before


def test_a_lost_shard_is_missed(moved, values):
    min(Path("features").glob("training-*")).unlink()
    with refused("manifest says 6 of 84", "features-run"):
        train_drafter("target", "features-run", **values["runs"]["features-run"]["options"])


def test_an_export_loses_its_card_unless_that_was_edited(moved, values):
    options = values["drafters"]["eagle3"]["options"] | {"steps": 1, "overwrite": True}
    edited = shutil.copytree("export", "edited")
    with Path(edited, "README.md").open("a") as card:
        card.write("Licence: mine.\n")
    with refused("README.md was edited", edited):
        train_drafter("target", edited, **options)
    train_drafter("target", "export", **options)
    assert not {"README.md", "speculative_config.yaml"} & set(os.listdir("export"))


def test_another_draft_vocabulary_does_not_get_the_stored_head(moved, values):
    def with_a_file(_, metadata):
        progress = json.loads(metadata["foredraft"])
        progress["settings"]["draft_vocab"] = "d2t.json"
        metadata["foredraft"] = json.dumps(progress)

    stored.edit_safetensors("half-run/unfinished/checkpoint.safetensors", with_a_file)
    Path("d2t.json").write_text(json.dumps([200] * 24))
    options = values["runs"]["half-run"]["options"] | {"draft_vocab": "d2t.json"}
    with refused("another draft vocabulary", "half-run"):
        train_drafter("target", "half-run", **options)
