"""A run's metrics: as JSON Lines, in any trackers asked for, and as a plot."""

import importlib.util
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import atomic
from foredraft.data.features.samples import key_of

METRICS_FILE = "metrics.jsonl"
PLOT_FILE = "training.png"
_MAX_PLOTTED_LOSSES = 2000

LogMetrics = Callable[[int, Mapping[str, float]], None]  # takes a step and its metrics


def check_trackers(names: Sequence[str]) -> None:
    """Refuse a tracker whose package is not installed."""
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise ForedraftError(f"--track {name} needs that package; run `pip install {name}`")


@contextmanager
def metrics_logger(
    folder: Path, trackers: Sequence[str], settings: Mapping[str, Any], start_step: int
) -> Iterator[LogMetrics]:
    """Yields a function that logs one step's metrics, for a run that goes on from `start_step`."""
    path = folder / METRICS_FILE
    _drop_metrics_after(path, start_step)
    with ExitStack() as stack:
        sinks = []
        for name in trackers:
            if name == "tensorboard":
                sinks.append(stack.enter_context(_tensorboard(folder, start_step)))
            else:
                sinks.append(stack.enter_context(_wandb(folder, settings)))

        def log_metrics(step: int, metrics: Mapping[str, float]) -> None:
            with _reporting_disk_errors(path), path.open("a", encoding="utf-8") as file:
                print(json.dumps({"step": step, **metrics}), file=file)
            for sink in sinks:
                sink(step, metrics)
            if "acceptance_length" in metrics:
                with _reporting_disk_errors(path):
                    _plot(path, folder / PLOT_FILE, step)

        yield log_metrics


def _drop_metrics_after(path: Path, step: int) -> None:
    """Later steps are from a run that was killed after its checkpoint. At step 0, all are."""
    with (
        _reporting_disk_errors(path),
        atomic(path) as partial,
        partial.open("w", encoding="utf-8") as file,
    ):
        for record in _read_metrics(path):
            if step > 0 and record["step"] <= step:
                print(json.dumps(record), file=file)


@contextmanager
def _tensorboard(folder: Path, start_step: int) -> Iterator[LogMetrics]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder / "tensorboard", purge_step=start_step + 1) as writer:

        def log_metrics(step: int, metrics: Mapping[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)

        yield log_metrics


@contextmanager
def _wandb(folder: Path, settings: Mapping[str, Any]) -> Iterator[LogMetrics]:
    wandb = importlib.import_module("wandb")
    # A resumed run has the same id, and so goes on in the same W&B run.
    run_id = f"{key_of(str(folder.resolve()), settings):x}"
    try:
        run = wandb.init(dir=folder, name=folder.name, config=settings, id=run_id, resume="allow")
    except wandb.Error as error:
        raise ForedraftError(
            f"W&B did not start ({first_line(error):.150}); run `wandb login`"
        ) from None
    try:
        run.define_metric("*", step_metric="step")
        yield lambda step, metrics: run.log({"step": step, **metrics})
    finally:
        run.finish()


def _read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), path.open(encoding="utf-8") as file:
        for line in file:
            with suppress(ValueError):  # a kill may cut the last line
                yield json.loads(line)


def _plot(metrics_path: Path, plot_path: Path, num_steps: int) -> None:
    from matplotlib.figure import Figure

    stride = num_steps // _MAX_PLOTTED_LOSSES + 1
    losses = []
    acceptance_lengths = []
    for record in _read_metrics(metrics_path):
        if "loss" not in record:
            acceptance_lengths.append((record["step"], record["acceptance_length"]))
        elif record["step"] % stride == 0:
            losses.append((record["step"], record["loss"]))

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = [
        ("Training loss", losses, "-"),
        ("Held-out acceptance length", acceptance_lengths, "o-"),
    ]
    for column, (title, points, style) in enumerate(panels, start=1):
        axes = figure.add_subplot(1, len(panels), column, title=title, xlabel="step")
        axes.plot([x for x, _ in points], [y for _, y in points], style, linewidth=1)
    with atomic(plot_path) as partial:
        figure.savefig(partial, format="png")


@contextmanager
def _reporting_disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ForedraftError(
            f"cannot write {path} ({error.strerror}); free some space there, and run the same "
            "command to go on from the last checkpoint"
        ) from None
