"""Token generation: time to first token against rate, and who sits in which slot."""

import math
from collections.abc import Sequence
from statistics import median

from harness.report.chart import LIMIT, MUTED, PADDING, Chart, Key, Look, Panel, drawn
from harness.report.page import Gallery
from harness.report.plot import Bars, axis, frame, log_axis, rule, series, whiskers
from harness.tools.generation.records import GenerationResult, Row, Timeline, server_name

_MOST_SEATS = 1000


def gallery(result: GenerationResult) -> Gallery:
    names = dict.fromkeys([*map(server_name, result.rows), *map(server_name, result.timelines)])
    looks = {name: Look(name, number, predicted=True) for number, name in enumerate(names)}
    charts = drawn([_rate_chart(result, looks), _slot_chart(result.timelines, looks)])
    keys = [key for chart in charts for key in chart.legend if key.group is not None]
    return Gallery(charts, [], {key.label: key.colour for key in keys})


def _rate_chart(result: GenerationResult, looks: dict[str, Look]) -> Chart:
    groups: dict[Look, dict[float, list[Row]]] = {}
    for row in sorted((row for row in result.rows if row.rate), key=lambda row: row.rate or 0):
        groups.setdefault(looks[server_name(row)], {}).setdefault(row.rate or 0, []).append(row)
    limits = [found.ttft_limit_ms for found in result.highest_rates[:1]]
    panels = [_ttft_panel(groups, "p50", []), _ttft_panel(groups, "p95", limits)]
    caption = (
        "Each point is the median over the seeds, with a bar from the best seed to the worst. "
        "Lower is better. A point is missing where too many requests are lost for that percentile."
    )
    legend = [look.key for look in groups] + ([LIMIT] if limits else [])
    title = "Time to first token (TTFT) as the request rate rises"
    return Chart("ttft", title, caption, panels if groups else [], legend, True)


def _ttft_panel(
    groups: dict[Look, dict[float, list[Row]]], statistic: str, limits_ms: list[float]
) -> Panel:
    traces, shown = [], [*limits_ms]
    for look, by_rate in groups.items():
        spans = {}
        for rate, rows in by_rate.items():
            found = [getattr(row.ttft_ms, statistic) for row in rows]
            times = [math.inf if time is None else time for time in found]
            if 0 < (middle := median(times)) < math.inf:
                finite = [time for time in times if 0 < time < math.inf]
                spans[rate] = middle, min(finite), max(finite)
                shown += finite
        x, y = list(spans), [middle for middle, *_ in spans.values()]
        bars = whiskers(look, list(spans.values()))
        traces.append(series(look, x, y, "%{y:,.0f} ms at %{x:.3~g} a second", error_y=bars))
    shapes = [rule("y", limit_ms) for limit_ms in limits_ms]
    layout = frame(axis("requests a second"), log_axis("ms", shown), 300, shapes=shapes)
    return Panel(
        f"TTFT {statistic}", traces, layout, "".join(f"limit {ms:,g} ms" for ms in limits_ms)
    )


def _slot_chart(timelines: Sequence[Timeline], looks: dict[str, Look]) -> Chart:
    ends = [seat.end / _scale(each) for each in timelines for seat in each.seats[:_MOST_SEATS]]
    span = (0.0, 1.01 * max(ends, default=1))
    panels = [_slot_panel(each, looks[server_name(each)], span) for each in timelines]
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
    layout = frame(
        axis(range=span, ticksuffix=f" {unit}", tickangle=0),
        axis(
            "slot",
            range=[slots + 0.6, 0.4],
            dtick=math.ceil(slots / 8),
            tick0=1,
            showgrid=False,
            fixedrange=True,
        ),
        min(260, 50 + 18 * slots),
        margin={"l": 48, "r": 8, "t": 2, "b": 24},
        dragmode="pan",
    )
    note = "" if timeline.rate is None else f"at {timeline.rate:.3g} requests a second"
    return Panel(look.label, [generating.trace(), padding.trace()], layout, note, look.colour)
