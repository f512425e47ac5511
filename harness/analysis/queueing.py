"""The queue over time, and who starved in it. Neither needs any request to have completed."""

from dataclasses import dataclass

import numpy as np

from harness.analysis.metrics import left_queue_ns
from harness.core.request import NS_PER_MS, NS_PER_S
from harness.records.result import Scenario
from harness.records.trial import Trial

STARVED_AFTER_NS = NS_PER_S
STARVED_AFTER_BATCHES = 10


@dataclass(frozen=True)
class QueueSeries:
    """The largest value in the interval that ends at each time.

    Behind a URL, "waiting" is all the time until the answer.
    """

    time_ms: list[float]
    depth: list[int]
    oldest_age_ms: list[float]


@dataclass(frozen=True)
class Starvation:
    class_name: str
    overtaken_ms: float
    """One of its requests still waited while a batch ran whose members all came this much later."""
    allowed_ms: float

    @property
    def starved(self) -> bool:
        return self.overtaken_ms > self.allowed_ms


def queue_series(scenario: Scenario, trial: Trial, points: int) -> QueueSeries:
    arrival, left = np.array(scenario.arrival_ns), np.array(left_queue_ns(trial))
    edges = np.linspace(0, max(*trial.end_ns, 1), points + 1)[1:]
    # Depth peaks at an arrival, and age just before a departure.
    times = np.concatenate([edges.astype(np.int64), arrival, np.maximum(left - 1, 0)])
    depth = np.searchsorted(arrival, times, "right") - np.searchsorted(
        np.sort(left), times, "right"
    )
    oldest = np.searchsorted(np.maximum.accumulate(left), times, "right").clip(max=len(left) - 1)
    age = np.where(depth > 0, times - arrival[oldest], 0)
    slot = np.searchsorted(edges, times).clip(max=points - 1)
    peaks = np.zeros((2, points), np.int64)
    np.maximum.at(peaks[0], slot, depth)
    np.maximum.at(peaks[1], slot, age)
    return QueueSeries(
        (edges / NS_PER_MS).round(3).tolist(),
        peaks[0].tolist(),
        (peaks[1] / NS_PER_MS).round(3).tolist(),
    )


def worst_starvation(scenario: Scenario, trial: Trial) -> Starvation | None:
    """The class that was overtaken the most; None with no batches to judge by.

    Age alone cannot tell starvation from overload, in which everyone waits. Being overtaken can:
    under any load it is zero for a policy that serves the oldest request first.
    """
    if not trial.batches:
        return None
    arrival, left = np.array(scenario.arrival_ns), np.array(left_queue_ns(trial))
    dispatched = np.array([batch.dispatch_ns for batch in trial.batches])
    front = np.maximum.accumulate(arrival[[min(batch.members) for batch in trial.batches]])
    before = np.searchsorted(dispatched, left, "left") - 1
    overtaken = np.where(before >= 0, front[before] - arrival, 0)
    worst = int(overtaken.argmax())
    mean_batch_ns = sum([batch.busy_ns for batch in trial.batches]) / len(trial.batches)
    return Starvation(
        scenario.class_name[worst],
        max(int(overtaken[worst]), 0) / NS_PER_MS,
        max(STARVED_AFTER_NS, STARVED_AFTER_BATCHES * mean_batch_ns) / NS_PER_MS,
    )
