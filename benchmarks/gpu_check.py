"""Runs the GPU tests and timings from this source tree, with no network, build or install.

Each part runs in its own process under a time limit, and writes PART.json. The exit status is 1
if a part did not pass, and 2 if the check could not start.
"""

import argparse
import os
import platform
import signal
import sys
import tempfile
import tomllib
from collections import Counter
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from gpu_parts import ROOT, Report, run_part
from gpu_records import Record

DEFAULT_MINUTES = 9.5  # with the start-up, one part then ends within 10 minutes
REPORTED_PACKAGES = ("torch", "triton", "transformers", "kernels", "numpy", "pydantic", "pytest")
TIMING_PACKAGES = ("pydantic", "gguf", "psutil")
TEST_PACKAGES = (
    *TIMING_PACKAGES,
    *("pytest", "accelerate", "matplotlib", "peft", "pillow", "prompt-toolkit"),
)
OLDEST_PYTEST = "pytest>=8"  # for the hook wrappers of tests/gpu_plugin.py


class CannotStart(Exception):
    """The message is one line that names the cause and the fix."""


@dataclass(frozen=True)
class Part:
    arguments: tuple[str, ...]  # for Python
    packages: tuple[str, ...]  # what it needs beside PyTorch and transformers
    cpu_flag: str  # what --cpu adds to its arguments


def tests_part(*selection: str) -> Part:
    pytest = "-m", "pytest", "-m", "gpu", "-p", "gpu_pytest_records", "--verbose", "--tb=short"
    return Part((*pytest, *selection), TEST_PACKAGES, "--cpu-as-gpu")


def timing_part(name: str) -> Part:
    return Part(("benchmarks/gpu.py", "--only", name), TIMING_PACKAGES, "--small")


FOLDERS_WITH_PARTS = ("targets", "methods", "kernels", "nn", "train")
PARTS = {
    "tests-targets": tests_part("tests/targets"),
    "tests-methods": tests_part("tests/methods"),
    "tests-kernels": tests_part("tests/kernels"),
    "tests-training": tests_part("tests/nn", "tests/train"),
    "tests-other": tests_part("tests", *(f"--ignore=tests/{name}" for name in FOLDERS_WITH_PARTS)),
    "decode": timing_part("decode"),
    "train": timing_part("train"),
    "compile": timing_part("compile"),
}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--cpu", action="store_true", help="use the CPU and small shapes")
    parser.add_argument(
        "--out",
        type=Path,
        default=os.environ.get("OUT") or ROOT / "out/gpu-check",
        help="the folder for the JSON files (default: $OUT, or else out/gpu-check)",
    )
    parser.add_argument(
        "--wheels", type=Path, default=ROOT / ".gpu-wheels", help="the folder of `make gpu-wheels`"
    )
    parser.add_argument(
        "--minutes", type=float, default=DEFAULT_MINUTES, help="the time limit of each part"
    )
    args = parser.parse_args(argv)
    for name in args.parts:
        if name not in PARTS:
            raise CannotStart(f"there is no part {name!r}; choose from {', '.join(PARTS)}")
    if not args.minutes > 0:
        raise CannotStart(f"--minutes cannot be {args.minutes}; give a positive number")
    return args


def describe_device(cpu: bool) -> Record:
    for package in ("torch", "transformers"):
        if find_spec(package) is None:
            raise CannotStart(f"{sys.executable} has no {package}; use a Python that has it")
    if cpu:
        return {"device": "cpu", "gpus": []}
    import torch

    if not torch.cuda.is_available():
        raise CannotStart(
            "PyTorch finds no CUDA device; `make gpu-check-cpu` runs the same parts on the CPU"
        )
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return {"device": "cuda", "gpus": gpus, "cuda": torch.version.cuda}


def unpack_wheels(folder: Path, site: Path) -> list[str]:
    # Imported late, since it needs `packaging`, which comes with transformers.
    from gpu_wheels import UnusableWheel, unpack_needed_wheels

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    try:
        return unpack_needed_wheels(folder, [*project["dependencies"], OLDEST_PYTEST], site)
    except UnusableWheel as error:
        raise CannotStart(error) from None


def package_version(name: str, site: Path) -> str | None:
    """The version that a part will import."""
    found = metadata.distributions(name=name, path=[str(site), *sys.path])
    return next((distribution.version for distribution in found), None)


def part_variables(site: Path, cpu: bool) -> dict[str, str]:
    """The environment variables of a part's process."""
    path = [ROOT / "src", ROOT / "tests", site, os.environ.get("PYTHONPATH"), ROOT / "benchmarks"]
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in path if folder),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # GPU images come with plugins of their own
    }
    if cpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables


def summary_line(report: Report) -> str:
    outcomes = Counter(result.get("outcome", "measured") for result in report.results)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    line = f"{report.part}: {report.status} ({counts or 'no results'}; {report.seconds:.0f} s)"
    return f"{line}: {report.reason}" if report.reason else line


def check(args: argparse.Namespace, site: Path) -> list[Report]:
    """Runs the chosen parts, with the wheels that they need unpacked into `site`."""
    environment = describe_device(args.cpu)
    environment["python"] = platform.python_version()
    environment["wheels"] = unpack_wheels(args.wheels, site)
    environment["packages"] = {name: package_version(name, site) for name in REPORTED_PACKAGES}

    reports = [Report(name, environment) for name in dict.fromkeys(args.parts or PARTS)]
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        for report in reports:  # so that no earlier run's file can pass for this run's
            report.save(args.out)
    except OSError as error:
        raise CannotStart(
            f"cannot write to {args.out} ({error.strerror}); set OUT to another folder"
        ) from None

    for report in reports:
        print(f"== {report.part}", flush=True)
        part = PARTS[report.part]
        missing = [name for name in part.packages if package_version(name, site) is None]
        if missing:
            report.status = "failed"
            report.reason = (
                f"{sys.executable} has no {', '.join(missing)}; run `make gpu-wheels` on a "
                f"machine with a network, and copy its folder to {args.wheels}"
            )
            report.save(args.out)
            continue
        command = [sys.executable, *part.arguments]
        if args.cpu:
            command.append(part.cpu_flag)
        run_part(report, command, part_variables(site, args.cpu), args.out, 60 * args.minutes)
    return reports


def main(argv: list[str] | None = None) -> int:
    try:
        args = parse_arguments(argv)
        with tempfile.TemporaryDirectory() as site:
            reports = check(args, Path(site))
    except CannotStart as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("gpu-check: interrupted; the results so far are saved", file=sys.stderr)
        return 130
    print(f"\n== results, in {args.out}", *map(summary_line, reports), sep="\n")
    return 0 if all(report.status == "passed" for report in reports) else 1


if __name__ == "__main__":
    for stop in (signal.SIGTERM, signal.SIGHUP):  # as Ctrl-C does, these end the running part
        if signal.getsignal(stop) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(stop, signal.default_int_handler)
    sys.exit(main())
