"""Finding who waited, and for what: the phases of each request, the queue over time, and
starvation.
"""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from harness.measuring.metrics.metrics import (
    counted_requests,
    left_queue_ns,
    paused_ns,
    places_by_class,
    running_spans,
)
from harness.measuring.records.result import Scenario
from harness.scheduling.request import NS_PER_MS, NS_PER_S, WORKER_DIED, WORKER_STALLED, Outcome
from harness.scheduling.trial import Trial

Phase = Literal["waiting for company", "waiting for a worker", "paused", "running"]
"""A queued request waits for company while some worker is free, and for a worker while none is."""
PHASES: tuple[Phase, ...] = get_args(Phase)
Times = NDArray[np.int64]
_SLOWEST_COMPLETED, _SLOWEST_LOST = 3, 2
STARVED_AFTER_NS = NS_PER_S
STARVED_AFTER_BATCHES = 10


def delays_ns(scenario: Scenario, trial: Trial, workers: int, alone: bool) -> Times | None:
    """A row for each request, and a column for each of `PHASES`. None behind a URL.

    A policy that runs each request `alone` never waits for company, even while it hands one over.
    """
    if trial.batches is None:
        return None
    arrival, left = np.array(scenario.arrival_ns), np.array(left_queue_ns(trial))
    until_left, until_arrival = _time_with_no_free_worker(trial, workers, np.stack([left, arrival]))
    for_worker = left - arrival if alone else until_left - until_arrival
    running = [0] * len(arrival)
    for batch in trial.batches:
        for start, stop in running_spans(trial, batch):
            for index in batch.members:
                running[index] += max(min(stop, trial.end_ns[index]) - start, 0)
    paused = [ns or 0 for ns in paused_ns(trial)]
    return np.column_stack([left - arrival - for_worker, for_worker, paused, running])


def largest_part(delays: Times, requests: Sequence[int]) -> tuple[Phase, float]:
    """What took most of these requests' time, and its share of that time."""
    totals = delays[list(requests)].sum(axis=0)
    return PHASES[int(totals.argmax())], float(totals.max() / max(totals.sum(), 1))


def slowest(scenario: Scenario, trial: Trial) -> list[int]:
    """A few counted requests, the worst first. One that never completed is worse than any other."""
    counted = counted_requests(scenario, trial)
    counted.sort(key=lambda index: scenario.arrival_ns[index] - trial.end_ns[index])
    lost = [index for index in counted if trial.outcome[index] is not Outcome.COMPLETED]
    completed = [index for index in counted if trial.outcome[index] is Outcome.COMPLETED]
    return lost[:_SLOWEST_LOST] + completed[:_SLOWEST_COMPLETED]


def _time_with_no_free_worker(trial: Trial, workers: int, until: Times) -> Times:
    """From the start of the replay to each of `until`."""
    spans = [(0, 0)]
    broken_since: dict[int, int] = {}
    for batch in trial.batches or ():
        own = running_spans(trial, batch)
        # No record says when a killed worker's replacement was ready, but its first batch does.
        if batch.worker in broken_since:
            spans.append((min(broken_since.pop(batch.worker), own[0][0]), own[0][0]))
        if batch.failure in (WORKER_DIED, WORKER_STALLED):
            broken_since[batch.worker] = own[-1][1]
        spans += own
    spans += [(since, max(since, *trial.end_ns)) for since in broken_since.values()]
    starts, stops = np.sort(np.array(spans), axis=0).T
    edges = np.unique(np.concatenate([starts, stops]))
    busy = np.searchsorted(starts, edges, "right") - np.searchsorted(stops, edges, "right")
    full = busy >= workers
    before = np.concatenate([[0], np.cumsum(np.diff(edges) * full[:-1])])
    last = np.searchsorted(edges, until, "right") - 1
    return np.asarray(before[last] + (until - edges[last]) * full[last])


@dataclass(frozen=True)
class QueueSeries:
    """The largest value in the interval that ends at each time.

    Behind a URL, "waiting" is all the time until the answer.
    """

    time_ms: list[float]
    depth: list[int]
    oldest_age_ms: list[float]


