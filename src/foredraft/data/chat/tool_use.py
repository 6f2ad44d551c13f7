"""The tools that a request offers, and which of them the model may or must call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.tool_calls import read_tools
from foredraft.data.grammar.schemas import Schema

# A name that each format of calls can spell as it is, with no character that means something there.
_NAME = re.compile(r'(?!\s)[^"\\<>{}\[\]\x00-\x1f]{1,128}(?<!\s)')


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
    flaw: str | None = None  # why no grammar can be written: a tool that can only be shown

    @classmethod
    def read(cls, tools: Sequence[Any], choice: Any, parallel: bool) -> Self | None:
        """None if nothing may be called. `choice` may also be a function's bare name."""
        mode, names = _read_choice(choice)
        if mode == "none" or (mode == "auto" and not tools):
            return None
        definitions = []
        offered = {}
        flaw = None
        for tool in tools:
            try:
                definitions.append(_definition(tool))
            except ForedraftError as error:
                if mode != "auto" or names:
                    raise
                definitions.append(tool)  # the template may know what to make of it
                flaw = flaw or str(error)
                continue
            function = definitions[-1]["function"]
            offered[function["name"]] = Function(
                function["parameters"], bool(function.get("strict"))
            )
        if not tools:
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
            flaw=flaw,
        )


def _definition(tool: Any) -> dict[str, Any]:
    """The tool with every field that templates read."""
    if isinstance(tool, dict) and tool.get("type", "function") == "function":
        (tool,) = read_tools([tool]) or [tool]  # it may be a bare function
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
        raise ForedraftError(
            'tool calls need functions; give each tool as {"type": "function", "function": {...}}'
        )
    name = function.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ForedraftError(
            f"a tool cannot be named {name!r:.80}; use up to 128 characters, with no quotes "
            "or brackets"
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
