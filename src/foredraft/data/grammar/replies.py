"""The grammar of a whole reply: an optional thought, and then an answer or tool calls."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from foredraft.data.chat.call_formats import NAME, PLAIN, SPACE, CallFormat
from foredraft.data.chat.reply_format import ReplyFormat
from foredraft.data.chat.reply_syntax import ReplySyntax
from foredraft.data.chat.tool_use import ToolUse
from foredraft.data.grammar.arguments import ArgumentGrammar
from foredraft.data.grammar.closing import prepared
from foredraft.data.grammar.lark import ANY_TEXT, LarkWriter, quoted, regex

USERS_GRAMMAR = "answer"  # the name by which the reply's grammar refers to one that a user wrote
_LINE_BREAKS = r"/\n{1,2}/?"  # around a thought


class AnswerFormat(NamedTuple):
    """What the answer must fit. The kinds are named as the options are."""

    kind: Literal["json_schema", "regex", "choice", "grammar"]
    value: Any


def enforces_calls(tools: ToolUse, syntax: ReplySyntax) -> bool:
    """Whether these tools need a grammar. If not, the model writes calls as it was trained to."""
    may_call_too_many = not tools.parallel and syntax.calls.separator is not None
    is_untrained = syntax.calls is PLAIN and not syntax.has_own_parser
    is_strict = any(function.strict for function in tools.functions.values())
    return tools.required or tools.is_narrowed or may_call_too_many or is_untrained or is_strict


def reply_grammar(lark: LarkWriter, answer: AnswerFormat | None, reply: ReplyFormat | None) -> str:
    """`reply` is None after a prompt that is no chat, where the answer is all there is."""
    if reply is None:
        assert answer
        return lark.grammar(_answer(lark, answer))
    syntax = reply.syntax
    tools = reply.tools
    before_answer = lark.markup(syntax.before_answer) if reply.start != "answer" else ""
    if tools and tools.required:
        body = _calls(lark, tools, syntax.calls)
    elif answer:
        body = f"{before_answer} {_answer(lark, answer)}"
        if tools:
            body = lark.one_of([body, _calls(lark, tools, syntax.calls)])
    else:
        assert tools
        body = _text_or_calls(lark, tools, syntax.calls, before_answer)

    if syntax.thought is None or reply.start == "answer":
        return lark.grammar(body)
    opening, closing = syntax.thought
    thought = f"{lark.text_through(closing)} {lark.markup(syntax.after_thought) or _LINE_BREAKS}"
    if reply.start == "free":
        space = "" if syntax.headers else _LINE_BREAKS
        thought = f"({space} {lark.markup(opening)} {thought})?"
    return lark.grammar(f"{thought} {body}")


def _answer(lark: LarkWriter, answer: AnswerFormat) -> str:
    if answer.kind == "json_schema":
        return lark.json(prepared(answer.value))
    if answer.kind == "regex":
        return regex(answer.value)
    if answer.kind == "choice":
        return lark.terminal(" | ".join(map(quoted, answer.value)))
    return f"@{USERS_GRAMMAR}"


def _calls(lark: LarkWriter, tools: ToolUse, call_format: CallFormat, marker: str = "") -> str:
    """Calls in their exact spelling. `marker` is an expression to take the marker's place."""
    call = lark.one_of(
        f"{lark.markup(call_format.head.replace(NAME, name))} "
        f"{ArgumentGrammar(lark, name, function).expression(call_format)} "
        f"{lark.markup(call_format.tail)}"
        for name, function in tools.functions.items()
    )
    symbols = [marker or lark.markup(call_format.marker), lark.markup(call_format.lead), call]
    if tools.parallel and call_format.separator is not None:
        symbols.append(f"({lark.markup(call_format.separator)} {call})*")
    return " ".join([*symbols, lark.markup(call_format.closing)])


def _text_or_calls(
    lark: LarkWriter, tools: ToolUse, call_format: CallFormat, before_answer: str
) -> str:
    """The model is free until it starts a call. What the parser takes for one is constrained."""
    if call_format.is_bare:
        return _text_or_bare_call(lark, tools, call_format)
    other_triggers = [each for each in call_format.other_triggers if not lark.is_special(each)]
    text = f"{before_answer} {_text_without(lark, other_triggers)}"
    marker = lark.text_through(call_format.marker) if call_format.marker else ""
    return lark.one_of([text, _calls(lark, tools, call_format, marker)])


def _text_without(lark: LarkWriter, texts: Sequence[str]) -> str:
    if not texts:
        return ANY_TEXT
    return lark.terminal(
        f"{ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(quoted, texts))}) {ANY_TEXT})"
    )


def _text_or_bare_call(lark: LarkWriter, tools: ToolUse, call_format: CallFormat) -> str:
    """A call is known only at its function's name, so all that led there must stay allowed."""
    any_call = r"\s*" + call_format.bare_call_pattern(tools.functions) + "(?s:.*)"
    text = lark.terminal(f"{ANY_TEXT} & ~{regex(any_call)}")
    key = call_format.head.rpartition(",")[2].strip()  # of the arguments, with its colon
    call = lark.one_of(
        f"{regex(SPACE + call_format.bare_call_pattern([name]) + f',{SPACE}{key} ')} "
        f"{ArgumentGrammar(lark, name, function).expression(call_format)} "
        f"{regex(SPACE + '[}]')}"
        for name, function in tools.functions.items()
    )
    if call_format is PLAIN:
        call += " " + regex(SPACE + "```") + "?"
    elif lark.is_special("<|python_tag|>"):
        call = f"{lark.markup('<|python_tag|>')}? {call}"
    return lark.one_of([text, call])
