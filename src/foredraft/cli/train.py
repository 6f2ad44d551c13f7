"""Train a drafter for a model."""

import argparse
import shlex
from typing import Any

from foredraft.cli.flags import add_options
from foredraft.methods.registry import DEFAULT_METHOD, RECIPES
from foredraft.targets.source import Placement
from foredraft.train.options import Training
from foredraft.train.run import train_drafter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--method", choices=RECIPES, help=f"(default: {DEFAULT_METHOD})")
    add_options(parser, Training)
    listed: set[str] = set()  # methods share many options, and each flag is listed once
    for recipe in RECIPES.values():
        add_options(parser, recipe, only=recipe.model_fields.keys() - listed)
        listed |= recipe.model_fields.keys()
    add_options(parser, Placement)


def run(target: str, out: str, **options: Any) -> None:
    result = train_drafter(target, out, **options)
    print(
        f"Saved in {out} after {result.seconds / 60:.1f} minutes. Held-out acceptance length "
        f"for a chain of {result.depth}: {result.acceptance_length:.3f}\n"
        f"Measure it with: {shlex.join(['foredraft', 'bench', target, '--drafter', out])}"
    )
