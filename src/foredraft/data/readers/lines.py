"""A text file's lines, read with a bound on their length."""

from collections.abc import Iterator
from typing import IO, Any, NamedTuple


class Entry(NamedTuple):
    """One record of a text file."""

    place: str  # such as "line 3"
    value: Any
    problem: str = ""  # why there is no value; it reads on from `place`


def read_lines(file: IO[str], limit: int, start: str = "") -> Iterator[str]:
    """The lines, each cut just past `limit`. `start` is what was read from the file already."""
    *whole, start = start.split("\n")
    yield from (line + "\n" for line in whole)
    while line := start + file.readline(max(0, limit + 1 - len(start))):
        start = ""
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(limit)
        yield line


def is_too_long(line: str, limit: int) -> bool:
    return len(line.removesuffix("\n")) > limit


def too_long(place: str, limit: int) -> Entry:
    return Entry(place, None, f"is longer than {limit:,} characters; split it")
