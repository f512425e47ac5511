"""A sweep's chart: a curve for each setting, along the name that has most values."""

import math
from collections.abc import Sequence

from harness.measuring.metrics.objective import Objective, latency_limits
from harness.measuring.verdict.summary import Summary
from harness.report.chart import CHOSEN, FAILED, LIMIT, RULE, Chart, Key, Look, Panel, Plotly
from harness.report.page import Gallery
from harness.report.plot import axis, frame, literal, log_axis, marks, rule, scatter, series
from harness.report.text import per_second
from harness.tools.predict.report import bound_of, least_ms
from harness.tools.sweep.points import (
    Point,
    Value,
    best_at,
    deciding_figures,
    setting,
    spelled,
    swept,
)

_MOST_CURVES, _MOST_TICKS = 12, 8
_FLOOR = Key("below the floor, which no policy can beat", "block", RULE)
Curve = Sequence[tuple[float, Point]]
"""Each point with its place on the x axis."""


def sweep_gallery(summary: Summary) -> Gallery:
    colours = {spec: Look(spec, n).colour for n, spec in enumerate(swept(summary).sweep.policies)}
    return Gallery([_chart(summary)] if summary.result.trials else [], [], colours)


def _places(values: Sequence[Value], title: str) -> tuple[dict[Value, float], Plotly]:
    """Numbers stand at their own distances, and anything else in the order given."""
    numbers = sorted(v for v in values if isinstance(v, int | float) and type(v) is not bool)
    if len(numbers) < len(values):
        shown = list(range(0, len(values), math.ceil(len(values) / _MOST_TICKS)))
        ticks = {"tickvals": shown, "ticktext": [literal(spelled(values[n]), 14) for n in shown]}
        return {value: place for place, value in enumerate(values)}, axis(title, **ticks)
    is_spread = 0 < 16 * numbers[0] <= numbers[-1]
    return {n: n for n in numbers}, log_axis(title, numbers) if is_spread else axis(title, nticks=7)


def _chart(summary: Summary) -> Chart:
    found, objective = swept(summary), summary.objective
    predicted = summary.result.basis == "predicted"
    (along, *others), policies = found.axes, found.sweep.policies
    rate = f" (1 = {per_second(found.rate_at(1))} requests a second)" if along == "load" else ""
    places, x = _places(found.sweep.varied[along], literal(along) + rate)
    families: dict[str, list[Point]] = {}
    for point in found.points:
        rest = setting({name: v for name, v in point.values.items() if name != along})
        label = f"{point.policy}, {rest}" if rest and policies[1:] else rest or point.policy
        families.setdefault(label, []).append(point)
    caption = "Lower is better. A curve has a gap where too many requests are lost for its figure."
    if len(families) > _MOST_CURVES and others:
        families = {spec: [p for p in found.points if p.policy == spec] for spec in policies}
        caption += f" At each {along}, a curve shows its policy's best setting."
    curves: dict[Look, Curve] = {
        Look(label, own[0].origin, predicted, number): [
            (at, best) for value, at in places.items() if (best := best_at(own, {along: value}))
        ]
        for number, (label, own) in enumerate(families.items())
    }
    latency = objective if objective.is_latency else Objective("p95")
    figures = dict.fromkeys([*deciding_figures(summary), latency, Objective("padding")])
    panels = [_panel(summary, figure, curves, x) for figure in figures]
    legend = [look.key for look in curves] + ([LIMIT] if any(each.note for each in panels) else [])
    title = f"How {along} changes the {objective.words}"
    return Chart("sweep", title, caption, panels, legend, predicted)


def _panel(summary: Summary, figure: Objective, curves: dict[Look, Curve], x: Plotly) -> Panel:
    placed, chosen = [pair for curve in curves.values() for pair in curve], summary.answer.chosen
    traces = [_floor(summary, figure, placed)]
    traces += [_curve(look, figure, curve) for look, curve in curves.items()]
    limits_ms = [ms for f, ms in latency_limits(summary.result.plan.limits).items() if f == figure]
    heights = [h for trace in traces for h in trace["y"] if h is not None] + limits_ms
    y = axis(figure.unit, rangemode="tozero", tickformat=".1~%" if figure.unit == "share" else "")
    if figure.is_latency and heights and max(heights) > 10 * min(heights):
        y = log_axis("ms", heights)
    spots = [(p, (at, h, "")) for at, p in placed if (h := p.figure(figure)) != math.inf]
    won = [spot for p, spot in spots if chosen and p.holds and p.label == chosen.label]
    failed = [spot for p, spot in spots if not p.holds]
    traces += [marks(FAILED, failed, 11), marks(CHOSEN, won, 16)]
    layout = frame(x, y, 320, shapes=[rule("y", ms) for ms in limits_ms])
    return Panel(figure.words, traces, layout, "".join(f"limit {ms:g} ms" for ms in limits_ms))


def _floor(summary: Summary, figure: Objective, placed: Curve) -> Plotly:
    floors: dict[float, float] = {}
    for at, point in sorted(placed, key=lambda pair: pair[0]):
        if least := least_ms(bound_of(summary.result, point.runs[0]), figure):
            floors[at] = min(least, floors.get(at, least))
    told = "The floor is %{y:,.1f} ms<extra></extra>"
    shade = {"mode": "lines", "line": {"width": 0}, "fill": "tozeroy", "fillcolor": RULE}
    return scatter([*floors], [*floors.values()], hovertemplate=told, meta=_FLOOR, **shade)


def _curve(look: Look, figure: Objective, curve: Curve) -> Plotly:
    heights = [point.figure(figure) for _, point in curve]
    text = [
        f"{literal(setting(point.values), 80)}<br>{per_second(point.rate_per_s)} requests a second"
        f"<br>{literal(figure.name)} {figure.cell(height)}"
        for (_, point), height in zip(curve, heights, strict=True)
    ]
    y = [None if height == math.inf else height for height in heights]
    return series(look, [at for at, _ in curve], y, "%{text}", text=text)
