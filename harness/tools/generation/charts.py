"""Token generation: time to first token against rate, and who sits in which slot."""

import math
from collections.abc import Sequence

from harness.report.chart import LIMIT, MUTED, PADDING, Chart, Key, Look, Panel, drawn
from harness.report.page import Gallery
from harness.report.plot import Bars, axis, frame, log_axis, rule, series, whiskers
from harness.tools.generation.records import (
    GenerationResult,
    Seeds,
    Timeline,
    by_server_and_rate,
    middle,
)

_MOST_SEATS = 1000


def gallery(result: GenerationResult) -> Gallery:
    names = dict.fromkeys(each.name for each in [*result.rows, *result.timelines])
    looks = {name: Look(name, number, predicted=True) for number, name in enumerate(names)}
    charts = drawn([_rate_chart(result, looks), _slot_chart(result.timelines, looks)])
    return Gallery(charts, [], {row.name: looks[row.name].colour for row in result.rows})


def _rate_chart(result: GenerationResult, looks: dict[str, Look]) -> Chart:
    rows = sorted((row for row in result.rows if row.rate), key=lambda row: row.rate or 0)
    curves: dict[Look, list[Seeds]] = {}
    for seeds in by_server_and_rate(rows):
        curves.setdefault(looks[seeds[0].name], []).append(seeds)
    limits = [found.ttft_limit_ms for found in result.highest_rates[:1]]
    panels = [_ttft_panel(curves, "p50", []), _ttft_panel(curves, "p95", limits)]
    caption = (
        "Each point is the median over the seeds, with a bar from the best seed to the worst. "
        "Lower is better. A point is missing where too many requests are lost for that percentile."
    )
    legend = [look.key for look in curves] + ([LIMIT] if limits else [])
    title = "Time to first token (TTFT) as the request rate rises"
    return Chart("ttft", title, caption, panels if rows else [], legend, True)


def _ttft_panel(curves: dict[Look, list[Seeds]], statistic: str, limits_ms: list[float]) -> Panel:
    traces, shown, path = [], [*limits_ms], f"ttft_ms.{statistic}"
    for look, points in curves.items():
        spans = {}
        for seeds in points:
            if 0 < middle(seeds, path) < math.inf:
                finite = [row.figure(path) for row in seeds if 0 < row.figure(path) < math.inf]
                spans[seeds[0].rate] = middle(seeds, path), min(finite), max(finite)
                shown += finite
        x, y = list(spans), [median for median, *_ in spans.values()]
        bars = whiskers(look, list(spans.values()))
        traces.append(series(look, x, y, "%{y:,.0f} ms at %{x:.3~g} a second", error_y=bars))
    shapes = [rule("y", limit_ms) for limit_ms in limits_ms]
    layout = frame(axis("requests a second"), log_axis("ms", shown), 300, shapes=shapes)
    note = "".join(f"limit {ms:,g} ms" for ms in limits_ms)
    return Panel(f"TTFT {statistic}", traces, layout, note)


def _slot_chart(timelines: Sequence[Timeline], looks: dict[str, Look]) -> Chart:
    ends = [seat.end / _scale(each) for each in timelines for seat in each.seats[:_MOST_SEATS]]
    span = (0.0, 1.01 * max(ends, default=1))
    panels = [_slot_panel(each, looks[each.name], span) for each in timelines]
    caption = (
        "Each bar is a request in one slot of the batch. Static batching holds every slot until "
        "the longest output ends. Continuous batching refills a slot as soon as it is free."
    )
    if any(len(each.seats) > _MOST_SEATS for each in timelines):
        caption += f" Only the first {_MOST_SEATS:,} bars are drawn."
    elif any(each.unit == "ms" for each in timelines):
        caption += " Only the first requests of one run are drawn."
    legend = [
        Key("generating, in the policy's colour", "block", MUTED),
        Key("padding", "block", PADDING),
    ]
    return Chart("slots", "Batch slots over time", caption, panels, legend, True, span)


def _scale(timeline: Timeline) -> int:
    return 1000 if timeline.unit == "ms" else 1


def _slot_panel(timeline: Timeline, look: Look, span: tuple[float, float]) -> Panel:
    scale, unit = _scale(timeline), "s" if timeline.unit == "ms" else "steps"
    generating = Bars(look.fill() | {"line": {"color": MUTED, "width": 0.7}})
    padding = Bars({"color": PADDING, "line": {"width": 0}})
    seats = timeline.seats[:_MOST_SEATS]
    for seat in seats:
        start, last, end = seat.start / scale, seat.last_token / scale, seat.end / scale
        waited = (seat.start - seat.arrival) / scale
        hover = f"<b>Request {seat.request + 1}</b><br>waited {waited:,.4g} {unit}, "
        hover += f"ran {last - start:,.4g} {unit}"
        generating.add(start, last, seat.slot + 1, 0.76, hover)
        if end > last:
            padding.add(last, end, seat.slot + 1, 0.76, f"Padding for {end - last:,.4g} {unit}")
    slots = 1 + max((seat.slot for seat in seats), default=0)
    times = axis(range=span, ticksuffix=f" {unit}", tickangle=0)
    ticks = {"dtick": math.ceil(slots / 8), "tick0": 1, "showgrid": False}
    rows = axis("slot", range=[slots + 0.6, 0.4], fixedrange=True, **ticks)
    layout = frame(times, rows, min(260, 50 + 18 * slots), dragmode="pan")
    note = "" if timeline.rate is None else f"at {timeline.rate:.3g} requests a second"
    return Panel(look.label, [generating.trace(), padding.trace()], layout, note, look.colour)
