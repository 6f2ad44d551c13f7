"""Progress bars, on standard error and only where that is a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn


@contextmanager
def progress_bar(title: str, shown: bool = True) -> Iterator[Callable[[float, str], None]]:
    """Yield a function that takes the fraction done and a note."""
    console = Console(stderr=True)
    columns = (
        TextColumn(title),
        BarColumn(bar_width=24),
        TimeRemainingColumn(compact=True),
        TextColumn("left  {task.fields[note]}", markup=False),
    )
    with Progress(
        *columns,
        console=console,
        disable=not (shown and console.is_terminal),
        transient=True,
        refresh_per_second=1,  # drawing takes a core from the kernels
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(title, total=1.0, note="")
        yield lambda done, note: bar.update(task, completed=done, note=note)
