"""Start-up under a real torchrun."""

import json

import pytest
import ranks

from foredraft.cli.main import main


def losses(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if "loss" in record]


def test_ranks_that_torchrun_starts_train_as_one_would(target_folder, tmp_path):
    data = tmp_path / "records.json"
    data.write_text(json.dumps([{"prompt": f"q{n}", "response": "yes " * n} for n in range(2, 8)]))
    command = ["train", str(target_folder), "--data", str(data), "--answers", "data"]
    command += ["--steps", "2", "--batch-tokens", "64", "--device", "cpu"]

    # One process alone refuses --fsdp, so the ranks must have joined.
    two, one = tmp_path / "two", tmp_path / "one"
    stdout, _ = ranks.torchrun(2, "-m", "foredraft", *command, "--fsdp", "--out", two)
    assert main([*command, "--out", str(one)]) == 0

    assert len(losses(two)) == 2
    assert losses(two) == pytest.approx(losses(one), rel=1e-4)
    assert (two / "model.safetensors").exists()
    lines = [line for line in stdout.splitlines() if line]
    assert lines and len(lines) == len(set(lines)), "only rank 0 prints the result"
