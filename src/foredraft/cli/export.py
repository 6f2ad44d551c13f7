"""`foredraft export`."""

import argparse
import sys
from typing import Any

from foredraft.cli.flags import add_options
from foredraft.export.run import ExportConfig, export_drafter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("drafter", metavar="DRAFTER", help="a drafter's folder or hub id")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    add_options(parser, ExportConfig)


def run(drafter: str, out: str, **options: Any) -> None:
    result = export_drafter(drafter, out, **options)
    if result.url:
        print(f"Pushed to {result.url}", file=sys.stderr)
    print(result.command)
