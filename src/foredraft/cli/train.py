"""`foredraft train`."""

import argparse
import shlex
from typing import Any

from foredraft.cli.flags import add_options, add_target, is_first_rank
from foredraft.core.errors import ForedraftError
from foredraft.datagen.options import DataConfig, ParallelConfig, with_recipe
from foredraft.methods.registry import DEFAULT_METHOD, METHOD_CONFIGS
from foredraft.targets.source import DeviceConfig
from foredraft.train.options import TrainingConfig
from foredraft.train.run import train_drafter


def add_common(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument("--out", metavar="DIR", help="a new or empty folder, or a run to resume")
    parser.add_argument("--method", choices=METHOD_CONFIGS, help=f"(default: {DEFAULT_METHOD})")
    parser.add_argument("--config", metavar="FILE", help="YAML options, which flags override")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser)
    for options in (TrainingConfig, DataConfig):
        add_options(parser, options)
    listed: set[str] = set()  # methods share many options, and each flag is listed once
    for method_config in METHOD_CONFIGS.values():
        add_options(parser, method_config, only=method_config.model_fields.keys() - listed)
        listed |= method_config.model_fields.keys()
    for others in (ParallelConfig, DeviceConfig):
        add_options(parser, others)


def output_of(given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The folder and the other options, from the flags and the recipe."""
    options = with_recipe(given)
    if not options.get("out"):
        raise ForedraftError("--out is required; give a new or empty folder")
    return str(options.pop("out")), options


def run(target: str, **given: Any) -> None:
    out, options = output_of(given)
    result = train_drafter(target, out, **options)
    if not is_first_rank():
        return
    if result.needs:
        print(result.needs)
        return
    basis = "" if result.own_answers else " on the data's answers (decoding will differ)"
    print(
        f"Saved in {out} after {result.seconds / 60:.1f} minutes. Held-out acceptance length "
        f"for a chain of {result.depth}{basis}: {result.acceptance_length:.3f}\n"
        f"Measure it with: {shlex.join(['foredraft', 'bench', target, '--drafter', out])}"
    )
