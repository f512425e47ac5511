"""`tune`'s chart: the settings that it tried, and the finalists."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.measuring.metrics.objective import Objective, latency_limits
from harness.measuring.metrics.runs import typical
from harness.measuring.verdict.summary import Summary
from harness.report.chart import CHOSEN, FAILED, LIMIT, MUTED, Chart, Key, Look, Panel
from harness.report.plot import frame, literal, log_axis, marks, point, rule
from harness.tools.tune.record import TUNING, Candidate, Tuning

_P95, _ENCODER = Objective("p95"), Objective("encoder-time")
_HELD, _FRONT = Key("holds the limits", "y-up", MUTED), Key("on the Pareto front", "asterisk")
_BEYOND = Key("off the scale, drawn on its edge", "hash", MUTED)
_FEW = 8
"""So few settings have no outliers."""


def tuning_charts(summary: Summary, looks: Sequence[Look]) -> list[Chart]:
    if (tuning := TUNING.of(summary.result)) is None:
        return []
    searched = summary.objective if summary.objective.is_latency else _P95
    lead = summary.answer.lead
    deciding = lead.figure if lead and lead.figure.is_latency else searched
    panels = [_search(summary, tuning, looks, searched), *_finalists(summary, looks, deciding)]
    caption = (
        f"Each mark is one of the {len(tuning.candidates):,} settings tried. Lower left is better. "
        "A setting is on the Pareto front if no other that holds the limits beats it in both the "
        "p95 of all requests and encoder time. A hollow marker is the prediction for a finalist."
    )
    keys = [replace(look.key, dash="") for look in looks]
    keys += [LIMIT] if any(panel.layout.get("shapes") for panel in panels) else []
    title = "The settings tried, by latency and encoder time"
    return [Chart("tuning", title, caption, panels, keys, len(panels) == 1)]


def _window(values: Sequence[float], kept: Sequence[float]) -> tuple[float, float]:
    """Span the values within Tukey's fences, so that outliers cannot squeeze them, and `kept`."""
    finite = [value for value in values if 0 < value < math.inf] or [1.0]
    if len(finite) > _FEW:
        low, high = np.quantile(finite, [0.25, 0.75])
        reach = (high / low) ** 1.5
        finite = [value for value in finite if low / reach <= value <= high * reach]
    finite += [value for value in kept if 0 < value < math.inf]
    return min(finite), max(finite)


def _search(summary: Summary, tuning: Tuning, looks: Sequence[Look], figure: Objective) -> Panel:
    def latency(found: Candidate) -> float:
        return (found.p95_ms if figure == _P95 else found.objective) or math.inf

    tried = tuning.candidates
    best = [found for found in tried if found.finalist or found.on_front]
    left, right = _window([c.busy_ms for c in tried], [c.busy_ms for c in best if c.finalist])
    bottom, top = _window([latency(c) for c in tried], [latency(c) for c in best])
    top *= (top / bottom) ** 0.08 * 1.002  # The edge is clear of the settings that are on scale.
    finalists = {each.info.spec: look for each, look in zip(summary.contenders, looks, strict=True)}
    groups: dict[Key, list[tuple[float, float, str]]] = {}
    named = []
    for found in tried:
        x, y = min(max(found.busy_ms, left), right), min(max(latency(found), bottom), top)
        told = f"{literal(figure.statement(latency(found)), 80)}<br>encoder {found.busy_ms:,.0f} ms"
        key = _FRONT if found.on_front else _HELD if found.passed else FAILED
        if (x, y) != (found.busy_ms, latency(found)):
            key = _BEYOND
        groups.setdefault(key, []).append((x, y, f"<b>{literal(found.spec, 80)}</b><br>{told}"))
        if look := finalists.get(found.spec):
            own = replace(look, predicted=True)
            named.append(point(own, x, y, told, marker=own.key.marker(15)))
    y_axis = log_axis(f"{literal(figure.name)}, ms", [bottom, top])
    if all(latency(found) == math.inf for found in tried):
        y_axis |= {"tickvals": [top], "ticktext": ["never"]}
    traces = [marks(key, places, 6) for key, places in groups.items()] + named
    layout = frame(log_axis("encoder time, ms", [left, right]), y_axis, 340)
    note = f"predicted, on {tuning.searched_requests:,} requests"
    return Panel("The search", traces, layout, note)


def _finalists(summary: Summary, looks: Sequence[Look], figure: Objective) -> list[Panel]:
    limit_ms = latency_limits(summary.result.plan.limits).get(figure)
    limits_ms = [limit_ms] if limit_ms else []
    traces, never = [], []
    for look, each in zip(looks, summary.contenders, strict=True):
        ms, busy_ms = (typical(each.timed_runs, which.of) for which in (figure, _ENCODER))
        if ms == math.inf:
            never.append(f"{each.name} has no {figure.name}")
        elif ms:
            traces.append(point(look, busy_ms, ms, "%{y:,.1f} ms, encoder %{x:,.0f} ms"))
            if each.failures or each.number == summary.chosen:
                traces.append(marks(FAILED if each.failures else CHOSEN, [(busy_ms, ms, "")], 20))
    layout = frame(
        log_axis("encoder time, ms", [trace["x"][0] or 0 for trace in traces]),
        log_axis(f"{literal(figure.name)}, ms", [*(trace["y"][0] for trace in traces), *limits_ms]),
        340,
        shapes=[rule("y", ms) for ms in limits_ms],
    )
    note = " · ".join([summary.result.basis, *never])
    return [Panel("The finalists, replayed", traces, layout, note)] if traces else []
