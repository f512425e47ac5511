"""Which class went longest with no encoder time. It needs no request to have completed."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.analysis.delays import Times
from harness.analysis.metrics import running_spans
from harness.core.request import NS_PER_MS, NS_PER_S
from harness.records.result import Scenario
from harness.records.trial import Trial

STARVED_AFTER_NS = NS_PER_S
STARVED_AFTER_BATCHES = 10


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


def in_bulk(scenario: Scenario) -> NDArray[np.bool_]:
    """For each request: whether it belongs to a bulk call."""
    return np.isin(np.arange(len(scenario.id)), scenario.bulk)


def worst_starvation(scenario: Scenario, trial: Trial) -> Starvation | None:
    """None with no batches to judge by."""
    if not trial.batches:
        return None
    arrival, end, bulk = np.array(scenario.arrival_ns), np.array(trial.end_ns), in_bulk(scenario)
    rows, served = [], defaultdict(list)
    for batch in trial.batches:
        front = min(batch.members)
        for span in running_spans(trial, batch):
            rows.append((*span, front))
            for name in {scenario.class_name[index] for index in batch.members}:
                served[name].append(span)
    starts, stops, fronts = np.array(sorted(rows)).T
    mean_batch_ns = sum([batch.busy_ns for batch in trial.batches]) / len(trial.batches)
    allowed_ns = max(STARVED_AFTER_NS, STARVED_AFTER_BATCHES * mean_batch_ns)
    members = defaultdict(list)
    for index, name in enumerate(scenario.class_name):
        members[name].append(index)

    def others_ns(since: int, until: int, chosen: NDArray[np.bool_]) -> int:
        """Of the stretch, how long some chosen batch ran."""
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
        own = np.array(members[name])
        oldest = own[end[own] > since][0]
        passing = (fronts > oldest) | (bulk[fronts] & ~bulk[oldest])
        spent = (others_ns(since, since + length, some) for some in (fronts >= 0, passing))
        found.append(Starvation(name, *(ns / NS_PER_MS for ns in (*spent, allowed_ns))))
    return max(found, key=lambda each: (each.starved, each.unserved_ms))


def _longest_waits(
    arrival: Times, end: Times, served: list[tuple[int, int]], allowed_ns: float
) -> list[tuple[int, int]]:
    """Stretches with a request open and none running: the longest, and any that is too long."""
    starts, stops = np.array(served, np.int64).reshape(-1, 2).T
    times = np.unique(np.concatenate([arrival, end, starts, stops]))

    def within(since: Times, until: Times) -> NDArray[np.bool_]:
        counts = [np.searchsorted(np.sort(each), times, "right") for each in (since, until)]
        return np.asarray(counts[0] > counts[1])

    waits = np.concatenate([[False], within(arrival, end) & ~within(starts, stops)])
    stretches = times[np.flatnonzero(waits[1:] != waits[:-1])].reshape(-1, 2)
    lengths = stretches[:, 1] - stretches[:, 0]
    wanted = (lengths > allowed_ns) | (
        np.arange(len(lengths)) == lengths.argmax() if len(lengths) else False
    )
    return [(since, until) for since, until in stretches[wanted].tolist()]
