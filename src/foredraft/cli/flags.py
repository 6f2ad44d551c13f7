"""Flags made from `Options` classes, so that a name, bound or help text is written once."""

import argparse
import json
import os
import re
import types
from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.options import Options, flag
from foredraft.distributed.world import launched_by_torchrun

DRAFTER_HELP = "a drafter's folder or hub id, auto, suffix, native or none"


def is_first_rank() -> bool:
    """Whether this process is the one that prints."""
    return not launched_by_torchrun() or os.environ.get("RANK") == "0"


def with_ranks(options: dict[str, Any]) -> dict[str, Any]:
    """Under torchrun, an engine uses all ranks, by default for tensor parallelism."""
    if launched_by_torchrun() and "tensor_parallel" not in options:
        return {"data_parallel": 1} | options
    return options


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="TARGET",
        help="a model's folder, OWNER/REPO[/SUBFOLDER][@REVISION], FILE.gguf or OWNER/REPO:Q4_K_M",
    )


def add_options(
    parser: argparse.ArgumentParser, options: type[Options], only: Container[str] | None = None
) -> None:
    """A group of flags, one for each of the class's fields or for `only` those."""
    # Eagle3MethodConfig is listed as "eagle3", and SamplingParams as "sampling".
    title = re.sub("(method)?(config|params|recipe)$", "", options.__name__.lower())
    group = parser.add_argument_group(title, options.__doc__)
    for name in options.model_fields:
        if only is None or name in only:
            add_flag(group, options, name)


def add_flag(group: argparse._ArgumentGroup, options: type[Options], name: str) -> None:
    """The flag for one field, with the field's docstring and default as its help."""
    field = options.model_fields[name]
    kind: Any = field.annotation
    if get_origin(kind) in (Union, types.UnionType):
        kind = get_args(kind)[0]  # the other member is None
    if get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    settings = _settings(kind)
    if isinstance(field.json_schema_extra, dict):  # a field may name its own metavar there
        settings |= field.json_schema_extra
    text = (field.description or "").replace("%", "%%")
    if isinstance(field.default, int | float | str):
        text += f" (default: {field.default})"
    try:
        group.add_argument(flag(name), dest=name, help=text, **settings)
    except argparse.ArgumentError:  # another package's method
        raise ForedraftError(f"{flag(name)} is taken; rename it in {options.__name__}") from None


def _settings(kind: Any) -> dict[str, Any]:
    """Values stay strings: the options class converts and checks them."""
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind), "type": type(get_args(kind)[0])}
    if get_origin(kind) is tuple:
        item = get_args(kind)[0]
        metavar = "TEXT" if str in (item, *get_args(item)) else "N"
        if get_origin(item) is Literal:
            metavar = "NAME"
        return {"nargs": "+", "action": "extend", "metavar": metavar}
    if get_origin(kind) in (dict, list):
        return {"type": _json, "metavar": "JSON"}
    return {"metavar": {int: "N", float: "X", Path: "FILE"}.get(kind, "NAME")}


def _json(text: str) -> Any:
    try:
        return json.loads(Path(text).read_bytes() if text.endswith(".json") else text)
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(
            f"give JSON or a .json file ({first_line(error)})"
        ) from None
