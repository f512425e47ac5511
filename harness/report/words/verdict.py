"""The sentence that defends a verdict."""

from harness.analysis import verdict as found
from harness.analysis.capacity import Holds, HoldsAbove
from harness.analysis.comparison import Comparison, Dropped, Note
from harness.analysis.findings import Finding
from harness.analysis.gates import Check
from harness.analysis.metrics import Objective, latency_limits
from harness.analysis.statistics import Interval
from harness.analysis.summary import Summary
from harness.core.words import counted
from harness.records.findings import Retrieval, Verdict
from harness.records.plan import Plan
from harness.report.words.checks import breach, configuration, evidence, subject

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
    "gates": "it passes the gates",
    "vectors": "it is correct (no limits were given)",
    "nothing": "it fails no gate (no limits were given, and no vector was checked)",
}
_SETTLERS: dict[found.Settler, str] = {
    "valid_trials": "valid trials",
    "lower_load": "a lower load, or --objective outcomes,",
    "measurement": "a measurement with `run`",
    "repeats": "more --repeats",
}
_NOTES: dict[Note, str] = {
    "no_valid_round": "no round is valid for both",
    "unbounded": "its {} lands on a request that never completed",
    "baseline_unbounded": "in every round the baseline's {} lands on a request that never "
    "completed",
    "sometimes_unbounded": "in some runs the {} lands on a request that never completed",
    "neither_finite": "neither has a finite {}",
    "already_zero": "the baseline's figure is already zero",
    "only_it_is_zero": "its {} is zero, and the baseline's is not",
}


def verdict(summary: Summary) -> Verdict:
    """The one place that makes a verdict, so that its sentence cannot say another thing."""
    ruling = summary.ruling
    opening = _OPENINGS[ruling.decision].format(ruling.chosen and ruling.chosen.label)
    if isinstance(ruling.reason, found.Verified | found.Unverified):
        opening = ""
    basis = "Predicted, not measured. " * (summary.result.basis == "predicted")
    told = " ".join(_say(summary, each) for each in (ruling.reason, *ruling.remarks))
    return Verdict(ruling.decision, ruling.policy, basis + opening + told)


def _say(summary: Summary, finding: Finding | found.Plain) -> str:
    plan, decision, baseline = summary.result.plan, summary.ruling.decision, summary.labels[0]
    objective = Objective.parse(plan.objective).words
    match finding:
        case str():
            return _PLAIN[finding].format(baseline)
        case Check(gate):
            return f"passes gate {gate}: {evidence(finding)}."
        case found.Fails(on_invalid_trials=invalid) if decision == "none_passes":
            return f"passes the gates: {_fails(finding)}.{' Its trials were invalid.' * invalid}"
        case found.Fails(on_invalid_trials=invalid):
            doubt = f", but its trials were invalid; stay with {baseline}, and run again"
            return f"{_fails(finding)}{doubt * invalid}."
        case found.Passes(label, _, found.Fails() as failure) if decision == "inconclusive":
            return (
                f"{label} fails no gate and {_fails(failure)}, but the valid runs do not tell the "
                "two apart; more --repeats may."
            )
        case found.Passes(_, proof, rival):
            return f"{_PROOFS[proof]}, and {_fails(rival) if rival else 'had no challenger'}."
        case found.Wins(Comparison(interval=Interval() as ratio)):
            gain = f"its {objective} is {1 - ratio.ratio:.0%} lower than {baseline}'s"
            return f"{gain} ({interval(ratio)})."
        case found.Wins(comparison):
            return f"{note(comparison, plan)}."
        case found.Undecided([label, *others], comparison, settler):
            shown = note(comparison, plan) or (
                comparison.interval and interval(comparison.interval)
            )
            also = f", as may {' and '.join(others)}" if others else ""
            return (
                f"{label} may or may not beat {baseline} on {objective} ({shown}){also}; "
                f"stay with {baseline}, though {_SETTLERS[settler]} may settle it."
            )
        case found.Loses(label, Comparison(interval=Interval() as ratio, note=None), saves):
            saved = "cut padding" if saves == "padding" else "used less encoder time"
            whose = f"{label} {saved}, but its" if saves else f"{label}'s"
            margin = f" by {plan.min_gain:.0%}" if ratio.ratio < 1 else ""
            return f"{whose} {objective} is not better{margin} ({interval(ratio)})."
        case found.Loses(label, comparison):
            return f"{label} does not win, as {note(comparison, plan)}."
        case found.Verified(labels, compared, largest):
            under = f"Each request got its own vector under {', '.join(labels)}"
            return f"{under}: {compared:,} compared, largest difference {largest:.2g}."
        case found.Unverified(labels, check):
            return f"Verification failed for {', '.join(labels)}: {evidence(check)}."
        case found.Retrieved(retrieval):
            return _retrieval(retrieval, summary.labels)
        case found.Worse(by_label):
            return _worse(by_label, baseline, objective)
        case found.Incomplete(share):
            return f"Under it, {share:.1%} of requests did not complete."
        case found.Refused(refused, offered):
            return f"The manifest refuses {refused:,} of the {offered:,} requests."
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


def interval(ratio: Interval) -> str:
    if not ratio.bounded:
        rounds = counted(ratio.pairs, "round")
        return f"ratio {ratio.ratio:.2f} from {rounds}, too few for an interval"
    return f"ratio {ratio.ratio:.2f}, 95% interval {bounds(ratio)}"


def bounds(ratio: Interval, around: str = "{}") -> str:
    """Nothing where there are too few rounds."""
    return around.format(f"{ratio.low:,.2f}–{ratio.high:,.2f}") if ratio.bounded else ""


def note(comparison: Comparison, plan: Plan) -> str | None:
    if isinstance(why := comparison.note, Dropped):
        return f"it left {why.challenger:.0%} of requests undone, against {why.baseline:.0%}"
    return why and _NOTES[why].format(Objective.parse(plan.objective).words)


def rollback(summary: Summary) -> str | None:
    """For a review, which alone has checks of the whole."""
    if not summary.shared_checks:
        return None
    plan, triggers = summary.result.plan, ["any vector fails `verify`"]
    if plan.limits is not None:
        triggers.append(f"more than {plan.limits.error_budget:.2%} of requests do not complete")
    for figure, limit_ms in latency_limits(plan.limits).items():
        triggers.append(f"{subject(figure)} exceeds {limit_ms:g} ms")
    return f"Roll back to {configuration(plan.policies[0])} if {', or '.join(triggers)}."


def _fails(failure: found.Fails) -> str:
    return f"{failure.label} fails gate {failure.check.gate} ({evidence(failure.check)})"


def _worse(by_label: dict[str, Comparison], baseline: str, objective: str) -> str:
    named: dict[str, list[str]] = {objective: [], "requests completed": []}
    for label, comparison in by_label.items():
        if comparison.note in (None, "already_zero"):
            times = f" ({comparison.interval.ratio:,.2f} times)" if comparison.interval else ""
            named[objective].append(label + times)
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
