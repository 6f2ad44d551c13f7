"""The field names of the usual data set schemas, and looking a field up by its dotted path."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

Fields = dict[str, Any]  # a row, or an object inside it, with its names in lower case

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
TOKEN_FIELDS = ("input_ids", "token_ids")
LIST_FIELDS = (*MESSAGE_FIELDS, *TOKEN_FIELDS, "turns")
PROMPT_FIELDS = ("prompt", "instruction", "question", "query", "problem")
# Batch files and gateway logs keep a whole API request under one of these.
ENVELOPES = ("body", "request", "params", "request.body")
REQUEST_FIELDS = tuple(
    f"{envelope}.{name}" for envelope in ENVELOPES for name in ("messages", "prompt", "input")
)
FIELDS = (*LIST_FIELDS, *PROMPT_FIELDS, "text", "input", *REQUEST_FIELDS)  # in order of preference

ANSWER_FIELDS = ("response", "output", "answer", "completion", "solution")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message", "system_instruction")
HISTORY_FIELDS = ("history", "chat_history", "conversation_history")
REASONING = ("reasoning_content", "reasoning", "thinking")  # each template reads one of these


def wanted_fields(field: str | None) -> tuple[str, ...]:
    """The paths at which a row's prompt may stand: the one that the user named, or the usual."""
    return (field.strip().lower(),) if field else FIELDS


def path_parts(path: str) -> list[str]:
    """`choices[0].text` and `choices.0.text` are the same path."""
    return path.replace("[", ".").replace("]", "").split(".")


def lookup(fields: Fields, path: str) -> Any:
    """The value at a dotted path, or None. A flattened table's column may have dots in its name."""
    if path in fields:
        return fields[path]
    parts = path_parts(path)
    for length in range(len(parts), 0, -1):
        name = ".".join(parts[:length])
        if name in fields:
            return _inside(fields[name], parts[length:])
    return None


def _inside(value: Any, parts: list[str]) -> Any:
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
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return _python_literal(value)


def _python_literal(text: str) -> Any:
    """pandas writes a list into a table's cell this way."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes in the user's text
            value = ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
    # NumPy prints ['a' 'b'], which Python would read as one string. So it must print back alike.
    prints_alike = "".join(repr(value).split()) == "".join(text.split())
    return value if prints_alike and isinstance(value, list | dict) else text


def is_message(value: Any) -> bool:
    """Whether a value is one turn of a conversation, rather than a row."""
    if not isinstance(value, Mapping):
        return False
    names = {str(name).strip().lower() for name in value}
    has_speaker = bool(names & {"role", "from"})
    return has_speaker and bool(names & {"content", "value", "parts", "tool_calls"})


def is_list_of(value: Any, kind: type) -> bool:
    """Whether it is a list that is not empty, all of exactly this type. True is no token id."""
    return isinstance(value, list) and bool(value) and all(type(item) is kind for item in value)
