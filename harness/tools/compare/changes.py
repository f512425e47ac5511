"""What changed from one stored result, A, to another, B.

The two were measured apart, so their runs are not paired, and an interval holds only the noise
within each result. The machine's drift between them is taken out by the yardstick. A regression
mirrors a challenger's win: the estimate is beyond the threshold, and the whole interval is on the
worse side.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, geometric_mean, median
from typing import Literal

from msgspec import structs

from harness.measuring.metrics.objective import LOST, Objective
from harness.measuring.metrics.runs import Run, assess, by_load, runs_of, trusted, typical
from harness.measuring.records.provenance import facts, method_of, topic_of
from harness.measuring.records.result import Plan, Result
from harness.measuring.verdict.comparison import BEYOND_NOISE, EXTRA_LOSS, for_a_ratio
from harness.measuring.verdict.statistics import (
    Interval,
    standing,
    standing_above,
    unpaired_interval,
)
from harness.scheduling.request import NS_PER_MS, Outcome
from harness.system.errors import InputError
from harness.tools.capacity.record import CAPACITY, PolicyCapacity

Direction = Literal["worse", "better", "same", "open"]
_NO_VALID_TRIAL = "one result has no valid trial"
_BACK_TO_BACK_NS = NS_PER_MS
_COSTS = ("encoder-time", "peak-rss", "padding", "occupied-positions")
_PIECES = 6
"""Under a policy that pauses, a batch can give way at about so many points."""


@dataclass(frozen=True)
class Difference:
    topic: str
    name: str
    a: str | None
    b: str | None


@dataclass(frozen=True)
class Change:
    """One figure in A and in B. The field names are the keys of `--json`."""

    policy: str
    scenario: str
    figure: str
    unit: str
    """ms, MB, share, positions, vectors or a second."""
    a: float | None
    b: float | None
    ratio: float | None = None
    """B over A."""
    interval: tuple[float, float] | None = None
    standing: Direction = "open"
    """`same` is shown to be within the threshold, and `open` could be either."""
    judged: bool = True
    """Whether it decides the exit status."""
    note: str | None = None


@dataclass(frozen=True)
class Changes:
    threshold: float
    differences: list[Difference]
    changes: list[Change]
    warnings: list[str]
    unlike: list[str]
    """Which of manifest, engine and inputs changed: then the two did not do the same job."""
    drift: float | None
    """B's yardstick time over A's, where times were corrected by it."""

    def judged(self, standing: Direction) -> list[Change]:
        return [change for change in self.changes if change.judged and change.standing == standing]

    @property
    def decision(self) -> Literal["regression", "inconclusive", "no_regression"]:
        if self.judged("worse"):
            return "regression"
        return "inconclusive" if self.judged("open") else "no_regression"


def compare_results(a: Result, b: Result, threshold: float, objectives: Sequence[str]) -> Changes:
    """Judge B against A on the `objectives`, or else on A's own."""
    judged = [Objective.parse(text) for text in objectives or [a.plan.objective]]
    labels = [[info.label for info in result.plan.policies] for result in (a, b)]
    if not (pairs := _pair(*labels)):
        raise InputError(
            f"the results share no policy: A has {', '.join(labels[0])}, and B has "
            f"{', '.join(labels[1])}. To compare policies, give them all to one `run`."
        )
    changes, speeds = [], _yardsticks_ns(a, b)
    for one, other in pairs:
        label = _from_to(labels[0][one], labels[1][other])
        changes += _capacity(label, _capacity_of(a, one), _capacity_of(b, other), threshold)
        before, after = _runs(a, one), _runs(b, other)
        if "verify" not in (a.kind, b.kind):
            loads = _loads(a.plan, before, speeds), _loads(b.plan, after, speeds)
            names = ([runs[0].scenario.name for runs in side] for side in loads)
            for i, j in _pair(*names, by_place=True):
                changes += _load_changes(label, loads[0][i], loads[1][j], judged, threshold)
        changes += _vectors(label, before, after)
    if not changes:
        raise InputError(
            f"the results hold no like runs to compare: A is from `{a.kind}`, and B from "
            f"`{b.kind}`. Give two finished results of one command."
        )
    for objective in judged:
        wanted = objectives or any(change.scenario for change in changes)
        if wanted and not any(change.figure == _name(objective) for change in changes):
            raise InputError(
                f"the two results do not both hold {objective.words}. Give another --objective."
            )
    drift = speeds[1] / speeds[0] if speeds else None
    warnings, unlike = list(_warnings(a, b, pairs, bool(speeds))), _changed_inputs(a, b, pairs)
    return Changes(threshold, _differences(a, b), changes, warnings, unlike, drift)


