"""From gates and comparisons to one decision, and the finding that it rests on."""

import math
from collections.abc import Iterator, Sequence

from harness.analysis.comparison import (
    Comparison,
    compare,
    for_a_ratio,
    model_error_of,
    on_missed_limit,
)
from harness.analysis.evidence import Unserved
from harness.analysis.findings import Finding
from harness.analysis.gates import Check, failures
from harness.analysis.metrics import Objective
from harness.analysis.ruling import (
    Assessment,
    Broken,
    Fails,
    Incomplete,
    Loses,
    Passes,
    Plain,
    Preferred,
    Proof,
    Refused,
    Retrieved,
    Ruling,
    Settler,
    Undecided,
    Unverified,
    Verified,
    Wins,
    WinsHere,
    Worse,
)
from harness.analysis.runs import by_load, cpus, equalities, typical
from harness.records.findings import Decision
from harness.records.result import Result
from harness.records.verification import Verification, rank

MENTIONED_REFUSALS = 0.05

_Decided = tuple[Decision, Assessment | None, Finding | Plain]


def decide(result: Result, contenders: Sequence[Assessment], shared: Sequence[Check]) -> Ruling:
    decision, chosen, reason = (
        _unfinished(contenders)
        or _by_gates(result, contenders, shared)
        or _by_objective(result, contenders)
    )
    remarks = list(_remarks(result, contenders, chosen))
    if decision == "adopt" and len(able := _able(result, contenders)) > 1:
        luckier = None if able[0] is chosen else able[0].info.label
        remarks.insert(0, Preferred(len(able) - 1, luckier))
    return Ruling(decision, chosen.info if chosen else None, reason, remarks)


def decide_verification(result: Result, contenders: Sequence[Assessment]) -> Ruling:
    decision, chosen, reason = _unfinished(contenders) or _by_vectors(contenders)
    if isinstance(reason, Unverified) and (worst := worst_verification(result)):
        reason = Broken(reason.labels, worst)
    remarks = [Retrieved(result.retrieval)] if result.retrieval else []
    return Ruling(decision, chosen.info if chosen else None, reason, remarks)


def worst_verification(result: Result) -> Verification | None:
    faulty = [found for found in result.verifications if found.defects]
    return min(faulty, key=lambda found: rank(found.defects[0].problem), default=None)


def _unfinished(contenders: Sequence[Assessment]) -> _Decided | None:
    ran = all(contender.timed_runs for contender in contenders)
    return None if ran else ("inconclusive", contenders[0], "not_all_run")


def _remarks(
    result: Result, contenders: Sequence[Assessment], chosen: Assessment | None
) -> Iterator[Finding | Plain]:
    others = contenders[1:] if chosen is contenders[0] else ()
    if worse := {each.info.label: c for each in others if (c := each.comparison) and c.worse}:
        yield Worse(worse)
    if chosen is not None:
        own = result.provenance_of(result.plan.policies.index(chosen.info))
        if own.manifest_digest != result.provenance_of(0).manifest_digest:
            yield "new_vectors"
        lost = typical(chosen.timed_runs, lambda metrics: metrics.error_share)
        if lost and result.plan.limits is None:
            yield Incomplete(lost)
    for run in contenders[0].timed_runs[:1]:
        found = Refused(run.metrics.not_counted["refused"], run.metrics.offered)
        if found.refused > MENTIONED_REFUSALS * found.offered:
            yield found


def _by_gates(
    result: Result, contenders: Sequence[Assessment], shared: Sequence[Check]
) -> _Decided | None:
    """None where the baseline passes, and so the objective decides."""
    baseline, *challengers = contenders
    if broken := failures(shared):
        return "none_passes", None, broken[0]
    if not baseline.failures:
        if any(run.metrics.outcomes["completed"] for c in contenders for run in c.timed_runs):
            return None
        return "inconclusive", baseline, "none_completed"
    if not (passing := _ranked(result, [each for each in challengers if not each.failures], True)):
        return "none_passes", None, _fails(min(contenders, key=lambda each: len(each.failures)))
    if able := _able(result, contenders):
        best = _preferred(result, able)
        return "adopt", best, Wins(_on_failure(result, best, baseline), _fails(baseline))
    found = _on_failure(result, passing[0], baseline)
    settler = _would_settle(found, (baseline, passing[0]), result)
    reason = Undecided([passing[0].info.label], found, settler, _fails(baseline))
    return "inconclusive", baseline, reason


def _able(result: Result, contenders: Sequence[Assessment]) -> list[Assessment]:
    """The challengers that could be adopted, the best first."""
    baseline, *challengers = contenders

    def wins(each: Assessment) -> bool:
        if any(check.gate != 4 for check in baseline.failures):
            return True
        found = _on_failure(result, each, baseline) if baseline.failures else each.comparison
        if found is None or found.standing != "wins":
            return False
        return bool(baseline.failures) or result.kind != "tune" or not found.may_be_luck

    able = [each for each in challengers if not each.failures and wins(each)]
    return _ranked(result, able, bool(baseline.failures))


