"""A verdict's words: what to run, the figure that decided, its gain, certainty and cost."""

import math
from statistics import fmean

from harness.analysis import ruling as found
from harness.analysis.capacity import Holds, HoldsAbove
from harness.analysis.comparison import Comparison
from harness.analysis.equality import Excuse
from harness.analysis.evidence import Errors, Latency, Unserved
from harness.analysis.findings import Finding
from harness.analysis.gates import Check
from harness.analysis.metrics import latency_limits
from harness.analysis.runs import cpus
from harness.analysis.summary import Summary
from harness.analysis.sweep import Swept
from harness.analysis.tradeoffs import NOTABLE, Price, prices
from harness.core.words import counted, duration
from harness.records.findings import Retrieval, Verdict
from harness.records.verification import Verification
from harness.report.words.checks import breach, configuration, evidence, excuse, subject, symptom
from harness.report.words.comparison import amount, certainty, elsewhere, figures, note, times
from harness.report.words.sweep import tell_sweep
from harness.report.words.verification import cause, meaning

_PRICES_NAMED = 2

_OPENINGS = {
    "adopt": "Adopt {}: ",
    "keep": "Keep {}: ",
    "inconclusive": "Inconclusive: ",
    "none_passes": "No policy ",
}
_PLAIN: dict[found.Plain, str] = {
    "not_all_run": "not every policy has run yet.",
    "none_completed": "no request completed, so stay with {}.",
    "invalid_baseline": "{} has no valid trial; run it again.",
    "invalid_replay": "a replay that sets a rate was invalid. Run it again on a quiet machine.",
    "new_vectors": "Its manifest is not the baseline's, so the vectors change.",
}
_PROOFS: dict[found.Proof, str] = {
    "gates": "it passes the gates, and had no challenger.",
    "vectors": "it is correct, and had no challenger. No limits were given.",
    "nothing": "it had no challenger. No limits were given, and no vector was checked.",
}
_SETTLERS: dict[found.Settler, str] = {
    "valid_trials": "Valid trials may settle it.",
    "lower_load": "A lower load, or --objective outcomes, may settle it.",
    "measurement": "A measurement with `run` may settle it.",
    "repeats": "They are too close for even 50 rounds to settle it.",
}


def verdict(summary: Summary) -> Verdict:
    """The one place that makes a verdict, so that its sentence cannot say another thing."""
    ruling = summary.ruling
    opening = _OPENINGS[ruling.decision].format(ruling.chosen and ruling.chosen.label)
    if isinstance(ruling.reason, found.Verified | found.Unverified | found.Broken):
        opening = ""
    basis = "Predicted, not measured. " * (summary.result.basis == "predicted")
    reason, *remarks = (_say(summary, each) for each in (ruling.reason, *ruling.remarks))
    told = " ".join(filter(None, [reason, _cost(summary), *remarks, _engines(summary)]))
    return Verdict(ruling.decision, ruling.policy, basis + opening + told)


