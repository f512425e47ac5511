"""What `capacity` stores, and which limit broke at a load. It keeps its points and none of its
trials.
"""

import math

from msgspec import Struct

from harness.measuring.metrics.objective import Objective, latency_limits
from harness.measuring.records.result import Basis, Part
from harness.scheduling.limits import Limits


class LoadPoint(Struct, frozen=True, kw_only=True):
    basis: Basis
    load: float
    rate_per_s: float
    passed: bool
    p50_ms: float | None
    """None where the percentile lands on a request that never completed."""
    p95_ms: float | None
    class_p95_ms: dict[str, float | None]
    error_share: float
    valid: bool = True
    vectors_equal: bool = True
    broke: str | None = None
    """Where it did not pass: the first limit that broke, with its figure."""
    waited_share: float | None = None
    limited_ms: dict[str, float | None] = {}
    """Each latency that has a limit, by its name, as in `query call_p99`. Old results lack it."""


class PolicyCapacity(Struct, frozen=True, kw_only=True):
    policy: int
    basis: Basis
    load: float | None
    """The highest load that held the limits. None if none did."""
    rate_per_s: float | None
    range_per_s: tuple[float, float] | None = None
    """Predicted: with costs off by the model's error. Measured: the last pass and first miss."""
    open_ended: bool = False
    """The limits held up to the policy's saturated throughput, above which no load can last."""
    predicted_rate_per_s: float | None = None
    """Beside a measured rate."""
    replica_rate_per_s: float | None = None
    """Beside a measured rate: what is predicted to be left of it with the front process."""
    workers_needed: int | None = None
    points: list[LoadPoint]


class Capacity(Struct, frozen=True, kw_only=True):
    target_rate_per_s: float | None
    policies: list[PolicyCapacity]
    replica_cpus: float | None = None
    """The CPUs that the front process and the workers share. None if the front is left out."""


def fastest_first(capacity: Capacity) -> list[PolicyCapacity]:
    return sorted(capacity.policies, key=lambda row: -(row.rate_per_s or 0))


CAPACITY = Part("capacity", Capacity)


def first_break(row: PolicyCapacity, limits: Limits | None) -> str | None:
    """The limit that broke at the lowest load that missed, beside its figure."""
    missed = points_of(row, passed=False)
    return what_broke(missed[0], limits) if missed else None


def what_broke(point: LoadPoint, limits: Limits | None) -> str:
    if not point.vectors_equal:
        return "the vectors are wrong"
    if (nearest := nearest_limit(point, limits)) and nearest[1] > nearest[2]:
        return nearest[0].statement(nearest[1], limit_ms=nearest[2])
    return point.broke or "a check fails"


def nearest_limit(point: LoadPoint, limits: Limits | None) -> tuple[Objective, float, float] | None:
    """The latency that is the largest share of its limit, with its value and that limit."""
    known = {f"{name} p95": ms for name, ms in point.class_p95_ms.items()}
    known |= {"p50": point.p50_ms, "p95": point.p95_ms, **point.limited_ms}
    found = [
        (figure, math.inf if (ms := known[figure.name]) is None else ms, limit_ms)
        for figure, limit_ms in latency_limits(limits).items()
        if figure.name in known
    ]
    return max(found, key=lambda each: each[1] / each[2], default=None)


def points_of(row: PolicyCapacity, *, passed: bool) -> list[LoadPoint]:
    return [point for point in row.points if (point.basis, point.passed) == (row.basis, passed)]
