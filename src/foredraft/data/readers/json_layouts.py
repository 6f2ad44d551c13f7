"""The records inside a parsed JSON value: it is one, or lists them, or holds them as columns."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from foredraft.core.errors import ForedraftError
from foredraft.data.schema import (
    FIELDS,
    LIST_FIELDS,
    PART_FIELDS,
    SPEAKER_FIELDS,
    Fields,
    is_list_of,
    is_message,
    lookup,
    lower_fields,
    path_parts,
)

log = logging.getLogger(__name__)

WRAPPERS = ("data", "rows", "train", "examples", "items", "prompts", "questions")


def is_one_record(first_item: Any) -> bool:
    """An array of messages or of token ids is one record, and any other is a list of records."""
    return is_message(first_item) or type(first_item) is int


def has_prompt(value: Any, wanted: Sequence[str]) -> bool:
    if not isinstance(value, Mapping):
        return False
    fields = lower_fields(value)
    return any(lookup(fields, path) is not None for path in wanted)


def records_of_line(value: Any, wanted: Sequence[str]) -> list[Any] | None:
    """The records in one of a file's several values. None if the value is itself a record."""
    if isinstance(value, list):
        return None if value and is_one_record(value[0]) else value
    if isinstance(value, dict) and not has_prompt(value, wanted):
        fields = lower_fields(value)
        for name in WRAPPERS:
            records = fields.get(name)
            if isinstance(records, list) and (len(fields) == 1 or has_prompt(records[0], wanted)):
                return with_shared_fields(
                    records, {key: fields[key] for key in fields if key != name}
                )
    return None


def records_of_document(
    value: Any, name: str, wanted: Sequence[str], json_lines: bool
) -> list[Any] | None:
    """The records in a file's only value. None if the value is itself a record.

    `json_lines` says that the file's name promises a record on each line.
    """
    if isinstance(value, list) and _starts_with_names(value, wanted):
        return _zip_records(value[0], value[1:])
    if not isinstance(value, dict):
        return records_of_line(value, wanted)
    fields = lower_fields(value)
    if is_list_of(fields.get("columns"), str) and is_list_of(fields.get("data"), list):
        return _zip_records(fields["columns"], fields["data"])  # pandas' orient="split"
    if len(wanted) == 1 and (records := _under_named_list(fields, wanted[0])):
        return records
    if has_prompt(fields, wanted):
        return _columns(fields, name, wanted, json_lines)
    inner = next(iter(value.values()), None)
    if len(fields) == 1 and fields.keys() & WRAPPERS and isinstance(inner, dict):
        return records_of_document(inner, name, wanted, json_lines) or [inner]
    if fields and all(has_prompt(record, wanted) for record in fields.values()):
        return list(value.values())  # records by their id, or pandas' orient="index"
    return _wrapped(value, name, wanted)


def _starts_with_names(records: list[Any], wanted: Sequence[str]) -> bool:
    """A spreadsheet's export is a list of lists, with its header first."""
    if not (is_list_of(records, list) and is_list_of(records[0], str)):
        return False
    return any(cell.strip().lower() in wanted for cell in records[0])


def _zip_records(names: list[str], records: list[list[Any]]) -> list[Any]:
    return [dict(zip(names, record, strict=False)) for record in records]


def _under_named_list(fields: Fields, path: str) -> list[Any]:
    """`--field test.prompt` reads the `prompt` of each record in the list `test`."""
    first, *rest = path_parts(path)
    listed: Any = fields.get(first)
    if not is_list_of(listed, dict) or not has_prompt(
        listed[0], [".".join(rest)] if rest else FIELDS
    ):
        return []
    return [] if is_message(listed[0]) else [{first: record} for record in listed]


def _wrapped(value: dict[str, Any], name: str, wanted: Sequence[str]) -> list[Any] | None:
    """The one list of records in an object whose other fields describe the data set."""
    lists = {key: records for key, records in value.items() if isinstance(records, list)}
    usual = [key for key in lists if key.strip().lower() in WRAPPERS]
    holding = [key for key, records in lists.items() if records and has_prompt(records[0], wanted)]
    keys = [key for key in usual if key in holding] or holding or usual
    if len(keys) > 1:
        raise ForedraftError(
            f"{name} has lists of rows in both {keys[0]} and {keys[1]}; "
            f"choose one, as in --field {keys[0]}"
        )
    if not keys:
        return None
    for other in set(holding) - set(keys):
        log.warning(
            "Only %s is read from %s. For its other list, pass --field %s.", keys[0], name, other
        )
    return with_shared_fields(
        lists[keys[0]], {key: value[key] for key in value if key not in lists}
    )


def with_shared_fields(records: list[Any], beside: Mapping[str, Any]) -> list[Any]:
    """The records, each with the parts of a prompt that stand beside their list."""
    shared = {key: value for key, value in lower_fields(beside).items() if key in PART_FIELDS}
    if not shared:
        return records
    return [
        shared | (record if isinstance(record, dict) else {"input": record}) for record in records
    ]


def _columns(
    fields: Fields, name: str, wanted: Sequence[str], json_lines: bool
) -> list[Any] | None:
    """The records of an object that has a prompt's field, if that field is a whole column."""
    path = next(path for path in wanted if lookup(fields, path) is not None)
    column: Any = fields.get(path)
    named_by_user = len(wanted) == 1
    if _is_indexed_column(column, fields):
        indexed = {key: cells for key, cells in fields.items() if isinstance(cells, dict)}
        return [{key: cells.get(index) for key, cells in indexed.items()} for index in column]
    if not _may_be_a_column(column, path):
        for key in WRAPPERS:
            records = fields.get(key)
            if isinstance(records, list) and has_prompt(records[0], wanted) and not json_lines:
                if named_by_user:
                    break
                raise ForedraftError(
                    f"{name} has a {path} of its own, and rows in {key}; "
                    f"choose with --field {path} or --field {key}"
                )
        return None

    columns = {
        key: cells
        for key, cells in fields.items()
        if isinstance(cells, list) and len(cells) == len(column)
    }
    records = [
        dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)
    ]
    records = with_shared_fields(
        records, {key: fields[key] for key in fields if key not in columns}
    )
    only_columns = len(columns) == len(fields)
    if not is_list_of(column, str):
        return records
    if len(column) == 1:
        return records if only_columns else None
    # Several texts are as many prompts, or the turns of one conversation.
    if json_lines and (len(columns) == 1 or not only_columns):
        return None
    if named_by_user or (only_columns and not json_lines):
        return records
    raise ForedraftError(
        f"{name} is one object whose {path} lists {len(column)} texts; if they are separate "
        f"prompts pass --field {path}, and if they are one conversation rename it turns"
    )


def _is_indexed_column(value: Any, fields: Fields) -> bool:
    """pandas' default is {column: {index: cell}}. An index of names shows in a second column."""
    if not isinstance(value, dict) or not value or is_message(value):
        return False
    alike = [
        cells
        for cells in fields.values()
        if isinstance(cells, dict) and cells.keys() == value.keys()
    ]
    return all(index.isdigit() for index in value) or len(alike) == len(fields) > 1


def _may_be_a_column(value: Any, path: str) -> bool:
    """Not the messages, the token ids or the turns of a single record."""
    if not isinstance(value, list) or is_list_of(value, int):
        return False
    if is_list_of(value, dict):
        has_speaker = lower_fields(value[0]).keys() & SPEAKER_FIELDS
        return not has_speaker and has_prompt(value[0], FIELDS)
    return not (path in LIST_FIELDS and is_list_of(value, str))
