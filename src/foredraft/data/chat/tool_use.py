"""The tools that a request offers, and which of them the model may or must call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from foredraft.core.errors import ForedraftError
from foredraft.data.grammar.schemas import Schema

# OpenAI's characters, and those that MCP servers add. No format of calls gives them a meaning.
_NAME = re.compile(r"[\w.:/-]{1,128}")


class Function(NamedTuple):
    """A function that the model may call."""

    parameters: Schema
    strict: bool  # whether its arguments must fit `parameters`, even if it need not be called


@dataclass(frozen=True)
class ToolUse:
    """OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`, checked."""

    definitions: list[dict[str, Any]]  # what the model is shown
    functions: dict[str, Function]  # those of them that it may call, by name
    required: bool  # whether it must call one
    parallel: bool  # whether it may call several
    is_narrowed: bool  # whether some definition is not among `functions`

    @classmethod
    def read(cls, tools: Sequence[Any], choice: Any, parallel: bool) -> Self | None:
        """None if nothing may be called. `choice` may also be a function's bare name."""
        definitions = [_definition(tool) for tool in tools]
        offered = {
            each["name"]: Function(each["parameters"], bool(each.get("strict")))
            for each in (definition["function"] for definition in definitions)
        }
        mode, names = _read_choice(choice)
        if mode == "none" or (mode == "auto" and not offered):
            return None
        if not offered:
            raise ForedraftError(
                "--tool-choice asks for a call, but there are no --tools; add some"
            )
        for name in names:
            if name not in offered:
                raise ForedraftError(
                    f"--tool-choice names {name!r:.80}, which is not among the tools; correct it"
                )
        return cls(
            definitions=definitions,
            functions={name: offered[name] for name in names or offered},
            required=mode != "auto",
            parallel=parallel and mode != "named",
            is_narrowed=bool(names) and set(names) != offered.keys(),
        )


def _definition(tool: Any) -> dict[str, Any]:
    """The tool with every field that templates read."""
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
        raise ForedraftError(
            'tool calls need functions; give each tool as {"type": "function", "function": {...}}'
        )
    name = function.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ForedraftError(
            f"a tool cannot be named {name!r:.80}; use up to 128 letters, digits and _-.:/"
        )
    complete = {key: value for key, value in function.items() if value is not None}
    complete.setdefault("description", "")
    if not complete.get("parameters"):
        complete["parameters"] = {"type": "object", "properties": {}}
    if not isinstance(complete["parameters"], dict):
        raise ForedraftError(
            f"the parameters of the tool {name} are no JSON Schema; give an object"
        )
    return {"type": "function", "function": complete}


def _read_choice(choice: Any) -> tuple[str, list[str]]:
    """One of none, auto, required and named, and the names that the choice is limited to."""
    match choice:
        case "none" | "auto" | "required":
            return choice, []
        case str(name) | {"type": "function", "function": {"name": str(name)}}:
            return "named", [name]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}} if tools:
            return mode, [_definition(tool)["function"]["name"] for tool in tools]
    raise ForedraftError(
        f"--tool-choice cannot be {choice!r:.80}; give auto, none, required or a function"
    )
