"""Comparing a challenger with a baseline on one figure, round by round."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean, geometric_mean, stdev

from msgspec import structs

from harness.measuring.metrics.objective import Objective
from harness.measuring.metrics.runs import Run, by_load, typical
from harness.measuring.records.result import Plan, Result
from harness.measuring.verdict.bootstrap import TrafficBootstrap, bootstrap
from harness.measuring.verdict.statistics import (
    ALPHA,
    Interval,
    Standing,
    around,
    paired_interval,
    standing,
)

EXTRA_LOSS = 0.01
"""With no error budget, how much more of the traffic than the baseline a winner may drop."""
BEYOND_NOISE = 1.5
"""A ratio that, seen in every round, decides before there are enough rounds for an interval."""
LEAST_ROUNDS = 3
"""For such a ratio to win."""
_USUAL_SPREAD = 0.05
"""Of the rounds' log ratios: assumed while there is only one."""
_MORE_ROUNDS = (*range(LEAST_ROUNDS, 10), 10, 12, 15, 20, 25, 30, 40, 50)
LEAST_SHARE = 1e-4
"""A share of zero counts as this, so that it has a ratio."""

Pair = tuple[Run, Run]
"""The challenger's and the baseline's runs of one load in one round, both valid."""


@dataclass(frozen=True)
class Comparison:
    figure: Objective
    values: list[tuple[float | None, float | None]]
    """At each load: the challenger's and the baseline's median run."""
    rounds: list[list[Pair]] = field(repr=False, compare=False)
    """Those that are valid at every load."""
    plan: Plan = field(repr=False)
    model_error: float
    standing: Standing = "open"
    interval: Interval | None = None
    """The challenger's figure over the baseline's. None where the valid pairs give no ratio."""
    note: str | None = None
    """Why the interval does not settle the standing."""
    worse: bool = False
    """The challenger is shown to be worse than the baseline."""

    @cached_property
    def logs(self) -> list[list[float]]:
        """The log ratios of each round."""
        ratios = ((_log_ratio(self.figure, pair) for pair in pairs) for pairs in self.rounds)
        return [[ratio for ratio in own if ratio is not None] for own in ratios]

    @property
    def finite_logs(self) -> list[float]:
        return [fmean(own) for own in self.logs if own and all(map(math.isfinite, own))]

    @property
    def rounds_lower(self) -> int:
        return sum(sum(own) < 0 for own in self.logs)

    @property
    def shown(self) -> Interval | None:
        """The interval, around the quotient of `values`, since readers divide what they see.

        Its own centre, the mean of the rounds' ratios, stays where it excludes that quotient.
        With too few rounds for an interval, the rounds' own range stands for it.
        """
        found, quotients = self.interval, [(a or 0) / (b or math.inf) for a, b in self.values]
        if found is None or not all(0 < each < math.inf for each in quotients):
            return found
        ratio = geometric_mean(quotients)
        ends = [found.low, found.high] if found.bounded else [*map(math.exp, self.finite_logs)]
        return replace(found, ratio=ratio) if min(ends) <= ratio <= max(ends) else found

    @cached_property
    def resampled(self) -> TrafficBootstrap | str:
        return bootstrap(self.figure, self.rounds) if self.interval else "there is no ratio"

    @property
    def traffic_note(self) -> str | None:
        """Why there is no interval for other traffic."""
        return self.resampled if isinstance(self.resampled, str) else None

    @property
    def traffic_interval(self) -> Interval | None:
        """The ratio on other traffic like this trace. If None, `traffic_note` says why."""
        if isinstance(self.resampled, str) or self.interval is None:
            return None
        return around(math.log(self.interval.ratio), self.resampled.radius(), self.interval.pairs)

    @property
    def may_be_luck(self) -> bool:
        """Other traffic could show no gain. False also where that cannot be estimated."""
        return self.traffic_interval is not None and self.traffic_interval.high >= 1

    def rounds_to_settle(self, *, anytime: bool) -> int | None:
        """How many in all, if further rounds are like these. None if dozens would not do."""
        logs, made = self.finite_logs, len(self.rounds)
        if made < LEAST_ROUNDS and (not logs or _gross_gain(self.logs, self.model_error)):
            return LEAST_ROUNDS
        plan = structs.replace(self.plan, repeats=None if anytime else 1)
        for count in (count for count in _MORE_ROUNDS if logs and count > made):
            mean, spread = fmean(logs), stdev(logs) if len(logs) > 1 else _USUAL_SPREAD
            step = spread * math.sqrt((count - 1) / 2)  # This keeps the mean and the spread.
            alike = [mean - step, mean + step, *[mean] * (count - 2)]
            found = _interval(alike, len(plan.policies) - 1, plan, self.model_error)
            if standing(found, plan.min_gain) != "open":
                return count
        return None


def for_a_ratio(figure: Objective, value: float) -> float:
    return max(value, LEAST_SHARE) if figure.is_counted else value


def model_error_of(result: Result) -> float:
    errors = (result.provenance_of(n).fit_error for n in range(len(result.plan.policies)))
    return max(errors) if result.basis == "predicted" else 0.0


