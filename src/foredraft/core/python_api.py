"""What the Python API's functions share: their errors name keyword arguments, and not flags.

A message is written once, in the command line's words. It is translated on its way out of the API.
"""

import functools
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar, get_args, get_origin, get_type_hints

from foredraft.core import keywords
from foredraft.core.errors import ForedraftError
from foredraft.core.options import field_of

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_POSITIONAL = ("target", "drafter", "out")
# Quoted text is the user's, and backticks hold a shell's command. Both keep their flags.
_QUOTED = r"""`[^`]*`|(?<!\w)'[^']*'|"[^"]*\""""
_FLAG = re.compile(
    rf"{_QUOTED}|(?<![\w/-])--(?P<flag>[a-z][a-z0-9-]*)(?: (?P<next>[\w-]+(?:\.\d+)?))?"
)
_NO_SUCH_OPTION = re.compile(r"(?<=there is no option )--([\w-]+)")


def python_api(
    function: Callable[_Arguments, _Result],
) -> Callable[_Arguments, _Result]:
    """Mark a public function. Its arguments that name a folder are checked to be names."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        for name, value in signature.bind(*arguments, **named).arguments.items():
            if signature.parameters[name].annotation == str | Path:
                check_is_a_name(name, value)
        try:
            return function(*arguments, **named)
        except ForedraftError as error:
            error.args = (as_python(error.for_command_line),)
            raise

    return call


def check_is_a_name(argument: str, value: Any) -> None:
    if not isinstance(value, str | os.PathLike):
        raise ForedraftError(
            f"`{argument}` cannot be a {type(value).__name__}; give a path or a name"
        )


def as_python(message: str) -> str:
    """`--top-k` becomes `top_k`, `--no-suffix` `suffix=False`, and `--nodes 0` `nodes=0`."""
    message = _NO_SUCH_OPTION.sub(lambda found: f"`{found[1].replace('-', '_')}`", message)
    return _FLAG.sub(_as_keyword, message)


def _as_keyword(found: re.Match[str]) -> str:
    if not found["flag"]:
        return found[0]
    types = _keyword_types()
    name = field_of(found["flag"])
    word = found["next"] or ""
    rest = f" {word}" if word else ""
    if name not in types and types.get(name.removeprefix("no_")) is bool:
        return f"`{name.removeprefix('no_')}=False`{rest}"
    if name not in types:  # another program's
        return found[0]
    if types[name] is bool:
        states_its_value = word == "cannot"
        return f"`{name}`{rest}" if states_its_value else f"`{name}=True`{rest}"
    if word in _choices(name, types[name]):
        return f'`{name}="{word}"`'
    is_a_number = re.fullmatch(r"[\d.]+", word) and {int, float} & {
        types[name],
        *get_args(types[name]),
    }
    return f"`{name}={word}`" if is_a_number else f"`{name}`{rest}"


def _choices(name: str, kind: Any) -> tuple[str, ...]:
    open_ended = {
        "answers": ("target", "data"),
        "device": ("cpu", "cuda", "all"),
        "drafter": ("auto", "suffix", "native", "none"),
        "for_": ("vllm", "sglang", "trtllm", "speculators", "llamacpp"),
        "tier": ("dense", "hooked", "opaque"),
        "method": ("eagle3", "dflash", "dflash2", "medusa", "mtp"),
    }
    return get_args(kind) if get_origin(kind) is Literal else open_ended.get(name, ())


@functools.cache
def _keyword_types() -> dict[str, Any]:
    types: dict[str, Any] = dict.fromkeys(_POSITIONAL, str)
    for group in (
        keywords.BenchmarkKeywords,
        keywords.DiagnoseKeywords,
        keywords.ExportKeywords,
        keywords.TrainKeywords,
    ):
        types |= get_type_hints(group)
    return types
