"""A sweep's charts: curves along one name, and for two names a map of who wins where."""

import math
from collections.abc import Sequence

from harness.measuring.metrics.objective import Objective
from harness.measuring.verdict.summary import Summary
from harness.report.chart import INK, MUTED, Chart, Key, Look, Panel, Plotly
from harness.report.page import Gallery
from harness.report.plot import axis, frame, literal, log_axis, scatter, series
from harness.report.text import per_second
from harness.tools.predict.report import bound_of, least_ms
from harness.tools.sweep.points import (
    CONDITIONS,
    SWEEP,
    Point,
    Sweep,
    Value,
    Values,
    crossovers,
    setting,
    spelled,
    swept,
)

_MOST_CURVES, _MOST_TICKS, _MOST_CELLS_IN_WORDS = 12, 8, 6


def sweep_gallery(summary: Summary) -> Gallery:
    sweep = SWEEP.of(summary.result)
    assert sweep is not None
    colours = {spec: Look(spec, n).colour for n, spec in enumerate(sweep.policies)}
    return Gallery(_charts(summary, sweep) if summary.result.trials else [], [], colours)


def _charts(summary: Summary, sweep: Sweep) -> list[Chart]:
    along, *others = sorted(sweep.varied, key=lambda n: (n != "load", -len(sweep.varied[n])))
    maps = [_map(summary, sweep, along, others[0])] if others else []
    return [_curves(summary, sweep, along), *maps]


def _title(summary: Summary, name: str) -> str:
    """An axis of loads says what rate they stand for."""
    if name != "load":
        return name
    rate = per_second(swept(summary).rate_at(1))
    return f"load (1 is {rate} requests a second)"


def _places(values: Sequence[Value], name: str) -> tuple[dict[Value, float], Plotly]:
    """Numbers stand at their own distances, and anything else in the order given."""
    numbers = {v: float(v) for v in values if isinstance(v, int | float) and type(v) is not bool}
    places: dict[Value, float] = {value: place for place, value in enumerate(values)}
    if len(numbers) < len(values):
        return places, _named_axis(values, name)
    spread = min(numbers.values()) > 0 and max(numbers.values()) >= 16 * min(numbers.values())
    scale = (
        log_axis(literal(name), [*numbers.values()]) if spread else axis(literal(name), nticks=7)
    )
    return {value: numbers[value] for value in sorted(numbers)}, scale


def _named_axis(values: Sequence[Value], name: str, most: int = _MOST_TICKS) -> Plotly:
    shown = list(range(0, len(values), math.ceil(len(values) / most)))
    ticks = {"tickvals": shown, "ticktext": [literal(spelled(values[n]), 14) for n in shown]}
    return axis(literal(name), range=[-0.5, len(values) - 0.5], showgrid=False, **ticks)


def _best(points: Sequence[Point], values: Values) -> Point | None:
    return min((p for p in points if p.meets(values)), key=lambda p: p.rank, default=None)


def _curves(summary: Summary, sweep: Sweep, along: str) -> Chart:
    result, points = summary.result, swept(summary).points
    predicted, objective = result.basis == "predicted", summary.objective
    places, x = _places(sweep.varied[along], _title(summary, along))
    families: dict[str, list[Point]] = {}
    for point in points:
        rest = setting({name: v for name, v in point.values.items() if name != along})
        named = [point.policy] * (len(sweep.policies) > 1 or not rest) + [rest] * bool(rest)
        families.setdefault(", ".join(named), []).append(point)
    caption = "Lower is better. Less padding need not mean less latency."
    if len(families) > _MOST_CURVES and len(sweep.varied) > 1:
        families = {spec: [p for p in points if p.policy == spec] for spec in sweep.policies}
        caption += f" At each {along}, a curve takes its policy's best other values."
    looks = [Look(label, number, predicted) for number, label in enumerate(families)]
    curves = [
        (look, [(at, best) for v, at in places.items() if (best := _best(own, {along: v}))])
        for look, own in zip(looks, families.values(), strict=True)
    ]
    legend, panels = [look.key for look in looks], []
    latency = objective if objective.is_latency else Objective("p95")
    for figure in dict.fromkeys([objective, latency, Objective("padding")]):
        traces = [_curve(look, figure, curve) for look, curve in curves]
        floors: dict[float, float] = {}
        for at, point in (pair for _, curve in curves for pair in curve):
            if least := least_ms(bound_of(result, point.runs[0]), figure):
                floors[at] = min(least, floors.get(at, least))
        if floors:
            line = {"color": INK, "width": 1.5, "dash": "2px,3px"}
            told = "No policy could beat %{y:,.1f} ms<extra></extra>"
            ats, least_at = sorted(floors), [floors[at] for at in sorted(floors)]
            traces.append(
                scatter(ats, least_at, mode="lines", line=line, hovertemplate=told, name="bound")
            )
            legend.append(Key("the bound, which no policy could beat", "wait"))
        heights = [height for trace in traces for height in trace["y"] if height is not None]
        y = axis(figure.unit * (figure.unit != "share"), rangemode="tozero")
        if figure.unit == "share":
            top = max([0.05, *heights])
            y |= {"tickformat": ".0%", "range": [-0.02 * top, 1.06 * top]}
        elif figure.is_latency and heights and max(heights) > 10 * min(heights):
            y = log_axis("ms", heights)
        if figure == objective and along == "load" and (marks := _crossings(summary, curves)):
            traces.append(marks)
            legend.append(Key("crossover", "hollow"))
        if any(point.figure(figure) == math.inf for _, curve in curves for _, point in curve):
            caption += f" A curve has a gap where its {figure.name} never completed."
        panels.append(Panel(literal(figure.words), traces, frame(x, y, 320)))
    title = f"{objective.words} against {along}"
    return Chart("sweep", title, caption, panels, legend, predicted)


