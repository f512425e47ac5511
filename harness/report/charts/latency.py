"""Each class's latency distribution, against its limits."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from harness.analysis.metrics import counted_requests, latencies_ms, latency_limits
from harness.analysis.runs import Run, typical_run
from harness.records.plan import Limits
from harness.report.charts.chart import FAILURE, INK, PAPER, Chart, Key, Look, Panel, Plotly
from harness.report.charts.plot import axis, frame, log_axis, rule, scatter, series
from harness.report.text import shorten

_MOST_CLASSES = 8
_POINTS = 100
_SHORTEST_MS = 0.01
"""A logarithmic axis has no zero."""
_SHARES = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1.0}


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
        "The share of requests answered within each time: further left is better. A curve that "
        "stops short of 100% has requests that never completed: the pale bar."
    )
    legend = [look.key for look, _ in policies]
    if any(name in limited for name in shown):
        caption += " A limit holds if the curve passes above its mark."
        legend.append(Key("limit", "diamond"))
    if len(names) > _MOST_CLASSES:
        caption += f" {_MOST_CLASSES} of {len(names):,} classes are drawn."
    return Chart("latency", "Latency by class", caption, panels, legend, policies[0][0].predicted)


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
    never = []
    for (look, times, shares), (_, values) in zip(steps, curves, strict=True):
        x, y = [*times[:1], *times], [0.0, *shares]
        if lost := values.count(math.inf):
            never.append(f"{shorten(look.label, 22)} {lost:,}")
            edge *= (max(drawn) * 2 / min(drawn)) ** 0.04
            done = 1 - lost / len(values)
            x, y = [*(x or [min(drawn)]), edge], [*y, done]
            traces.append(
                series(
                    look,
                    [edge, edge],
                    [done, 1],
                    f"{lost:,} of {len(values):,} never completed",
                    line=look.line(width=9, dash="solid"),
                    opacity=0.4,
                    mode="lines+markers",
                    name="never",
                    marker={
                        "symbol": "x-thin",
                        "size": [0, 8],
                        "opacity": 1,
                        "line": {"color": FAILURE, "width": 2},
                    },
                )
            )
        traces.append(
            series(look, x, y, "%{y:.1%} within %{x:,.1f} ms", line=look.line(shape="hv"))
        )
    if limits:
        x, y = list(limits.values()), [_SHARES[statistic] for statistic in limits]
        told = [f"limit: {statistic} {ms:g} ms" for statistic, ms in limits.items()]
        mark = {"symbol": "diamond", "size": 10, "color": INK, "line": {"color": PAPER, "width": 1}}
        traces.append(scatter(x, y, name="limits", hoverinfo="text", hovertext=told, marker=mark))
    layout = frame(
        log_axis("latency, ms", [*drawn, edge]),
        axis(range=[0, 1.05], tickformat=".0%", dtick=0.25),
        shapes=[rule("x", ms) for ms in limits.values()],
    )
    notes = [f"n = {max(len(values) for _, values in curves):,}"]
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
    even, tail = np.linspace(1, done, _POINTS), done + 1 - np.geomspace(1, done, _POINTS // 2)
    limits = np.ceil(np.round(np.array(list(_SHARES.values())) * len(ordered), 9)).clip(max=done)
    ranks = np.unique(np.concatenate([even, tail, limits]).round().astype(int)).tolist()
    times = [round(max(ordered[rank - 1], _SHORTEST_MS), 3) for rank in ranks]
    return times, [round(rank / len(ordered), 6) for rank in ranks]
