"""`--version` for a package that was never installed."""

import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UNKNOWN = "unknown (not installed)"


@pytest.mark.parametrize(
    ("pyproject", "expected"),
    [
        ((ROOT / "pyproject.toml").read_text(), version("foredraft")),
        ('[project]\nname = "another"\nversion = "7.0"', UNKNOWN),
        (None, UNKNOWN),
    ],
    ids=["ours", "another project's", "none"],
)
def test_a_source_tree_runs_without_an_install(pyproject, expected, tmp_path):
    shutil.copytree(ROOT / "src/foredraft", tmp_path / "src/foredraft")
    if pyproject is not None:
        (tmp_path / "pyproject.toml").write_text(pyproject)
    # -E and -S hide PYTHONPATH and site-packages, and with them the installed metadata.
    command = [sys.executable, "-E", "-S", "-m", "foredraft", "--version"]
    done = subprocess.run(command, cwd=tmp_path / "src", capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (expected, "")
