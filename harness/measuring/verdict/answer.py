"""The verdict in words: what to run, why, how sure that is, its cost, and what to do next.

Each sentence names its policy, and stands by itself.
"""

import math
import shlex
from collections.abc import Iterator

from harness.measuring.given_options import repeat_command, taken_by
from harness.measuring.metrics.objective import LOST, Objective, latency_limits
from harness.measuring.metrics.runs import by_load, cpus, lost_share, trusted, typical, worst
from harness.measuring.records.result import Verdict
from harness.measuring.verdict.advice import advice, next_steps
from harness.measuring.verdict.comparison import EXTRA_LOSS, Comparison, bounds, times
from harness.measuring.verdict.gates import Check, at_load, failures
from harness.measuring.verdict.ranking import Assessment, score, separate
from harness.measuring.verdict.summary import Advice, Summary
from harness.report.page import Block, Fields, Sentence
from harness.report.text import joined, percent
from harness.system.messages import counted

NOTABLE = 1.2
"""A figure counts as a cost once it is this many times the baseline's."""
NOTHING_TO_RUN = "Nothing"
_OPENINGS = {
    "adopt": "Adopt {}.",
    "keep": "Keep {}.",
    "inconclusive": "Inconclusive: run {} for now.",
}


def fields(summary: Summary) -> Fields:
    explain = next((t.explain for t in reversed(summary.tools) if t.explain), usual_fields)
    told = explain(summary)
    for tool in summary.tools:
        told = tool.amend(summary, told)
    return told


def verdict(summary: Summary) -> Verdict:
    """The one place that makes a verdict, so that its sentence cannot say another thing."""
    answer, told = summary.answer, fields(summary)
    opening = "No policy passes." if answer.decision == "none_passes" else "Inconclusive."
    if answer.chosen:
        opening = _OPENINGS[answer.decision].format(answer.chosen.label)
    parts = [told.why] if summary.verifies else [opening, told.why, told.how_sure, told.cost]
    if summary.result.basis == "predicted":
        parts.insert(0, "Predicted, not measured.")
    if engine := summary.result.engine_of(summary.chosen or 0):
        parts.append(f"Engine: {engine}.")
    return Verdict(answer.decision, answer.policy, " ".join(parts))


def usual_fields(summary: Summary) -> Fields:
    answer, result = summary.answer, summary.result
    if not all(each.timed_runs for each in summary.contenders):
        return unfinished_fields(summary)
    if (chosen := answer.chosen) is None:
        return _none_passes(summary)
    baseline, (best, *rest) = summary.contenders[0], answer.ranking
    why = under(summary, chosen, summary.objective)
    sure = f"{chosen.name} was the only policy, so nothing was compared."
    if rival := answer.challenger if chosen is baseline else baseline:
        lead = answer.lead or separate(result, baseline, rival)
        pair = (answer.challenger or rival, baseline) if answer.lead else (baseline, rival)
        if defect := _defect(rival):
            why += f" Under {rival.name}, {defect.finding}."
        elif all(score(lead.figure, each.runs) == math.inf for each in pair):
            why = f"Under both {chosen.name} and {rival.name}, {lead.figure.statement(math.inf)}."
        else:
            one = lead.rounds and len(lead.values) < len(summary.loads)
            load = lead.rounds[0][0][0].trial.scenario if one else None
            why = " ".join(under(summary, each, lead.figure, load) for each in (chosen, rival))
            if chosen is baseline and answer.decision == "inconclusive":
                why += f" {baseline.name} is the baseline, and stays until a gain is proven."
        sure = _certainty(lead, *pair, _caution(summary))
        if {best, rest[0]} != set(pair) and not _defect(rest[0]):
            sure += f" {_certainty(separate(result, best, rest[0]), best, rest[0])}"
    return Fields(what_to_run(summary), why, sure, cost_of(summary, chosen), _next(summary, chosen))


def what_to_run(summary: Summary) -> str:
    if (chosen := summary.answer.chosen) is None:
        return NOTHING_TO_RUN
    engine = summary.result.engine_of(chosen.number)
    predicted = " (predicted, not measured)" if summary.result.basis == "predicted" else ""
    unproven = ", for now" if summary.answer.decision == "inconclusive" else ""
    return f"{chosen.label}{f', on {engine}' if engine else ''}{unproven}{predicted}"


