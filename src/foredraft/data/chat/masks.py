"""Which tokens the assistant wrote, under any chat template.

A training text is decoding's prompt, and then the last answer as the model would write it. Earlier
answers are scored where they stand in that prompt. As in decoding, a message's text stays text.
"""

import itertools
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.completion import complete
from foredraft.data.chat.history import (
    History,
    Range,
    answer_runs,
    answer_spans,
    is_scored,
    rendered_answers,
)
from foredraft.data.chat.images import Message, as_parts, as_text, check_parts
from foredraft.data.chat.literal import Disguise
from foredraft.data.chat.reply_syntax import ReplySyntax
from foredraft.data.chat.template import Chat
from foredraft.data.chat.tool_calls import arguments_of, with_tagged_calls
from foredraft.data.chat.turn_format import TAG, TurnFormat, mark
from foredraft.data.schema import REASONING
from foredraft.targets.interface import Media

log = logging.getLogger(__name__)

_FORMATS_KEPT = 64  # each set of a record's own template options has one


class BrokenCall(ForedraftError):
    """A tool call that cannot be spelled as the model would write it."""


class Masked(NamedTuple):
    """Token ids with their loss mask."""

    tokens: list[int]
    mask: list[bool]  # for each token, whether it is scored

    @property
    def starts(self) -> list[int]:
        """The index of each answer's first token, unless it is the very first token."""
        return [at for at in range(1, len(self.mask)) if self.mask[at] and not self.mask[at - 1]]


class Exchange(NamedTuple):
    """A conversation's text, split where decoding's prompt ends."""

    history: list[Message]  # the turns of the prompt
    prompt: str
    completion: str
    earlier: list[Range]  # the scored characters of the prompt
    last: list[Range]  # and those of the completion