def _runs(result: Result, policy: int) -> list[Run]:
    return runs_of(result, (trial for trial in result.trials if trial.policy == policy))


def _loads(plan: Plan, runs: list[Run], speeds: list[float]) -> list[list[Run]]:
    """Group runs by load, at the machine's speed in A where that is known."""
    loads = by_load(runs)
    return [[at_speed(plan, run, speeds[0]) for run in own] for own in loads] if speeds else loads


def _from_to(a: str, b: str) -> str:
    return a if a == b else f"{a} → {b}"


def _changed_inputs(a: Result, b: Result, pairs: Sequence[tuple[int, int]]) -> list[str]:
    def job(result: Result, side: int) -> dict[str, object]:
        loads = [s for s in result.scenarios if s.role == "load"]
        inputs = [(s.trace_digest, s.inputs_digest, s.utilisation or s.load) for s in loads]
        manifests = [result.provenance_of(pair[side]).manifest_digest for pair in pairs]
        engines = [result.engine_of(pair[side]) for pair in pairs]
        return {"manifest": manifests, "engine": engines, "inputs": inputs}

    return [name for name, value in job(a, 0).items() if value != job(b, 1)[name]]


def _differences(a: Result, b: Result) -> list[Difference]:
    before, after = facts(a), facts(b)
    # A policy that only one result has is named in a warning, and not setting by setting.
    lone = set(map(topic_of, a.plan.policies)) ^ set(map(topic_of, b.plan.policies))
    return [
        Difference(*key, before.get(key), after.get(key))
        for key in before | after
        if before.get(key) != after.get(key) and key != ("result", "created") and key[0] not in lone
    ]


def _warnings(a: Result, b: Result, pairs: list[tuple[int, int]], corrected: bool) -> Iterator[str]:
    """Tell each way in which the two results were made differently that can mislead."""

    for side, (name, result) in enumerate((("A", a), ("B", b))):
        paired = {pair[side] for pair in pairs}
        if lone := [p.label for n, p in enumerate(result.plan.policies) if n not in paired]:
            yield f"Only {name} has {', '.join(lone)}: not compared."
        if not result.finished:
            yield f"{name} is unfinished."
    if a.basis != b.basis:
        yield f"A is {a.basis} and B is {b.basis}: a change may be the prediction's error."
    elif a.basis == "predicted":
        yield "Both results are predicted, not measured."
    traffic = [[(s.trace_digest, s.load) for s in r.scenarios if s.role == "load"] for r in (a, b)]
    if traffic[0] != traffic[1]:
        yield "The trace or its load differs: a change may come from the traffic."
    if (a.provenance.cpu, a.provenance.cpus) != (b.provenance.cpu, b.provenance.cpus):
        yield "The CPU differs: a change may come from the machine."
    if not corrected and a.basis == b.basis == "measured":
        (ours, _), (theirs, _) = method_of(a), method_of(b)
        cause = f"A's method is {ours}, and B's is {theirs}"
        if ours == theirs:
            cause = "A and B have no speed test in common (it needs the same NumPy)"
        yield f"{cause}, so no time is corrected: a change may be the machine's drift."


def _yardsticks_ns(a: Result, b: Result) -> list[float]:
    """Return each result's median yardstick time, or nothing if they cannot be compared."""
    times = [[trial.yardstick_ns or 0 for trial in result.timed_trials] for result in (a, b)]
    alike = {(method_of(result), result.provenance.versions.get("numpy")) for result in (a, b)}
    usable = len(alike) == 1 and all(side and all(side) for side in times)
    return [median(side) for side in times] if usable else []


def _pair(a: Sequence[str], b: Sequence[str], *, by_place: bool = False) -> list[tuple[int, int]]:
    """Pair entries by name. Failing that, pair lone ones, or with `by_place` equally long lists."""
    named = [(place, b.index(name)) for place, name in enumerate(a) if name in b]
    alike = len(a) == len(b) and (by_place or len(a) == 1)
    return named or [(place, place) for place in range(len(a)) if alike]


