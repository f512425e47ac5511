"""Why a trial's timings cannot be trusted."""

import math
from typing import Literal

from harness.analysis.findings import Finding
from harness.analysis.metrics import Metrics
from harness.records.plan import Conditions
from harness.records.trial import Health, Trial

LATE_MS = 2.0
LATE_SHARE = 0.1
"""Lateness matters once its p95 exceeds both `LATE_MS` and this share of the latency's p95."""
HARNESS_CPUS = 0.5
"""Kept free for the driver and the memory sampler."""
LEAST_BUSY_CPUS = 0.25
WAITED_SHARE = 0.03
STOLEN_SHARE = 0.1
THROTTLED_SHARE = 0.01


class Doubt(Finding, frozen=True):
    kind: Literal["too_few_cpus", "late_ms", "other_cpus", "stolen_share", "throttled_share"]
    figure: float
    conditions: Conditions | None = None


def doubts(trial: Trial, conditions: Conditions, metrics: Metrics) -> list[Doubt]:
    if (health := trial.health) is None:
        return []
    wanted = conditions.threads * conditions.workers
    found = [Doubt("too_few_cpus", health.cpus, conditions)] if wanted > health.cpus else []
    if trial.clock == "cpu":  # That clock leaves out whatever else held the CPU.
        return found
    p95_ms = metrics.completed_only_latency_ms.p95 or math.inf
    if health.lateness_p95_ms > max(LATE_MS, LATE_SHARE * p95_ms):
        found.append(Doubt("late_ms", health.lateness_p95_ms))
    return found + disturbances(health, wanted)


def disturbances(health: Health, wanted: int) -> list[Doubt]:
    """What else held the machine, for a job that needed `wanted` CPUs."""
    spare = max(LEAST_BUSY_CPUS, (health.allowed_cpus or health.cpus) - wanted - HARNESS_CPUS)
    # Work on another CPU that never kept a worker waiting is no reason to discard a trial.
    felt = health.waited_share is None or health.waited_share > WAITED_SHARE
    allowed = (
        (Doubt("other_cpus", health.other_cpus or 0), spare if felt else math.inf),
        (Doubt("stolen_share", health.stolen_share), STOLEN_SHARE),
        (Doubt("throttled_share", health.throttled_share), THROTTLED_SHARE),
    )
    return [doubt for doubt, most in allowed if doubt.figure > most]