def unfinished_fields(summary: Summary) -> Fields:
    result = summary.result
    again = repeat_command(result)
    if "resume" in taken_by(result.kind) and summary.folder:
        again = shlex.join(["batch-budget", result.kind, "--resume", "--out", str(summary.folder)])
    why, sure = "Not every policy has run yet.", "Nothing is proven until they all have."
    return Fields(what_to_run(summary), why, sure, "The cost is not known yet.", again)


def under(summary: Summary, each: Assessment, figure: Objective, load: int | None = None) -> str:
    """A sentence with a contender's figure, at one load or else over them all."""
    runs, where = each.timed_runs if load is None else each.runs_at(load), ""
    value = lost_share(trusted(runs)) if figure == LOST else score(figure, runs)
    if (loads := len(summary.loads)) > 1:
        overall = " at some load" if value == math.inf else f" averaged over {loads} loads"
        where = overall if load is None else at_load(summary.loads[load])
    # A mean over loads says nothing of a limit, which holds at each of them.
    limits = latency_limits(summary.result.plan.limits if len(by_load(runs)) == 1 else None)
    if not any(run.metrics.counted for run in runs):
        return f"Under {each.name}, every request is refused or cancelled."
    return f"Under {each.name}, {figure.statement(value, where, limits.get(figure))}."


def cost_of(summary: Summary, chosen: Assessment) -> str:
    """What gets worse under it than under the baseline, and how its worst request fares."""
    result, baseline = summary.result, summary.contenders[0]
    largest: dict[str | None, str] = {}
    for figure, old, new in sorted(_rises(chosen, baseline), key=lambda rise: rise[1] / rise[2]):
        rise = f"the {figure.words} rises from {figure.amount(old)} to {figure.amount(new)}"
        largest.setdefault(figure.class_name, rise)
    told = list(largest.values())[:2]
    if (ours := cpus(result.plan, chosen.number)) > (theirs := cpus(result.plan, 0)):
        told.append(f"a replica takes {ours} CPUs instead of {theirs}")
    if len({result.provenance_of(n).manifest_digest for n in (0, chosen.number)}) > 1:
        told.append("the vectors change, since it has another manifest")
    level = f"no class is {NOTABLE - 1:.0%} slower than under {baseline.name}"
    first = f"Under {chosen.name}, {joined(told or [level])}."
    if chosen is baseline:
        first = f"Nothing changes, since {chosen.name} is the baseline."
    if chosen.lost:
        lost = f"Under {chosen.name}, {LOST.amount(chosen.lost)} of the requests are lost."
        return f"{first} {lost}" if told else lost
    slowest = Objective("max")
    if not (ms := worst(chosen.runs, slowest.of)):
        return first
    return f"{first} The slowest request under {chosen.name} takes {slowest.amount(ms)}."


def command_to_use(summary: Summary) -> str:
    """What to do with an answer that stands: measure a prediction, or serve a measurement."""
    result = summary.result
    if result.basis == "predicted":
        return repeat_command(result, "run")
    if result.engine_of(summary.chosen or 0) is None:
        return f"Send your traffic to {summary.answer.policy}."
    return f"batch-budget serve --from {shlex.quote(str(summary.folder or 'RESULT'))}"


def other_traffic(summary: Summary) -> Iterator[Block]:
    """Whether the gain that decided would hold on other traffic."""
    lead, who = summary.answer.lead, summary.answer.challenger
    if not (lead and who and lead.standing == "wins" and (traffic := lead.traffic_interval)):
        return
    ratio = f"{bounds(traffic) or 'anything'} times that of {summary.contenders[0].name}"
    told = f"On other traffic like this, the {lead.figure.words} of {who.name} may be {ratio}."
    if lead.may_be_luck and not isinstance(lead.resampled, str):
        needed = lead.resampled.requests_to_settle(traffic.ratio)
        told += " So the gain is shown for this trace alone"
        told += f"; about {needed:,} requests would settle it." if needed else "."
    yield Sentence(told, "note")


def _rises(ours: Assessment, theirs: Assessment) -> Iterator[tuple[Objective, float, float]]:
    for runs in by_load(ours.runs):
        figures = [Objective(s, name) for name in runs[0].metrics.classes for s in ("p50", "p95")]
        for figure in (*figures, Objective("encoder-time"), Objective("peak-rss")):
            old = typical(theirs.runs_at(runs[0].trial.scenario), figure.of)
            if old and (new := typical(runs, figure.of)) and NOTABLE <= new / old < math.inf:
                yield figure, old, new