def _name(objective: Objective) -> str:
    return ":".join(filter(None, [objective.class_name, objective.figure]))


def _load_changes(
    label: str, before: list[Run], after: list[Run], judged: list[Objective], threshold: float
) -> Iterator[Change]:
    make = partial(Change, label, _from_to(before[0].scenario.name, after[0].scenario.name))
    classes = sorted(before[0].metrics.largest_classes())
    names = ["p50", "p95", "p99", *(f"{name}:p95" for name in classes if len(classes) > 1), *_COSTS]
    valid = all(any(run.valid for run in runs) for runs in (before, after))
    for figure in dict.fromkeys([*map(Objective.parse, names), *judged]):
        if (a := _values(figure, before)) and (b := _values(figure, after)):
            centre = fmean if figure.is_counted else _centre
            change = make(_name(figure), figure.unit, centre(a), centre(b), judged=figure in judged)
            a, b = ([for_a_ratio(figure, value) for value in side] for side in (a, b))
            exact = figure.is_counted and len(set(a)) == len(set(b)) == 1
            if not (valid or exact):
                yield replace(change, note=_NO_VALID_TRIAL)
                continue
            change = _weigh(change, a, b, threshold, exact)
            if (change.a == 0) != (change.b == 0):  # Its standing holds, but no ratio does.
                note = change.note if change.standing == "open" else None
                change = replace(change, ratio=None, interval=None, note=note)
            yield change
    lost_a, lost_b = (typical(runs, LOST.of) or 0 for runs in (before, after))
    if lost_a or lost_b:
        change = make("not completed", "share", lost_a, lost_b, note=_NO_VALID_TRIAL)
        way = _by_margin(lost_b - lost_a, EXTRA_LOSS)
        yield replace(change, standing=way, note=None) if valid else change


def _values(figure: Objective, runs: list[Run]) -> list[float]:
    """List a figure of each trusted run. A time of zero is no figure, though a count of zero is."""
    values = (figure.of(run.metrics) for run in trusted(runs))
    return [value for value in values if value or (value == 0 and figure.is_counted)]


def _centre(values: list[float]) -> float:
    """The geometric mean, on which the interval is centred; infinite if the median run is."""
    finite = [value for value in values if value < math.inf]
    return geometric_mean(finite) if 2 * len(finite) > len(values) else math.inf


def _weigh(change: Change, a: list[float], b: list[float], threshold: float, exact: bool) -> Change:
    if math.inf in a + b:
        way = _by_margin((change.b == math.inf) - (change.a == math.inf), 0)
        note = "it lands on a request that never completed"
        return replace(change, standing="open" if way == "same" else way, note=note)
    ratio = b[0] / a[0]
    found = Interval(ratio, ratio, ratio) if exact else unpaired_interval(b, a)
    # With one round on a side, only a far larger factor is beyond noise.
    gross = max(BEYOND_NOISE * (1 if min(len(a), len(b)) > 1 else 2), 1 + threshold)
    if min(b) >= gross * max(a) and found.low <= 1:
        note = f"every run is at least {min(b) / max(a):,.1f} times as high"
        return replace(change, ratio=found.ratio, standing="worse", note=note)
    if not found.bounded:
        return replace(change, ratio=found.ratio, note="too few valid rounds for an interval")
    return _with_interval(change, found, threshold)


def _with_interval(change: Change, found: Interval, threshold: float) -> Change:
    """Judge a change by its interval. A rate gets worse by falling, and all else by rising."""
    worse, better = standing_above(found, threshold), standing(found, threshold)
    if change.unit == "a second":
        worse, better = better, worse
    way: Direction = "same" if worse == "loses" else "open"
    if "wins" in (worse, better):
        way = "worse" if worse == "wins" else "better"
    return replace(change, ratio=found.ratio, interval=(found.low, found.high), standing=way)


def _by_margin(rise: float, margin: float) -> Direction:
    return "worse" if rise > margin else "better" if rise < -margin else "same"


