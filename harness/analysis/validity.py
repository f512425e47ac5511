"""When the harness's own timings cannot be trusted: each reason with its remedy."""

import math

from harness.analysis.metrics import Metrics
from harness.records.plan import Conditions
from harness.records.trial import Health

LATE_MS = 2.0
LATE_SHARE = 0.1
"""Lateness matters once its p95 exceeds both `LATE_MS` and this share of the latency's p95."""
HARNESS_CPUS = 0.5
"""Kept free for the driver and the memory sampler."""
LEAST_BUSY_CPUS = 0.25
STOLEN_SHARE = 0.1
THROTTLED_SHARE = 0.01


def invalid_because(health: Health | None, conditions: Conditions, metrics: Metrics) -> list[str]:
    if health is None:
        return []
    reasons = []
    wanted = conditions.threads * conditions.workers
    if wanted > health.cpus:
        reasons.append(
            f"--threads {conditions.threads} times --workers {conditions.workers} exceeds the "
            f"{health.cpus:g} CPUs really available; lower one of them"
        )
    p95_ms = metrics.completed_only_latency_ms.p95 or math.inf
    if health.lateness_p95_ms > max(LATE_MS, LATE_SHARE * p95_ms):
        reasons.append(
            f"the driver ran late (p95 {health.lateness_p95_ms:.1f} ms); leave it a free CPU, "
            "or lower --load"
        )
    return reasons + disturbances(health, wanted)


def disturbances(health: Health, wanted: int) -> list[str]:
    """What else held the machine, for a job that needed `wanted` CPUs."""
    reasons = []
    spare = max(LEAST_BUSY_CPUS, (health.allowed_cpus or health.cpus) - wanted - HARNESS_CPUS)
    if health.other_cpus is not None and health.other_cpus > spare:
        reasons.append(
            f"the machine was busy (other programs used {health.other_cpus:.1f} CPUs); "
            "stop them and run again"
        )
    if health.stolen_share > STOLEN_SHARE:
        reasons.append(
            f"the machine was busy (its host took {health.stolen_share:.0%} of the CPU time); "
            "use a dedicated machine"
        )
    if health.throttled_share > THROTTLED_SHARE:
        reasons.append(
            f"a CPU quota throttled the trial for {health.throttled_share:.0%} of its time; "
            "raise the quota, or lower --threads or --workers"
        )
    return reasons
