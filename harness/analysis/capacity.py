"""The verdict of a capacity search, which keeps its points and none of its trials."""

import math

from harness.analysis.findings import Finding, Quoted
from harness.analysis.metrics import latency_limits
from harness.analysis.ruling import Plain, Ruling
from harness.analysis.statistics import Interval, standing_above
from harness.records.findings import Capacity, Decision, LoadPoint, PolicyCapacity
from harness.records.plan import Limits
from harness.records.result import Result


class Breach(Finding, frozen=True):
    """The limit that broke at one load. With neither `p95` nor `errors`, it was the vectors'."""

    p95: tuple[str, float, float] | None = None
    """The class, its p95 and its limit."""
    errors: tuple[float, float] | None = None
    """The share that did not complete, and the budget."""


class Holds(Finding, frozen=True):
    """The policy that holds the highest rate."""

    best: PolicyCapacity
    breach: Finding | None
    """What breaks above that rate."""
    ratio: float | None = None
    """To the baseline's rate, if that is another policy and has one."""


class HoldsAbove(Finding, frozen=True):
    """A policy held the limits at a higher rate than one at which it missed them."""

    row: PolicyCapacity
    held_per_s: float
    missed_per_s: float


def decide_capacity(result: Result, capacity: Capacity) -> Ruling:
    decision, policy, reason = _decide(result, capacity)
    if not all(point.valid for row in capacity.policies for point in _at_the_edge(row)):
        decision, policy, reason = "inconclusive", 0, "invalid_replay"
    remarks = []
    for row in capacity.policies:
        missed, held = _points(row, passed=False), _points(row, passed=True)
        if missed and held and missed[0].load < held[-1].load:
            remarks.append(HoldsAbove(row, held[-1].rate_per_s, missed[0].rate_per_s))
    chosen = None if policy is None else result.plan.policies[policy]
    return Ruling(decision, chosen, reason, remarks)


def fastest_first(capacity: Capacity) -> list[PolicyCapacity]:
    return sorted(capacity.policies, key=lambda row: -(row.rate_per_s or 0))


def first_break(row: PolicyCapacity, limits: Limits | None) -> Finding | None:
    """The limit that broke at the lowest load that missed, beside its figure."""
    missed = _points(row, passed=False)
    return what_broke(missed[0], limits) if missed else None


def what_broke(point: LoadPoint, limits: Limits | None) -> Finding:
    if not point.vectors_equal:
        return Breach()
    if (nearest := nearest_limit(point, limits)) and nearest[1] > nearest[2]:
        return Breach(p95=nearest)
    if limits and point.error_share > limits.error_budget:
        return Breach(errors=(point.error_share, limits.error_budget))
    return Quoted(point.broke or "")


def nearest_limit(point: LoadPoint, limits: Limits | None) -> tuple[str, float, float] | None:
    """The class whose p95 is the largest share of its limit, with that p95 and that limit."""
    p95s_ms: dict[str | None, float | None] = {None: point.p95_ms}
    p95s_ms.update(point.class_p95_ms.items())
    found = [
        (each.class_name or "all", p95s_ms[each.class_name] or math.inf, limit_ms)
        for each, limit_ms in latency_limits(limits).items()
        if each.figure == "p95" and each.class_name in p95s_ms
    ]
    return max(found, key=lambda each: each[1] / each[2], default=None)


def _points(row: PolicyCapacity, *, passed: bool) -> list[LoadPoint]:
    return [point for point in row.points if (point.basis, point.passed) == (row.basis, passed)]


def _at_the_edge(row: PolicyCapacity) -> list[LoadPoint]:
    held = [point for point in _points(row, passed=True) if point.load == row.load]
    return held + _points(row, passed=False)[:1]


def _decide(result: Result, capacity: Capacity) -> tuple[Decision, int | None, Finding | Plain]:
    """A challenger wins by the minimum gain, beyond what the search could have got wrong."""
    if not result.finished:
        return "inconclusive", 0, "not_all_run"
    base, best = capacity.policies[0], fastest_first(capacity)[0]
    breach = first_break(best, result.plan.limits)
    if best.rate_per_s is None or best.range_per_s is None:
        return "none_passes", None, Holds(best, breach)
    if best is base:
        return "keep", 0, Holds(best, breach)
    if base.rate_per_s is None or base.range_per_s is None:
        return "adopt", best.policy, Holds(best, breach)
    ratio = best.rate_per_s / base.rate_per_s
    if result.basis == "measured":
        least = best.range_per_s[0] / base.range_per_s[1]
        most = best.range_per_s[1] / base.range_per_s[0]
    else:  # The machine's drift moves both alike. The fit's error need not.
        slack = 1 + result.provenance.fit_error
        least, most = ratio / slack, ratio * slack
    found = Holds(best, breach, ratio)
    standing = standing_above(Interval(ratio, least, most), result.plan.min_gain)
    if standing == "wins":
        return "adopt", best.policy, found
    return "keep" if standing == "loses" else "inconclusive", 0, found
