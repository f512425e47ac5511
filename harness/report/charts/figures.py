"""The queue and memory over time, the use of positions and slots, and the policies' differences."""

from collections.abc import Callable, Collection, Sequence

from harness.analysis.metrics import Metrics
from harness.analysis.queueing import queue_series
from harness.analysis.runs import Run, typical
from harness.analysis.summary import Summary
from harness.report.charts.chart import Chart, Look, Panel, Plotly
from harness.report.charts.plot import (
    axis,
    bar,
    frame,
    log_axis,
    point,
    ratio_rules,
    row_axis,
    row_note,
    series,
    whiskers,
)
from harness.report.text import percent
from harness.report.words import comparison

_POINTS = 240
_ROW_PX, _AXIS_PX = 30, 50


def queue_chart(runs: Sequence[tuple[Look, Run]]) -> Chart:
    depth, age, rss = [], [], []
    for look, run in runs:
        queue = queue_series(run.scenario, run.trial, _POINTS)
        depth.append(_over_time(look, queue.time_ms, queue.depth, "%{y:,} waiting"))
        age.append(_over_time(look, queue.time_ms, queue.oldest_age_ms, "%{y:,.1f} ms old"))
        if (memory := run.trial.memory) is not None:
            rss.append(_over_time(look, memory.time_ms, memory.rss_mb, "%{y:,.1f} MB"))
    layout = frame(axis("time, s", rangemode="tozero"), axis(rangemode="tozero"), 220)
    panels = [
        Panel("Queue depth", depth, layout, "requests"),
        Panel("Oldest waiting age", age, layout, "ms"),
        *([Panel("RSS", rss, layout, "MB")] if rss else []),
    ]
    caption = "Each point is the peak since the one before, so no spike is lost."
    if any(run.trial.batches is None for _, run in runs):
        caption += " Behind a URL, a request counts as waiting until its answer."
    title = "Queue and memory over time" if rss else "The queue over time"
    return Chart(
        "queue", title, caption, panels, [look.key for look, _ in runs], runs[0][0].predicted
    )


def _over_time(
    look: Look, times_ms: Sequence[float], values: Sequence[float], hover: str
) -> Plotly:
    seconds = [round(time_ms / 1000, 5) for time_ms in times_ms]
    return series(look, seconds, values, hover + " at %{x:,.2f} s", line=look.line(width=1.4))


def work_chart(policies: Sequence[tuple[Look, list[Run]]], slotted: Collection[int]) -> Chart:
    """`slotted` holds the policies whose batches are bound by a count of requests."""
    with_slots = [(look, runs) for look, runs in policies if look.number in slotted]
    panels = [
        _shares(
            "Padding share",
            "of occupied positions; lower wastes less",
            policies,
            lambda m: m.padding_share,
        ),
        _shares(
            "Slot occupancy", "mean batch over max_batch", with_slots, lambda m: m.slot_occupancy
        ),
    ]
    caption = (
        "Full batches can be mostly padding, and lean ones mostly empty: read the two together."
    )
    if len(with_slots) < len(policies):
        caption += " A policy whose batches are bound by tokens has no slots to fill."
    panels = [panel for panel in panels if panel.traces]
    return Chart("work", "Padding and slots", caption, panels, predicted=policies[0][0].predicted)


def _shares(
    title: str,
    note: str,
    policies: Sequence[tuple[Look, list[Run]]],
    figure: Callable[[Metrics], float | None],
) -> Panel:
    traces = [
        bar(look, row, share, percent(share), f": {percent(share)}")
        for row, (look, runs) in enumerate(policies)
        if (share := typical(runs, figure)) is not None
    ]
    x = axis(range=[0, 1.2], tickvals=[0, 0.25, 0.5, 0.75, 1], tickformat=".0%", fixedrange=True)
    rows = row_axis([look for look, _ in policies])
    return Panel(title, traces, frame(x, rows, _ROW_PX * (len(policies) + 1)), note)


def difference_chart(summary: Summary, looks: Sequence[Look]) -> Chart:
    plan = summary.result.plan
    compared = [
        (look, contender.comparison)
        for look, contender in zip(looks, summary.contenders, strict=True)
        if contender.comparison
    ]
    judged = [(look, shown) for look, found in compared if (shown := found.shown)]
    traces, notes, drawn = [], [], [1.0, 1 - plan.min_gain]
    for row, (look, interval) in enumerate(judged):
        mark = point(look, interval.ratio, row, comparison.interval(interval))
        drawn.append(interval.ratio)
        if interval.bounded:
            mark["error_x"] = whiskers(look, interval.ratio, interval.low, interval.high)
            drawn += [interval.low, interval.high]
        traces.append(mark)
        told = f"<b>{comparison.times(interval.ratio)}×</b>{comparison.bounds(interval, ' ({})')}"
        notes.append(row_note(row, told))
    words = summary.objective.words
    layout = frame(
        log_axis("← better · ratio to the baseline · worse →", drawn),
        row_axis([look for look, _ in judged]),
        (_ROW_PX + 18) * len(judged) + _AXIS_PX + 10,
        annotations=notes,
        shapes=ratio_rules(1 - plan.min_gain),
    )
    caption = (
        f"Each policy's {words} over the baseline's, with its 95% interval. To win, the point "
        f"must reach the dotted line (a gain of {plan.min_gain:.0%}), and the whole interval "
        "must lie left of 1."
    )
    if not all(interval.bounded for _, interval in judged):
        caption += " A point with no bar has too few rounds for an interval."
    for look, found in compared:
        if found.note:
            caption += f" For {look.label}, {comparison.note(found)}."
    panels = [Panel("", traces, layout)] if traces else []
    return Chart(
        "differences", f"Against {looks[0].label}", caption, panels, predicted=looks[0].predicted
    )
