"""The latency that no policy could beat, and the padding that no bucket bounds could.

Take any schedule and a limit L, and look only at the requests that end within L of arriving.

1. A batch's time never falls as it gains members or padding, and a pause only spreads that time
   out. So each of those requests would take at most L alone, and its batch, cut down to such
   requests, takes at most L too.
2. That caps the batch's tokens, and so how thinly a call's fixed cost can be spread. Charge each
   request its tokens at the cheapest rate of any batch under the cap, plus its own attention, in
   the cheapest layout. The charges of a batch's members come to no more than the batch's time.
3. So m workers work off each charge between that request's arrival and L later. One worker that
   is m times as fast, and may switch at any instant, could do the same.
4. For that worker, deadlines are in the order of arrival, and `fewest_late` is exact.

If even then more requests are late than a percentile allows, no policy's percentile is within L.
A request that is refused, expires or fails counts as late, so those are no way around the bound.
"""

import math
from bisect import insort
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from harness.measuring.records.result import Result
from harness.measuring.trials.runner import Simulator
from harness.measuring.trials.workload import Workload
from harness.model.cost import KNOTS, CostModel, Curve
from harness.scheduling.policies.article import best_bounds
from harness.scheduling.replay import Timetable
from harness.scheduling.request import NS_PER_MS
from harness.system.percentiles import nearest_rank
from harness.tools.predict.record import BOUNDS, LEAST_PADDING, Bound, LeastPadding, Weakness

Floats = NDArray[np.float64]
BACKLOG = 10_000
"""Work beyond so many waiting requests is given away, which keeps a long overload quick."""
_PRECISION = 1.002
_ROUNDING_NS = 100
"""The virtual clock rounds each part of a batch to a nanosecond."""
_TOTALS = np.array([*KNOTS, 2.0**50])
_BUCKETS = (1, 2, 3, 4, 6, 8)


def fewest_late(
    gaps: Iterable[float], work: Iterable[float], window: float, enough: float = math.inf
) -> tuple[int, bool]:
    """How many jobs one worker must give up, if each has `window` from its arrival.

    This is Lawler's form (1994) of the method of Kise, Ibaraki and Mine (1978). The earliest time
    by which k jobs can all be done is now, plus the k smallest entries of `left`. Time that passes
    therefore wears down the smallest, and a missed deadline takes out the largest.

    It stops above `enough`. The flag says that work was given away, so the count may be too low.
    """
    left: list[float] = []  # Negated, so that the smallest is last.
    total, late, eased = 0.0, 0, False
    for gap, size in zip(gaps, work, strict=True):
        if gap >= total:
            left, total = [-size], size
        else:
            total += size - gap
            while left and gap >= -left[-1]:
                gap += left.pop()
            if left:
                left[-1] += gap
            insort(left, -size)
            if len(left) > BACKLOG:
                total, eased = total + left.pop(), True
        if total > window:
            total += left.pop(0)
            late += 1
            if late > enough:
                break
    return late, eased


@dataclass(frozen=True)
class _Layout:
    """A layout's least times, at the simulator's luckiest noise."""

    batch_ns: Floats
    """A batch's time without its members' own parts, at each of `_TOTALS` tokens."""
    lengths: Floats
    own_ns: Floats

    @staticmethod
    def of(curve: Curve, speed: float, extra_ns: float, lengths: Floats) -> "_Layout":
        shared_ns = np.array([curve.time_ns(0, int(total), 0) for total in _TOTALS])
        own_ns = curve.request_ns + curve.attention_ns * lengths**2
        return _Layout(speed * shared_ns + extra_ns, lengths, speed * own_ns)

    def alone_ns(self) -> Floats:
        return np.asarray(np.interp(self.lengths, _TOTALS, self.batch_ns) + self.own_ns)

    def charges_ns(self, limit_ns: float) -> Floats:
        """Between two knots a token's mean cost moves one way, so the least is at an end."""
        fits = int(np.searchsorted(self.batch_ns, limit_ns, "right"))
        rates = (self.batch_ns[1:fits] / _TOTALS[1:fits]).tolist()
        if fits < len(_TOTALS):
            rates.append(limit_ns / max(np.interp(limit_ns, self.batch_ns, _TOTALS), 1))
        return np.asarray(min(rates) * self.lengths + self.own_ns)


