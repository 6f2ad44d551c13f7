"""An answer as the model would write it after decoding's prompt.

That is often not how its template renders the answer in a history. Templates drop the thought
there, and the generation prompt may open a thought, or hold an empty one, that the history lacks.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.history import History
from foredraft.data.chat.images import Message
from foredraft.data.chat.turn_format import ThoughtSyntax, shared_start
from foredraft.data.schema import REASONING

_CONTENT_MARK = "FOREDRAFTCONTENT"
# The tags of a thought in an answer's own text.
_INLINE_OPENING = "<think>"
_INLINE_CLOSING = "</think>"

Render = Callable[[Sequence[Message]], str]


class Completion(NamedTuple):
    """An answer's text as the model would write it after the generation prompt."""

    text: str  # with the end of the turn, and what the template puts after that
    lost_thought: bool  # the answer has a thought that this model would not write


def complete(
    history: History, answer: Sequence[Message], syntax: ThoughtSyntax | None
) -> Completion:
    """What follows the history's generation prompt, for a model that thinks in this syntax."""
    prompt = history.tail
    opened = syntax is not None and prompt.rstrip().endswith(syntax.opening.strip())
    turns = _Answer(answer, history.tail_with, syntax, opened)
    if syntax is None:
        if turns.thought and (text := turns.with_rendered_thought(prompt)):
            return Completion(text, lost_thought=False)
        return Completion(turns.after(prompt), lost_thought=bool(turns.thought))

    closed = prompt.rstrip().endswith(syntax.closing.strip())
    thinks = opened or not (closed or (turns.thought and history.thinking_is_off()))
    thought = turns.thought if thinks else ""
    lost_thought = thought != turns.thought
    if thought and (text := turns.with_rendered_thought(prompt)):
        return Completion(text, lost_thought)
    if not thought and turns.thoughtless.startswith(prompt):
        text = turns.after(prompt)
        if not opened or syntax.closing.strip() in text:
            return Completion(text, lost_thought)

    # The template does not spell it, so the thought is put before the answer's own text here.
    opening, closing = (re.escape(tag.strip()) for tag in syntax)
    empty_thought = rf"(?:{opening}\s*)?{closing}\s*"
    header = re.sub(rf"(?:{empty_thought}|{opening}\s*)\Z", "", prompt)
    text = re.sub(rf"\A\s*{empty_thought}", "", turns.after(header))
    if opened:
        text = thought.strip("\n") + syntax.closing + text
    elif thought:
        text = syntax.opening + thought.strip("\n") + syntax.closing + text
    return Completion(text, lost_thought)


class _Answer:
    """One or more turns of the assistant in a row, with the first one's thought taken apart."""

    def __init__(
        self, turns: Sequence[Message], render: Render, syntax: ThoughtSyntax | None, opened: bool
    ) -> None:
        """`opened` says that the prompt has opened a thought."""
        self._given, *self._later = turns
        self._render = render
        self._opened = opened
        self._opening = syntax.opening.strip() if syntax else _INLINE_OPENING
        self.thought: str = next(filter(None, map(self._given.get, REASONING)), "")
        content = self._given["content"] or ""
        self._inline_as_the_model_writes = False
        if syntax:
            content = self._take_inline_thought(content, syntax)
        self._plain = {key: value for key, value in self._given.items() if key not in REASONING}
        self._plain["content"] = content
        try:
            self.thoughtless = render([self._plain, *self._later])
        except ForedraftError:
            if content or not self.thought:
                raise
            self.thoughtless = ""  # a thought is all it has, and Mistral's refuse an empty turn

    def _take_inline_thought(self, content: str, syntax: ThoughtSyntax) -> str:
        """The text after a thought that is in the model's own tags, or in <think> tags."""
        own = (syntax.opening.strip(), syntax.closing.strip())
        for opening, closing in (own, (_INLINE_OPENING, _INLINE_CLOSING)):
            starts = content.lstrip().startswith(opening)
            # Where the prompt opened the thought, a server's text has only the closing tag.
            continues = self._opened and not self.thought and closing in content
            if starts or continues:
                inline, _, rest = content.partition(closing)
                self.thought = self.thought or inline.strip().removeprefix(opening).strip()
                self._inline_as_the_model_writes = (opening, closing) == own and closing in content
                return rest.lstrip()
        return content

    def with_rendered_thought(self, prompt: str) -> str | None:
        """What follows the prompt, if the template itself spells the thought there."""
        spellings = [self._given] if self._inline_as_the_model_writes else []
        spellings.append(self._plain | dict.fromkeys(REASONING, self.thought))
        thought = self.thought.strip()
        openings = len(self._later) + (0 if self._opened else 1)
        for spelling in spellings:
            whole = self._render([spelling, *self._later])
            text = whole[len(prompt) :]
            has_thought = whole.count(thought) > self.thoughtless.count(thought)
            if not has_thought or not whole.startswith(prompt):
                continue
            # A template may put its own empty thought before one that is inline.
            if spelling is not self._given or text.count(self._opening) <= openings:
                return text
        return None

    def after(self, header: str) -> str:
        """The rendering with no thought, from the end of the answer's header."""
        if self.thoughtless.startswith(header):
            return self.thoughtless[len(header) :]
        content = self._plain["content"].lstrip()
        if content and not self._plain.get("tool_calls"):  # the history has a header of its own
            with suppress(ForedraftError):
                marked = self._plain | {"content": _CONTENT_MARK + content}
                _, found, text = self._render([marked, *self._later]).partition(_CONTENT_MARK)
                if found:
                    return text
        return self.thoughtless[shared_start(header, self.thoughtless) :]
