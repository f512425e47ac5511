"""A result's charts: latency, the queue and memory, padding, and the policies' differences."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from harness.measuring.display.story import slowest_table
from harness.measuring.display.tables import describe_scenario
from harness.measuring.display.timeline import timeline_chart
from harness.measuring.metrics.delays import queue_series
from harness.measuring.metrics.metrics import counted_requests, has_slots, latencies_ms
from harness.measuring.metrics.objective import latency_limits
from harness.measuring.metrics.runs import Run, typical, typical_run
from harness.measuring.verdict.comparison import bounds, compare, times
from harness.measuring.verdict.ranking import Assessment
from harness.measuring.verdict.summary import Summary
from harness.report import plot
from harness.report.chart import FAILED, MUTED, Chart, Key, Look, Panel, Plotly, drawn
from harness.report.page import Gallery, Tab
from harness.report.text import joined, percent, shorten
from harness.scheduling.limits import Limits
from harness.system.messages import counted

_POINTS = 240
_MOST_CLASSES = 8
_QUANTILES = 100
_SHORTEST_MS = 0.01
"""A logarithmic axis has no zero."""
_SHARES = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1.0}
_LIMIT = Key("limit: a curve must pass above it", "cross-thin")
_NEVER = replace(FAILED, label="requests that never completed")
_REQUESTS_A_TIMELINE = 300
_REQUESTS_A_PAGE = 4800
"""Over all timelines. It keeps the page small, however long the trace and many the policies."""
Policies = Sequence[tuple[Look, Assessment]]
"""Each with its runs of one scenario."""


def gallery(summary: Summary) -> Gallery:
    result = summary.result
    looks = [Look(name, n, result.basis == "predicted") for n, name in enumerate(summary.labels)]
    overall = [difference_chart(summary, looks)]
    overall += [chart for tool in summary.tools for chart in tool.charts(summary, looks)]
    timelines = {(trial.scenario, trial.policy) for trial in result.trials}
    window = min(_REQUESTS_A_TIMELINE, max(16, _REQUESTS_A_PAGE // max(len(timelines), 1)))
    tabs = [_tab(summary, n, looks, window) for n in sorted({place for place, _ in timelines})]
    return Gallery(drawn(overall), tabs, {look.label: look.colour for look in looks})


def _tab(summary: Summary, number: int, looks: list[Look], window: int) -> Tab:
    scenario = summary.result.scenarios[number]
    policies = [(looks[each.number], each) for each in summary.at(number)]
    runs = [(look, typical_run(each.runs)) for look, each in policies]
    charts = [timeline_chart(runs, window, summary.objective)]
    if not summary.verifies:
        limits = summary.result.plan.limits if scenario.role == "load" else None
        charts += [latency_chart(policies, limits), queue_chart(runs), work_chart(policies)]
    description = f"{describe_scenario(scenario)}."
    if any(len(each.runs) > 1 for _, each in policies):
        description += " The charts show each policy's run with the median p95."
    for (look, each), (_, run) in zip(policies, runs, strict=True):
        if run.vectors_equal and not all(other.vectors_equal for other in each.runs):
            description += f" Another run of {look.label} gave wrong vectors."
    if scenario.role == "check":
        description += " This is a check, and no part of the comparison."
    charts = [replace(chart, predicted=looks[0].predicted) for chart in drawn(charts)]
    return Tab(scenario.name, description, charts, slowest_table(summary, number))


def _curve(look: Look, x: list[float], y: list[float], hover: str, shape: str = "linear") -> Plotly:
    """Draw a curve of many points, with a marker at only a few."""
    marker = look.key.marker(6) | {"maxdisplayed": 5}
    return plot.series(look, x, y, hover, line=look.line(width=1.6, shape=shape), marker=marker)


def queue_chart(runs: Sequence[tuple[Look, Run]]) -> Chart:
    def panel(title: str, unit: str, series: Sequence[Any], name: str) -> Panel:
        hover = f"%{{y:,.1~f}} {unit} at %{{x:,.2f}} s"
        traces = [
            _curve(look, [round(ms / 1000, 5) for ms in own.time_ms], getattr(own, name), hover)
            for (look, _), own in zip(runs, series, strict=True)
            if own
        ]
        layout = plot.frame(plot.axis("time, s"), plot.axis(unit, rangemode="tozero"), 220)
        return Panel(title, traces, layout)

    queues = [queue_series(run.scenario, run.trial, _POINTS) for _, run in runs]
    title, memories = "The queue over time", [run.trial.memory for _, run in runs]
    panels = [
        panel("Queue depth", "requests", queues, "depth"),
        panel("Longest wait in the queue", "ms", queues, "oldest_age_ms"),
    ]
    if any(memories):
        title = "Queue and memory over time"
        panels.append(panel("Memory (RSS)", "MB", memories, "rss_mb"))
    caption = "Each point is the peak since the point before, so short spikes show."
    if any(run.trial.batches is None for _, run in runs):
        caption += " Behind a URL, a request counts as waiting until its answer."
    return Chart("queue", title, caption, panels, [look.key for look, _ in runs])


def work_chart(policies: Policies) -> Chart:
    slotted = [(look, each) for look, each in policies if has_slots(each.info)]
    x = plot.axis(range=[0, 1.2], dtick=0.25, tickformat=".0%", fixedrange=True)
    panels = []
    for title, note, name, rows in (
        ("Padding share", "of the token positions computed", "padding_share", policies),
        ("Slot occupancy", "mean batch size ÷ max_batch", "slot_occupancy", slotted),
    ):
        traces = [
            plot.bar(look, row, share, percent(share), f": {percent(share)}")
            for row, (look, each) in enumerate(rows)
            if (share := typical(each.runs, attrgetter(name))) is not None
        ]
        layout = plot.frame(x, plot.row_axis([look for look, _ in rows]), 30 * (len(rows) + 1))
        panels += [Panel(title, traces, layout, note)] if traces else []
    caption = "Padding is wasted work, so less is better. A full batch can still be mostly padding."
    if len(slotted) < len(policies):
        caption += " A policy that caps a batch's tokens, and not its requests, has no slots."
    return Chart("work", "Padding and slots", caption, panels)


def difference_chart(summary: Summary, looks: Sequence[Look]) -> Chart:
    plan, lead, figure = summary.result.plan, summary.answer.lead, summary.objective
    compared = {each: found for each in summary.contenders if (found := each.comparison)}
    if lead and lead.rounds:  # Then each is drawn on the figure that decided, at its loads.
        plan, figure, loads = lead.plan, lead.figure, [r.trial.scenario for r, _ in lead.rounds[0]]
        base, *own = ([r for n in loads for r in each.runs_at(n)] for each in summary.contenders)
        comparisons = [compare(plan, runs, base, lead.model_error, figure) for runs in own]
        compared = dict(zip(summary.contenders[1:], comparisons, strict=True))
    judged = [(each, found, shown) for each, found in compared.items() if (shown := found.shown)]
    traces, notes, spanned = [], [], []
    for row, (each, found, shown) in enumerate(judged):
        look, more = looks[each.number], {}
        ratios = [shown.ratio] if shown.bounded else [math.exp(log) for log in found.finite_logs]
        told = f"<b>{joined([f'{times(ratio)}×' for ratio in ratios])}</b>"
        spanned += [shown.low, shown.high] if shown.bounded else ratios
        if shown.bounded:
            told += f" ({bounds(shown)})"
            more["error_x"] = plot.whiskers(look, [(shown.ratio, shown.low, shown.high)])
        traces += [plot.point(look, ratio, row, "%{x:,.3~r}×", **more) for ratio in ratios]
        chosen = ", chosen" if each.number == summary.chosen else ""
        notes.append(plot.row_note(row, told + (", fails a gate" if each.failures else chosen)))
    even = plot.rule("x", 1) | {"line": {"color": MUTED, "width": 1.2}}
    lines = [even, plot.rule("x", 1 - plan.min_gain)]
    x = plot.log_axis("ratio to the baseline", [1, 1 - plan.min_gain, *spanned])
    rows = plot.row_axis([looks[each.number] for each, *_ in judged])
    layout = plot.frame(x, rows, 48 * len(judged) + 60, shapes=lines, annotations=notes)
    caption = f"Each policy's {figure.words} divided by the baseline's. Left of 1 is better."
    if figure != summary.objective:
        caption += f" This figure decided, ahead of the objective ({summary.objective.words})."
    if plan.min_gain:
        caption += f" The dotted line is the {plan.min_gain:.0%} gain that a change must bring."
    if any(shown.bounded for *_, shown in judged):
        caption += " A bar is a 95% confidence interval; a winner's lies wholly left of 1."
    if not all(shown.bounded for *_, shown in judged):
        caption += " With too few rounds for an interval, each round has its own point."
    caption += "".join(f" For {each.label}, {c.note}." for each, c in compared.items() if c.note)
    panels = [Panel("", traces, layout)] if traces else []
    title = f"The {figure.words}, compared with {looks[0].label}"
    return Chart("differences", title, caption, panels, predicted=looks[0].predicted)


def latency_chart(policies: Policies, limits: Limits | None) -> Chart:
    limited: dict[str | None, dict[str, float]] = {}
    for figure, limit_ms in latency_limits(limits).items():
        if figure.figure in _SHARES:
            limited.setdefault(figure.class_name, {})[figure.figure] = limit_ms
    sizes = Counter(policies[0][1].runs[0].scenario.class_name)
    names = sorted(sizes, key=lambda name: (name not in limited, -sizes[name]))[:_MOST_CLASSES]
    everyone = [None] if len(sizes) > 1 or None in limited else []
    panels = [_latency_panel(policies, name, limited.get(name, {})) for name in everyone + names]
    caption = (
        "The share of requests answered within each latency (a CDF). Further left is better. "
        "A curve stops short of 100% if some requests never completed."
    )
    if len(sizes) > _MOST_CLASSES:
        caption += f" {_MOST_CLASSES} of {len(sizes):,} classes are drawn."
    legend = [look.key for look, _ in policies]
    return Chart("latency", "Latency by class", caption, [*filter(None, panels)], legend)


def _latency_panel(policies: Policies, name: str | None, limits: dict[str, float]) -> Panel | None:
    """Draw one class, or all requests. None if none of them is counted."""
    curves = []
    for look, each in policies:
        run = typical_run(each.runs, name)
        latency = latencies_ms(run.scenario, run.trial)
        if own := sorted(latency[i] for i in counted_requests(run.scenario, run.trial, name)):
            curves.append((look, len(own), own.count(math.inf), *_steps(own)))
    if not curves:
        return None
    spanned = [*limits.values(), *(ms for *_, times_ms, _ in curves for ms in times_ms)] or [1.0]
    edge_ms, traces, never, ends = max(spanned), [], [], []
    for look, size, lost, times_ms, shares in curves:
        x, y = [*times_ms[:1], *times_ms], [0.0, *shares]
        if lost:  # The curve runs on to a cross of its own, beyond all the others.
            edge_ms *= (max(spanned) * 2 / min(spanned)) ** 0.04
            x, y = [*(x or [min(spanned)]), edge_ms], [*y, 1 - lost / size]
            never.append(f"{shorten(look.label, 22)} {lost:,}")
            told = f"{plot.literal(look.label)}: {lost:,} of {size:,} never completed"
            ends.append((edge_ms, y[-1], told))
        traces.append(_curve(look, x, y, "%{y:.1%} within %{x:,.1f} ms", shape="hv"))
    places = [(ms, _SHARES[figure], f"{figure} limit {ms:g} ms") for figure, ms in limits.items()]
    traces += [plot.marks(_NEVER, ends, 11), plot.marks(_LIMIT, places, 12)]
    layout = plot.frame(
        plot.log_axis("latency, ms", [*spanned, edge_ms]),
        plot.axis("requests answered", range=[0, 1.05], tickformat=".0%", dtick=0.25),
        shapes=[plot.rule("x", ms) for ms in limits.values()],
    )
    notes = [counted(max(size for _, size, *_ in curves), "request"), *(t for *_, t in places)]
    notes += [f"never completed: {', '.join(never)}"] if never else []
    title = "All requests" if name is None else shorten(name, 80)
    return Panel(title, traces, layout, " · ".join(notes))


def _steps(ordered: list[float]) -> tuple[list[float], list[float]]:
    """Exact points of the distribution: evenly spread, and ever closer towards the slowest."""
    done = len(ordered) - ordered.count(math.inf)
    if not done:
        return [], []
    even, tail = np.linspace(1, done, _QUANTILES), done + 1 - np.geomspace(1, done, _QUANTILES // 2)
    limits = np.ceil(np.round(np.array(list(_SHARES.values())) * len(ordered), 9)).clip(max=done)
    ranks = np.unique(np.concatenate([even, tail, limits]).round().astype(int)).tolist()
    times = [round(max(ordered[rank - 1], _SHORTEST_MS), 3) for rank in ranks]
    return times, [round(rank / len(ordered), 6) for rank in ranks]
