"""`foredraft bench`."""

import argparse
import json
from typing import Any

from rich.console import Console

from foredraft.bench.config import BenchConfig
from foredraft.bench.measure import benchmark_each
from foredraft.bench.report import comparison, tables
from foredraft.cli.flags import add_options, add_target, is_first_rank, with_ranks
from foredraft.core.errors import ForedraftError
from foredraft.engine.config import DECODING_GROUPS
from foredraft.engine.setup import EngineConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument(
        "--drafter",
        required=True,
        action="append",
        metavar="D",
        help="a drafter's folder or hub id, auto, suffix or native; repeat it to compare several",
    )
    parser.add_argument("--prompts", metavar="FILE", help="(default: a dozen built-in prompts)")
    parser.add_argument(
        "--json", dest="as_json", action="store_true", help="print an object for each drafter"
    )
    for options in (BenchConfig, *DECODING_GROUPS, EngineConfig):
        add_options(parser, options)


def run(target: str, drafter: list[str], as_json: bool = False, **options: Any) -> None:
    compares = len(drafter) > 1
    measured = benchmark_each(target, drafter, **with_ranks(options))
    reports = []
    try:
        for name, report in zip(drafter, measured, strict=True):
            reports.append({"drafter": name, **report} if compares else report)
            if as_json and is_first_rank():
                print(json.dumps(reports[-1]), flush=True)
    finally:  # a later drafter's failure does not lose the earlier figures
        if reports and not as_json and is_first_rank():
            Console().print(comparison(reports) if compares else tables(reports[0]), crop=False)
    if not is_first_rank() or options.get("relaxed_thinking"):
        return
    for name, report in zip(drafter, reports, strict=True):
        if faults := report["prompts"] - report["identical"] - report["ties"]:
            raise ForedraftError(
                f"with {name}, {faults} prompts gave other tokens than plain decoding, beyond any "
                "rounding tie; this is a fault in foredraft, so please report it"
            )
