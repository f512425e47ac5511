"""For a policy that fails a gate: what caused it, and what to do next."""

import math
from collections import Counter

from harness.analysis import evidence
from harness.analysis.advice import Advice, Cause, Remedy, advise, is_wasteful, lower_wait
from harness.analysis.capacity import first_break
from harness.analysis.delays import Part, largest_part
from harness.analysis.disruptions import Disrupted
from harness.analysis.equality import Excuse, excuses
from harness.analysis.findings import Finding
from harness.analysis.gates import Check, probes
from harness.analysis.metrics import counted_requests, latencies_ms
from harness.analysis.ruling import Assessment
from harness.analysis.runs import Run, by_load, equalities, trusted
from harness.core.request import QUEUE_FULL, TOO_MANY_INPUTS, WORKER_STALLED, Outcome
from harness.records.plan import Conditions, Injection, PolicyInfo
from harness.records.result import Result
from harness.records.trial import Mismatch
from harness.records.verification import Defect, Reproducer, Verification


class Injected(Finding, frozen=True):
    injection: Injection


class Late(Finding, frozen=True):
    """Where the requests that missed a limit spent most of their time."""

    part: Part
    share: float
    fault_injected: bool


class Lost(Finding, frozen=True):
    outcome: Outcome
    reason: str | None
    count: int
    first_id: str
    fault_injected: bool


class Found(Finding, frozen=True):
    """A target's fault, and the smallest case of it if it is the worst."""

    defect: Defect
    case: Reproducer | None


_Step = tuple[Finding | Cause, Remedy | Excuse]


def next_steps(result: Result, contender: Assessment) -> list[Advice]:
    """One for each remedy, however many checks it fails."""
    for found in result.verifications:
        if found.defects and result.plan.policies[found.policy] is contender.info:
            return _for_a_target(contender, found)
    steps: dict[Remedy | Excuse, Advice] = {}
    # Lost requests come first: no tuning of latency helps while they remain.
    for check in sorted(contender.failures, key=lambda c: (c.gate, not _never_completes(c))):
        cause, remedy = _step(result.plan.conditions, contender, check)
        steps.setdefault(remedy, Advice(contender.info.label, check, cause, remedy))
    return list(steps.values())


def _for_a_target(contender: Assessment, found: Verification) -> list[Advice]:
    """The worst fault, and then those that a flag or a manifest can settle."""
    ways = {way.problem: way for each in equalities(contender.runs) for way in excuses(each)}
    label, worst = contender.info.label, found.defects[0]
    steps = [
        Advice(label, Found(defect, None), "on_purpose", ways[defect.problem])
        for defect in found.defects
        if defect.problem in ways
    ]
    if worst.problem in ways:
        return steps
    shown = Found(worst, found.reproducer)
    if worst.problem == "different":
        return [Advice(label, shown, "not_the_reference", Remedy("check_model")), *steps]
    if worst.problem == "depends_on_its_batch" and "rounding" in ways:
        return [Advice(label, shown, "on_purpose", ways["rounding"]), *steps]
    return [Advice(label, shown, shown, Remedy("fix" if shown.case else "fix_unshown")), *steps]


def capacity_steps(result: Result) -> list[Advice]:
    """For each policy that holds the limits at no load."""
    return [
        Advice(
            result.plan.policies[row.policy].label,
            first_break(row, result.plan.limits),
            "any_load",
            Remedy("simulate"),
        )
        for row in (result.capacity.policies if result.capacity and result.finished else ())
        if not row.load
    ]


def _never_completes(check: Check) -> bool:
    return isinstance(check.evidence, evidence.Latency) and check.evidence.value_ms == math.inf


def _step(conditions: Conditions, contender: Assessment, check: Check) -> _Step:
    policy, runs = contender.info, contender.runs
    match check.evidence:
        case evidence.Latency() as missed:
            return _for_a_limit(policy, conditions, missed)
        case evidence.Unserved():
            found = advise(policy, next(r for r in runs if r.starvation and r.starvation.starved))
            return (found[0].cause, found[0].remedy) if found else ("overtaken", Remedy("oldest"))
        case _ if conditions.inject and check.gate == 3:
            return Injected(conditions.inject), Remedy("without", "--inject")
        case evidence.Errors():
            timed = [run for own in by_load(runs) for run in trusted(own)]
            return _for_lost(policy, conditions, max(timed, key=lambda run: run.metrics.errors))
        case evidence.Answered():
            worst = max(probes(runs) or runs, key=lambda run: run.metrics.errors)
            return _for_lost(policy, conditions, worst)
        case Disrupted():
            return "disrupted", Remedy("forget_requests")
        case evidence.Mapped(_, Mismatch(problem="misplaced")):
            return "misplaced", Remedy("do_not_ship")
        case evidence.OverlongRan():
            return "accepts_overlong", Remedy("agree_limits")
        case evidence.Recall():
            return "ranks_otherwise", Remedy("keep_baseline")
    if any(run.trial.batches is None for run in runs):
        ways = [way for equality in equalities(runs) for way in excuses(equality)]
        if ways and isinstance(check.evidence, evidence.Tolerance):
            return "on_purpose", ways[0]
        return "not_the_reference", Remedy("check_server")
    if any(isinstance(failed.evidence, evidence.Mapped) for failed in contender.failures):
        return "misplaced", Remedy("do_not_ship")
    return "depends_on_batch", Remedy("unbatch")


