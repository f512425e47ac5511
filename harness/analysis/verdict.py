"""From gates and comparisons to one decision, and the sentence that defends it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from harness.analysis.comparison import Comparison
from harness.analysis.gates import Check, describe_settings
from harness.analysis.objective import Objective
from harness.analysis.runs import Run, by_load, typical
from harness.analysis.statistics import Interval
from harness.records.plan import PolicyInfo
from harness.records.result import Result

Decision = Literal["adopt", "keep", "inconclusive", "none_passes"]


@dataclass(frozen=True)
class Contender:
    """All that is known of one policy."""

    info: PolicyInfo
    runs: list[Run]
    checks: list[Check]
    comparison: Comparison | None
    """None for the baseline."""

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.status == "fail"]

    @property
    def timed_runs(self) -> list[Run]:
        return [run for runs in by_load(self.runs) for run in runs]


@dataclass(frozen=True)
class Verdict:
    decision: Decision
    policy: str | None
    """What to run now: the winner, or else the baseline. None if no policy passes."""
    sentence: str


def decide(result: Result, contenders: Sequence[Contender], shared: Sequence[Check]) -> Verdict:
    decision, chosen, sentence = _decide(result, contenders, shared)
    if result.kind == "verify":
        sentence = _verification(contenders)
    if result.basis == "predicted":
        sentence = f"Predicted, not measured. {sentence}"
    return Verdict(decision, chosen.info.spec if chosen else None, sentence)


def rollback_criterion(result: Result) -> str:
    limits, baseline = result.plan.limits, result.plan.policies[0]
    triggers = ["any vector fails `verify`"]
    if limits is not None:
        triggers.append(f"more than {limits.error_budget:.2%} of requests do not complete")
        triggers += [
            f"class {name}'s {statistic} exceeds {limit_ms:g} ms"
            for name, wanted in limits.classes.items()
            for statistic, limit_ms in wanted.given().items()
        ]
    return f"Roll back to {describe_settings(baseline)} if {', or '.join(triggers)}."


def describe_interval(interval: Interval) -> str:
    if not interval.bounded:
        rounds = "one round" if interval.pairs == 1 else f"{interval.pairs} rounds"
        return f"ratio {interval.ratio:.2f} from {rounds}, too few for an interval"
    return f"ratio {interval.ratio:.2f}, 95% interval {interval.low:.2f}–{interval.high:.2f}"


def _decide(
    result: Result, contenders: Sequence[Contender], shared: Sequence[Check]
) -> tuple[Decision, Contender | None, str]:
    objective = Objective.parse(result.plan.objective)
    baseline, *challengers = contenders
    name = baseline.info.label
    if not all(contender.timed_runs for contender in contenders):
        return "inconclusive", baseline, "Inconclusive: not every policy has run yet."
    if not any(run.metrics.counted for run in baseline.timed_runs):
        return "inconclusive", baseline, "Inconclusive: every request was refused or cancelled."
    if broken := [check for check in shared if check.status == "fail"]:
        return "none_passes", None, f"No policy passes gate {broken[0].gate}: {broken[0].evidence}."

    passing = [challenger for challenger in challengers if not challenger.failures]
    if baseline.failures and not passing:
        nearest = min(contenders, key=lambda contender: len(contender.failures))
        doubt = "" if _has_valid_runs(nearest) else " No trial of it was valid."
        return "none_passes", None, f"No policy passes the gates: {_fails(nearest)}.{doubt}"
    if baseline.failures:
        best = min(passing, key=lambda contender: _score(contender, objective))
        by_timing = all(check.gate == 4 for check in baseline.failures)
        if by_timing and not _has_valid_runs(baseline):
            doubt = f"{_fails(baseline)}, but none of its trials was valid"
            return "inconclusive", baseline, f"Inconclusive: {doubt}; run again."
        reason = f"it passes the gates, and {_fails(baseline)}"
        return "adopt", best, f"Adopt {best.info.label}: {reason}."

    judged = [(c.comparison, c) for c in passing if c.comparison is not None]
    if winners := [(v.interval, c) for v, c in judged if v.standing == "wins" and v.interval]:
        interval, best = min(winners, key=lambda pair: pair[0].ratio)
        return (
            "adopt",
            best,
            f"Adopt {best.info.label}: its {objective.words} is {1 - interval.ratio:.0%} lower "
            f"than {name}'s ({describe_interval(interval)}).",
        )
    judged.sort(key=lambda pair: _score(pair[1], objective))
    for comparison, challenger in judged:
        if comparison.standing == "open":
            evidence = comparison.note or (
                comparison.interval and describe_interval(comparison.interval)
            )
            remedy = "more --repeats may" if comparison.interval else "another run may"
            return (
                "inconclusive",
                baseline,
                f"Inconclusive: {challenger.info.label} may or may not beat {name} on "
                f"{objective.words} ({evidence}); stay with {name}, though {remedy} settle it.",
            )
    if judged:
        return "keep", baseline, f"Keep {name}: {_loses(*judged[0], baseline, result)}."
    if challengers:
        return "keep", baseline, f"Keep {name}: {_fails(challengers[0])}."
    return "keep", baseline, f"Keep {name}: it passes the gates, and had no challenger."


def _loses(comparison: Comparison, loser: Contender, baseline: Contender, result: Result) -> str:
    label = loser.info.label
    if comparison.note or comparison.interval is None:
        return f"{label} does not win, as {comparison.note}"
    # Name the gain that might tempt a reader, before saying why it does not count.
    busy = [typical(c.timed_runs, lambda metrics: metrics.busy_ms) for c in (loser, baseline)]
    pad = [typical(c.timed_runs, lambda metrics: metrics.padding_share) for c in (loser, baseline)]
    subject = f"{label}'s"
    if pad[0] is not None and pad[1] is not None and pad[0] < pad[1] - 0.01:
        subject = f"{label} cut padding, but its"
    elif busy[0] and busy[1] and busy[0] < (1 - result.plan.min_gain) * busy[1]:
        subject = f"{label} used less encoder time, but its"
    margin = f" by {result.plan.min_gain:.0%}" if comparison.interval.ratio < 1 else ""
    words = Objective.parse(result.plan.objective).words
    return f"{subject} {words} is not better{margin} ({describe_interval(comparison.interval)})"


def _fails(contender: Contender) -> str:
    first = contender.failures[0]
    return f"{contender.info.label} fails gate {first.gate} ({first.evidence})"


def _has_valid_runs(contender: Contender) -> bool:
    return any(run.valid for run in contender.timed_runs)


def _score(contender: Contender, objective: Objective) -> float:
    values = [typical(runs, objective.of) for runs in by_load(contender.runs)]
    return math.prod(value for value in values if value)


def _verification(contenders: Sequence[Contender]) -> str:
    if failing := [contender for contender in contenders if contender.failures]:
        names = ", ".join(contender.info.label for contender in failing)
        return f"Verification failed for {names}: {failing[0].failures[0].evidence}."
    checked = [run.trial.equality for c in contenders for run in c.runs if run.trial.equality]
    if not any(equality.compared for equality in checked):
        return "Nothing was verified: no request got a vector."
    return (
        f"Each request got its own vector under {', '.join(c.info.label for c in contenders)}: "
        f"{sum(equality.compared for equality in checked):,} compared, largest difference "
        f"{max(equality.max_abs_diff or 0 for equality in checked):.2g}."
    )
