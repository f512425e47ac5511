"""What weakens a result: in its inputs, in its timings, and in its method."""

from collections.abc import Iterator, Sequence
from itertools import combinations, islice, product
from statistics import fmean
from typing import Literal

from harness.analysis.calls import has_calls
from harness.analysis.findings import Finding, Quoted
from harness.analysis.metrics import Objective, limits_on
from harness.analysis.ruling import Refused
from harness.analysis.runs import Run, by_load, typical
from harness.analysis.validity import Doubt
from harness.core.percentiles import samples_needed
from harness.core.request import TOO_MANY_INPUTS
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


class CallsTooLarge(Finding, frozen=True):
    label: str
    largest: int
    """The texts of the largest call that it rejected."""


class InvalidTrials(Finding, frozen=True):
    invalid: int
    trials: int
    doubts: list[Doubt]
    """One of each kind."""


class TooFew(Finding, frozen=True):
    needed: dict[str, int]
    """By statistic."""
    counted: dict[Objective, int]


class RankedOtherwise(Finding, frozen=True):
    """In each pair, the policy that leads by text comes first."""

    text: Objective
    call: Objective
    text_ms: tuple[float, float]
    call_ms: tuple[float, float]
    labels: tuple[str, str]


class WaitedForCpu(Finding, frozen=True):
    share: float
    several_threads: bool


class AssumedPadding(Finding, frozen=True):
    engines: list[str]


class EngineWaits(Finding, frozen=True):
    engines: list[str]


class ExtraThreads(Finding, frozen=True):
    engine: str
    used: int
    allowed: int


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
    for run in {run.trial.policy: run for run in runs if run.trial.scenario == 0}.values():
        calls, reasons = (run.scenario.calls or {}).values(), run.trial.reason
        if sizes := [len(call) for call in calls if reasons[call[0]] == TOO_MANY_INPUTS]:
            yield CallsTooLarge(plan.policies[run.trial.policy].label, max(sizes))


def about_timings(result: Result, runs: Sequence[Run]) -> Iterator[Caveat]:
    timed = [run for run in runs if run.scenario.role == "load"]
    if invalid := [run for run in timed if not run.valid]:
        kinds = {doubt.kind: doubt for run in invalid for doubt in run.doubts}
        yield InvalidTrials(len(invalid), len(timed), list(kinds.values()))
    # The published experiment's size is not the user's to change.
    if timed and result.kind != "reproduce" and (few := _too_few(result, timed[0])).counted:
        yield few
    yield from islice(_ranked_otherwise(result, timed), 1)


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
    yield from _about_engines(result)


def _about_engines(result: Result) -> Iterator[Caveat]:
    plan = result.plan
    assumed = [policy.engine for policy in plan.policies if policy.padding_assumed]
    if assumed and result.kind != "verify":
        yield AssumedPadding(list(dict.fromkeys(assumed)))
    if waiting := [plan.policies[t.policy].engine for t in result.trials if t.engine_waits]:
        yield EngineWaits(list(dict.fromkeys(waiting)))
    for trial in sorted(result.trials, key=lambda trial: -(trial.engine_threads or 0)):
        if (used := trial.engine_threads or 0) > (most := plan.conditions_of(trial.policy).threads):
            yield ExtraThreads(plan.policies[trial.policy].engine, used, most)
            break


def weakens_verdict(caveat: Caveat) -> bool:
    kinds = Unfinished | InvalidTrials | RankedOtherwise | RefusedUnevenly | UnknownClass
    plain = ("budget_of_one", "not_held_out", "busy_calibration")
    return isinstance(caveat, kinds | CallsTooLarge | ExtraThreads | Overturned) or caveat in plain


def _too_few(result: Result, run: Run) -> TooFew:
    limited = limits_on(result.plan.limits, run.scenario)
    wanted = [Objective.parse(result.plan.objective), *limited]
    if all(each.class_name for each in limited):
        named = {each.class_name for each in limited}
        wanted += [Objective("p95", name) for name in run.metrics.classes if name not in named]
    few = TooFew({}, {})
    for figure in wanted:
        if figure.is_latency and figure.percent < 100:
            have = found.n if (found := figure.spread_in(run.metrics)) else 0
            if have < (need := samples_needed(figure.percent)):
                few.needed[figure.figure], few.counted[figure] = need, have
    return few


def _ranked_otherwise(result: Result, timed: Sequence[Run]) -> Iterator[RankedOtherwise]:
    """Pairs of policies of which each leads by the minimum gain: one by text, and one by call."""
    plan, objective = result.plan, Objective.parse(result.plan.objective)
    statistics = dict.fromkeys([objective.statistic if objective.is_latency else "p95", "p50"])
    for runs, statistic in product(by_load(timed), statistics):
        if not has_calls(runs[0].scenario):
            continue
        text, call = (Objective(of + statistic, objective.class_name) for of in ("", "call_"))
        rows = []
        for number, policy in enumerate(plan.policies):
            own = [run for run in runs if run.trial.policy == number]
            if (text_ms := typical(own, text.of)) and (call_ms := typical(own, call.of)):
                rows.append((text_ms, call_ms, policy.label))
        for a, b in combinations(sorted(rows), 2):
            if max(a[0] / b[0], b[1] / a[1]) < 1 - plan.min_gain:
                yield RankedOtherwise(text, call, (a[0], b[0]), (a[1], b[1]), (a[2], b[2]))
