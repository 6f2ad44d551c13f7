"""What a manifest, a checkpoint, a run's record or a drafter promises is checked on opening."""

import json
import shutil
from pathlib import Path

import pytest
import stored
import tiny
from stored import collect, edit_safetensors, refused, train, train_on, weights

from foredraft import Engine, ForedraftError, export_drafter

pytestmark = pytest.mark.usefixtures("workspace")

CHECKPOINT = Path("out/unfinished/checkpoint.safetensors")


def shard(folder="set"):
    return min(Path(folder).glob("training-*"))


def cut_short(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-100])


def manifest_says(**fields):
    return lambda: tiny.edit_json(Path("set/manifest.json"), **fields)


def shard_is(change):
    return lambda: edit_safetensors(shard(), change)


def swap_in_a_shard():
    """It has as many conversations and tokens as the one that it replaces."""
    stored.write_rows("melon", path="other.jsonl")
    collect("other", data="other.jsonl", taps=(1, 3))
    shutil.copy(shard("other"), shard())


def use_a_token_of_another_vocabulary():
    edit_safetensors(shard(), lambda tensors, _: tensors["tokens"][:1].fill_(tiny.VOCABULARY))
    manifest_says(content_digest=None)()


FAULTS = {
    "lost-shard": (lambda: shard().unlink(), "hold 1 conversations of 14 tokens"),
    "cut-shard": (lambda: cut_short(shard()), "cannot read set/training"),
    "swapped-shard": (swap_in_a_shard, "hold other conversations"),
    "conversations": (manifest_says(conversations=7), "manifest says 7 of 84"),
    "tokens": (manifest_says(tokens=77), "manifest says 6 of 77"),
    "storage": (manifest_says(storage="int8"), "has F32 features, and the manifest says int8"),
    "more-taps": (
        manifest_says(taps=[1, 2, 3]),
        r"\[13, 168\], and the manifest gives \[13, 224\]",
    ),
    "other-taps": (manifest_says(taps=[1, 2]), "made with other taps"),
    "unordered-taps": (manifest_says(taps=[3, 1]), "should be ascending"),
    "too-deep": (manifest_says(taps=[1, 9]), "has 4 layers"),
    "widths": (manifest_says(widths=[28, 112]), "widths"),
    "version-0": (manifest_says(format_version=0), "format_version cannot be 0"),
    "no-mask": (shard_is(lambda tensors, _: tensors.pop("mask")), "lacks the tensor mask"),
    "lengths": (shard_is(lambda tensors, _: tensors["lengths"].add_(1)), "do not fit"),
    "later-shard": (shard_is(lambda _, meta: meta.update(format_version="2")), "a later foredraft"),
    "vocabulary": (use_a_token_of_another_vocabulary, "has tokens that model lacks"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_feature_set_must_be_what_its_manifest_says(name):
    damage, message = FAULTS[name]
    collect(taps=(1, 3))
    damage()
    with refused(message, "set"):
        train_on()
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["lost-shard", "cut-shard", "swapped-shard", "storage"])
def test_collect_mends_a_damaged_set(name):
    collect(taps=(1, 3))
    whole = stored.tokens_in("set")
    FAULTS[name][0]()
    if name != "lost-shard":
        with refused("set", "set"):
            collect(taps=(1, 3))
    collect(taps=(1, 3), overwrite=name != "lost-shard")
    assert stored.tokens_in("set") == whole


def test_features_of_a_slightly_different_target_get_a_warning(caplog):
    collect()
    train_on(out="same")
    assert "was made with" not in caplog.text
    Path("model/chat_template.jinja").write_text("<think>" + tiny.TEMPLATE)
    train_on(out="template")
    assert "made with another tokenizer or chat template" in caplog.text
    name = "model.layers.0.mlp.up_proj.weight"
    tiny.edit_tensors(Path("model"), lambda tensors: tensors[name].mul_(2))
    train_on(out="weights")
    assert "made with other target weights" in caplog.text


def halve_the_weights():
    tiny.edit_tensors(Path("out"), lambda tensors: tensors["fc.weight"].div_(2))


LOSSES = {
    "no-weights": (lambda: Path("out/model.safetensors").unlink(), "model.safetensors is gone"),
    "no-config": (lambda: Path("out/config.json").unlink(), "config.json is gone"),
    "cut": (lambda: cut_short("out/model.safetensors"), "model.safetensors has changed"),
    "other-weights": (halve_the_weights, "model.safetensors has changed"),
    "other-config": (
        lambda: tiny.edit_json(Path("out/config.json"), rope_theta=5),
        "config.json has changed",
    ),
    "no-result": (lambda: tiny.edit_json(Path("out/run.json"), result={}), "run.json is damaged"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_finished_run_must_still_have_its_drafter(name):
    damage, message = LOSSES[name]
    train()
    whole = weights("out")
    damage()
    with refused(message, "out"):
        train()
    train(overwrite=True)
    assert weights("out") == whole


def test_a_record_from_a_later_release_is_left_alone():
    train()
    assert json.loads(Path("out/run.json").read_text())["format_version"] == 1
    tiny.edit_json(Path("out/run.json"), format_version=2)
    with refused("upgrade foredraft", "out"):
        train(overwrite=True)


def test_a_card_quotes_no_record_of_other_weights():
    train(taps=(1, 2, 3))
    halve_the_weights()
    export_drafter("out", "served", to="vllm")
    assert "Nothing has been measured" in Path("served/README.md").read_text()


def progress_says(**fields):
    def change(_, metadata):
        metadata["foredraft"] = json.dumps(json.loads(metadata["foredraft"]) | fields)

    return lambda: edit_safetensors(CHECKPOINT, change)


def keep_one_row(tensors, _):
    """It would be broadcast over the whole matrix."""
    tensors["fc.weight/weight"] = tensors["fc.weight/weight"][:1]


def drop_the_moments(tensors, _):
    for kind in ("step", "exp_avg", "exp_avg_sq"):
        del tensors[f"fc.weight/{kind}"]


def drop_uncounted_weights():
    edit_safetensors(CHECKPOINT, lambda tensors, _: tensors.pop("fc.weight/weight"))
    progress_says(tensors=None)()


BREAKS = {
    "shape": (lambda: edit_safetensors(CHECKPOINT, keep_one_row), "of another drafter"),
    "moments": (lambda: edit_safetensors(CHECKPOINT, drop_the_moments), r"\d+ of its \d+ tensors"),
    "weight": (drop_uncounted_weights, "lacks tensors of fc.weight"),
    "cursor": (progress_says(cursor=5), "a conversation that its run does not have"),
    "step": (progress_says(step=-1), "step cannot be -1"),
    "shard": (lambda: shard("out/unfinished/data").unlink(), "hold 1 conversations"),
    "data": (lambda: shutil.rmtree("out/unfinished/data"), "lacks the conversations"),
    "drafter": (halve_the_weights, "has changed since the unfinished run saved it"),
}


@pytest.mark.parametrize("name", BREAKS)
def test_an_unfinished_run_must_be_what_its_checkpoint_says(name):
    damage, message = BREAKS[name]
    with stored.stopped_after_steps(3):
        train()
    damage()
    with refused(message, "out"):
        train()


def test_a_run_whose_best_drafter_is_gone_saves_another(caplog):
    with stored.stopped_after_steps(3):
        train()
    progress_says(best=99.0)()
    Path("out/model.safetensors").unlink()
    assert train().acceptance_length < 99
    assert Engine.load("model", "out").generate("hi", max_new_tokens=4).token_ids
    assert "best drafter so far is gone" in caplog.text


def test_a_drafter_must_be_what_its_section_says(caplog):
    train(taps=(1, 2, 3))
    config = Path("out/config.json")
    section = json.loads(config.read_text())["foredraft"]
    tiny.edit_json(config, foredraft=section | {"taps": [0, 2, 3]})
    Engine.load("model", "out")
    assert "trained on the taps [0, 2, 3], and its config gives [1, 2, 3]" in caplog.text
    tiny.edit_json(config, foredraft=section | {"method": "dflash"})
    with pytest.raises(ForedraftError, match="was trained as dflash"):
        Engine.load("model", "out")
