"""A challenger against the baseline, pair by pair: on the objective, and on a missed limit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from harness.analysis.findings import Finding
from harness.analysis.metrics import Metrics, Objective, latency_limits
from harness.analysis.runs import Run, by_load, typical
from harness.analysis.statistics import ALPHA, Interval, Standing, paired_interval, standing
from harness.records.plan import Plan

EXTRA_LOSS = 0.01
"""With no error budget, how much more of the traffic than the baseline a winner may drop."""
BEYOND_NOISE = 1.5
"""A ratio that, seen in every pair, needs no interval."""
LEAST_SHARE = 1e-4
"""A share of zero counts as this, so that it has a ratio."""

Figure = Callable[[Metrics], float | None]
Pair = tuple[Run, Run]
"""The challenger's and the baseline's runs of one load in one round, both valid."""


class Dropped(Finding, frozen=True):
    """The shares of requests that did not complete."""

    challenger: float
    baseline: float


Note = Literal[
    "no_valid_round", "unbounded", "baseline_unbounded", "sometimes_unbounded", "neither_finite",
    "already_zero", "only_it_is_zero",
]  # fmt: skip


@dataclass(frozen=True)
class Comparison:
    standing: Standing
    interval: Interval | None
    """The challenger's objective over the baseline's. None where the valid pairs give no ratio."""
    note: Dropped | Note | None = None
    """Why the interval does not settle the standing."""
    worse: bool = False
    """The challenger is shown to be worse than the baseline."""


def compare(
    plan: Plan, challenger: Sequence[Run], baseline: Sequence[Run], model_error: float = 0.0
) -> Comparison:
    """With several loads, a round's ratio is the geometric mean of theirs.

    `model_error` widens a prediction's interval, which more repeats could otherwise shrink at will.
    """
    objective = Objective.parse(plan.objective)

    def figure(metrics: Metrics) -> float | None:
        value = objective.of(metrics)
        return max(value, LEAST_SHARE) if objective.is_counted and value is not None else value

    rounds = [
        pairs for pairs in _pairs(challenger, baseline) if len(pairs) == len(by_load(baseline))
    ]
    if not rounds:
        return Comparison("open", None, "no_valid_round")
    logs = [
        [r for pair in pairs if (r := _log_ratio(figure, pair)) is not None] for pairs in rounds
    ]
    finite = [fmean(ratios) for ratios in logs if ratios and all(map(math.isfinite, ratios))]
    interval = _interval(finite, len(plan.policies) - 1, plan, model_error) if finite else None

    for ours, theirs in zip(by_load(challenger), by_load(baseline), strict=False):
        if typical(ours, objective.of) == math.inf != typical(theirs, objective.of):
            return Comparison("loses", interval, "unbounded", worse=True)
        lost = [typical(runs, lambda metrics: metrics.error_share) or 0 for runs in (ours, theirs)]
        if plan.limits is None and lost[0] > lost[1] + EXTRA_LOSS:
            return Comparison("loses", interval, Dropped(*lost), worse=True)
    if any(math.inf in map(abs, ratios) for ratios in logs):
        # Between equals, only the baseline is unbounded in one round of four at most.
        always = all(-math.inf in ratios and math.inf not in ratios for ratios in logs)
        if always and 0.25 ** len(logs) <= ALPHA / (len(plan.policies) - 1):
            return Comparison("wins", None, "baseline_unbounded")
        return Comparison("open", interval, "sometimes_unbounded")
    if interval is None:
        return Comparison("open", None, "neither_finite")
    found, worse = standing_of(finite, len(plan.policies) - 1, plan, model_error)
    # `LEAST_SHARE` ranks a zero rightly, but the ratio that it gives is no figure to show.
    if not any(objective.of(run.metrics) for pairs in rounds for _, run in pairs):
        return Comparison(found, None, "already_zero", worse)
    if found == "wins" and not any(objective.of(r.metrics) for pairs in rounds for r, _ in pairs):
        return Comparison(found, None, "only_it_is_zero")
    return Comparison(found, interval, worse=worse)


def standing_of(
    log_ratios: Sequence[float], challengers: int, plan: Plan, model_error: float = 0.0
) -> tuple[Standing, bool]:
    """The standing, and whether it is shown to be worse. A gross factor needs no interval."""
    interval = _interval(log_ratios, challengers, plan, model_error)
    gross = math.log(BEYOND_NOISE * (1 + model_error))
    if len(log_ratios) >= 2 and min(log_ratios) >= gross:
        return "loses", True
    if len(log_ratios) >= 3 and max(log_ratios) <= -gross and interval.ratio <= 1 - plan.min_gain:
        return "wins", False
    return standing(interval, plan.min_gain), interval.low > 1


def clearly_holds_more(plan: Plan, challenger: Sequence[Run], baseline: Sequence[Run]) -> bool:
    """Whether the challenger is really better on a limit that the baseline misses.

    Where a limit sits at their common value, one of two equal policies misses it by chance.
    """
    if plan.limits is None:
        return False
    limits: list[tuple[Figure, float]] = [(lambda m: m.error_share, plan.limits.error_budget)]
    limits += [(figure.of, limit_ms) for figure, limit_ms in latency_limits(plan.limits).items()]
    for runs in by_load(baseline):
        pairs = [pair for (pair,) in _pairs(challenger, runs)]
        for figure, limit in limits:
            logs = [_log_ratio(figure, pair) or 0.0 for pair in pairs]
            if logs and max(figure(run.metrics) or 0 for _, run in pairs) > limit:
                gross = -math.log(BEYOND_NOISE)
                bounded = [min(max(ratio, 5 * gross), -5 * gross) for ratio in logs]
                if max(logs) <= gross or _interval(bounded, len(plan.policies) - 1, plan).high < 1:
                    return True
    return False


def _interval(
    log_ratios: Sequence[float], challengers: int, plan: Plan, model_error: float = 0.0
) -> Interval:
    found, slack = (
        paired_interval(log_ratios, challengers, anytime=plan.repeats is None),
        1 + model_error,
    )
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


def _log_ratio(figure: Figure, pair: Pair) -> float | None:
    """Infinite where one side alone is zero or unbounded; None where there is no ratio."""
    ours, theirs = (figure(run.metrics) for run in pair)
    if ours is None or theirs is None or (ours == theirs and ours in (0, math.inf)):
        return None
    if ours == 0 or theirs == math.inf:
        return -math.inf
    return math.inf if theirs == 0 else math.log(ours / theirs)
