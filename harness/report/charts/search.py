"""What `capacity` and `tune` found: latency against load, and the Pareto front."""

from collections.abc import Sequence
from dataclasses import replace

from harness.analysis.runs import typical
from harness.analysis.summary import Summary
from harness.records.findings import Candidate, Capacity, LoadPoint, Prediction, Tuning
from harness.records.plan import Limits
from harness.report.charts.chart import (
    FAILURE,
    INK,
    MUTED,
    Chart,
    Key,
    Look,
    Panel,
    Plotly,
    axis,
    frame,
    literal,
    log_axis,
    row_axis,
    row_note,
    rule,
    series,
    shorten,
    whiskers,
)

_MOST_CLASSES = 8
_ZOOMED = " Double-click to see points that lie far out."
_PLACE = ": p95 %{y:,.1f} ms, encoder %{x:,.0f} ms"
_BASES = (Key("predicted", "hollow"), Key("measured", "dot"))


def capacity_chart(capacity: Capacity, limits: Limits | None, looks: Sequence[Look]) -> Chart:
    points = [point for policy in capacity.policies for point in policy.points]
    limited = limits.classes if limits else {}
    names = [name for name in limited if any(name in point.class_p95_ms for point in points)]
    panels = [
        _load_panel(capacity, looks, name, None if name is None else limited[name].p95_ms)
        for name in [None, *names[:_MOST_CLASSES]]
    ]
    bases = {point.basis for point in points}
    legend = [replace(looks[policy.policy], predicted=False).key for policy in capacity.policies]
    legend += [key for key in _BASES if key.label in bases]
    caption = (
        "p95 latency at each rate that was tried. A ring marks the highest rate that held every "
        "limit, and a cross on the top edge a p95 that lands on a request that never completed."
    )
    caption += _ZOOMED
    return Chart(
        "capacity",
        "Latency against load",
        caption,
        panels if points else [],
        legend,
        bases == {"predicted"},
    )


def _load_panel(
    capacity: Capacity, looks: Sequence[Look], name: str | None, limit_ms: float | None
) -> Panel:
    def p95(point: LoadPoint) -> float | None:
        return point.p95_ms if name is None else point.class_p95_ms.get(name)

    every = [point for policy in capacity.policies for point in policy.points]
    held = [point for point in every if point.passed]
    drawn = [value for value in (*map(p95, held or every), limit_ms) if value] or [1.0]
    top_ms = 4 * max(drawn)
    traces: list[Plotly] = []
    for policy in capacity.policies:
        for basis in ("predicted", "measured"):
            look = replace(looks[policy.policy], predicted=basis == "predicted")
            points = sorted(
                (p for p in policy.points if p.basis == basis), key=lambda p: p.rate_per_s
            )
            if not points:
                continue
            rates = [point.rate_per_s for point in points]
            notes = [
                ("held the limits" if p.passed else "missed a limit")
                + ", invalid trial" * (not p.valid)
                for p in points
            ]
            hover = basis + ": p95 %{y:,.1f} ms at %{x:,.1f} a second<br>%{text}"
            traces.append(
                series(
                    look,
                    rates,
                    list(map(p95, points)),
                    hover,
                    text=notes,
                    mode="lines+markers",
                    marker=look.marker(5 if look.predicted else 9),
                    line=look.line(width=1.5),
                )
            )
            if never := [point.rate_per_s for point in points if p95(point) is None]:
                cross = {"symbol": "x-thin", "size": 7, "line": {"color": look.colour, "width": 2}}
                traces.append(
                    series(
                        look,
                        never,
                        [top_ms] * len(never),
                        basis + ": never, at %{x:,.1f} a second",
                        mode="markers",
                        marker=cross,
                    )
                )
            if edge := [p for p in points if basis == policy.basis and p.load == policy.load]:
                ring = {
                    "symbol": "circle-open",
                    "size": 18,
                    "color": look.colour,
                    "line": {"width": 2},
                }
                traces.append(
                    series(
                        look,
                        [edge[0].rate_per_s],
                        [p95(edge[0])],
                        basis + " capacity: %{x:,.1f} a second",
                        mode="markers",
                        marker=ring,
                    )
                )
    shapes = [rule("y", limit_ms)] if limit_ms else []
    fastest = max(point.rate_per_s for point in held or every) if every else 1
    rate_axis = axis("requests a second", range=[0, 1.5 * fastest])
    layout = frame(
        rate_axis,
        log_axis("p95, ms", [*drawn, top_ms]),
        300,
        shapes=shapes,
    )
    note = f"p95 limit {limit_ms:g} ms" if limit_ms else ""
    return Panel("All requests" if name is None else shorten(name, 80), traces, layout, note)