def _vectors(label: str, before: list[Run], after: list[Run]) -> list[Change]:
    a, b = (
        [run.trial.equality.failed for run in runs if run.trial.equality and run.vectors_checked]
        for runs in (before, after)
    )
    if not b or not (a or any(b)):
        return []
    change = Change(label, "", "wrong vectors", "vectors", sum(a) if a else None, sum(b))
    return [replace(change, standing="worse" if any(b) else "better" if any(a) else "same")]


def _capacity_of(result: Result, policy: int) -> PolicyCapacity | None:
    found = capacity.policies if (capacity := CAPACITY.of(result)) else []
    return next((each for each in found if each.policy == policy), None)


def _capacity(
    label: str, a: PolicyCapacity | None, b: PolicyCapacity | None, threshold: float
) -> list[Change]:
    """Compare two capacities. The interval spans both ranges, and lower is worse."""
    if a is None or b is None:
        return []
    rate_a, rate_b = a.rate_per_s or 0, b.rate_per_s or 0
    change = Change(label, "", "capacity", "a second", rate_a, rate_b)
    if not rate_a or not rate_b:
        way = _by_margin(rate_a - rate_b, 0)
        return [replace(change, standing=way, note="no rate held the limits")]
    low_a, high_a = a.range_per_s or (rate_a, rate_a)
    low_b, high_b = b.range_per_s or (rate_b, rate_b)
    ratio, low, high = rate_b / rate_a, low_b / high_a, high_b / low_a if low_a else math.inf
    return [_with_interval(change, Interval(ratio, low, high), threshold)]


def at_speed(plan: Plan, run: Run, yardstick_ns: float) -> Run:
    """Correct a run's latencies and encoder time, and nothing else, to another yardstick time.

    A queue magnifies a change of speed, so dividing its latencies would not do. The same batches
    run again on paper, each for its scaled time. At another speed a policy would also have formed
    other batches, so this is exact only for one that serves requests one by one, in order.
    """
    trial, arrival_ns, info = run.trial, run.scenario.arrival_ns, plan.policies[run.trial.policy]
    assert trial.yardstick_ns
    factor, end_ns = yardstick_ns / trial.yardstick_ns, list(trial.end_ns)
    pieces = _PIECES if run.metrics.pauses else 1
    for worker in {batch.worker for batch in run.batches}:
        spans = [span for span in run.spans if run.batches[span[2]].worker == worker]
        steps, free_ns, ready_ns = [], -math.inf, dict[int, float]()
        for start_ns, stop_ns, number in spans:
            batch, queued = run.batches[number], start_ns - free_ns < _BACK_TO_BACK_NS
            arrivals = [arrival_ns[index] for index in batch.members]
            wait_ms = 0 if len(arrivals) == info.max_batch else info.max_wait_ms or 0
            # A batch that only waited for its worker may have been ready sooner.
            soonest_ns = max(*arrivals, min(arrivals) + wait_ms * NS_PER_MS) if queued else start_ns
            ready_ns.setdefault(number, min(soonest_ns, start_ns))
            took_ns = (stop_ns - (free_ns if queued else start_ns)) * factor / pieces
            steps += [(ready_ns[number], start_ns, took_ns, number)] * pieces
            free_ns = stop_ns
        for number, done_ns in _run_again(steps).items():
            for index in run.batches[number].members:
                if trial.outcome[index] is Outcome.COMPLETED:
                    end_ns[index] = round(done_ns)
    batches = [structs.replace(each, busy_ns=round(each.busy_ns * factor)) for each in run.batches]
    corrected = assess(plan, run.scenario, structs.replace(trial, end_ns=end_ns, batches=batches))
    return replace(run, trial=corrected.trial, metrics=corrected.metrics)


def _run_again(steps: list[tuple[float, int, float, int]]) -> dict[int, float]:
    """Work out when each batch ends. Of the ready steps, the one that really ran first goes."""
    coming, ready = sorted(steps, reverse=True), list[tuple[int, float, int]]()
    now_ns, ends_ns = 0.0, {}
    while coming or ready:
        now_ns = now_ns if ready else max(now_ns, coming[-1][0])
        while coming and coming[-1][0] <= now_ns:
            heapq.heappush(ready, coming.pop()[1:])
        _, took_ns, number = heapq.heappop(ready)
        now_ns = ends_ns[number] = now_ns + took_ns
    return ends_ns
