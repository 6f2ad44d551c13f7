"""How large a feature set will be, from a count of its records and a sample of their lengths."""

import itertools
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rich import filesize

from foredraft.core.errors import ForedraftError
from foredraft.core.files import nearest_existing
from foredraft.data.features.feature_set import stored_bytes
from foredraft.data.features.shards import Storage, row_bytes
from foredraft.datagen.answer_generator import prompt_request
from foredraft.datagen.tasks import Task, Tasks, num_held_out

_SAMPLE_SIZE = 256  # records
_TEMPLATE_TOKENS_PER_TURN = 16  # allowed for the tags around a later user turn
# Beside its hidden states, a shard stores these.
_BYTES_PER_CONVERSATION = 20  # a key, an origin and a length
_BYTES_PER_TOKEN = 5  # an id and a mask


@dataclass(frozen=True)
class SizeEstimate:
    """The size of a feature set. Answers that are yet to be generated count at their longest."""

    records: int | None  # None if there is no end to them, or they were not counted
    tokens_per_record: float
    generated_per_record: float  # of those tokens

    @property
    def tokens(self) -> int:
        return round((self.records or 0) * self.tokens_per_record)

    def bytes(self, row_width: int, storage: Storage | None, records: int | None = None) -> int:
        """The disk space for so many records. Default: all."""
        if records is None:
            records = self.records or 0
        size = records * (_BYTES_PER_CONVERSATION + _BYTES_PER_TOKEN * self.tokens_per_record)
        if storage:
            held_out = num_held_out(records)
            bytes_per_position = held_out * row_bytes(row_width, "float32")
            training = records - held_out
            bytes_per_position += training * row_bytes(row_width, storage)
            size += bytes_per_position * (self.tokens_per_record - 1)
        return round(size)


class _TokenCount(NamedTuple):
    """The most tokens that one record stores, and the most that are generated for it."""

    stored: int
    generated: int


def estimate(tasks: Tasks, limit: int | None, counting: bool, least: int) -> SizeEstimate:
    """Estimate from the first records, and refuse data with under `least` usable ones.

    With `counting`, the rest of the data is read to count it. `tasks` cannot be used again.
    """
    with _warnings_off():
        sample = list(itertools.islice(tasks.pending(limit), _SAMPLE_SIZE))
    if len(sample) < least:
        reasons = ", ".join(f"{count} {reason}" for reason, count in tasks.skipped.items() if count)
        fix = tasks.first_problem or "add rows, or raise --limit or --max-length"
        raise ForedraftError(
            f"the data has {len(sample)} usable prompts, and this needs {least} or more "
            f"(rows skipped: {reasons or 'none'}); {fix}"
        )
    records: int | None
    if len(sample) < _SAMPLE_SIZE:
        records = len(sample)
    elif counting and tasks.data is not None:
        records = _count_usable(tasks, len(sample) / tasks.num_read, limit)
    else:
        records = limit
    counts = [_count_tokens(task, tasks) for task in sample]
    return SizeEstimate(
        records,
        tokens_per_record=sum(count.stored for count in counts) / len(counts),
        generated_per_record=sum(count.generated for count in counts) / len(counts),
    )


def check_room(folder: Path, needed: int, budget_gb: float | None, fix: str) -> None:
    """Refuse if `needed` bytes exceed the budget, or the free space and what the folder holds."""
    room = shutil.disk_usage(nearest_existing(folder)).free + stored_bytes(folder)
    if budget_gb:
        room = int(min(room, 1e9 * budget_gb))
    if needed > room:
        raise ForedraftError(
            f"the features need up to {filesize.decimal(needed)}, and {folder} has room for "
            f"{filesize.decimal(room)}; lower --limit, pass --storage int8, or {fix}"
        )


def _count_usable(tasks: Tasks, usable_share: float, limit: int | None) -> int:
    """The data is read only as far as the limit needs."""
    if not limit:
        return round(usable_share * tasks.count(at_most=None))
    total = tasks.count(at_most=round(limit / usable_share) + 1)
    return min(round(usable_share * total), limit)


def _count_tokens(task: Task, tasks: Tasks) -> _TokenCount:
    """Each answered turn is stored as a conversation of its own, with all the turns before it."""
    if task.given:
        return _TokenCount(sum(len(each.tokens) for each in task.given), generated=0)
    if task.prompt:
        length = len(task.prompt.tokens)
        generated = 0
    else:
        length = prompt_request(tasks, seed=0).max_length
        generated = length
    followups = task.example.followups if task.example else ()
    stored = 0
    for followup in (None, *followups):
        if followup:
            length += len(tasks.chat.tokenize(followup, special=False)) + _TEMPLATE_TOKENS_PER_TURN
        answer_length = min(tasks.options.answer_tokens, tasks.max_length_of(task) - length)
        if answer_length > 0:
            length += answer_length
            generated += answer_length
            stored += length
    return _TokenCount(stored, generated)


@contextmanager
def _warnings_off() -> Iterator[None]:
    """Bad records and unused fields are reported later, when the data is read for use."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)
