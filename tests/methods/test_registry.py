"""The method on the contributing page, as a package of its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "contributing.md").read_text()
EXAMPLE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
RELEASED_EXAMPLE = (Path(__file__).parents[1] / "released" / "files" / "stepper.txt").read_text()

USER = """
import json, sys, foredraft
from foredraft.cli.main import main
target, out, prompts = sys.argv[1:]
flags = "--method stepper --steps 80 --answer-tokens 32 --learning-rate 0.01 --device cpu".split()
assert main(["train", target, "--out", out, "--data", prompts, *flags]) == 0
again = ["--warm-start", out, "--out", f"{out}2", "--data", prompts, "--steps", "1"]
assert main(["train", target, *again, "--answer-tokens", "8"]) == 0
foredraft.diagnose(target, out, ["a", "b", "c", "d"], max_new_tokens=16, fix=f"{out}3")
options = {"nodes": 6, "suffix": False, "batch_size": 2, "max_new_tokens": 32, "device": "cpu"}
print(json.dumps(foredraft.benchmark(target, out, prompts, **options)))
"""


def run_with(folder, source, *arguments):
    """Run Python with `source` installed in `folder` as the package stepper."""
    (folder / "stepper").mkdir()
    (folder / "stepper" / "__init__.py").write_text(source)
    info = folder / "stepper-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: stepper\nVersion: 1\n")
    group, point = re.search(r'entry-points\."(.*)"\]\n(.*)', PAGE).groups()
    (info / "entry_points.txt").write_text(f"[{group}]\n" + point.replace('"', ""))
    command = [sys.executable, *map(str, arguments)]
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("source", [EXAMPLE, RELEASED_EXAMPLE], ids=["today's", "released"])
def test_a_method_from_outside_trains_and_decodes(source, target_folder, prompts_file, tmp_path):
    done = run_with(tmp_path, source, "-c", USER, target_folder, tmp_path / "out", prompts_file)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["identical"] == report["prompts"] and report["acceptance_length"] > 1.3


def test_one_that_does_not_load_is_named_in_a_line(tmp_path):
    done = run_with(tmp_path, "METHOD = 1", "-m", "foredraft", "train", "--help")
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "stepper:METHOD" in done.stderr
