"""What a record means, in whichever of the usual schemas it is."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from foredraft.core.errors import ForedraftError
from foredraft.core.options import Options
from foredraft.data.chat import Prompt
from foredraft.data.images import Message, anchored, image_sources, with_images
from foredraft.data.records import Record, read_records

_LISTS = ("messages", "conversations", "conversation", "input_ids", "token_ids", "turns")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem")
_FIELDS = (*_LISTS, *_PROMPTS, "text", "input")  # the first that a row has is used
_ANSWERS = ("response", "output", "answer", "completion", "solution")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
_ROLES |= {"model": "assistant", "bard": "assistant", "bing": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool", "function_response": "tool"}
_ROLES |= {"ipython": "tool", "developer": "system", "function_call": "assistant"}
_ROLES |= {role: role for role in ("system", "user", "assistant", "tool")}
REASONING = ("reasoning_content", "reasoning", "thinking")  # each template reads one of these


class Columns(Options):
    """Which fields of a row to read."""

    field: str | None = None
    """The field that holds the prompt, messages or token ids. Default: detected."""
    answer_field: str | None = None
    """The field that holds the answer to a bare prompt. Default: detected."""


class BadRow(ForedraftError):
    """A problem of one row, which does not touch the others."""


@dataclass(frozen=True)
class Example:
    prompt: Prompt  # all that comes before the last answer
    where: str  # for error messages
    category: str = "uncategorized"
    answer: tuple[Message, ...] = ()  # the assistant's closing messages
    followups: tuple[str, ...] = ()  # user turns that come after an answer yet to be written
    tools: list[Any] | None = None
    verbatim: bool = False  # the prompt is a whole text, perhaps with the template applied
    mask: list[bool] | None = None  # for token ids: which of them are scored

    @property
    def messages(self) -> list[Any]:
        prompt = self.prompt
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)

    @property
    def has_ids(self) -> bool:
        return isinstance(self.prompt, list) and isinstance(self.prompt[0], int)


def read_examples(source: str | Path, columns: Columns) -> Iterator[Example | BadRow]:
    names = (columns.field.strip().lower(),) if columns.field else _FIELDS
    for record in read_records(source, names):
        try:
            if record.problem:
                raise ValueError(record.problem)
            yield _example(record, names, columns.answer_field)
        except ValueError as problem:
            yield BadRow(f"{record.where} {problem}")
        except ForedraftError as problem:
            yield BadRow(f"{record.where}: {problem}")


def _example(record: Record, names: tuple[str, ...], answer_field: str | None) -> Example:
    value = record.value
    fields = _lower(value) if isinstance(value, dict) else {names[-1]: value}
    name = _choose(fields, names)
    content = _unpacked(fields[name]) if name in _LISTS or len(names) == 1 else fields[name]
    if isinstance(content, dict):  # no schema has one here, so it is a prompt that reads as JSON
        content = fields[name]
    category = str(fields.get("category", Example.category)).strip()
    example = Example(content, record.where, category, tools=_unpacked(fields.get("tools")) or None)
    try:
        # A table's other values, such as dates and images, hold no text.
        texts = [content, *fields.values()]
        json.dumps(texts, ensure_ascii=False, skipkeys=True, default=lambda _: None).encode()
    except UnicodeError:
        raise ValueError("is not valid Unicode; save it as UTF-8") from None

    listed = content if isinstance(content, list) else []
    if listed and all(type(item) is int for item in listed):
        return replace(example, mask=_mask(fields, len(listed)))
    if listed and all(isinstance(item, dict) for item in listed):
        messages = [read_message(item) for item in listed]
    elif listed and all(isinstance(item, str) and item.strip() for item in listed):
        messages, example = [_user(listed[0])], replace(example, followups=tuple(listed[1:]))
    elif isinstance(content, str) and content.strip():
        if name == "text" and not (answer_field or fields.keys() & {"image", "images"}):
            return replace(example, verbatim=True)
        material = name == "instruction" and (fields.get("input") or fields.get("context"))
        messages = [_user(f"{content}\n\n{material}" if material else content)]
    else:
        raise ValueError(f"has no text in {name!r}; fill it in or remove the row")
    if messages[-1]["role"] != "assistant":
        messages += _answer(fields, answer_field)
    if isinstance(system := fields.get("system"), str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return _conversation(example, messages, fields, record.folder)


def _choose(fields: dict[str, Any], names: tuple[str, ...]) -> str:
    present = [name for name in names if name in fields]
    if not present:
        raise ValueError(
            f"has no text in any of the fields {', '.join(names)}; "
            f"name one of its own ({', '.join(fields) or 'none':.100}) with --field"
        )
    rivals = [name for name in present if name in _PROMPTS]
    if present[0] in _PROMPTS and any(fields[name] != fields[present[0]] for name in rivals):
        raise ValueError(f"has both {rivals[0]} and {rivals[1]}; choose one with --field")
    return present[0]


def _conversation(
    example: Example, messages: list[Any], fields: dict[str, Any], folder: Path
) -> Example:
    last = max((at for at, m in enumerate(messages) if m["role"] != "assistant"), default=-1)
    if last < 0 or all(message["role"] in ("system", "assistant") for message in messages):
        raise ValueError("has no user turn; add one or remove the row")
    prompt: Any = messages[: last + 1]
    if images := fields.get("images") or fields.get("image"):
        prompt = with_images(prompt, images if isinstance(images, list) else [images])
    if image_sources(prompt):
        prompt = anchored(prompt, folder)
    elif len(prompt) == 1 and isinstance(prompt[0]["content"], str):
        prompt = prompt[0]["content"]  # which a model with no chat template takes too
    return replace(example, prompt=prompt, answer=tuple(messages[last + 1 :]))


def _answer(fields: dict[str, Any], wanted: str | None) -> list[dict[str, Any]]:
    for name in (wanted.strip().lower(),) if wanted else _ANSWERS:
        value = fields.get(name)
        if isinstance(value, str | int | float):
            return [{"role": "assistant", "content": str(value)}]
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            with suppress(ValueError):  # such a field may hold anything, and may not be needed
                return [read_message(item) for item in value]
    return []


def read_message(item: Mapping[str, Any]) -> dict[str, Any]:
    message = _lower(item)
    said = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
    if said not in _ROLES:
        raise ValueError(f"has a turn whose role is {said!r}; use system, user, assistant or tool")
    content = message.pop("content", None) or message.pop("value", "")
    reasoning = next(filter(None, (message.pop(name, None) for name in REASONING)), "")
    if isinstance(content, list):
        parts = [_lower(p) if isinstance(p, dict) else {"type": "text", "text": p} for p in content]
        content = []
        for part in parts:
            kind = part["type"] = str(part.get("type", "text")).lower()
            if kind in REASONING:
                reasoning += str(part.get(kind) or part.get("text", ""))
            elif kind in ("text", "input_text", "output_text"):
                content.append({"type": "text", "text": str(part.get("text", ""))})
            else:
                content.append(part)
        if all(part["type"] == "text" for part in content):
            content = "".join(part["text"] for part in content)
    elif not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if said == "function_call" and isinstance(call := _unpacked(content), dict):
        content, message["tool_calls"] = "", [{"type": "function", "function": call}]
    message |= dict.fromkeys(REASONING, str(reasoning)) if reasoning else {}
    return {"role": _ROLES[said], "content": content, **message}


def _mask(fields: dict[str, Any], length: int) -> list[bool] | None:
    for name in ("loss_mask", "assistant_masks", "completion_mask", "labels"):
        if (values := _unpacked(fields.get(name))) is not None:
            if not isinstance(values, list) or len(values) != length:
                raise ValueError(f"has a {name} of another length than its tokens; mend it")
            return [value != -100 if name == "labels" else bool(value) for value in values]
    return None


def _user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def _unpacked(value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _lower(fields: Mapping[str, Any]) -> dict[str, Any]:
    """An empty field is an absent one, since a table cannot tell them apart."""
    kept = ((key, value) for key, value in fields.items() if value not in (None, "", []))
    return {str(key).strip().lower(): value for key, value in kept}
