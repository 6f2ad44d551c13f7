"""A client for an OpenAI-compatible server, with timeouts and bounded retries."""

import email.utils
import itertools
import json
import logging
import os
import re
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import httpx

from foredraft.core.errors import ForedraftError, first_line

log = logging.getLogger(__name__)

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
DEFAULT_TIMEOUT = 120.0  # seconds
_PAUSES = (0.5, 2.0, 8.0)  # seconds before each retry
_MAX_CONSECUTIVE_FAILURES = 5  # then the server is at fault, and not the records
_MAX_RETRY_AFTERS = 10  # further retries of one request, where the server says when to come back
_LONGEST_WAIT = 600.0  # seconds; a server that asks for more is out of service
_TRANSIENT_STATUSES = (408, 429)  # and all from 500 on
_INVALID_REQUEST = (400, 422)


class Failure(Exception):
    """One request failed. Its message completes "the server ..."."""

    def __init__(
        self,
        cause: str,
        transient: bool = True,
        status: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(cause)
        self.transient = transient  # whether the same request may succeed later
        self.status = status
        self.retry_after = retry_after  # seconds


def is_url(name: object) -> bool:
    return str(name).startswith(("http://", "https://"))


class Server:
    """One model on a server. Its methods may be called from several threads."""

    def __init__(
        self, url: str, target: str, model: str | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        """`model` is the server's name for `target`. A key is read from FOREDRAFT_API_KEY."""
        self.url = url.rstrip("/").removesuffix("/v1")
        self.timeout = timeout
        self._lock = threading.Lock()
        self._paused_until = 0.0  # by time.monotonic; Retry-After holds for every thread
        self._refused: set[str] = set()  # extensions that this server does not take
        self.is_sglang = False  # its list of models says so
        self._client = _http_client(timeout)
        self._model = self._find_model(target, model)

    def post(
        self, route: str, body: dict[str, Any], extensions: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Send one request, with no retries after a failure.

        `extensions` are fields beyond OpenAI's. Those that the server refuses are left out, from
        this request and from all later ones.
        """
        extensions = extensions or {}
        wanted = {name: value for name, value in extensions.items() if name not in self._refused}
        sent = wanted
        dropped_blindly = False
        while True:
            try:
                reply = self._post(route, body | sent)
                break
            except Failure as failure:
                if failure.status not in _INVALID_REQUEST or not sent:
                    raise
                blamed = [name for name in sent if name in str(failure)]
                dropped_blindly = not blamed
                if blamed:
                    sent = {name: value for name, value in sent.items() if name not in blamed}
                else:
                    sent = {}
        if dropped_blindly:  # the server named none of them, so check that it refuses them again
            with suppress(Failure):
                return self._post(route, body | wanted)
        # Only a success without them shows that they were the cause, and not the record.
        self._remember_refused([name for name in wanted if name not in sent])
        return reply

    def call(self, route: str, body: dict[str, Any] | None) -> dict[str, Any]:
        """One request to a route of the server's own, outside /v1. With no body, it is a GET."""
        return self._request(route, None if body is None else json.dumps(body).encode())

    def each(
        self, work: Callable[[_Item], _Result], items: Iterable[_Item], ahead: int
    ) -> Generator[tuple[_Item, _Result | None], None, None]:
        """Each item with the result of `work` on it, in order, from `ahead` threads.

        An item that still fails after its retries gets None. Several in succession stop the run.
        """
        cancelled = threading.Event()
        consecutive_failures = 0

        def attempt(item: _Item) -> _Result | Failure:
            return self._with_retries(lambda: work(item), cancelled)

        # Leaving the pool waits for the requests under way, so that each clears up after itself.
        with ThreadPoolExecutor(ahead) as pool:
            jobs = ((item, pool.submit(attempt, item)) for item in items)
            try:
                in_flight = deque(itertools.islice(jobs, ahead))
                while in_flight:
                    item, future = in_flight.popleft()
                    result = future.result()
                    if isinstance(result, Failure):
                        consecutive_failures += 1
                    else:
                        consecutive_failures = 0
                    if consecutive_failures == _MAX_CONSECUTIVE_FAILURES:
                        raise ForedraftError(
                            f"{consecutive_failures} requests in a row failed: the server at "
                            f"{self.url} {result}; mend it, and run the same command to go on"
                        )
                    in_flight.extend(itertools.islice(jobs, 1))
                    if isinstance(result, Failure):
                        log.warning("Skipped a conversation, since the server %s.", result)
                        yield item, None
                    else:
                        yield item, result
            finally:
                cancelled.set()

    def _post(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        # json.dumps escapes to ASCII, so it also takes the lone surrogates that httpx would refuse.
        return self._request(f"v1/{route}", json.dumps({"model": self._model, **body}).encode())

    def _remember_refused(self, names: list[str]) -> None:
        with self._lock:
            new = [name for name in names if name not in self._refused]
            self._refused.update(new)
        if new:
            log.warning(
                "The server at %s refuses %s, so its own defaults apply.", self.url, ", ".join(new)
            )

    def _with_retries(
        self, work: Callable[[], _Result], cancelled: threading.Event, backoff: bool = True
    ) -> _Result | Failure:
        """The result, or the last failure. Without `backoff`, only Retry-After causes a retry."""
        pauses = list(_PAUSES) if backoff else []
        retry_afters = 0
        while True:
            while (wait := self._paused_until - time.monotonic()) > 0:
                if cancelled.wait(wait):
                    return Failure("asked for a pause")
            try:
                return work()
            except Failure as failure:
                if not failure.transient:
                    return failure
                if failure.retry_after is not None and retry_afters < _MAX_RETRY_AFTERS:
                    retry_afters += 1
                    self._pause_all(max(failure.retry_after, _PAUSES[0]))
                elif not pauses or cancelled.wait(pauses.pop(0)):
                    return failure

    def _pause_all(self, seconds: float) -> None:
        """Hold back every thread's next request."""
        if seconds > _LONGEST_WAIT:
            raise ForedraftError(
                f"the server at {self.url} asks for a pause of {seconds:,.0f} seconds; "
                "run the same command then to go on"
            )
        with self._lock:
            now = time.monotonic()
            if self._paused_until < now:
                log.info("The server asks for a pause of %.0f s.", seconds)
            self._paused_until = max(self._paused_until, now + seconds)

    def _find_model(self, target: str, chosen: str | None) -> str:
        """The server's name for the target. It may be any alias, so a mismatch only warns."""
        listed = self._list_models(required=chosen is None)
        if not listed:
            return chosen or target
        names = ", ".join(listed)
        if chosen:
            if chosen not in listed:
                log.warning("The server at %s lists %.200s, and not %s.", self.url, names, chosen)
            return chosen
        matches = self._matching_models(listed, target)
        if len({listed[name] for name in matches}) == 1:  # one model, perhaps under several names
            return matches[0]
        if target in listed:
            return target
        if len(listed) > 1:
            raise ForedraftError(
                f"the server at {self.url} has the models {names:.200}; "
                "name one with --server-model"
            )
        log.warning(
            "The server at %s has the model %.200s, and not %s. A drafter that learns from "
            "another model will be slow; if it is the same one, name it with --server-model.",
            self.url,
            names,
            target,
        )
        return next(iter(listed))

    def _matching_models(self, listed: Mapping[str, str], target: str) -> list[str]:
        """The served names that end in the target's name, or else those whose model does."""
        wanted = _short_name(target)
        matches = [name for name in listed if _short_name(name) == wanted]
        if not matches:
            matches = [name for name, root in listed.items() if _short_name(root) == wanted]
        for name in matches:
            root = listed[name]
            is_hub_id = re.fullmatch(r"\w[^/]*/[^/]+", root)
            if is_hub_id and _short_name(root) != wanted:
                log.warning("The server at %s runs %.200s under the name %s.", self.url, root, name)
        return matches

    def _list_models(self, required: bool) -> dict[str, str]:
        """Each served name, with the folder or hub id behind it. The route is optional."""
        reply = self._with_retries(
            lambda: self._request("v1/models", None), threading.Event(), backoff=False
        )
        if isinstance(reply, Failure):
            if reply.status == 404 or not required:
                return {}
            raise ForedraftError(
                f"the server at {self.url} {reply}; check the URL, and that it is running"
            )
        try:
            self.is_sglang = any(each.get("owned_by") == "sglang" for each in reply["data"])
            return {str(each["id"]): str(each.get("root") or each["id"]) for each in reply["data"]}
        except (AttributeError, KeyError, TypeError):
            return {}

    def _request(self, route: str, body: bytes | None) -> dict[str, Any]:
        """POST the body, or GET if there is none. Whatever goes wrong is raised as a `Failure`."""
        method = "GET" if body is None else "POST"
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("FOREDRAFT_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"  # httpx drops it on a redirect elsewhere
        url = f"{self.url}/{route}"
        try:
            response = self._client.request(method, url, content=body, headers=headers)
        except httpx.LocalProtocolError:  # its message would quote the key
            raise ForedraftError(
                "FOREDRAFT_API_KEY cannot be sent in a header; remove its spaces and line breaks"
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise Failure(f"did not answer ({first_line(error)})") from None
        if not response.is_success:
            raise _http_failure(response)
        try:
            return dict(response.json())
        except (ValueError, TypeError) as error:
            raise Failure(f"gave no JSON object ({first_line(error):.80})") from None


def _http_client(timeout: float) -> httpx.Client:
    try:
        return httpx.Client(
            timeout=timeout,
            follow_redirects=True,
            verify=ssl.create_default_context(),  # the system's certificates, with any private ones
            # The callers' threads bound the connections. None is kept, so nothing needs closing.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )
    except (ImportError, ValueError, httpx.InvalidURL) as error:
        raise ForedraftError(
            f"cannot use the proxy settings ({first_line(error):.150}); "
            "check ALL_PROXY, HTTP_PROXY, HTTPS_PROXY and NO_PROXY"
        ) from None


def _http_failure(response: httpx.Response) -> Failure:
    status = response.status_code
    excerpt = " ".join(response.content[:300].decode(errors="replace").split())
    return Failure(
        f"answered {status} ({excerpt})",
        transient=status >= 500 or status in _TRANSIENT_STATUSES,
        status=status,
        retry_after=_seconds_until(response.headers.get("Retry-After", "")),
    )


def _seconds_until(retry_after: str) -> float | None:
    """The wait that a Retry-After header gives, as seconds or a date. None if it is neither."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after.strip()):
        return float(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    if date is None:
        return None
    try:
        return email.utils.mktime_tz(date) - time.time()
    except (ValueError, OverflowError):
        return None


def _short_name(model: str) -> str:
    """The model's own name, from a hub id, a folder or a snapshot in the hub's cache."""
    repository = re.sub(r"/snapshots/\w+/?$|@.*", "", model)
    return re.split(r"/|--", repository.rstrip("/"))[-1].lower()
