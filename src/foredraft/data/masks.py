"""Which tokens the assistant wrote, under any chat template.

No template is parsed. We mark the other roles' text, render, and see where the marks land. Between
two marks lie the closing of one turn, the assistant's header, its answer, and the next header. The
answer starts after what the template gives as the generation prompt, and ends with an end marker.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from foredraft.core.errors import ForedraftError
from foredraft.data.chat import Chat
from foredraft.data.images import Message

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_PIECE = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)
_MARK = re.compile(r"FOREDRAFT(\d+)([AZ])X")

_Span = tuple[int, int]


class Masked(NamedTuple):
    tokens: list[int]
    mask: list[bool]  # for each token, whether it is scored

    @property
    def starts(self) -> list[int]:
        """Of the answers that follow something."""
        return [at for at in range(1, len(self.mask)) if self.mask[at] and not self.mask[at - 1]]


class Masker:
    def __init__(self, chat: Chat, template_options: Mapping[str, Any]) -> None:
        self._chat, self._options = chat, template_options

    def conversation(self, messages: Sequence[Message], tools: list[Any] | None = None) -> Masked:
        if not self._chat.has_template:
            return self._untemplated(messages)
        options = {**self._options, "tools": tools} if tools else self._options
        marked = [_marked(message, index) for index, message in enumerate(messages)]
        text = self._chat.render(marked, options, generating=False)
        places = {(int(m[1]), m[2]): m.span() for m in _MARK.finditer(text)}
        spans, at = [], 0
        for answers, run in itertools.groupby(messages, lambda m: m["role"] == "assistant"):
            first, at = at, at + len(list(run))
            if not answers or first == 0:  # a greeting that nothing prompted is not generated
                continue
            for index in (first - 1, at):
                if index < len(messages) and (index, "Z") not in places:
                    role = messages[index]["role"]
                    raise ForedraftError(f"the chat template drops its {role} turn; remove that")
            start = places[first - 1, "Z"][1]
            end = min((left for left, _ in places.values() if left >= start), default=len(text))
            prompt = _after(self._chat.render(marked[:first], options), first - 1)
            start += _shared(prompt, text[start:end])
            if at == len(messages) and (thought := self._dropped_thought(messages[-1], prompt)):
                text = text[: places[first - 1, "Z"][1]] + prompt
                start, text = len(text), text + thought
                end = len(text)
            elif not self._ends.search(text, start, end) and at < len(messages):
                alone = _after(self._chat.render(marked[:at], options, generating=False), first - 1)
                after = places[first - 1, "Z"][1]
                end = after + _shared(alone, text[after:end])
            spans += self._split(text, start, end, at - first)
        # The marks lie outside the spans, so each span moves by those before it.
        cuts = [mark.span() for mark in _MARK.finditer(text)]
        moves = [sum(b - a for a, b in cuts if b <= start) for start, _ in spans]
        spans = [(a - move, b - move) for (a, b), move in zip(spans, moves, strict=True)]
        return self._tokens(_MARK.sub("", text), spans)

    def text(self, text: str) -> Masked:
        """With the template applied already. A text with no assistant's turn is scored whole."""
        if spans := self._find(text):
            return self._tokens(text, spans)
        tokens = self._chat.tokenize(text, special=True)
        return Masked(tokens, [not self._user_header(text)] * len(tokens))

    def ids(self, ids: list[int]) -> Masked:
        text = self._chat.spell(ids)
        if (found := self.text(text)).tokens == ids:
            return found
        pieces = [self._chat.spell([token]) for token in ids]  # not as the tokenizer would cut it
        text, ends = "".join(pieces), list(itertools.accumulate(map(len, pieces)))
        spans = self._find(text) or ([] if self._user_header(text) else [(0, len(text))])
        return Masked(ids, _overlaps(list(zip([0, *ends], ends, strict=False)), spans))

    def opening(self, text: str) -> list[int] | None:
        """A rendered text up to where its last answer starts. None if it is not rendered."""
        spans = self._find(text)
        return self._chat.tokenize_rendered(text[: spans[-1][0]]) if spans else None

    def closing(self) -> list[int]:
        """The token that the model ends an answer with."""
        after = self._chat.tokenize(self._gaps[2], False) if self._chat.has_template else []
        ends = self._chat.end_tokens
        return ([token for token in after if token in ends] or sorted(ends))[:1]

    def _find(self, text: str) -> list[_Span]:
        spans: list[_Span] = []
        if not self._chat.has_template or not (header := self._header[0]):
            return spans
        at = 0
        while (found := text.find(header, at)) >= 0:
            start = found + _shared(self._header[1], text[found : found + 2 * len(self._header[1])])
            end = self._ends.search(text, start)
            at = end.end() if end else len(text)
            spans.append((start, at))
        return spans

    def _split(self, text: str, start: int, end: int, turns: int) -> list[_Span]:
        """Leave out what follows the last end marker, and the headers between several turns."""
        closings = list(self._ends.finditer(text, start, end))
        while len(closings) > 1 and not text[closings[-2].end() : closings[-1].start()].strip():
            closings.pop()  # the model stops at the first of two in a row
        end = closings[-1].end() if closings else end
        if turns == 1 or not closings:
            return [(start, end)]
        later = self._find(text[closings[0].end() : end])
        shift = closings[0].end()
        return [(start, shift), *((a + shift, b + shift) for a, b in later)]

    def _tokens(self, text: str, spans: list[_Span]) -> Masked:
        tokens = self._chat.tokenize_rendered(text)
        return Masked(tokens, _overlaps(self._chat.offsets(text, tokens, spans), spans))

    def _untemplated(self, messages: Sequence[Message]) -> Masked:
        """A base model sees the turns' text alone, one after another."""
        text, spans = "", []
        for message in messages:
            start, text = len(text), text + "\n" * bool(text) + str(message["content"])
            spans += [(start, len(text))] * (message["role"] == "assistant")
        tokens = self._chat.tokenize(text, special=True)
        return Masked(tokens, _overlaps(self._chat.offsets(text, tokens, spans), spans))

    def _dropped_thought(self, last: Message, prompt: str) -> str:
        """Some templates open a thought for the model, yet never render one from the history."""
        content, thought = last["content"], last.get("reasoning_content")
        if not prompt.rstrip().endswith("<think>") or self._renders_thoughts:
            return ""
        if thought:
            content = f"{thought}\n</think>\n\n{content}"
        if not isinstance(content, str) or "</think>" not in content or last.get("tool_calls"):
            return ""
        return content.removeprefix("<think>").lstrip() + self._gaps[2]

    def _user_header(self, text: str) -> bool:
        """Whether the text is a rendered conversation."""
        tags = re.findall(_TAG, self._gaps[1]) if self._chat.has_template else []
        return bool(tags) and tags[-1] in text

    @cached_property
    def _gaps(self) -> list[str]:
        """What the template puts before an answer, after it, and after the last one."""
        roles = ["user", "assistant"] * 2
        turns = [{"role": role, "content": f"FOREDRAFT{n}ZX"} for n, role in enumerate(roles)]
        text = self._chat.render(turns, self._options, generating=False)
        return [_after(text, n).split("FOREDRAFT")[0] for n in (0, 1, 3)]

    @cached_property
    def _renders_thoughts(self) -> bool:
        answer = {"role": "assistant", "content": "<think>FOREDRAFT</think>a"}
        turns = [{"role": "user", "content": "q"}, answer]
        return "FOREDRAFT" in self._chat.render(turns, self._options, generating=False)

    @cached_property
    def _header(self) -> tuple[str, str]:
        """What every answer follows, and the generation prompt, which starts with that."""
        turn = [{"role": "user", "content": "FOREDRAFT0ZX"}]
        prompt = _after(self._chat.render(turn, self._options), 0)
        bare = _after(self._chat.render(turn, self._options, generating=False), 0)
        common = _shared(prompt, self._gaps[0])
        closing = _shared(prompt, bare)
        closing = closing if prompt[closing:common].strip() else 0
        header = prompt[closing:common]
        return header.partition("<think>")[0] or header, prompt[closing:]

    @cached_property
    def _ends(self) -> re.Pattern[str]:
        tags = [re.match(rf"\s*({_TAG})", gap) for gap in self._gaps[1:]]
        ends = {tag[1] for tag in tags if tag}
        ends |= {self._chat.spell([token]) for token in self._chat.end_tokens} - {""}
        return re.compile("|".join(map(re.escape, sorted(ends))) or "(?!)")


