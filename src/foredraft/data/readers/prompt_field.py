"""Which of a record's fields holds its prompt."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from foredraft.data.chat.messages import text_of
from foredraft.data.schema import (
    FIELDS,
    LIST_FIELDS,
    PROMPT_FIELDS,
    SPEAKER_FIELDS,
    Fields,
    fields_at,
    is_list_of,
    is_message,
    lookup,
    lower_fields,
    path_parts,
    starts_as_messages,
    unpack,
)

_STARTS_AS_A_LIST = re.compile(r"""\s*\[\s*[\[{"'\d]""")

_PART_TYPES = ("text", "input_text", "image", "image_url")


class PromptField(NamedTuple):
    """A record's prompt, and the fields around it."""

    name: str  # the last part of its path
    value: Any  # a text, or a list of messages, of token ids or of user turns
    record: Fields
    beside: Fields  # the record's fields, and over them those of the object that holds the prompt
    named_by_user: bool
    in_request: bool = False  # whether an object inside the record holds it


def find_prompt(raw: Any, wanted: Sequence[str]) -> PromptField:
    """The first wanted field that holds what its name promises. Raises ValueError if none does."""
    named_by_user = len(wanted) == 1
    if not isinstance(raw, Mapping):
        return PromptField("input", _checked("input", raw), {}, {}, named_by_user)
    record = lower_fields(raw)
    path = _choose(record, wanted)
    *parents, name = path_parts(path)
    value = lookup(record, path)
    beside = record
    if parents:
        parent = ".".join(parents)
        outside = {
            key: record[key] for key in record if path_parts(key)[0] != parents[0] or key == path
        }
        beside = outside | fields_at(record, parent)
    if isinstance(value, Mapping) and not is_message(value):  # a whole request, or a whole record
        inner = find_prompt(value, FIELDS)
        outside = {key: held for key, held in beside.items() if key not in (name, path)}
        return inner._replace(record=record, beside=outside | inner.beside, in_request=True)
    beside = {key: held for key, held in beside.items() if key not in (name, path)}
    value = _checked(name, _parsed(name, value, named_by_user))
    return PromptField(name, value, record, beside, named_by_user, in_request=bool(parents))


def _choose(record: Fields, wanted: Sequence[str]) -> str:
    present = [path for path in wanted if lookup(record, path) is not None]
    usable = [path for path in present if len(wanted) == 1 or _holds_its_kind(path, record)]
    if not usable and present:
        raise ValueError(
            f"has {record[present[0]]!r:.40} in {present[0]!r}, which should hold a list; "
            "name the prompt's field with --field"
        )
    if not usable:
        usual = ", ".join(path for path in wanted if "." not in path or len(wanted) == 1)
        raise ValueError(
            f"has no text in any of the fields {usual}; "
            f"name one of its own ({', '.join(record) or 'none':.100}) with --field"
        )
    chosen, *others = usable
    for rival in others:
        if chosen in PROMPT_FIELDS and rival in PROMPT_FIELDS and record[rival] != record[chosen]:
            raise ValueError(f"has both {chosen} and {rival}; choose one with --field")
    if (
        chosen.endswith(".prompt")
        and is_list_of(texts := lookup(record, chosen), str)
        and texts[1:]
    ):
        raise ValueError(f"asks for several prompts at once; choose one with --field {chosen}.0")
    return chosen


def _holds_its_kind(name: str, record: Fields) -> bool:
    """A column called `turns` may count them, and one called `conversation` may name it."""
    if name not in LIST_FIELDS:
        return True
    value = record[name]
    if isinstance(value, str):
        return _STARTS_AS_A_LIST.match(value) is not None
    return isinstance(value, list | Mapping)


def _parsed(name: str, value: Any, named_by_user: bool) -> Any:
    """A table's cell holds a list as text. Outside a list field, only messages are read so."""
    if not isinstance(value, str):
        return [value] if is_message(value) else value
    if name in LIST_FIELDS or name == "tokens" or name.endswith("_ids"):
        promises_a_list = not named_by_user or bool(_STARTS_AS_A_LIST.match(value))
    else:
        promises_a_list = starts_as_messages(value) and value.rstrip().endswith("]")
    if not promises_a_list:
        return value
    listed = unpack(value)
    if not isinstance(listed, list):
        raise ValueError(f"has a list in {name!r} that does not parse; write it as JSON")
    is_other_json = starts_as_messages(value) and not all(map(is_message, listed))
    return value if is_other_json and name not in LIST_FIELDS else listed


def _checked(name: str, value: Any) -> Any:
    if is_list_of(value, dict) and not any(_has_speaker(item) for item in value):
        # Arena-Hard's turns are objects. Elsewhere, objects with no role are one turn's parts.
        if name == "turns":
            value = [text_of(item) for item in value]
        elif name not in LIST_FIELDS and all(item.get("type") in _PART_TYPES for item in value):
            return [{"role": "user", "content": value}]
    if isinstance(value, str) and value.strip():
        return value
    if is_list_of(value, str) and all(text.strip() for text in value):
        return value
    if is_list_of(value, int) or is_list_of(value, dict):
        return value
    raise ValueError(f"has no text in {name!r}; fill it in or remove the row")


def _has_speaker(item: Mapping[str, Any]) -> bool:
    return bool(lower_fields(item).keys() & {*SPEAKER_FIELDS})
