"""HTTP responses: JSON, server-sent events, and noticing that the client has left."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

_T = TypeVar("_T")


def json_response(value: Any, status: int = 200) -> Response:
    """ASCII, unlike `JSONResponse`, since a message may quote text that is invalid Unicode."""
    return Response(json.dumps(value), status, media_type="application/json")


class EventStream(StreamingResponse):
    """Sends each value as a server-sent event.

    It notices a client that leaves even while nothing is being sent, as when its request is still
    queued. `on_close` is called however the response ends.
    """

    def __init__(
        self, values: AsyncIterator[Any], on_close: Callable[[], None], named: bool = False
    ) -> None:
        """Events are `named` by their type in the Responses API. Others end with `[DONE]`."""
        events = _named_events(values) if named else _events(values)
        super().__init__(
            events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )
        self._on_close = on_close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(OSError):  # the connection broke during a write
                await unless_disconnected(self.stream_response(send), receive)
        finally:
            self._on_close()


async def unless_disconnected(work: Awaitable[_T], receive: Receive) -> _T | None:
    """The result of `work`. If the client disconnects first, it is cancelled and this is None."""
    working = asyncio.ensure_future(work)
    watching = asyncio.ensure_future(_wait_for_disconnect(receive))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        watching.cancel()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _named_events(values: AsyncIterator[Any]) -> AsyncIterator[str]:
    async for value in values:
        yield f"event: {value['type']}\ndata: {json.dumps(value)}\n\n"


async def _events(values: AsyncIterator[Any]) -> AsyncIterator[str]:
    async for value in values:
        yield f"data: {json.dumps(value)}\n\n"
    yield "data: [DONE]\n\n"
