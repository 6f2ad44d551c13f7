"""The field names of the usual data set schemas, and looking a field up by its dotted path."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from foredraft.core.errors import ForedraftError

Fields = dict[str, Any]  # a record, or an object inside it, with its names in lower case

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
TOKEN_FIELDS = ("input_ids", "token_ids")
LIST_FIELDS = (*MESSAGE_FIELDS, *TOKEN_FIELDS, "turns")
PROMPT_FIELDS = ("prompt", "instruction", "question", "query", "problem")
# Batch files and gateway logs keep a whole API request under one of these.
ENVELOPES = ("body", "request", "params", "request.body", "request_body")
_REQUEST_CHATS = tuple(f"{envelope}.messages" for envelope in (*ENVELOPES, "input"))
_REQUEST_TEXTS = tuple(f"{each}.{name}" for each in ENVELOPES for name in ("prompt", "input"))
# In order of preference. A log's own `query` or `text` is seldom the prompt of its request.
FIELDS = (*LIST_FIELDS, *_REQUEST_CHATS, *PROMPT_FIELDS, "text", "input", *_REQUEST_TEXTS)

ANSWER_FIELDS = ("response", "output", "answer", "completion", "solution")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message", "system_instruction")
HISTORY_FIELDS = ("history", "chat_history", "conversation_history")
REASONING = ("reasoning_content", "reasoning", "thinking")  # each template reads one of these
# These add to a prompt wherever they are found.
PART_FIELDS = (
    *SYSTEM_FIELDS,
    *HISTORY_FIELDS,
    *("context", "contexts", "passage", "passages", "document", "documents", "article", "story"),
    *("table", "choices", "options", "choice_a", "option_a", "examples", "few_shot", "background"),
    *("instructions", "starter_code", "prefix", "suffix", "audio", "video", "videos"),
    *("tools", "functions", "chat_template_kwargs", "enable_thinking", "reasoning_effort"),
)
SPEAKER_FIELDS = ("role", "from", "speaker", "author", "sender")

# The closing quote is optional, or each quote of an unclosed string would start a scan to the end.
_STRING = r"""'[^'\\]*(?:\\.[^'\\]*)*+'?|"[^"\\]*(?:\\.[^"\\]*)*+"?"""
# A string, or the end of another item, and the space before the next item if it has no comma.
_ITEM_END = re.compile(rf"""({_STRING}|[\d\]}}])(\s+(?=['"\d\[{{-]))?""")
_LITERAL_SKELETON = 100_000  # characters outside strings; `ast` takes about 1 KB for each
_LITERAL_CHARACTER_COST = 4  # as many values of JSON
# In a skeleton, what Python never prints, and what could hide code in a seeming string: a comment,
# a triple quote, an f-string.
_NOT_PRINTED = re.compile(r"#|''|[ft]r?'", re.I)
_SPACED_INTEGERS = re.compile(r"\[[-\d\s]+\]")
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|from|content)['"]\s*:""", re.I)

MAX_DEPTH = 200  # of a JSON value. Templates and our own code read one recursively

_values_left: ContextVar[float] = ContextVar("values_left", default=math.inf)


class TooManyValues(ForedraftError):
    """Parsing a text would pass the limit of `limited_unpacking`."""


def wanted_fields(field: str | None) -> tuple[str, ...]:
    """The paths at which a record's prompt may stand: the one that the user named, or the usual."""
    return (field.strip().lower(),) if field else FIELDS


@lru_cache(maxsize=1024)
def path_parts(path: str) -> tuple[str, ...]:
    """`choices[0].text` and `choices.0.text` are the same path."""
    return tuple(path.replace("[", ".").replace("]", "").split("."))


def lookup(fields: Fields, path: str) -> Any:
    """The value at a dotted path, or None. A flattened table's column may have dots in its name."""
    if path in fields:
        return fields[path]
    for name, rest in _splits(path):
        if name in fields:
            return _inside(fields[name], rest)
    return None


@lru_cache(maxsize=1024)
def _splits(path: str) -> list[tuple[str, tuple[str, ...]]]:
    """Each field that a path may start with, the longest first, and the parts that are left."""
    parts = path_parts(path)
    return [(".".join(parts[:length]), parts[length:]) for length in range(len(parts), 0, -1)]


def _inside(value: Any, parts: tuple[str, ...]) -> Any:
    if not parts:
        return value
    value = unpack(value)
    if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", parts[0]):
        index = int(parts[0])
        return _inside(value[index], parts[1:]) if -len(value) <= index < len(value) else None
    return lookup(lower_fields(value), ".".join(parts)) if isinstance(value, Mapping) else None


def fields_at(fields: Fields, path: str) -> Fields:
    """The fields of the object at a path, whether it is nested or flattened into columns."""
    nested = unpack(lookup(fields, path))
    if isinstance(nested, Mapping):
        return lower_fields(nested)
    prefix = f"{path}."
    return {name.removeprefix(prefix): fields[name] for name in fields if name.startswith(prefix)}


def lower_fields(fields: Mapping[Any, Any]) -> Fields:
    """An empty field is an absent one, since a table cannot tell them apart."""
    return {str(name).strip().lower(): value for name, value in fields.items() if _filled(value)}


def _filled(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isnan(value)  # pandas writes an empty cell as NaN
    return value not in (None, "", [])


def unpack(value: Any) -> Any:
    """The list or object that a text spells, as JSON or as Python prints it; else the value."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    _spend(sum(map(value.count, ",[{")))
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return _python_literal(value)


@contextmanager
def limited_unpacking(max_values: int) -> Iterator[None]:
    """Within this, `unpack` raises `TooManyValues` before it builds more than so many in all.

    Only the readers know which texts they parse, and one text may hold another behind escapes.
    """
    token = _values_left.set(max_values)
    try:
        yield
    finally:
        _values_left.reset(token)


def _spend(num_values: int) -> None:
    _values_left.set(_values_left.get() - num_values)
    if _values_left.get() < 0:
        raise TooManyValues("the texts spell too many values; send fewer")


def _python_literal(text: str) -> Any:
    """pandas writes a list into a table's cell this way, and NumPy does so with no commas."""
    skeleton, num_strings = re.subn(_STRING, "'", text, count=_LITERAL_SKELETON)
    _spend(_LITERAL_CHARACTER_COST * len(skeleton))
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if _SPACED_INTEGERS.fullmatch(text):
            return [int(word) for word in text[1:-1].split()]
        if len(skeleton) - num_strings > _LITERAL_SKELETON or _NOT_PRINTED.search(skeleton):
            return text
        with_commas = _ITEM_END.sub(lambda item: item[1] + ("," if item[2] else ""), text)
        with warnings.catch_warnings(action="ignore"):  # about escapes in the user's text
            value = ast.literal_eval(with_commas.strip())
        return value if isinstance(value, list | dict) else text
    return text


def levels(value: Any) -> Iterator[list[Any]]:
    """The value, then the keys and values directly inside it, and so on, with no recursion."""
    level = [value]
    while level:
        yield level
        inner: list[Any] = []
        for each in level:
            if isinstance(each, Mapping):
                inner += [*each, *each.values()]
            elif isinstance(each, list | tuple):
                inner += each
        level = inner


def check_depth(value: Any, what: str) -> None:
    if any(depth > MAX_DEPTH for depth, _ in enumerate(levels(value))):
        raise ForedraftError(f"{what} nests over {MAX_DEPTH} levels deep; flatten it")


def starts_as_messages(text: str) -> bool:
    return _STARTS_AS_MESSAGES.match(text) is not None


def is_message(value: Any) -> bool:
    """Whether a value is one turn of a conversation, rather than a record."""
    if not isinstance(value, Mapping):
        return False
    names = {str(name).strip().lower() for name in value}
    has_speaker = bool(names & {"role", "from"})
    return has_speaker and bool(names & {"content", "value", "parts", "tool_calls"})


def is_list_of(value: Any, kind: type) -> bool:
    """Whether it is a list that is not empty, all of exactly this type. True is no token id."""
    return isinstance(value, list) and bool(value) and all(type(item) is kind for item in value)