def queue_series(scenario: Scenario, trial: Trial, points: int) -> QueueSeries:
    arrival, left = np.array(scenario.arrival_ns), np.array(left_queue_ns(trial))
    edges = np.linspace(0, max(*trial.end_ns, 1), points + 1)[1:]
    # Depth peaks at an arrival, and age just before a departure.
    times = np.concatenate([edges.astype(np.int64), arrival, np.maximum(left - 1, 0)])
    came, gone = (np.searchsorted(edge, times, "right") for edge in (arrival, np.sort(left)))
    oldest = np.searchsorted(np.maximum.accumulate(left), times, "right").clip(max=len(left) - 1)
    age = np.where(came > gone, times - arrival[oldest], 0)
    slot = np.searchsorted(edges, times).clip(max=points - 1)
    depths, ages = np.zeros((2, points), np.int64)
    np.maximum.at(depths, slot, came - gone)
    np.maximum.at(ages, slot, age)
    times_ms, ages_ms = ((ns / NS_PER_MS).round(3).tolist() for ns in (edges, ages))
    return QueueSeries(times_ms, depths.tolist(), ages_ms)


@dataclass(frozen=True)
class Starvation:
    class_name: str
    unserved_ms: float
    """The encoder time that others got in one stretch in which this class waited, and got none."""
    passed_over_ms: float
    """The part of it that went to later arrivals or to a bulk call. The rest is plain overload."""
    allowed_ms: float

    @property
    def starved(self) -> bool:
        return self.passed_over_ms > self.allowed_ms


def worst_starvation(scenario: Scenario, trial: Trial) -> Starvation | None:
    """None with no batches to judge by."""
    if not trial.batches:
        return None
    arrival, end = np.array(scenario.arrival_ns), np.array(trial.end_ns)
    bulk = np.isin(np.arange(len(arrival)), scenario.bulk)
    rows, served = array("q"), defaultdict[str, "array[int]"](lambda: array("q"))
    for batch in trial.batches:
        front = min(batch.members)
        for span in running_spans(trial, batch):
            rows.extend((*span, front))
            for name in {scenario.class_name[index] for index in batch.members}:
                served[name].extend(span if span[0] < span[1] else ())
    np.frombuffer(rows, "i8,i8,i8").sort()
    starts, stops, fronts = np.asarray(rows).reshape(-1, 3).T
    mean_batch_ns = sum(batch.busy_ns for batch in trial.batches) / len(trial.batches)
    allowed_ns = max(STARVED_AFTER_NS, STARVED_AFTER_BATCHES * mean_batch_ns)
    members = places_by_class(scenario, np.arange(len(arrival)))

    def others_ns(since: int, until: int, chosen: NDArray[np.bool_]) -> int:
        """Of the stretch, how long some chosen batch ran."""
        chosen = chosen & (starts < until) & (stops > since)
        begun, over = starts[chosen].clip(since, until), stops[chosen].clip(since, until)
        covered = np.maximum.accumulate(np.concatenate([[since], over]))
        return int((covered[1:] - np.maximum(begun, covered[:-1])).clip(min=0).sum())

    found = [Starvation(scenario.class_name[0], 0, 0, allowed_ns / NS_PER_MS)]
    stretches = [
        (int(until - since), int(since), name)
        for name, own in members.items()
        for since, until in _longest_waits(arrival[own], end[own], served[name], allowed_ns)
    ]
    for place, (length, since, name) in enumerate(sorted(stretches, reverse=True)):
        if place and length <= allowed_ns:
            break
        own = members[name]
        oldest = own[end[own] > since][0]
        passing = (fronts > oldest) | (bulk[fronts] & ~bulk[oldest])
        spent = (others_ns(since, since + length, some) for some in (fronts >= 0, passing))
        found.append(Starvation(name, *(ns / NS_PER_MS for ns in (*spent, allowed_ns))))
    return max(found, key=lambda each: (each.starved, each.unserved_ms))


def _longest_waits(
    arrival: Times, end: Times, served: Sequence[int], allowed_ns: float
) -> list[tuple[int, int]]:
    """Stretches with a request open and none running: the longest, and any that is too long.

    `served` has each running span's start and stop, in turn. `end` is overwritten.
    """
    spans, reach = np.asarray(served, np.int64).reshape(-1, 2), np.maximum.accumulate(end, out=end)
    closed = np.flatnonzero(arrival[1:] > reach[:-1])
    # It waits in the gaps between the spans in which it is served or has no request open.
    starts = np.concatenate([spans[:, 0], reach[closed], reach[-1:]])
    stops = np.concatenate([arrival[:1], spans[:, 1], arrival[closed + 1]])
    starts.sort()
    stops.sort()
    lengths = np.subtract(starts, stops, out=starts)
    wanted = sorted({*np.flatnonzero(lengths > allowed_ns), lengths.argmax()})
    return [(stops[gap], stops[gap] + lengths[gap]) for gap in wanted if lengths[gap] > 0]
