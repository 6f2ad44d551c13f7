"""The raw records of a file, a folder or a hub data set, one at a time."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import user_path
from foredraft.data import tables

ROW_LIMIT = 8 << 20  # characters

_TOO_BIG = f"is longer than {ROW_LIMIT:,} characters; split it"
_TEXT = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|requirements)\.", re.IGNORECASE)
_WRAPPER = re.compile(r'\{\s*"(data|rows|train|examples|items|prompts)"\s*:\s*\[', re.IGNORECASE)
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_HEADER_WITHIN = 30  # lines


class Record(NamedTuple):
    value: Any
    where: str
    folder: Path  # that relative paths start from
    problem: str = ""  # why there is no value; it reads on from `where`


def read_records(source: str | Path, columns: Collection[str]) -> Iterator[Record]:
    """`columns` are the names by which a table's header is known."""
    path = user_path(source)
    if not str(source):
        raise ForedraftError("the data's name is empty; give a file, a folder or a hub data set")
    if tables.is_saved_dataset(path) or (not path.exists() and _is_hub_name(str(source))):
        for number, value in enumerate(tables.dataset_rows(source), start=1):
            yield Record(value, f"{source}, row {number}", path if path.is_dir() else Path())
    elif path.is_dir():
        files = sorted(file for file in path.rglob("*") if _holds_data(file.relative_to(path)))
        if not files:
            raise ForedraftError(f"{source} holds no {', '.join(_TEXT)} or .parquet file; add one")
        for file in filter(Path.is_file, files):
            yield from _file(file, str(file), columns)
    else:
        yield from _file(path, str(source), columns)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _holds_data(file: Path) -> bool:
    hidden = any(part.startswith((".", "__")) for part in file.parts)
    return _suffix(file) in (*_TEXT, ".parquet") and not hidden and not _NOT_DATA.match(file.name)


def _is_hub_name(name: str) -> bool:
    named = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(:[\w.-]*){0,2}", name)
    file = _suffix(Path(name)) in (*_TEXT, ".parquet")
    return named is not None and not file and not Path(named[1]).is_dir()


