"""Progress on standard error: a bar on a terminal, and elsewhere a line now and then."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger(__name__)

Show = Callable[[float, str], None]  # takes the fraction done and a note

_SECONDS_A_LINE = 60


@contextmanager
def progress_bar(title: str, shown: bool = True) -> Iterator[Show]:
    console = Console(stderr=True)
    if not (shown and console.is_terminal):
        yield _in_lines(title.strip()) if shown else lambda done, note: None
        return
    columns = (
        TextColumn(title),
        BarColumn(bar_width=24),
        TimeRemainingColumn(compact=True),
        TextColumn("left  {task.fields[note]}", markup=False),
    )
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=1,  # drawing takes a core from the kernels
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(title, total=1.0, note="")
        yield lambda done, note: bar.update(task, completed=done, note=note)


def _in_lines(title: str) -> Show:
    last = monotonic()

    def show(done: float, note: str) -> None:
        nonlocal last
        if monotonic() - last >= _SECONDS_A_LINE:
            log.info("%s: %.0f%%%s", title, 100 * min(done, 1), note and f", {note}")
            last = monotonic()

    return show
