"""The checks that judge each policy: gate 3, correctness, and gate 4, the limits.

A check for which the result holds no evidence says so, and neither passes nor fails.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from harness.measuring.metrics.equality import (
    OVERLONG_ACCEPTED,
    ROUNDING,
    SCALE,
    TRUNCATED,
    excuses,
    mismatch,
)
from harness.measuring.metrics.objective import LOST, Objective, latency_limits
from harness.measuring.metrics.runs import Run, by_load, equalities, lost_share, trusted, typical
from harness.measuring.records.result import Result, Scenario
from harness.report.text import per_second
from harness.scheduling.limits import Limits
from harness.scheduling.request import OVERLONG, Outcome
from harness.system.messages import counted

GATES = {1: "provenance", 2: "coverage", 3: "correctness", 4: "limits"}
PROBES = "probes"
"""The name of the trace that `verify` sends by default."""
MAPPING, TOLERANCE, RETRIEVAL = "ID mapping", "tolerance", "retrieval quality"
STARVATION = "no starved class"
_NUMERIC = ("different", "wrong_size", "not_finite", "zero", "depends_on_its_batch",
            TRUNCATED, OVERLONG_ACCEPTED, SCALE, ROUNDING)  # fmt: skip


@dataclass(frozen=True)
class Check:
    gate: int
    """0 for what a search found, which is no release gate."""
    name: str
    """As `--json` has it."""
    passed: bool | None
    """None where the result holds nothing to judge by."""
    finding: str
    """What was seen, as a clause."""
    details: Sequence[str] = ()
    figure: Objective | None = None
    """The figure that shows a failure, if one does."""
    run: Run | None = None
    """The run that shows it."""

    @property
    def evidence(self) -> str:
        return "; ".join([self.finding, *self.details])


def failures(checks: Iterable[Check]) -> list[Check]:
    return [check for check in checks if check.passed is False]


def at_load(scenario: Scenario) -> str:
    """Words that place a figure at one of several loads, with its rate."""
    if not scenario.rate_per_s:
        return f" at {scenario.name}"
    return f" at {per_second(scenario.rate_per_s)} requests a second ({scenario.name})"


def correctness_checks(result: Result, policy: int, runs: Sequence[Run]) -> list[Check]:
    no_scores = Check(3, RETRIEVAL, None, "needs `review` or `verify` with --retrieval")
    return [*_vectors(runs), _overlong(result, policy, runs), no_scores]


def timing_checks(limits: Limits | None, runs: Sequence[Run]) -> list[Check]:
    return [_starvation(runs), *_limits(limits, runs)]


def first_failure(limits: Limits | None, runs: Sequence[Run]) -> Check | None:
    """For a search: the first limit that breaks, or else a starved class."""
    return next(iter(failures(_limits(limits, runs)) or failures([_starvation(runs)])), None)


def against_limits(
    limits: Limits | None, runs: Sequence[Run]
) -> list[tuple[Objective, float, float]]:
    """Each latency limit that applies: its figure, the median run's value, and the limit, in ms."""
    return [
        (figure, value, limit_ms)
        for figure, limit_ms in latency_limits(limits).items()
        if (value := typical(runs, figure.of)) is not None
    ]


def answered(runs: Sequence[Run]) -> Check:
    """Only completed requests have vectors to compare, so the others must not slip by."""
    check = partial(Check, 3, "answered")
    if not runs:
        return check(None, "the test texts have not run")
    # What is not text has no length, and is owed no vector: a server may refuse it as it likes.
    lost = [
        (run.scenario.id[index], run)
        for run in runs
        for index, outcome in enumerate(run.trial.outcome)
        if outcome in (Outcome.FAILED, Outcome.UNFINISHED) and run.scenario.length[index]
    ]
    for first, run in lost[:1]:
        told = f"{counted(len(lost), 'request')} failed or never finished, first {first}"
        return check(False, told, run=run)
    if not (completed := sum(run.metrics.outcomes[Outcome.COMPLETED] for run in runs)):
        return check(False, "no request got a vector, so nothing was verified", run=runs[0])
    offered = sum(run.metrics.offered for run in runs)
    rest = ["the rest were refused or withdrawn"] if completed < offered else []
    told = f"{completed:,} of the {offered:,} in {runs[0].scenario.name} got a vector"
    return check(True, told, rest)


