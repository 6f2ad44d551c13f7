"""`foredraft serve`."""

import argparse
from typing import Any

from foredraft.cli.flags import DRAFTER_HELP, add_options, add_target, with_ranks
from foredraft.engine.config import DECODING_GROUPS, AnswerConfig
from foredraft.engine.setup import EngineConfig
from foredraft.learn.options import LearnConfig
from foredraft.serve.options import ServerConfig
from foredraft.serve.run import BATCH_SIZE, serve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument("--drafter", metavar="D", help=DRAFTER_HELP)
    parser.add_argument(
        "--batch-size", metavar="N", help=f"requests at once (default: {BATCH_SIZE})"
    )
    parser.add_argument("--max-new-tokens", metavar="N", help="for requests that give no limit")
    add_options(parser, ServerConfig)
    add_options(parser, LearnConfig)
    own = {"batch_size", "max_new_tokens", "seed", "system"}
    per_request = {"min_tokens", "logprobs", "prompt_logprobs", "continue_final_message"}
    for options in DECODING_GROUPS:
        if options is not AnswerConfig:
            add_options(parser, options, only=options.model_fields.keys() - own - per_request)
    add_options(parser, EngineConfig)


def run(target: str, **options: Any) -> None:
    serve(target, **with_ranks(options))
