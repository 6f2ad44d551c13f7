"""The HTTP routes."""

import asyncio
import hmac
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from foredraft.engine.config import DecodingConfig
from foredraft.engine.setup import Setup
from foredraft.serve.conversation_log import ConversationLog
from foredraft.serve.intake import make_requests
from foredraft.serve.metrics import Metrics
from foredraft.serve.protocol import ApiError, Body, ChatBody, CompletionBody
from foredraft.serve.replies import ChatChoice, Json, TextChoice, usage
from foredraft.serve.worker import ChoiceUpdate, Job, Worker

_GONE = 499  # the client has left, so nobody reads this


@dataclass
class Service:
    setup: Setup
    defaults: DecodingConfig
    worker: Worker
    metrics: Metrics
    name: str
    key: str | None
    max_body: int
    conversation_log: ConversationLog | None

    def app(self) -> FastAPI:
        app, started = FastAPI(openapi_url=None), int(time.time())
        keyed = [Depends(self._check_key)]
        for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, self._error)
        model = {"id": self.name, "object": "model", "created": started, "owned_by": "foredraft"}
        model["max_model_len"] = self.setup.context(self.defaults)

        @app.get("/health")
        async def health() -> JSONResponse:
            draining = self.worker.draining
            return JSONResponse(
                {"status": "draining" if draining else "ok"}, 503 if draining else 200
            )

        @app.get("/metrics", dependencies=keyed)
        async def metrics() -> Response:
            return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

        @app.get("/v1/models", dependencies=keyed)
        async def models() -> JSONResponse:
            return JSONResponse({"object": "list", "data": [model]})

        @app.get("/v1/models/{name:path}", dependencies=keyed)
        async def one_model(name: str) -> JSONResponse:
            self._check_model(name)
            return JSONResponse(model)

        @app.post("/v1/chat/completions", dependencies=keyed)
        async def chat(http: Request) -> Response:
            return await self._answer(ChatBody.read(await self._body(http)), http)

        @app.post("/v1/completions", dependencies=keyed)
        async def completions(http: Request) -> Response:
            return await self._answer(CompletionBody.read(await self._body(http)), http)

        return app

    async def _answer(self, body: Body, http: Request) -> Response:
        self._check_model(body.model)
        self.worker.check_room(1)
        chats, chat = isinstance(body, ChatBody), self.setup.chat
        arguments = body, self.setup, self.defaults, chat.response_template is not None
        rows, requests = await asyncio.to_thread(make_requests, *arguments)
        choices = [
            ChatChoice(request, chat, row.tools) if chats else TextChoice(request, chat)
            for row, request in zip(rows, requests, strict=True)
        ]
        inbox, events = asyncio.Queue[ChoiceUpdate | ApiError](), asyncio.get_running_loop()

        def post(news: ChoiceUpdate | ApiError) -> None:
            with suppress(RuntimeError):  # the server has stopped
                events.call_soon_threadsafe(inbox.put_nowait, news)

        async def pieces() -> AsyncIterator[Json]:
            left = len(requests)
            while left:
                if isinstance(news := await inbox.get(), ApiError):
                    raise news
                choice = choices[news.index]
                piece = choice.piece(news) if body.stream else choice.whole(news)
                left -= bool(news.finish_reason)
                if news.finish_reason and self.conversation_log:
                    answer = choice.message if isinstance(choice, ChatChoice) else None
                    self.conversation_log.add(rows[news.index], requests[news.index], answer)
                yield piece

        kind = "chat.completion" + ".chunk" * body.stream if chats else "text_completion"
        head: Json = {"id": f"{'chat' * chats}cmpl-{secrets.token_hex(12)}", "object": kind}
        head |= {"created": int(time.time()), "model": self.name}
        head |= {"lossy": True} if self.setup.lossy(self.defaults) else {}

        async def stream() -> AsyncIterator[str]:
            try:
                async for piece in pieces():
                    yield _event(head | {"choices": [piece]})
                if body.stream_options and body.stream_options.include_usage:
                    yield _event(head | {"choices": [], "usage": usage(requests, body.n)})
            except ApiError as error:
                yield _event(error.body)
            yield "data: [DONE]\n\n"

        async def whole() -> Response:
            done = sorted([piece async for piece in pieces()], key=lambda piece: piece["index"])
            return _json(head | {"choices": done, "usage": usage(requests, body.n)})

        self.worker.submit(job := Job(requests, post, body.stream))
        if body.stream:
            return _Stream(stream(), lambda: self.worker.cancel(job))
        try:
            return await _unless_gone(whole(), http.receive) or Response(status_code=_GONE)
        finally:
            self.worker.cancel(job)

    async def _body(self, http: Request) -> bytes:
        data, size = bytearray(), 0
        async for chunk in http.stream():
            size += len(chunk)
            data += chunk if size <= self.max_body else b""
            if size > 8 * self.max_body:  # until then it is read, so that the client hears why
                break
        if size > self.max_body:
            raise ApiError(413, f"the body is over {self.max_body:,} bytes; send less")
        return bytes(data)

    async def _check_key(self, http: Request) -> None:
        scheme, _, given = http.headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(given.encode(), (self.key or "").encode())
        if self.key and not (right and scheme.lower() == "bearer"):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self.name, Path(self.name).name):
            message = f"there is no model {name!r:.100}; this server has {self.name}"
            raise ApiError(404, message, "model", "model_not_found")

    async def _error(self, _: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            return Response(status_code=_GONE)
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, error.detail)
        if not isinstance(error, ApiError):
            error = ApiError(500, "the server failed; see its log")
        self.metrics.refused.labels(error.status).inc()
        return _json(error.body, error.status)


class _Stream(StreamingResponse):
    """It notices a client that leaves even while nothing is being sent, as in the queue."""

    def __init__(self, content: AsyncIterator[str], done: Callable[[], None]) -> None:
        super().__init__(
            content, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )
        self._done = done

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            with suppress(OSError):
                await _unless_gone(self.stream_response(send), receive)
        finally:
            self._done()


async def _unless_gone(work: Awaitable[Any], receive: Any) -> Any:
    async def gone() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = asyncio.ensure_future(work), asyncio.ensure_future(gone())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return tasks[0].result() if tasks[0].done() else None
    finally:
        for task in tasks:
            task.cancel()


def _json(value: Any, status: int = 200) -> Response:
    """In ASCII, since a message may quote text that is not valid Unicode."""
    return Response(json.dumps(value), status, media_type="application/json")


def _event(value: Any) -> str:
    return f"data: {json.dumps(value)}\n\n"