def _say(summary: Summary, finding: Finding | found.Plain) -> str:
    plan, decision, baseline = summary.result.plan, summary.ruling.decision, summary.labels[0]
    objective, loads = summary.objective.words, len(summary.loads)
    chosen = summary.labels[summary.chosen or 0]
    match finding:
        case str():
            return _PLAIN[finding].format(baseline)
        case Check(gate):
            return f"passes gate {gate}: {evidence(finding)}."
        case found.Fails(on_invalid_trials=invalid) if decision == "none_passes":
            return f"passes the gates. {_fails(finding)}{' Its trials were invalid.' * invalid}"
        case found.Fails(label, check, invalid):
            doubt = f" Its trials were invalid, so stay with {baseline}, and run again."
            return f"{label} fails gate {check.gate}, as {symptom(check)}.{doubt * invalid}"
        case found.Passes(proof):
            return _PROOFS[proof]
        case found.Wins(comparison, failure):
            told = f"{figures(comparison, baseline, loads)} {certainty(comparison)}"
            if failure and not _shows(failure, comparison):
                why = f"{baseline} fails gate {failure.check.gate}, whatever its speed."
                return f"{why} {_fails(failure)} Under {chosen}, the {told}"
            why = f" {_misses(failure, comparison)}" if failure else ""
            return f"its {told} {elsewhere(comparison)}".strip() + why
        case found.WinsHere(label, comparison):
            told = f"{label}'s {figures(comparison, baseline, loads)} {certainty(comparison)}"
            return f"no gain is beyond the traffic's luck. {told} {elsewhere(comparison)}"
        case found.Preferred(others, None):
            if summary.contenders[0].failures:
                return f"Of the {others + 1} that would do, it has the lowest {objective}."
            return f"Of the {others + 1} that win, it gains most, round by round."
        case found.Preferred(_, luckier):
            return f"The {objective} of {luckier} was lower, but no more than luck could make it."
        case found.Undecided([label, *others], comparison, settler, failure):
            told = f"stay with {baseline} for now."
            if failure:
                told = f"{label} passes the gates and {baseline} does not, but that may be chance."
            told += f" {'Its' if failure else f'Under {label}, the'} "
            told += f"{figures(comparison, baseline, loads)} {certainty(comparison)}"
            also = f" Also undecided: {', '.join(others)}." if others else ""
            return f"{told} {_settling(comparison, settler)}{also}"
        case found.Loses(label, Comparison(note=None) as comparison, saves):
            saved = "cuts padding" if saves == "padding" else "uses less encoder time"
            whose = f"{label} {saved}, but its" if saves else f"Under {label}, the"
            return (
                f"no challenger lowers the {objective} by {plan.min_gain:.0%}. {whose} "
                f"{figures(comparison, baseline, loads)} {certainty(comparison)}"
            )
        case found.Loses(label, comparison):
            return f"{label} does not win, as {note(comparison)}."
        case found.Verified(labels, compared, largest):
            under = f"Each request got its own vector under {', '.join(labels)}"
            return f"{under}: {compared:,} compared, largest difference {largest:.2g}."
        case found.Unverified(labels, check):
            return f"Verification failed for {', '.join(labels)}: {evidence(check)}."
        case found.Broken(labels, worst):
            return f"Verification failed for {', '.join(labels)}: {_broken(summary, worst)}."
        case found.Retrieved(retrieval):
            return _retrieval(retrieval, summary.labels)
        case found.Worse(by_label):
            return _worse(by_label, baseline, objective)
        case found.Incomplete(share):
            return f"Under {chosen}, {share:.1%} of requests did not complete."
        case found.Refused(refused, offered):
            return f"The manifest refuses {refused:,} of the {offered:,} requests."
        case Swept():
            return tell_sweep(summary, finding)
        case Holds():
            return _holds(summary, finding)
        case HoldsAbove(row, held, missed):
            # Rounded, the first rate that missed can read as the last one that held.
            alike = row.rate_per_s is not None and round(missed, 1) == round(row.rate_per_s, 1)
            return (
                f"{summary.labels[row.policy]} holds at {held:,.1f} a second, but "
                f"not {'just above' if alike else 'at'} the lower rate of {missed:,.1f}."
            )
    raise NotImplementedError(finding)


def _shows(failure: found.Fails, comparison: Comparison) -> bool:
    """Whether the compared figure is why the baseline fails."""
    why = failure.check.evidence
    if isinstance(why, Unserved):
        return not why.on_purpose
    return isinstance(why, Latency | Errors)


def _misses(failure: found.Fails, comparison: Comparison) -> str:
    if isinstance(why := failure.check.evidence, Unserved):
        return f"Under {failure.label}, class {why.worst.class_name} starves."
    if limit_ms := latency_limits(comparison.plan.limits).get(comparison.figure):
        return f"It holds the limit of {limit_ms:g} ms, which {failure.label} misses."
    return f"It holds the error budget, which {failure.label} misses."


def _broken(summary: Summary, worst: Verification) -> str:
    defect, own = worst.defects[0], summary.labels[worst.policy]
    told = f"{meaning(defect)}, first seen in {defect.id}"
    for step in [step for step in summary.next_steps if step.policy == own][:1]:
        if isinstance(step.remedy, Excuse):
            return f"{told}; {excuse(step.remedy)}"
    if worst.reproducer is not None and defect.problem != "different":
        where = f", as in {defect.id}" * (defect.topic in ("unusual_texts", "own_texts"))
        return f"{meaning(defect)}. It is set off by {cause(worst.reproducer)}{where}"
    return told


def _fails(failure: found.Fails) -> str:
    return f"Under {failure.label}, {symptom(failure.check)}."


def _settling(comparison: Comparison, settler: found.Settler) -> str:
    rounds = comparison.rounds_to_settle(anytime=False) if settler == "repeats" else None
    if rounds is None and settler == "repeats" and not comparison.finite_logs:
        return _SETTLERS["lower_load"]
    if rounds is None:
        return _SETTLERS[settler]
    each_s = [sum(r.trial.wall_s for pair in own for r in pair) for own in comparison.rounds]
    seconds = rounds * fmean(each_s or [0])
    taking = f", in about {duration(seconds)} for these two" if seconds >= 1 else ""
    return f"--repeats {rounds} should settle it{taking}."


