"""A sweep's points: who leads where, and where two curves cross."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise

from harness.analysis.findings import Finding
from harness.analysis.gates import first_failure
from harness.analysis.metrics import Objective
from harness.analysis.ruling import Assessment, Ruling
from harness.analysis.runs import Run, by_load, typical
from harness.records.result import Result
from harness.records.sweep import CONDITIONS, Sweep, Value

Values = dict[str, Value]


@dataclass(frozen=True)
class Point:
    """One contender at one load."""

    policy: str
    """As it was given, without the values."""
    origin: int
    spec: str
    label: str
    values: Values
    runs: list[Run]
    score: float
    """The objective. Infinite where there is none."""
    holds: bool
    """Its vectors are right, and it holds any limits."""

    @property
    def rank(self) -> tuple[bool, float]:
        return not self.holds, self.score

    def figure(self, objective: Objective) -> float | None:
        return typical(self.runs, objective.of)

    def meets(self, values: Values) -> bool:
        """A point that lacks a name stands at every value of it."""
        return all(self.values.get(name, value) == value for name, value in values.items())


class Swept(Finding, frozen=True):
    """A sweep describes. It proves no winner, since its best point is picked after the fact."""

    points: list[Point]
    contests: list[tuple[Values, list[Point]]]
    """For each load and number of workers and threads, the points there, the best first."""


class Crossover(Finding, frozen=True):
    ahead_below: str
    ahead_above: str
    between: tuple[float, float]
    load: float
    """Interpolated."""


def sweep_values(sweep: Sweep, run: Run) -> Values:
    given = dict(sweep.values[run.trial.policy])
    if "load" in sweep.varied:
        given["load"] = sweep.varied["load"][run.trial.scenario]
    return {name: given[name] for name in sweep.varied if name in given}


def decide_sweep(result: Result, sweep: Sweep, contenders: Sequence[Assessment]) -> Ruling:
    objective, limits = Objective.parse(result.plan.objective), result.plan.limits
    points = [
        Point(
            sweep.policies[origin],
            origin,
            contender.info.spec,
            contender.info.label,
            sweep_values(sweep, runs[0]),
            runs,
            math.inf if (score := typical(runs, objective.of)) is None else score,
            all(run.vectors_equal for run in runs) and not (limits and first_failure(limits, runs)),
        )
        for origin, contender in zip(sweep.origins, contenders, strict=True)
        for runs in by_load(contender.runs)
    ]
    cells: list[Values] = [{}]
    for name in filter(sweep.varied.__contains__, reversed(CONDITIONS)):
        cells = [cell | {name: value} for cell in cells for value in sweep.varied[name]]
    contests = [
        (cell, sorted(there, key=lambda point: point.rank))
        for cell in cells
        if (there := [point for point in points if point.meets(cell)])
    ]
    return Ruling("inconclusive", contenders[0].info, Swept(points, contests))


def crossovers(swept: Swept, margin: float) -> Iterator[Crossover]:
    """Where two contenders change places as the load rises. A lead within `margin` is none."""
    curves: dict[str, dict[float, float]] = {}
    for point in swept.points:
        if isinstance(load := point.values.get("load"), float):
            curves.setdefault(point.label, {})[load] = min(max(point.score, 1e-9), 1e12)
    for (one, ours), (other, theirs) in combinations(curves.items(), 2):
        gaps = [(at, math.log(ours[at] / theirs[at])) for at in sorted(ours.keys() & theirs)]
        clear = [(at, gap) for at, gap in gaps if abs(gap) > math.log1p(margin)]
        for (low, before), (high, after) in pairwise(clear):
            if before * after < 0:
                names = (one, other) if before < 0 else (other, one)
                (a, x), (b, y) = next(
                    pair for pair in pairwise(gaps) if pair[0][0] >= low and pair[1][1] * after > 0
                )
                yield Crossover(*names, (low, high), a + (b - a) * x / (x - y))