class Masker:
    """Turns conversations, rendered texts and token ids into tokens with a loss mask."""

    def __init__(self, chat: Chat, template_options: Mapping[str, Any]) -> None:
        self._chat = chat
        self._options = template_options
        self._format = TurnFormat(chat, template_options)
        self._record_formats: dict[str, TurnFormat] = {}
        self._warned_of_thoughts = False

    @property
    def own_tags(self) -> str:
        """The spellings that stay tokens in the system's and the assistant's turns of a prompt."""
        return self._syntax.own_tags if self._chat.has_template else ""

    def conversation(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None = None,
        own_options: Mapping[str, Any] | None = None,
    ) -> Masked:
        """`own_options` are the record's options for the template."""
        marks = self._chat.new_marks()
        exchange = self.exchange(messages, tools, own_options, marks)
        text = exchange.prompt + exchange.completion
        if marks.stem in text:
            tokenize = partial(self._chat.tokenize_marked, marks=marks)
            asked = _masked(exchange.prompt, exchange.earlier, tokenize)
            answer = _masked(exchange.completion, exchange.last, partial(tokenize, continues=True))
            return Masked(asked.tokens + answer.tokens, asked.mask + answer.mask)
        prompt = self._tokenize(exchange.prompt)
        tokens = self._tokenize(text)
        if tokens[: len(prompt)] == prompt:
            shift = len(exchange.prompt)
            spans = exchange.earlier + [(a + shift, b + shift) for a, b in exchange.last]
            return Masked(tokens, _overlaps(self._chat.offsets(text, tokens, spans), spans))
        # A token spans the seam, but the model has the prompt's own tokens before it writes.
        offsets = self._chat.offsets(exchange.prompt, prompt, exchange.earlier)
        written = self._chat.continuation(exchange.completion)
        scored = [False] * len(written)
        for span in exchange.last:
            start, end = (len(self._chat.continuation(exchange.completion[:at])) for at in span)
            scored[start:end] = [True] * len(scored[start:end])
        return Masked(prompt + written, _overlaps(offsets, exchange.earlier) + scored)

    def with_images(
        self, messages: Sequence[Message], tools: list[Any] | None, own_options: Mapping[str, Any]
    ) -> tuple[Masked, Callable[[], Media] | None]:
        """As `conversation`, through the processor, which expands each image into tokens."""
        options = self._chat.options_for_record(self._options, own_options, tools)
        if not self._chat.has_template:
            tokens, media = self._chat.encode_images(messages, options)
            return self.ids(tokens), media
        disguise = self._chat.disguise
        exchange = self.exchange(messages, tools, own_options, disguise)
        history = disguise.messages(as_parts(exchange.history), self.own_tags)
        options = disguise.options(options)
        prompt = self._chat.encode_images(history, options).tokens
        answer = exchange.completion[: max((end for _, end in exchange.last), default=0)]
        tokens, media = self._chat.encode_images(history, options, answer)
        # Among tokens the earlier answers cannot be told apart, so they are scored all or none.
        mask = [False] * len(prompt)
        if exchange.earlier and all(map(is_scored, exchange.history)):
            mask = self.ids(prompt).mask
        return Masked(tokens, mask + [True] * (len(tokens) - len(prompt))), media

    def exchange(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None = None,
        own_options: Mapping[str, Any] | None = None,
        disguise: Disguise | None = None,
    ) -> Exchange:
        """Turns after the last answer teach nothing, and are left out.

        With `disguise`, the texts have its stand-ins for the control tokens that messages spell.
        """
        check_parts(messages)
        if not self._chat.has_template:
            return self._untemplated(as_text(messages))
        options = self._chat.options_for_record(self._options, own_options or {}, tools)
        turns = self._with_calls_checked(as_text(messages), options)
        runs = list(answer_runs(turns))
        if disguise:
            first = runs[-1][0] if runs else len(turns)
            later = [self._disguised_answer(turn, disguise) for turn in turns[first:]]
            turns = disguise.messages(turns[:first], self.own_tags) + later
            options = disguise.options(options)
        if not runs:
            return Exchange(list(messages), self._chat.render(turns, options), "", [], [])
        first, end = runs[-1]
        turn_format = self._format_for(own_options or {}, options, turns[0])
        history = History(self._chat, options, turn_format, turns[:first])
        answer = turns[first:end]
        text, lost_thought = complete(history, answer, turn_format.thought)
        if lost_thought:
            self._warn_of_thoughts()
        if not turn_format.ends.search(text):
            calls = answer[-1].get("tool_calls")
            text += turn_format.unrendered_call_end if calls else turn_format.unrendered_end
        last = answer_spans(turn_format, text, 0, len(text), answer)
        return Exchange(list(messages[:first]), history.prompt, text, history.spans(), last)

    def text(self, text: str) -> Masked:
        """With the template applied already. A text with no assistant's turn is scored whole."""
        if spans := self._find(text):
            tokens = self._chat.tokenize_rendered(text)
            return Masked(tokens, _overlaps(self._chat.offsets(text, tokens, spans), spans))
        tokens = self._chat.tokenize(text, special=True)
        return Masked(tokens, [not self._user_header(text)] * len(tokens))

    def ids(self, ids: list[int]) -> Masked:
        text = self._chat.spell(ids)
        if (found := self.text(text)).tokens == ids:
            return found
        pieces = [self._chat.spell([token]) for token in ids]  # not as the tokenizer would cut it
        text = "".join(pieces)
        ends = list(itertools.accumulate(map(len, pieces)))
        spans = self._find(text) or ([] if self._user_header(text) else [(0, len(text))])
        return Masked(ids, _overlaps(list(zip([0, *ends], ends, strict=False)), spans))

    def opening(self, text: str) -> list[int] | None:
        """A rendered text up to where its last answer starts. None if it is not rendered."""
        spans = self._find(text)
        return self._chat.tokenize_rendered(text[: spans[-1][0]]) if spans else None

    def closing(self) -> list[int]:
        """The token that the model ends an answer with."""
        gaps = self._format.gaps if self._chat.has_template else None
        after = self._chat.tokenize(gaps[2] + self._format.unrendered_end, False) if gaps else []
        ends = self._chat.end_tokens
        return ([token for token in after if token in ends] or sorted(ends))[:1]

    def raw_completion(
        self,
        messages: Sequence[Message],
        text: str,
        tools: list[Any] | None,
        own_options: Mapping[str, Any],
    ) -> str:
        """What follows the prompt, given the text of a server that may have parsed it or not."""
        syntax = self._format.thought
        try:
            probe = [*messages, {"role": "assistant", "content": mark(0, "C")}]
            exchange = self.exchange(probe, tools, own_options)
        except ForedraftError:
            return text
        before, found, _ = exchange.completion.partition(mark(0, "C"))
        if syntax and exchange.prompt.rstrip().endswith(syntax.opening.strip()):
            return re.sub(rf"\A\s*{re.escape(syntax.opening.strip())}\n?", "", text)
        # gpt-oss writes the name of a channel first, which servers take off.
        names_a_channel = re.search(TAG, before) and not (
            syntax and syntax.closing.strip() in before
        )
        return before + text if found and names_a_channel and not re.match(TAG, text) else text

    @cached_property
    def _syntax(self) -> ReplySyntax:
        return ReplySyntax(self._chat)

    def _disguised_answer(self, turn: Message, disguise: Disguise) -> Message:
        """It keeps all the markup of a reply, and an end token that its text closes with."""
        syntax = self._syntax
        thoughts = [*(syntax.thought or ()), *(self._format.thought or ()), "<think>", "</think>"]
        kept = " ".join([*thoughts, *syntax.headers, syntax.calls.spelling])
        content = str(turn.get("content"))
        for end in self._format.ends.finditer(content):
            if end.end() == len(content.rstrip()):
                (hidden,) = disguise.messages([{**turn, "content": content[: end.start()]}], kept)
                return {**hidden, "content": hidden["content"] + content[end.start() :]}
        return disguise.messages([turn], kept)[0]

    def _tokenize(self, text: str) -> list[int]:
        if self._chat.has_template:
            return self._chat.tokenize_rendered(text)
        return self._chat.tokenize(text, special=True)

    def _format_for(
        self, own_options: Mapping[str, Any], options: Mapping[str, Any], opening: Message
    ) -> TurnFormat:
        key = json.dumps(own_options, sort_keys=True, default=str)
        if key not in self._record_formats:
            if len(self._record_formats) == _FORMATS_KEPT:
                self._record_formats.clear()
            self._record_formats[key] = TurnFormat(self._chat, {**self._options, **own_options})
        if self._record_formats[key].gaps:
            return self._record_formats[key]
        # The template may need this record's tools or its system turn.
        return TurnFormat(self._chat, options, opening if opening["role"] == "system" else None)

    def _with_calls_checked(
        self, messages: Sequence[Message], options: Mapping[str, Any]
    ) -> list[Message]:
        """The messages, with each tool call in a form that the template spells."""
        try:
            converted = with_tagged_calls(messages)
        except ValueError as problem:
            raise BrokenCall(f"it {problem}") from None
        for message in converted:
            for call in message.get("tool_calls") or ():
                if arguments_of(call) is None:
                    name = call.get("function", call).get("name")
                    raise BrokenCall(f"its call of {name!r:.60} has broken arguments; mend them")
        spells = self._spells_calls(converted, options)
        if not any(message.get("tool_calls") for message in messages):
            return converted if spells else list(messages)  # else its calls belong in the text
        if spells is False:
            raise BrokenCall("the chat template drops its tool calls; remove the row")
        return converted

    def _spells_calls(self, messages: Sequence[Message], options: Mapping[str, Any]) -> bool | None:
        """Whether each call reaches the rendered text. None if the template rejects the probe."""
        marks: list[str] = []
        marked = []
        for message in messages:
            calls = []
            for call in message.get("tool_calls") or ():
                marks.append(mark(len(marks), "F"))
                # Kimi's template prints a call's id and its arguments, but not its name.
                calls.append({**call, "function": {"name": marks[-1], "arguments": {marks[-1]: 1}}})
            marked.append({**message, "tool_calls": calls} if calls else message)
        if not marks:
            return True
        try:
            text = self._chat.render(marked, options, generating=False)
        except ForedraftError:
            return None
        return all(each in text for each in marks)

    def _untemplated(self, messages: Sequence[Message]) -> Exchange:
        """A base model sees the turns' text alone, one after another."""
        if any(message.get("tool_calls") for message in messages):
            raise BrokenCall("a model with no chat template has no spelling for its tool calls")
        if any(message.get(name) for message in messages for name in REASONING):
            self._warn_of_thoughts()
        first, end = [(len(messages), len(messages)), *answer_runs(messages)][-1]
        prompt, earlier = _joined(messages[:first], continues=False)
        completion, last = _joined(messages[first:end], continues=bool(prompt))
        return Exchange(list(messages[:first]), prompt, completion, earlier, last)

    def _warn_of_thoughts(self) -> None:
        if not self._warned_of_thoughts:
            log.warning(
                "The answers' reasoning is not trained on, since this model writes no thought "
                "after its prompt. If it can think, turn that on with --chat-template-kwargs."
            )
        self._warned_of_thoughts = True

    def _find(self, text: str) -> list[Range]:
        if not self._chat.has_template:
            return []
        if self._format.header is None:
            raise ForedraftError(self._format.rejection)
        return rendered_answers(self._format, text)

    def _user_header(self, text: str) -> bool:
        """Whether the text is a rendered conversation."""
        gaps = self._format.gaps if self._chat.has_template else None
        tags = re.findall(TAG, gaps[1]) if gaps else []
        return bool(tags) and tags[-1] in text


