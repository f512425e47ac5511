"""What a sweep found, in a sentence."""

import math
from collections.abc import Mapping
from itertools import groupby

from harness.analysis.summary import Summary
from harness.analysis.sweep import Swept
from harness.core.words import counted
from harness.records.sweep import Value
from harness.report.words.comparison import amount, times

_LEADERS_NAMED = 4


def spelled(value: Value) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if isinstance(value, str) else str(value).lower()


def setting(values: Mapping[str, Value]) -> str:
    return ", ".join(f"{name}={spelled(value)}" for name, value in values.items())


def tell_sweep(summary: Summary, swept: Swept) -> str:
    objective, points = summary.objective, swept.points
    wrong = {p.label: None for p in points if not all(run.vectors_equal for run in p.runs)}
    also = f" Vectors were wrong under {', '.join(wrong)}: run `verify`." if wrong else ""
    opening = f"in a sweep of {counted(len(points), 'point')}, "
    won = [(at, best) for at, (best, *_) in swept.contests if best.holds and best.score < math.inf]
    if not won:
        return f"{opening}none holds the limits with a finite {objective.words}.{also}"
    if all(len(rivals) == 1 for _, rivals in swept.contests):
        low, high = (amount(objective, pick(p.score for p in points)) for pick in (min, max))
        unit = f" {objective.unit}" * (objective.unit != "share" and high != "never")
        span = f"from {low} to {high}{unit}"
        return f"{opening}{points[0].policy}'s {objective.words} goes {span}.{also}"
    leads = []
    for label, group in groupby(won, lambda pair: pair[1].label):
        (first, best), *rest = group
        if not first:
            unit = f" {objective.unit}" * (objective.unit != "share")
            leads.append(f"{label} ({amount(objective, best.score)}{unit})")
        else:
            leads.append(
                f"{label} at {setting(first)}" + (f" to {setting(rest[-1][0])}" if rest else "")
            )
    named = "; ".join(leads[:_LEADERS_NAMED]) + "; and others" * (len(leads) > _LEADERS_NAMED)
    among = " of those that hold the limits" * (summary.result.plan.limits is not None)
    return (
        f"{opening}the lowest {objective.words}{among} is under {named}.{_gain(swept)} The best "
        f"of many is flattered by luck, so no winner is proven.{also}"
    )


def _gain(swept: Swept) -> str:
    """Over the best point of the first policy. If that is the only policy, over its worst."""
    alone, ratios = not any(point.origin for point in swept.points), []
    for _, rivals in swept.contests:
        own = [point.score for point in rivals if not point.origin]
        if rivals[0].holds and own and 0 < (base := max(own) if alone else min(own)) < math.inf:
            ratios.append(rivals[0].score / base)
    if set(ratios) <= {1}:
        return ""
    span = " to ".join(dict.fromkeys(map(times, (min(ratios), max(ratios)))))
    return f" That is {span} times the {'worst' if alone else 'best'} of {swept.points[0].policy}."
