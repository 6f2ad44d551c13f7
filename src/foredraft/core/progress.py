"""Progress on standard error: a bar on a terminal, and elsewhere a log line now and then."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger(__name__)

ReportProgress = Callable[[float, str], None]  # takes the fraction done and a note

_SECONDS_BETWEEN_LINES = 60


def ignore_progress(done: float, note: str) -> None:
    """The `ReportProgress` of a job that nobody watches."""


@contextmanager
def progress_bar(title: str, shown: bool = True) -> Iterator[ReportProgress]:
    """Yield the function through which a job reports. Unless `shown`, it does nothing."""
    if not shown:
        yield ignore_progress
        return
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _log_reporter(title.strip())
        return
    with Progress(
        TextColumn(title),
        BarColumn(bar_width=24),
        TimeRemainingColumn(compact=True),
        TextColumn("left  {task.fields[note]}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=1,  # drawing takes a core from the kernels
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(title, total=1.0, note="")
        yield lambda done, note: bar.update(task, completed=done, note=note)


def _log_reporter(title: str) -> ReportProgress:
    last_logged = monotonic()

    def report(done: float, note: str) -> None:
        nonlocal last_logged
        if monotonic() - last_logged >= _SECONDS_BETWEEN_LINES:
            suffix = f", {note}" if note else ""
            log.info("%s: %.0f%%%s", title, 100 * min(done, 1), suffix)
            last_logged = monotonic()

    return report
