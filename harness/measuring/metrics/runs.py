"""Trials with their figures, and the reasons why a trial's timings cannot be trusted."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_high
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from harness.measuring.metrics.delays import (
    PHASES,
    Phase,
    Starvation,
    Times,
    delays_ns,
    slowest,
    worst_starvation,
)
from harness.measuring.metrics.metrics import Metrics, measure, running_spans
from harness.measuring.metrics.objective import Objective
from harness.measuring.records.result import Plan, Result, Scenario
from harness.scheduling.request import NS_PER_MS
from harness.scheduling.trial import BatchRecord, Conditions, Equality, Health, Trial

LATE_MS = 2.0
LATE_SHARE = 0.1
"""Lateness matters once its p95 exceeds both `LATE_MS` and this share of the latency's p95."""
HARNESS_CPUS = 0.5
"""Kept free for the driver and the memory sampler."""
LEAST_BUSY_CPUS = 0.25
WAITED_SHARE = 0.03
STOLEN_SHARE = 0.1
THROTTLED_SHARE = 0.01
_DOUBTS = {
    "too_few_cpus": "--threads {1.threads} times --workers {1.workers} exceeds the {0:g} CPUs "
    "really available; lower one of them",
    "late_ms": "the load generator ran late (p95 {:.1f} ms); leave it a free CPU, or lower --load",
    "other_cpus": "the machine was busy (other programs used {:.1f} CPUs); stop them and run again",
    "stolen_share": "the machine was busy (its host took {:.0%} of the CPU time); use a dedicated "
    "machine",
    "throttled_share": "a CPU quota throttled the trial for {:.0%} of its time; raise the quota, "
    "or lower --threads or --workers",
}


class InvalidReason(Struct, frozen=True):
    kind: Literal["too_few_cpus", "late_ms", "other_cpus", "stolen_share", "throttled_share"]
    figure: float
    conditions: Conditions | None = None


def invalid_reasons(trial: Trial, conditions: Conditions, metrics: Metrics) -> list[InvalidReason]:
    if (health := trial.health) is None:
        return []
    wanted = conditions.threads * conditions.workers
    found = [InvalidReason("too_few_cpus", health.cpus, conditions)] if wanted > health.cpus else []
    if trial.clock == "cpu":  # That clock leaves out whatever else held the CPU.
        return found
    p95_ms = metrics.completed_only_latency_ms.p95 or math.inf
    if health.lateness_p95_ms > max(LATE_MS, LATE_SHARE * p95_ms):
        found.append(InvalidReason("late_ms", health.lateness_p95_ms))
    return found + disturbances(health, wanted)


def disturbances(health: Health, wanted: int) -> list[InvalidReason]:
    """What else held the machine, for a job that needed `wanted` CPUs."""
    spare = max(LEAST_BUSY_CPUS, (health.allowed_cpus or health.cpus) - wanted - HARNESS_CPUS)
    # Work on another CPU that never kept a worker waiting is no reason to discard a trial.
    felt = health.waited_share is None or health.waited_share > WAITED_SHARE
    allowed = (
        (InvalidReason("other_cpus", health.other_cpus or 0), spare if felt else math.inf),
        (InvalidReason("stolen_share", health.stolen_share), STOLEN_SHARE),
        (InvalidReason("throttled_share", health.throttled_share), THROTTLED_SHARE),
    )
    return [doubt for doubt, most in allowed if doubt.figure > most]


