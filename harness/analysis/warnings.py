"""What weakens a result: in its inputs, in its timings, and in its method."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Literal

from harness.analysis.findings import Finding, Quoted
from harness.analysis.metrics import Objective, latency_limits
from harness.analysis.runs import Run
from harness.analysis.validity import Doubt
from harness.analysis.verdict import Refused
from harness.core.percentiles import samples_needed
from harness.records.findings import Verdict
from harness.records.result import Result

_BUSY_SHARE = 0.1

Plain = Literal["budget_of_one", "not_held_out", "busy_calibration", "unpinned"]
Caveat = Finding | Plain


class Unfinished(Finding, frozen=True):
    resumable: bool


class UnknownClass(Finding, frozen=True):
    name: str
    known: list[str]


class RefusedUnevenly(Finding, frozen=True):
    by_label: dict[str, int]


class InvalidTrials(Finding, frozen=True):
    invalid: int
    trials: int
    doubts: list[Doubt]
    """One of each kind."""


class TooFew(Finding, frozen=True):
    needed: dict[str, int]
    """By statistic."""
    counted: dict[Objective, int]


class WaitedForCpu(Finding, frozen=True):
    share: float
    several_threads: bool


class Overturned(Finding, frozen=True):
    stored: Verdict


def about_inputs(result: Result, runs: Sequence[Run]) -> Iterator[Caveat]:
    plan = result.plan
    if not result.finished:
        yield Unfinished(result.command[1:2] in (["run"], ["review"]))
    classes = list(dict.fromkeys(result.scenarios[0].class_name if result.scenarios else ()))
    if plan.limits is not None:
        yield from (UnknownClass(c, classes) for c in plan.limits.classes if c not in classes)
        if plan.limits.error_budget == 1:
            yield "budget_of_one"
    if result.tuning is not None and not result.tuning.held_out:
        yield "not_held_out"
    doubts = [s.doubt for s in result.scenarios if s.doubt and s.role == "load"]
    yield from map(Quoted, dict.fromkeys(doubts))
    models = [result.provenance_of(n).cost_model or {} for n in range(len(plan.policies))]
    if result.kind in ("simulate", "capacity", "tune") and any(m.get("disturbed") for m in models):
        yield "busy_calibration"
    first = next((run.metrics for run in runs if run.scenario.role == "load"), None)
    if first is not None and first.not_counted["refused"] > first.offered / 2:
        yield Refused(first.not_counted["refused"], first.offered)
    refused = {
        plan.policies[run.trial.policy].label: run.metrics.not_counted["refused"]
        for run in runs
        if run.trial.scenario == 0 and run.trial.batches is not None
    }
    if len(set(refused.values())) > 1:
        yield RefusedUnevenly(refused)


def about_timings(result: Result, runs: Sequence[Run]) -> Iterator[Caveat]:
    timed = [run for run in runs if run.scenario.role == "load"]
    if invalid := [run for run in timed if not run.valid]:
        kinds = {doubt.kind: doubt for run in invalid for doubt in run.doubts}
        yield InvalidTrials(len(invalid), len(timed), list(kinds.values()))
    # The published experiment's size is not the user's to change.
    if timed and result.kind != "reproduce" and (few := _too_few(result, timed[0])).counted:
        yield few


def about_method(result: Result) -> Iterator[Caveat]:
    plan, trials = result.plan, [trial for trial in result.trials if trial.clock == "cpu"]
    shares = [trial.health.waited_share or 0 for trial in trials if trial.health]
    for row in result.capacity.policies if result.capacity and plan.interleave else ():
        shares += [point.waited_share for point in row.points if point.waited_share is not None]
    if shares and (share := fmean(shares)) > _BUSY_SHARE:
        used = [plan.conditions, *(plan.conditions_of(trial.policy) for trial in trials)]
        yield WaitedForCpu(share, any(conditions.threads > 1 for conditions in used))
    if any(not trial.pinned_cpus for trial in trials):
        yield "unpinned"


def _too_few(result: Result, run: Run) -> TooFew:
    limited, wanted = latency_limits(result.plan.limits), [Objective.parse(result.plan.objective)]
    for name in run.metrics.classes:
        wanted += [each for each in limited if each.class_name == name] or [Objective("p95", name)]
    few = TooFew({}, {})
    for figure in wanted:
        if figure.is_latency and figure.figure != "max":
            found = run.metrics.classes.get(figure.class_name or "")
            have = found.latency_ms.n if found else run.metrics.counted
            if have < (need := samples_needed(float(figure.figure[1:]))):
                few.needed[figure.figure], few.counted[figure] = need, have
    return few
