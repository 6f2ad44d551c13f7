"""Reading one tool call from a model's text. A call that is unfinished or malformed is no call."""

import json
import re
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from foredraft.data.chat.call_formats import GEMMA_QUOTE, ArgumentTags, Call, CallFormat
from foredraft.data.grammar import schemas
from foredraft.data.grammar.schemas import Schema

_SPACE = re.compile(r"\s*")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # as some templates print them
_MAX_INTEGER_DIGITS = 600  # Python may refuse to convert more
_NAME_GROUP = "(?P<name>"


@dataclass(frozen=True)
class _Number:
    """A number that Python would not write back as the model spelled it, such as 1e999."""

    spelling: str


def _read_float(spelling: str) -> float | _Number:
    return float(spelling) if repr(float(spelling)) == spelling else _Number(spelling)


def _read_integer(spelling: str) -> int | _Number:
    return int(spelling) if len(spelling) <= _MAX_INTEGER_DIGITS else _Number(spelling)


def _refuse_constant(spelling: str) -> NoReturn:
    raise ValueError(f"{spelling} is no JSON")


_DECODER = json.JSONDecoder(
    strict=False,  # models do put a real line break inside a string
    parse_float=_read_float,
    parse_int=_read_integer,
    parse_constant=_refuse_constant,
)


def arguments_text(arguments: Any) -> str:
    """A call's arguments as JSON, with each number as the model spelled it."""
    stem = secrets.token_hex(8)  # json writes no text as it is, so a number goes as a string

    def as_string(number: Any) -> str:
        if not isinstance(number, _Number):
            raise TypeError(f"{type(number).__name__} is no JSON")
        return stem + number.spelling

    text = json.dumps(arguments, ensure_ascii=False, default=as_string)
    return re.sub(f'"{stem}([^"]+)"', r"\1", text) if stem in text else text


def read_calls_at(
    text: str, call_format: CallFormat, parameters: Mapping[str, Schema]
) -> tuple[list[Call], int] | None:
    """The call, or the JSON list of calls, that opens the text, and the length of its spelling.

    `parameters` has each function's schema, which gives a type to a value that is spelled as text.
    """
    reader = _Reader(text)
    try:
        name = reader.expect(_start_pattern(call_format, parameters)).groupdict().get("name")
        if name is None:
            calls = _calls_in(reader.json())
        elif isinstance(call_format.arguments, ArgumentTags):
            calls = [Call(name, reader.tagged(call_format.arguments, parameters.get(name, {})))]
        else:
            arguments = reader.gemma() if call_format.arguments == "gemma" else reader.json()
            calls = _calls_in({"name": name, "arguments": arguments})
        if call_format.end_pattern:
            reader.expect(call_format.end_pattern)
        arguments_text(calls)  # it may nest too deeply to be written
    except (ValueError, RecursionError):
        return None
    return calls, reader.position


def _start_pattern(call_format: CallFormat, names: Iterable[str]) -> str:
    """In most formats a space ends the name, unless it is within one of these."""
    spaced = sorted((name for name in names if len(name.split()) > 1), key=len, reverse=True)
    known = "".join(rf"{re.escape(name)}(?=\s*[<>{{\[`])|" for name in spaced)
    return call_format.start_pattern.replace(_NAME_GROUP, _NAME_GROUP + known)


def _calls_in(value: Any) -> list[Call]:
    calls = []
    for each in value if isinstance(value, list) and value else [value]:
        if not isinstance(each, dict) or not isinstance(each.get("name"), str):
            raise ValueError("no function is named")
        arguments = each.get("arguments", each.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = _DECODER.decode(arguments)
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are no object")
        calls.append(Call(each["name"], arguments))
    return calls


class _Reader:
    """A place in a text. Each method skips white space, and reads on or raises ValueError."""

    def __init__(self, text: str) -> None:
        self.position = 0
        self._text = text

    def expect(self, pattern: str) -> re.Match[str]:
        self._skip_space()
        found = re.compile(pattern).match(self._text, self.position)
        if found is None:
            raise ValueError(f"{pattern} is missing")
        self.position = found.end()
        return found

    def json(self) -> Any:
        self._skip_space()
        value, self.position = _DECODER.raw_decode(self._text, self.position)
        return value

    def tagged(self, tags: ArgumentTags, schema: Schema) -> dict[str, Any]:
        """Arguments that each stand between tags: a string as it is, and anything else as JSON."""
        properties = schemas.properties_of(schema)
        key_pattern = r"([^<>\n]+)" + r"\s*".join(map(re.escape, tags.before_value.split()))
        arguments = {}
        while self._takes(tags.before_key):
            key = self.expect(key_pattern)[1]
            options = schemas.alternatives(properties.get(key, True), schema)
            arguments[key] = self._tagged_value(tags, options)
        return arguments

    def gemma(self) -> Any:
        """JSON, but that keys may be bare and strings may stand between Gemma's quote tokens."""
        if self._takes(GEMMA_QUOTE):
            return self._until(GEMMA_QUOTE)
        if self._takes("["):
            items: list[Any] = []
            while not self._takes("]"):
                if items:
                    self.expect(",")
                items.append(self.gemma())
            return items
        if self._takes("{"):
            members: dict[str, Any] = {}
            while not self._takes("}"):
                if members:
                    self.expect(",")
                self._skip_space()
                is_quoted = self._text.startswith((GEMMA_QUOTE, '"'), self.position)
                key = self.gemma() if is_quoted else self.expect(r"[^:,{}]+")[0].rstrip()
                self.expect(":")
                members[key] = self.gemma()
            return members
        return None if self._takes("None") else self.json()

    def _tagged_value(self, tags: ArgumentTags, options: list[Any]) -> Any:
        closing = tags.after_value.strip()
        start = self.position
        is_unquoted = any(
            schemas.is_any_string(each) or schemas.listed_strings(each) for each in options
        )

        def fits(value: Any) -> bool:
            if isinstance(value, str) and is_unquoted:  # the quotes are part of the text
                return False
            if isinstance(value, _Number):
                value = 0 if value.spelling.lstrip("-").isdigit() else 0.0
            return any(schemas.may_have_type(each, value) for each in options)

        with suppress(ValueError):
            value = self.json()
            if fits(value) and self._takes(closing):
                return value
        self.position = start
        text = self._until(closing)
        if tags.before_value.endswith("\n"):  # the value has lines of its own
            text = text.removeprefix("\n").removesuffix("\n")
        if text in _PYTHON_CONSTANTS and fits(_PYTHON_CONSTANTS[text]):
            return _PYTHON_CONSTANTS[text]
        return text

    def _takes(self, literal: str) -> bool:
        self._skip_space()
        found = self._text.startswith(literal, self.position)
        if found:
            self.position += len(literal)
        return found

    def _until(self, closing: str) -> str:
        end = self._text.index(closing, self.position)
        text = self._text[self.position : end]
        self.position = end + len(closing)
        return text

    def _skip_space(self) -> None:
        space = _SPACE.match(self._text, self.position)
        assert space
        self.position = space.end()
