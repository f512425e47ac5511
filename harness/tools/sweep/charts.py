"""A sweep's charts: curves along one name, and for two names a map of who wins where."""

import math
from collections.abc import Sequence

from harness.measuring.metrics.objective import Objective, latency_limits
from harness.measuring.verdict.summary import Summary
from harness.report.chart import CHOSEN, FAILED, INK, LIMIT, RULE, Chart, Key, Look, Panel, Plotly
from harness.report.page import Gallery
from harness.report.plot import axis, frame, literal, log_axis, marks, rule, scatter, series
from harness.report.text import per_second
from harness.tools.predict.report import bound_of, least_ms
from harness.tools.sweep.points import (
    CONDITIONS,
    SWEEP,
    Point,
    Sweep,
    Value,
    Values,
    deciding_figures,
    setting,
    spelled,
    swept,
)

_MOST_CURVES, _MOST_TICKS, _MOST_CELLS_IN_WORDS = 12, 8, 6
_FLOOR = Key("below the floor, which no policy can beat", "block", RULE)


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
    """Title an axis. One of loads says what rate they stand for."""
    rate = per_second(swept(summary).rate_at(1))
    return f"load (1 = {rate} requests a second)" if name == "load" else name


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
    caption = "Lower is better in every panel."
    if len(families) > _MOST_CURVES and len(sweep.varied) > 1:
        families = {spec: [p for p in points if p.policy == spec] for spec in sweep.policies}
        caption += f" At each {along}, a curve shows its policy's best setting."
    looks = [
        Look(label, own[0].origin, predicted, curve)
        for curve, (label, own) in enumerate(families.items())
    ]
    curves = [
        (look, [(at, best) for v, at in places.items() if (best := _best(own, {along: v}))])
        for look, own in zip(looks, families.values(), strict=True)
    ]
    placed = [pair for _, curve in curves for pair in curve]
    chosen, limits = swept(summary).chosen, latency_limits(result.plan.limits)
    latency = objective if objective.is_latency else Objective("p95")
    figures, panels = dict.fromkeys([*deciding_figures(summary), latency, Objective("padding")]), []
    for figure in figures:
        traces = _floor(summary, figure, placed) + [_curve(look, figure, c) for look, c in curves]
        limits_ms = [limits[figure]] if figure in limits else []
        heights = [h for trace in traces for h in trace["y"] if h is not None] + limits_ms
        y = axis(figure.unit, range=[0, 1.08 * max(heights, default=0) or 1])
        if figure.unit == "share":
            top = max([0.05, *heights])
            y |= {"tickformat": ".0%", "range": [-0.04 * top, 1.08 * top]}
        elif figure.is_latency and heights and max(heights) > 10 * min(heights):
            y = log_axis("ms", heights)
        spots = [(p, (at, h, "")) for at, p in placed if (h := p.figure(figure)) != math.inf]
        won = [spot for p, spot in spots if chosen and p.holds and p.label == chosen.label]
        failed = [spot for p, spot in spots if not p.holds]
        traces += [marks(FAILED, failed, 11), marks(CHOSEN, won, 16)]
        if len(spots) < len(placed):
            caption += f" A curve has a gap where too many requests are lost for a {figure.name}."
        layout = frame(x, y, 320, shapes=[rule("y", ms) for ms in limits_ms])
        note = "".join(f"limit {ms:g} ms" for ms in limits_ms)
        panels.append(Panel(figure.words, traces, layout, note))
    legend = [look.key for look in looks] + ([LIMIT] if figures.keys() & limits else [])
    title = f"How {along} changes the {objective.words}"
    return Chart("sweep", title, caption, panels, legend, predicted)


def _floor(
    summary: Summary, figure: Objective, placed: Sequence[tuple[float, Point]]
) -> list[Plotly]:
    floors: dict[float, float] = {}
    for at, point in sorted(placed, key=lambda pair: pair[0]):
        if least := least_ms(bound_of(summary.result, point.runs[0]), figure):
            floors[at] = min(least, floors.get(at, least))
    told = "The floor is %{y:,.1f} ms<extra></extra>"
    shade = {"mode": "lines", "line": {"width": 0}, "fill": "tozeroy", "fillcolor": RULE}
    return [scatter([*floors], [*floors.values()], hovertemplate=told, meta=_FLOOR, **shade)]


def _curve(look: Look, figure: Objective, curve: Sequence[tuple[float, Point]]) -> Plotly:
    heights = [point.figure(figure) for _, point in curve]
    text = [
        f"{literal(setting(point.values), 80)}<br>{per_second(point.rate_per_s)} requests a second"
        f"<br>{literal(figure.name)} {figure.cell(height)}"
        for (_, point), height in zip(curve, heights, strict=True)
    ]
    y = [None if height == math.inf else height for height in heights]
    return series(look, [at for at, _ in curve], y, "%{text}", text=text)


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
        colour = Look("", point.origin).colour if fits else INK
        shapes.append(shape | {"fillcolor": colour, "opacity": 0.1 + 0.5 * near**3 * fits})
        if fits and point.rank == leader.rank and len(given) < 2:
            shapes.append(shape | {"line": {"color": INK, "width": 1.5}})
        told = f"{literal(objective.name)} {objective.cell(point.score)}"
        hovers.append(f"<b>{literal(point.label, 80)}</b><br>{literal(setting(values))}<br>{told}")
    figures = scatter(
        [x for x, *_ in cells],
        [y for _, y, *_ in cells],
        mode="text",
        text=[_short(objective, point) if len(columns) <= 12 else " " for *_, point in cells],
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
    unit, where = (
        "" if objective.is_counted else f" in {objective.unit}",
        fixed and f" at that {fixed}",
    )
    caption = (
        f"Each cell has the colour of the best policy there, and gives its {objective.words}{unit}."
        f" A stronger colour is nearer to the best cell{where}. A grey cell with × fails a gate."
    )
    title = f"The best policy at each {along} and {across}"
    return Chart("map", title, caption, [Panel("", [figures], layout)], legend, predicted)


def _short(objective: Objective, point: Point) -> str:
    score, mark = point.score, "" if point.holds else "× "
    if score == math.inf or objective.unit == "share" or score < 10:
        return mark + objective.cell(score)
    return mark + (f"{score:.0f}" if score < 10_000 else f"{score / 1000:.0f}k")
