"""Splitting a chat reply into reasoning, content and tool calls, as its text arrives."""

import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from foredraft.data.chat.call_reader import arguments_text, read_calls_at
from foredraft.data.chat.reply_syntax import ReplyStart, ReplySyntax
from foredraft.data.chat.text import unfinished_length
from foredraft.data.chat.tool_use import ToolUse

# Text that opens like a bare call is held back for this many characters and the longest name.
_BARE_CALL_START = 72
# An unfinished call is read from its start. So it is read only after a character that can end one,
# and only while the readings so far come to at most this many times its length.
_CALL_END = re.compile(r"[}\]>]")
_MAX_READINGS = 16


class Part(NamedTuple):
    """Something to append to one field of the assistant's message."""

    field: str  # content, reasoning_content or tool_calls
    value: str | list[dict[str, Any]]

    def append_to(self, message: dict[str, Any]) -> None:
        """It makes a new value, since a list of calls may be shared with a delta already made."""
        if self.field in message:
            message[self.field] = message[self.field] + self.value
        else:
            message[self.field] = self.value


class Parser(Protocol):
    """Reads one reply. However its text is cut into pieces, the parts join up to the same."""

    def feed(self, text: str, is_last: bool) -> list[Part]:
        """The parts that this text completes."""


class ContentParser:
    """For a reply with no markup."""

    def feed(self, text: str, is_last: bool) -> list[Part]:
        return [Part("content", text)]


class ReplyParser:
    """Passes text on as it comes, and a tool call once it is whole.

    If the model writes a malformed call, that call and all that follows become content. The white
    space that sets a thought or a call apart belongs to no field.
    """

    def __init__(self, syntax: ReplySyntax, start: ReplyStart, tools: ToolUse | None) -> None:
        self._syntax = syntax
        self._parameters = {}
        self._triggers: tuple[str, ...] = ()
        self._bare_call: re.Pattern[str] | None = None
        if tools:
            self._parameters = {name: each.parameters for name, each in tools.functions.items()}
            self._triggers = syntax.calls.triggers
            if syntax.calls.is_bare:
                self._bare_call = re.compile(syntax.calls.bare_call_pattern(tools.functions))

        self._text = ""  # that has been fed and not yet passed on
        self._is_last = False
        self._parts: list[Part] = []
        self._may_think = start == "free"
        self._follows_markup = False
        self._thought_has_begun = False
        self._num_calls = 0
        self._call_may_be_whole = False
        self._characters_read = 0  # of the open call, over all readings
        # Each state reads what it can, and returns whether the next state should go on at once.
        self._state = self._in_thought if start == "thought" else self._between

    def feed(self, text: str, is_last: bool) -> list[Part]:
        self._text += text
        self._is_last = is_last
        self._parts = []
        self._call_may_be_whole |= bool(_CALL_END.search(text))
        while self._state():
            pass
        return self._parts

    def _between(self) -> bool:
        """At the start, or after markup: what comes next is not known yet."""
        text = self._text.lstrip()
        opening = self._syntax.thought.opening if self._syntax.thought and self._may_think else ""
        skipped = self._syntax.headers + (self._syntax.calls.trailers if self._num_calls else ())
        markers = [*filter(None, [opening]), *self._triggers, *skipped]
        if not self._is_last and (not text or self._may_grow_into_markup(text, markers)):
            return False

        if text.startswith(self._triggers) or (self._bare_call and self._bare_call.match(text)):
            self._text = text
            self._call_may_be_whole = True
            self._characters_read = 0
            self._state = self._in_call
        elif marker := max(filter(text.startswith, markers), key=len, default=""):
            self._text = text.removeprefix(marker)
            self._follows_markup = True
            if marker == opening:
                self._state = self._in_thought
        else:
            if self._follows_markup:  # space that opens a plain answer is the model's own
                self._text = text
            self._state = self._in_content
        return True

    def _may_grow_into_markup(self, text: str, markers: Iterable[str]) -> bool:
        if any(marker.startswith(text) and marker != text for marker in markers):
            return True
        if self._bare_call is None or text[0] not in "{`<" or self._bare_call.match(text):
            return False
        return len(text) < _BARE_CALL_START + max(map(len, self._parameters), default=0)

    def _in_thought(self) -> bool:
        assert self._syntax.thought
        closing = self._syntax.thought.closing
        if not self._thought_has_begun:
            self._text = self._text.lstrip()
            self._thought_has_begun = bool(self._text)
        if not self._pass_on("reasoning_content", [closing]):
            return False
        self._text = self._text.removeprefix(closing)
        self._may_think = bool(self._syntax.headers)  # Harmony's thought may be several messages
        self._follows_markup = True
        self._state = self._between
        return True

    def _in_content(self) -> bool:
        if not self._pass_on("content", self._triggers + self._syntax.headers):
            return False
        self._state = self._between
        return True

    def _in_call(self) -> bool:
        is_affordable = self._characters_read <= _MAX_READINGS * len(self._text)
        if not (self._is_last or (self._call_may_be_whole and is_affordable)):
            return False
        self._call_may_be_whole = False
        self._characters_read += len(self._text)
        read = read_calls_at(self._text, self._syntax.calls, self._parameters)
        if read is None:
            if self._is_last:
                self._pass_on("content", ())
            return False
        calls, length = read
        first = self._num_calls
        formatted = [tool_call(index, *call) for index, call in enumerate(calls, first)]
        self._parts.append(Part("tool_calls", formatted))
        self._num_calls += len(calls)
        self._text = self._text[length:]
        self._follows_markup = True
        self._state = self._between
        return True

    def _pass_on(self, field: str, markers: Sequence[str]) -> bool:
        """Give the field all text that is surely before any marker. True if one now comes next."""
        text = self._text
        position = min(_positions(text, markers), default=None)
        if position is not None:
            passed = text[:position].rstrip()
            self._text = text[position:]
        else:
            passed = text
            if markers and not self._is_last:
                passed = text[: len(text) - unfinished_length(text, markers)].rstrip()
            self._text = text[len(passed) :]
        if passed:
            self._parts.append(Part(field, passed))
        return position is not None


def _positions(text: str, markers: Iterable[str]) -> Iterator[int]:
    return (text.index(marker) for marker in markers if marker in text)


def tool_call(index: int, name: str, arguments: Any) -> dict[str, Any]:
    """A call in OpenAI's format, where the arguments are JSON text."""
    if not isinstance(arguments, str):
        arguments = arguments_text(arguments)
    return {
        "index": index,
        "id": f"c{secrets.token_hex(4)}",  # Mistral's templates want nine letters and digits
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
