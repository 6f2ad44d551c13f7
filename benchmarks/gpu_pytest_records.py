"""A pytest plugin that appends each test's outcome to the file given as `--records`."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from gpu_records import Record, append_record

MAX_ERROR_CHARACTERS = 8_000  # the end of a traceback is kept


@dataclass(frozen=True)
class Recorder:
    path: Path

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            append_record(self.path, _record(report))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            append_record(self.path, _record(report) | {"seconds": round(report.duration, 2)})


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--records", type=Path, help="append each outcome to this JSON Lines file")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(config.getoption("records")))


def _record(report: pytest.CollectReport | pytest.TestReport) -> Record:
    record = {"test": report.nodeid, "outcome": report.outcome}
    if report.skipped and isinstance(report.longrepr, tuple):
        _, _, reason = report.longrepr
        record["reason"] = reason.removeprefix("Skipped: ")
    elif not report.passed:
        record["error"] = report.longreprtext[-MAX_ERROR_CHARACTERS:]
    return record
