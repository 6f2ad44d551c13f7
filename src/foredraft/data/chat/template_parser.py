"""Parsing a reply by the tokenizer's own response template, for a syntax that we do not know."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from foredraft.data.chat.reply_parser import Part, tool_call
from foredraft.data.chat.template import Chat
from foredraft.data.schema import REASONING

# What transformers' parser, or our reading of its result, raises for a malformed tool call.
_PARSE_ERRORS = (ValueError, KeyError, TypeError, AttributeError)


class TemplateParser:
    """Turns the events of transformers' response parser into parts of an OpenAI message.

    If the model writes a malformed tool call, that call and all that follows become content.
    """

    def __init__(self, chat: Chat, prompt: Sequence[int], tools: list[Any] | None) -> None:
        self._parser = chat.reply_parser(prompt, tools)
        self._failed = False
        self._unparsed = ""  # the open region's text, in case it turns out to be malformed
        self._started_fields: set[str] = set()  # those that are no longer empty
        self._num_calls = 0

    def feed(self, text: str, is_last: bool) -> list[Part]:
        """The parts that this text completes."""
        if self._failed:
            return [Part("content", text)]
        parts: list[Part] = []
        num_fed = 0
        try:
            # By characters, so that a failure loses nothing that came before it.
            for character in text:
                num_fed += 1
                self._unparsed += character
                parts.extend(self._parts(self._parser.feed(character)))
            if is_last:
                _, events = self._parser.finalize()
                parts.extend(self._parts(events))
        except _PARSE_ERRORS:
            self._failed = True
            parts.append(Part("content", self._unparsed + text[num_fed:]))
        return parts

    def _parts(self, events: Iterable[dict[str, Any]]) -> Iterator[Part]:
        """Text is passed on as it comes, and a tool call only once it is whole."""
        for event in events:
            part = None
            if event["field"] == "tool_calls":
                if event["type"] == "region_close":
                    part = self._calls_part(event["value"])
            elif event["type"] == "region_chunk":
                part = self._text_part(event["field"], event["text"])
            if part is not None:
                if part.value:
                    self._started_fields.add(part.field)
                yield part

    def _calls_part(self, value: Any) -> Part:
        calls = value if isinstance(value, list) else [value]
        formatted = [_tool_call(index, call) for index, call in enumerate(calls, self._num_calls)]
        self._num_calls += len(formatted)
        self._unparsed = ""
        return Part("tool_calls", formatted)

    def _text_part(self, region: str, text: str) -> Part | None:
        self._unparsed = self._unparsed.partition(text)[2] if text else ""
        field = "reasoning_content" if region in REASONING else "content"
        # The space that sets a thought or a call apart belongs to no field. Space that opens a
        # plain answer is the model's own.
        opens_plain_answer = field == "content" and not self._started_fields
        if field not in self._started_fields and not opens_plain_answer:
            text = text.lstrip()
        return Part(field, text) if text else None


def _tool_call(index: int, call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = function.get("arguments", function.get("parameters", {}))
    return tool_call(index, function["name"], arguments)
