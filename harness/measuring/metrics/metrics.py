"""Computing a trial's figures from its record.

Percentiles and the error share count every offered request but two kinds that no policy can help:
those that the caller cancelled, and those that the manifest refuses. Any other request that never
completed is infinitely late, so overload cannot look fast.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from harness.measuring.records.result import Plan, PolicyInfo, Scenario
from harness.scheduling.request import NS_PER_MS, NS_PER_S, REFUSED_BY_MANIFEST, Outcome
from harness.scheduling.trial import BatchRecord, Trial
from harness.system.bulk import without_collector
from harness.system.percentiles import Spread, spread_of_sorted

_MOST_CLASSES = 8
Places = NDArray[np.intp]


def call_names(scenario: Scenario) -> list[str | None]:
    """For each request. None is a call of its own."""
    names = {index: name for name, members in (scenario.calls or {}).items() for index in members}
    return [names.get(index) for index in range(len(scenario.id))]


def has_calls(scenario: Scenario) -> bool:
    """Whether some call has several texts, so that the figures of calls and of texts differ."""
    return any(len(members) > 1 for members in (scenario.calls or {}).values())


def whole_calls(
    scenario: Scenario, latency_ms: Sequence[float], counted: Sequence[int]
) -> dict[int, tuple[int, float]]:
    """For each counted text of a named call: that call's first counted text, and its latency."""
    found: dict[int, tuple[int, float]] = {}
    wanted, at_ns = set(counted if scenario.calls else ()), scenario.arrival_ns
    for members in (scenario.calls or {}).values():
        if own := [index for index in members if index in wanted]:
            took_ms = max(latency_ms[i] + (at_ns[i] - at_ns[own[0]]) / NS_PER_MS for i in own)
            found |= dict.fromkeys(own, (own[0], took_ms))
    return found


@dataclass(frozen=True)
class ClassMetrics:
    completed: int
    latency_ms: Spread
    oldest_age_ms: float
    """The longest that one of its requests waited, whether or not it ever ran."""
    call_latency_ms: Spread | None = None
    """Of the calls that hold one of its texts."""


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """The field names are the keys of `--json`. None is what the trial could not see."""

    offered: int
    outcomes: dict[str, int]
    reasons: dict[str, dict[str, int]]
    not_counted: dict[str, int]
    counted: int
    errors: int
    error_share: float
    truncated: int
    latency_ms: Spread
    call_latency_ms: Spread | None
    completed_only_latency_ms: Spread
    queue_age_ms: Spread | None
    classes: dict[str, ClassMetrics]
    elapsed_ms: float
    throughput_per_s: float
    reordered: bool
    peak_rss_mb: float | None
    resting_rss_mb: float | None
    graphs: list[str] | None = None
    batches: int | None = None
    used_positions: int | None = None
    occupied_positions: int | None = None
    padding_share: float | None = None
    mean_batch_size: float | None = None
    slot_occupancy: float | None = None
    busy_ms: float | None = None
    utilisation: float | None = None
    pauses: int | None = None
    paused_ms: Spread | None = None
    """Of each request that started: how long its batch was paused before its outcome."""

    @property
    def queue_age_max_ms(self) -> float | None:
        return self.queue_age_ms.max if self.queue_age_ms else None

    def largest_classes(self) -> list[str]:
        """As many as a table has room for, the largest first."""
        names = sorted(self.classes, key=lambda name: -self.classes[name].latency_ms.n)
        return names[:_MOST_CLASSES]


def is_counted(outcome: Outcome, reason: str | None) -> bool:
    return outcome is not Outcome.CANCELLED and reason not in REFUSED_BY_MANIFEST


def counted_requests(scenario: Scenario, trial: Trial, class_name: str | None = None) -> list[int]:
    """The places of those that count: in one class, or in all."""
    counted = [i for i, ok in enumerate(map(is_counted, trial.outcome, trial.reason)) if ok]
    return [i for i in counted if class_name in (None, scenario.class_name[i])]


