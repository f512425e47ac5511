"""Where each request's time went, from its arrival to its outcome."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from harness.analysis.metrics import (
    counted_requests,
    left_queue_ns,
    paused_ns,
    running_spans,
)
from harness.core.request import WORKER_DIED, WORKER_STALLED, Outcome
from harness.records.result import Scenario
from harness.records.trial import Trial

Part = Literal["waiting for company", "waiting for a worker", "paused", "running"]
"""A queued request waits for company while some worker is free, and for a worker while none is."""
PARTS: tuple[Part, ...] = get_args(Part)

Times = NDArray[np.int64]

_SLOWEST_COMPLETED, _SLOWEST_LOST = 3, 2


def delays_ns(scenario: Scenario, trial: Trial, workers: int, alone: bool) -> Times | None:
    """A row for each request, and a column for each of `PARTS`. None behind a URL.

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


def largest_part(delays: Times, requests: Sequence[int]) -> tuple[Part, float]:
    """What took most of these requests' time, and its share of that time."""
    totals = delays[list(requests)].sum(axis=0)
    return PARTS[int(totals.argmax())], float(totals.max() / max(totals.sum(), 1))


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
