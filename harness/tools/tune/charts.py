"""`tune`'s chart: the settings that it tried, and the finalists."""

from collections.abc import Sequence
from dataclasses import replace

from harness.measuring.metrics.runs import typical
from harness.measuring.verdict.summary import Summary
from harness.report.chart import FAILURE, INK, MUTED, Chart, Key, Look, Panel, Plotly
from harness.report.plot import axis, frame, literal, log_axis, point, scatter
from harness.tools.tune.record import Candidate, Tuning

_FAR = 3
"""So many times worse than the settings that matter is off the scale."""
_PLACE = ": p95 %{y:,.1f} ms, encoder %{x:,.0f} ms"


def tuning_chart(summary: Summary, tuning: Tuning, looks: Sequence[Look]) -> Chart:
    # A setting that is off the scale, or has no finite p95, stands on the top edge.
    tried = tuning.candidates
    finite = [c for c in tried if c.p95_ms]
    near = [c.p95_ms or 1 for c in finite if c.passed or c.finalist or c is tried[0]]
    p95s = near or [c.p95_ms or 1 for c in finite] or [1]
    top_ms = 1.3 * max((ms for c in finite if (ms := c.p95_ms or 1) <= _FAR * max(p95s)), default=1)
    placed = [c for c in finite if (c.p95_ms or 0) < top_ms]
    beyond = [c for c in tried if (c.p95_ms or top_ms) >= top_ms]
    front = sorted((c for c in placed if c.on_front), key=lambda c: c.busy_ms)
    hollow = {"symbol": "circle-open", "size": 7, "line": {"width": 1.2}}
    missed = {"symbol": "x-thin", "size": 5, "line": {"color": FAILURE, "width": 1}, "opacity": 0.5}
    traces = [
        _candidates([c for c in placed if not c.passed], missed),
        _candidates([c for c in placed if c.passed and not c.on_front], hollow | {"color": MUTED}),
        _candidates(front, hollow | {"color": INK})
        | {
            "mode": "lines+markers",
            "name": "front",
            "line": {"color": INK, "width": 1.2, "dash": "6px,3px", "shape": "hv"},
        },
    ]
    times = [candidate.busy_ms for candidate in placed or tried]
    low = min(candidate.busy_ms for candidate in tried)
    high = max(c.busy_ms for c in tried if c.busy_ms <= _FAR * max(times))
    traces.append(
        _candidates(beyond, {"symbol": "triangle-up-open", "size": 8, "color": FAILURE})
        | {
            "x": [min(candidate.busy_ms, high) for candidate in beyond],
            "y": [top_ms] * len(beyond),
            "customdata": [f"{c.p95_ms:,.1f} ms" if c.p95_ms else "never" for c in beyond],
            "hovertemplate": "<b>%{text}</b><br>predicted: p95 %{customdata}<extra></extra>",
        }
    )
    by_spec = {candidate.spec: candidate for candidate in placed}
    replayed, latencies, keys = [], [], []
    for look, contender in zip(looks, summary.contenders, strict=True):
        keys.append(look.key)
        if (found := by_spec.get(contender.info.spec)) is not None:
            guess = replace(look, predicted=True)
            ring, hover = guess.marker(13) | {"line": {"width": 2.5}}, "predicted" + _PLACE
            traces.append(point(guess, found.busy_ms, found.p95_ms, hover, marker=ring))
        p95 = typical(contender.timed_runs, lambda m: m.latency_ms.p95)
        if p95 and p95 < float("inf"):
            busy, basis = typical(contender.timed_runs, lambda m: m.busy_ms), summary.result.basis
            latencies.append(p95)
            replayed.append(point(look, busy, p95, basis + _PLACE, marker=look.marker(13)))

    y = log_axis("p95, ms", [*(candidate.p95_ms or 1 for candidate in placed), top_ms])
    if not finite:
        y |= {"tickvals": [top_ms], "ticktext": ["never"]}
    searched = frame(
        axis("encoder time, ms", range=[0.93 * low, 1.07 * high]), y, 340 if finite else 140
    )
    note = f"predicted, on {tuning.searched_requests:,} requests"
    panels = [Panel("The search", traces, searched, note)]
    if replayed:
        layout = frame(axis("encoder time, ms"), log_axis("p95, ms", latencies), 340)
        panels.append(Panel("The finalists, replayed", replayed, layout, summary.result.basis))
    caption = (
        f"The {len(tuning.candidates):,} settings tried, by latency and encoder time: lower "
        "left is better. No setting that holds the limits beats one on the front in both."
    )
    if never := len(tried) - len(finite):
        caption += f" For {never:,} of them, the p95 lands on a request that never completed."
    keys += [
        Key("Pareto front", "dashed"),
        Key("held the limits", "hollow", MUTED),
        Key("missed one", "cross", FAILURE),
        *([Key("off the scale, or never", "triangle", FAILURE)] if beyond else []),
    ]
    return Chart("tuning", "The Pareto front", caption, panels, keys, not replayed)


def _candidates(candidates: Sequence[Candidate], marker: Plotly) -> Plotly:
    return scatter(
        [round(candidate.busy_ms, 2) for candidate in candidates],
        [candidate.p95_ms for candidate in candidates],
        text=[literal(candidate.spec, 80) for candidate in candidates],
        hovertemplate="<b>%{text}</b><br>predicted" + _PLACE + "<extra></extra>",
        marker=marker,
    )