def _curve(look: Look, figure: Objective, curve: Sequence[tuple[float, Point]]) -> Plotly:
    heights = [point.figure(figure) for _, point in curve]
    text = [
        f"{literal(setting(point.values), 80)}<br>{per_second(point.rate_per_s)} requests a second"
        f"<br>{literal(figure.name)} {figure.cell(height)}"
        for (_, point), height in zip(curve, heights, strict=True)
    ]
    y = [None if height == math.inf else height for height in heights]
    x, marker = [at for at, _ in curve], look.marker(7 if len(curve) < 30 else 3)
    return series(look, x, y, "%{text}", text=text, mode="lines+markers", marker=marker)


def _crossings(
    summary: Summary, curves: Sequence[tuple[Look, Sequence[tuple[float, Point]]]]
) -> Plotly | None:
    drawn = {c[0][1].label: c for _, c in curves if len({point.label for _, point in c}) == 1}
    x, y, told = [], [], []
    for each in crossovers(swept(summary), summary.result.plan.min_gain):
        if each.ahead_below in drawn and each.ahead_above in drawn:
            curve = drawn[each.ahead_above]
            a, low = [(at, p.score) for at, p in curve if at <= each.load][-1]
            b, high = next((at, p.score) for at, p in curve if at > each.load)
            if 0 < low < math.inf and 0 < high < math.inf:
                x.append(each.load)
                y.append(low * (high / low) ** ((each.load - a) / (b - a)))
                told.append(f"{literal(each.ahead_above)} passes {literal(each.ahead_below)}")
    ring = {"symbol": "circle-open", "size": 13, "color": INK, "line": {"width": 1.2}}
    return scatter(x, y, marker=ring, hoverinfo="text", hovertext=told) if x else None


def _map(summary: Summary, sweep: Sweep, along: str, across: str) -> Chart:
    result, points = summary.result, swept(summary).points
    predicted, objective = result.basis == "predicted", summary.objective
    columns, rows = (list(_places(sweep.varied[name], name)[0]) for name in (along, across))
    cells = [
        (x, y, values, best)
        for x, column in enumerate(columns)
        for y, row in enumerate(rows)
        if (best := _best(points, values := {along: column, across: row}))
    ]
    shapes, hovers = [], []
    for x, y, values, point in cells:
        given = {name: value for name, value in values.items() if name in CONDITIONS}
        leader = _best(points, given) or point
        near = 1.0 if point.score <= leader.score else leader.score / point.score
        fits = point.holds and point.score < math.inf
        box = {"x0": x - 0.48, "x1": x + 0.48, "y0": y - 0.46, "y1": y + 0.46}
        shape = {"type": "rect", "layer": "below", "line": {"width": 0}, **box}
        colour = Look("", point.origin).colour if fits else MUTED
        shapes.append(shape | {"fillcolor": colour, "opacity": 0.1 + 0.5 * near**3 * fits})
        if fits and point.rank == leader.rank and len(given) < 2:
            shapes.append(shape | {"line": {"color": INK, "width": 1.5}})
        told = f"{literal(objective.name)} {objective.cell(point.score)}"
        hovers.append(f"<b>{literal(point.label, 80)}</b><br>{literal(setting(values))}<br>{told}")
    figures = scatter(
        [x for x, *_ in cells],
        [y for _, y, *_ in cells],
        mode="text",
        text=[_short(objective, point.score) if len(columns) <= 12 else " " for *_, point in cells],
        textfont={"color": INK, "size": 11.5 if len(columns) <= _MOST_CELLS_IN_WORDS else 9.5},
        hoverinfo="text",
        hovertext=hovers,
    )
    height = min(34 * len(rows), 480) + 60
    layout = frame(
        _named_axis(columns, _title(summary, along), 12),
        _named_axis(rows, across, 20),
        height,
        shapes=shapes,
    )
    winners = dict.fromkeys(sorted(point.origin for *_, point in cells))
    legend = [Key(sweep.policies[n], "block", Look("", n).colour) for n in winners]
    fixed = " and ".join(name for name in (along, across) if name in CONDITIONS)
    caption = (
        f"Each cell has the best policy's colour and its {objective.words}"
        f"{', in ms' * (objective.unit == 'ms')}. The stronger the colour, the nearer it is to the "
        f"best{f' at that {fixed}' * bool(fixed)}. Grey misses a limit, or never completed."
    )
    return Chart(
        "map", "Who wins where", caption, [Panel("", [figures], layout)], legend, predicted
    )


def _short(objective: Objective, score: float) -> str:
    if score == math.inf or objective.unit == "share" or score < 10:
        return str(objective.cell(score))
    return f"{score:.0f}" if score < 10_000 else f"{score / 1000:.0f}k"