def _for_a_limit(policy: PolicyInfo, conditions: Conditions, missed: evidence.Latency) -> _Step:
    run, class_name = missed.median_run, missed.figure.class_name
    if missed.value_ms == math.inf:
        return _for_lost(policy, conditions, run, class_name)
    if run.delays_ns is None:
        return "slow_server", Remedy("replicas")
    latency = latencies_ms(run.scenario, run.trial)
    counted = counted_requests(run.scenario, run.trial, class_name)
    late = [index for index in counted if missed.limit_ms < latency[index] < math.inf]
    injected = any(fault.kind != "raise" for fault in conditions.faults)
    remedy = Remedy("without", "--fault") if injected else _to_shorten(policy, run, late)
    return Late(*largest_part(run.delays_ns, late), injected), remedy


def _to_shorten(policy: PolicyInfo, run: Run, requests: list[int]) -> Remedy:
    assert run.delays_ns is not None
    part, _ = largest_part(run.delays_ns, requests)
    if part == "waiting for company":
        return lower_wait(policy) if policy.max_wait_ms else Remedy("find_idleness")
    if part == "paused":
        return Remedy("pause_less")
    if is_wasteful(run):
        return Remedy("cut_padding")
    if part == "running":
        if any(batch and len(batch.members) > 1 for batch in map(run.trial.batch_of, requests)):
            return Remedy("smaller_batches", _size_setting(policy))
        return Remedy("threads")
    if (run.metrics.utilisation or 0) >= 0.9 or policy.spec.startswith("continuous"):
        return Remedy("workers_or_load")
    return Remedy("let_short_pass")


def _size_setting(policy: PolicyInfo) -> str:
    keys = ("max_tokens", "max_batch_requests", "max_batch_size", "batch_size")
    return next((key for key in keys if key in policy.settings), "max_batch")


def _for_lost(
    policy: PolicyInfo, conditions: Conditions, run: Run, class_name: str | None = None
) -> _Step:
    """By the commonest way in which the class's requests were lost."""
    scenario, trial = run.scenario, run.trial
    endings = {
        index: (trial.outcome[index], trial.reason[index])
        for index in counted_requests(scenario, trial, class_name)
        if trial.outcome[index] is not Outcome.COMPLETED
    }
    if not endings:
        return "none_accepted", Remedy("fit_manifest")
    (outcome, reason), _ = Counter(endings.values()).most_common(1)[0]
    lost = [index for index, ending in endings.items() if ending == (outcome, reason)]
    cause = Lost(outcome, reason, len(lost), scenario.id[lost[0]], bool(conditions.faults))
    if outcome is Outcome.EXPIRED:
        seen = run.delays_ns is not None and len(lost) > 1
        otherwise = _to_shorten(policy, run, lost) if seen else None
        if conditions.deadline_ms:
            return cause, Remedy("raise", "--deadline-ms", otherwise)
        return cause, Remedy("trace_deadline", otherwise=otherwise)
    if reason == QUEUE_FULL:
        return cause, _longer_queue(policy, conditions, run, lost[0])
    if reason == TOO_MANY_INPUTS:
        is_tei = "max_client_batch_size" in policy.settings or trial.batches is None
        return cause, Remedy("raise", "max_client_batch_size" if is_tei else "max_call_texts")
    if outcome is Outcome.UNFINISHED:
        return cause, _to_drain(run)
    if conditions.faults:
        return cause, Remedy("without", "--fault")
    if trial.batches is None:
        return cause, Remedy("read_log")
    if reason == WORKER_STALLED:
        lighter = Remedy("lighter_batches", _size_setting(policy))
        return cause, Remedy("raise", "--batch-timeout-ms", lighter)
    return cause, Remedy("lighter_batches", _size_setting(policy))


def _longer_queue(policy: PolicyInfo, conditions: Conditions, run: Run, request: int) -> Remedy:
    """By the lowest of the limits that could have turned this request away."""
    if run.trial.batches is None:
        return Remedy("server_queue", otherwise=_to_drain(run))
    limits = {"--max-queue": conditions.max_queue}
    if conditions.max_bulk_queue and request in run.scenario.bulk:
        limits = {"--max-bulk-queue": conditions.max_bulk_queue}
    if (own := policy.settings.get("max_concurrent_requests", "")).isdecimal():
        limits["max_concurrent_requests"] = int(own)
    if given := {name: limit for name, limit in limits.items() if limit}:
        return Remedy("raise", min(given, key=given.__getitem__), _to_drain(run))
    return Remedy("policy_queue", otherwise=_to_drain(run))


def _to_drain(run: Run) -> Remedy:
    if run.trial.batches is None:
        return Remedy("replicas")
    return Remedy("pad_less") if is_wasteful(run) else Remedy("raise", "--workers")