def _cost(summary: Summary) -> str:
    """Who pays for a win."""
    if summary.verifies or (found := prices(summary)) is None:
        return ""
    ours, theirs = (cpus(summary.result.plan, number) for number in (summary.chosen or 0, 0))
    told = [f"It takes {ours} CPUs instead of {theirs}."] if ours > theirs else []
    told += [_price(price, len(summary.loads) > 1) for price in found[:_PRICES_NAMED]]
    if len(found) > _PRICES_NAMED:
        told.append(f"{counted(len(found) - _PRICES_NAMED, 'other figure')} rose too.")
    if not any(price.figure.is_latency for price in found):
        told.append(f"No class gets {NOTABLE - 1:.0%} slower.")
    return " ".join(told)


def _price(price: Price, name_the_load: bool) -> str:
    figure, where = price.figure, f" at {price.scenario}" if name_the_load else ""
    what = f"Its {figure.name if figure.is_latency else figure.words}{where}"
    if price.winner == math.inf:
        return f"{what} lands on a request that never completed."
    before, after = (amount(figure, value) for value in (price.baseline, price.winner))
    return f"{what} rises from {before} to {after} {figure.unit}."


def _engines(summary: Summary) -> str:
    """Where they differ, that of the policy to run comes first."""
    engines = [summary.result.engine_of(number) for number in range(len(summary.labels))]
    own = engines[summary.chosen or 0]
    if own is None:
        return ""
    others = [engine for engine in dict.fromkeys(engines) if engine not in (own, None)]
    compared = f", compared with {' and '.join(others)}" if others else ""
    return f"Engine: {own}{compared}."


def rollback(summary: Summary) -> str | None:
    """For a review, which alone has checks of the whole. What the baseline fails is no trigger."""
    if not summary.shared_checks:
        return None
    limits, baseline = summary.result.plan.limits, summary.contenders[0]
    triggers = {"tolerance": "any vector fails `verify`"}
    if limits is not None:
        triggers["error budget"] = (
            f"over {limits.error_budget:.2%} of requests do not complete"
            if limits.error_budget
            else "any request does not complete"
        )
    for figure, limit_ms in latency_limits(limits).items():
        triggers[figure.name] = f"{subject(figure)} exceeds {limit_ms:g} ms"
    failed = [check.name for check in baseline.failures]
    if not all(run.vectors_equal for run in baseline.runs):
        return f"Do not roll back to {baseline.info.label}: its vectors are wrong."
    told = ", or ".join(trigger for name, trigger in triggers.items() if name not in failed)
    told = f"Roll back to {configuration(baseline.info)} if {told}."
    if useless := [name for name in triggers if name in failed]:
        told += f" Going back is no remedy for what it misses itself: {', '.join(useless)}."
    return told


def _worse(by_label: dict[str, Comparison], baseline: str, objective: str) -> str:
    named: dict[str, list[str]] = {objective: [], "requests completed": []}
    for label, comparison in by_label.items():
        if comparison.note in (None, "already_zero"):
            factor = f" ({times(comparison.shown.ratio)} times)" if comparison.shown else ""
            named[objective].append(label + factor)
        else:
            named["requests completed"].append(label)
    return " ".join(
        f"Worse than {baseline} on {what}: {', '.join(who)}." for what, who in named.items() if who
    )


def _retrieval(retrieval: Retrieval, labels: list[str]) -> str:
    baseline, *others = retrieval.scores
    depth = max(baseline.recall)
    differing = [
        f"{s.recall[depth]:.1%} "
        + (f"with {s.manifest}" if s.changes_contract else f"under {labels[s.policy]}")
        for s in others
        if round(100 * s.recall[depth], 1) != round(100 * baseline.recall[depth], 1)
    ]
    told = f"On {retrieval.name}, recall@{depth} is {baseline.recall[depth]:.1%}"
    same = ", and the same for all the others" if others and not differing else ""
    return "; ".join([f"{told} under {labels[baseline.policy]}{same}", *differing]) + "."


def _holds(summary: Summary, finding: Holds) -> str:
    best, baseline, decision = finding.best, summary.labels[0], summary.ruling.decision
    broke = breach(finding.breach) if finding.breach else ""
    if decision == "none_passes":
        why = f": under {baseline}, {broke}" if broke else ""
        return f"holds the limits from the lowest load tried{why}."
    holds = f"holds the limits up to {best.rate_per_s:,.1f} requests a second"
    if best.workers_needed and (capacity := summary.result.capacity):
        workers = counted(best.workers_needed, "worker")
        holds += f" (so {capacity.target_rate_per_s:g} a second needs {workers})"
    if finding.ratio is not None:
        holds += f", {finding.ratio:.2f} times {baseline}'s"
    elif decision == "adopt":
        holds += f", and {baseline} at no load"
    elif len(summary.labels) > 1:
        holds += ", and no challenger holds more"
    if finding.ratio is not None and decision != "adopt":
        why = "too small a gain" if decision == "keep" else "too close to tell apart"
        return f"{summary.labels[best.policy]} {holds}, which is {why}."
    return f"it {holds}." + (f" Above that rate, a limit breaks: {broke}." if broke else "")
