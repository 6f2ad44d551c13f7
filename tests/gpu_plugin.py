"""A pytest plugin that makes `-m gpu` select every test that needs CUDA.

A test gets its device from the `gpu` or `each_device` fixture, which marks it and skips it where
there is no GPU. Any other way of skipping for want of a GPU is an error. An unmarked test that
uses CUDA therefore fails on every machine that has none, CI included.
"""

import ast
import re
from collections.abc import Generator
from pathlib import Path

import pytest
import torch

GPU_FIXTURES = {"gpu", "each_device"}
GPU_PROBE = re.compile(
    r"(cuda|accelerator)\.(is_available|device_count)$|version\.cuda$|is_torch_cuda_available$"
)
GPU_SKIP_REASON = re.compile(r"\b(cuda|gpus?|nccl|triton)\b", re.IGNORECASE)
HOW_TO_MARK = "take the `gpu` fixture or add @pytest.mark.gpu, so that `make gpu-check` runs it"


@pytest.fixture
def gpu(request: pytest.FixtureRequest) -> str:
    """The device of a GPU test: "cuda", or "cpu" under --cpu-as-gpu."""
    return "cpu" if request.config.getoption("cpu_as_gpu") else "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def each_device(request: pytest.FixtureRequest) -> str:
    """Runs a test twice: on the CPU, and as a GPU test."""
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--cpu-as-gpu", action="store_true", help="run the GPU tests on the CPU")


def pytest_sessionstart(session: pytest.Session) -> None:
    """Refuses test code that looks for a GPU by itself, since it could skip without the mark."""
    for path in sorted((session.config.rootpath / "tests").rglob("*.py")):
        line = None if path.samefile(__file__) else _line_that_probes_for_a_gpu(path)
        if line is not None:
            raise pytest.UsageError(f"{path}:{line} looks for a GPU; instead, {HOW_TO_MARK}")


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """`-m gpu` imports only the files with GPU tests. A GPU machine may lack the others' needs."""
    selects_gpu_tests = config.getoption("markexpr") == "gpu"
    if selects_gpu_tests and collection_path.suffix == ".py":
        return None if _declares_gpu_tests(collection_path) else True
    return None


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if "gpu" in _fixtures(item) and not item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.gpu)


@pytest.hookimpl(tryfirst=True)  # before any fixture is made
def pytest_runtest_setup(item: pytest.Item) -> None:
    mark = item.get_closest_marker("gpu")
    if mark is None:
        return
    if not _declares_gpu_tests(item.path):  # it got the mark through another file
        pytest.fail(f"`-m gpu` does not import this test's file; {HOW_TO_MARK}", pytrace=False)
    needed = mark.kwargs.get("count", 1)
    if item.config.getoption("cpu_as_gpu"):
        can_run = needed == 1 and not GPU_FIXTURES.isdisjoint(_fixtures(item))
    else:
        can_run = torch.cuda.is_available() and torch.cuda.device_count() >= needed
    if not can_run:
        pytest.skip("needs a GPU" if needed == 1 else f"needs {needed} GPUs")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if not item.get_closest_marker("gpu"):
        _fail_if_skipped_for_a_gpu(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if isinstance(collector, pytest.Module) and not _declares_gpu_tests(collector.path):
        _fail_if_skipped_for_a_gpu(report)
    return report


def _fail_if_skipped_for_a_gpu(report: pytest.TestReport | pytest.CollectReport) -> None:
    if report.skipped and isinstance(report.longrepr, tuple):
        _, _, reason = report.longrepr
        if GPU_SKIP_REASON.search(reason):
            report.outcome = "failed"
            report.longrepr = f"{reason}, but it is not a GPU test; {HOW_TO_MARK}"


def _fixtures(item: pytest.Item) -> list[str]:
    return getattr(item, "fixturenames", [])


def _syntax_nodes(path: Path) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(path.read_bytes())))
    except SyntaxError as error:
        raise pytest.UsageError(f"{path}:{error.lineno} is not valid Python: {error.msg}") from None


def _declares_gpu_tests(path: Path) -> bool:
    """Whether the file names the `gpu` mark or takes a GPU fixture."""
    return any(
        (isinstance(node, ast.arg) and node.arg in GPU_FIXTURES)
        or (isinstance(node, ast.Attribute) and node.attr == "gpu")
        for node in _syntax_nodes(path)
    )


def _line_that_probes_for_a_gpu(path: Path) -> int | None:
    if not re.search(rb"cuda|accelerator", path.read_bytes()):  # spares parsing most files
        return None
    for node in _syntax_nodes(path):
        if isinstance(node, ast.Attribute):
            names = [ast.unparse(node)]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        if any(GPU_PROBE.search(name) for name in names):
            return node.lineno
    return None
