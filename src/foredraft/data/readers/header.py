"""Finding a table's header among its first lines.

A line that has a known column's name in one cell is not yet a header: it may be a title
("Question,,") or a record whose label is such a name ("Why is ice slippery?,question").
"""

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from foredraft.core.errors import ForedraftError
from foredraft.data.schema import ANSWER_FIELDS, FIELDS, SYSTEM_FIELDS, path_parts

NO_DELIMITER = "\x1f"  # a table of one column may leave its commas unquoted
_DELIMITERS = ("\t", ",", ";", "|")
_USUAL_NAMES = {*FIELDS, *ANSWER_FIELDS, *SYSTEM_FIELDS, "id", "category", "context"}
_NAME_WORDS = 4  # a cell with more words is a sentence
_LABEL = re.compile(r"[a-z0-9_-]*( [a-z]+)?")  # such as "science" or "open qa"
_LOOKED_AT = 1 << 16  # characters of each line


class Header(NamedTuple):
    """A line that may be a table's header."""

    line: int  # from 0
    delimiter: str
    cells: list[str]  # in lower case
    column: int  # the one that holds the prompts

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def find_header(head: list[str], name: str, wanted: Sequence[str]) -> Header:
    """The header among a table's first lines. What stands above it is a title."""
    candidates = _candidates(head, wanted)
    if not candidates:
        first = next(line.strip() for line in head if line.strip())
        raise ForedraftError(
            f"{name} has no header that names a known column (it begins {first!r:.80}); "
            "add one, such as prompt, or name the column with --field"
        )
    header = candidates[0]
    for later in candidates[1:]:
        if _is_title(header, later, head):
            header = later
    prompts = header.cells[header.column]
    named_by_user = len(wanted) == 1
    if not named_by_user and _may_be_a_record(header, head):
        raise ForedraftError(
            f"{name}, line {header.line + 1} has the cell {prompts!r}, but may be a row and not "
            "the header; name the prompts' column with --field, or add a header"
        )
    for column in header.cells:
        if column in wanted and header.cells.count(column) > 1:
            raise ForedraftError(f"{name} has two columns named {column}; rename one")
    return header


def starts_with_header(head: list[str], name: str, wanted: Sequence[str]) -> bool:
    """Whether a .txt file is a table, as spreadsheets save one, and not a prompt a line."""
    candidates = _candidates(head, wanted)
    first = next((at for at, line in enumerate(head) if line.strip()), 0)
    lines = [line.rstrip("\n").split("\t") for line in head if line.strip()]
    for header in candidates:
        if header.line == first and all(cell in {*_USUAL_NAMES, *wanted} for cell in header.cells):
            return True
        below = [line for line in head[header.line + 1 :] if line.strip()]
        has_tabs = header.delimiter == "\t" and below and all("\t" in line for line in below[:3])
        if has_tabs and _all_names(header.filled):
            return True
    is_a_grid = len(lines) > 1 and all(len(cells) == len(lines[0]) > 1 for cells in lines)
    if is_a_grid and _all_names(lines[0]):
        raise ForedraftError(
            f"{name} has tabs between cells, and no header that names a known column; "
            "name the column with --field, or add a header such as prompt"
        )
    return False


def _candidates(head: list[str], wanted: Sequence[str]) -> list[Header]:
    """The lines in which some cell names a wanted column, or the start of its path."""
    columns = [*wanted, *(path_parts(path)[0] for path in wanted)]
    found = []
    for at, line in enumerate(head):
        for delimiter in (*(each for each in _DELIMITERS if each in line), NO_DELIMITER):
            cells = _cells(line, delimiter)
            if known := [column for column in columns if column in cells]:
                found.append(Header(at, delimiter, cells, cells.index(known[0])))
                break
    return found


def _is_title(upper: Header, lower: Header, head: list[str]) -> bool:
    """Whether the upper of two candidates is a title, and the lower is the header."""
    if not _all_names(lower.filled):
        return False
    if len(upper.filled) == 1:
        padded = len(upper.cells) > 1
        set_apart = not head[upper.line + 1].strip() and lower.line == upper.line + 2
        heads_a_table = len(lower.filled) > 1 and (padded or _fits_its_records(lower, head))
        return heads_a_table or set_apart
    weaker = not _all_names(upper.filled) or len(upper.filled) < len(lower.filled)
    return weaker and _usual_names(upper) < _usual_names(lower)


def _may_be_a_record(header: Header, head: list[str]) -> bool:
    if _usual_names(header) == len(header.filled):
        return False
    records = [record for record in _records_below(header, head) if record != header.cells]
    if header.line:
        above = [cell for cell in _cells(head[header.line - 1], header.delimiter) if cell]
        if len(above) >= len(header.filled) and _all_names(above) and _usual_names(header) < 2:
            return True  # that line is as good a header
    if _usual_names(header) > 1:
        return False
    if not records:
        return not _all_names(header.filled)
    prompts = [record[header.column] for record in records]
    if any(cell in FIELDS for cell in prompts):
        return True
    # Labels below the known name, and sentences all down another column: those are the prompts.
    are_labels = all(_LABEL.fullmatch(cell) for cell in prompts)
    phrases = [at for at, cell in enumerate(header.cells) if " " in cell or header.line]
    return are_labels and any(record[at].count(" ") > 1 for record in records for at in phrases)


def _fits_its_records(header: Header, head: list[str]) -> bool:
    records = _parse(head[header.line + 1 :], header.delimiter)[:2]
    return bool(records) and all(len(record) == len(header.cells) for record in records)


def _records_below(header: Header, head: list[str]) -> list[list[str]]:
    """Each is as wide as the header."""
    width = len(header.cells)
    records = _parse(head[header.line + 1 :], header.delimiter)
    return [(record + [""] * width)[:width] for record in records]


def _usual_names(header: Header) -> int:
    return sum(cell in _USUAL_NAMES for cell in header.cells)


def _all_names(cells: list[str]) -> bool:
    return all(_is_name(cell) for cell in cells)


def _is_name(cell: str) -> bool:
    """Whether a cell reads as a column's name, rather than as a sentence, a number or a date."""
    has_letter = re.search(r"[^\W\d_]", cell) is not None
    return has_letter and len(cell.split()) <= _NAME_WORDS and not cell.endswith(("?", ".", "!"))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(iter(_parse([line], delimiter)), [])


def _parse(lines: list[str], delimiter: str) -> list[list[str]]:
    starts = (line[:_LOOKED_AT] for line in lines)
    records = csv.reader(starts, delimiter=delimiter, skipinitialspace=True)
    return [
        [cell.strip().lower() for cell in record]
        for record in records
        if any(map(str.strip, record))
    ]
