"""The figures of a benchmark, as JSON and as a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from foredraft.engine.request import Request

_FIRST_BAND = 64  # positions
_SPEED_HEADERS = ("Plain tok/s", "Drafted tok/s", "Speed-up", "Acceptance", "Identical")
_LOSSY = "Lossy: with relaxed acceptance or 8-bit weights, the text is not the original's."


@dataclass(frozen=True)
class Pair:
    """One prompt, decoded both ways."""

    category: str
    plain: Request
    drafted: Request
    tie: bool


def summarize(pairs: Sequence[Pair]) -> dict[str, Any]:
    """The object that `bench --json` prints."""
    categories = dict.fromkeys(pair.category for pair in pairs)
    drafted = [pair.drafted for pair in pairs]
    return _figures(pairs) | {
        "by_category": {
            name: _figures([pair for pair in pairs if pair.category == name]) for name in categories
        },
        "by_depth": _by_depth(drafted),
        "by_position": _by_position(drafted),
    }


def _by_depth(requests: Sequence[Request]) -> list[dict[str, Any]]:
    """For each depth, the passes whose tree reached it, and those that were right up to it."""
    passes = [each for request in requests for each in request.passes]
    deepest = max((each.depth for each in passes), default=0)
    figures = []
    for depth in range(1, deepest + 1):
        proposed = sum(each.depth >= depth for each in passes)
        accepted = sum(each.accepted >= depth for each in passes)
        rate = accepted / proposed
        figures.append({"depth": depth, "proposed": proposed, "accepted": accepted, "rate": rate})
    return figures


def _by_position(requests: Sequence[Request]) -> list[dict[str, Any]]:
    """Acceptance length by the position in the context, in bands that double in size."""
    bands: dict[int, list[int]] = {}
    for request in requests:
        position = request.prompt_length
        for each in request.passes:
            emitted = min(each.accepted + 1, len(request.tokens) - 1 - position)
            bands.setdefault(max(_FIRST_BAND, 1 << position.bit_length()), []).append(emitted)
            position += emitted
    return [
        {"below": below, "passes": len(emitted), "acceptance_length": mean(emitted)}
        for below, emitted in sorted(bands.items())
    ]


def _figures(pairs: Sequence[Pair]) -> dict[str, Any]:
    """A figure is None where no answer went past its first token."""
    plain = [pair.plain for pair in pairs]
    drafted = [pair.drafted for pair in pairs]
    plain_rate = tokens_per_second(plain)
    rate = tokens_per_second(drafted)
    return {
        "acceptance_length": acceptance_length(drafted),
        "tokens_per_second": rate,
        "plain_tokens_per_second": plain_rate,
        "speedup": _ratio(rate, plain_rate),
        "time_to_first_token": mean(request.first_token_seconds for request in drafted),
        "plain_time_to_first_token": mean(request.first_token_seconds for request in plain),
        "prompts": len(pairs),
        "identical": sum(pair.plain.tokens == pair.drafted.tokens for pair in pairs),
        "ties": sum(pair.tie for pair in pairs),
    }


def tokens_per_second(requests: Sequence[Request]) -> float | None:
    return _ratio(_tokens(requests), sum(request.decode_seconds for request in requests))


def acceptance_length(requests: Sequence[Request]) -> float | None:
    return _ratio(_tokens(requests), sum(len(request.passes) for request in requests))


def _tokens(requests: Sequence[Request]) -> int:
    return sum(len(request.new_tokens) - 1 for request in requests)  # prefill gave the first


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


def tables(report: dict[str, Any]) -> Group:
    speed = _table("Category", *_SPEED_HEADERS)
    for name, row in [*report["by_category"].items(), ("all", report)]:
        speed.add_row(Text(name), *_speed_cells(row), style="bold" if row is report else None)
    depths = _table("Depth", "Proposed", "Accepted", "Rate")
    for row in report["by_depth"]:
        depths.add_row(
            *(str(row[key]) for key in ("depth", "proposed", "accepted")), f"{row['rate']:.0%}"
        )
    notes = (
        f"Time to first token: {1000 * report['plain_time_to_first_token']:.0f} ms plain, "
        f"{1000 * report['time_to_first_token']:.0f} ms drafted. Rates leave it out."
    )
    if report["ties"]:
        notes += f"\n{report['ties']} prompts differ only at a tie within rounding."
    if report.get("lossy"):
        notes += f"\n{_LOSSY}"
    return Group(depths, Text(notes), speed, *(_sweep(report) if "sweep" in report else ()))


def comparison(reports: Sequence[dict[str, Any]]) -> Group:
    """Several drafters in one table. Each report has its `drafter`."""
    table = _table("Drafter", *(header.replace(" tok/s", "\ntok/s") for header in _SPEED_HEADERS))
    table.columns[0].overflow = "fold"  # paths often differ only at their end
    fastest = max(reports, key=lambda report: report["speedup"] or 0)
    notes: list[Table | Text] = []
    for report in reports:
        name = report["drafter"]
        table.add_row(
            Text(name), *_speed_cells(report), style="bold" if report is fastest else None
        )
        if report["ties"]:
            notes.append(Text(f"{name}: {report['ties']} prompts differ only at a tie."))
    if any(report.get("lossy") for report in reports):
        notes.append(Text(_LOSSY))
    for report in reports:
        if "sweep" in report:
            notes += [Text(f"\n{report['drafter']}", style="bold"), *_sweep(report)]
    return Group(table, *notes)


def _speed_cells(figures: dict[str, Any]) -> list[str]:
    def number(name: str, pattern: str) -> str:
        return "-" if figures[name] is None else pattern.format(figures[name])

    return [
        number("plain_tokens_per_second", "{:.1f}"),
        number("tokens_per_second", "{:.1f}"),
        number("speedup", "{:.2f}x"),
        number("acceptance_length", "{:.2f}"),
        f"{figures['identical']}/{figures['prompts']}",
    ]


def tree_name(depth: int | None) -> str:
    if depth is None:
        return "foredraft's tree"
    return f"chain of {depth}" if depth else "plain"


def _sweep(report: dict[str, Any]) -> list[Table | Text]:
    table = _table("Batch size", "Tree", "Tok/s", "Speed-up", "Acceptance")
    lines = []
    for row in report["sweep"]:
        figures = f"{row['tokens_per_second']:.1f}", f"{row['speedup']:.2f}x"
        length = f"{row['acceptance_length']:.2f}"
        table.add_row(str(row["batch_size"]), tree_name(row["depth"]), *figures, length)
    for best in report["best"]:
        lines.append(f"Best at batch size {best['batch_size']}:")
        lines += [f"  {engine}: {flags}" for engine, flags in best["flags"].items()]
    return [table, Text("\n".join(lines), no_wrap=True, overflow="ignore")]


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for header in others:
        table.add_column(header, justify="right")
    return table
