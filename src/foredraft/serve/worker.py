"""The thread that steps the engine core. HTTP handlers give it jobs, and it posts back updates."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from foredraft.core.errors import first_line
from foredraft.engine.config import DecodingConfig
from foredraft.engine.core import EngineCore
from foredraft.engine.data_parallel import DataParallelEngine
from foredraft.engine.driver import keep_alive
from foredraft.engine.request import FinishReason, Request, RequestOutput
from foredraft.engine.runner import Runner
from foredraft.learn.live import LiveDrafter
from foredraft.serve.errors import ApiError
from foredraft.serve.fair_share import FairQueue
from foredraft.serve.metrics import Metrics

log = logging.getLogger(__name__)

_MAX_CACHED_PREFIXES = 64  # finished requests that stay in the prefix cache while there is room
_KEEP_ALIVE_SECONDS = 60.0  # how often an idle server signals to its other ranks
_IDLE_POLL_SECONDS = 0.1  # how soon an idle worker notices that it should stop


class ChoiceUpdate(NamedTuple):
    """New output for one choice of a reply. Without streaming, the only update has all of it."""

    index: int  # type: ignore[assignment]  # of the request in its job
    text: str
    tokens: slice  # of the request's `new_tokens`
    finish_reason: FinishReason | None


@dataclass(eq=False)
class Job:
    """One HTTP request: an engine request for each choice of its reply."""

    requests: list[Request]
    post: Callable[[ChoiceUpdate | ApiError], None]  # called on the worker's thread
    streams: bool
    may_store: bool = True  # whether learning may keep its hidden states
    arrived: float = field(default_factory=time.monotonic)


class _Choice(NamedTuple):
    """The job that an engine request belongs to, and its index there."""

    job: Job
    position: int


class Worker:
    """Owns the engine core. `run` takes one thread; the other public methods suit any thread."""

    def __init__(
        self,
        runner: Runner,
        options: DecodingConfig,
        max_queue: int,
        metrics: Metrics,
        live: LiveDrafter,
    ) -> None:
        self.draining = False  # once set, new jobs are refused and `run` ends with the last one
        self._runner = runner
        self._options = options
        self._metrics = metrics
        self._live = live
        num_replicas = runner.setup.parallel_dims.data_parallel.size
        num_slots = options.batch_size * num_replicas
        self._max_requests = num_slots + max_queue
        self._reserved_places = max_queue // 4  # in the queue, for jobs of one request
        self._queue = FairQueue(num_slots)
        self._inbox: queue.SimpleQueue[tuple[Literal["add", "abort"], Job]] = queue.SimpleQueue()
        self._lock = threading.Lock()  # guards `_num_requests`
        self._num_requests = 0  # in the inbox, the queue or the core
        self._choices: dict[Request, _Choice] = {}  # for each request in the queue or the core
        self._core = self._new_core()

    def check_room(self, count: int) -> None:
        """Raise the client's error unless `count` more requests can be taken."""
        if self.draining:
            raise ApiError(503, "the server is shutting down")
        reserved = self._reserved_places if count > 1 and self._num_requests else 0
        if self._num_requests + count + reserved > self._max_requests:
            raise ApiError(429, "the queue is full; try again shortly", code="queue_full")

    def submit(self, job: Job) -> None:
        with self._lock:
            self.check_room(len(job.requests))
            self._num_requests += len(job.requests)
        self._inbox.put(("add", job))

    def cancel(self, job: Job) -> None:
        """Abort the job's unfinished requests, if it has any."""
        self._inbox.put(("abort", job))

    def run(self, alive: Callable[[], bool], reloads: list[int]) -> None:
        """Serve jobs until draining is complete, or until `alive` returns False.

        Whenever `reloads` has any entries, it is emptied and the drafter is read again.
        """
        last_keep_alive = time.monotonic()
        while alive() and not self._is_drained():
            if reloads:
                reloads.clear()
                self._live.reload(self._core)
            self._live.between_steps(self._core)
            self._read_inbox(wait=not self._choices)
            if self._choices:
                self._step()
            elif time.monotonic() - last_keep_alive > _KEEP_ALIVE_SECONDS:
                keep_alive(self._runner.setup.parallel_dims, self._runner.target)
                last_keep_alive = time.monotonic()
            stats = self._core.stats
            stats = stats._replace(num_waiting=stats.num_waiting + len(self._queue))
            self._metrics.record_state(stats, self._runner.kv_manager)
        self._close_core(ApiError(503, "the server is shutting down"))

    def _new_core(self) -> EngineCore | DataParallelEngine:
        return self._runner.new_core(self._options, max_cached_prefixes=_MAX_CACHED_PREFIXES)

    def _is_drained(self) -> bool:
        with self._lock:
            return self.draining and self._num_requests == 0

    def _read_inbox(self, wait: bool) -> None:
        """Carry out everything in the inbox. With `wait`, wait briefly for the first."""
        while True:
            try:
                action, job = self._inbox.get(block=wait, timeout=_IDLE_POLL_SECONDS)
            except queue.Empty:
                return
            wait = False
            if action == "add":
                self._queue.add(job, job.requests)
            for position, request in enumerate(job.requests):
                if action == "add":
                    self._choices[request] = _Choice(job, position)
                elif request in self._choices:
                    self._core.abort(request)
                    self._release(request, "cancelled")

    def _step(self) -> None:
        for request in self._queue.start():
            self._live.begin(request)
            self._core.add_request(request)
        try:
            outputs = self._core.step()
        except Exception as error:
            # The core's state is now unknown. Its clients must not be left waiting, and later
            # ones get a new core.
            log.error("A step failed (%s), so its requests were dropped.", first_line(error))
            self._close_core(ApiError(500, "decoding failed; see the server's log"))
            self._core = self._new_core()
            return
        for output in outputs:
            self._deliver(output)

    def _deliver(self, output: RequestOutput) -> None:
        request = output.request
        job, position = self._choices[request]
        num_earlier_tokens = request.num_new_tokens - len(output.new_tokens)
        if num_earlier_tokens == 0:
            self._metrics.first_token.observe(time.monotonic() - job.arrived)
        if request.failure:
            self._release(request, "failed")
            job.post(ApiError(400, request.failure, code="invalid_grammar"))
            return
        if output.finish_reason:
            self._release(request, output.finish_reason)
        if job.streams or output.finish_reason:
            assert request.text
            tokens = slice(num_earlier_tokens if job.streams else 0, request.num_new_tokens)
            job.post(ChoiceUpdate(position, request.text.take(), tokens, output.finish_reason))

    def _close_core(self, error: ApiError) -> None:
        """Every request that is still in it fails with `error`."""
        self._core.close()
        dropped = dict(self._choices)
        for request in dropped:  # first, so that a client that retries at once finds room
            self._release(request, "failed")
        for choice in dropped.values():
            choice.job.post(error)

    def _release(self, request: Request, outcome: str) -> None:
        """Count a request that has ended, and make room for another."""
        job = self._choices.pop(request).job
        self._queue.remove(job, request)
        self._live.end(request, may_store=job.may_store and outcome != "failed")
        self._metrics.record_request(request, outcome, time.monotonic() - job.arrived)
        with self._lock:
            self._num_requests -= 1
