"""A challenger against the baseline, on the objective, pair by pair."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from harness.analysis.objective import Objective
from harness.analysis.runs import Run, by_load, typical
from harness.analysis.statistics import Interval, Standing, paired_interval, standing
from harness.records.plan import Plan

EXTRA_LOSS = 0.01
"""With no error budget, how much more of the traffic than the baseline a winner may drop."""


@dataclass(frozen=True)
class Comparison:
    standing: Standing
    interval: Interval | None
    """The challenger's objective over the baseline's. None with no valid pair."""
    note: str | None = None
    """Why the interval alone does not settle the standing."""


def compare(
    plan: Plan, objective: Objective, challenger: Sequence[Run], baseline: Sequence[Run]
) -> Comparison:
    """With several loads, a round's ratio is the geometric mean of theirs."""
    ours, theirs = _valid_by_round(challenger), _valid_by_round(baseline)
    loads = {runs[0].trial.scenario for runs in by_load(baseline)}
    rounds = [r for r in ours if r in theirs and ours[r].keys() == theirs[r].keys() == loads]
    log_ratios = []
    flattered = False
    for round_ in rounds:
        pairs = [(ours[round_][load], theirs[round_][load]) for load in loads]
        ratios = [ratio for pair in pairs if (ratio := _log_ratio(objective, *pair)) is not None]
        if ratios:
            log_ratios.append(fmean(ratios))
        flattered |= any(objective.of(run.metrics) == math.inf for run, _ in pairs)

    interval = None
    if log_ratios:
        interval = paired_interval(log_ratios, len(plan.policies) - 1, anytime=plan.repeats is None)
    for mine, base in zip(by_load(challenger), by_load(baseline), strict=False):
        if typical(mine, objective.of) == math.inf != typical(base, objective.of):
            note = f"its {objective.words} lands on a request that never completed"
            return Comparison("loses", interval, note)
        lost = [typical(runs, lambda metrics: metrics.error_share) or 0 for runs in (mine, base)]
        if plan.limits is None and lost[0] > lost[1] + EXTRA_LOSS:
            note = f"it left {lost[0]:.0%} of requests undone, against {lost[1]:.0%}"
            return Comparison("loses", interval, note)
    if interval is None:
        cause = (
            f"neither has a finite {objective.words}" if rounds else "no round is valid for both"
        )
        return Comparison("open", None, cause)
    found = standing(interval, plan.min_gain)
    if found == "wins" and flattered:
        return Comparison("open", interval, f"in some runs its {objective.words} is unbounded")
    return Comparison(found, interval)


def _valid_by_round(runs: Sequence[Run]) -> dict[int, dict[int, Run]]:
    rounds: dict[int, dict[int, Run]] = {}
    for run in runs:
        if run.valid and run.scenario.role == "load":
            rounds.setdefault(run.trial.round, {})[run.trial.scenario] = run
    return rounds


def _log_ratio(objective: Objective, ours: Run, theirs: Run) -> float | None:
    mine, base = objective.of(ours.metrics), objective.of(theirs.metrics)
    if not mine or not base or mine == base == math.inf:
        return None
    # An infinite latency enters the mean as the length of its whole run.
    if objective.is_latency:
        mine, base = min(mine, ours.metrics.elapsed_ms), min(base, theirs.metrics.elapsed_ms)
    return math.log(mine / base)
