"""Tool calls and tool definitions, from each API's spelling to OpenAI's, which templates read."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from foredraft.data.chat.images import Message
from foredraft.data.schema import check_depth, is_list_of, unpack

_ARGUMENTS: tuple[str, ...] = ("arguments", "args", "parameters", "params", "input", "kwargs")
_ARGUMENTS += tuple(f"tool_{name}" for name in _ARGUMENTS)
_NAMES = ("name", "toolName", "toolname", "tool_name")
_IDS = ("call_id", "toolCallId", "toolcallid", "toolUseId", "tool_call_id", "id")
# Some data sets spell a call in the answer's text: as Hermes, Glaive, Mistral or Llama does.
_TAGS = ("<tool_call>", "<functioncall>", "[TOOL_CALLS]", "<|python_tag|>", "<function=")
_TAGGED = re.compile(
    r"(?:<tool_call>|<functioncall>|\[TOOL_CALLS\]|<\|python_tag\|>|<function=(?P<name>[\w.-]+)>)"
    r"\s*(?P<call>[\[{].*?)"
    r"(?:</tool_call>|</functioncall>|</function>|<\|endoftext\|>|<\|eom_id\|>|\Z)",
    re.DOTALL,
)
_QUOTED_ARGUMENTS = re.compile(r"""("arguments":\s*)'(.*)'(\s*\}\s*)\Z""", re.DOTALL)


def read_calls(given: Any) -> list[dict[str, Any]]:
    """One call or a list of them, perhaps as text. The arguments stay as they are given."""
    given = unpack(given)
    return [_read_call(unpack(call)) for call in (given if isinstance(given, list) else [given])]


def _read_call(call: Any) -> dict[str, Any]:
    if not isinstance(call, Mapping):
        raise ValueError(f"has a tool call that is no JSON object ({call!r:.60}); mend it")
    function = unpack(call.get("function"))
    if isinstance(function, Mapping) and function.keys() >= {"name", "arguments"}:
        return {**call, "function": function}
    described = function if isinstance(function, Mapping) else call
    name = _first(described, _NAMES) or described.get("name", function)
    if not isinstance(name, str):
        raise ValueError(f"has a tool call with no name ({call!r:.60}); mend it")
    arguments = _first(described, _ARGUMENTS) or _first(call, _ARGUMENTS) or {}
    unread = [key for key, value in described.items() if value and isinstance(value, Mapping)]
    if not arguments and unread:
        raise ValueError(f"has a tool call with {unread[0]!r:.40} and no arguments; rename that")
    read = {"type": "function", "function": {"name": name, "arguments": arguments}}
    if call_id := _first(call, _IDS):
        read["id"] = call_id
    return read


def _first(fields: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((fields[name] for name in names if fields.get(name)), None)


def arguments_of(call: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """A call's arguments as an object. None if they are broken, as when a log cuts them off."""
    arguments = call.get("function", call).get("arguments") or {}
    if isinstance(arguments, str) and arguments.startswith('"'):  # encoded twice
        arguments = next(iter(unpack(f"[{arguments}]")))
    arguments = unpack(arguments)
    check_depth(arguments, "a tool call")
    return arguments if isinstance(arguments, Mapping) else None


def with_arguments(message: Message, as_object: bool) -> Message:
    """A copy whose calls have their arguments as an object, or as JSON. Broken ones stay as is."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in read_calls(message["tool_calls"]):
        given = call["function"]["arguments"]
        arguments: Any = arguments_of(call)
        if arguments is None:
            arguments = given
        elif not as_object:
            keeps_its_text = isinstance(given, str) and given.startswith("{")
            arguments = given if keeps_its_text else json.dumps(arguments, ensure_ascii=False)
        function = {**call["function"], "arguments": arguments}
        calls.append({"type": "function", **call, "function": function})
    return {**message, "tool_calls": calls}


def with_tagged_calls(messages: Sequence[Message]) -> list[Message]:
    """A copy in which calls that an answer spells as text are calls.

    Where the prompt itself asks for those tags, they are what any model would write, and stay.
    """
    prompts = "".join(str(m["content"]) for m in messages if m["role"] != "assistant")
    if any(tag in prompts for tag in _TAGS):
        return list(messages)
    return [_untagged(m) if m["role"] == "assistant" else m for m in messages]


def _untagged(answer: Message) -> Message:
    content = answer["content"]
    if not isinstance(content, str) or answer.get("tool_calls"):
        return answer
    thought, closing, text = content.rpartition("</think>")  # a thought may speak of a call
    calls = []
    for found in _TAGGED.finditer(text):
        spelled = _QUOTED_ARGUMENTS.sub(r"\1\2\3", found["call"].strip())
        calls += read_calls(
            {"name": found["name"], "arguments": spelled} if found["name"] else spelled
        )
    if not calls:
        return answer
    content = thought + closing + _TAGGED.sub("", text)
    return {**answer, "content": content.strip(), "tool_calls": calls}


def read_tools(given: Any) -> list[dict[str, Any]] | None:
    """The definitions of a record's tools. None if the value holds none."""
    given = unpack(given)
    tools = [unpack(tool) for tool in (given if isinstance(given, list) else [given])]
    return [_read_tool(tool) for tool in tools] if is_list_of(tools, dict) else None


def _read_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool or "name" not in tool:
        return tool
    function = {name: value for name, value in tool.items() if name != "type"}
    if "input_schema" in function:  # Anthropic's
        function["parameters"] = function.pop("input_schema")
    return {"type": "function", "function": function}
