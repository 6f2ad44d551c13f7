"""A client for an OpenAI-compatible server, with timeouts, retries and a limit to its patience."""

import email.utils
import http.client
import itertools
import json
import logging
import os
import re
import threading
import time
import urllib.error
import urllib.request
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from foredraft.core.errors import ForedraftError, first_line

log = logging.getLogger(__name__)

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
DEFAULT_TIMEOUT = 120.0  # seconds
_PAUSES = (0.5, 2.0, 8.0)  # seconds before each retry
_FAILURES_IN_A_ROW = 5
_TOLD_RETRIES = 10  # more are made where the server says when to come back
_LONGEST_WAIT = 600.0  # seconds; a server that asks for more is out of service
_INVALID_REQUEST = (400, 422)


class Failure(Exception):
    """One request failed. It completes "the server ..."."""

    def __init__(
        self,
        cause: str,
        passing: bool = True,
        status: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(cause)
        self.passing = passing  # whether the same request may succeed later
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
        self._quiet_until = 0.0  # by time.monotonic; Retry-After holds for every thread
        self._refused: set[str] = set()  # extensions that this server does not take
        self._model = self._find_model(target, model)

    def post(
        self, route: str, body: dict[str, Any], extensions: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """`extensions` are fields beyond OpenAI's. Those that the server refuses are left out."""
        wanted = {name: v for name, v in (extensions or {}).items() if name not in self._refused}
        sent = wanted
        guessed = False
        while True:
            try:
                reply = self._post(route, body | sent)
                break
            except Failure as failure:
                if failure.status not in _INVALID_REQUEST or not sent:
                    raise
                named = [name for name in sent if name in str(failure)]
                guessed = not named
                sent = {name: sent[name] for name in sent if named and name not in named}
        if guessed:  # the server named none of them, so see that its refusal was no accident
            with suppress(Failure):
                return self._post(route, body | wanted)
        refused = [name for name in wanted if name not in sent]
        # Only now is it known that they were the cause, and not the row.
        with self._lock:
            news = [name for name in refused if name not in self._refused]
            self._refused.update(news)
        if news:
            log.warning(
                "The server at %s refuses %s, so its own defaults apply.", self.url, ", ".join(news)
            )
        return reply

    def each(
        self, work: Callable[[_Item], _Result], items: Iterable[_Item], ahead: int
    ) -> Generator[tuple[_Item, _Result | None], None, None]:
        """Results in order, from `ahead` threads. What still fails after retries gives None."""
        leaving, failures = threading.Event(), 0

        def attempt(item: _Item) -> _Result | Failure:
            return self._with_retries(lambda: work(item), leaving)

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

    def _post(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        return self._request(route, json.dumps({"model": self._model, **body}).encode())

    def _with_retries(
        self, work: Callable[[], _Result], leaving: threading.Event, pauses: bool = True
    ) -> _Result | Failure:
        """Without `pauses`, it is tried again only if the server says when."""
        own_pauses = list(_PAUSES) if pauses else []
        told = 0
        while True:
            while (wait := self._quiet_until - time.monotonic()) > 0:
                if leaving.wait(wait):
                    return Failure("asked for a pause")
            try:
                return work()
            except Failure as failure:
                if failure.passing and failure.retry_after is not None and told < _TOLD_RETRIES:
                    told += 1
                    self._keep_quiet(max(failure.retry_after, _PAUSES[0]))
                elif not failure.passing or not own_pauses or leaving.wait(own_pauses.pop(0)):
                    return failure

    def _keep_quiet(self, seconds: float) -> None:
        if seconds > _LONGEST_WAIT:
            raise ForedraftError(
                f"the server at {self.url} asks for a pause of {seconds:,.0f} seconds; "
                "run the same command then to go on"
            )
        with self._lock:
            now = time.monotonic()
            if self._quiet_until < now:
                log.info("The server asks for a pause of %.0f s.", seconds)
            self._quiet_until = max(self._quiet_until, now + seconds)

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
        wanted = _short_name(target)
        same = [name for name in listed if _short_name(name) == wanted]
        same = same or [name for name, root in listed.items() if _short_name(root) == wanted]
        for name in same:
            root = listed[name]
            if re.fullmatch(r"\w[^/]*/[^/]+", root) and _short_name(root) != wanted:  # a hub id
                log.warning("The server at %s runs %.200s under the name %s.", self.url, root, name)
        if same and (len(same) == 1 or len({listed[name] for name in same}) == 1):
            return same[0]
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

    def _list_models(self, required: bool) -> dict[str, str]:
        """Each served name, with the folder or hub id behind it. The route is optional."""
        reply = self._with_retries(
            lambda: self._request("models", None), threading.Event(), pauses=False
        )
        if isinstance(reply, Failure):
            if reply.status == 404 or not required:
                return {}
            raise ForedraftError(
                f"the server at {self.url} {reply}; check the URL, and that it is running"
            )
        try:
            return {str(each["id"]): str(each.get("root") or each["id"]) for each in reply["data"]}
        except (KeyError, TypeError):
            return {}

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
            retry_after = _seconds_until(error.headers.get("Retry-After", ""))
            cause = f"answered {error.code} ({said})"
            raise Failure(cause, passing, error.code, retry_after) from None
        except (OSError, http.client.HTTPException) as error:
            raise Failure(f"did not answer ({getattr(error, 'reason', error)})") from None
        except (ValueError, TypeError) as error:
            raise Failure(f"gave no JSON object ({first_line(error):.80})") from None


def _seconds_until(retry_after: str) -> float | None:
    """The header is a number of seconds or a date. None if it is neither."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after.strip()):
        return float(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    with suppress(ValueError, OverflowError):
        return email.utils.mktime_tz(date) - time.time() if date else None
    return None


def _short_name(model: str) -> str:
    """A hub id, a folder and a snapshot in the hub's cache all end in the model's own name."""
    repository = re.sub(r"/snapshots/\w+/?$", "", model)
    return re.split(r"/|--", repository.rstrip("/"))[-1].lower()
