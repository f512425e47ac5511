"""Prometheus metrics. A call only adds to plain counts, and a scrape does the rest."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from harness.serving.batcher import Replica
from harness.serving.server.connections import Connections

MOST_CLASSES = 32
_EDGES_S = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Histogram:
    def __init__(self, edges_s: Sequence[float]) -> None:
        self.edges_s, self.counts, self.sum_s = edges_s, [0] * (len(edges_s) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.edges_s, seconds)] += 1
        self.sum_s += seconds


def what_runs(batcher: Replica) -> dict[str, str]:
    return {"policy": batcher.contender.spec, "engine": batcher.contender.engine.name}


class Exporter(Collector):
    def __init__(self, batcher: Replica, connections: Connections) -> None:
        self._batcher, self._connections = batcher, connections
        limits_ms = batcher.limits.every_ms() if batcher.limits else []
        edges_s = sorted({*_EDGES_S, *(round(ms / 1000, 9) for ms in limits_ms)})
        self._queue_age = Histogram(edges_s)
        batcher.watch_queue(self._queue_age.observe)
        self._classes: set[str] = set()
        self._class_calls = Counter[tuple[str, ...]]()
        self._latency = Histogram(edges_s)
        self._class_latency = defaultdict[tuple[str, ...], Histogram](lambda: Histogram(edges_s))
        self.errors = Counter[str]()

    def count_call(self, class_name: str | None, code: str, latency_s: float | None = None) -> None:
        """Count a call by its class. Callers choose those, so only the first few get a label."""
        label = class_name or ""
        if len(self._classes) < MOST_CLASSES:
            self._classes.add(label)
        label = label if label in self._classes else "other"
        self._class_calls[label, code] += 1
        if latency_s is not None:
            self._latency.observe(latency_s)
            self._class_latency[label,].observe(latency_s)

    def page(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        stats = self._batcher.stats()
        served = {"model": self._batcher.model} | what_runs(self._batcher)
        yield InfoMetricFamily("batch_budget", "What is served.", served)
        outcomes = {(outcome,): count for outcome, count in stats.outcomes.items()}
        errors = {(code,): count for code, count in self.errors.items()}
        yield _counters("requests", "Texts, by their outcome.", ["outcome"], outcomes)
        yield _counters("errors", "Calls that got an error, by its code.", ["code"], errors)
        yield _counters(
            "class_calls", "Calls, by their class and ending.", ["class", "code"], self._class_calls
        )
        latency = "From a call's headers to its reply, for calls that got vectors."
        yield _histograms("call_seconds", latency, [], {(): self._latency})
        yield _histograms("class_call_seconds", latency, ["class"], self._class_latency)
        waited = "How long each text had waited when a worker started it."
        yield _histograms("queue_age_seconds", waited, [], {(): self._queue_age})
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


def _counters(name: str, meaning: str, labels: list[str], counts: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(f"batch_budget_{name}", meaning, labels=labels)
    for values, count in counts.items():
        family.add_metric(values, count)
    return family


def _histograms(
    name: str, meaning: str, labels: list[str], histograms: Mapping[tuple[str, ...], Histogram]
) -> Metric:
    family = HistogramMetricFamily(f"batch_budget_{name}", meaning, labels=labels)
    for values, each in histograms.items():
        edges = [*(str(float(edge)) for edge in each.edges_s), "+Inf"]
        family.add_metric(
            values, list(zip(edges, accumulate(each.counts), strict=True)), each.sum_s
        )
    return family
