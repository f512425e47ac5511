"""From gates and comparisons to one decision, and the finding that it rests on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from harness.analysis.comparison import LEAST_SHARE, Comparison, clearly_holds_more
from harness.analysis.findings import Finding
from harness.analysis.gates import Check, failures
from harness.analysis.metrics import Objective
from harness.analysis.runs import Run, by_load, typical
from harness.records.findings import Decision, Retrieval
from harness.records.plan import PolicyInfo
from harness.records.result import Result

MENTIONED_REFUSALS = 0.05

Plain = Literal[
    "not_all_run", "none_completed", "invalid_baseline", "invalid_replay", "new_vectors"
]
Proof = Literal["gates", "vectors", "nothing"]
"""What a policy that fails no gate has passed. Without limits, nothing judges late requests."""
Settler = Literal["valid_trials", "lower_load", "measurement", "repeats"]


@dataclass(frozen=True)
class Assessment:
    """All that is known of one contender."""

    info: PolicyInfo
    runs: list[Run]
    checks: list[Check]
    comparison: Comparison | None
    """None for the baseline."""

    @property
    def failures(self) -> list[Check]:
        return failures(self.checks)

    @property
    def is_beaten(self) -> bool:
        """More rounds could not make it the winner."""
        lost = self.comparison is not None and self.comparison.standing == "loses"
        return lost or not all(run.vectors_equal for run in self.runs)

    @property
    def vectors_checked(self) -> bool:
        return any(run.vectors_checked for run in self.runs)

    @property
    def timed_runs(self) -> list[Run]:
        return [run for runs in by_load(self.runs) for run in runs]

    @property
    def valid_at_every_load(self) -> bool:
        return all(any(run.valid for run in runs) for runs in by_load(self.runs))

    def runs_at(self, scenario: int) -> list[Run]:
        return [run for run in self.runs if run.trial.scenario == scenario]


@dataclass(frozen=True)
class Ruling:
    """A verdict before it has words."""

    decision: Decision
    chosen: PolicyInfo | None
    reason: Finding | Plain
    remarks: Sequence[Finding | Plain] = ()

    @property
    def policy(self) -> str | None:
        return self.chosen.spec if self.chosen else None


class Fails(Finding, frozen=True):
    label: str
    check: Check
    on_invalid_trials: bool


class Passes(Finding, frozen=True):
    label: str
    proof: Proof
    baseline: Fails | None
    """None where it is the baseline, and had no challenger."""


class Wins(Finding, frozen=True):
    comparison: Comparison


class Undecided(Finding, frozen=True):
    labels: list[str]
    comparison: Comparison
    """The first one's."""
    settled_by: Settler


class Loses(Finding, frozen=True):
    label: str
    comparison: Comparison
    saves: Literal["padding", "encoder-time"] | None
    """The gain that might tempt a reader."""


class Verified(Finding, frozen=True):
    labels: list[str]
    compared: int
    largest_difference: float


class Unverified(Finding, frozen=True):
    labels: list[str]
    first: Check


class Retrieved(Finding, frozen=True):
    retrieval: Retrieval


class Worse(Finding, frozen=True):
    by_label: dict[str, Comparison]


class Incomplete(Finding, frozen=True):
    share: float


class Refused(Finding, frozen=True):
    refused: int
    offered: int


_Decided = tuple[Decision, Assessment | None, Finding | Plain]


def decide(result: Result, contenders: Sequence[Assessment], shared: Sequence[Check]) -> Ruling:
    decision, chosen, reason = (
        _unfinished(contenders)
        or _by_gates(result, contenders, shared)
        or _by_objective(result, contenders)
    )
    remarks = list(_remarks(result, contenders, chosen))
    return Ruling(decision, chosen.info if chosen else None, reason, remarks)


def decide_verification(result: Result, contenders: Sequence[Assessment]) -> Ruling:
    decision, chosen, reason = _unfinished(contenders) or _by_vectors(contenders)
    remarks = [Retrieved(result.retrieval)] if result.retrieval else []
    return Ruling(decision, chosen.info if chosen else None, reason, remarks)


def _unfinished(contenders: Sequence[Assessment]) -> _Decided | None:
    ran = all(contender.timed_runs for contender in contenders)
    return None if ran else ("inconclusive", contenders[0], "not_all_run")


def _remarks(
    result: Result, contenders: Sequence[Assessment], chosen: Assessment | None
) -> Iterator[Finding | Plain]:
    others = [each for each in contenders if each is not chosen]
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
    objective = Objective.parse(result.plan.objective)
    passing = sorted((c for c in challengers if not c.failures), key=lambda c: _score(c, objective))
    if not passing:
        return "none_passes", None, _fails(min(contenders, key=lambda each: len(each.failures)))
    incorrect = any(check.gate != 4 for check in baseline.failures)
    for best in passing:
        if incorrect or clearly_holds_more(result.plan, best.runs, baseline.runs):
            return "adopt", best, _passes(result, best, _fails(baseline))
    return "inconclusive", baseline, _passes(result, passing[0], _fails(baseline))


def _by_objective(result: Result, contenders: Sequence[Assessment]) -> _Decided:
    baseline, *challengers = contenders
    judged = [(c.comparison, c) for c in challengers if c.comparison and not c.failures]
    judged.sort(
        key=lambda pair: (
            pair[0].interval.ratio if pair[0].interval else pair[0].standing != "wins" and math.inf
        )
    )
    for comparison, best in judged:
        if comparison.standing == "wins":
            return "adopt", best, Wins(comparison)
    if undecided := [pair for pair in judged if pair[0].standing == "open"]:
        (comparison, first), labels = undecided[0], [each.info.label for _, each in undecided]
        settler = _would_settle(comparison, (baseline, first), result)
        return "inconclusive", baseline, Undecided(labels, comparison, settler)
    failing = [_fails(each) for each in challengers if each.failures]
    if doubtful := [found for found in failing if found.on_invalid_trials]:
        return "inconclusive", baseline, doubtful[0]
    if result.plan.limits and not baseline.valid_at_every_load:
        return "inconclusive", baseline, "invalid_baseline"
    if judged:
        return "keep", baseline, _loses(*judged[0], baseline, result.plan.min_gain)
    return "keep", baseline, failing[0] if failing else _passes(result, baseline, None)


def _by_vectors(contenders: Sequence[Assessment]) -> _Decided:
    passing = [contender for contender in contenders if not contender.failures]
    checked = [run.trial.equality for c in contenders for run in c.runs if run.trial.equality]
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
    objective = Objective.parse(result.plan.objective)
    if not all(run.valid for contender in pair for run in contender.timed_runs):
        return "valid_trials"  # A warning gives the remedy, which need not be a quieter machine.
    if all(_score(contender, objective) == math.inf for contender in pair):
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


def _passes(result: Result, contender: Assessment, baseline: Fails | None) -> Passes:
    checked: Proof = "vectors" if contender.vectors_checked else "nothing"
    return Passes(contender.info.label, "gates" if result.plan.limits else checked, baseline)


def _fails(contender: Assessment) -> Fails:
    timing_alone = {check.gate for check in contender.failures} == {4}
    doubtful = timing_alone and not contender.valid_at_every_load
    return Fails(contender.info.label, contender.failures[0], doubtful)


def _score(contender: Assessment, objective: Objective) -> float:
    values = [typical(runs, objective.of) for runs in by_load(contender.runs)]
    known = [value for value in values if value is not None]
    return math.prod(max(value, LEAST_SHARE) if objective.is_counted else value for value in known)