def has_slots(policy: PolicyInfo) -> bool:
    """False where tokens bound a batch: `max_batch` is then a safeguard, and no aim to fill."""
    return "max_tokens" not in policy.settings


def latencies_ms(scenario: Scenario, trial: Trial) -> list[float]:
    """For each request: from its scheduled arrival to its vector, or infinity."""
    return [
        (end_ns - arrival_ns) / NS_PER_MS if outcome is Outcome.COMPLETED else math.inf
        for arrival_ns, end_ns, outcome in zip(
            scenario.arrival_ns, trial.end_ns, trial.outcome, strict=True
        )
    ]


def left_queue_ns(trial: Trial) -> list[int]:
    """For each request: when a worker took it, or else when it got its outcome."""
    return [
        end_ns if dispatch_ns is None else dispatch_ns
        for dispatch_ns, end_ns in zip(trial.dispatch_ns, trial.end_ns, strict=True)
    ]


def paused_ns(trial: Trial) -> list[int | None]:
    """For each request: how long it was paused. None if it never started."""
    found: list[int | None] = [None] * len(trial.batch)
    for batch in trial.batches or ():
        # A request can outlast its batch's last step only by being paused until its outcome.
        last_ns = math.inf if batch.end_ns is None else batch.end_ns
        for index in batch.members:
            end_ns = trial.end_ns[index]
            total_ns = round(end_ns - last_ns) if end_ns > last_ns else 0
            for pause in batch.pauses:
                total_ns += max(min(pause.end_ns, end_ns) - pause.start_ns, 0)
            found[index] = total_ns
    return found


def running_spans(trial: Trial, batch: BatchRecord) -> list[tuple[int, int]]:
    """When it held its worker: once, and again after each pause."""
    if not batch.pauses:  # Nearly every batch of a long trace, so it is worth a short cut.
        return [(batch.dispatch_ns, max(batch.dispatch_ns, batch_end_ns(trial, batch)))]
    starts = [batch.dispatch_ns, *(pause.end_ns for pause in batch.pauses)]
    stops = [*(pause.start_ns for pause in batch.pauses), batch_end_ns(trial, batch)]
    return [(start, max(start, stop)) for start, stop in zip(starts, stops, strict=True)]


def batch_end_ns(trial: Trial, batch: BatchRecord) -> int:
    """A batch that the drain cut short held its worker until its last member's outcome."""
    if batch.end_ns is not None:
        return batch.end_ns
    return max(batch.dispatch_ns, *(trial.end_ns[index] for index in batch.members))


