"""Where the answers stand in a rendered conversation.

No template is parsed. We mark the other roles' text, render, and see where the marks land. Between
two marks lie the closing of one turn, the assistant's header, its answer, and the next header. The
answer starts after what the template gives as the generation prompt, and ends with an end marker.
A template that rejects or changes the marks is rendered turn by turn instead.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.images import Message
from foredraft.data.chat.template import Chat
from foredraft.data.chat.turn_format import (
    TurnFormat,
    after_mark,
    mark,
    shared_start,
    thinking_switch,
)

_MARK = re.compile(r"FOREDRAFT\d+[AZ]X")

Range = tuple[int, int]  # of characters or of turns, without its end


class History:
    """The turns before a conversation's last answer, rendered as decoding's prompt."""

    def __init__(
        self,
        chat: Chat,
        options: Mapping[str, Any],
        turn_format: TurnFormat,
        turns: Sequence[Message],
    ) -> None:
        self._chat = chat
        self._options = options
        self._format = turn_format
        self._turns = turns
        self.prompt = chat.render(turns, options)
        self._marked = [_marked(turn, index) for index, turn in enumerate(turns)]
        self._marked_prompt = self._render_marked()
        # From the end of the last turn's text, since a template may render earlier turns in
        # another way once an answer follows. Without marks it is the whole prompt.
        self.tail = after_mark(self._marked_prompt or self.prompt, len(turns) - 1)

    def tail_with(self, answer: Sequence[Message]) -> str:
        """The text from where `tail` starts, with an answer in the generation prompt's place."""
        turns = self._marked if self._marked_prompt else self._turns
        text = self._chat.render([*turns, *answer], self._options, generating=False)
        return after_mark(text, len(turns) - 1)

    def thinking_is_off(self) -> bool:
        """Whether turning thinking on would change this prompt, and turning it off would not."""
        try:
            on = self._chat.render(self._turns, {**self._options, **thinking_switch(True)})
            off = self._chat.render(self._turns, {**self._options, **thinking_switch(False)})
        except ForedraftError:
            return False
        return on != self.prompt and off == self.prompt

    def spans(self) -> list[Range]:
        """The earlier answers' characters in the prompt."""
        if self._marked_prompt:
            with suppress(ForedraftError):
                return self._spans_between_marks(self._marked_prompt)
        return self._spans_turn_by_turn()

    def _render_marked(self) -> str | None:
        """None if the template rejects or changes the marks."""
        try:
            text = self._chat.render(self._marked, self._options)
        except ForedraftError:
            return None
        neighbours = {len(self._turns) - 1}
        for first, end in answer_runs(self._turns):
            neighbours |= {first - 1, end}
        missing = [index for index in sorted(neighbours) if mark(index) not in text]
        for index in missing:
            alone = [*self._turns[:index], self._marked[index], *self._turns[index + 1 :]]
            if self._chat.render(alone, self._options) == self.prompt:
                role = self._turns[index]["role"]
                raise ForedraftError(f"the chat template drops its {role} turn; remove that")
        return text if not missing and _MARK.sub("", text) == self.prompt else None

    def _spans_between_marks(self, text: str) -> list[Range]:
        marks = list(_MARK.finditer(text))
        places = {found[0]: found.end() for found in marks}
        spans = []
        for first, after in answer_runs(self._turns):
            anchor = places[mark(first - 1)]
            end = min(
                (found.start() for found in marks if found.start() >= anchor), default=len(text)
            )
            asking = after_mark(self._chat.render(self._marked[:first], self._options), first - 1)
            start = anchor + shared_start(asking, text[anchor:end])
            if not self._format.ends.search(text, start, end):
                alone = self._chat.render(self._marked[:after], self._options, generating=False)
                end = anchor + shared_start(after_mark(alone, first - 1), text[anchor:end])
            # The marks lie outside the spans, so each span moves by those before it.
            move = sum(len(found[0]) for found in marks if found.end() <= start)
            found_spans = answer_spans(self._format, text, start, end, self._turns[first:after])
            spans += [(left - move, right - move) for left, right in found_spans]
        return spans

    def _spans_turn_by_turn(self) -> list[Range]:
        """An answer is scored if the prompt starts with the rendering of what came before it."""
        spans = []
        for first, after in answer_runs(self._turns):
            with suppress(ForedraftError):
                before = self._chat.render(self._turns[:first], self._options, generating=False)
                asking = self._chat.render(self._turns[:first], self._options)
                whole = self._chat.render(self._turns[:after], self._options, generating=False)
                start = shared_start(asking, self.prompt)
                if start < shared_start(before, asking):
                    continue
                end = shared_start(whole, self.prompt)
                if not self._format.ends.search(self.prompt, start, end):
                    closing = self._format.ends.search(self.prompt, start)
                    end = closing.end() if closing else end
                spans += answer_spans(
                    self._format, self.prompt, start, end, self._turns[first:after]
                )
        return spans


def is_scored(answer: Message) -> bool:
    """OpenAI's fine-tuning files leave a turn out with a `weight` of 0, and others with a flag."""
    return all(answer.get(name) != 0 for name in ("weight", "train", "training", "loss"))


def answer_runs(messages: Sequence[Message]) -> Iterator[Range]:
    """Each range of consecutive answers. A greeting that nothing prompted is not generated."""
    end = 0
    for answers, run in itertools.groupby(messages, lambda m: m["role"] == "assistant"):
        first = end
        end += len(list(run))
        if answers and first:
            yield first, end


def answer_spans(
    turn_format: TurnFormat, text: str, start: int, end: int, answers: Sequence[Message]
) -> list[Range]:
    """Leave out what follows the last end marker, and the headers between several turns."""
    closings = list(turn_format.ends.finditer(text, start, end))
    while len(closings) > 1 and not text[closings[-2].end() : closings[-1].start()].strip():
        closings.pop()  # the model stops at the first of two in a row
    end = closings[-1].end() if closings else end
    spans = [(start, end)]
    if len(answers) > 1 and closings:
        shift = closings[0].end()
        later = rendered_answers(turn_format, text[shift:end])
        spans = [(start, shift), *((left + shift, right + shift) for left, right in later)]
    if len(spans) != len(answers):
        return spans if all(map(is_scored, answers)) else []
    return [span for span, answer in zip(spans, answers, strict=True) if is_scored(answer)]


def rendered_answers(turn_format: TurnFormat, text: str) -> list[Range]:
    """The answers in a rendered text, each found by its header."""
    header, generation_prompt = turn_format.header or ("", "")
    spans: list[Range] = []
    at = 0
    while header and (found := text.find(header, at)) >= 0:
        ahead = text[found : found + 2 * len(generation_prompt)]
        start = found + shared_start(generation_prompt, ahead)
        end = turn_format.ends.search(text, start)
        at = end.end() if end else len(text)
        spans.append((start, at))
    return spans


def _marked(message: Message, index: int) -> Message:
    """The marks go inside any white space, which a template may trim."""
    if message["role"] == "assistant":
        return message
    content = str(message["content"])
    # Qwen tells a tool's result in a user turn by how the turn starts and ends.
    found = re.fullmatch(r"(\s*(?:<tool_response>)?)(.*)", content, re.DOTALL)
    assert found
    core = found[2].rstrip().removesuffix("</tool_response>")
    marked = mark(index, "A") + core + mark(index)
    return {**message, "content": found[1] + marked + found[2][len(core) :]}
