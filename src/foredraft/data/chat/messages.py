"""A conversation's turns, from each API's and data set's spelling to OpenAI's."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from foredraft.data.chat.tool_calls import read_calls
from foredraft.data.schema import (
    REASONING,
    SPEAKER_FIELDS,
    Fields,
    is_list_of,
    lower_fields,
    unpack,
)

_SPEAKERS = {
    "system": ("developer",),
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "bot", "model", "bard", "bing", "ai"),
    "tool": (
        *("observation", "ipython", "function", "function_response", "function_call_output"),
        *("tool_response", "tool_result"),
    ),
}
_CALLERS = ("function_call", "tool_call", "tool_calls")  # a turn that is nothing but calls
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in (role, *names)}
_ROLES |= dict.fromkeys((*_CALLERS, "reasoning"), "assistant")

_CONTENT = ("content", "value", "parts", "text", "message", "output", "summary")
_CALL_FIELDS = ("tool_calls", "toolcalls", "tool_call", "function_call", "functioncall")
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text")
# A part is known by its type or, in Gemini's and Bedrock's APIs, by its only key.
_CALL_PARTS = ("tool_use", "tool_call", "tool-call", "function_call", "functioncall", "tooluse")
_RESULT_PARTS = (
    "tool_result",
    "tool-result",
    "function_response",
    "functionresponse",
    "toolresult",
)


def read_messages(items: Sequence[Mapping[str, Any]], strict: bool = True) -> list[dict[str, Any]]:
    """Raises ValueError with a message that reads on from the record's name.

    If `strict`, a turn whose text or calls may stand in a field that is not read is an error too.
    """
    messages: list[dict[str, Any]] = []
    for item in items:
        fields = lower_fields(item)
        # In OpenAI's Responses API, one turn is several items: a thought, a text, and calls.
        is_piece = fields.get("type") in ("function_call", "reasoning") and "role" not in fields
        if isinstance(fields.get("data"), Mapping) and "role" not in fields:  # LangChain's
            fields = lower_fields(fields.pop("data")) | fields
        for message in _read_item(fields):
            if strict:
                _check_nothing_hidden(message)
            if messages and _continues(messages[-1], message, is_piece):
                _merge(messages[-1], message)
            else:
                messages.append(message)
    return messages


def _check_nothing_hidden(message: Fields) -> None:
    if message["content"] or message.keys() & {"tool_calls", "reasoning"}:
        return
    for name, value in message.items():
        holds_calls = "tool" in name or "call" in name
        holds_text = isinstance(value, str) and " " in value.strip()
        if (holds_calls and isinstance(value, list | Mapping)) or (holds_text and name != "name"):
            raise ValueError(f"has a turn with {name!r:.40} and no content; rename that field")


def _continues(last: Fields, message: Fields, is_piece: bool) -> bool:
    if last["role"] != "assistant" or message["role"] != "assistant":
        return False
    only_a_thought = "reasoning" in last and not last["content"] and "tool_calls" not in last
    return is_piece or only_a_thought


def _merge(last: Fields, message: Fields) -> None:
    calls = [*last.get("tool_calls", ()), *message.get("tool_calls", ())]
    last |= message | {"content": last["content"] or message["content"]}
    if calls:
        last["tool_calls"] = calls


def _read_item(fields: Fields) -> list[Fields]:
    """One message, after a tool's turn for each result that is a part of it."""
    # In dialogue corpora, that is the assistant.
    if "role" not in fields and str(fields.get("speaker")).lower() == "system":
        raise ValueError("has a turn whose speaker is system; give it a role, system or assistant")
    said = next((fields.pop(name) for name in (*SPEAKER_FIELDS, "type") if name in fields), None)
    speaker = str(said).strip().lower()
    if speaker not in _ROLES:
        raise ValueError(
            f"has a turn whose role is {speaker!r}; use system, user, assistant or tool"
        )
    role = _ROLES[speaker]
    content = next((fields.pop(name) for name in _CONTENT if name in fields), "")
    thought = str(next(filter(None, (fields.pop(name, None) for name in REASONING)), ""))
    calls = _calls_beside_content(fields)
    results: list[Fields] = []
    if speaker in _CALLERS and not calls:
        calls = read_calls(content or fields)
        content = ""
        fields = {}
    elif speaker == "reasoning":
        thought = text_of(content) or ""
        content = ""
        fields = {}
    elif isinstance(content, list) and (role != "tool" or all(map(_is_part, content))):
        parts = _Parts(content)
        content = parts.content
        results = parts.results
        thought += "".join(parts.thoughts)
        calls = calls or parts.calls
    elif not isinstance(content, str):
        content = _as_text(content)

    message = {"role": role, "content": content, **fields}
    if role == "tool" and "call_id" in message:
        message["tool_call_id"] = message.pop("call_id")
    if calls:
        message["tool_calls"] = calls
    if thought:
        message |= dict.fromkeys(REASONING, thought)
    return results if results and not content and not calls else [*results, message]