def _joined(messages: Sequence[Message], continues: bool) -> tuple[str, list[Range]]:
    """The turns' text, a turn on each line, and the answers' characters in it."""
    text = ""
    spans = []
    for message in messages:
        start = len(text)
        if text or continues:
            text += "\n"
        text += str(message["content"])
        if message["role"] == "assistant" and is_scored(message):
            spans.append((start, len(text)))
    return text, spans


def _masked(text: str, spans: Sequence[Range], tokenize: Callable[[str], list[int]]) -> Masked:
    """For tokens that have no offsets in the text. The text before each edge is tokenized."""
    tokens = tokenize(text)
    mask = [False] * len(tokens)
    for left, right in spans:
        pairs = zip(tokenize(text[:left]), tokens, strict=False)
        start = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        end = len(tokenize(text[:right]))
        mask[start:end] = [True] * len(mask[start:end])
    return Masked(tokens, mask)


def _overlaps(offsets: Sequence[Range], spans: Sequence[Range]) -> list[bool]:
    """For each token's range of characters, whether it overlaps one of the spans."""
    mask = []
    ahead = sorted(spans, reverse=True)
    for left, right in offsets:
        while ahead and ahead[-1][1] <= left:
            ahead.pop()
        mask.append(bool(ahead) and ahead[-1][0] < min(right, ahead[-1][1]))
    return mask
