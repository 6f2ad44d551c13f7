"""Runs one part of gpu_check.py in a process of its own, and keeps its JSON report up to date."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from gpu_records import Record, read_records

ROOT = Path(__file__).resolve().parents[1]
SAVE_INTERVAL_SECONDS = 1.0
MAX_OUTPUT_CHARACTERS = 20_000  # the end of a part's output is kept

Status = Literal["not started", "running", "passed", "failed", "timed out", "interrupted"]


@dataclass
class Report:
    """The contents of a part's JSON file."""

    part: str
    environment: Record
    status: Status = "not started"
    reason: str | None = None  # why it did not pass
    seconds: float = 0.0
    results: list[Record] = field(default_factory=list)
    output: str = ""

    def save(self, folder: Path) -> None:
        """Replaces the file in one step, so that it is valid JSON whenever the run is killed."""
        partial = folder / f"{self.part}.partial"
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")
        partial.replace(folder / f"{self.part}.json")


def run_part(
    report: Report,
    command: list[str],
    variables: Mapping[str, str],
    out: Path,
    limit_seconds: float,
) -> None:
    """Runs `command --records=FILE`, copying its output and records into `report` as they come."""
    with tempfile.TemporaryDirectory() as scratch:
        records, log_path = Path(scratch, "records.jsonl"), Path(scratch, "output.txt")
        records.touch()
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                [*command, f"--records={records}"],
                cwd=ROOT,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        start = time.monotonic()
        with log_path.open(encoding="utf-8", errors="replace") as log:

            def catch_up() -> None:
                text = log.read()
                print(text, end="", flush=True)
                report.output = (report.output + text)[-MAX_OUTPUT_CHARACTERS:]
                report.results = read_records(records)
                report.seconds = round(time.monotonic() - start, 1)

            try:
                report.status = "running"
                while process.poll() is None and time.monotonic() - start < limit_seconds:
                    report.save(out)
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(SAVE_INTERVAL_SECONDS)
                    catch_up()
                report.status, report.reason = _verdict(process.poll(), read_records(records))
            except KeyboardInterrupt:
                report.status = "interrupted"
                raise
            finally:
                # The whole group, since a child left behind would hold the GPU's memory.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                catch_up()
                report.save(out)


def _verdict(exit_code: int | None, results: list[Record]) -> tuple[Status, str | None]:
    if exit_code is None:
        return "timed out", "it reached the time limit, which --minutes sets"
    if exit_code < 0:
        return "failed", f"it was killed by signal {-exit_code}"
    if exit_code > 0:
        return "failed", f"it exited with status {exit_code}"
    if all(result.get("outcome") == "skipped" for result in results):
        return "failed", "it ran no test and measured nothing"
    return "passed", None