def _none_passes(summary: Summary) -> Fields:
    best, step = summary.answer.ranking[0], repeat_command(summary.result)
    rounds = counted(len({run.trial.round for run in best.runs}), "round")
    sure = f"That is from {rounds} of {best.name}."
    if not best.valid_at_every_load:
        sure = f"{best.name} has a load with no valid trial, so the machine may be to blame."
    if shared := failures(summary.shared_checks):
        why = f"The gate of {shared[0].name} fails for every policy: {shared[0].finding}."
    else:
        why = f"Every policy fails a gate. Under {best.name}, the best of them, "
        why += f"{best.failures[0].finding}."
        step = _change_for(best, next_steps(summary))
    return Fields(NOTHING_TO_RUN, why, sure, "Any of these policies would fail a gate.", step)


def _change_for(each: Assessment, steps: list[Advice]) -> str:
    step = next(step for step in steps if step.policy == each.label)
    return f"Under {each.name}, {step.mechanism}. For {each.name}, {step.change}."


def _defect(each: Assessment) -> Check | None:
    """A failure that no figure shows, such as a wrong vector."""
    return next((check for check in each.failures if check.figure is None), None)


def _caution(summary: Summary) -> str:
    """Why a challenger that looks better is not, or not yet, shown to be."""
    answer, lead = summary.answer, summary.answer.lead
    if answer.decision == "inconclusive":
        return ", so that is inconclusive"
    if lead is None or lead.shown is None or lead.shown.ratio >= 1:
        return ""
    if lead.standing == "wins" and (answer.decision != "adopt" or lead.may_be_luck):
        return ", which may hold for this trace alone"
    needed = f", short of the {summary.result.plan.min_gain:.0%} that a change needs"
    return "" if answer.decision == "adopt" else needed


def _certainty(found: Comparison, a: Assessment, b: Assessment, caution: str = "") -> str:
    """One sentence on how `a` did against `b`, round by round."""
    ratio, rounds = found.shown, len(found.rounds)
    if defect := _defect(b):
        return f"{b.name} fails the check of {defect.name}, and once is enough to rule it out."
    if not rounds:
        return f"No round is valid for both {a.name} and {b.name}{caution}."
    way, count = "lower", found.rounds_lower
    higher = sum(sum(own) > 0 for own in found.logs)
    if not count + higher:
        return f"The {found.figure.words} does not tell {a.name} from {b.name}{caution}."
    if ratio.ratio > 1 if ratio else higher > count:
        way, count = "higher", higher
    told = f"The {found.figure.words} was {way} under {a.name} than under {b.name} in "
    told += f"{count} of {counted(rounds, 'round')}"
    if ratio is None or found.note or not all(map(all, found.values)):
        return f"{told}{caution}."
    if not ratio.bounded and found.standing == "wins" and found.finite_logs:
        return f"{told}, each time by {percent(1 - math.exp(max(found.finite_logs)), 0)} or more."
    if not ratio.bounded:
        return f"{told}, too few for an interval{caution}."
    near, far = sorted(r if way == "higher" else 1 / r for r in (ratio.low, ratio.high))
    if near >= 2:
        ends = [f"{end:,.{1 if near < 10 else 0}f}" for end in (near, far)]
        gap = f"by {' to '.join(dict.fromkeys(ends))} times"
    elif near > 1 and far < 10:
        gaps = sorted(abs(1 - end) for end in (ratio.low, ratio.high))
        ends = [percent(each, 0 if each >= 0.01 else 1) for each in gaps]
        gap = f"by {' to '.join(dict.fromkeys(ends))}"
    else:
        gap = f"with a ratio of {times(ratio.low)} to {times(ratio.high)}"
    return f"{told}, {gap} (95% interval){caution}."


def _next(summary: Summary, chosen: Assessment) -> str:
    result, answer, lead = summary.result, summary.answer, summary.answer.lead
    if result.plan.limits is None and chosen.lost > EXTRA_LOSS:
        return _change_for(chosen, advice(summary))
    if answer.decision != "inconclusive" or result.basis == "predicted":
        return command_to_use(summary)
    if not all(run.valid for each in summary.contenders for run in each.timed_runs):
        return "Remove the cause of the invalid trials, and repeat the command."
    if lead and (rounds := lead.rounds_to_settle(anytime=False)):
        more = ["--repeats", str(rounds)]
        return repeat_command(result, without=["repeats", "budget_s"], more=more)
    return command_to_use(summary)