def _file(path: Path, name: str, columns: Collection[str]) -> Iterator[Record]:
    try:
        if _suffix(path) == ".parquet":
            for number, value in enumerate(tables.parquet_rows(path), start=1):
                yield Record(value, f"{name}, row {number}", path.parent)
            return
        with _text(path) as (file, head):
            if "\0" in head:
                raise UnicodeError
            suffix, braced = _suffix(path), re.match(r'\s*(\{|\[\s*[\[{"])', head)
            if suffix in (".csv", ".tsv"):
                found = _table(file, name, columns)
            elif suffix == ".txt" and not head.lstrip().startswith('{"'):
                found = _plain(file)
            elif suffix in _TEXT or braced or not head.strip():
                found = _Json(file, name).values()
            else:
                raise ForedraftError(
                    f"cannot tell the format of {name}; end its name in one of {', '.join(_TEXT)}"
                )
            for place, value, problem in found:
                yield Record(value, f"{name}, {place}", path.parent, problem)
    except UnicodeError:
        raise ForedraftError(f"{name} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise ForedraftError(f"cannot read {name} ({cause}); check the path and the file") from None


@contextmanager
def _text(path: Path) -> Iterator[tuple[IO[str], str]]:
    """The file, and a look at its start. Nothing seeks, so that a pipe will do."""
    with path.open("rb") as raw:
        data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        start = data.peek(4096)
        wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "utf-16" if wide else "utf-8-sig"
        # A stray byte spoils only its own row, which is refused when it is parsed.
        file = io.TextIOWrapper(data, encoding, errors="surrogateescape")
        yield file, start.decode(encoding, errors="ignore")


def _lines(file: IO[str]) -> Iterator[str]:
    """An overlong line is cut just past the limit."""
    while line := file.readline(ROW_LIMIT + 1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(ROW_LIMIT)
        yield line


def _plain(file: IO[str]) -> Iterator[tuple[str, Any, str]]:
    for number, line in enumerate(_lines(file), start=1):
        if line.strip():
            yield f"line {number}", line.strip(), _TOO_BIG * (len(line) > ROW_LIMIT)


def _table(file: IO[str], name: str, columns: Collection[str]) -> Iterator[tuple[str, Any, str]]:
    lines = _lines(file)
    head = list(itertools.islice(lines, _HEADER_WITHIN))
    if not "".join(head).strip():
        return
    at, delimiter, header = _find_header(head, name, columns)
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    rows = csv.reader(
        itertools.chain(head[at + 1 :], lines),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=True,
    )
    while True:
        place = f"line {at + 2 + rows.line_num}"
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            big = "limit" in str(error)
            yield place, None, _TOO_BIG if big else f"is not valid CSV ({error}); mend its quotes"
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            yield place, None, f"has more cells than the header; quote text that has {delimiter!r}"
        elif any(map(str.strip, cells)) and [c.strip().lower() for c in cells] != header:
            yield place, dict(zip(header, cells, strict=False)), ""


def _find_header(
    head: list[str], name: str, columns: Collection[str]
) -> tuple[int, str, list[str]]:
    """The first line that names a known column. What stands above it is a title."""
    for at, line in enumerate(head):
        # The first is no delimiter at all: a table of one column may leave its commas unquoted.
        for delimiter in "\x1f,;\t|":
            cells = next(csv.reader([line[:65536]], delimiter=delimiter), [])
            header = [cell.strip().lower() for cell in cells]
            if known := [cell for cell in header if cell in columns]:
                for twice in (cell for cell in known if known.count(cell) > 1):
                    raise ForedraftError(f"{name} has two columns named {twice}; rename one")
                return at, delimiter, header
    first = next(line.strip() for line in head if line.strip())
    raise ForedraftError(
        f"{name} has no header that names a known column (it begins {first!r:.80}); "
        "add one, such as prompt, or name the column with --field"
    )


class _Json:
    """Reading value after value takes JSON Lines, an array and pretty-printed rows alike."""

    def __init__(self, file: IO[str], name: str) -> None:
        self._file, self._name, self._decoder = file, name, json.JSONDecoder()
        self._text, self._at, self._line = "", 0, 1

    def values(self) -> Iterator[tuple[str, Any, str]]:
        while self._skip_blank():
            if self._open_array():
                yield from self._items()
                continue
            place = f"line {self._line}"
            try:
                yield place, self._take(), ""
            except ValueError as error:
                self._skip_line()
                if self._text.startswith((" ", "\t"), self._at):  # where it ends is unknown
                    raise ForedraftError(f"{self._name}, {place} {error}") from None
                yield place, None, str(error)

    def _open_array(self) -> bool:
        """An array of messages or of token ids is one row, and any other is a list of rows."""
        wrapper = _WRAPPER.match(self._text, self._at)
        if not wrapper and self._text[self._at] != "[":
            return False
        inside = wrapper.end() if wrapper else self._at + 1
        with suppress(ValueError, RecursionError):  # a first item too large to see is a row
            first = self._decoder.raw_decode(self._text[inside : inside + (1 << 16)].lstrip())[0]
            keys = {key.strip().lower() for key in first} if isinstance(first, dict) else set()
            spoken = keys & {"role", "from"} and keys & {"content", "value"}
            if not wrapper and (spoken or isinstance(first, int)):
                return False
        self._move(inside)
        return True

    def _items(self) -> Iterator[tuple[str, Any, str]]:
        for number in itertools.count(1):
            if not self._skip_blank():
                raise ForedraftError(f"{self._name} ends inside its array; restore the file")
            if self._text[self._at] == "]":
                self._move(self._at + 1)
                if self._skip_blank() and self._text[self._at] == "}":
                    self._move(self._at + 1)
                return
            place = f"line {self._line}, item {number}"
            try:
                yield place, self._take(), ""
            except ValueError as error:
                raise ForedraftError(f"{self._name}, {place} {error}") from None

    def _take(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                held = len(self._text) - self._at
                if held <= ROW_LIMIT and self._fill(ROW_LIMIT + 1):
                    continue
                if held > ROW_LIMIT and self._text.find("\n", self._at) < 0:
                    raise ValueError(_TOO_BIG) from None
                raise ValueError(
                    f"does not start valid JSON ({getattr(error, 'msg', 'too deep')}); mend it, "
                    "or use a .txt file with a prompt on each line"
                ) from None
            self._move(end)
            return value

    def _skip_blank(self) -> bool:
        while True:
            self._fill(1 << 16)
            blank = _BETWEEN.match(self._text, self._at)
            assert blank
            if blank.end() == self._at:
                return self._at < len(self._text)
            self._move(blank.end())

    def _skip_line(self) -> None:
        while (end := self._text.find("\n", self._at)) < 0:
            self._move(len(self._text))
            if not self._fill(1 << 16):
                return
        self._move(end + 1)

    def _move(self, to: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, to), to

    def _fill(self, wanted: int) -> bool:
        """Have at least this much ahead. False if nothing was added."""
        held = len(self._text) - self._at
        more = self._file.read(max(wanted - held, 1 << 18)) if held < wanted else ""
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
