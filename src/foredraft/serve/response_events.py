"""A chat reply in the formats of /v1/responses: output items, and the events that build them."""

import copy
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple

from foredraft.serve.protocol import Json
from foredraft.serve.responses_api import ResponsesBody

_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("temperature", "text", "tool_choice", "tools", "top_p", "truncation"),
}
# This API has a fixed list of codes. These are by the type of a chat's error.
_ERROR_CODES = {
    "invalid_request_error": "invalid_prompt",
    "rate_limit_error": "rate_limit_exceeded",
}


class _TextKind(NamedTuple):
    """How one field of a chat's message appears here."""

    id_prefix: str
    item: Json
    part: Json
    event_fields: Json


_TEXT_KINDS = {
    "reasoning_content": _TextKind(
        "rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {}
    ),
    "content": _TextKind(
        "msg",
        {"type": "message", "role": "assistant"},
        {"type": "output_text", "annotations": [], "logprobs": []},
        {"logprobs": []},
    ),
}


class ResponseEvents:
    """One response. Read either `events` or `whole`."""

    def __init__(self, body: ResponsesBody, model_name: str, is_stored: bool = False) -> None:
        self.id = _new_id("resp")
        self._output: list[Json] = []
        self._response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            "store": is_stored,
            **body.model_dump(include=_ECHOED, by_alias=True),
        }
        self._open_field: str | None = None  # whose item is the last, and may get more text
        self._is_cut_short = False
        self._num_events = 0

    def whole(self, reply: Json) -> Json:
        (choice,) = reply["choices"]
        self._is_cut_short = choice["finish_reason"] == "length"
        *_, last_event = *self._add(choice["message"]), *self._finish(reply)
        return dict(last_event["response"])

    async def events(self, chunks: AsyncIterator[Json]) -> AsyncIterator[Json]:
        """`chunks` are a streamed chat's, whose last has the usage or an error."""
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)
        async for chunk in chunks:
            if "error" in chunk:
                code = _ERROR_CODES.get(chunk["error"]["type"], "server_error")
                error = {"code": code, "message": chunk["error"]["message"]}
                self._response |= {"status": "failed", "error": error}
                events = iter([self._event("failed", response=self._response)])
            elif chunk["choices"]:
                (choice,) = chunk["choices"]
                self._is_cut_short = choice["finish_reason"] == "length"
                events = self._add(choice["delta"])
            else:
                events = self._finish(chunk)
            for event in events:
                yield event

    def _add(self, delta: Json) -> Iterator[Json]:
        for field in _TEXT_KINDS:
            if delta.get(field):
                yield from self._add_text(field, delta[field])
        for call in delta.get("tool_calls", ()):
            yield from self._add_call(call)

    def _add_text(self, field: str, text: str) -> Iterator[Json]:
        kind = _TEXT_KINDS[field]
        if self._open_field != field:
            yield from self._close_text()
            yield self._open_item(kind.id_prefix, kind.item | {"content": []})
            part = kind.part | {"text": ""}
            self._output[-1]["content"].append(part)
            self._open_field = field
            yield self._item_event("content_part.added", content_index=0, part=part)
        (part,) = self._output[-1]["content"]
        part["text"] += text
        name = f"{part['type']}.delta"
        yield self._item_event(name, content_index=0, delta=text, **kind.event_fields)

    def _close_text(self, status: str = "completed") -> Iterator[Json]:
        if self._open_field is None:
            return
        more = _TEXT_KINDS[self._open_field].event_fields
        self._open_field = None
        (part,) = self._output[-1]["content"]
        yield self._item_event(f"{part['type']}.done", content_index=0, text=part["text"], **more)
        yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._close_item(status)

    def _add_call(self, call: Json) -> Iterator[Json]:
        yield from self._close_text()
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        item = {"type": "function_call", "call_id": call["id"], "name": name, "arguments": ""}
        yield self._open_item("fc", item)
        self._output[-1]["arguments"] = arguments
        yield self._item_event("function_call_arguments.delta", delta=arguments)
        yield self._item_event("function_call_arguments.done", name=name, arguments=arguments)
        yield self._close_item("completed")

    def _finish(self, reply: Json) -> Iterator[Json]:
        status = "incomplete" if self._is_cut_short else "completed"
        if not self._output:  # clients look for a message
            yield from self._add_text("content", "")
        yield from self._close_text(status)
        usage = reply["usage"]
        self._response["status"] = status
        self._response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {
                "reasoning_tokens": usage["completion_tokens_details"]["reasoning_tokens"]
            },
            "total_tokens": usage["total_tokens"],
        }
        if self._is_cut_short:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        if reply.get("lossy"):
            self._response["lossy"] = True
        yield self._event(status, response=self._response)

    def _open_item(self, id_prefix: str, fields: Json) -> Json:
        item = {"id": _new_id(id_prefix), "status": "in_progress", **fields}
        self._output.append(item)
        return self._event("output_item.added", output_index=len(self._output) - 1, item=item)

    def _close_item(self, status: str) -> Json:
        item = self._output[-1]
        item["status"] = status
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        item_id = self._output[-1]["id"]
        return self._event(name, item_id=item_id, output_index=len(self._output) - 1, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        """It has copies, since the response and its items go on changing."""
        self._num_events += 1
        header = {"type": f"response.{name}", "sequence_number": self._num_events - 1}
        return header | copy.deepcopy(fields)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
