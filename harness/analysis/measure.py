"""From a trial's record to its figures."""

import math
from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

from harness.analysis.calls import whole_calls
from harness.analysis.metrics import (
    ClassMetrics,
    Metrics,
    counted_requests,
    latencies_ms,
    paused_ns,
    waits_ms,
)
from harness.core.collector import without_collector
from harness.core.percentiles import spread
from harness.core.request import NS_PER_MS, NS_PER_S, Outcome
from harness.records.plan import Plan
from harness.records.result import Scenario
from harness.records.trial import Trial


@without_collector()
def measure(plan: Plan, scenario: Scenario, trial: Trial) -> Metrics:
    latency = latencies_ms(scenario, trial)
    waited = waits_ms(scenario, trial)
    counted = counted_requests(scenario, trial)
    completed = [i for i in counted if latency[i] < math.inf]
    by_class: dict[str, list[int]] = defaultdict(list)
    for index in counted:
        by_class[scenario.class_name[index]].append(index)
    tally = Counter(trial.outcome)
    reasons: dict[str, dict[str, int]] = {}
    for (outcome, reason), count in Counter(zip(trial.outcome, trial.reason, strict=True)).items():
        if reason is not None:
            reasons.setdefault(outcome.value, {})[reason] = count

    calls = whole_calls(scenario, latency, counted)

    def spreads(members: list[int]) -> dict[str, Any]:
        texts = whole = spread([latency[i] for i in members])
        if calls:
            whole = spread(dict(calls.get(i, (i, latency[i])) for i in members).values())
        return {"latency_ms": texts, "call_latency_ms": None if scenario.calls is None else whole}

    offered, cancelled = len(latency), tally[Outcome.CANCELLED]
    errors = len(counted) - len(completed)
    # A batch whose members were all cancelled runs on after the last outcome.
    ends_ns = [max(trial.end_ns), *(batch.end_ns or 0 for batch in trial.batches or ())]
    elapsed_ns = max(max(ends_ns) - scenario.arrival_ns[0], 1)
    ages = (waited[i] if latency[i] < math.inf else math.inf for i in counted)
    return Metrics(
        offered=offered,
        outcomes={outcome.value: tally[outcome] for outcome in Outcome},
        reasons=reasons,
        not_counted={"cancelled": cancelled, "refused": offered - len(counted) - cancelled},
        counted=len(counted),
        errors=errors,
        error_share=errors / len(counted) if counted else 0.0,
        truncated=scenario.truncated,
        **spreads(counted),
        completed_only_latency_ms=spread([latency[i] for i in completed]),
        queue_age_ms=None if trial.batches is None else spread(ages),
        classes={
            name: ClassMetrics(
                completed=sum([latency[i] < math.inf for i in members]),
                **spreads(members),
                oldest_age_ms=max([waited[i] for i in members]),
            )
            for name, members in by_class.items()
        },
        elapsed_ms=elapsed_ns / NS_PER_MS,
        throughput_per_s=len(completed) * NS_PER_S / elapsed_ns,
        reordered=any(a > b for a, b in pairwise([trial.end_ns[i] for i in completed])),
        peak_rss_mb=trial.memory.peak_mb if trial.memory else None,
        resting_rss_mb=trial.memory.resting_mb if trial.memory else None,
        **_batch_figures(plan, scenario, trial, elapsed_ns),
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
        "pauses": sum([len(batch.pauses) for batch in trial.batches]),
        "paused_ms": spread([ns / NS_PER_MS for ns in paused_ns(trial) if ns is not None]),
    }
