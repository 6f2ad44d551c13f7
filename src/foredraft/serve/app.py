"""The HTTP routes."""

import asyncio
import hmac
import time
from dataclasses import dataclass
from pathlib import Path

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from foredraft.engine.config import DecodingConfig
from foredraft.engine.setup import Setup
from foredraft.serve.conversation_log import ConversationLog
from foredraft.serve.generation import Generation
from foredraft.serve.intake import make_requests
from foredraft.serve.metrics import Metrics
from foredraft.serve.protocol import ApiError, Body, ChatBody, CompletionBody
from foredraft.serve.responses import EventStream, json_response, unless_disconnected
from foredraft.serve.worker import Job, Worker

_CLIENT_CLOSED = 499  # nginx's status for a client that has left. Nobody reads the response
# A body over the limit is still read, up to this many times the limit. A client that is cut off
# while it sends sees a broken connection, and not our error.
_DISCARD_FACTOR = 8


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

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        for error_type in (ApiError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(error_type, self._error_response)
        needs_key = [Depends(self._check_key)]
        model_card = {
            "id": self.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "foredraft",
            "max_model_len": self.setup.context(self.defaults),
        }

        @app.get("/health")
        async def health() -> JSONResponse:
            if self.worker.draining:
                return JSONResponse({"status": "draining"}, status_code=503)
            return JSONResponse({"status": "ok"})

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
            body = ChatBody.read(await self._read_body(http))
            return await self._generate(body, http)

        @app.post("/v1/completions", dependencies=needs_key)
        async def completions(http: Request) -> Response:
            body = CompletionBody.read(await self._read_body(http))
            return await self._generate(body, http)

        return app

    async def _generate(self, body: Body, http: Request) -> Response:
        """Submit the body's requests and answer. They are aborted if the client leaves."""
        self._check_model(body.model)
        self.worker.check_room(1)  # so that a full server spends no time on tokenizing
        chat = self.setup.chat
        examples, requests = await asyncio.to_thread(
            make_requests,
            body,
            self.setup,
            self.defaults,
            parses=chat.response_template is not None,
        )
        generation = Generation(
            body,
            examples,
            requests,
            chat=chat,
            model_name=self.model_name,
            lossy=self.setup.lossy(self.defaults),
            conversation_log=self.conversation_log,
        )
        job = Job(requests, generation.post, body.stream)
        self.worker.submit(job)
        if body.stream:
            return EventStream(generation.chunks(), on_close=lambda: self.worker.cancel(job))
        try:
            reply = await unless_disconnected(generation.whole(), http.receive)
        finally:
            self.worker.cancel(job)
        if reply is None:
            return Response(status_code=_CLIENT_CLOSED)
        return json_response(reply)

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

    async def _error_response(self, _: Request, error: Exception) -> Response:
        """Any error in OpenAI's format. An unexpected one shows the client no details."""
        if isinstance(error, ClientDisconnect):
            return Response(status_code=_CLIENT_CLOSED)
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, error.detail)
        if not isinstance(error, ApiError):
            error = ApiError(500, "the server failed; see its log")
        self.metrics.refused.labels(error.status).inc()
        return json_response(error.body, error.status)