def places_by_class(scenario: Scenario, among: Places) -> dict[str, Places]:
    """Split these requests by class, in the order in which the classes first come among them."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(scenario.class_name))}
    classes = np.fromiter(map(numbers.__getitem__, scenario.class_name), np.int32)[among]
    order = np.argsort(classes, kind="stable")
    parts = (
        np.split(among[order], np.flatnonzero(np.diff(classes[order])) + 1) if len(among) else []
    )
    return {scenario.class_name[own[0]]: own for own in sorted(parts, key=lambda own: own[0])}


def _spread(values: NDArray[np.float64]) -> Spread:
    return spread_of_sorted(cast(Sequence[float], np.sort(values).astype(float, copy=False).data))


@without_collector()
def measure(plan: Plan, scenario: Scenario, trial: Trial) -> Metrics:
    """The columns are arrays, since lists of a million numbers take four times the memory."""
    # A batch whose members were all cancelled runs on after the last outcome.
    last_ns = max(chain(trial.end_ns, (batch.end_ns or 0 for batch in trial.batches or ())))
    elapsed_ns = max(last_ns - scenario.arrival_ns[0], 1)
    batch_figures = _batch_figures(plan, scenario, trial, elapsed_ns)
    arrival_ns, end_ns = np.array(scenario.arrival_ns), np.array(trial.end_ns)
    is_done = np.array([outcome is Outcome.COMPLETED for outcome in trial.outcome])
    latency = np.where(is_done, (end_ns - arrival_ns) / NS_PER_MS, math.inf)
    waited = (np.array(left_queue_ns(trial)) - arrival_ns) / NS_PER_MS
    counted = np.flatnonzero([*map(is_counted, trial.outcome, trial.reason)])
    completed = counted[is_done[counted]]
    tally = Counter(trial.outcome)
    reasons: dict[str, dict[str, int]] = {}
    for (outcome, reason), count in Counter(zip(trial.outcome, trial.reason, strict=True)).items():
        if reason is not None:
            reasons.setdefault(outcome.value, {})[reason] = count

    calls = whole_calls(scenario, latency.tolist(), counted.tolist()) if scenario.calls else {}

    def spreads(members: Places) -> dict[str, Any]:
        texts = whole = _spread(latency[members])
        if calls:
            by_call = dict(calls.get(i, (i, latency[i])) for i in members.tolist())
            whole = _spread(np.fromiter(by_call.values(), float))
        return {"latency_ms": texts, "call_latency_ms": None if scenario.calls is None else whole}

    offered, cancelled = len(latency), tally[Outcome.CANCELLED]
    errors = len(counted) - len(completed)
    return Metrics(
        offered=offered,
        outcomes={outcome.value: tally[outcome] for outcome in Outcome},
        reasons=reasons,
        not_counted={"cancelled": cancelled, "refused": offered - len(counted) - cancelled},
        counted=len(counted),
        errors=errors,
        error_share=errors / len(counted) if errors else 0.0,
        truncated=scenario.truncated,
        **spreads(counted),
        completed_only_latency_ms=_spread(latency[completed]),
        queue_age_ms=None
        if trial.batches is None
        else _spread(np.where(is_done, waited, math.inf)[counted]),
        classes={
            name: ClassMetrics(
                completed=int(is_done[members].sum()),
                **spreads(members),
                oldest_age_ms=float(waited[members].max()),
            )
            for name, members in places_by_class(scenario, counted).items()
        },
        elapsed_ms=elapsed_ns / NS_PER_MS,
        throughput_per_s=len(completed) * NS_PER_S / elapsed_ns,
        reordered=bool((np.diff(end_ns[completed]) < 0).any()),
        peak_rss_mb=trial.memory.peak_mb if trial.memory else None,
        resting_rss_mb=trial.memory.resting_mb if trial.memory else None,
        **batch_figures,
    )


def _batch_figures(plan: Plan, scenario: Scenario, trial: Trial, elapsed_ns: int) -> dict[str, Any]:
    if trial.batches is None:
        return {}
    used = occupied = members = busy_ns = 0
    for batch in trial.batches:
        tokens = sum([scenario.length[index] for index in batch.members])
        used += tokens
        occupied += tokens if batch.width is None else batch.width * len(batch.members)
        members += len(batch.members)
        busy_ns += batch.busy_ns
    mean_size = members / len(trial.batches) if trial.batches else None
    max_batch = plan.policies[trial.policy].max_batch
    return {
        "graphs": sorted({batch.graph for batch in trial.batches}),
        "batches": len(trial.batches),
        "used_positions": used,
        "occupied_positions": occupied,
        "padding_share": 1 - used / occupied if occupied else None,
        "mean_batch_size": mean_size,
        "slot_occupancy": mean_size / max_batch if mean_size and max_batch else None,
        "busy_ms": busy_ns / NS_PER_MS,
        "utilisation": busy_ns / (elapsed_ns * plan.conditions_of(trial.policy).workers),
        "pauses": sum([len(batch.real_pauses) for batch in trial.batches if batch.pauses]),
        "paused_ms": _spread(
            np.array([ns for ns in paused_ns(trial) if ns is not None]) / NS_PER_MS
        ),
    }
