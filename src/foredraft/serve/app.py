"""The HTTP routes."""

import asyncio
import hmac
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TypeVar

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from foredraft.engine.config import DecodingConfig
from foredraft.engine.setup import Setup
from foredraft.serve import intake
from foredraft.serve.conversation_log import ConversationLog
from foredraft.serve.errors import ApiError
from foredraft.serve.generation import Generation
from foredraft.serve.metrics import Metrics
from foredraft.serve.protocol import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    Hinted,
    TokenizeBody,
)
from foredraft.serve.request_log import RequestLog, add_details, mark_failed
from foredraft.serve.response_events import ResponseEvents
from foredraft.serve.responses import EventStream, json_response, unless_disconnected
from foredraft.serve.responses_api import ResponsesBody
from foredraft.serve.worker import Job, Worker

_T = TypeVar("_T")
_Body = TypeVar("_Body", bound=Hinted)

_CLIENT_CLOSED = 499  # nginx's status for a client that has left. Nobody reads the response
# A body over the limit is still read, up to this many times the limit. A client that is cut off
# while it sends sees a broken connection, and not our error.
_DISCARD_FACTOR = 8
_LARGE_BODY_BYTES = 1 << 18
# Threads that parse, tokenize and compile. Each kind of request has its own, so a costly one
# delays only its like, and the memory that large bodies take does not add up.
_INTAKE_THREADS = {"plain": 4, "grammar": 4, "large": 1}
# The log names a parameter only if it is one of ours, since any other is a client's text.
_PARAMETERS = {*ChatBody.model_fields, *CompletionBody.model_fields, *ResponsesBody.model_fields}


def _version() -> str:
    try:
        return version("foredraft")
    except PackageNotFoundError:  # it runs from a source tree
        return "unknown"


