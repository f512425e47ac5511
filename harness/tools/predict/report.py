"""What `simulate` adds to a report: predictions, their errors, and the distance from the floor."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from harness.measuring.display.document import with_specs
from harness.measuring.metrics.objective import Objective, latency_limits
from harness.measuring.metrics.runs import Run, by_load, typical
from harness.measuring.records.result import Result
from harness.measuring.verdict.gates import TOLERANCE, Check
from harness.measuring.verdict.summary import Summary, Tool
from harness.report.chart import Chart, Look, Panel
from harness.report.page import Block, Fields, Grid, Place, Section, Sentence, warn
from harness.report.plot import frame, log_axis, point, row_axis, row_note, whiskers
from harness.report.text import NEVER, NOTHING, from_to, never_or, number, percent
from harness.tools.predict.record import (
    BOUNDS,
    LEAST_PADDING,
    PREDICTIONS,
    Bound,
    Prediction,
    Weakness,
)

_FIGURES = Objective("p50"), Objective("p95")
_WEAKNESSES: dict[Weakness, str] = {
    "cancellations": "Requests that may be cancelled are taken to cost nothing, which lowers the "
    "floor. If nearly all may be, there is none.",
    "backlog": "The backlog grows so long that part of it is left out, which lowers the floor.",
    "no_request": "There is no floor, since the manifest refuses every request.",
    "falling_cost": "There is no floor, since in this cost model more work can take less time.",
}
NEAR_SATURATION = 0.8
_STALE = 0.1


def bound_of(result: Result, run: Run) -> Bound | None:
    trial = run.trial
    own = (
        b
        for b in BOUNDS.of(result) or ()
        if b.scenario == trial.scenario and trial.policy in b.policies
    )
    return next(own, None)


def least_ms(bound: Bound | None, figure: Objective) -> float | None:
    """None for a figure that has no floor, such as one class's."""
    return None if figure.class_name else getattr(bound, f"{figure.figure}_ms", None)


def distance(result: Result, runs: Sequence[Run], figure: Objective) -> float | None:
    """The figure of one policy's runs at one load, as a multiple of its floor."""
    least, reached = least_ms(bound_of(result, runs[0]), figure), typical(runs, figure.of)
    return reached / least if reached and least else None


def as_multiple(ratio: float | None) -> str:
    return NOTHING if ratio is None else NEVER if ratio == math.inf else f"{ratio:,.2f}×"


def distances(summary: Summary) -> Iterator[Block]:
    result, rows = summary.result, []
    for contender in summary.contenders:
        for runs in by_load(contender.runs):
            if (bound := bound_of(result, runs[0])) and (bound.p50_ms or bound.p95_ms):
                rows.append([contender.info.label])
                for figure in _FIGURES:
                    ratio = distance(result, runs, figure)
                    rows[-1] += [number(least_ms(bound, figure)), as_multiple(ratio)]
    headers = ("policy", "p50 floor, ms", "p50 / floor", "p95 floor, ms", "p95 / floor")
    yield Grid("Distance from the floor, the latency that no policy can beat", headers, rows)


def weaknesses(summary: Summary) -> Iterator[Block]:
    for weakness in dict.fromkeys(bound.weakness for bound in BOUNDS.of(summary.result) or ()):
        if weakness is not None:
            yield Sentence(_WEAKNESSES[weakness], "note")


def method(summary: Summary) -> Iterator[Block]:
    if speeds := [bound.speed for bound in BOUNDS.of(summary.result) or ()]:
        yield Sentence(
            "No policy can reach this floor. It assumes that all arrivals are known in advance, "
            "that the requests above the percentile are dropped, and that every batch takes "
            f"{min(speeds):.2f} of its usual time.",
            "note",
        )
    rows = [
        [str(len(each.bounds)), "/".join(map(str, each.bounds)), percent(each.padding_share)]
        for each in LEAST_PADDING.of(summary.result) or ()
    ]
    title = "The least padding, if each request is padded to its bucket's bound"
    yield Grid(title, ("buckets", "best bounds", "padding"), rows, left=2)


def bound_document(summary: Summary) -> dict[str, Any] | None:
    """The figures at the top hold for every run: they are the least over loads and workers."""
    result = summary.result
    if not BOUNDS.of(result):
        return None
    policies = [
        {
            "label": contender.info.label,
            "policy": runs[0].trial.policy,
            "scenario": runs[0].scenario.name,
            **{f"{f.figure}_ms": least_ms(bound_of(result, runs[0]), f) for f in _FIGURES},
            **{f"{f.figure}_ratio": distance(result, runs, f) for f in _FIGURES},
        }
        for contender in summary.contenders
        for runs in by_load(contender.runs)
    ]
    least = {
        f"{f.figure}_ms": [least_ms(bound, f) for bound in BOUNDS.of(result) or ()]
        for f in _FIGURES
    }
    return {
        **{key: min(ms or 0 for ms in each) or None for key, each in least.items()},
        "reason": " ".join(map(str, weaknesses(summary))) or None,
        "policies": policies,
        "least_padding": LEAST_PADDING.of(result),
    }


