"""Keeping a message's text as text, so that only the chat template can end a turn or open one."""

import itertools
import os
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from foredraft.data.chat.images import Message
from foredraft.data.chat.tool_calls import with_arguments
from foredraft.data.schema import check_depth

_ZERO_WIDTH_SPACE = "\u200b"


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches any of these texts, the longest first, as one group."""
    texts = sorted(set(spellings) - {""})
    return re.compile(f"({_trie_pattern(texts) if texts else '(?!)'})")


def _trie_pattern(texts: Sequence[str]) -> str:
    """For sorted texts. A plain alternation would try each of thousands at every `<`."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071 (these are no paths)
    rests = [text[len(shared) :] for text in texts if text != shared]
    if not rests:
        return re.escape(shared)
    groups = itertools.groupby(rests, lambda rest: rest[0])
    branches = "|".join(_trie_pattern(list(group)) for _, group in groups)
    return f"{re.escape(shared)}(?:{branches})" + ("?" if texts[0] == shared else "")


class Disguise:
    """Puts an invisible character inside each control token's spelling.

    It is for an image processor, which tokenizes by itself. Text alone has `Marks`.
    """

    def __init__(self, control_tokens: re.Pattern[str]) -> None:
        self._control_tokens = control_tokens

    def hide(self, value: Any, kept: str = "") -> Any:
        """A copy of any JSON value, with a stand-in for all spellings but those that `kept` has."""

        def replacement(found: re.Match[str]) -> str:
            return found[0] if found[0] in kept else self._stand_in(found[0])

        check_depth(value, "a message, a tool or a template's variable")
        return _with_texts(value, lambda text: self._control_tokens.sub(replacement, text))

    def messages(self, messages: Sequence[Message], own_tags: str) -> list[Message]:
        """The spellings in `own_tags` stay in the system's and the assistant's messages."""
        hidden = []
        for message in map(with_text_parts_joined, messages):
            kept = own_tags if message.get("role") in ("system", "assistant") else ""
            if message.get("tool_calls"):  # JSON text may hide a spelling behind escapes
                parsed = with_arguments(message, as_object=True)
                if self.hide(parsed["tool_calls"], kept) != parsed["tool_calls"]:
                    message = parsed
            hidden.append(self.hide(message, kept))
        return hidden

    def options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The template's options. One that is itself a template stays as it is."""
        return {
            name: value if name == "chat_template" else self.hide(value)
            for name, value in options.items()
        }

    def _stand_in(self, spelling: str) -> str:
        return spelling[0] + _ZERO_WIDTH_SPACE + spelling[1:]


class Marks(Disguise):
    """Stands a plain word in for each control token's spelling while a template is rendered."""

    def __init__(self, control_tokens: re.Pattern[str]) -> None:
        super().__init__(control_tokens)
        self.stem = f"FD{secrets.token_hex(6).upper()}N"  # no message can guess it
        self._marks: dict[str, str] = {}  # by spelling
        self._spellings: dict[str, str] = {}  # by mark

    def restore(self, text: str) -> str:
        if self.stem not in text:
            return text
        return re.sub(rf"{self.stem}\d+X", lambda found: self._spellings.get(found[0], ""), text)

    def _stand_in(self, spelling: str) -> str:
        if spelling not in self._marks:
            mark = self._marks[spelling] = f"{self.stem}{len(self._marks)}X"
            self._spellings[mark] = spelling
        return self._marks[spelling]


def with_text_parts_joined(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Templates put adjacent text parts end to end, where two halves would make a spelling."""
    content = message.get("content")
    if not isinstance(content, list | tuple):
        return message
    parts: list[Any] = []
    texts: list[str] = []
    for part in (*content, None):
        text = part.get("text") if isinstance(part, Mapping) else part
        if isinstance(text, str):
            texts.append(text)
            continue
        if texts:
            parts.append({"type": "text", "text": "".join(texts)})
            texts = []
        if part is not None:
            parts.append(part)
    return {**message, "content": parts}


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_with_texts(key, change): _with_texts(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts(each, change) for each in value]
    return value
