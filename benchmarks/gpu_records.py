"""The JSON Lines file through which a part of gpu_check.py reports each result as it gets it."""

import json
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def append_record(path: Path, record: Record) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


def read_records(path: Path) -> list[Record]:
    """Every complete line. The writer may be in the middle of the last one, or killed there."""
    *complete_lines, _ = path.read_text(encoding="utf-8").split("\n")
    return [json.loads(line) for line in complete_lines]
