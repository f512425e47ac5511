"""Prometheus metrics: counts of calls as they end, and the batcher's state at each scrape."""

from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, Info, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from harness.serving.batcher import Replica
from harness.serving.server.connections import Connections

MOST_CLASSES = 32
_EDGES_S = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_LATENCY = "From a call's headers to its reply, for calls that got vectors."


def what_runs(batcher: Replica) -> dict[str, str]:
    return {"policy": batcher.contender.spec, "engine": batcher.contender.engine.name}


class Exporter(Collector):
    def __init__(self, batcher: Replica, connections: Connections) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._batcher, self._connections, self._classes = batcher, connections, set[str]()
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        limits_ms = batcher.limits.every_ms() if batcher.limits else []
        edges_s = sorted({*_EDGES_S, *(round(ms / 1000, 9) for ms in limits_ms)})
        counter = partial(Counter, namespace="batch_budget", registry=registry)
        histogram = partial(Histogram, namespace="batch_budget", registry=registry, buckets=edges_s)
        served = {"model": batcher.model} | what_runs(batcher)
        Info("batch_budget", "What is served.", registry=registry).info(served)
        self.errors = counter("errors", "Calls that got an error, by its code.", ["code"])
        self._calls = counter("class_calls", "Calls, by their class and ending.", ["class", "code"])
        self._latency = histogram("call_seconds", _LATENCY)
        self._class_latency = histogram("class_call_seconds", _LATENCY, ["class"])
        waited = "How long each text had waited when a worker started it."
        batcher.watch_queue(histogram("queue_age_seconds", waited).observe)

    def count_call(self, class_name: str | None, code: str, latency_s: float | None = None) -> None:
        """Count a call by its class. Callers choose those, so only the first few get a label."""
        label = class_name or ""
        if len(self._classes) < MOST_CLASSES:
            self._classes.add(label)
        label = label if label in self._classes else "other"
        self._calls.labels(label, code).inc()
        if latency_s is not None:
            self._latency.observe(latency_s)
            self._class_latency.labels(label).observe(latency_s)

    def collect(self) -> Iterator[Metric]:
        stats, meaning = self._batcher.stats(), "Texts, by their outcome."
        outcomes = CounterMetricFamily("batch_budget_requests", meaning, labels=["outcome"])
        for outcome, count in stats.outcomes.items():
            outcomes.add_metric([outcome], count)
        yield outcomes
        for name, meaning, total in (
            ("batches", "Batches started.", stats.batches),
            ("pauses", "Times that a paused batch was resumed.", stats.pauses),
            ("used_positions", "Positions that held a token.", stats.used_positions),
            ("occupied_positions", "Positions run, padding included.", stats.occupied_positions),
            ("busy_seconds", "Time in the encoder, over all workers.", stats.busy_ms / 1000),
            ("worker_restarts", "Workers replaced after a death or a stall.", stats.restarts),
        ):
            yield CounterMetricFamily(f"batch_budget_{name}", meaning, total)
        for name, meaning, level in (
            ("padding_share", "Padding's share of all positions so far.", stats.padding_share),
            ("ready_workers", "Workers that can run a batch.", stats.ready_workers),
            ("connections", "Open connections.", len(self._connections.open)),
            ("held_bytes", "The shared memory that they hold.", self._connections.held_bytes),
            ("queue_depth", "Texts that no worker has started.", stats.queue_depth),
            ("oldest_waiting_seconds", "The oldest one's age.", stats.oldest_waiting_ms / 1000),
        ):
            yield GaugeMetricFamily(f"batch_budget_{name}", meaning, level)
