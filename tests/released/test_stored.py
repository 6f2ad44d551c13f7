"""What release 0.1.0 stored opens, resumes, and gives the values that it gave then."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from stored import contents

from foredraft import Engine, collect_features, train_drafter
from foredraft.core.draft_node import DraftNode
from foredraft.core.span import Span
from foredraft.data.features.feature_set import FeatureSet, Manifest
from foredraft.datagen.options import DataConfig
from foredraft.datagen.storage.released import released_origins
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.targets.source import DeviceConfig, TargetSource

METHODS = ["eagle3", "dflash", "medusa", "mtp"]


def figures_of(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("method", "folder"), [*((name, f"drafters/{name}") for name in METHODS), ("eagle3", "export")]
)
@torch.inference_mode()
def test_a_drafter_gives_the_recorded_logits(method, folder, moved, values):
    source = TargetSource("target", DeviceConfig(device="cpu"))
    target = source.load()
    drafter = open_drafter(folder, source, False).load(target)
    tokens = list(range(10, 20))
    drafter.reset(1)
    drafter.observe({1: Span.cut(tokens, 0, tiny.features_of(target, tokens, drafter.aux_layers))})
    root = DraftNode(1, tokens[-1])
    first = drafter.expand([root])[0].clone()
    second = drafter.expand([DraftNode(1, 20, 1, given=root.state)])[0]
    expected = torch.tensor(values["drafters"][method]["logits"])
    torch.testing.assert_close(torch.stack([first, second]), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_decoding_and_handover_bytes_give_the_recorded_tokens(method, moved, values):
    recorded = values["drafters"][method]
    engine = Engine.load("target", f"drafters/{method}", device="cpu")
    decoded = engine.generate(values["prompt"], **values["chain"])
    resumed = engine.resume(Path(f"handover/{method}.bin").read_bytes())
    assert decoded.token_ids == resumed.token_ids == recorded["token_ids"]
    assert decoded.target_passes == resumed.target_passes == recorded["target_passes"]


def test_handover_bytes_without_a_drafter_resume(moved, values):
    resumed = Engine.load("target", device="cpu").resume(Path("handover/plain.bin").read_bytes())
    assert resumed.token_ids == values["drafters"]["eagle3"]["token_ids"]


@pytest.mark.parametrize("name", ["half-run", "early-run", "features-run"])
def test_a_stopped_run_ends_as_one_that_was_left_alone(name, anywhere, values):
    recorded, before = values["runs"][name], figures_of(name)
    result = train_drafter(recorded["target"], name, **recorded["options"])
    figures = figures_of(name)
    assert figures[: len(before)] == before, "it started again"
    losses = [row["loss"] for row in figures if "loss" in row]
    assert losses == pytest.approx(recorded["losses"], rel=2e-3)
    assert result.acceptance_length == recorded["acceptance_length"]
    assert not Path(name, "unfinished").exists()
    assert train_drafter(recorded["target"], name, **recorded["options"]) == result


def test_a_finished_run_is_not_trained_again(anywhere, values):
    recorded, before = values["drafters"]["eagle3"], contents("drafters/eagle3")
    result = train_drafter("target", "drafters/eagle3", **recorded["options"])
    assert (result.acceptance_length, result.steps) == (recorded["acceptance_length"], 40)
    assert contents("drafters/eagle3") == before


@pytest.mark.parametrize("name", ["features", "half-features"])
def test_collect_keeps_the_stored_rows_and_adds_the_rest(name, anywhere, values):
    recorded = values["features"]
    shards = {path.name: path.read_bytes() for path in Path(name).glob("*.safetensors")}
    result = collect_features("target", name, **recorded["options"])
    assert shards.items() <= contents(name).items()
    stored = FeatureSet(result.folder, Manifest.read(result.folder))
    assert stored.written == result.conversations == 6
    conversations = [stored.conversation(index) for index in range(6)]
    assert [each.tokens for each in conversations] == recorded["tokens"]
    sums = [float(each.features.aux_states.abs().sum()) for each in stored.fetch(conversations)]
    assert sums == pytest.approx(recorded["sums"], rel=1e-3)


def test_a_drafter_is_a_warm_start(moved, values):
    recorded = values["drafters"]["dflash"]
    rows = {name: recorded["options"][name] for name in ("data", "answer_tokens", "device")}
    train_drafter("target", "warm", warm_start="drafters/dflash", steps=1, **rows)
    assert figures_of("warm")[0]["acceptance_length"] == recorded["acceptance_length"]


@pytest.mark.parametrize("answers", ["target", "data"])
def test_a_row_of_each_schema_is_found_by_its_stored_key(answers, moved):
    rows = json.loads(Path("keys.json").read_text())["rows"].values()
    Path("all.jsonl").write_text("\n".join(json.dumps(row["record"]) for row in rows))
    found = released_origins("all.jsonl", DataConfig(answers=answers), "/tmp/example/all.jsonl")
    for row, keys in zip(rows, found, strict=True):
        assert row[answers] in keys, row["record"]
