"""The thread that owns the loop. Handlers give it jobs, and it posts each step's news back."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from foredraft.core.errors import first_line
from foredraft.engine.config import DecodingConfig
from foredraft.engine.driver import keep_alive
from foredraft.engine.request import FinishReason, Request
from foredraft.engine.runner import Runner
from foredraft.serve.metrics import Metrics
from foredraft.serve.protocol import ApiError

log = logging.getLogger(__name__)

_KEPT = 64  # finished requests whose prefixes stay cached while there is room
_HEARTBEAT = 60.0


class ChoiceUpdate(NamedTuple):
    index: int  # type: ignore[assignment]
    text: str
    tokens: slice  # of the request's new ones
    finish_reason: FinishReason | None


@dataclass(eq=False)
class Job:
    requests: list[Request]
    post: Callable[[ChoiceUpdate | ApiError], None]
    streams: bool
    arrived: float = field(default_factory=time.monotonic)


@dataclass
class _Place:
    job: Job
    index: int
    told: int = 0  # new tokens


class Worker:
    def __init__(
        self, runner: Runner, options: DecodingConfig, max_queue: int, metrics: Metrics
    ) -> None:
        self.draining = False
        self._runner, self._options, self._metrics = runner, options, metrics
        self._room = options.batch_size * runner.setup.parallel_dims.data_parallel.size + max_queue
        self._inbox: queue.SimpleQueue[tuple[Job, bool]] = queue.SimpleQueue()
        self._lock, self._load = threading.Lock(), 0  # requests submitted and not yet gone
        self._places: dict[Request, _Place] = {}
        self._loop = runner.new_core(options, max_cached_prefixes=_KEPT)

    def check_room(self, count: int) -> None:
        if self.draining:
            raise ApiError(503, "the server is shutting down")
        if self._load + count > self._room:
            raise ApiError(429, "the queue is full; try again shortly", code="queue_full")

    def submit(self, job: Job) -> None:
        with self._lock:
            self.check_room(len(job.requests))
            self._load += len(job.requests)
        self._inbox.put((job, True))

    def cancel(self, job: Job) -> None:
        """It does no harm to one that has finished."""
        self._inbox.put((job, False))

    def run(self, alive: Callable[[], bool]) -> None:
        """Until it is draining and has nothing left."""
        spoke = time.monotonic()
        while alive() and not self._drained():
            self._receive(wait=not self._places)
            if self._places:
                self._step()
            elif time.monotonic() - spoke > _HEARTBEAT:
                keep_alive(self._runner.setup.parallel_dims, self._runner.target)
                spoke = time.monotonic()
            self._metrics.watch(self._loop, self._runner.kv_manager)
        self._fail(ApiError(503, "the server is shutting down"))

    def _drained(self) -> bool:
        with self._lock:
            return self.draining and not self._load

    def _receive(self, wait: bool) -> None:
        with suppress(queue.Empty):
            while True:
                job, starts = self._inbox.get(block=wait, timeout=0.1)
                wait = False
                for index, request in enumerate(job.requests):
                    if starts:
                        self._places[request] = _Place(job, index)
                        self._loop.add_request(request)
                    elif request in self._places:
                        self._loop.abort(request)
                        self._leave(request, "cancelled")

    def _step(self) -> None:
        try:
            outputs = self._loop.step()
        except Exception as error:  # a fault of ours must not leave clients waiting
            log.error("A step failed (%s), so its requests were dropped.", first_line(error))
            self._fail(ApiError(500, "decoding failed; see the server's log"))
            self._loop = self._runner.new_core(self._options, max_cached_prefixes=_KEPT)
            return
        for request, _, _ in outputs:
            place, count = self._places[request], len(request.from_draft)
            if count == place.told:
                continue
            if not place.told:
                self._metrics.first_token.observe(time.monotonic() - place.job.arrived)
            assert request.text
            tokens, place.told = slice(place.told if place.job.streams else 0, count), count
            if request.finish_reason:
                self._leave(request, request.finish_reason)
            if place.job.streams or request.finish_reason:
                place.job.post(
                    ChoiceUpdate(place.index, request.text.take(), tokens, request.finish_reason)
                )

    def _fail(self, error: ApiError) -> None:
        self._loop.close()
        for request, place in list(self._places.items()):
            self._leave(request, "failed")
            place.job.post(error)

    def _leave(self, request: Request, outcome: str) -> None:
        self._metrics.count(
            request, outcome, time.monotonic() - self._places.pop(request).job.arrived
        )
        with self._lock:
            self._load -= 1
