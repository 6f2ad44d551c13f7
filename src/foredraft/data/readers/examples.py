"""What a record means, in whichever of the usual schemas it is."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.images import Message, anchored, image_sources, with_images
from foredraft.data.chat.messages import read_messages
from foredraft.data.chat.template import Prompt
from foredraft.data.readers import records
from foredraft.data.readers.lines import too_long
from foredraft.data.readers.prompt_field import PromptField, find_prompt
from foredraft.data.readers.prompt_parts import PromptParts
from foredraft.data.schema import (
    ANSWER_FIELDS,
    REASONING,
    Fields,
    is_list_of,
    is_message,
    lookup,
    lower_fields,
    starts_as_messages,
    unpack,
    wanted_fields,
)

log = logging.getLogger(__name__)

# Where gateway logs and batch results keep the API's reply.
_REPLIES = (
    "response.choices.0",
    "response.body.choices.0",
    "response_body.choices.0",
    "output.choices.0",
)
_ANSWER_PATHS = (
    *(f"{reply}.{name}" for reply in _REPLIES for name in ("message", "text")),
    *ANSWER_FIELDS,
)

_FAILED_REPLY = re.compile(r'\s*(\{\s*"error"\s*:|data: ?\{)')  # or one that is still in pieces

# A table's other values, such as dates and images, hold no text.
_ENCODER = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=lambda _: None)


class Columns(NamedTuple):
    """The dotted paths of a record's prompt and of its answer. None means that it is detected."""

    field: str | None = None
    answer_field: str | None = None


class BadRecord(ForedraftError):
    """A problem of one record, which does not touch the others."""


@dataclass(frozen=True)
class Example:
    """One record of data, in the same form whatever its schema."""

    prompt: Prompt  # all that comes before the last answer
    where: str  # for error messages
    category: str = "uncategorized"
    answer: tuple[Message, ...] = ()  # the assistant's closing messages
    followups: tuple[str, ...] = ()  # user turns that come after an answer yet to be written
    tools: list[Any] | None = None
    verbatim: bool = False  # the prompt is a whole text, perhaps with the template applied
    mask: list[bool] | None = None  # for token ids: which of them are scored
    # The record's own chat_template_kwargs. Records are shuffled by the length of their repr.
    template_options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def messages(self) -> list[Any]:
        prompt = self.prompt
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)

    @property
    def has_ids(self) -> bool:
        return isinstance(self.prompt, list) and isinstance(self.prompt[0], int)


def read_examples(
    source: str | Path, columns: Columns, warn: bool = True
) -> Iterator[Example | BadRecord]:
    """The records of a source. With `warn`, each unused field of a prompt is named once."""
    warned: set[str] = set()
    wanted = wanted_fields(columns.field)
    for record in records.read_records(source, wanted):
        try:
            example, unused = _read_record(record, wanted, columns.answer_field)
        except ValueError as problem:
            yield BadRecord(f"{record.where} {problem}")
            continue
        except ForedraftError as problem:
            yield BadRecord(f"{record.where}: {problem}")
            continue
        for name in sorted(set(unused) - warned) if warn else ():
            warned.add(name)
            log.warning(
                "The field %.60r is not used (first in %s). If the model should see it, "
                "put it in the prompt's own field.",
                name,
                record.where,
            )
        yield example


def _read_record(
    record: records.Record, wanted: tuple[str, ...], answer_field: str | None
) -> tuple[Example, list[str]]:
    """The example, and the names of the fields that it leaves out of the prompt."""
    if record.problem:
        raise ValueError(record.problem)
    _check_text(record.value)
    found = find_prompt(record.value, wanted)
    fields = found.beside
    content = found.value
    parts = PromptParts(found, answer_field)
    category = str(fields.get("category", Example.category)).strip()
    example = Example(content, record.where, category)
    if is_list_of(content, int):  # the template has been applied, with all that it took
        return replace(example, mask=_mask(fields, len(content))), []

    example = replace(example, tools=parts.tools(), template_options=parts.template_options())
    has_more = answer_field or fields.keys() & {"image", "images"}
    if found.name == "text" and isinstance(content, str) and not has_more:
        return replace(example, verbatim=True), parts.unused(content)
    if isinstance(content, str):
        messages = parts.around(content)
    elif is_list_of(content, str):
        messages = parts.around(content[0])
        example = replace(example, followups=tuple(content[1:]))
    else:
        messages = parts.with_system(read_messages(content))
    if messages[-1]["role"] != "assistant":
        messages += _answer(found, answer_field, messages)
    example = _conversation(example, messages, fields, record.folder)
    return example, parts.unused("\n".join(str(message["content"]) for message in messages))


