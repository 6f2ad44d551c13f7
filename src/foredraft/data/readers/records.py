"""The raw records of a file, a folder or a hub data set, one at a time."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from foredraft.core.errors import ForedraftError, cause_of
from foredraft.core.files import user_path
from foredraft.data.readers import tables
from foredraft.data.readers.delimited import read_delimited
from foredraft.data.readers.json_files import JsonFile
from foredraft.data.readers.lines import Entry

RECORD_LIMIT = 8 << 20  # characters

_TABLES = (".csv", ".tsv")
_TEXT = (".jsonl", ".ndjson", ".json", *_TABLES, ".txt")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|requirements)\.", re.IGNORECASE)
_STARTS_AS_JSON = re.compile(r'\s*(\{|\[\s*[\[{"])')
# In a .txt file the first prompt may well start with a bracket.
_STARTS_AS_JSON_RECORDS = re.compile(
    r"""\s* (?: \{"                            # JSON Lines
              | [\[{] \s*\n\s* ["{]            # a document with indents
              | \[\{" .* (?:\}\]\s*$ | .{999})  # one without
        )""",
    re.VERBOSE,
)


class Record(NamedTuple):
    """One entry of a data file, parsed but not yet interpreted."""

    value: Any
    where: str
    folder: Path  # that relative paths start from
    problem: str = ""  # why there is no value; it reads on from `where`


def read_records(source: str | Path, wanted: Sequence[str]) -> Iterator[Record]:
    """`wanted` are the paths at which a prompt may stand. A header or a record is known by them."""
    path = user_path(source)
    if not str(source):
        raise ForedraftError("the data's name is empty; give a file, a folder or a hub data set")
    if tables.is_saved_dataset(path) or (not path.exists() and _is_hub_name(str(source))):
        for number, value in enumerate(tables.dataset_records(source), start=1):
            yield Record(value, f"{source}, row {number}", path if path.is_dir() else Path())
    elif path.is_dir():
        files = data_files(path)
        if not files:
            raise ForedraftError(f"{source} holds no {', '.join(_TEXT)} or .parquet file; add one")
        for file in files:
            yield from _file(file, str(file), wanted)
    else:
        yield from _file(path, str(source), wanted)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _holds_data(file: Path) -> bool:
    hidden = any(part.startswith((".", "__")) for part in file.parts)
    return _suffix(file) in (*_TEXT, ".parquet") and not hidden and not _NOT_DATA.match(file.name)


def data_files(path: Path) -> list[Path]:
    """The files that hold the records of a local file or folder, in the order of their names."""
    if not path.is_dir():
        return [path]
    if tables.is_saved_dataset(path):
        return sorted(path.rglob("data-*.arrow"))
    held = (file for file in path.rglob("*") if _holds_data(file.relative_to(path)))
    return sorted(filter(Path.is_file, held))


def _is_hub_name(name: str) -> bool:
    named = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(:[\w.-]*){0,2}", name)
    file = _suffix(Path(name)) in (*_TEXT, ".parquet")
    return named is not None and not file and not Path(named[1]).is_dir()


def _file(path: Path, name: str, wanted: Sequence[str]) -> Iterator[Record]:
    try:
        if _suffix(path) == ".parquet":
            for number, value in enumerate(tables.parquet_records(path), start=1):
                yield Record(value, f"{name}, row {number}", path.parent)
            return
        for place, value, problem in _text_records(path, name, wanted):
            yield Record(value, f"{name}, {place}", path.parent, problem)
    except UnicodeError:
        raise ForedraftError(f"{name} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = cause_of(error)
        raise ForedraftError(f"cannot read {name} ({cause}); check the path and the file") from None


def _text_records(path: Path, name: str, wanted: Sequence[str]) -> Iterator[Entry]:
    suffix = _suffix(path)
    with _text(path) as (file, head):
        if "\0" in head:
            raise UnicodeError
        if suffix in _TABLES or (suffix == ".txt" and not _STARTS_AS_JSON_RECORDS.match(head)):
            yield from read_delimited(file, name, wanted, RECORD_LIMIT, suffix in _TABLES)
        elif suffix in _TEXT or _STARTS_AS_JSON.match(head) or not head.strip():
            json_file = JsonFile(file, name, wanted, RECORD_LIMIT, json_lines=suffix != ".json")
            yield from json_file.records(path.stat().st_size)
        else:
            raise ForedraftError(
                f"cannot tell the format of {name}; end its name in one of {', '.join(_TEXT)}"
            )


@contextmanager
def _text(path: Path) -> Iterator[tuple[IO[str], str]]:
    """The file, and a look at its start. Nothing seeks, so that a pipe will do."""
    with path.open("rb") as raw:
        data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        start = data.peek(4096)
        wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "utf-16" if wide else "utf-8-sig"
        # A stray byte spoils only its own record, which is refused when it is parsed.
        file = io.TextIOWrapper(data, encoding, errors="surrogateescape")
        yield file, start.decode(encoding, errors="ignore")
