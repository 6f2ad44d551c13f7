"""How a chat template spells the assistant's turn, found by rendering made-up conversations."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.images import Message
from foredraft.data.chat.template import Chat
from foredraft.data.schema import REASONING

TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_PIECE = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_THOUGHT_TAG = re.compile(r"</?([\w:]*(?:think|thought)\w*)>")
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
_SYSTEM = {"role": "system", "content": "You are an assistant."}


class ThoughtSyntax(NamedTuple):
    """What a model writes before and after its thought, with the white space."""

    opening: str
    closing: str


class TurnFormat:
    """A template is a program that may reject any probe. What it rejects stays unknown."""

    def __init__(
        self, chat: Chat, options: Mapping[str, Any], system: Message | None = None
    ) -> None:
        """`system` opens the probes, if the template wants such a turn."""
        self._chat = chat
        self._options = options
        self._system = system or _SYSTEM
        self.rejection = ""  # the template's last

    @cached_property
    def gaps(self) -> tuple[str, str, str] | None:
        """What the template puts before an answer, after it, and after the last one."""
        turns = [_turn(role, n) for n, role in enumerate(["user", "assistant"] * 2)]
        if (text := self._render(turns)) is not None:
            return _gap(text, 0), _gap(text, 1), _gap(text, 3)
        if (text := self._render(turns[:2])) is not None:  # it takes a single exchange
            return _gap(text, 0), _gap(text, 1), _gap(text, 1)
        return None

    @cached_property
    def header(self) -> tuple[str, str] | None:
        """What every answer follows, and the generation prompt, which starts with that."""
        asking = self._render([_turn("user", 0)], generating=True)
        bare = self._render([_turn("user", 0)])
        if self.gaps is None or asking is None or bare is None:
            return None
        prompt = after_mark(asking, 0)
        common = shared_start(prompt, self.gaps[0])
        closing = shared_start(prompt, after_mark(bare, 0))
        closing = closing if prompt[closing:common].strip() else 0
        header = prompt[closing:common]
        return header.partition("<think>")[0] or header, prompt[closing:]

    @cached_property
    def ends(self) -> re.Pattern[str]:
        """Matches whatever may close an answer."""
        tags = [re.match(rf"\s*({TAG})", gap) for gap in (self.gaps or ())[1:]]
        ends = {tag[1] for tag in tags if tag} | self._end_tokens
        return re.compile("|".join(map(re.escape, sorted(ends))) or "(?!)")

    @cached_property
    def unrendered_end(self) -> str:
        """The end token of a model, such as GLM, that ends an answer by opening the next turn."""
        return self._leading_end_token(self.gaps[1]) if self.gaps else ""

    @cached_property
    def unrendered_call_end(self) -> str:
        """The same after a tool call, where the next turn is the tool's."""
        turns = [_turn("user", 0), _turn("assistant", 1) | {"tool_calls": [_CALL]}]
        called = self._render(turns) or ""
        answered = self._render([*turns, _turn("tool", 2) | {"tool_call_id": _CALL["id"]}]) or ""
        return self._leading_end_token(answered[shared_start(called, answered) :])

    @cached_property
    def thought(self) -> ThoughtSyntax | None:
        """None if the template gives no sign that its model thinks."""
        answer = _turn("assistant", 1) | dict.fromkeys(REASONING, mark(2))
        return (
            self._thought_in(answer)
            or self._thought_in(answer | {"tool_calls": [_CALL]})  # Gemma 4, Kimi-K2
            or self._thought_in_source()
            or self._thought_when_off()
        )

    @cached_property
    def _end_tokens(self) -> set[str]:
        return {self._chat.spell([token]) for token in self._chat.end_tokens} - {""}

    def _leading_end_token(self, text: str) -> str:
        tag = re.match(rf"\s*({TAG})", text)
        return tag[0] if tag and tag[1] in self._end_tokens else ""

    def _thought_in(self, answer: Message) -> ThoughtSyntax | None:
        text = after_mark(self._render([_turn("user", 0), answer]) or "", 0)
        before, found, after = text.partition(mark(2))
        openings = list(re.finditer(TAG, before))
        closing = re.match(rf"\s*({TAG})\s*", after)
        if not (found and openings and closing):
            return None
        plain = self.gaps[0] if self.gaps else ""
        if openings[-1][0] in plain and closing[1] not in plain:  # that tag opens the turn itself
            return None
        return ThoughtSyntax(before[openings[-1].start() :], closing[0])

    def _thought_in_source(self) -> ThoughtSyntax | None:
        """QwQ's and SmolLM3's templates name the tags, but put no thought between them."""
        found = _THOUGHT_TAG.search(self._chat.template_source(self._options))
        if not found:
            return None
        opening = f"<{found[1]}>"
        closing = f"</{found[1]}>"
        if self.gaps and self.gaps[0].endswith(closing):  # an answer follows the tag at once
            return ThoughtSyntax(opening, closing)
        return ThoughtSyntax(f"{opening}\n", f"\n{closing}\n\n")

    def _thought_when_off(self) -> ThoughtSyntax | None:
        """With thinking off, many generation prompts end with an empty thought."""
        turns = [_turn("user", 0)]
        on = self._render(turns, generating=True, **thinking_switch(True))
        off = self._render(turns, generating=True, **thinking_switch(False))
        if on is None or off is None:
            return None
        on = after_mark(on, 0)
        off = after_mark(off, 0)
        empty = re.search(rf"((?:{TAG})\w*\n?)(\s*(?:{TAG})\s*)\Z", off)
        if not empty or not off.startswith(on) or not empty.start() <= len(on) <= empty.end(1):
            return None
        if self.gaps and empty[1].strip() in self.gaps[0] and empty[2].strip() not in self.gaps[0]:
            return None
        return ThoughtSyntax(empty[1], empty[2])

    def _render(
        self, turns: Sequence[Message], generating: bool = False, **more: Any
    ) -> str | None:
        for messages in (list(turns), [self._system, *turns]):
            try:
                return self._chat.render(messages, {**self._options, **more}, generating)
            except ForedraftError as error:
                self.rejection = str(error)
        return None


def thinking_switch(on: bool) -> dict[str, Any]:
    """The template options that turn thinking on or off, in each family's spelling."""
    return {"enable_thinking": on, "thinking": on}


def mark(index: int, side: str = "Z") -> str:
    """A word that no template changes. A turn's text starts with its A mark and ends with its Z."""
    return f"FOREDRAFT{index}{side}X"


def after_mark(text: str, index: int) -> str:
    """All of the text if it lacks that mark."""
    return text.rpartition(mark(index))[2]


def shared_start(a: str, b: str) -> int:
    """The length of the common start, which never ends inside a tag or a word."""
    if b.startswith(a):
        return len(a)
    pairs = zip(_PIECE.finditer(a), _PIECE.finditer(b), strict=False)
    return next((x.start() for x, y in pairs if x[0] != y[0]), min(len(a), len(b)))


def _turn(role: str, index: int) -> dict[str, Any]:
    return {"role": role, "content": mark(index)}


def _gap(text: str, index: int) -> str:
    return after_mark(text, index).split("FOREDRAFT")[0]