def _check_text(value: Any) -> None:
    try:
        text = _ENCODER.encode(value)
        text.encode()
    except UnicodeError:
        raise ValueError("is not valid Unicode; save it as UTF-8") from None
    except RecursionError:
        raise ValueError("is nested too deeply; flatten it") from None
    if len(text) > 2 * records.RECORD_LIMIT:  # escapes and spaces may lengthen what was within it
        raise ValueError(too_long("", records.RECORD_LIMIT).problem)


def _conversation(example: Example, messages: list[Any], fields: Fields, folder: Path) -> Example:
    if all(message["role"] in ("system", "assistant") for message in messages):
        raise ValueError("has no user turn; add one or remove the row")
    last = max(at for at, message in enumerate(messages) if message["role"] != "assistant")
    prompt: Any = messages[: last + 1]
    if images := fields.get("images") or fields.get("image"):
        images = unpack(images)
        prompt = with_images(prompt, images if isinstance(images, list) else [images])
    if image_sources(prompt):
        prompt = anchored(prompt, folder)
    elif len(prompt) == 1 and isinstance(prompt[0]["content"], str):
        prompt = prompt[0]["content"]  # which a model with no chat template takes too
    return replace(example, prompt=prompt, answer=tuple(messages[last + 1 :]))


def _answer(
    found: PromptField, answer_field: str | None, prompt: list[Any]
) -> list[dict[str, Any]]:
    for path in (answer_field.strip().lower(),) if answer_field else _ANSWER_PATHS:
        value = lookup(found.record, path)
        if value is None and found.in_request:
            value = lookup(found.beside, path)
        if value is None:
            continue
        if isinstance(value, str) and found.in_request and _FAILED_REPLY.match(value):
            return []
        answer = _without_repeats(_as_turns(value), prompt)
        if answer and (answer[0]["role"] == "assistant" or not isinstance(value, str)):
            return answer
        if isinstance(value, str | int | float):
            answer_turn = {"role": "assistant", "content": str(value)}
            thoughts = (found.beside.get(name) for name in REASONING)
            if thought := next((each for each in thoughts if isinstance(each, str)), None):
                answer_turn |= dict.fromkeys(REASONING, thought)
            return [answer_turn]
    return []


def _as_turns(value: Any) -> list[dict[str, Any]]:
    """A message, a list of them or an API's reply, as messages. Empty for any other value."""
    if isinstance(value, str):  # an answer may well be JSON, and then it stays text
        value = unpack(value) if starts_as_messages(value) else None
        if not (isinstance(value, list) and all(map(is_message, value))):
            return []
    elif isinstance(value, Mapping):
        value = [value] if is_message(value) else lower_fields(value).get("output")
    with suppress(ValueError):  # such a field may hold anything, and may not be needed
        return read_messages(value) if is_list_of(value, dict) else []
    return []


def _without_repeats(answer: list[dict[str, Any]], prompt: list[Any]) -> list[dict[str, Any]]:
    """In preference data, an answer's field holds the whole conversation."""
    for count in range(min(len(answer), len(prompt)), 0, -1):
        if answer[:count] == prompt[-count:]:
            return answer[count:]
    return answer


def _mask(fields: Fields, length: int) -> list[bool] | None:
    for name in ("loss_mask", "assistant_masks", "completion_mask", "labels"):
        if (values := unpack(fields.get(name))) is not None:
            if not isinstance(values, list) or len(values) != length:
                raise ValueError(f"has a {name} of another length than its tokens; mend it")
            return [value != -100 if name == "labels" else bool(value) for value in values]
    return None
