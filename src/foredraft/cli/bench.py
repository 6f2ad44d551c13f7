"""`foredraft bench`."""

import argparse
import json
from typing import Any

from rich.console import Console

from foredraft.bench.measure import benchmark
from foredraft.bench.report import tables
from foredraft.bench.sweep import Sweep
from foredraft.cli.flags import add_options, add_target, leads, with_ranks
from foredraft.core.errors import ForedraftError
from foredraft.data.selection import Selection
from foredraft.engine.options import Decoding
from foredraft.engine.setup import Loading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument(
        "--drafter",
        required=True,
        metavar="D",
        help="a drafter's folder or hub id, suffix or native",
    )
    parser.add_argument("--prompts", metavar="FILE", help="(default: a dozen built-in prompts)")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one object")
    for options in (Selection, Sweep, Decoding, Loading):
        add_options(parser, options)


def run(target: str, drafter: str, as_json: bool = False, **options: Any) -> None:
    report = benchmark(target, drafter, **with_ranks(options))
    if not leads():
        return
    if as_json:
        print(json.dumps(report))
    else:
        Console().print(tables(report), crop=False)
    faults = report["prompts"] - report["identical"] - report["ties"]
    if faults and not options.get("relaxed_thinking"):
        raise ForedraftError(
            f"{faults} prompts gave other tokens than plain decoding, beyond any rounding tie; "
            "this is a fault in foredraft, so please report it"
        )
