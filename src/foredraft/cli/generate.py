"""Generate text, with a drafter or without."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from foredraft.cli.flags import add_options, add_target
from foredraft.core.errors import ForedraftError
from foredraft.data.images import with_images
from foredraft.data.prompts import read_prompts
from foredraft.data.rows import Columns, Example
from foredraft.engine.engine import Completion
from foredraft.engine.options import Decoding
from foredraft.engine.runner import Loading, Setup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument(
        "--drafter", metavar="D", help="a drafter's folder or hub id, suffix or native"
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="one user turn")
    source.add_argument("--prompts", metavar="FILE", help='rows such as {"prompt": "..."}')
    parser.add_argument(
        "--image", dest="images", action="append", metavar="FILE", help="goes before --prompt"
    )
    parser.add_argument("--json", dest="as_json", action="store_true", help="a line per prompt")
    add_options(parser, Columns, only=["field"])
    add_options(parser, Decoding)
    add_options(parser, Loading)


def run(
    target: str,
    drafter: str | None = None,
    prompt: str = "",
    prompts: str | None = None,
    images: list[str] | None = None,
    field: str | None = None,
    as_json: bool = False,
    **options: Any,
) -> None:
    loading, decoding = Loading.take(options), Decoding.parse(options)
    if images and prompts is not None:
        raise ForedraftError('--image goes with --prompt; in a file, give each row an "image"')
    single = with_images(prompt, images) if images else prompt
    rows = [Example(single, "--prompt")] if prompts is None else read_prompts(prompts, None, field)
    setup = Setup(target, drafter, loading)
    requests = setup.requests(rows, decoding)
    runner = setup.load()

    if len(requests) == 1 and not as_json:
        for piece in runner.stream(requests[0], decoding):
            print(piece, end="", flush=True)
        print()
        return
    for row, request in zip(rows, runner.run(requests, decoding), strict=True):
        completion = Completion.of(request)
        fields, title = asdict(completion), row.where + " (lossy)" * completion.lossy
        if not completion.lossy:
            del fields["lossy"]
        print(json.dumps(fields) if as_json else f"--- {title}\n{completion.text}", flush=True)
