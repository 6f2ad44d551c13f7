"""How one model spells its thoughts and its tool calls, found by rendering its chat template."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.call_formats import HARMONY, LLAMA, MARKED_FORMATS, PLAIN, Call, CallFormat
from foredraft.data.chat.call_reader import read_calls_at
from foredraft.data.chat.images import Message, as_parts
from foredraft.data.chat.template import Chat
from foredraft.data.chat.tool_calls import arguments_of, read_calls
from foredraft.data.chat.turn_format import ThoughtSyntax, TurnFormat, after_mark, mark

# Where a prompt leaves the model: free to open a thought, inside one, or in its answer.
ReplyStart = Literal["free", "thought", "answer"]

_PROBE = Call("foredraftprobe", {"word": "x"})
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE.name,
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"word": {"type": "string"}}},
    },
}
_TAIL_TOKENS = 32  # of a prompt, which hold any tag that it ends with

# In Harmony, a reply is several messages, each with a header that names its channel.
_HARMONY_THOUGHT = ThoughtSyntax("<|channel|>analysis<|message|>", "<|end|>")
_HARMONY_NEXT_MESSAGE = "<|start|>assistant"
_HARMONY_ANSWER = "<|channel|>final<|message|>"
_HARMONY_HEADERS = (
    _HARMONY_NEXT_MESSAGE,
    _HARMONY_ANSWER,
    "<|channel|>final <|constrain|>json<|message|>",
    "<|channel|>commentary<|message|>",
    "<|end|>",
)

_INSTRUCTIONS = """\
You can call these functions:
{definitions}