@dataclass
class Service:
    """The OpenAI-compatible API. Its handlers run in the HTTP thread, and give `worker` jobs."""

    setup: Setup
    defaults: DecodingConfig  # for whatever a request leaves out
    worker: Worker
    metrics: Metrics
    model_name: str
    api_key: str | None
    max_body_bytes: int
    conversation_log: ConversationLog | None
    allowed_origins: tuple[str, ...]
    logs_requests: bool
    learns: bool

    def __post_init__(self) -> None:
        self._intake_pools = {kind: ThreadPoolExecutor(n) for kind, n in _INTAKE_THREADS.items()}

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        for error_type in (ApiError, HTTPException, ClientDisconnect):
            app.add_exception_handler(error_type, self._handle_error)
        app.add_middleware(RequestLog, self._error_response, logs_successes=self.logs_requests)
        if self.allowed_origins:
            origins = [origin.removesuffix("/") for origin in self.allowed_origins]
            app.add_middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"])
        needs_key = [Depends(self._check_key)]
        model_card = {
            "id": self.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "foredraft",
            "max_model_len": self.setup.context(self.defaults),
            "drafter": self.setup.drafter_name,
        }

        @app.get("/health")
        async def health() -> JSONResponse:
            if self.worker.draining:
                return JSONResponse({"status": "draining"}, status_code=503)
            return JSONResponse({"status": "ok"})

        @app.get("/version", dependencies=needs_key)
        async def own_version() -> JSONResponse:
            return JSONResponse({"version": _version()})

        @app.get("/metrics", dependencies=needs_key)
        async def metrics() -> Response:
            return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

        @app.get("/v1/models", dependencies=needs_key)
        async def models() -> JSONResponse:
            return JSONResponse({"object": "list", "data": [model_card]})

        @app.get("/v1/models/{name:path}", dependencies=needs_key)
        async def one_model(name: str) -> JSONResponse:
            self._check_model(name)
            return JSONResponse(model_card)

        @app.post("/v1/chat/completions", dependencies=needs_key)
        async def chat(http: Request) -> Response:
            return await self._generate(await self._parse(http, ChatBody), http)

        @app.post("/v1/completions", dependencies=needs_key)
        async def completions(http: Request) -> Response:
            return await self._generate(await self._parse(http, CompletionBody), http)

        @app.post("/v1/responses", dependencies=needs_key)
        async def responses(http: Request) -> Response:
            body = await self._parse(http, ResponsesBody)
            chat_body = await self._in_thread(http, body.as_chat)
            events = ResponseEvents(body, self.model_name, is_stored=self.learns and body.store)
            return await self._generate(chat_body, http, events)

        @app.post("/tokenize", dependencies=needs_key)
        async def tokenize(http: Request) -> Response:
            body = await self._parse(http, TokenizeBody)
            work = partial(intake.tokenize, body, self.setup, self.defaults)
            tokens = await self._in_thread(http, work)
            limit = model_card["max_model_len"]
            return json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

        @app.post("/detokenize", dependencies=needs_key)
        async def detokenize(http: Request) -> Response:
            body = await self._parse(http, DetokenizeBody)
            text = await self._in_thread(http, partial(intake.detokenize, body.tokens, self.setup))
            return json_response({"prompt": text})

        return app

    async def _generate(
        self, body: Body, http: Request, response: ResponseEvents | None = None
    ) -> Response:
        """Submit the body's requests and answer. They are aborted if the client leaves.

        With `response`, the answer has the format of the Responses API.
        """
        self.worker.check_room(1)  # so that a full server spends no time on tokenizing
        work = partial(intake.make_requests, body, self.setup, self.defaults)
        taken_in = await self._in_thread(http, work, body.may_need_grammar)
        generation = Generation(
            body,
            taken_in,
            chat=self.setup.chat,
            model_name=self.model_name,
            lossy=self.setup.lossy(self.defaults),
            conversation_log=self.conversation_log,
        )
        job = Job(taken_in.requests, generation.post, body.stream, may_store=body.store)
        self.worker.submit(job)
        add_details(http.scope, lambda: f"id={(response or generation).id} {generation.summary()}")
        if body.stream:
            chunks = generation.chunks(partial(self._record_error, http.scope))
            values = response.events(chunks) if response else chunks
            return EventStream(values, lambda: self.worker.cancel(job), named=bool(response))
        try:
            reply = await unless_disconnected(generation.whole(), http.receive)
        finally:
            self.worker.cancel(job)
        if reply is None:
            return Response(status_code=_CLIENT_CLOSED)
        return json_response(response.whole(reply) if response else reply)

    async def _parse(self, http: Request, kind: type[_Body]) -> _Body:
        data = await self._read_body(http)
        http.state.is_large = len(data) > _LARGE_BODY_BYTES
        if http.state.is_large:
            body = await self._in_thread(http, partial(kind.read, data))
        else:
            body = kind.read(data)
        self._check_model(body.model)
        return body

    async def _in_thread(self, http: Request, work: Callable[[], _T], compiles: bool = False) -> _T:
        kind = "grammar" if compiles else "plain"
        pool = self._intake_pools["large" if http.state.is_large else kind]
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    async def _read_body(self, http: Request) -> bytes:
        data = bytearray()
        size = 0
        async for chunk in http.stream():
            size += len(chunk)
            if size <= self.max_body_bytes:
                data += chunk
            elif size > _DISCARD_FACTOR * self.max_body_bytes:
                break
        if size > self.max_body_bytes:
            raise ApiError(413, f"the body is over {self.max_body_bytes:,} bytes; send less")
        return bytes(data)

    async def _check_key(self, http: Request) -> None:
        if not self.api_key:
            return
        scheme, _, given = http.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.encode(), self.api_key.encode())
        if not matches or scheme.lower() != "bearer":
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def _check_model(self, name: str | None) -> None:
        """A client may give the model's whole name, its last part, or none."""
        if name not in (None, self.model_name, Path(self.model_name).name):
            message = f"there is no model {name!r:.100}; this server has {self.model_name}"
            raise ApiError(404, message, param="model", code="model_not_found")

    async def _handle_error(self, http: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            return Response(status_code=_CLIENT_CLOSED)
        if isinstance(error, HTTPException):  # the router's
            message = f"there is no route {http.method} {http.scope['path']:.100}"
            error = ApiError(error.status_code, message, code="unknown_url")
        assert isinstance(error, ApiError)
        return self._error_response(http.scope, error)

    def _error_response(self, scope: Scope, error: ApiError) -> Response:
        self._record_error(scope, error)
        return json_response(error.body, error.status)

    def _record_error(self, scope: Scope, error: ApiError) -> None:
        """The log does not get the error's message, which may quote the request."""
        self.metrics.refused.labels(error.status).inc()
        details = f"error={error.code or error.body['error']['type']}"
        if error.param in _PARAMETERS:
            details += f" param={error.param}"
        add_details(scope, lambda: details)
        mark_failed(scope)