def compare(
    plan: Plan,
    challenger: Sequence[Run],
    baseline: Sequence[Run],
    model_error: float = 0.0,
    figure: Objective | None = None,
    looks: int = 1,
) -> Comparison:
    """On `figure`, or else the objective. A round's ratio is the geometric mean over its loads.

    `model_error` widens a prediction's interval, which more repeats could otherwise shrink at will.
    A win must hold for so many `looks`, where the figure was picked after the rounds were seen.
    """
    figure = figure or Objective.parse(plan.objective)
    loads = list(zip(by_load(challenger), by_load(baseline), strict=False))
    rounds = [own for own in _pairs(challenger, baseline) if len(own) == len(by_load(baseline))]
    values = [(typical(ours, figure.of), typical(theirs, figure.of)) for ours, theirs in loads]
    found = Comparison(figure, values, rounds, plan, model_error)
    challengers, lands = len(plan.policies) - 1, f"{figure.words} lands on a lost request"
    if not rounds:
        return replace(found, note="no round is valid for both")
    logs, finite = found.logs, found.finite_logs
    if finite:
        found = replace(found, interval=_interval(finite, challengers, plan, model_error))

    for both, (ours, theirs) in zip(loads, values, strict=True):
        if ours == math.inf != theirs:
            return replace(found, standing="loses", note=f"its {lands}", worse=True)
        lost = [typical(runs, lambda metrics: metrics.error_share) or 0 for runs in both]
        if plan.limits is None and lost[0] > lost[1] + EXTRA_LOSS:
            note = f"it lost {lost[0]:.0%} of the requests, against {lost[1]:.0%}"
            return replace(found, standing="loses", note=note, worse=True)
    if any(math.inf in map(abs, ratios) for ratios in logs):
        # Between equals, only the baseline is unbounded in one round of four at most.
        if _gross_gain(logs, model_error) and 0.25 ** len(logs) <= ALPHA / challengers:
            return replace(found, standing="wins", interval=None, note=f"the other's {lands}")
        return replace(found, note=f"in some runs the {lands}")
    if not finite:
        return replace(found, note=f"neither has a finite {figure.words}")
    stands, worse = standing_of(finite, challengers * looks, plan, model_error)
    found = replace(found, standing=stands, worse=worse)
    # `LEAST_SHARE` ranks a zero rightly, but the ratio that it gives is no figure to show.
    if not any(figure.of(run.metrics) for pairs in rounds for _, run in pairs):
        return replace(found, interval=None, note="the other's figure is already zero")
    if stands == "wins" and not any(figure.of(r.metrics) for pairs in rounds for r, _ in pairs):
        return replace(found, interval=None, note=f"only its {figure.words} is zero")
    return found


def standing_of(
    log_ratios: Sequence[float], challengers: int, plan: Plan, model_error: float = 0.0
) -> tuple[Standing, bool]:
    """The standing, and whether it is shown to be worse. No win contradicts its interval."""
    interval = _interval(log_ratios, challengers, plan, model_error)
    # A plan that may stop early takes one round that is as bad as two such rounds together.
    beyond = math.log(BEYOND_NOISE * (1 + model_error))
    enough = sum(log_ratios) >= 2 * beyond if plan.repeats is None else len(log_ratios) >= 2
    if enough and min(log_ratios) >= beyond:
        return "loses", True
    early = len(log_ratios) >= LEAST_ROUNDS and not interval.bounded
    gross = _gross_gain([[ratio] for ratio in log_ratios], model_error)
    if early and gross and interval.ratio <= 1 - plan.min_gain:
        return "wins", False
    return standing(interval, plan.min_gain), interval.low > 1


def _gross_gain(logs: Sequence[Sequence[float]], model_error: float) -> bool:
    most = -math.log(BEYOND_NOISE * (1 + model_error))
    return all(own and sum(own) / len(own) <= most for own in logs)


def _interval(
    log_ratios: Sequence[float], challengers: int, plan: Plan, model_error: float
) -> Interval:
    found = paired_interval(log_ratios, challengers, anytime=plan.repeats is None)
    slack = 1 + model_error
    return replace(found, low=found.low / slack, high=found.high * slack)


def _pairs(challenger: Sequence[Run], baseline: Sequence[Run]) -> list[list[Pair]]:
    """By round."""
    theirs = {_place(run): run for run in baseline if run.valid}
    rounds: dict[int, list[Pair]] = {}
    for run in challenger:
        other = theirs.get(_place(run))
        if other is not None and run.valid and run.scenario.role == "load":
            rounds.setdefault(run.trial.round, []).append((run, other))
    return list(rounds.values())


def _place(run: Run) -> tuple[int, int, int]:
    return run.trial.round, run.trial.scenario, run.trial.group


def _log_ratio(figure: Objective, pair: Pair) -> float | None:
    """Infinite where one side alone is zero or unbounded; None where there is no ratio."""
    ours, theirs = (figure.of(run.metrics) for run in pair)
    if ours is None or theirs is None:
        return None
    ours, theirs = for_a_ratio(figure, ours), for_a_ratio(figure, theirs)
    if ours == theirs and ours in (0, math.inf):
        return None
    if ours == 0 or theirs == math.inf:
        return -math.inf
    return math.inf if theirs == 0 else math.log(ours / theirs)


def times(ratio: float) -> str:
    """Never rounded to 0 or to 1, which would say something else."""
    if 0 < ratio < 0.1:
        return f"{ratio:.{1 - math.floor(math.log10(ratio))}f}"
    return f"{ratio:,.{3 if 1e-9 < abs(ratio - 1) < 0.005 else 2}f}"


def bounds(ratio: Interval) -> str:
    """Nothing where there are too few rounds."""
    return f"{times(ratio.low)}–{times(ratio.high)}" if ratio.bounded else ""
