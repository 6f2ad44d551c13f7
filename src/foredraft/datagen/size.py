"""How large a feature set will be, from one pass over its rows and a sample of their lengths."""

import itertools
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rich import filesize

from foredraft.core.errors import ForedraftError
from foredraft.data.features.feature_set import Manifest, stored_bytes
from foredraft.data.features.shards import row_bytes
from foredraft.datagen.answer_generator import prompt_request
from foredraft.datagen.tasks import Task, Tasks, held_out_of

_SAMPLE = 256


@dataclass(frozen=True)
class SizeEstimate:
    """Answers that are yet to be written count at their longest."""

    records: int | None  # None if there is no end to them, or they were not counted
    tokens_per_record: float
    generated_per_record: float  # of those tokens

    @property
    def tokens(self) -> int:
        return round((self.records or 0) * self.tokens_per_record)

    def bytes(self, manifest: Manifest, rows: int | None = None) -> int:
        rows = (self.records or 0) if rows is None else rows
        size = rows * (20 + 5 * self.tokens_per_record)
        if manifest.storage:
            width, held = (
                len(manifest.taps) * manifest.widths[0] + manifest.widths[1],
                held_out_of(rows),
            )
            each = held * row_bytes(width, "float32")
            each += (rows - held) * row_bytes(width, manifest.storage)
            size += each * (self.tokens_per_record - 1)
        return round(size)


def estimate(tasks: Tasks, limit: int | None, counting: bool, least: int) -> SizeEstimate:
    """`tasks` is used up. A source with under `least` usable rows is refused."""
    with _quiet():
        sample = list(itertools.islice(tasks.pending(limit), _SAMPLE))
    if len(sample) < least:
        reasons = ", ".join(f"{n} {why}" for why, n in tasks.skipped.items() if n)
        fix = tasks.first_problem or "add rows, or raise --limit or --max-length"
        raise ForedraftError(
            f"the data has {len(sample)} usable prompts, and this needs {least} or more "
            f"(rows skipped: {reasons or 'none'}); {fix}"
        )
    rows = len(sample) if len(sample) < _SAMPLE else limit
    if len(sample) == _SAMPLE and counting and tasks.rows is not None:
        usable = len(sample) / tasks.read
        counted = round(usable * tasks.count(limit and round(limit / usable) + 1))
        rows = min(counted, limit or counted)
    sizes = [_tokens(task, tasks) for task in sample]
    return SizeEstimate(rows, *(sum(column) / len(sizes) for column in zip(*sizes, strict=True)))


def check_room(folder: Path, needed: int, budget_gb: float | None, fix: str) -> None:
    there = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    room = min(
        shutil.disk_usage(there).free + stored_bytes(folder), 1e9 * (budget_gb or float("inf"))
    )
    if needed > room:
        raise ForedraftError(
            f"the features need up to {filesize.decimal(needed)}, and {folder} has room for "
            f"{filesize.decimal(int(room))}; lower --limit, pass --storage int8, or {fix}"
        )


def _tokens(task: Task, tasks: Tasks) -> tuple[int, int]:
    if task.given:
        return sum(len(each.tokens) for each in task.given), 0
    length = len(task.prompt.tokens) if task.prompt else prompt_request(tasks, 0).max_length
    total, written = 0, 0 if task.prompt else length
    for turn in ("", *(task.row.followups if task.row else ())):
        length += len(tasks.chat.tokenize(turn, special=False)) + 16 * bool(turn)
        answer = max(0, min(tasks.options.answer_tokens, tasks.max_length - length))
        length += answer
        total, written = total + length * bool(answer), written + answer
    return total, written


@contextmanager
def _quiet() -> Iterator[None]:
    """Bad rows and unused fields are named when they are met for real."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)
