"""`capacity`'s chart: each policy's latency on the way to its highest rate."""

import math
from collections.abc import Sequence
from dataclasses import replace

from harness.report.chart import FAILED, LIMIT, Chart, Key, Look, Panel, Plotly
from harness.report.plot import axis, frame, literal, log_axis, marks, rule, series
from harness.scheduling.limits import Limits
from harness.tools.capacity.record import (
    Capacity,
    LoadPoint,
    PolicyCapacity,
    fastest_first,
    nearest_limit,
    what_broke,
)

_TOP = 4
"""The panels end at this many times the limit, or the highest p95 that held."""
_HIGHEST = Key("highest rate that held", "star-open")


def capacity_chart(capacity: Capacity, limits: Limits | None, looks: Sequence[Look]) -> Chart:
    rows = [(looks[row.policy], row) for row in fastest_first(capacity)]
    points = [point for _, row in rows for point in row.points]
    limited = any(nearest_limit(point, limits) for point in points)
    heights = [_height(point, limits, limited) for point in points if point.passed or limited]
    finite = [height for height in heights if 0 < height < math.inf] or [1.0]
    top = _TOP * (1 if limited else max(finite))
    y = log_axis("figure ÷ its limit" if limited else "p95, ms", [min(*finite, top / 8), top])
    if limited:
        y |= {"ticksuffix": "×"}
    panels = [
        Panel(
            look.label,
            _curves(look, row, limits, limited, top),
            frame(_rate_axis(row), y, 200, shapes=[rule("y", 1)] if limited else []),
            f"holds {row.rate_per_s:,.1f} a second" if row.rate_per_s else "no rate holds",
            look.colour,
        )
        for look, row in rows
        if row.points
    ]
    caption = (
        "At each rate, the figure that is nearest to its limit, or furthest over it, divided by "
        "that limit. Above 1×, the policy fails."
        if limited
        else "The p95 latency of all requests at each rate."
    )
    caption += (
        " A point on the top edge is off the scale, or fails for a reason that has no figure here."
        " Each panel has its own range of rates."
    )
    bases = {point.basis for point in points}
    if len(bases) > 1:
        caption += " Filled markers are measured, and hollow ones predicted."
    title, legend = "Latency as the request rate rises", [LIMIT] if limited else []
    return Chart("capacity", title, caption, panels, legend, bases == {"predicted"})


def _rate_axis(row: PolicyCapacity) -> Plotly:
    """Up to a little past the edge, where the curve turns."""
    rates = [point.rate_per_s for point in row.points]
    furthest = min(
        max(rates), 1.6 * max(row.rate_per_s or 0, row.predicted_rate_per_s or 0) or math.inf
    )
    return axis("requests a second", range=[0, 1.06 * furthest], nticks=6)


def _height(point: LoadPoint, limits: Limits | None, limited: bool) -> float:
    """Infinite for a rate that fails with no figure over a limit, which must not seem to hold."""
    if not (limited and limits and (nearest := nearest_limit(point, limits))):
        return math.inf if limited or point.p95_ms is None else point.p95_ms
    share = nearest[1] / nearest[2]
    if point.passed:
        return share
    share = max(share, point.error_share / limits.error_budget if limits.error_budget else 0)
    return share if share > 1 else math.inf


def _curves(
    look: Look, row: PolicyCapacity, limits: Limits | None, limited: bool, top: float
) -> list[Plotly]:
    places = [
        (p, (p.rate_per_s, min(_height(p, limits, limited), top), _describe(p, limits)))
        for p in sorted(row.points, key=lambda point: point.rate_per_s)
    ]
    traces = []
    for basis in dict.fromkeys(point.basis for point in row.points):
        own = replace(look, predicted=basis == "predicted")
        rates, heights, notes = zip(*(at for p, at in places if p.basis == basis), strict=True)
        opacity = 1 if basis == row.basis else 0.5
        traces.append(series(own, rates, heights, "%{text}", text=notes, opacity=opacity))
    return [
        *traces,
        marks(FAILED, [at for p, at in places if p.basis == row.basis and not p.passed]),
        marks(_HIGHEST, [at for p, at in places if (p.basis, p.load) == (row.basis, row.load)], 15),
    ]


def _describe(point: LoadPoint, limits: Limits | None) -> str:
    told = "held the limits" if point.passed else what_broke(point, limits)
    if point.passed and (nearest := nearest_limit(point, limits)):
        told = nearest[0].statement(nearest[1], limit_ms=nearest[2])
    invalid = "" if point.valid else ", invalid trial"
    return f"{point.basis}, at {point.rate_per_s:,.1f} a second<br>{literal(told, 80)}{invalid}"
