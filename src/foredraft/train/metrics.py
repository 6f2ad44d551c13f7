"""A run's figures: as JSON Lines, in any trackers asked for, and as a plot."""

import importlib.util
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import atomic
from foredraft.data.features.samples import key_of

_POINTS = 2000  # of the loss, in the plot

Record = Callable[[int, Mapping[str, float]], None]


def check_trackers(names: Sequence[str]) -> None:
    for name in (name for name in names if importlib.util.find_spec(name) is None):
        raise ForedraftError(f"--track {name} needs that package; run `pip install {name}`")


@contextmanager
def recording(
    folder: Path, trackers: Sequence[str], settings: Mapping[str, Any], step: int
) -> Iterator[Record]:
    """Figures of steps after `step` are dropped: they are from a run that was killed."""
    path = folder / "metrics.jsonl"

    def record(step: int, figures: Mapping[str, float]) -> None:
        with _reporting_disk(path), path.open("a", encoding="utf-8") as file:
            print(json.dumps({"step": step, **figures}), file=file)
        for sink in sinks:
            sink(step, figures)
        if "acceptance_length" in figures:
            with _reporting_disk(path):
                _plot(path, folder / "training.png", step)

    with (
        _reporting_disk(path),
        atomic(path) as partial,
        partial.open("w", encoding="utf-8") as file,
    ):
        file.writelines(json.dumps(row) + "\n" for row in _rows(path) if 0 < step >= row["step"])
    with ExitStack() as stack:
        sinks = [_tracker(name, folder, settings, step, stack) for name in trackers]
        yield record


def _tracker(
    name: str, folder: Path, settings: Mapping[str, Any], step: int, stack: ExitStack
) -> Record:
    if name == "tensorboard":
        from torch.utils.tensorboard import SummaryWriter

        writer = stack.enter_context(SummaryWriter(folder / name, purge_step=step + 1))

        def add(step: int, figures: Mapping[str, float]) -> None:
            for key, value in figures.items():
                writer.add_scalar(key, value, step)

        return add
    wandb = importlib.import_module(name)
    identity = f"{key_of(str(folder.resolve()), settings):x}"
    try:
        run = wandb.init(dir=folder, name=folder.name, config=settings, id=identity, resume="allow")
    except wandb.Error as error:
        raise ForedraftError(
            f"W&B did not start ({first_line(error):.150}); run `wandb login`"
        ) from None
    stack.callback(run.finish)
    run.define_metric("*", step_metric="step")
    return lambda step, figures: run.log({"step": step, **figures})


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), path.open(encoding="utf-8") as file:
        for line in file:
            with suppress(ValueError):  # a kill may cut the last line
                yield json.loads(line)


def _plot(metrics: Path, path: Path, steps: int) -> None:
    from matplotlib.figure import Figure

    curves: dict[str, list[tuple[int, float]]] = {"loss": [], "acceptance_length": []}
    for row in _rows(metrics):
        if "loss" not in row or row["step"] % (steps // _POINTS + 1) == 0:
            name = "loss" if "loss" in row else "acceptance_length"
            curves[name].append((row["step"], row[name]))
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    titles = {"Training loss": "-", "Held-out acceptance length": "o-"}
    for at, (points, (title, style)) in enumerate(
        zip(curves.values(), titles.items(), strict=True)
    ):
        axes = figure.add_subplot(1, 2, at + 1, title=title, xlabel="step")
        axes.plot([x for x, _ in points], [y for _, y in points], style, linewidth=1)
    with atomic(path) as partial:
        figure.savefig(partial, format="png")


@contextmanager
def _reporting_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ForedraftError(
            f"cannot write {path} ({error.strerror}); free some space there, and run the same "
            "command to go on from the last checkpoint"
        ) from None
