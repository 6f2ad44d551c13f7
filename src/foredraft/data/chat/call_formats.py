"""How each family of models spells a tool call. One entry serves the parser and the grammar."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

NAME = "{name}"  # stands for the function's name in a format's `head`
GEMMA_QUOTE = '<|"|>'
SPACE = r"[ \n]{0,8}"  # bounded, since a grammar uses it too


class Call(NamedTuple):
    """A tool call that the model wrote."""

    name: str
    arguments: dict[str, Any]


class ArgumentTags(NamedTuple):
    """What surrounds each argument in a format that has no JSON object for them."""

    before_key: str
    before_value: str
    after_value: str


@dataclass(frozen=True)
class CallFormat:
    """A reply's calls are `marker lead CALL (separator CALL)* closing`.

    Each CALL is `head ARGUMENTS tail`. That is the exact spelling, which a grammar enforces. The
    parser is more lenient, and has regular expressions for what comes before and after ARGUMENTS.
    """

    name: str
    marker: str  # empty if a call is bare JSON, or if it opens a message of its own
    head: str
    tail: str
    separator: str | None  # None if a reply can have only one call
    # Without a group "name", a JSON object follows that holds the name too, or a list of them.
    start_pattern: str
    end_pattern: str = ""
    arguments: ArgumentTags | Literal["json", "gemma"] = "json"
    lead: str = ""
    closing: str = ""
    other_triggers: tuple[str, ...] = ()  # besides the marker, a call may start with these
    trailers: tuple[str, ...] = ()  # text after a call that belongs to no field
    end_token: str = ""  # ends a reply with calls, though a model's config may not say so

    @property
    def triggers(self) -> tuple[str, ...]:
        """The texts at which a call starts. None of them marks a call that is bare JSON."""
        return (self.marker, *self.other_triggers) if self.marker else self.other_triggers

    @property
    def is_bare(self) -> bool:
        """Whether a call is told from an answer only by its JSON, which must open the reply."""
        return not self.triggers

    @property
    def spelling(self) -> str:
        """All the fixed text of calls, in which to look for special tokens."""
        texts = [*self.triggers, self.head, self.tail, self.closing, self.start_pattern]
        if isinstance(self.arguments, ArgumentTags):
            texts += self.arguments
        if self.arguments == "gemma":
            texts.append(GEMMA_QUOTE)
        return " ".join(texts).replace("\\", "")

    def bare_call_pattern(self, names: Iterable[str]) -> str:
        """How a bare call to one of these functions begins, up to its name's closing quote."""
        any_name = "|".join(re.escape(name) for name in names)
        kind = rf'("type":{SPACE}"function",{SPACE})?'
        return rf'{self.start_pattern}\{{{SPACE}{kind}"name":{SPACE}"({any_name})"'

    def spell(self, calls: Sequence[Call]) -> str:
        """The text of calls, in a format whose arguments are JSON."""
        assert self.arguments == "json"
        spelled = [
            self.head.replace(NAME, name) + json.dumps(arguments, ensure_ascii=False) + self.tail
            for name, arguments in calls
        ]
        return self.marker + self.lead + (self.separator or "\n").join(spelled) + self.closing


# For a model whose template has no tools. A system message teaches it.
PLAIN = CallFormat(
    name="plain JSON",
    marker="",
    head='{"name": "{name}", "arguments": ',
    tail="}",
    separator=None,  # a small model that may go on repeats its call
    start_pattern=rf"(```(json)?{SPACE})?",
    trailers=("```json", "```"),
)
LLAMA = CallFormat(
    name="Llama",
    marker="",
    head='{"name": "{name}", "parameters": ',
    tail="}",
    separator=None,
    start_pattern=r"(<\|python_tag\|>)?",
    trailers=(";",),
    end_token="<|eom_id|>",
)
HARMONY = CallFormat(
    name="Harmony (gpt-oss)",
    marker="",
    head="<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
    tail="",
    separator=None,
    # The recipient may come before the channel or after it.
    start_pattern=r"(<\|channel\|>\w+ )?to=functions\.(?P<name>[^\s<]+)[^{]{0,64}?<\|message\|>",
    other_triggers=("<|channel|>commentary to=", "<|channel|>analysis to=", "to=functions."),
    end_token="<|call|>",
)

