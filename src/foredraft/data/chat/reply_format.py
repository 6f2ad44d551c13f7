"""What one chat reply may hold, and so how its tokens are turned into a message."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from foredraft.data.chat.reply_parser import ContentParser, Parser, ReplyParser
from foredraft.data.chat.reply_syntax import ReplyStart, ReplySyntax
from foredraft.data.chat.template_parser import TemplateParser
from foredraft.data.chat.text import TextStream
from foredraft.data.chat.tool_use import ToolUse


@dataclass(frozen=True)
class ReplyFormat:
    """A model's syntax, with the tools and the starting point of one reply."""

    syntax: ReplySyntax
    start: ReplyStart
    tools: ToolUse | None
    uses_own_parser: bool  # the tokenizer's response template, in place of `syntax`

    def stream(self, stops: Sequence[str]) -> TextStream:
        """A detokenizer that keeps the special tokens which the parser needs, and no others."""
        chat = self.syntax.chat
        if self.uses_own_parser:
            return chat.stream(stops, chat.special_tokens)
        return chat.stream(stops, chat.special_tokens_in(self._markup))

    def parser(self, prompt: Sequence[int]) -> Parser:
        if self.uses_own_parser:
            definitions = self.tools.definitions if self.tools else None
            return TemplateParser(self.syntax.chat, prompt, definitions)
        return ReplyParser(self.syntax, self.start, self.tools) if self._markup else ContentParser()

    def message(
        self, prompt: Sequence[int], reply: Sequence[int], stops: Sequence[str], min_tokens: int
    ) -> dict[str, Any]:
        """The assistant's message for a whole reply, which is given without its end token."""
        stream = self.stream(stops)
        for count, token in enumerate(reply, start=1):
            stream.push(token, may_stop=count >= min_tokens)
        stream.close()
        message: dict[str, Any] = {"role": "assistant", "content": ""}
        for part in self.parser(prompt).feed(stream.text, is_last=True):
            part.append_to(message)
        return finished(message)

    @property
    def _markup(self) -> str:
        texts = list(self.syntax.headers)
        if self.syntax.thought and self.start != "answer":
            texts += self.syntax.thought
        if self.tools:
            texts.append(self.syntax.calls.spelling)
        return " ".join(texts)


def finished(message: dict[str, Any]) -> dict[str, Any]:
    """Joined parts as OpenAI gives a whole message: beside calls, empty content is null."""
    if "tool_calls" in message and not message["content"]:
        return {**message, "content": None}
    return dict(message)
