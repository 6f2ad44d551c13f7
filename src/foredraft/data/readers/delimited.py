"""The records of CSV, TSV and plain text files."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import IO

from foredraft.data.readers.header import NO_DELIMITER, Header, find_header, starts_with_header
from foredraft.data.readers.lines import Entry, is_too_long, read_lines, too_long

_HEADER_WITHIN = 30  # lines


def read_delimited(
    file: IO[str], name: str, wanted: Sequence[str], limit: int, needs_header: bool
) -> Iterator[Entry]:
    """A table's records by column name. A text with no header has a prompt on each line."""
    csv.field_size_limit(max(csv.field_size_limit(), limit))
    rest = read_lines(file, limit)
    head = list(itertools.islice(rest, _HEADER_WITHIN))
    lines = enumerate(itertools.chain(head, rest), start=1)
    if not needs_header and not starts_with_header(head, name, wanted):
        yield from _prompts(lines, limit)
    elif any(line.strip() for line in head):
        header = find_header(head, name, wanted)
        yield from _Table(itertools.islice(lines, header.line + 1, None), header, limit).records()


def _prompts(lines: Iterator[tuple[int, str]], limit: int) -> Iterator[Entry]:
    for number, line in lines:
        if is_too_long(line, limit):
            yield too_long(f"line {number}", limit)
        elif line.strip():
            yield Entry(f"line {number}", line.strip())


class _Table:
    """The numbered lines below a header. A record that csv rejects can give its lines back."""

    def __init__(self, lines: Iterator[tuple[int, str]], header: Header, limit: int) -> None:
        self._lines = lines
        self._header = header
        self._limit = limit
        self._taken: list[tuple[int, str]] = []  # by the record being read
        self._given_back: deque[tuple[int, str]] = deque()

    def records(self) -> Iterator[Entry]:
        delimiter = self._header.delimiter
        while True:
            self._taken = []
            reader = csv.reader(
                self._feed(), delimiter=delimiter, strict=True, skipinitialspace=True
            )
            problem = ""
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cells = self._as_unquoted()
                problem = "" if cells else f"is not valid CSV ({error}); mend its quotes"
            place = f"line {self._taken[0][0]}"
            if is_too_long("".join(line for _, line in self._taken), self._limit):
                yield too_long(place, self._limit)
            elif len(self._taken) > 1 and self._are_whole_records():
                problem = "opens a quotation that a later row closes; quote those cells as CSV does"
                yield Entry(place, None, problem)
            elif problem:
                yield Entry(place, None, problem)
            elif any(cell.strip() for cell in cells[len(self._header.cells) :]):
                problem = f"has more cells than the header; quote text that has {delimiter!r}"
                yield Entry(place, None, problem)
            elif self._holds_data(cells):
                yield Entry(place, dict(zip(self._header.cells, cells, strict=False)))

    def _feed(self) -> Iterator[str]:
        while (
            numbered := self._given_back.popleft() if self._given_back else next(self._lines, None)
        ):
            self._taken.append(numbered)
            yield numbered[1]

    def _as_unquoted(self) -> list[str]:
        """The cells of a rejected record whose quotation marks are part of its text, or none.

        Plain TSV quotes nothing, and neither does a list of prompts typed below a header.
        """
        delimiter = self._header.delimiter
        line = self._taken[0][1].removesuffix("\n")
        cells = line.split(delimiter)
        if delimiter == "\t":
            literal = len(cells) == len(self._header.cells)
        else:
            literal = delimiter == NO_DELIMITER and line.count('"') % 2 == 0
        if not literal:
            return []
        self._given_back.extendleft(reversed(self._taken[1:]))
        del self._taken[1:]
        return cells

    def _are_whole_records(self) -> bool:
        """Whether each line of what csv read as one record is also a record of plain TSV."""
        records = [line.split("\t") for _, line in self._taken]
        width = len(self._header.cells)
        return self._header.delimiter == "\t" and all(
            len(record) == width and record[0] for record in records
        )

    def _holds_data(self, cells: list[str]) -> bool:
        """Files that were joined repeat their header."""
        names = [cell.strip("\ufeff").strip().lower() for cell in cells]
        return any(names) and names != self._header.cells
