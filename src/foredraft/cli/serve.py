"""`foredraft serve`."""

import argparse
from typing import Any

from foredraft.cli.flags import add_options, add_target, with_ranks
from foredraft.engine.config import Decoding
from foredraft.engine.setup import EngineConfig
from foredraft.serve.options import Serving
from foredraft.serve.run import BATCH_SIZE, serve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument(
        "--drafter", metavar="D", help="a drafter's folder or hub id, suffix or native"
    )
    parser.add_argument(
        "--batch-size", metavar="N", help=f"requests at once (default: {BATCH_SIZE})"
    )
    parser.add_argument("--max-new-tokens", metavar="N", help="for requests that give no limit")
    add_options(parser, Serving)
    own = {"batch_size", "max_new_tokens", "seed"}
    add_options(parser, Decoding, only=Decoding.model_fields.keys() - own)
    add_options(parser, EngineConfig)


def run(target: str, **options: Any) -> None:
    serve(target, **with_ranks(options))
