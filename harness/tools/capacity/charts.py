"""What `capacity` found: each policy's highest rate, and its latency on the way there."""

import math
from collections.abc import Sequence
from dataclasses import replace

from harness.report.chart import INK, Chart, Key, Look, Panel, Plotly
from harness.report.plot import axis, bar, frame, literal, log_axis, row_axis, rule, scatter, series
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


def capacity_charts(
    capacity: Capacity, limits: Limits | None, looks: Sequence[Look]
) -> list[Chart]:
    rows = [(looks[row.policy], row) for row in fastest_first(capacity)]
    return [_rate_chart(rows, capacity.target_rate_per_s), _load_chart(rows, limits)]


def _rate_chart(rows: Sequence[tuple[Look, PolicyCapacity]], target: float | None) -> Chart:
    traces = [
        bar(
            look, place, row.rate_per_s or 0, f"{row.rate_per_s:,.1f}" if row.rate_per_s else "none"
        )
        for place, (look, row) in enumerate(rows)
    ]
    fastest = max((row.rate_per_s or 0 for _, row in rows), default=0)
    layout = frame(
        axis("requests a second", range=[0, 1.18 * fastest], fixedrange=True),
        row_axis([look for look, _ in rows]),
        26 * len(rows) + 56,
        shapes=[rule("x", target)] if target else [],
    )
    caption = "Longer is better." + " The dotted line is the target rate." * (
        0 < (target or 0) < 1.18 * fastest
    )
    panels = [Panel("", traces, layout)] if fastest else []
    predicted = any(look.predicted for look, _ in rows)
    return Chart("rates", "The highest rate that holds the limits", caption, panels, (), predicted)


def _load_chart(rows: Sequence[tuple[Look, PolicyCapacity]], limits: Limits | None) -> Chart:
    points = [point for _, row in rows for point in row.points]
    limited = any(nearest_limit(point, limits) for point in points)
    heights = [_height(point, limits, limited) for point in points if point.passed or limited]
    finite = [height for height in heights if 0 < height < math.inf] or [1.0]
    top = _TOP * (1 if limited else max(finite))
    y = log_axis("p95 over its limit" if limited else "p95, ms", [min(*finite, top / 8), top])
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
        "At each rate, the p95 of the class that is nearest to its limit, divided by that limit. "
        "Above the dotted line, the limit breaks."
        if limited
        else "The p95 of all requests at each rate."
    )
    caption += " Each panel has its own range of rates."
    bases = {point.basis for point in points}
    legend = [Key(basis, "line" if basis == "measured" else "dashed") for basis in sorted(bases)]
    legend += [Key("highest rate that held", "hollow"), Key("off the scale, or never", "cross")]
    return Chart(
        "capacity", "Latency against load", caption, panels, legend, bases == {"predicted"}
    )


def _rate_axis(row: PolicyCapacity) -> Plotly:
    """Up to a little past the edge, where the curve turns."""
    rates = [point.rate_per_s for point in row.points]
    furthest = min(
        max(rates), 1.6 * max(row.rate_per_s or 0, row.predicted_rate_per_s or 0) or math.inf
    )
    return axis("requests a second", range=[0, 1.06 * furthest], nticks=6)


def _height(point: LoadPoint, limits: Limits | None, limited: bool) -> float:
    if limited and (nearest := nearest_limit(point, limits)):
        return nearest[1] / nearest[2]
    return math.inf if limited or point.p95_ms is None else point.p95_ms


def _curves(
    look: Look, row: PolicyCapacity, limits: Limits | None, limited: bool, top: float
) -> list[Plotly]:
    traces = []
    for basis in dict.fromkeys(point.basis for point in row.points):
        own = replace(look, predicted=basis == "predicted")
        points = sorted((p for p in row.points if p.basis == basis), key=lambda p: p.rate_per_s)
        heights = [min(_height(point, limits, limited), top) for point in points]
        marker = own.marker(5 if own.predicted else 7)
        marker["line"] = {"width": 1, "color": own.colour}
        marker["symbol"] = [
            "x" if height == top else "circle" + "-open" * own.predicted for height in heights
        ]
        rates = [point.rate_per_s for point in points]
        hover = basis + ", at %{x:,.1f} a second<br>%{text}"
        notes = [_describe(point, limits) for point in points]
        traces.append(
            series(own, rates, heights, hover, text=notes, mode="lines+markers", marker=marker)
        )
        ring = {"symbol": "circle-open", "size": 16, "color": INK, "line": {"width": 1.5}}
        traces += [
            scatter([point.rate_per_s], [height], hoverinfo="skip", marker=ring)
            for point, height in zip(points, heights, strict=True)
            if basis == row.basis and point.load == row.load
        ]
    return traces


def _describe(point: LoadPoint, limits: Limits | None) -> str:
    told = "held the limits" if point.passed else what_broke(point, limits)
    if point.passed and (nearest := nearest_limit(point, limits)):
        told = f"held: {nearest[0]} p95 {nearest[1]:,.1f} ms, limit {nearest[2]:g}"
    return literal(told, 80) + ", invalid trial" * (not point.valid)
