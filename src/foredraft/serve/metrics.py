"""The server's Prometheus metrics."""

import collections

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.engine.request import Request
from foredraft.engine.scheduler import SchedulerStats

_NAMESPACE = "foredraft"
_LATENCY_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)  # in seconds


class Metrics:
    """All that /metrics reports, in a registry of its own, so that a process can serve twice."""

    def __init__(self, drafter: str | None) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        info = Info("drafter", "The drafter", namespace=_NAMESPACE, registry=self.registry)
        info.info({"name": drafter or "none"})
        counter, histogram, gauge = self._counter, self._histogram, self._gauge

        self.refused = counter("refused", "Requests that got an error", "status")
        self._requests = counter("requests", "Requests that left the engine", "outcome")
        self._tokens = counter("tokens", "Tokens of those requests", "kind")
        self._passes = counter("passes", "Their target passes after prefill")
        self._proposed = counter("draft_proposed", "Passes whose tree reached a depth", "depth")
        self._accepted = counter("draft_accepted", "Passes that were right to a depth", "depth")
        self.first_token = histogram("first_token_seconds", "From arrival to the first token")
        self._latency = histogram("request_seconds", "From arrival to the end")
        self._running = gauge("requests_running", "Requests that have a slot")
        self._waiting = gauge("requests_waiting", "Requests in the queue")
        self._slots = gauge(
            "slots_taken", "Slots of running requests and of cached prefixes, on rank 0"
        )
        self._cache_bytes = gauge("cache_used_bytes", "KV cache that those slots hold")
        self._preemptions = gauge("preemptions", "Preemptions for lack of KV cache, on rank 0")

    def record_state(self, stats: SchedulerStats, kv_manager: KVCacheManager) -> None:
        """Set the gauges."""
        self._running.set(stats.num_running)
        self._waiting.set(stats.num_waiting)
        self._preemptions.set(stats.num_preemptions)
        self._slots.set(kv_manager.num_used_slots)
        self._cache_bytes.set(kv_manager.used_bytes)

    def record_request(self, request: Request, outcome: str, seconds: float) -> None:
        """Count a request that has ended. `outcome` is a finish reason, "cancelled" or "failed"."""
        self._requests.labels(outcome).inc()
        self._latency.observe(seconds)
        self._passes.inc(len(request.passes))
        self._tokens.labels("prompt").inc(request.prompt_length)
        self._tokens.labels("cached").inc(request.num_cached_tokens)
        self._tokens.labels("completion").inc(request.num_new_tokens)
        self._tokens.labels("accepted").inc(request.accepted)
        self._tokens.labels("rejected").inc(request.rejected)

        # Equal passes are counted together, since a long answer has thousands.
        passes = collections.Counter((each.depth, each.accepted) for each in request.passes)
        for (tree_depth, accepted), count in passes.items():
            for depth in range(1, tree_depth + 1):
                self._proposed.labels(depth).inc(count)
                # Adding 0 makes the series exist, so that each depth has an acceptance rate.
                self._accepted.labels(depth).inc(count if accepted >= depth else 0)

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(name, description, labels, namespace=_NAMESPACE, registry=self.registry)

    def _gauge(self, name: str, description: str) -> Gauge:
        return Gauge(name, description, namespace=_NAMESPACE, registry=self.registry)

    def _histogram(self, name: str, description: str) -> Histogram:
        return Histogram(
            name,
            description,
            namespace=_NAMESPACE,
            registry=self.registry,
            buckets=_LATENCY_BUCKETS,
        )
