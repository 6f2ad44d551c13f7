"""One line in the log for each request. It never holds what a client or the model wrote."""

import logging
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foredraft.serve.errors import ApiError

log = logging.getLogger(__name__)

_POLLED = ("/health", "/metrics")  # logged only when they fail
_DETAILS = "foredraft.details"
_FAILED = "foredraft.failed"


def add_details(scope: Scope, details: Callable[[], str]) -> None:
    """Give the request's line more to say. It is called once the response has ended."""
    scope.setdefault(_DETAILS, []).append(details)


def mark_failed(scope: Scope) -> None:
    """The request's line is an error's, whatever status a stream has already sent."""
    scope[_FAILED] = True


@dataclass
class RequestLog:
    """ASGI middleware that writes the line, and answers for a handler that raises."""

    app: ASGIApp
    error_response: Callable[[Scope, ApiError], Response]
    logs_successes: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start = time.monotonic()
        status = 0
        details = scope.setdefault(_DETAILS, [])
        level = logging.INFO

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, send_and_note)
        except Exception as error:  # its message may quote the prompt, so only its place is logged
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
            details.append(lambda: place)
            level = logging.ERROR
            # Making the response counts the error, even if it is too late to send one.
            response = self.error_response(scope, ApiError(500, "the server failed; see its log"))
            if not status:
                await response(scope, receive, send_and_note)
        finally:
            if scope.get(_FAILED) and status < 400:
                level = logging.ERROR
            is_quiet = scope["path"] in _POLLED or not self.logs_successes
            if status >= 400 or level == logging.ERROR or not is_quiet:
                # A path is the client's text. The route that it matched is ours.
                route = getattr(scope.get("route"), "path", "(no route)")
                words = [scope["method"][:16], route, str(status), *(each() for each in details)]
                log.log(level, "%s in %.2f s", " ".join(words), time.monotonic() - start)