_DEEPSEEK_CALLS, _DEEPSEEK_CALLS_END, _DEEPSEEK_CALL, _DEEPSEEK_CALL_END, _DEEPSEEK_SEPARATOR = (
    "<\uff5ctool\u2581" + words.replace(" ", "\u2581") + "\uff5c>"
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)

# Those whose calls start with a marker, or with one of a few texts.
MARKED_FORMATS = (
    CallFormat(
        name="Hermes (Qwen)",
        marker="<tool_call>",
        head='\n{"name": "{name}", "arguments": ',
        tail="}\n</tool_call>",
        separator="\n<tool_call>",
        start_pattern=r"<tool_call>",
        end_pattern=r"</tool_call>",
    ),
    CallFormat(
        name="Qwen XML",
        marker="<tool_call>",
        head="\n<function={name}>\n",
        arguments=ArgumentTags("<parameter=", ">\n", "\n</parameter>\n"),
        tail="</function>\n</tool_call>",
        separator="\n<tool_call>",
        start_pattern=r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        end_pattern=r"</function>\s*</tool_call>",
    ),
    CallFormat(
        name="GLM",
        marker="<tool_call>",
        head="{name}\n",
        arguments=ArgumentTags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        tail="</tool_call>",
        separator="\n<tool_call>",
        start_pattern=r"<tool_call>(?P<name>[^\s<{]+)",
        end_pattern=r"</tool_call>",
        end_token="<|observation|>",
    ),
    CallFormat(
        name="Gemma 4",
        marker="<|tool_call>",
        head="call:{name}",
        arguments="gemma",
        tail="<tool_call|>",
        separator="<|tool_call>",
        start_pattern=r"<\|tool_call>call:(?P<name>[^\s<{]+)",
        end_pattern=r"<tool_call\|>",
        end_token="<|tool_response>",
    ),
    CallFormat(
        name="Mistral",
        marker="[TOOL_CALLS]",
        head="{name}[ARGS]",
        tail="",
        separator="[TOOL_CALLS]",
        start_pattern=r"\[TOOL_CALLS\](?P<name>[^\s\[]+)(\[CALL_ID\]\w*)?\[ARGS\]",
    ),
    CallFormat(
        name="Mistral's list",
        marker="[TOOL_CALLS]",
        lead="[",
        head='{"name": "{name}", "arguments": ',
        tail="}",
        separator=", ",
        closing="]",
        start_pattern=r"\[TOOL_CALLS\]",
    ),
    CallFormat(
        name="DeepSeek V3",
        marker=_DEEPSEEK_CALLS,
        head=f"{_DEEPSEEK_CALL}function{_DEEPSEEK_SEPARATOR}{NAME}\n```json\n",
        tail=f"\n```{_DEEPSEEK_CALL_END}",
        separator="\n",
        closing=_DEEPSEEK_CALLS_END,
        start_pattern=(
            rf"({_DEEPSEEK_CALLS}\s*)?{_DEEPSEEK_CALL}function{_DEEPSEEK_SEPARATOR}"
            r"(?P<name>[^\s{]+)\s*```json"
        ),
        end_pattern=rf"```\s*{_DEEPSEEK_CALL_END}",
        other_triggers=(_DEEPSEEK_CALL,),
        trailers=(_DEEPSEEK_CALLS_END,),
    ),
    CallFormat(
        name="DeepSeek V3.1",
        marker=_DEEPSEEK_CALLS,
        head=f"{_DEEPSEEK_CALL}{NAME}{_DEEPSEEK_SEPARATOR}",
        tail=_DEEPSEEK_CALL_END,
        separator="",
        closing=_DEEPSEEK_CALLS_END,
        start_pattern=(
            rf"({_DEEPSEEK_CALLS}\s*)?{_DEEPSEEK_CALL}(?P<name>[^\s<]+){_DEEPSEEK_SEPARATOR}"
        ),
        end_pattern=_DEEPSEEK_CALL_END,
        other_triggers=(_DEEPSEEK_CALL,),
        trailers=(_DEEPSEEK_CALLS_END,),
    ),
    HARMONY,
)
