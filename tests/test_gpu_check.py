"""`make gpu-check`: its choice of Python, its parts, their reports and the wheels it brings."""

import importlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import psutil
import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
# Those of our dependencies that installing torch 2.11 and transformers 5.17 brings.
WITH_TORCH_AND_TRANSFORMERS = {
    *("torch", "filelock", "jinja2", "markupsafe"),
    *("transformers", "httpx", "huggingface-hub", "numpy", "pyyaml", "rich", "safetensors"),
    "tokenizers",
}
# The start of a made-up part. Its last argument is --records=FILE.
PART_PREAMBLE = """
import os, signal, subprocess, sys, time
from pathlib import Path
from gpu_records import append_record
def record(**fields): append_record(Path(sys.argv[-1].partition("=")[2]), fields)
"""
PASSES = "record(step_ms=1)"
HANGS_WITH_A_CHILD = """
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
record(child=child.pid)
time.sleep(60)
"""


@pytest.fixture
def gpu_check(monkeypatch):
    # Last on the path, since benchmarks/ and tests/ both have a families.py.
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "benchmarks")])
    return importlib.import_module("gpu_check")


@pytest.fixture
def check(gpu_check, tmp_path, monkeypatch):
    """Runs the CPU form, over made-up parts if any are given. Returns its status and reports."""
    out = tmp_path / "out"
    monkeypatch.setenv("OUT", str(out))

    def check(*arguments, needs=(), **programs):
        parts = {
            name: gpu_check.Part(("-c", PART_PREAMBLE + program), needs, "--small")
            for name, program in programs.items()
        }
        if parts:
            monkeypatch.setattr(gpu_check, "PARTS", parts)
        status = gpu_check.main(["--cpu", "--wheels", str(tmp_path / "wheels"), *arguments])
        return status, {path.stem: json.loads(path.read_text()) for path in out.glob("*")}

    return check


@pytest.fixture
def wheel(tmp_path):
    """Makes a wheel whose one module has `ORIGIN = "wheel"`."""

    def wheel(name, version="1.0", requires=(), tag="py3-none-any"):
        path = tmp_path / f"wheels/{name}-{version}-{tag}.whl"
        path.parent.mkdir(exist_ok=True)
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(f"{name}.py", "ORIGIN = 'wheel'")
            archive.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))
        return path

    return wheel


def assert_ends(pid):
    try:
        process = psutil.Process(pid)
        deadline = time.monotonic() + 10
        while process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, "the part's child is still running"
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        pass


def test_a_failed_part_keeps_its_results_and_the_others_still_run(check):
    status, reports = check(
        raises="record(step_ms=2); raise RuntimeError('out of memory')",
        killed="record(step_ms=3); os.kill(os.getpid(), signal.SIGKILL)",
        passes=PASSES,
    )
    assert status == 1
    assert {name: (each["status"], each["results"]) for name, each in reports.items()} == {
        "raises": ("failed", [{"step_ms": 2}]),
        "killed": ("failed", [{"step_ms": 3}]),
        "passes": ("passed", [{"step_ms": 1}]),
    }
    assert "RuntimeError: out of memory" in reports["raises"]["output"]
    assert reports["killed"]["reason"] == "it was killed by signal 9"


def test_one_part_runs_alone_and_leaves_the_others_files(check):
    assert check("first", first=PASSES, second="sys.exit(1)")[0] == 0
    status, reports = check("second", first="sys.exit(1)", second=PASSES)
    assert status == 0
    assert [reports[name]["status"] for name in ("first", "second")] == ["passed", "passed"]
    assert reports["first"]["environment"]["packages"]["torch"] == metadata.version("torch")


@pytest.mark.parametrize("program", ["", "record(test='a', outcome='skipped')"])
def test_a_part_that_does_nothing_fails(check, program):
    status, reports = check(idle=program)
    assert (status, reports["idle"]["reason"]) == (1, "it ran no test and measured nothing")


def test_a_part_is_stopped_at_the_time_limit_with_its_children(check, gpu_check):
    status, reports = check("--minutes", "0.1", hangs=HANGS_WITH_A_CHILD, passes=PASSES)
    assert status == 1
    assert [reports[name]["status"] for name in ("hangs", "passes")] == ["timed out", "passed"]
    assert_ends(reports["hangs"]["results"][0]["child"])
    assert gpu_check.DEFAULT_MINUTES < 10


def test_an_interrupt_saves_the_results_and_leaves_no_earlier_verdict(check):
    check(later=PASSES)
    interrupts = "record(step_ms=2); os.kill(os.getppid(), signal.SIGINT); time.sleep(60)"
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status, reports = check(stopped=interrupts, later=PASSES)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert status == 130
    assert reports["stopped"]["status"] == "interrupted"
    assert reports["stopped"]["results"] == [{"step_ms": 2}]
    assert reports["later"]["status"] == "not started"


def test_results_are_on_disk_while_the_part_runs(check):
    waits_for_its_report = """
record(step_ms=2)
while "step_ms" not in Path(os.environ["OUT"], "part.json").read_text():
    time.sleep(0.1)
"""
    assert check("--minutes", "1", part=waits_for_its_report)[0] == 0


def test_only_the_wheels_that_are_needed_are_used(check, wheel):
    absent = wheel("absent", requires=["mdurl>=99", "pluggy>=99; extra == 'dev'"])
    too_old_here = wheel("mdurl", "99")
    wheel("pluggy", "99")
    wheel("rich", "99", tag="cp27-cp27m-win32")
    program = """
import absent, mdurl, pluggy
record(origins=[getattr(module, "ORIGIN", "machine") for module in (absent, mdurl, pluggy)])
"""
    status, reports = check(part=program, needs=("absent",))
    assert status == 0
    assert reports["part"]["results"] == [{"origins": ["wheel", "wheel", "machine"]}]
    assert reports["part"]["environment"]["wheels"] == [absent.name, too_old_here.name]