def _vectors(runs: Sequence[Run]) -> list[Check]:
    checked = equalities(runs)
    compared = sum(equality.compared for equality in checked)
    mismatches = [found for equality in checked for found in equality.mismatches]
    if not compared and not mismatches:
        return [Check(3, name, None, "no vector was made") for name in (MAPPING, TOLERANCE)]
    astray = [mismatch(found) for found in mismatches if found.problem not in _NUMERIC]
    wrong = [found for found in mismatches if found.problem in _NUMERIC]
    largest = max(equality.max_abs_diff or 0.0 for equality in checked)
    tolerance = max(equality.tolerance for equality in checked)
    told = [mismatch(found) for found in wrong if found.problem != ROUNDING][:1]
    if not told or largest > tolerance:
        told.append(f"largest difference {largest:.2g}, tolerance {tolerance:g}")
    worst = max(checked, key=lambda each: (each.rounding_tolerance or 0, each.failed))
    told += excuses(worst).values()
    return [
        Check(
            3, MAPPING, not astray, astray[0] if astray else f"{compared:,} vectors, none astray"
        ),
        Check(3, TOLERANCE, not wrong and largest <= tolerance, told[0], told[1:]),
    ]


def _overlong(result: Result, policy: int, runs: Sequence[Run]) -> Check:
    check = partial(Check, 3, "overlong input")
    limit = (result.provenance_of(policy).manifest or {}).get("max_length", math.inf)
    refused = truncated = 0
    for run in runs:
        scenario, trial = run.scenario, run.trial
        truncated += scenario.truncated
        for index in [i for i, length in enumerate(scenario.length) if length > limit]:
            if trial.outcome[index] is Outcome.COMPLETED or trial.batch[index] is not None:
                return check(
                    False, f"{scenario.id[index]} ran with {scenario.length[index]} tokens"
                )
            refused += trial.reason[index] == OVERLONG
    if truncated:
        return check(True, f"{truncated:,} truncated, as the manifest says")
    if refused:
        return check(True, f"{refused:,} rejected, and none reached a batch")
    return check(None, "no request was overlong")


def _starvation(runs: Sequence[Run]) -> Check:
    check = partial(Check, 3, STARVATION)
    judged = [(run.starvation, run) for run in runs if run.starvation is not None]
    if not any(
        len(run.metrics.classes) > 1 or len(set(run.scenario.length)) > 1 for _, run in judged
    ):
        return check(None, "no batches of unlike requests were seen")
    worst, run = max(judged, key=lambda pair: (pair[0].starved, pair[0].unserved_ms))
    if not worst.unserved_ms:
        return check(True, "no class waited while only others ran")
    told = (
        f"class {worst.class_name} {'starved' if worst.starved else 'waited longest'} in "
        f"{run.scenario.name}: others went ahead for {worst.passed_over_ms:,.0f} ms, with "
        f"{worst.allowed_ms:,.0f} ms allowed"
    )
    if run.scenario.role == "load":
        return check(not worst.starved, told, figure=Objective("p95", worst.class_name))
    overload = "this check overloads on purpose, so not every request completes"
    return check(not worst.starved, told, [] if run.scenario.trace == PROBES else [overload])


def _limits(limits: Limits | None, runs: Sequence[Run]) -> list[Check]:
    """Gate 4. A limit holds when the median run holds it, at every load."""
    if limits is None:
        return [Check(4, "latency limits", None, "no --slo was given")]
    loads = [trusted(own) for own in by_load(runs)]
    checks = [_latency_limit(loads, *limit) for limit in latency_limits(limits).items()]
    return [*checks, _error_budget(loads, limits.error_budget)]


def _latency_limit(loads: list[Sequence[Run]], figure: Objective, limit_ms: float) -> Check:
    values = [(value, runs) for runs in loads if (value := typical(runs, figure.of)) is not None]
    if not values:
        return Check(4, figure.name, None, f"none of the {figure.requests} was counted")
    value, runs = max(values, key=lambda pair: pair[0])
    run = next(run for run in runs if figure.of(run.metrics) == value)
    told = figure.statement(value, at_load(run.scenario) if loads[1:] else "", limit_ms)
    held = sum((figure.of(each.metrics) or 0) <= limit_ms for each in runs)
    details = [f"held in {held} of {len(runs)} runs{'' if run.valid else ', none of them valid'}"]
    return Check(4, figure.name, value <= limit_ms, told, details, figure, run)


def _error_budget(loads: list[Sequence[Run]], budget: float) -> Check:
    if not (loads := [runs for runs in loads if runs[0].metrics.counted]):
        return Check(4, "error budget", None, "no request was counted")
    runs = max(loads, key=lost_share)
    errors, total = sum(r.metrics.errors for r in runs), sum(r.metrics.counted for r in runs)
    where = at_load(runs[0].scenario) if errors and loads[1:] else ""
    told = f"{errors:,} of {total:,} counted requests did not complete{where}"
    told += f", which is {lost_share(runs):.2%} against a budget of {budget:.2%}"
    worst = max(runs, key=lambda run: run.metrics.errors)
    return Check(4, "error budget", lost_share(runs) <= budget, told, (), LOST, worst)
