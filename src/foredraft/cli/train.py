"""`foredraft train`."""

import argparse
import shlex
from collections import Counter
from typing import Any

from foredraft.cli.flags import add_flag, add_options, add_target, is_first_rank
from foredraft.cli.train_report import bench_command, result_lines
from foredraft.core.errors import ForedraftError
from foredraft.datagen.options import DataConfig, ParallelConfig, with_recipe
from foredraft.methods.registry import DEFAULT_METHOD, METHOD_CONFIGS
from foredraft.targets.source import DeviceConfig
from foredraft.train.options import TrainingConfig
from foredraft.train.run import train_drafter

# `--help` leads with what most runs need, after --out and --method.
_MAIN = (
    "data",
    "minutes",
    "steps",
    "for_",
    "chat_template_kwargs",
    "warm_start",
    "device",
    "dry_run",
)
_GROUPS = {
    "the run": (
        *("epochs", "seed", "overwrite", "plan_for"),
        *("eval_depth", "eval_steps", "save_steps", "track"),
    ),
    "reading --data": ("field", "answer_field", "limit", "max_length", "max_bad_share"),
    "writing answers": (
        "answers",
        "answer_tokens",
        "answer_temperature",
        "write_batch_size",
        "write_share",
    ),
    "hidden states (--data may be a folder from collect, another tool's dump, or a server's URL)": (
        *("features", "storage", "disk_gb", "prompts", "final_state", "ignore_sanity"),
    ),
    "a server's URL": ("server_model", "server_timeout", "prefetch"),
    "the optimiser": (
        *("optimizer", "learning_rate", "schedule", "warmup_steps", "weight_decay", "clip"),
        *("batch_tokens", "accumulate", "precision", "compile", "nvtx"),
    ),
}


def add_common(parser: argparse.ArgumentParser, needs_out: bool = True) -> argparse._ArgumentGroup:
    """The arguments that `train` and `collect` share. Returns the group of main options."""
    parser.usage = f"%(prog)s TARGET {'--out DIR' if needs_out else '[--out DIR]'} [options]"
    add_target(parser)
    main = parser.add_argument_group("main options")
    out_help = "a new or empty folder, or a run to resume"
    if not needs_out:
        out_help += " (default: your cache, where --drafter auto finds it)"
    main.add_argument("--out", metavar="DIR", help=out_help)
    main.add_argument("--method", choices=METHOD_CONFIGS, help=f"(default: {DEFAULT_METHOD})")
    parser.add_argument("--config", metavar="FILE", help="YAML options, which flags override")
    return main


def add_arguments(parser: argparse.ArgumentParser) -> None:
    main = add_common(parser, needs_out=False)
    main.description = "With no --minutes, --steps or --epochs, a run takes 10 minutes."
    general = (TrainingConfig, DataConfig, DeviceConfig, ParallelConfig)
    unlisted = {name: options for options in general for name in options.model_fields}
    for name in _MAIN:
        add_flag(main, unlisted.pop(name), name)
    for title, names in _GROUPS.items():
        group = parser.add_argument_group(title)
        for name in names:
            add_flag(group, unlisted.pop(name), name)
    _add_method_options(parser)
    for options in (DeviceConfig, ParallelConfig):
        add_options(parser, options, only=unlisted)
    others = parser.add_argument_group("other options")
    for name, owner in unlisted.items():
        if owner in (TrainingConfig, DataConfig):
            add_flag(others, owner, name)


def _add_method_options(parser: argparse.ArgumentParser) -> None:
    """Each flag is listed once: with its method, or in a group of those that methods share."""
    configs = list(METHOD_CONFIGS.values())
    uses = Counter(name for config in configs for name in config.model_fields)
    shared = parser.add_argument_group("the drafter and its loss, for several methods")
    for name, count in uses.items():
        if count > 1:
            first = next(config for config in configs if name in config.model_fields)
            add_flag(shared, first, name)
    for config in configs:
        add_options(parser, config, only={name for name, count in uses.items() if count == 1})


def output_of(given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The folder and the other options, from the flags and the recipe."""
    options = with_recipe(given)
    if not options.get("out"):
        raise ForedraftError("--out is required; give a new or empty folder")
    return str(options.pop("out")), options


def run(target: str, **given: Any) -> None:
    options = with_recipe(given)
    out = None
    if "out" in options:
        out, options = output_of(options)
    result = train_drafter(target, out, **options)
    if not is_first_rank():
        return
    if result.needs:
        print(result.needs)
        return
    drafter = out or str(result.folder)
    print(*result_lines(result, drafter), sep="\n")
    print(f"Measure it with: {bench_command(result, target, drafter, options)}")
    if out is None:
        print(f"Chat with it: {shlex.join(['foredraft', 'chat', target])}")