def prediction_chart(predictions: Sequence[Prediction], looks: Sequence[Look]) -> Chart:
    traces, drawn = [], []
    for row, found in enumerate(predictions):
        points = {"predicted": (found.p95_ms, found.p95_range_ms)}
        if found.replayed is not None:
            points["measured"] = (found.replayed.p95_ms, found.replayed.p95_range_ms)
        for place, (basis, (p95, (low, high))) in enumerate(points.items()):
            if p95:
                look = replace(looks[found.policy], predicted=basis == "predicted")
                y = row + 0.36 * (place - (len(points) - 1) / 2)
                bar = whiskers(look, p95, low or p95, high or p95)
                traces.append(
                    series(look, [p95], [y], basis + ": %{x:,.1f} ms", mode="markers", error_x=bar)
                )
                drawn += [low or p95, p95, high or p95]
    rows = row_axis([looks[found.policy] for found in predictions])
    layout = frame(
        log_axis("p95, ms", drawn),
        rows,
        44 * len(predictions) + 60,
        annotations=[
            row_note(row, "never") for row, p in enumerate(predictions) if p.p95_ms is None
        ],
    )
    caption = (
        "A prediction's bar spans costs that are lower, and higher, by the cost model's error."
    )
    if replayed := any(found.replayed for found in predictions):
        caption += " A measurement's spans the real replays."
    panels = [Panel("", traces, layout)] if traces else []
    return Chart("predictions", "p95 latency", caption, panels, _BASES * replayed, not replayed)


def tuning_chart(summary: Summary, tuning: Tuning, looks: Sequence[Look]) -> Chart:
    placed = [candidate for candidate in tuning.candidates if candidate.p95_ms]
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
    by_spec = {candidate.spec: candidate for candidate in placed}
    replayed, latencies, keys = [], [], []
    for look, contender in zip(looks, summary.contenders, strict=True):
        keys.append(look.key)
        if (found := by_spec.get(contender.info.spec)) is not None:
            guess = replace(look, predicted=True)
            traces.append(
                series(
                    guess,
                    [found.busy_ms],
                    [found.p95_ms],
                    "predicted" + _PLACE,
                    mode="markers",
                    marker=guess.marker(13) | {"line": {"width": 2.5}},
                )
            )
        if runs := contender.timed_runs:
            p95, busy = (
                typical(runs, lambda m: m.latency_ms.p95),
                typical(runs, lambda m: m.busy_ms),
            )
            if p95 and p95 < float("inf"):
                latencies.append(p95)
                replayed.append(
                    series(
                        look,
                        [busy],
                        [p95],
                        summary.result.basis + _PLACE,
                        mode="markers",
                        marker=look.marker(13),
                    )
                )

    near = [c for c in placed if c.passed or c.finalist or c is placed[0]]
    times, p95s = [c.busy_ms for c in near] or [1], [c.p95_ms or 1 for c in near] or [1]
    searched = frame(
        axis("encoder time, ms", range=[0.93 * min(times), 1.07 * max(times)]),
        log_axis("p95, ms", [*p95s, 1.4 * max(p95s)]),
        340,
    )

    note = f"predicted, on {tuning.searched_requests:,} requests"
    panels = [Panel("The search", traces, searched, note)]
    if replayed:
        layout = frame(axis("encoder time, ms"), log_axis("p95, ms", latencies), 340)
        panels.append(Panel("The finalists, replayed", replayed, layout, summary.result.basis))
    caption = (
        f"The {len(tuning.candidates):,} settings tried, by latency and encoder time: lower "
        "left is better. No setting that holds the limits beats one on the front in both." + _ZOOMED
    )
    if unplaced := len(tuning.candidates) - len(placed):
        caption += f" {unplaced:,} have no finite p95, and are not drawn."
    keys += [
        Key("Pareto front", "dashed"),
        Key("held the limits", "hollow", MUTED),
        Key("missed one", "cross", FAILURE),
    ]
    return Chart("tuning", "The Pareto front", caption, panels, keys, not replayed)


def _candidates(candidates: Sequence[Candidate], marker: Plotly) -> Plotly:
    return {
        "type": "scatter",
        "mode": "markers",
        "x": [round(candidate.busy_ms, 2) for candidate in candidates],
        "y": [candidate.p95_ms for candidate in candidates],
        "text": [literal(candidate.spec, 80) for candidate in candidates],
        "hovertemplate": "<b>%{text}</b><br>predicted" + _PLACE + "<extra></extra>",
        "marker": marker,
    }
