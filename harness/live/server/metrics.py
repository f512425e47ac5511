"""Prometheus metrics. The batcher's own are read when they are scraped, so a call pays nothing."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from harness.live.batcher import Replica
from harness.live.server.connections import Connections

MOST_CLASSES = 32
_BUCKETS_S = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Exporter(Collector):
    def __init__(self, batcher: Replica, connections: Connections) -> None:
        self._batcher, self._connections = batcher, connections
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._classes: set[str] = set()
        self._class_calls = Counter(
            "batch_budget_class_calls",
            "Calls, by their class and ending.",
            ["class", "code"],
            registry=self._registry,
        )
        self._class_latency_s = Histogram(
            "batch_budget_class_call_seconds",
            "The latency of calls that got vectors, by class.",
            ["class"],
            buckets=_BUCKETS_S,
            registry=self._registry,
        )
        self._latency_s = Histogram(
            "batch_budget_call_seconds",
            "From a call's headers to its reply, for calls that got vectors.",
            buckets=_BUCKETS_S,
            registry=self._registry,
        )
        self.errors = Counter(
            "batch_budget_errors",
            "Calls that got an error, by its code.",
            ["code"],
            registry=self._registry,
        )

    def count_call(self, class_name: str | None, code: str, latency_s: float | None = None) -> None:
        """Callers choose their classes, so only the first few get a label of their own."""
        label = class_name or ""
        if len(self._classes) < MOST_CLASSES:
            self._classes.add(label)
        label = label if label in self._classes else "other"
        self._class_calls.labels(label, code).inc()
        if latency_s is not None:
            self._latency_s.observe(latency_s)
            self._class_latency_s.labels(label).observe(latency_s)

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._batcher.stats()
        outcomes = CounterMetricFamily(
            "batch_budget_requests", "Texts, by their outcome.", labels=["outcome"]
        )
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
            ("connections", "Open connections.", self._connections.open),
            ("queue_depth", "Texts that no worker has started.", stats.queue_depth),
            ("oldest_waiting_seconds", "The oldest one's age.", stats.oldest_waiting_ms / 1000),
        ):
            yield GaugeMetricFamily(f"batch_budget_{name}", meaning, level)
