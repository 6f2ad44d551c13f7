"""A client for an OpenAI-compatible server, with timeouts, retries and a limit to its patience."""

import http.client
import itertools
import json
import logging
import os
import threading
import urllib.error
import urllib.request
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import Field

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.options import Options

log = logging.getLogger(__name__)

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_PAUSES = (0.5, 2.0, 8.0)  # seconds before each retry
_FAILURES_IN_A_ROW = 5


class Connection(Options):
    """For a server's URL. Its key, if it wants one, is read from FOREDRAFT_API_KEY."""

    server_model: str | None = None
    """The server's name for the target. Default: the only one that it lists."""
    server_timeout: float = Field(120.0, gt=0)
    """Seconds to wait for one reply."""
    prefetch: int = Field(16, ge=1, le=1024)
    """Conversations whose features are asked for ahead of their use."""


class Failure(Exception):
    """One request failed. It completes "the server ..."."""

    def __init__(self, cause: str, passing: bool = True) -> None:
        super().__init__(cause)
        self.passing = passing


def is_url(name: object) -> bool:
    return str(name).startswith(("http://", "https://"))


class Server:
    def __init__(self, url: str, target: str, options: Connection) -> None:
        self.url, self.timeout = url.rstrip("/").removesuffix("/v1"), options.server_timeout
        self._model = options.server_model or self._find_model(target)

    def post(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        return self._request(route, json.dumps({"model": self._model, **body}).encode())

    def each(
        self, work: Callable[[_Item], _Result], items: Iterable[_Item], ahead: int
    ) -> Generator[tuple[_Item, _Result | None], None, None]:
        """Results in order, from `ahead` threads. What still fails after retries gives None."""
        leaving, failures = threading.Event(), 0

        def attempt(item: _Item) -> _Result | Failure:
            for pause in (*_PAUSES, None):
                try:
                    return work(item)
                except Failure as failure:
                    if pause is None or not failure.passing or leaving.wait(pause):
                        return failure
            raise AssertionError

        # Leaving the pool waits for the requests under way, so that each clears up after itself.
        with ThreadPoolExecutor(ahead) as pool:
            jobs = ((item, pool.submit(attempt, item)) for item in items)
            try:
                queue = deque(itertools.islice(jobs, ahead))
                while queue:
                    item, result = queue[0][0], queue.popleft()[1].result()
                    failures = failures + 1 if isinstance(result, Failure) else 0
                    if failures == _FAILURES_IN_A_ROW:
                        raise ForedraftError(
                            f"{failures} requests in a row failed: the server at {self.url} "
                            f"{result}; mend it, and run the same command to go on"
                        )
                    queue.extend(itertools.islice(jobs, 1))
                    if isinstance(result, Failure):
                        log.warning("Skipped a conversation, since the server %s.", result)
                    yield item, None if isinstance(result, Failure) else result
            finally:
                leaving.set()

    def _find_model(self, target: str) -> str:
        try:
            listed = [each["id"] for each in self._request("models", None)["data"]]
        except (Failure, KeyError, TypeError) as failure:
            if not isinstance(failure, Failure) or "404" in str(failure):  # the route is optional
                return target
            raise ForedraftError(
                f"the server at {self.url} {failure}; check the URL, and that it is running"
            ) from None
        named = [name for name in listed if Path(name).name == Path(target).name]
        if len(named or listed) != 1:
            raise ForedraftError(
                f"the server at {self.url} has the models {', '.join(listed):.200}; "
                "name one with --server-model"
            )
        return (named or listed)[0]

    def _request(self, route: str, body: bytes | None) -> dict[str, Any]:
        try:
            request = urllib.request.Request(f"{self.url}/v1/{route}", body)
            request.add_header("Content-Type", "application/json")
            if key := os.environ.get("FOREDRAFT_API_KEY"):
                request.add_unredirected_header("Authorization", f"Bearer {key}")
            with urllib.request.urlopen(request, timeout=self.timeout) as reply:
                return dict(json.load(reply))
        except urllib.error.HTTPError as error:
            said = ""
            with suppress(OSError, http.client.HTTPException):
                said = " ".join(error.read(300).decode(errors="replace").split())
            passing = error.code >= 500 or error.code in (408, 429)
            raise Failure(f"answered {error.code} ({said})", passing) from None
        except (OSError, http.client.HTTPException) as error:
            raise Failure(f"did not answer ({getattr(error, 'reason', error)})") from None
        except (ValueError, TypeError) as error:
            raise Failure(f"gave no JSON object ({first_line(error):.80})") from None
