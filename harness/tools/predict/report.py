"""What `simulate` adds to a report: predictions, their errors, and the distance from the floor."""

import math
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from harness.measuring.display.document import with_specs
from harness.measuring.metrics.objective import Objective, latency_limits
from harness.measuring.metrics.runs import Run, by_load, typical
from harness.measuring.records.result import Result
from harness.measuring.verdict.gates import TOLERANCE, Check
from harness.measuring.verdict.summary import Summary, Tool
from harness.report.page import (
    Block,
    Fields,
    Grid,
    GridColumns,
    Place,
    Section,
    Sentence,
    grid,
    warn,
)
from harness.report.text import NEVER, NOTHING, from_to, never_or, number, percent
from harness.tools.predict.record import BOUNDS, LEAST_PADDING, PREDICTIONS, Bound, Weakness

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


def _floors(summary: Summary) -> list[dict[str, Any]]:
    """Each policy's floors at each load, and its distances from them, as `--json` has them."""
    result = summary.result
    return [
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


def _lowest_floor(result: Result, figure: Objective) -> float:
    """The floor that holds for every load and number of workers, or 0."""
    return min((least_ms(bound, figure) or 0 for bound in BOUNDS.of(result) or ()), default=0)


def distances(summary: Summary) -> Iterator[Block]:
    columns: GridColumns[dict[str, Any]] = {
        "policy": lambda row: row["label"],
        "p50 floor, ms": lambda row: number(row["p50_ms"]),
        "p50 / floor": lambda row: as_multiple(row["p50_ratio"]),
        "p95 floor, ms": lambda row: number(row["p95_ms"]),
        "p95 / floor": lambda row: as_multiple(row["p95_ratio"]),
    }
    rows = [row for row in _floors(summary) if row["p50_ms"] or row["p95_ms"]]
    yield grid("Distance from the floor, the latency that no policy can beat", rows, columns)


def weaknesses(summary: Summary) -> Iterator[Block]:
    for weakness in dict.fromkeys(bound.weakness for bound in BOUNDS.of(summary.result) or ()):
        if weakness is not None:
            yield Sentence(_WEAKNESSES[weakness], "note")


def method(summary: Summary) -> Iterator[Block]:
    if speeds := [bound.speed for bound in BOUNDS.of(summary.result) or ()]:
        yield Sentence(
            "No policy reaches the floor on latency. It assumes that arrivals are known ahead, "
            "that the requests above the percentile are dropped, and that every batch is as lucky "
            f"as the calibration's fastest call, at {min(speeds):.2f} of its usual time.",
            "note",
        )
    rows = [
        [str(len(each.bounds)), "/".join(map(str, each.bounds)), percent(each.padding_share)]
        for each in LEAST_PADDING.of(summary.result) or ()
    ]
    title = "The least padding, if each request is padded to its bucket's bound"
    yield Grid(title, ("buckets", "best bounds", "padding"), rows, left=2)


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
    errors = "error", "error at equal speed"
    figures = ("predicted", "measured", *errors, "replays' range", "valid runs")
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


def _replayed_vectors(result: Result, policy: int, _runs: Sequence[Run]) -> Iterator[Check]:
    for found in PREDICTIONS.of(result) or ():
        if found.policy == policy and found.replayed and not found.replayed.vectors_equal:
            yield Check(3, TOLERANCE, False, "the real replays gave wrong vectors")


def _amend(summary: Summary, told: Fields) -> Fields:
    """Where a limit lies below the floor, no change of policy can help."""
    for figure, limit_ms in latency_limits(summary.result.plan.limits).items():
        floor = _lowest_floor(summary.result, figure)
        if summary.answer.chosen is None and floor > limit_ms:
            return told._replace(
                next=f"No policy can reach a {figure.words} of {limit_ms:,g} ms here, as the floor "
                f"is {figure.amount(floor)}. Raise --threads or --workers, or loosen that limit."
            )
    return told


def _document(summary: Summary) -> dict[str, Any]:
    result = summary.result
    bound = {
        **{f"{f.figure}_ms": _lowest_floor(result, f) or None for f in _FIGURES},
        "reason": " ".join(map(str, weaknesses(summary))) or None,
        "policies": _floors(summary),
        "least_padding": LEAST_PADDING.of(result),
    }
    found = {"predictions": PREDICTIONS.of(result), "bound": bound if BOUNDS.of(result) else None}
    return dict(with_specs(found, result.plan))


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
    document=_document,
)