To call a function, reply in exactly this form, and write nothing else:
{example}
Its result comes in the next message. If no function is needed, answer in plain text."""


class ReplySyntax:
    """The markup of one model's replies, and how its prompts are given tools."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        turns = TurnFormat(chat, {})
        own_format = _own_call_format(chat, turns)
        self._shows_tools = _renders_definitions(chat)
        if own_format and not self._shows_tools and own_format.arguments != "json":
            own_format = None  # only JSON arguments can be taught by an example
        self.calls = own_format or PLAIN

        self.thought = _thought_tags(chat, turns)
        self.after_thought = ""  # what the model writes between a thought and the rest
        self.before_answer = ""  # and before an answer that is no call
        self.headers: tuple[str, ...] = ()  # text that belongs to no field of the message
        if self.calls is HARMONY:
            self.thought = _HARMONY_THOUGHT
            self.after_thought = _HARMONY_NEXT_MESSAGE
            self.before_answer = _HARMONY_ANSWER
            self.headers = _HARMONY_HEADERS

    @property
    def has_own_parser(self) -> bool:
        """Whether the tokenizer's response template knows a syntax that we do not."""
        return self.calls is PLAIN and self.chat.response_template is not None

    @property
    def description(self) -> str:
        """One sentence for the user on how tools work with this model."""
        if self.has_own_parser:
            return (
                "Tool calls are parsed by the tokenizer's response template, and use a plain JSON "
                "convention where a grammar enforces them."
            )
        if self.calls is PLAIN:
            return (
                "Tool calls use a plain JSON convention, since the template has none that we know."
            )
        return f"Tool calls use the template's own format: {self.calls.name}."

    @property
    def own_tags(self) -> str:
        """Text with the special tokens that the model writes within a turn, and that open none."""
        if self.calls is HARMONY:
            return ""
        return " ".join([*(self.thought or ()), self.calls.spelling])

    def start_after(self, prompt: Sequence[int], continued: Any = None) -> ReplyStart:
        """`continued` is the content of a last message that the reply is to go on with."""
        if self.thought is None:
            return "answer"
        opening, closing = self.thought
        if continued is not None:
            is_open = isinstance(continued, str) and opening in continued.rpartition(closing)[2]
            return "thought" if is_open else "answer"
        tail = self.chat.spell(prompt[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(opening):
            return "thought"
        return "answer" if tail.endswith(closing) else "free"

    def with_tools(
        self, messages: Sequence[Message], definitions: list[dict[str, Any]]
    ) -> tuple[list[Message], list[dict[str, Any]] | None]:
        """The messages and the tools to render. What the template would drop becomes text."""
        if self.calls is PLAIN:
            messages = _calls_as_text(messages)
        elif self._shows_tools:
            return list(messages), definitions or None
        if not definitions:
            return list(messages), None
        functions = (
            json.dumps(each.get("function", each), ensure_ascii=False) for each in definitions
        )
        example = self.calls.spell([Call("function_name", {"parameter": "value"})])
        instructions = _INSTRUCTIONS.format(definitions="\n".join(functions), example=example)
        first, *rest = messages
        if first["role"] == "system":
            return [_joined(first, {"content": instructions}), *rest], None
        if self.chat.takes_system({}) or first["role"] != "user":
            return [{"role": "system", "content": instructions}, *messages], None
        return [_joined({"role": "user", "content": instructions}, first), *rest], None


def _renders_definitions(chat: Chat) -> bool:
    with suppress(ForedraftError):
        return _PROBE.name in chat.render("q", {"tools": [_PROBE_TOOL]})
    return False


def _own_call_format(chat: Chat, turns: TurnFormat) -> CallFormat | None:
    """The format that reads back a call as the template renders it."""
    call = {"id": "call00001", "type": "function", "function": _PROBE._asdict()}
    answer: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
    messages = [{"role": "user", "content": mark(0)}, answer]
    try:
        rendered = chat.render(messages, {"tools": [_PROBE_TOOL]}, generating=False)
    except ForedraftError:
        return None
    text = after_mark(rendered, 0)
    for call_format in MARKED_FORMATS:
        for trigger in call_format.triggers:
            _, found, rest = text.partition(trigger)
            read = read_calls_at(found + rest, call_format, {})
            if read and read[0] == [_PROBE]:
                return call_format
    if turns.gaps and text.startswith(turns.gaps[0] + LLAMA.spell([_PROBE])):
        return LLAMA
    return None


def _thought_tags(chat: Chat, turns: TurnFormat) -> ThoughtSyntax | None:
    """The tags without their white space. None if the model does not think."""
    if turns.gaps is None or turns.thought is None:  # with no gaps, nothing could be rendered
        return None
    opening, closing = (tag.strip() for tag in turns.thought)
    if closing in chat.template_source({}) or chat.token_id(closing) is not None:
        return ThoughtSyntax(opening, closing)
    return None


def _calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """Calls in the plain convention, and their results as the user's turn."""
    names = {}  # by the call's id
    turns: list[list[Message]] = []  # the messages that make up each
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if message.get("tool_calls"):
            calls = []
            for call in read_calls(message["tool_calls"]):
                name = str(call["function"]["name"])
                names[str(call.get("id"))] = name
                calls.append(Call(name, dict(arguments_of(call) or {})))
            said = {key: value for key, value in message.items() if key != "tool_calls"}
            message = _joined(said, {"content": PLAIN.spell(calls)})
        elif is_result:
            name = names.get(str(message.get("tool_call_id"))) or message.get("name", "the call")
            message = _joined({"role": "user", "content": f"Result of {name}:"}, message, gap="\n")
        # Many templates insist that roles alternate.
        if turns and message["role"] == turns[-1][0]["role"] and (is_result or follows_result):
            turns[-1].append(message)
        else:
            turns.append([message])
        follows_result = is_result
    return [_joined(*turn) if len(turn) > 1 else turn[0] for turn in turns]


def _joined(first: Message, *later: Message, gap: str = "\n\n") -> Message:
    """The first message, with the content of the later ones after its own."""
    contents = [each["content"] for each in (first, *later) if each.get("content")]
    if all(isinstance(content, str) for content in contents):
        return {**first, "content": gap.join(contents)}
    spaced = [{"content": piece} for content in contents for piece in (gap, content)][1:]
    return {**first, "content": [part for each in as_parts(spaced) for part in each["content"]]}