def _calls_beside_content(fields: Fields) -> list[Fields]:
    """They are taken out of `fields`. LangChain keeps the API's own under `additional_kwargs`."""
    found = [fields.pop(name) for name in _CALL_FIELDS if name in fields]
    extra = fields.get("additional_kwargs")
    if isinstance(extra, Mapping):
        found += [extra[name] for name in _CALL_FIELDS if extra.get(name)]
    # Parquet gives a turn with no call the same structure, with nothing in it.
    found = [each for each in map(unpack, found) if not _is_hollow(each)]
    calls = read_calls(found[0]) if found else []
    invalid = fields.pop("invalid_tool_calls", [])
    if is_list_of(invalid, dict):
        calls += read_calls([call for call in invalid if call.get("name")])
    return calls


def _is_hollow(value: Any) -> bool:
    if isinstance(value, Mapping):
        return not any(value.values())
    return not value or value in ("auto", "none")  # a request's setting, and no call


def _is_part(item: Any) -> bool:
    """A tool's result may be a list of its own, rather than a list of content parts."""
    if not isinstance(item, Mapping):
        return isinstance(item, str)
    kinds = (*_TEXT_PARTS, *_RESULT_PARTS, "image", "image_url")
    keys = set(lower_fields(item))
    return item.get("type") in kinds or (len(keys) == 1 and keys <= {"text", *_RESULT_PARTS})


class _Parts:
    """A message's content parts, sorted into what OpenAI's chat format keeps apart."""

    def __init__(self, given: list[Any]) -> None:
        self.thoughts: list[str] = []
        self.calls: list[Fields] = []
        self.results: list[Fields] = []
        self._shown: list[Fields] = []
        for part in given:
            self._add(lower_fields(part) if isinstance(part, Mapping) else {"text": part})

    @property
    def content(self) -> str | list[Fields]:
        if all(part["type"] == "text" for part in self._shown):
            return "".join(part["text"] for part in self._shown)
        return self._shown

    def _add(self, part: Fields) -> None:
        untyped = "text" if "text" in part else next(iter(part), "text")
        kind = str(part.get("type", untyped)).lower()
        inner = part[kind] if isinstance(part.get(kind), Mapping) else part
        if kind in REASONING or part.get("thought") is True:
            self.thoughts.append(_as_text(part.get(kind) or part.get("text", "")))
        elif kind in _TEXT_PARTS:
            self._shown.append(
                {"type": "text", "text": str(part.get("text", part.get("content", "")))}
            )
        elif kind in _CALL_PARTS:
            self.calls += read_calls(inner)
        elif kind in _RESULT_PARTS:
            self.results.append(_tool_turn(lower_fields(inner)))
        elif kind != "redacted_thinking":  # which is encrypted, and no text of any model's
            self._shown.append(part | {"type": kind})


def _tool_turn(result: Fields) -> Fields:
    names = ("content", "response", "output", "result")
    content = next((result[name] for name in names if name in result), "")
    turn = {"role": "tool", "content": _as_text(content)}
    for name in ("tool_use_id", "tooluseid", "toolcallid", "tool_call_id", "id"):
        if name in result:
            turn.setdefault("tool_call_id", result[name])
    if function := result.get("name") or result.get("toolname"):
        turn["name"] = function
    return turn


def text_of(value: Any) -> str | None:
    """A text, or a list of text parts as one text. None if the value holds anything else."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        fields = lower_fields(value)
        is_text = fields.get("type", "text") in _TEXT_PARTS
        held = [fields[name] for name in ("text", "content", "parts") if name in fields]
        return text_of(held[0]) if held and is_text else None
    if isinstance(value, list):
        texts = [text for text in map(text_of, value) if text is not None]
        return "".join(texts) if len(texts) == len(value) else None
    return None


def _as_text(value: Any) -> str:
    is_parts = all(map(_is_part, value if isinstance(value, list) else [value]))
    text = text_of(value) if is_parts else None
    return json.dumps(value, ensure_ascii=False, default=str) if text is None else text
