"""A benchmark as one HTML file, which fetches nothing and runs no script."""

import io
import logging
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from foredraft.bench.report import Pair, tree_name
from foredraft.core.errors import ForedraftError
from foredraft.core.files import atomic, user_path
from foredraft.methods.checkpoint.learning_record import LearningRecord, Window

log = logging.getLogger(__name__)

_TEMPLATE = Path(__file__).with_name("page.html")
_SAMPLES = 6  # answers that the page shows
_LABEL_LENGTH = 24  # characters of a category's name
_LEVEL_LABELS = 44  # characters of labels that fit side by side under a plot
_COLOUR = "#2a6f97"


def write_page(
    path: Path, target: str, drafter: str, report: Mapping[str, Any], pairs: Sequence[Pair]
) -> None:
    """Write the report's tables and plots, and the first answers with their draft tokens marked."""
    categories = {
        name[:_LABEL_LENGTH]: row["acceptance_length"] or 0
        for name, row in report["by_category"].items()
    }
    depths = {str(row["depth"]): 100 * row["rate"] for row in report["by_depth"]}
    bands = {f"< {row['below']:,}": row["acceptance_length"] for row in report["by_position"]}
    plots = {}
    if "sweep" in report:
        plots["Speed-up against load"] = _plot(lambda axes: _draw_sweep(axes, report["sweep"]))
    try:
        record = LearningRecord.read(user_path(drafter))
    except ForedraftError as error:  # the measurements matter more
        log.warning("The page has no curves of learning: %s.", error)
    else:
        if record and record.windows:
            plots |= _learning_curves(record.windows)
    plots["Acceptance by depth"] = _bars(depths, "depth", "accepted, % of passes that reach it")
    plots["Acceptance by category"] = _bars(categories, "", "acceptance length")
    plots["Acceptance by context position"] = _bars(bands, "position", "acceptance length")
    template = jinja2.Environment(autoescape=True).from_string(_TEMPLATE.read_text("utf-8"))
    samples = [(pair.category, pair.drafted.pieces()) for pair in pairs[:_SAMPLES]]
    text = template.render(
        report=report, plots=plots, samples=samples, target=target, drafter=drafter
    )
    try:
        with atomic(path) as partial:
            partial.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ForedraftError(f"cannot write {path} ({error.strerror}); give another") from None


def _draw_sweep(axes: Any, sweep: Sequence[Mapping[str, Any]]) -> None:
    for depth in dict.fromkeys(row["depth"] for row in sweep):
        points = [(row["batch_size"], row["speedup"]) for row in sweep if row["depth"] == depth]
        style = {"color": "grey", "linestyle": "--"} if depth == 0 else {"marker": "o"}
        axes.plot(*zip(*points, strict=True), label=tree_name(depth), **style)
    sizes = sorted({row["batch_size"] for row in sweep})
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [str(size) for size in sizes])
    axes.set(xlabel="batch size", ylabel="speed-up")
    axes.legend(frameon=False)


def _learning_curves(windows: Sequence[Window]) -> dict[str, Markup]:
    """For a drafter from `--learn`: what its server measured. A dotted line marks each swap."""
    served = [window.requests for window in windows]
    swaps = [old.requests for old, new in pairwise(windows) if old.version != new.version]

    def curve(values: Sequence[float], label: str) -> Markup:
        def draw(axes: Any) -> None:
            axes.plot(served, values, color=_COLOUR, marker=".")
            for requests in swaps:
                axes.axvline(requests, color="grey", linestyle=":")
            axes.set(xlabel="requests served", ylabel=label)

        return _plot(draw)

    lengths = [window.tokens / max(1, window.passes) for window in windows]
    rates = [window.tokens / max(1e-9, window.seconds) for window in windows]
    return {
        "Acceptance while it learnt": curve(lengths, "acceptance length"),
        "Speed while it learnt": curve(rates, "tokens/s, at the load of the time"),
    }


def _bars(values: Mapping[str, float], x: str, y: str) -> Markup:
    def draw(axes: Any) -> None:
        axes.bar([*values], [*values.values()], color=_COLOUR)
        axes.set(xlabel=x, ylabel=y)
        if sum(map(len, values)) > _LEVEL_LABELS:
            axes.tick_params("x", labelrotation=60)

    return _plot(draw)


def _plot(draw: Callable[[Any], None]) -> Markup:
    """A figure as inline SVG. matplotlib escapes the labels."""
    import matplotlib
    from matplotlib.figure import Figure

    settings = {"text.parse_math": False, "svg.fonttype": "none", "font.family": "sans-serif"}
    with matplotlib.rc_context(settings | {"axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(5, 3.2), layout="constrained")
        text = io.StringIO()
        draw(figure.add_subplot())
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])