def _marked(message: Message, index: int) -> Message:
    """The marks go inside any white space, which a template may trim."""
    if message["role"] == "assistant":
        return message
    content = str(message["content"])
    # Qwen tells a tool's result in a user turn by how the turn starts and ends.
    found = re.fullmatch(r"(\s*(?:<tool_response>)?)(.*)", content, re.DOTALL)
    assert found
    core = found[2].rstrip().removesuffix("</tool_response>")
    marks = f"FOREDRAFT{index}AX{core}FOREDRAFT{index}ZX"
    return {**message, "content": found[1] + marks + found[2][len(core) :]}


def _after(text: str, index: int) -> str:
    return text.rpartition(f"FOREDRAFT{index}ZX")[2]


def _shared(a: str, b: str) -> int:
    """The length of the common start, which never ends inside a tag or a word."""
    if b.startswith(a):
        return len(a)
    pairs = zip(_PIECE.finditer(a), _PIECE.finditer(b), strict=False)
    return next((x.start() for x, y in pairs if x[0] != y[0]), min(len(a), len(b)))


def _overlaps(offsets: Sequence[_Span], spans: Sequence[_Span]) -> list[bool]:
    mask, ahead = [], sorted(spans, reverse=True)
    for left, right in offsets:
        while ahead and ahead[-1][1] <= left:
            ahead.pop()
        mask.append(bool(ahead) and ahead[-1][0] < min(right, ahead[-1][1]))
    return mask
