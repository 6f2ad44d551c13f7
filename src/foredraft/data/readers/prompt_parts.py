"""The fields that add to a prompt: its system turn, history, context, tools and options."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from foredraft.data.chat.messages import read_messages, text_of
from foredraft.data.chat.tool_calls import read_tools
from foredraft.data.readers.prompt_field import PromptField
from foredraft.data.schema import (
    ANSWER_FIELDS,
    FIELDS,
    HISTORY_FIELDS,
    LIST_FIELDS,
    PART_FIELDS,
    REASONING,
    SYSTEM_FIELDS,
    is_list_of,
    is_message,
    lower_fields,
    path_parts,
    unpack,
)

_OF_THE_PROMPT = {*FIELDS, *PART_FIELDS}  # those that no code below takes are reported
_SPELLINGS = {name.replace("_", ""): name for name in PART_FIELDS}  # also systemPrompt, and so on
# Any other text this long may be a document, unless its name says that it is about the answer.
_DOCUMENT_LENGTH = 200
_OF_THE_ANSWER = (
    *ANSWER_FIELDS,
    *REASONING,
    *("reference", "chosen", "rejected", "explanation", "rationale", "target", "test", "image"),
)


class PromptParts:
    """Takes the fields beside a prompt one by one, and knows which are left."""

    def __init__(self, found: PromptField, answer_field: str | None) -> None:
        self._found = found
        self._left = {_usual_spelling(name): value for name, value in found.beside.items()}
        if isinstance(extra := self._left.pop("extra_body", None), Mapping):  # OpenAI's client's
            self._left |= lower_fields(extra)
        if answer_field:
            path = answer_field.strip().lower()
            self._left.pop(path, None)
            self._left.pop(path_parts(path)[0], None)

    def tools(self) -> list[dict[str, Any]] | None:
        for name in ("tools", "functions"):
            if name in self._left and (tools := read_tools(self._left[name])):
                del self._left[name]
                return tools
        return None

    def template_options(self) -> dict[str, Any]:
        options = unpack(self._left.pop("chat_template_kwargs", {}))
        if not isinstance(options, Mapping):
            raise ValueError("has a chat_template_kwargs that is no JSON object; mend it")
        # Parquet gives each record the keys of all records.
        return {str(name): value for name, value in options.items() if value is not None}

    def around(self, text: str) -> list[dict[str, Any]]:
        """The conversation that ends with this user turn."""
        history = self._history()
        if history[-1:] == [{"role": "user", "content": text}]:  # it has this turn already
            history.pop()
        return self.with_system([*history, {"role": "user", "content": self._with_context(text)}])

    def with_system(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if messages[0]["role"] == "system":
            return messages
        names: tuple[str, ...] = SYSTEM_FIELDS
        if self._found.name == "input":
            names = (*names, "instructions")  # OpenAI's Responses API
        for name in filter(self._left.__contains__, names):
            given = self._left[name]
            parts = unpack(given)
            text = text_of(parts) if is_list_of(parts, dict) else None
            if text := text or text_of(given):
                del self._left[name]
                return [{"role": "system", "content": text}, *messages]
        return messages

    def unused(self, conversation: str) -> list[str]:
        """The fields that are left, belong to a prompt, and are not in its text already."""
        names = []
        for name, value in self._left.items():
            weightless = name == "weight" and value in (0, "0", "0.0")
            missing = _belongs_to_the_prompt(name, value) and not _is_within(value, conversation)
            if weightless or missing:
                names.append(name)
        if self._left.keys() >= set("abcd"):  # the choices, as MMLU's tables have them
            names.append("A, B, C, D")
        return names

    def _history(self) -> list[dict[str, Any]]:
        """Earlier turns, as messages or as [user, assistant] pairs."""
        for name in filter(self._left.__contains__, (*HISTORY_FIELDS, "context")):
            turns = unpack(self._left[name])
            if name != "context" and is_list_of(turns, list) and all(map(_is_pair, turns)):
                turns = [
                    {"role": role, "content": text}
                    for pair in turns
                    for role, text in zip(("user", "assistant"), pair, strict=True)
                ]
            if is_list_of(turns, dict) and all(map(is_message, turns)):
                del self._left[name]
                return read_messages(turns)
        return []

    def _with_context(self, text: str) -> str:
        """An instruction stands above its material, and a question below its document."""
        if self._found.name == "instruction":
            material = [self._take_text(name) for name in ("input", "context")]
            return "\n\n".join([text, *dict.fromkeys(filter(None, material))])
        if self._found.named_by_user or "context" not in self._left:
            return text  # --field asks for that field and no other
        context = unpack(self._left["context"])
        is_text = isinstance(context, str) or is_list_of(context, str)  # not ids, nor metadata
        if not is_text or _is_within(context, text):
            return text
        self._left["context"] = context
        return f"{self._take_text('context')}\n\n{text}"

    def _take_text(self, name: str) -> str:
        value = self._left.pop(name, "")
        if isinstance(value, str):
            return value
        if is_list_of(value, str):
            return "\n\n".join(value)
        return json.dumps(value, ensure_ascii=False, default=str)


@lru_cache(maxsize=1024)
def _usual_spelling(name: str) -> str:
    return _SPELLINGS.get(re.sub(r"[\s_-]", "", name), name)


def _is_pair(turn: list[Any]) -> bool:
    return len(turn) == 2 and is_list_of(turn, str)


def _belongs_to_the_prompt(name: str, value: Any) -> bool:
    if value in ({}, "[]", "{}"):
        return False
    if name in _OF_THE_PROMPT:
        is_a_count = name in LIST_FIELDS and str(value).isdigit()
        return not is_a_count
    is_long = isinstance(value, str) and len(value) >= _DOCUMENT_LENGTH
    return is_long and not any(word in name for word in _OF_THE_ANSWER)


def _is_within(value: Any, text: str) -> bool:
    """Data sets often keep a prompt's pieces beside the prompt that was made of them."""
    pieces = value if isinstance(value, list) else [text_of(value)]
    return all((said := text_of(piece)) is not None and said.strip() in text for piece in pieces)
