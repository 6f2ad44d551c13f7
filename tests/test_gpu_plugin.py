"""However a CUDA test is written, `-m gpu` selects it or the run fails."""

import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent
EVERY_WAY_TO_DECLARE = """
    import pytest

    @pytest.fixture
    def model(gpu):
        return gpu

    def test_fixture(gpu):
        print("device", gpu)

    def test_through_a_fixture(model): ...

    def test_both(each_device): ...

    @pytest.mark.gpu
    def test_mark(): ...

    @pytest.mark.gpu(count=2)
    def test_two(gpu): ...

    def test_cpu_only(): ...
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs pytest with the plugin over the given files, on a machine with `gpus` GPUs."""

    def run(*arguments, gpus=0, **files):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        pytester.makeini("[pytest]\nmarkers = gpu\naddopts = --import-mode=importlib")
        pytester.makepyfile(**{f"tests/{name}": text for name, text in files.items()})
        return pytester.runpytest_inprocess("-p", "gpu_plugin", *arguments)

    return run


@pytest.mark.parametrize(("gpus", "passed"), [(0, 0), (1, 4), (2, 5)])
def test_every_declared_test_is_selected_and_runs_given_enough_gpus(run, gpus, passed):
    result = run("-m", "gpu", "-s", gpus=gpus, test_new=EVERY_WAY_TO_DECLARE)
    result.assert_outcomes(passed=passed, skipped=5 - passed, deselected=2)
    assert ("device cuda" in result.stdout.str()) == (gpus > 0)


def test_the_cpu_stands_in_where_the_device_comes_from_a_fixture(run):
    result = run("-m", "gpu", "-s", "--cpu-as-gpu", test_new=EVERY_WAY_TO_DECLARE)
    result.assert_outcomes(passed=3, skipped=2, deselected=2)
    assert "device cpu" in result.stdout.str()


@pytest.mark.parametrize(
    "probe",
    [
        "@pytest.mark.skipif(not torch.cuda.is_available(), reason='slow')\ndef test_it(): ...",
        "TWO = pytest.mark.skipif(torch.cuda.device_count() < 2, reason='')",
        "DEVICES = ['cpu'] + ['cuda'] * torch.accelerator.is_available()",
        "from torch.cuda import is_available as present",
    ],
)
@pytest.mark.parametrize("file", ["test_new", "helper"])
def test_code_that_looks_for_a_gpu_stops_the_run(run, probe, file):
    result = run(**{file: f"import pytest, torch\n{probe}"})
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"*{file}.py:2 looks for a GPU; instead, take the `gpu` fixture*"])


@pytest.mark.parametrize(
    "skipping",
    [
        "@pytest.mark.skipif(True, reason='needs CUDA')\ndef test_it(): ...",
        "def test_it(): pytest.skip('no GPU here')",
        "pytest.skip('needs two GPUs', allow_module_level=True)",
    ],
)
def test_an_unmarked_test_that_skips_for_want_of_a_gpu_fails(run, skipping):
    result = run(test_new=f"import pytest\n{skipping}")
    assert result.ret != pytest.ExitCode.OK
    result.stdout.fnmatch_lines(["*but it is not a GPU test; take the `gpu` fixture*"])


def test_other_skips_are_left_alone(run):
    result = run(test_new="import pytest\ndef test_it(): pytest.skip('needs vLLM')")
    result.assert_outcomes(skipped=1)


def test_a_gpu_test_in_a_file_that_would_not_be_imported_fails(run, pytester):
    pytester.makeconftest("import pytest\n@pytest.fixture\ndef model(gpu): ...")
    result = run(test_new="def test_it(model): ...")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*`-m gpu` does not import this test's file*"])


def test_files_without_gpu_tests_may_need_packages_that_are_absent(run):
    files = {"test_new": "def test_it(gpu): ...", "test_other": "import an_absent_package"}
    run("-m", "gpu", gpus=1, **files).assert_outcomes(passed=1)


def test_this_suite_uses_the_plugin(tmp_path):
    for name in ("conftest.py", "gpu_plugin.py", "triton_plugin.py", "tiny.py"):
        (tmp_path / "tests").mkdir(exist_ok=True)
        shutil.copy(TESTS / name, tmp_path / "tests")
    shutil.copy(TESTS.parent / "pyproject.toml", tmp_path)
    (tmp_path / "tests/test_new.py").write_text(textwrap.dedent(EVERY_WAY_TO_DECLARE))
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "-m", "gpu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "5/7 tests collected" in done.stdout