def test_a_missing_package_is_named_with_the_fix(check):
    status, reports = check(part=PASSES, needs=("absent",))
    assert status == 1
    assert "has no absent; run `make gpu-wheels`" in reports["part"]["reason"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda wheel: wheel("absent", tag="cp27-cp27m-win32"), "make gpu-wheels WHEELS_PYTHON=3."),
        (lambda wheel: wheel("absent").write_text("cut short"), "is damaged; copy it again"),
        (lambda wheel: (wheel("absent", "1"), wheel("absent", "2")), "two wheels of absent"),
        (lambda wheel: wheel("absent").with_name("a.whl").touch(), "not named like a wheel"),
    ],
)
def test_an_unusable_wheel_gets_one_line(check, wheel, spoil, message, capsys):
    spoil(wheel)
    assert check(part=PASSES) == (2, {})
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no CUDA device; `make gpu-check-cpu`"),
        (["--cpu", "decoed"], "no part 'decoed'; choose from tests-targets"),
        (["--cpu", "--minutes", "0"], "give a positive number"),
        (["--cpu", "--out", __file__], "set OUT to another folder"),
    ],
)
def test_a_check_that_cannot_start_gets_one_line(
    gpu_check, arguments, message, monkeypatch, capsys
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_parts_run_every_gpu_test_once_with_nothing_built(gpu_check, tmp_path):
    def collect(*arguments):
        options = ["--collect-only", "--verbosity=-1"]
        variables = gpu_check.part_variables(tmp_path, cpu=True)
        command = [sys.executable, *arguments, *options]
        printed = subprocess.check_output(command, cwd=ROOT, env=variables, text=True)
        return [line for line in printed.splitlines() if "::" in line]

    # Spelled so that the plugin imports every file, as it does not for a plain `-m gpu`.
    every = collect("-m", "pytest", "-m", "(gpu)")
    parts = [part for part in gpu_check.PARTS.values() if "pytest" in part.arguments]
    (tmp_path / "unbuilt.py").write_text("import sys; sys.modules['foredraft.kernels._cpu'] = None")
    options = "-p", "unbuilt", f"--records={tmp_path / 'records'}"
    assert len(every) >= 49
    assert sorted(test for p in parts for test in collect(*p.arguments, *options)) == sorted(every)


def test_each_tests_outcome_is_recorded(check, gpu_check, tmp_path, monkeypatch):
    tests = """
        import pytest

        @pytest.mark.gpu
        def test_passes(): ...

        @pytest.mark.gpu
        def test_fails(): assert 1 + 1 == 3

        @pytest.mark.gpu
        def test_skips(): pytest.skip("needs 2 GPUs")
    """
    (tmp_path / "test_made_up.py").write_text(textwrap.dedent(tests))
    part = gpu_check.tests_part(str(tmp_path / "test_made_up.py"), "-p", "no:cacheprovider")
    monkeypatch.setattr(
        gpu_check, "PARTS", {"tests": gpu_check.Part(part.arguments, part.packages, "--quiet")}
    )
    status, reports = check()
    passed, failed, skipped = reports["tests"]["results"]
    assert status == 1
    assert passed["test"].endswith("::test_passes") and passed["outcome"] == "passed"
    assert failed["outcome"] == "failed" and "assert (1 + 1) == 3" in failed["error"]
    assert (skipped["outcome"], skipped["reason"]) == ("skipped", "needs 2 GPUs")


def test_the_timing_parts_give_every_figure(check):
    status, reports = check("decode", "train")
    assert status == 0, reports
    steps = [each for each in reports["decode"]["results"] if "step_ms" in each]
    assert [(each["mode"], each["batch"], each["name"]) for each in steps] == [
        (mode, batch, name)
        for mode in ("eager", "graphs")
        for batch in (1, 8)
        for name in ("plain", "tree")
    ]
    assert [each["depth"] for each in reports["train"]["results"]] == [1, 3]


def make_commands(*arguments):
    """What make would run."""
    inherited = ("MAKEFLAGS", "PYTHON", "VENV", "PARTS", "WHEELS")
    variables = {name: value for name, value in os.environ.items() if name not in inherited}
    command = ["make", "--dry-run", "--no-print-directory", *arguments]
    return subprocess.check_output(command, cwd=ROOT, env=variables, text=True)


def test_make_installs_only_if_no_python_has_torch(tmp_path):
    no_venv = f"VENV={tmp_path / 'venv'}"
    commands = make_commands("gpu-check-cpu", no_venv, f"PYTHON={sys.executable}", "PARTS=train")
    script = "benchmarks/gpu_check.py --wheels '.gpu-wheels'"
    assert commands == f"{sys.executable} {script} --cpu train\n"

    commands = make_commands("gpu-check", no_venv, "PYTHON=false")
    assert commands.splitlines()[0].endswith("make install")
    assert commands.strip().endswith(f"{tmp_path}/venv/bin/python {script}")


def test_the_wheels_cover_what_torch_and_transformers_do_not_bring(gpu_check):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {canonicalize_name(Requirement(text).name) for text in project["dependencies"]}
    needed |= set(gpu_check.TEST_PACKAGES)
    gathered = set(make_commands("gpu-wheels").split())
    assert needed - WITH_TORCH_AND_TRANSFORMERS - gathered == set()
