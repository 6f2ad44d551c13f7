"""The records of JSON and JSON Lines files. `json` parses them, or `ijson` if they are large."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

from foredraft.core.errors import ForedraftError, first_line
from foredraft.data.readers.json_layouts import (
    WRAPPERS,
    has_prompt,
    is_one_record,
    records_of_document,
    records_of_line,
    with_shared_fields,
)
from foredraft.data.readers.lines import Entry, is_too_long, read_lines, too_long
from foredraft.data.schema import path_parts

HELD_WHOLE = 16 << 20  # the largest document that `json` parses; it is the more lenient
_LOOK_AHEAD = 1 << 19  # characters from which a file's layout is told
_HELD_AT_MOST = 256 << 20  # characters of a document whose records cannot be streamed
_GAP = re.compile(r"[\s,\ufeff]*")  # what joining files by hand leaves between values
_OPENS_A_DOCUMENT = re.compile(rf'\[|\{{\s*$|\{{\s*"({"|".join(WRAPPERS)})"\s*:\s*\[\s*\{{')
_END_OF_A_CELL = re.compile(r'(?<!\\)"|\]')
_MEND = "mend it, or use a .txt file with a prompt on each line"


class JsonFile:
    """An open file of JSON values. Nothing seeks, so that a pipe will do."""

    def __init__(
        self, file: IO[str], name: str, wanted: Sequence[str], limit: int, json_lines: bool
    ) -> None:
        """`limit` bounds a record. With `json_lines`, the name promises a record on each line."""
        self._file = file
        self._name = name
        self._wanted = wanted
        self._limit = limit
        self._json_lines = json_lines

    def records(self, size: int) -> Iterator[Entry]:
        """`size` is the file's on disk, which may be less than that of its text."""
        start = self._file.read(_LOOK_AHEAD)
        if self._has_a_value_a_line(start):
            return self._by_line(start)
        if size <= HELD_WHOLE:
            start += self._file.read(HELD_WHOLE)
            if len(start) <= HELD_WHOLE:
                return self._held(start)
        return self._large(start)

    def _has_a_value_a_line(self, start: str) -> bool:
        first, _, rest = start.lstrip().partition("\n")
        if not rest.strip() and len(start) < _LOOK_AHEAD:
            return False  # a single line may be a whole document
        if rest.strip() and _is_json(first):
            return True
        # A broken or long first record must not spoil the others, unlike a document's start.
        later = rest.split("\n", 2)[:2]
        if len(later) == 2 and all(_is_json(line) and line.endswith(("}", "]")) for line in later):
            return True  # inside a document, a comma would part them
        opens_a_document = _OPENS_A_DOCUMENT.match(first) or rest.startswith((" ", "\t"))
        return self._json_lines and not opens_a_document

    def _by_line(self, start: str) -> Iterator[Entry]:
        for number, line in enumerate(read_lines(self._file, self._limit, start), start=1):
            place = f"line {number}"
            if is_too_long(line, self._limit):
                yield too_long(place, self._limit)
                continue
            try:
                values = [value for _, value in _values(line)]
            except (ValueError, RecursionError) as error:
                yield Entry(place, None, f"does not start valid JSON ({_cause(error)}); {_MEND}")
                continue
            for value in values:
                yield from _entries(place, value, records_of_line(value, self._wanted))

    def _held(self, text: str) -> Iterator[Entry]:
        try:
            values = list(_values(text))
        except (ValueError, RecursionError) as error:
            raise self._invalid(text, error) from None
        line = 1
        counted = 0
        for offset, value in values:
            line += text.count("\n", counted, offset)
            counted = offset
            yield from self._of_value(f"line {line}", value, alone=len(values) == 1)

    def _of_value(self, place: str, value: Any, alone: bool) -> Iterator[Entry]:
        if not alone:
            return _entries(place, value, records_of_line(value, self._wanted))
        records = records_of_document(value, self._name, self._wanted, self._json_lines)
        return _entries(place if records is None else "", value, records)

    def _invalid(self, text: str, error: Exception) -> ForedraftError:
        if getattr(error, "pos", 0) >= len(text.rstrip()):
            inside = "array" if text.lstrip().startswith("[") else "object"
            return ForedraftError(f"{self._name} ends inside its {inside}; restore the file")
        place = f"line {getattr(error, 'lineno', 1)}"
        return ForedraftError(f"{self._name}, {place} is not valid JSON ({_cause(error)}); {_MEND}")

    def _large(self, start: str) -> Iterator[Entry]:
        import ijson  # only here, so that a machine without it reads every other file

        count = 0
        try:
            for count, entry in enumerate(self._streamed(start), start=1):  # noqa: B007
                yield entry
        except _TooLong as limit:
            raise ForedraftError(
                f"{self._name}, item {count + 1} is longer than {limit.args[0]:,} characters; "
                "split it, or save the rows as JSON Lines"
            ) from None
        except (ijson.JSONError, UnicodeError) as error:
            # Python writes NaN, long integers and lone surrogates, which only its own parser reads.
            if self._file.seekable():
                self._file.seek(0)
                if len(text := self._file.read(_HELD_AT_MOST + 1)) <= _HELD_AT_MOST:
                    yield from itertools.islice(self._held(text), count, None)
                    return
            raise ForedraftError(
                f"{self._name} is not strict JSON after {count:,} rows ({first_line(error):.80}); "
                "mend it, or save the rows as JSON Lines"
            ) from None

    def _streamed(self, start: str) -> Iterator[Entry]:
        import ijson

        prefix, beside = self._layout(start)
        source = _Source(start, self._file, self._limit, self._limit if prefix else _HELD_AT_MOST)
        values = ijson.items(source, prefix, multiple_values=True, use_float=True)
        first = list(itertools.islice(values, 1 if prefix else 2))
        for number, value in enumerate(itertools.chain(first, values), start=1):
            source.count = 0
            if not prefix:
                yield from self._of_value(f"value {number}", value, alone=len(first) == 1)
            elif key := self._named_list(prefix):
                yield Entry(f"item {number}", {key: value})
            else:
                yield Entry(f"item {number}", with_shared_fields([value], beside)[0])

    def _layout(self, start: str) -> tuple[str, dict[str, str]]:
        """ijson's name for the items of the list of records, and the texts that precede that list.

        The name is empty if the document's start shows no such list.
        """
        import ijson

        data = start[:_LOOK_AHEAD].encode(errors="surrogateescape")
        prefixes = []
        beside = {}
        with suppress(ijson.JSONError, UnicodeError):  # the start ends in mid-value
            for prefix, event, value in ijson.parse(data):
                if event == "start_array" and "." not in prefix:
                    prefixes.append(f"{prefix}.item".lstrip("."))
                elif event == "string" and "." not in prefix:
                    beside[prefix] = value
        if "item" in prefixes:
            prefixes = ["item"]
        for prefix in prefixes:
            key = prefix.rpartition(".")[0].strip().lower()
            first = None
            with suppress(ijson.JSONError, UnicodeError):  # a record may be longer than the start
                first = next(ijson.items(data, prefix), None)
            if is_one_record(first):
                continue
            if isinstance(first, list) and not (first and is_one_record(first[0])):
                break  # cells, whose columns are named elsewhere
            is_the_long_one = prefix == prefixes[-1] and key in ("", *WRAPPERS)
            is_named = isinstance(first, dict) and self._named_list(prefix)
            if is_the_long_one or is_named or has_prompt(first, self._wanted):
                return prefix, beside
        return "", {}

    def _named_list(self, prefix: str) -> str:
        """The key of the list of records, if the user's `--field` starts with it."""
        key = prefix.rpartition(".")[0]
        named = len(self._wanted) == 1 and path_parts(self._wanted[0])[0] == key.strip().lower()
        return key if named else ""