def predictions(summary: Summary) -> Iterator[Block]:
    """Nothing where no request is counted, for then there is no p95 to predict."""
    if not any(run.metrics.counted for contender in summary.contenders for run in contender.runs):
        return
    found = [(summary.labels[p.policy], p) for p in PREDICTIONS.of(summary.result) or ()]
    rows = [
        [n, percent(p.utilisation, 0), never_or(p.p95_ms), from_to(p.p95_range_ms)]
        for n, p in found
    ]
    title = "Predicted p95, ms, and its range with every cost off by the cost model's error"
    yield Grid(title, ("policy", "utilisation", "p95", "range"), rows)
    for label, p in found:
        if p.utilisation >= NEAR_SATURATION and p.p95_range_ms[0] is not None:
            yield warn(
                f"{label} is near saturation, where a small error in cost grows large: expect a "
                f"p95 anywhere in {from_to(p.p95_range_ms)} ms."
            )
    replays = [(label, p, p.replayed) for label, p in found if p.replayed]
    rows = [
        [label, name, *_errors(*times), from_to(span), str(real.valid_runs)]
        for label, p, real in replays
        for name, times, span in (
            ("p50", (p.p50_ms, real.corrected_p50_ms, real.p50_ms), real.p50_range_ms),
            ("p95", (p.p95_ms, real.corrected_p95_ms, real.p95_ms), real.p95_range_ms),
        )
    ]
    figures = ("predicted", "measured", "error", "less drift", "replays' range", "valid runs")
    yield Grid("The prediction against real replays, ms", ("policy", "figure", *figures), rows, 2)
    if ratios := [real.cost_ratio for *_, real in replays if real.cost_ratio]:
        told = f"In the replays, batches took {median(ratios):.2f} times what the cost model says."
        if drifts := [real.drift for *_, real in replays if real.drift]:
            told += (
                f" A fixed speed test took {median(drifts):.2f} times as long as at calibration."
            )
        yield Sentence(
            told + (" Run `calibrate` again." if abs(median(ratios) - 1) > _STALE else "")
        )


def _errors(predicted: float | None, corrected: float | None, real: float | None) -> list[str]:
    errors = [f"{ms / real - 1:+.1%}" if ms and real else NOTHING for ms in (predicted, corrected)]
    return [never_or(predicted), never_or(real), *errors]


def _chart(predictions: Sequence[Prediction], looks: Sequence[Look]) -> Chart:
    traces, drawn = [], []
    for row, found in enumerate(predictions):
        points = {"predicted": (found.p95_ms, found.p95_range_ms)}
        if found.replayed is not None:
            points["measured"] = (found.replayed.p95_ms, found.replayed.p95_range_ms)
        for place, (basis, (p95, (low, high))) in enumerate(points.items()):
            if p95:
                look = replace(looks[found.policy], predicted=basis == "predicted")
                y = row + 0.36 * (place - (len(points) - 1) / 2)
                bar = whiskers(look, [(p95, low or p95, high or p95)])
                traces.append(point(look, p95, y, basis + ": %{x:,.1f} ms", error_x=bar))
                drawn += [low or p95, p95, high or p95]
    rows = row_axis([looks[found.policy] for found in predictions])
    layout = frame(
        log_axis("p95 latency, ms", drawn),
        rows,
        44 * len(predictions) + 60,
        annotations=[
            row_note(row, "never") for row, p in enumerate(predictions) if p.p95_ms is None
        ],
    )
    caption = "A hollow marker is a prediction. Its bar shows the effect of the cost model's error."
    if replayed := any(found.replayed for found in predictions):
        caption += " A filled marker is measured, and its bar spans the replays."
    panels = [Panel("", traces, layout)] if traces else []
    return Chart("predictions", "p95 latency of each policy", caption, panels, (), not replayed)


def _replayed_vectors(result: Result, policy: int, _runs: Sequence[Run]) -> Iterator[Check]:
    for found in PREDICTIONS.of(result) or ():
        if found.policy == policy and found.replayed and not found.replayed.vectors_equal:
            yield Check(3, TOLERANCE, False, "the real replays gave wrong vectors")


def _amend(summary: Summary, told: Fields) -> Fields:
    """Where a limit lies below the floor, no change of policy can help."""
    for figure, limit_ms in latency_limits(summary.result.plan.limits).items():
        floors = [least_ms(bound, figure) or 0 for bound in BOUNDS.of(summary.result) or ()]
        if summary.answer.chosen is None and (floor := min(floors, default=0)) > limit_ms:
            return told._replace(
                next=f"No policy can reach a {figure.words} of {limit_ms:,g} ms here, as the floor "
                f"is {figure.amount(floor)}. Raise --threads or --workers, or loosen that limit."
            )
    return told


def _document(summary: Summary) -> dict[str, Any]:
    found = {"predictions": PREDICTIONS.of(summary.result), "bound": bound_document(summary)}
    return dict(with_specs(found, summary.result.plan))


TOOL = Tool(
    parts=[PREDICTIONS, BOUNDS, LEAST_PADDING],
    checks=_replayed_vectors,
    amend=_amend,
    sections=[
        Section(predictions, Place.FIRST_SCREEN | Place.FULL, lambda s: PREDICTIONS.of(s.result)),
        Section(distances, Place.DETAIL, lambda summary: summary.compares),
        Section(weaknesses, Place.DETAIL),
        Section(method, Place.DETAIL),
    ],
    charts=lambda summary, looks: [_chart(PREDICTIONS.of(summary.result) or (), looks)],
    document=_document,
)
