"""Trials with their figures and validity, grouped as gates, verdicts and reports want them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_high

from msgspec.structs import replace

from harness.analysis import validity
from harness.analysis.delays import PARTS, Part, Times, delays_ns, slowest
from harness.analysis.measure import measure
from harness.analysis.metrics import Metrics, Objective
from harness.analysis.starvation import Starvation, worst_starvation
from harness.core.request import NS_PER_MS
from harness.records.plan import Plan
from harness.records.result import Result, Scenario
from harness.records.trial import Clock, Equality, Method, Trial


@dataclass(frozen=True)
class Run:
    scenario: Scenario
    trial: Trial
    metrics: Metrics
    doubts: list[validity.Doubt]
    workers: int = 1
    alone: bool = False
    """Its policy never puts two requests in a batch."""

    @property
    def valid(self) -> bool:
        return not self.doubts

    @property
    def vectors_equal(self) -> bool:
        """True also where no vector was checked."""
        return self.trial.equality is None or self.trial.equality.passed

    @property
    def vectors_checked(self) -> bool:
        """False also where the check ran, and had no vector to compare."""
        equality = self.trial.equality
        return equality is not None and (equality.compared > 0 or not equality.passed)

    @cached_property
    def starvation(self) -> Starvation | None:
        return worst_starvation(self.scenario, self.trial)

    @cached_property
    def delays_ns(self) -> Times | None:
        return delays_ns(self.scenario, self.trial, self.workers, self.alone)

    def took_ms(self, request: int) -> float:
        """From its arrival to its outcome."""
        return (self.trial.end_ns[request] - self.scenario.arrival_ns[request]) / NS_PER_MS

    def parts_ms(self, request: int) -> dict[Part, float | None]:
        if self.delays_ns is None:
            return dict.fromkeys(PARTS)
        return dict(zip(PARTS, (self.delays_ns[request] / NS_PER_MS).tolist(), strict=True))

    @cached_property
    def slowest(self) -> list[int]:
        return slowest(self.scenario, self.trial)


def assess(plan: Plan, scenario: Scenario, trial: Trial) -> Run:
    if trial.length is not None:
        scenario = replace(scenario, length=trial.length, truncated=trial.truncated)
    metrics, conditions = measure(plan, scenario, trial), plan.conditions_of(trial.policy)
    doubts = validity.doubts(trial, conditions, metrics)
    alone = plan.policies[trial.policy].max_batch == 1
    return Run(scenario, trial, metrics, doubts, conditions.workers, alone)


def runs_of(result: Result, trials: Iterable[Trial]) -> list[Run]:
    return [assess(result.plan, result.scenarios[trial.scenario], trial) for trial in trials]


def method_of(result: Result) -> tuple[Method, Clock]:
    if result.basis == "predicted":
        return "simulated", "virtual"
    if result.trials:
        return result.trials[0].method, result.trials[0].clock
    return ("interleaved", "cpu") if result.plan.interleave else ("real-time", "wall")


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


def typical_run(runs: Sequence[Run], class_name: str | None = None) -> Run:
    """The trusted run with the median p95, of one class or of all: the one to draw."""
    p95 = Objective("p95", class_name)
    ordered = sorted(trusted(runs), key=lambda run: p95.of(run.metrics) or 0)
    return ordered[len(ordered) // 2]
