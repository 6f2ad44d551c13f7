"""`foredraft generate`."""

import argparse
import json
import logging
from dataclasses import asdict
from typing import Any

from foredraft.cli.flags import DRAFTER_HELP, add_options, add_target, with_ranks
from foredraft.cli.speed import Speed
from foredraft.core.errors import ForedraftError
from foredraft.data.chat.images import with_images
from foredraft.data.readers.examples import Example
from foredraft.data.readers.prompts import read_prompts
from foredraft.engine.config import DECODING_GROUPS, DecodingConfig
from foredraft.engine.engine import Completion, check_not_failed
from foredraft.engine.request import Request
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument("--drafter", metavar="D", help=DRAFTER_HELP)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="one user turn")
    source.add_argument("--prompts", metavar="FILE", help='records such as {"prompt": "..."}')
    parser.add_argument(
        "--image", dest="images", action="append", metavar="FILE", help="goes before --prompt"
    )
    parser.add_argument("--json", dest="as_json", action="store_true", help="a line per prompt")
    parser.add_argument(
        "--colour", "--color", action="store_true", help="show accepted draft tokens in green"
    )
    parser.add_argument(
        "--field", metavar="NAME", help="the field or dotted path that holds the prompt"
    )
    for options in (*DECODING_GROUPS, EngineConfig):
        add_options(parser, options)


def run(
    target: str,
    drafter: str | None = None,
    prompt: str = "",
    prompts: str | None = None,
    images: list[str] | None = None,
    field: str | None = None,
    as_json: bool = False,
    colour: bool = False,
    **options: Any,
) -> None:
    if colour and as_json:
        raise ForedraftError("--colour is for a terminal, and --json for a program; drop one")
    options = with_ranks(options)
    engine_config = EngineConfig.take(options)
    decoding = DecodingConfig.parse(options)
    if images and prompts is not None:
        raise ForedraftError('--image goes with --prompt; in a file, give each row an "image"')
    single = with_images(prompt, images) if images else prompt
    examples = (
        [Example(single, "--prompt")] if prompts is None else read_prompts(prompts, None, field)
    )
    if not as_json and (decoding.logprobs is not None or decoding.prompt_logprobs):
        raise ForedraftError("log-probabilities are printed only as JSON; add --json")
    setup = Setup(target, drafter, engine_config)
    requests = setup.requests(examples, decoding)
    runner = Runner(setup)

    def stream() -> None:
        (request,) = requests
        start = 0
        assert request.text
        for _ in runner.steps(request, decoding):
            piece = request.text.take()
            shown = _coloured(request, start, start + len(piece)) if colour else piece
            print(shown, end="", flush=True)
            start += len(piece)
        print(flush=True)
        check_not_failed(request)

    def each() -> None:
        for example, request in zip(examples, runner.run(requests, decoding), strict=True):
            completion = Completion.of(request)
            title = f"{example.where} (lossy)" if completion.lossy else example.where
            text = _coloured(request) if colour else completion.text
            print(
                json.dumps(_fields(completion)) if as_json else f"--- {title}\n{text}", flush=True
            )

    def decode() -> None:
        if len(requests) == 1 and not as_json:
            stream()
        else:
            each()
        speed = Speed()
        for request in requests:
            speed.add(request)
        log.info("%s", speed)
        num_cut = sum(request.finish_reason == "length" for request in requests)
        if num_cut and decoding.answer_format:
            cut = "%d of %d answers were cut short of their format; raise --max-new-tokens."
            log.warning(cut, num_cut, len(requests))

    runner.run_on_driver(decode)


def _fields(completion: Completion) -> dict[str, Any]:
    """A line of JSON has only the fields that say something."""
    fields = {name: value for name, value in asdict(completion).items() if value is not None}
    if not completion.lossy:
        del fields["lossy"]
    if completion.message and completion.message.keys() == {"role", "content"}:
        del fields["message"]
    for name in fields.keys() & {"logprobs", "prompt_logprobs"}:
        fields[name] = [entry._asdict() for entry in fields[name]]
    return fields


def _coloured(request: Request, start: int = 0, end: int | None = None) -> str:
    """Part of a request's text, with the accepted draft tokens in green."""
    pieces = request.pieces(start, end)
    return "".join(f"\x1b[32m{text}\x1b[0m" if drafted else text for text, drafted in pieces)
