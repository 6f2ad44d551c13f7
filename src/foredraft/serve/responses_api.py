"""A request to /v1/responses, as the chat request that it stands for. It has no state."""

import itertools
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

from foredraft.data.chat.messages import text_of
from foredraft.serve import limits
from foredraft.serve.errors import ApiError
from foredraft.serve.protocol import ChatBody, Hinted, Json, NamedSchema, Strict, Tools

_SAME = {
    *("model", "temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "seed", "stop", "ignore_eos", "parallel_tool_calls", "stream"),
    *("chat_template_kwargs", "structured_outputs", "store"),
}
_STATELESS = "this server keeps no conversation state; send the whole conversation as input"


class _Format(NamedSchema):
    """The `format` of a body's `text`."""

    type: Literal["text", "json_object", "json_schema"]


class _Text(Strict):
    """A body's `text`."""

    format: _Format | None = None
    verbosity: str | None = None  # a hint


class _Reasoning(Strict):
    """A body's `reasoning`. The thought is returned whole, so the rest are hints."""

    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None


class ResponsesBody(Hinted):
    """A request to /v1/responses. `ChatBody` checks the fields that it has too."""

    input: str | Annotated[list[Json], Field(max_length=limits.MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: StrictInt | None = Field(None, ge=1)
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    tools: Tools = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: Literal[0] = 0
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    previous_response_id: Any = None
    conversation: Any = None
    # Hints
    include: list[str] = Field(default_factory=list, fail_fast=True)
    stream_options: Json | None = None
    # vLLM's additions
    top_k: Any = None
    min_p: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = None
    seed: Any = None
    stop: Any = None
    ignore_eos: Any = None
    chat_template_kwargs: Any = None
    structured_outputs: Any = None

    def as_chat(self) -> ChatBody:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name) is not None:
                raise ApiError(400, _STATELESS, name)
        fields = self.model_dump(include=_SAME)
        fields["messages"] = self._messages()
        fields["max_completion_tokens"] = self.max_output_tokens
        fields["stream_options"] = {"include_usage": True}
        fields["tool_choice"] = _chat_choice(self.tool_choice)
        if self.tools:
            fields["tools"] = [_chat_tool(tool) for tool in self.tools]
        if self.reasoning:
            fields["reasoning_effort"] = self.reasoning.effort
        if self.text and self.text.format:
            named = {"schema": self.text.format.schema_}
            fields["response_format"] = {"type": self.text.format.type, "json_schema": named}
        return ChatBody.read(fields)

    def _messages(self) -> list[Json]:
        items = self.input
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if self.instructions:
            items = [{"role": "system", "content": self.instructions}, *items]
        messages: list[Json] = []
        for item in items:
            _add_item(messages, item)
        return _with_system_texts_joined(messages)


def _with_system_texts_joined(messages: list[Json]) -> list[Json]:
    """Many templates take only one system message."""

    def is_system_text(message: Json) -> bool:
        return message["role"] == "system" and bool(text_of(message["content"]))

    joined: list[Json] = []
    for are_system_texts, run in itertools.groupby(messages, is_system_text):
        if are_system_texts:
            text = "\n\n".join(str(text_of(message["content"])) for message in run)
            joined.append({"role": "system", "content": text})
        else:
            joined += run
    return joined


def _add_item(messages: list[Json], item: Json) -> None:
    """One turn of the assistant is several items: its thought, its text and each of its calls."""
    last = messages[-1] if messages else {}
    kind = item.get("type", "message")
    if kind == "function_call_output":
        content = _chat_content(item.get("output"))
        messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
    elif kind == "reasoning":
        thought = text_of(_chat_content(item.get("content") or item.get("summary")))
        if thought:
            messages.append({"role": "assistant", "reasoning_content": thought})
    elif kind == "function_call":
        if last.get("role") != "assistant":
            last = {"role": "assistant"}
            messages.append(last)
        function = {"name": item.get("name"), "arguments": item.get("arguments", "{}")}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        last.setdefault("tool_calls", []).append(call)
    elif kind == "message":
        role = "system" if item.get("role") == "developer" else item.get("role")
        messages.append({"role": role, "content": _chat_content(item.get("content"))})
    elif kind == "item_reference":
        raise ApiError(400, _STATELESS, "input")
    else:
        raise ApiError(400, f"an item of type {kind!r:.60} is not supported; leave it out", "input")


def _chat_content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        match part:
            case {"type": "input_image"}:
                parts.append({"type": "image_url", "image_url": {"url": part.get("image_url")}})
            case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text"}:
                parts.append({"type": "text", "text": part.get("text", "")})
            case _:
                parts.append(part)
    return parts


def _chat_tool(tool: Any) -> Json:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        raise ApiError(400, "this server runs no tools of its own; give only functions", "tools")
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}


def _chat_choice(choice: str | Json) -> str | Json:
    match choice:
        case str():
            return choice
        case {"type": "allowed_tools", "mode": mode, "tools": [*tools]}:
            return {"allowed_tools": {"mode": mode, "tools": [_chat_tool(each) for each in tools]}}
    return _chat_tool(choice)