@dataclass(frozen=True)
class Run:
    scenario: Scenario
    trial: Trial
    metrics: Metrics
    invalid_because: list[InvalidReason]
    workers: int = 1
    alone: bool = False
    """Its policy never puts two requests in a batch."""

    @property
    def valid(self) -> bool:
        return not self.invalid_because

    @property
    def vectors_equal(self) -> bool:
        """True also where no vector was checked."""
        return self.trial.equality is None or self.trial.equality.passed

    @property
    def vectors_checked(self) -> bool:
        """False also where the check ran, and had no vector to compare."""
        equality = self.trial.equality
        return equality is not None and (equality.compared > 0 or not equality.passed)

    @property
    def batches(self) -> Sequence[BatchRecord]:
        """None at all behind a URL."""
        return self.trial.batches or ()

    @cached_property
    def spans(self) -> list[tuple[int, int, int]]:
        """Each time that a batch held its worker, in order: the start, the stop and its place."""
        batches = enumerate(self.batches)
        return sorted((*span, n) for n, each in batches for span in running_spans(self.trial, each))

    def tokens(self, requests: Iterable[int]) -> int:
        return sum(self.scenario.length[index] for index in requests)

    @cached_property
    def starvation(self) -> Starvation | None:
        return worst_starvation(self.scenario, self.trial)

    @cached_property
    def delays_ns(self) -> Times | None:
        return delays_ns(self.scenario, self.trial, self.workers, self.alone)

    def took_ms(self, request: int) -> float:
        """From its arrival to its outcome."""
        return (self.trial.end_ns[request] - self.scenario.arrival_ns[request]) / NS_PER_MS

    def parts_ms(self, request: int) -> dict[Phase, float | None]:
        if self.delays_ns is None:
            return dict.fromkeys(PHASES)
        return dict(zip(PHASES, (self.delays_ns[request] / NS_PER_MS).tolist(), strict=True))

    @cached_property
    def slowest(self) -> list[int]:
        return slowest(self.scenario, self.trial)


def assess(plan: Plan, scenario: Scenario, trial: Trial) -> Run:
    if trial.length is not None:
        scenario = replace(scenario, length=trial.length, truncated=trial.truncated)
    metrics, conditions = measure(plan, scenario, trial), plan.conditions_of(trial.policy)
    invalid_because = invalid_reasons(trial, conditions, metrics)
    alone = plan.policies[trial.policy].max_batch == 1
    return Run(scenario, trial, metrics, invalid_because, conditions.workers, alone)


def runs_of(result: Result, trials: Iterable[Trial]) -> list[Run]:
    return [assess(result.plan, result.scenarios[trial.scenario], trial) for trial in trials]


def cpus(plan: Plan, policy: int) -> int:
    conditions = plan.conditions_of(policy)
    return conditions.workers * conditions.threads


def by_load(runs: Iterable[Run]) -> list[list[Run]]:
    """The runs of each load scenario, in order of rounds. Checks are left out."""
    groups: dict[int, list[Run]] = {}
    for run in sorted(runs, key=lambda run: (run.trial.scenario, run.trial.round)):
        if run.scenario.role == "load":
            groups.setdefault(run.trial.scenario, []).append(run)
    return list(groups.values())


def equalities(runs: Iterable[Run]) -> list[Equality]:
    """Of those whose vectors were checked."""
    return [run.trial.equality for run in runs if run.trial.equality]


def trusted(runs: Sequence[Run]) -> Sequence[Run]:
    """The valid runs; or, where there is none, all of them, and the verdict then says so."""
    return [run for run in runs if run.valid] or runs


def typical(runs: Sequence[Run], figure: Callable[[Metrics], float | None]) -> float | None:
    """The median over trusted runs. Of two middle values it takes the worse."""
    values = [value for run in trusted(runs) if (value := figure(run.metrics)) is not None]
    return median_high(values) if values else None


def worst(runs: Sequence[Run], figure: Callable[[Metrics], float | None]) -> float | None:
    """The highest of the loads' medians."""
    values = [value for own in by_load(runs) if (value := typical(own, figure)) is not None]
    return max(values, default=None)


def typical_run(runs: Sequence[Run], class_name: str | None = None) -> Run:
    """The trusted run with the median p95, of one class or of all: the one to draw."""
    p95 = Objective("p95", class_name)
    ordered = sorted(trusted(runs), key=lambda run: p95.of(run.metrics) or 0)
    return ordered[len(ordered) // 2]


def describe_invalid(finding: InvalidReason) -> str:
    return _DOUBTS[finding.kind].format(finding.figure, finding.conditions)


def lost_share(runs: Sequence[Run]) -> float:
    """Of the counted requests of these runs together, the share that did not complete."""
    return sum(r.metrics.errors for r in runs) / max(sum(r.metrics.counted for r in runs), 1)


def ending(outcome: str, reason: str | None) -> str:
    return outcome + (f" ({reason.replace('_', ' ')})" if reason else "")