def _ranked(result: Result, contenders: Sequence[Assessment], fails: bool) -> list[Assessment]:
    """By the paired ratio, unless the baseline `fails`, and so may give none."""
    objective = Objective.parse(result.plan.objective)

    def ratio(each: Assessment) -> float:
        found = each.comparison
        if found and found.interval:
            return found.interval.ratio
        return 0 if found and found.standing == "wins" else math.inf

    return sorted(contenders, key=lambda each: _score(each, objective) if fails else ratio(each))


def _preferred(result: Result, able: Sequence[Assessment]) -> Assessment:
    """Where the best may lead by luck, `tune` takes fewer CPUs, and then its search's order."""
    plan, best = result.plan, able[0]
    places = sorted((plan.policies.index(each.info), each) for each in able)
    for _, rival in sorted(places, key=lambda pair: cpus(plan, pair[0])):
        if result.kind != "tune" or rival is best:
            break
        if compare(plan, best.runs, rival.runs).may_be_luck:
            return rival
    return best


def _on_failure(result: Result, challenger: Assessment, baseline: Assessment) -> Comparison:
    """On the figure that shows why the baseline fails, if one does."""
    if any(check.gate == 4 for check in baseline.failures):
        return on_missed_limit(result, challenger.runs, baseline.runs)
    why, figure = baseline.failures[0].evidence, None
    if isinstance(why, Unserved) and not why.on_purpose:
        figure = Objective("p95", why.worst.class_name)
    return compare(result.plan, challenger.runs, baseline.runs, model_error_of(result), figure)


def _by_objective(result: Result, contenders: Sequence[Assessment]) -> _Decided:
    baseline, *challengers = contenders
    if (able := _able(result, contenders)) and (best := _preferred(result, able)).comparison:
        return "adopt", best, Wins(best.comparison)
    ranked = _ranked(result, challengers, False)
    judged = [(c.comparison, c) for c in ranked if c.comparison and not c.failures]
    if undecided := [pair for pair in judged if pair[0].standing == "open"]:
        (comparison, first), labels = undecided[0], [each.info.label for _, each in undecided]
        settler = _would_settle(comparison, (baseline, first), result)
        return "inconclusive", baseline, Undecided(labels, comparison, settler)
    for comparison, lucky in judged:
        if comparison.standing == "wins":
            return "keep", baseline, WinsHere(lucky.info.label, comparison)
    failing = [_fails(each) for each in challengers if each.failures]
    if doubtful := [found for found in failing if found.on_invalid_trials]:
        return "inconclusive", baseline, doubtful[0]
    if result.plan.limits and not baseline.valid_at_every_load:
        return "inconclusive", baseline, "invalid_baseline"
    if judged:
        return "keep", baseline, _loses(*judged[0], baseline, result.plan.min_gain)
    return "keep", baseline, failing[0] if failing else _passes(result, baseline)


def _by_vectors(contenders: Sequence[Assessment]) -> _Decided:
    passing = [contender for contender in contenders if not contender.failures]
    checked = equalities(run for contender in contenders for run in contender.runs)
    reason: Finding = Verified(
        [contender.info.label for contender in passing],
        sum(equality.compared for equality in checked),
        max((equality.max_abs_diff or 0 for equality in checked), default=0),
    )
    if failing := [contender for contender in contenders if contender.failures]:
        reason = Unverified([contender.info.label for contender in failing], failing[0].failures[0])
    if not passing:
        return "none_passes", None, reason
    return "keep" if passing[0] is contenders[0] else "adopt", passing[0], reason


def _would_settle(comparison: Comparison, pair: Sequence[Assessment], result: Result) -> Settler:
    if not all(run.valid for contender in pair for run in contender.timed_runs):
        return "valid_trials"  # A warning gives the remedy, which need not be a quieter machine.
    if all(_score(contender, comparison.figure) == math.inf for contender in pair):
        return "lower_load"
    # No number of rounds narrows a prediction's interval beyond the cost model's error.
    if result.basis == "predicted" and comparison.interval and comparison.interval.bounded:
        return "measurement"
    return "repeats"


def _loses(comparison: Comparison, loser: Assessment, baseline: Assessment, gain: float) -> Loses:
    busy = [typical(c.timed_runs, lambda metrics: metrics.busy_ms) for c in (loser, baseline)]
    pad = [typical(c.timed_runs, lambda metrics: metrics.padding_share) for c in (loser, baseline)]
    if pad[0] is not None and pad[1] is not None and pad[0] < pad[1] - 0.01:
        return Loses(loser.info.label, comparison, "padding")
    lighter = busy[0] and busy[1] and busy[0] < (1 - gain) * busy[1]
    return Loses(loser.info.label, comparison, "encoder-time" if lighter else None)


def _passes(result: Result, contender: Assessment) -> Passes:
    checked: Proof = "vectors" if contender.vectors_checked else "nothing"
    return Passes("gates" if result.plan.limits else checked)


def _fails(contender: Assessment) -> Fails:
    timing_alone = {check.gate for check in contender.failures} == {4}
    doubtful = timing_alone and not contender.valid_at_every_load
    return Fails(contender.info.label, contender.failures[0], doubtful)


def _score(contender: Assessment, objective: Objective) -> float:
    values = [typical(runs, objective.of) for runs in by_load(contender.runs)]
    return math.prod(for_a_ratio(objective, value) for value in values if value is not None)
