"""`foredraft collect`."""

import argparse
import shlex
from typing import Any

from rich import filesize

from foredraft.cli.flags import add_options, is_first_rank
from foredraft.cli.train import add_common, output_of
from foredraft.datagen.collect import CollectConfig, collect_features
from foredraft.datagen.options import DataConfig, ParallelConfig
from foredraft.targets.source import DeviceConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser)
    add_options(parser, DataConfig, only=DataConfig.model_fields.keys() - {"prefetch"})
    add_options(parser, CollectConfig)
    add_options(parser, ParallelConfig, only=["tensor_parallel"])
    add_options(parser, DeviceConfig)


def run(target: str, **given: Any) -> None:
    out, options = output_of(given)
    result = collect_features(target, out, **options)
    if not is_first_rank():
        return
    disk = filesize.decimal(result.bytes)
    size = f"{result.conversations:,} conversations, {result.tokens:,} tokens, {disk}"
    if options.get("dry_run"):
        print(f"At most about {size}.")
        return
    skipped = ", ".join(f"{count} {why}" for why, count in result.skipped.items()) or "none"
    command = ["foredraft", "train", target, "--data", out, "--out", "DIR"]
    print(f"Stored {size}. Rows skipped: {skipped}.\nTrain with: {shlex.join(command)}")
