"""A sweep's record and its points: who leads where, and where two curves cross."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise

from msgspec import Struct

from harness.measuring.metrics.objective import Objective, limits_on
from harness.measuring.metrics.runs import Run, by_load, lost_share, trusted, typical
from harness.measuring.records.result import Part, Result
from harness.measuring.verdict.gates import first_failure
from harness.measuring.verdict.ranking import Answer, Assessment, rank, score
from harness.measuring.verdict.summary import Summary

Value = bool | int | float | str | None
"""A list is spelled as a spec has it."""
CONDITIONS = ("load", "workers", "threads")
"""What a policy is given, and does not choose. Only points that share these are rivals."""
Values = dict[str, Value]


class Sweep(Struct, frozen=True, kw_only=True):
    varied: dict[str, list[Value]]
    """In the order given. The values of `load` are the scenarios'."""
    policies: list[str]
    """As they were given."""
    origins: list[int]
    """For each of the plan's contenders, its place in `policies`."""
    values: list[dict[str, Value]]
    """For each of them too. It lacks a name that its policy has not, or that its spec fixes."""


@dataclass(frozen=True, eq=False)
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
    def rank(self) -> tuple[bool, float, float]:
        return not self.holds, lost_share(trusted(self.runs)), self.score

    @property
    def rate_per_s(self) -> float | None:
        return self.runs[0].scenario.rate_per_s

    def figure(self, objective: Objective) -> float | None:
        return typical(self.runs, objective.of)

    def meets(self, values: Values) -> bool:
        """A point that lacks a name stands at every value of it."""
        return all(self.values.get(name, value) == value for name, value in values.items())


class Crossover(Struct, frozen=True):
    ahead_below: str
    ahead_above: str
    between: tuple[float, float]
    load: float
    """Interpolated."""


@dataclass(frozen=True, kw_only=True)
class Swept(Answer):
    """A sweep describes. It proves no winner, since its best point is picked after the fact."""

    sweep: Sweep
    points: list[Point]
    contests: list[tuple[Values, list[Point]]]
    """For each load and number of workers and threads, the points there, the best first."""

    @property
    def axes(self) -> list[str]:
        """The varied names: the load first, and then those with most values."""
        varied = self.sweep.varied
        return sorted(varied, key=lambda name: (name != "load", -len(varied[name])))

    def rate_at(self, load: float) -> float:
        first = self.points[0]
        return load * (first.rate_per_s or 0) / float(first.values.get("load") or 1)


SWEEP = Part("sweep", Sweep)


def swept(summary: Summary) -> Swept:
    assert isinstance(summary.answer, Swept)
    return summary.answer


def deciding_figures(summary: Summary) -> list[Objective]:
    """The objective, each figure that failed a point, and the first that has a limit."""
    limits = summary.result.plan.limits
    checks = [first_failure(limits, p.runs) for p in swept(summary).points if not p.holds]
    broken = [check.figure for check in checks if check and check.figure]
    limited = [*limits_on(limits, summary.result.scenarios[0])]
    return list(dict.fromkeys([summary.objective, *broken, *limited[:1]]))


def best_at(points: Sequence[Point], values: Values) -> Point | None:
    return min((p for p in points if p.meets(values)), key=lambda p: p.rank, default=None)


def decide_sweep(result: Result, contenders: Sequence[Assessment]) -> Swept:
    """The usual ranking, in which a contender that fails at fewer loads comes first."""
    objective, limits = Objective.parse(result.plan.objective), result.plan.limits
    sweep = SWEEP.of(result)
    assert sweep is not None
    points = [
        Point(
            sweep.policies[origin],
            origin,
            contender.info.spec,
            contender.label,
            sweep_values(sweep, runs[0]),
            runs,
            score(objective, runs),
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
    held = Counter(point.label for point in points if point.holds)
    ranking = sorted(rank(result, contenders), key=lambda e: (e.has_wrong_vectors, -held[e.label]))
    chosen = ranking[0] if held[ranking[0].label] and not ranking[0].has_wrong_vectors else None
    return Swept("inconclusive", ranking, chosen, sweep=sweep, points=points, contests=contests)


def sweep_values(sweep: Sweep, run: Run) -> Values:
    given = dict(sweep.values[run.trial.policy])
    if "load" in sweep.varied:
        given["load"] = sweep.varied["load"][run.trial.scenario]
    return {name: given[name] for name in sweep.varied if name in given}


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


def spelled(value: Value) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if isinstance(value, str) else str(value).lower()


def setting(values: Values) -> str:
    return ", ".join(f"{name}={spelled(value)}" for name, value in values.items())