class _TooLong(Exception):
    """A value passed a limit before it was whole. That limit is the argument."""


class _Source:
    """A text file's bytes for ijson, which would itself hold a value of any length."""

    def __init__(self, start: str, file: IO[str], cell_limit: int, value_limit: int) -> None:
        """The limits are in characters: for one text, and for a value that is held whole."""
        self._start = start
        self._offset = 0
        self._file = file
        self._cell_limit = cell_limit
        self._value_limit = value_limit
        self._cell = 0  # characters given since a text or a list last ended
        self.count = 0  # and since the last value

    def read(self, size: int) -> bytes:
        for count, limit in ((self._cell, self._cell_limit), (self.count, self._value_limit)):
            if count > limit + size:
                raise _TooLong(limit)
        text = self._start[self._offset : self._offset + size] or self._file.read(size)
        self._offset += len(text)
        self.count += len(text)
        self._cell = 0 if _END_OF_A_CELL.search(text) else self._cell + len(text)
        return text.encode(errors="surrogateescape")


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """The JSON values that follow one another in a text, each with its offset."""
    decoder = json.JSONDecoder()
    end = 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        value, end = decoder.raw_decode(text, gap.end())
        yield gap.end(), value


def _is_json(text: str) -> bool:
    try:
        return bool(list(_values(text)))
    except (ValueError, RecursionError):
        return False


def _entries(place: str, value: Any, records: list[Any] | None) -> Iterator[Entry]:
    """The `records` inside the value at a place, or the value itself if it is one record."""
    if records is None:
        yield Entry(place, value)
        return
    for number, record in enumerate(records, start=1):
        yield Entry(f"{place}, item {number}".removeprefix(", "), record)


def _cause(error: Exception) -> str:
    return "too deep" if isinstance(error, RecursionError) else getattr(error, "msg", "too large")
