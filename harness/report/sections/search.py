"""What `simulate`, `capacity` and `tune` add to a report."""

from collections.abc import Iterator
from statistics import median

from harness.analysis.capacity import fastest_first, first_break
from harness.analysis.summary import Summary
from harness.records.findings import Candidate, LoadPoint, PolicyCapacity, Range
from harness.report.blocks import Block, Grid, Sentence, grid, warn
from harness.report.text import NEVER, NOTHING, number, percent
from harness.report.words.checks import breach

NEAR_SATURATION = 0.8
_STALE = 0.1
_FRONT_SHOWN = 10
_CURVE_POINTS = 8


def predictions(summary: Summary) -> Iterator[Block]:
    """Nothing where no request is counted, for then there is no p95 to predict."""
    if not any(run.metrics.counted for contender in summary.contenders for run in contender.runs):
        return
    found = [(summary.labels[p.policy], p) for p in summary.result.predictions]
    rows = [[n, percent(p.utilisation, 0), _ms(p.p95_ms), _span(p.p95_range_ms)] for n, p in found]
    title = "Predicted p95, ms, and its range with every cost off by the cost model's error"
    yield Grid(title, ("policy", "utilisation", "p95", "range"), rows)
    for label, p in found:
        if p.utilisation >= NEAR_SATURATION and p.p95_range_ms[0] is not None:
            yield warn(
                f"{label} is near saturation, where a small error in cost grows large: expect a "
                f"p95 anywhere in {_span(p.p95_range_ms)} ms."
            )
    replays = [(label, p, p.replayed) for label, p in found if p.replayed]
    rows = [
        [label, name, *_errors(*times), _span(span), str(real.valid_runs)]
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
            told += f" The yardstick took {median(drifts):.2f} times as long as in the calibration."
        yield Sentence(told + " Run `calibrate` again." * (abs(median(ratios) - 1) > _STALE))
    for label, _, real in replays:
        if not real.vectors_equal:
            yield Sentence(f"Wrong vectors in the replays of {label}: run `verify`.", "failure")


def _errors(predicted: float | None, corrected: float | None, real: float | None) -> list[str]:
    errors = [f"{ms / real - 1:+.1%}" if ms and real else NOTHING for ms in (predicted, corrected)]
    return [_ms(predicted), _ms(real), *errors]


def highest_rates(summary: Summary) -> Iterator[Block]:
    result = summary.result
    if (capacity := result.capacity) is None:
        return

    def what_breaks(row: PolicyCapacity) -> str:
        if row.open_ended and row.load:
            return "saturation"
        return breach(broke) if (broke := first_break(row, result.plan.limits)) else NOTHING

    columns = {
        "policy": lambda row: summary.labels[row.policy],
        "what breaks first": what_breaks,
        "req/s": lambda row: "none" if row.rate_per_s is None else number(row.rate_per_s),
        "range": lambda row: _span(row.range_per_s) if row.range_per_s else NOTHING,
        "load": lambda row: number(row.load, 2),
    }
    if result.basis == "measured":
        columns["predicted"] = lambda row: number(row.predicted_rate_per_s)
        if capacity.replica_cpus:
            columns["with the front"] = lambda row: number(row.replica_rate_per_s)
    if target := capacity.target_rate_per_s:
        columns[f"workers for {target:g}/s"] = lambda row: number(row.workers_needed, 0)
    title = f"The highest rate that holds the limits, {result.basis}"
    yield grid(title, fastest_first(capacity), columns, left=2)
    includes = "These rates leave out the front process, which tokenises and speaks HTTP."
    if cpus := capacity.replica_cpus:
        front = f"the front process, which shares {cpus:g} CPU{'s' * (cpus != 1)} with the workers"
        includes = f"These rates include {front}."
        if result.basis == "measured":
            includes = f"The replays leave out {front}. What that costs is predicted."
    if any(row.workers_needed for row in capacity.policies):
        includes += (
            " The count of workers is for replicas like this one, each with CPUs of its own and "
            "traffic of this shape. It has no margin: `tune` confirms a rate on the real server."
        )
    yield Sentence(includes, "note")


def curves(summary: Summary) -> Iterator[Block]:
    result = summary.result
    classes = list(result.plan.limits.classes) if result.plan.limits else []
    rows = [
        [
            summary.labels[row.policy],
            "holds" if point.passed else "misses" if point.vectors_equal else "WRONG vectors",
            number(point.rate_per_s) + ("" if point.valid else " (invalid)"),
            _ms(point.p50_ms),
            *(_ms(point.class_p95_ms[c]) if c in point.class_p95_ms else NOTHING for c in classes),
        ]
        for row in (fastest_first(result.capacity) if result.capacity else ())
        for point in _curve(row)
    ]
    headers = ["policy", "limits", "requests a second", "p50", *(f"{c} p95" for c in classes)]
    yield Grid(f"Latency against load, {result.basis}, ms", headers, rows, left=2)


def _curve(row: PolicyCapacity) -> list[LoadPoint]:
    """Every measured point; of the predicted ones, a few up to and around the edge."""
    points = [point for point in row.points if point.basis == row.basis]
    spaced = points[:1]
    for point in points[1:]:
        if row.basis == "measured" or point.load == row.load or point.load >= 1.3 * spaced[-1].load:
            spaced.append(point)
    return spaced[-_CURVE_POINTS:] if row.basis == "predicted" else spaced


def pareto_front(summary: Summary) -> Iterator[Block]:
    if (tuning := summary.result.tuning) is None:
        return
    baseline = tuning.candidates[0]
    front = {(c.p95_ms, c.busy_ms): c for c in reversed(tuning.candidates) if c.on_front}
    ordered = sorted(front.values(), key=lambda candidate: -candidate.busy_ms)
    shown = [baseline, *(c for c in tuning.candidates if c.finalist)]
    shown += [c for c in ordered[:: len(ordered) // _FRONT_SHOWN + 1] if c not in shown]
    rows = [
        [c.spec, _roles(c, baseline), _ms(c.p95_ms), number(c.busy_ms, 0)]
        for c in sorted(shown, key=lambda c: (c.p95_ms is None, c.p95_ms))
    ]
    front_cost = (summary.result.provenance.cost_model or {}).get("replica")
    title = (
        f"The Pareto front of {len(tuning.candidates)} settings, predicted on "
        f"{tuning.searched_requests:,} {'other ' * tuning.held_out}requests, "
        f"{'with' if front_cost else 'without'} the front process"
    )
    yield Grid(title, ("spec", "role", "p95 ms", "encoder ms"), rows, left=2)
    rows = [
        [c.manifest, str(c.texts), number(c.mean_cosine, 4), number(c.min_cosine, 4)]
        for c in tuning.contracts
    ]
    headers = ("manifest", "texts", "mean cosine", "smallest cosine")
    yield Grid("Each other manifest's vectors against the first's", headers, rows)


def _roles(found: Candidate, baseline: Candidate) -> str:
    roles = {"baseline": found is baseline, "finalist": found.finalist, "front": found.on_front}
    held = [role for role, holds in roles.items() if holds]
    return ", ".join(held + ["fails a gate"] * (not found.passed))


def _ms(value: float | None) -> str:
    return NEVER if value is None else number(value)


def _span(ends: Range) -> str:
    low, high = map(_ms, ends)
    return low if ends[0] is None else f"{low}–{high}"
