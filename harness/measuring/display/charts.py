"""A result's charts: latency, the queue and memory, padding, and the policies' differences."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from harness.measuring.display.slowest import slowest_table
from harness.measuring.display.tables import describe_scenario
from harness.measuring.display.timeline import timeline_chart
from harness.measuring.metrics.delays import queue_series
from harness.measuring.metrics.metrics import Metrics, counted_requests, has_slots, latencies_ms
from harness.measuring.metrics.objective import latency_limits
from harness.measuring.metrics.runs import Run, typical, typical_run
from harness.measuring.verdict.comparison import bounds, compare, times
from harness.measuring.verdict.summary import Summary
from harness.report.chart import FAILED, Chart, Key, Look, Panel, Plotly, drawn
from harness.report.page import Gallery, Tab
from harness.report.plot import (
    axis,
    bar,
    frame,
    literal,
    log_axis,
    marks,
    point,
    ratio_rules,
    row_axis,
    row_note,
    rule,
    series,
    whiskers,
)
from harness.report.text import joined, percent, shorten
from harness.scheduling.limits import Limits
from harness.system.messages import counted

_POINTS = 240
_ROW_PX, _AXIS_PX = 30, 50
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


def queue_chart(runs: Sequence[tuple[Look, Run]]) -> Chart:
    depth, age, rss = [], [], []
    for look, run in runs:
        queue = queue_series(run.scenario, run.trial, _POINTS)
        depth.append(_over_time(look, queue.time_ms, queue.depth, "%{y:,} waiting"))
        age.append(_over_time(look, queue.time_ms, queue.oldest_age_ms, "%{y:,.1f} ms old"))
        if (memory := run.trial.memory) is not None:
            rss.append(_over_time(look, memory.time_ms, memory.rss_mb, "%{y:,.1f} MB"))
    panels = [
        Panel(title, traces, frame(axis("time, s"), axis(unit, rangemode="tozero"), 220))
        for title, traces, unit in (
            ("Queue depth", depth, "requests"),
            ("Longest wait in the queue", age, "ms"),
            ("Memory (RSS)", rss, "MB"),
        )
        if traces
    ]
    caption = "Each point is the peak since the point before, so short spikes show."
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
    return _curve(look, seconds, values, hover + " at %{x:,.2f} s", width=1.4)


def _curve(
    look: Look, x: Sequence[float], y: Sequence[float], hover: str, **line: object
) -> Plotly:
    """Draw a curve of many points, with a marker at only a few."""
    marker = look.key.marker(6) | {"maxdisplayed": 5}
    return series(look, x, y, hover, line=look.line(**line), marker=marker)


def work_chart(policies: Sequence[tuple[Look, list[Run]]], slotted: Collection[int]) -> Chart:
    """Chart padding and slot occupancy. `slotted` are the policies that have slots."""
    with_slots = [(look, runs) for look, runs in policies if look.number in slotted]
    panels = [
        _shares(
            "Padding share",
            "of the token positions computed",
            policies,
            lambda m: m.padding_share,
        ),
        _shares(
            "Slot occupancy", "mean batch size ÷ max_batch", with_slots, lambda m: m.slot_occupancy
        ),
    ]
    caption = "Padding is wasted work, so less is better. A full batch can still be mostly padding."
    if len(with_slots) < len(policies):
        caption += " A policy that caps a batch's tokens, and not its requests, has no slots."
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
    lead, figure = summary.answer.lead, summary.objective
    compared = [(looks[each.number], c) for each in summary.contenders if (c := each.comparison)]
    if lead and lead.rounds:  # Then each is drawn on the figure that decided, at its loads.
        figure, loads = lead.figure, [run.trial.scenario for run, _ in lead.rounds[0]]
        base, *own = ([r for n in loads for r in each.runs_at(n)] for each in summary.contenders)
        compared = [
            (look, compare(lead.plan, runs, base, lead.model_error, figure))
            for look, runs in zip(looks[1:], own, strict=True)
        ]
        plan = lead.plan
    judged = [(look, found, shown) for look, found in compared if (shown := found.shown)]
    traces, notes, drawn = [], [], [1.0, 1 - plan.min_gain]
    for row, (look, found, interval) in enumerate(judged):
        if interval.bounded:
            ratios, ends = [interval.ratio], [interval.low, interval.high]
            told = f"<b>{times(interval.ratio)}×</b> ({bounds(interval)})"
            more = {"error_x": whiskers(look, [(interval.ratio, interval.low, interval.high)])}
        else:
            ratios = ends = [math.exp(each) for each in found.finite_logs]
            told, more = f"<b>{joined([f'{times(each)}×' for each in ratios])}</b>", {}
        traces += [point(look, ratio, row, "%{x:,.3~r}×", **more) for ratio in ratios]
        drawn += ends
        notes.append(row_note(row, told + _outcome(summary, look.number)))
    layout = frame(
        log_axis("ratio to the baseline", drawn),
        row_axis([look for look, *_ in judged]),
        (_ROW_PX + 18) * len(judged) + _AXIS_PX + 10,
        annotations=notes,
        shapes=ratio_rules(1 - plan.min_gain),
    )
    caption = f"Each policy's {figure.words} divided by the baseline's. Left of 1 is better."
    if figure != summary.objective:
        caption += f" This figure decided, ahead of the objective ({summary.objective.words})."
    if plan.min_gain:
        caption += f" The dotted line is the {plan.min_gain:.0%} gain that a change must bring."
    if any(interval.bounded for *_, interval in judged):
        caption += " A bar is a 95% confidence interval; a winner's lies wholly left of 1."
    if not all(interval.bounded for *_, interval in judged):
        caption += " With too few rounds for an interval, each round has its own point."
    for look, found in compared:
        if found.note:
            caption += f" For {look.label}, {found.note}."
    panels = [Panel("", traces, layout)] if traces else []
    title = f"The {figure.words}, compared with {looks[0].label}"
    return Chart("differences", title, caption, panels, predicted=looks[0].predicted)


def _outcome(summary: Summary, policy: int) -> str:
    if summary.contenders[policy].failures:
        return ", fails a gate"
    return ", chosen" if policy == summary.chosen else ""


def latency_chart(policies: Sequence[tuple[Look, list[Run]]], limits: Limits | None) -> Chart:
    limited: dict[str | None, dict[str, float]] = {}
    for figure, limit_ms in latency_limits(limits).items():
        if figure.figure in _SHARES:
            limited.setdefault(figure.class_name, {})[figure.figure] = limit_ms
    scenario = policies[0][1][0].scenario
    sizes = Counter(scenario.class_name)
    names = sorted(sizes, key=lambda name: (name not in limited, -sizes[name]))
    lengths: Counter[str] = Counter()
    for each, length in zip(scenario.class_name, scenario.length, strict=True):
        lengths[each] += length
    shown: list[str | None] = [
        *sorted(names[:_MOST_CLASSES], key=lambda name: lengths[name] / sizes[name])
    ]
    if len(names) > 1 or None in limited:
        shown.insert(0, None)

    panels = []
    for name in shown:
        curves = [
            (look, _ordered_latencies(typical_run(runs, name), name)) for look, runs in policies
        ]
        if curves := [(look, values) for look, values in curves if values]:
            panels.append(_panel(name, curves, limited.get(name, {})))

    caption = (
        "The share of requests answered within each latency (a CDF). Further left is better. "
        "A curve stops short of 100% if some requests never completed."
    )
    legend = [look.key for look, _ in policies]
    if len(names) > _MOST_CLASSES:
        caption += f" {_MOST_CLASSES} of {len(names):,} classes are drawn."
    return Chart(
        "latency",
        "Latency by class",
        caption,
        panels,
        legend,
        policies[0][0].predicted,
    )


def _ordered_latencies(run: Run, class_name: str | None) -> list[float]:
    latency = latencies_ms(run.scenario, run.trial)
    return sorted(latency[i] for i in counted_requests(run.scenario, run.trial, class_name))


def _panel(
    name: str | None, curves: list[tuple[Look, list[float]]], limits: dict[str, float]
) -> Panel:
    steps = [(look, *_steps(values)) for look, values in curves]
    drawn = [*limits.values(), *(time for _, times, _ in steps for time in times)] or [1.0]
    edge = max(drawn)
    traces: list[Plotly] = []
    never, ends = [], []
    for (look, times_ms, shares), (_, values) in zip(steps, curves, strict=True):
        x, y = [*times_ms[:1], *times_ms], [0.0, *shares]
        if lost := values.count(math.inf):
            never.append(f"{shorten(look.label, 22)} {lost:,}")
            edge *= (max(drawn) * 2 / min(drawn)) ** 0.04
            done = 1 - lost / len(values)
            x, y = [*(x or [min(drawn)]), edge], [*y, done]
            told = f"{lost:,} of {len(values):,} never completed"
            ends.append((edge, done, f"{literal(look.label)}: {told}"))
        traces.append(_curve(look, x, y, "%{y:.1%} within %{x:,.1f} ms", shape="hv"))
    places = [(ms, _SHARES[name], f"{name} limit {ms:g} ms") for name, ms in limits.items()]
    traces += [marks(_NEVER, ends, 11), marks(_LIMIT, places, 12)]
    layout = frame(
        log_axis("latency, ms", [*drawn, edge]),
        axis("requests answered", range=[0, 1.05], tickformat=".0%", dtick=0.25),
        shapes=[rule("x", ms) for ms in limits.values()],
    )
    notes = [counted(max(len(values) for _, values in curves), "request")]
    notes += [f"{statistic} limit {ms:g} ms" for statistic, ms in limits.items()]
    if never:
        notes.append(f"never completed: {', '.join(never)}")
    return Panel(
        "All requests" if name is None else shorten(name, 80), traces, layout, " · ".join(notes)
    )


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


def gallery(summary: Summary) -> Gallery:
    result = summary.result
    predicted = result.basis == "predicted"
    looks = [Look(info.label, n, predicted) for n, info in enumerate(result.plan.policies)]
    overall = [difference_chart(summary, looks)]
    overall += [chart for tool in summary.tools for chart in tool.charts(summary, looks)]
    timelines = {(trial.scenario, trial.policy) for trial in result.trials}
    window = min(_REQUESTS_A_TIMELINE, max(16, _REQUESTS_A_PAGE // max(len(timelines), 1)))
    tabs = [
        _tab(summary, n, looks, window) for n in sorted({scenario for scenario, _ in timelines})
    ]
    return Gallery(drawn(overall), tabs, {look.label: look.colour for look in looks})


def _tab(summary: Summary, number: int, looks: list[Look], window: int) -> Tab:
    scenario = summary.result.scenarios[number]
    policies = [(looks[runs[0].trial.policy], runs) for _, runs in summary.runs_at(number)]
    typical = [(look, typical_run(runs)) for look, runs in policies]
    charts = [timeline_chart(typical, window, summary.objective)]
    if not summary.verifies:
        limits = summary.result.plan.limits if scenario.role == "load" else None
        slotted = {n for n, each in enumerate(summary.contenders) if has_slots(each.info)}
        charts += [
            latency_chart(policies, limits),
            queue_chart(typical),
            work_chart(policies, slotted),
        ]
    description = f"{describe_scenario(scenario)}."
    if any(len(runs) > 1 for _, runs in policies):
        description += " The charts show each policy's run with the median p95."
    for (look, runs), (_, run) in zip(policies, typical, strict=True):
        if run.vectors_equal and not all(each.vectors_equal for each in runs):
            description += f" Another run of {look.label} gave wrong vectors."
    if scenario.role == "check":
        description += " This is a check, and no part of the comparison."
    return Tab(scenario.name, description, drawn(charts), slowest_table(summary, number))
