"""The server's figures, for Prometheus."""

from collections import Counter as Tally

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from foredraft.engine.core import EngineCore
from foredraft.engine.data_parallel import DataParallelEngine
from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.engine.request import Request

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "foredraft", registry=self.registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, (), "foredraft", registry=self.registry, buckets=_SECONDS)

        self.refused = counter("refused", "Requests that got an error", "status")
        self._requests = counter("requests", "Requests that left the loop", "outcome")
        self._tokens = counter("tokens", "Tokens of those requests", "kind")
        self._passes = counter("passes", "Their target passes after prefill")
        self._proposed = counter("draft_proposed", "Passes whose tree reached a depth", "depth")
        self._accepted = counter("draft_accepted", "Passes that were right to a depth", "depth")
        self.first_token = histogram("first_token_seconds", "From arrival to the first token")
        self._latency = histogram("request_seconds", "From arrival to the end")
        self._state = {
            name: Gauge(name, text, (), "foredraft", registry=self.registry)
            for name, text in {
                "requests_running": "Requests that have a slot",
                "requests_waiting": "Requests in the queue",
                "slots_taken": "Slots of running requests and of cached prefixes, on rank 0",
                "cache_used_bytes": "Cache that those slots hold",
                "preemptions": "Times that a request gave way for lack of cache, on rank 0",
            }.items()
        }

    def watch(self, loop: EngineCore | DataParallelEngine, slots: KVCacheManager) -> None:
        self._state["requests_running"].set(loop.stats.num_running)
        self._state["requests_waiting"].set(loop.stats.num_waiting)
        self._state["slots_taken"].set(slots.num_used_slots)
        self._state["cache_used_bytes"].set(slots.used_bytes)
        self._state["preemptions"].set(loop.stats.num_preemptions)

    def count(self, request: Request, outcome: str, seconds: float) -> None:
        self._requests.labels(outcome).inc()
        self._latency.observe(seconds)
        self._passes.inc(len(request.passes))
        tokens = {"prompt": request.prompt_length, "cached": request.num_cached_tokens}
        tokens |= {"completion": len(request.from_draft), "accepted": request.accepted}
        for kind, count in (tokens | {"rejected": request.rejected}).items():
            self._tokens.labels(kind).inc(count)
        for (deepest, hits), count in Tally(each[:2] for each in request.passes).items():
            for depth in range(1, deepest + 1):
                self._proposed.labels(depth).inc(count)
                self._accepted.labels(depth).inc(count * (hits >= depth))
