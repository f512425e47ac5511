"""Trials with their figures, grouped as gates, verdicts and reports want them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_high

from harness.analysis.metrics import Metrics, measure
from harness.analysis.queueing import Starvation, worst_starvation
from harness.analysis.validity import invalid_because
from harness.records.plan import Plan
from harness.records.result import Result, Scenario
from harness.records.trial import Trial


@dataclass(frozen=True)
class Run:
    scenario: Scenario
    trial: Trial
    metrics: Metrics
    invalid_because: list[str]

    @property
    def valid(self) -> bool:
        return not self.invalid_because

    @property
    def vectors_equal(self) -> bool:
        """True also where no vector was checked."""
        return self.trial.equality is None or self.trial.equality.passed

    @cached_property
    def starvation(self) -> Starvation | None:
        return worst_starvation(self.scenario, self.trial)


def assess(plan: Plan, scenario: Scenario, trial: Trial) -> Run:
    metrics = measure(plan, scenario, trial)
    return Run(scenario, trial, metrics, invalid_because(trial.health, plan.conditions, metrics))


def runs_of(result: Result, trials: Iterable[Trial]) -> list[Run]:
    return [assess(result.plan, result.scenarios[trial.scenario], trial) for trial in trials]


def by_load(runs: Iterable[Run]) -> list[list[Run]]:
    """The runs of each load scenario, in order of rounds. Checks are left out."""
    groups: dict[int, list[Run]] = {}
    for run in sorted(runs, key=lambda run: (run.trial.scenario, run.trial.round)):
        if run.scenario.role == "load":
            groups.setdefault(run.trial.scenario, []).append(run)
    return list(groups.values())


def trusted(runs: Sequence[Run]) -> Sequence[Run]:
    """The valid runs; or, where there is none, all of them, and the verdict then says so."""
    return [run for run in runs if run.valid] or runs


def typical(runs: Sequence[Run], figure: Callable[[Metrics], float | None]) -> float | None:
    """The median over trusted runs. Of two middle values it takes the worse."""
    values = [value for run in trusted(runs) if (value := figure(run.metrics)) is not None]
    return median_high(values) if values else None


def typical_run(runs: Sequence[Run]) -> Run:
    """The trusted run with the median p95: the one to draw."""
    ordered = sorted(trusted(runs), key=lambda run: run.metrics.latency_ms.p95 or 0)
    return ordered[len(ordered) // 2]
