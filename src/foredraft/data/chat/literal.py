"""Keeping a message's text as text, so that only the chat template can end a turn or open one."""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_ZERO_WIDTH_SPACE = "\u200b"


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches any of these texts, the longest first, as one group."""
    longest_first = sorted(filter(None, spellings), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class Marks:
    """Stands a plain word in for each control token's spelling while a template is rendered."""

    def __init__(self, control_tokens: re.Pattern[str]) -> None:
        self.stem = f"FD{secrets.token_hex(6).upper()}N"  # no message can guess it
        self._control_tokens = control_tokens
        self._marks: dict[str, str] = {}  # by spelling

    def hide(self, value: Any, kept: str = "") -> Any:
        """A copy of any JSON value, with marks for all spellings but those that `kept` has."""

        def hide_in(text: str) -> str:
            for spelling in sorted(set(self._control_tokens.findall(text)), key=len, reverse=True):
                if spelling not in kept:
                    mark = self._marks.setdefault(spelling, f"{self.stem}{len(self._marks)}X")
                    text = text.replace(spelling, mark)
            return text

        return _with_texts(value, hide_in)

    def restore(self, text: str) -> str:
        for spelling, mark in self._marks.items():
            text = text.replace(mark, spelling)
        return text


def defused(value: Any, control_tokens: re.Pattern[str]) -> Any:
    """A copy of any JSON value, with an invisible character inside each control token's spelling.

    It is for an image processor, which tokenizes by itself.
    """

    def defuse(found: re.Match[str]) -> str:
        return found[0][0] + _ZERO_WIDTH_SPACE + found[0][1:]

    return _with_texts(value, lambda text: control_tokens.sub(defuse, text))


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
