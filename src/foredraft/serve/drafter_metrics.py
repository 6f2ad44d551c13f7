"""The Prometheus metrics of the live drafter and of its learning, read when they are asked for."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from foredraft.learn.live import LiveDrafter


class DrafterCollector(Collector):
    """Those of learning exist only under `--learn`."""

    def __init__(self, live: LiveDrafter) -> None:
        self._live = live

    def collect(self) -> Iterator[Metric]:
        live = self._live
        yield _gauge("drafter_version", "The live drafter's version", live.version)
        yield _gauge("acceptance_length", "Of the last 64 requests", live.acceptance_length)
        yield _counter("drafter_swaps", "Swaps of the live drafter", "reason", live.swaps)
        supervisor = live.supervisor
        if supervisor is None:
            return
        yield _counter("learn_rounds", "Rounds of training", "outcome", supervisor.rounds)
        yield CounterMetricFamily(
            "foredraft_learn_tokens", "Answer tokens learnt from", supervisor.record.learnt_tokens
        )
        yield _gauge("learn_store_bytes", "Stored hidden states", supervisor.store.num_bytes)
        yield _gauge("learn_pending", "1 while there is learning left to do", supervisor.has_work)


def _gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"foredraft_{name}", description, value)


def _counter(name: str, description: str, label: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"foredraft_{name}", description, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