def latency_bound(timetable: Timetable, cost: CostModel, workers: int) -> Bound:
    """It holds for every seed of `predicted_timing`. The caller says whose bound it is."""
    speed, curves = min(cost.noise), cost.curves
    offered = [r for r in timetable.requests if r.index not in timetable.refusals]
    # A cancelled request is not counted. At best, each that may be costs nothing and is on time.
    may_leave = {name for _, name in timetable.cancellations}
    staying = [request for request in offered if request.id not in may_leave]
    weakness: Weakness | None = "cancellations" if len(staying) < len(offered) else None
    if any(min(c.call_ns, c.request_ns, c.attention_ns, *c.position_ns) < 0 for c in curves):
        staying, weakness = [], "falling_cost"

    lengths, kinds = np.unique(np.array([r.length for r in staying], float), return_inverse=True)
    arrival_ns = np.array([request.arrival_ns for request in staying], dtype=np.int64)
    gain_ns = min(0, *cost.cold_ns) + min(0, cost.stepping_ns) * max(cost.noise) - _ROUNDING_NS
    extra_ns = cost.handover_ns + gain_ns
    layouts = [_Layout.of(curve, speed, extra_ns, lengths) for curve in curves]
    alone_ns = np.min([layout.alone_ns() for layout in layouts], axis=0)
    # `Layout.own()` makes a call for each member, and pays for the handover only once.
    one_by_one_ns = layouts[0].alone_ns() - max(extra_ns, 0)

    def rules_out(limit_ns: float, allowed: int) -> bool:
        nonlocal weakness
        charges_ns = np.min([one_by_one_ns, *(e.charges_ns(limit_ns) for e in layouts)], axis=0)
        able = (alone_ns <= limit_ns)[kinds]
        allowed -= len(able) - int(able.sum())
        gaps = np.diff(arrival_ns[able], prepend=arrival_ns[able][:1]).astype(float)
        work = (charges_ns.clip(min=0) / workers)[kinds[able]]
        late, eased = fewest_late(gaps.data, work.data, limit_ns, allowed)
        weakness = weakness or ("backlog" if eased else None)
        return late > allowed

    def least_ms(percent: float) -> float | None:
        allowed = len(offered) - int(nearest_rank(range(1, len(offered) + 1) or [0], percent))
        if allowed >= len(staying):
            return None
        low = max(float(np.sort(alone_ns[kinds])[-allowed - 1]), 1)
        high, step = low * _PRECISION, 1.25
        while rules_out(high, allowed):
            low, high, step = high, high * step, step**2
        while high > low * _PRECISION**1.5:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if rules_out(middle, allowed) else (low, middle)
        return low / NS_PER_MS

    p50_ms, p95_ms = least_ms(50), least_ms(95)
    weakness = weakness if offered else "no_request"
    return Bound(
        scenario=0, policies=[], p50_ms=p50_ms, p95_ms=p95_ms, speed=speed, weakness=weakness
    )


def least_padding(lengths: Sequence[int]) -> list[LeastPadding]:
    """Exact, for a few numbers of buckets."""
    return [
        LeastPadding(bounds, 1 - sum(lengths) / positions)
        for bounds, positions in islice(best_bounds(Counter(lengths)), _BUCKETS[-1])
        if len(bounds) in _BUCKETS
    ]


def add_bounds(result: Result, runner: Simulator, workloads: list[Workload]) -> None:
    """Policies that have the same engine and as many workers share one."""
    found: dict[object, Bound] = {}
    for scenario, workload in enumerate(workloads):
        for number, policy in enumerate(result.plan.policies):
            workers = result.plan.conditions_of(number).workers
            key = scenario, runner.lineup.contender(policy.spec).engine, workers
            if key not in found:
                timetable = runner.as_met_by(workload, policy)[1].timetable
                bound = latency_bound(timetable, runner.cost(policy), workers)
                found[key] = replace(bound, scenario=scenario)
            found[key].policies.append(number)
    BOUNDS.put(result, list(found.values()))
    LEAST_PADDING.put(result, least_padding(workloads[0].tokenised.admitted_lengths))
