"""Ranking the contenders by one rule, and deciding which to run.

The rule is: right vectors, then the gates and limits, then the share of requests completed, then
the objective. The baseline has one privilege. If it is as sound as the best, it stays until another
is shown to be better.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, cmp_to_key
from typing import Any

from msgspec import structs

from harness.measuring.metrics.objective import LOST, Objective
from harness.measuring.metrics.runs import Run, by_load, lost_share, trusted, typical
from harness.measuring.records.result import Decision, PolicyInfo, Result
from harness.measuring.verdict.comparison import Comparison, compare, for_a_ratio, model_error_of
from harness.measuring.verdict.gates import MAPPING, TOLERANCE, Check, failures

_LOOKS = 5
"""A missed limit or a loss is compared because it was seen, so it needs stronger proof."""
_TIE_BREAKS = [Objective(name) for name in ("p95", "p50", "max", "encoder-time", "padding")]


@dataclass(frozen=True, eq=False)
class Assessment:
    """All that is known of one contender."""

    number: int
    """Its place in the plan. The baseline's is 0."""
    info: PolicyInfo
    name: str
    """What a sentence calls it: its label, without long settings that tell it from no other."""
    runs: list[Run]
    checks: list[Check]
    comparison: Comparison | None
    """With the baseline, on the objective."""

    @property
    def label(self) -> str:
        return self.info.label

    @property
    def failures(self) -> list[Check]:
        return failures(self.checks)

    @property
    def has_wrong_vectors(self) -> bool:
        return any(check.name in (MAPPING, TOLERANCE) for check in self.failures)

    @cached_property
    def lost(self) -> float:
        """The share of requests that did not complete, over all its loads."""
        return lost_share([run for runs in by_load(self.runs) for run in trusted(runs)])

    @property
    def faults(self) -> tuple[bool, bool, bool, float]:
        """What counts before the objective, in the order of the rule. Lower is better."""
        return self.has_wrong_vectors, not self.timed_runs, bool(self.failures), self.lost

    @property
    def timed_runs(self) -> list[Run]:
        return [run for runs in by_load(self.runs) for run in runs]

    @property
    def valid_at_every_load(self) -> bool:
        return all(any(run.valid for run in runs) for runs in by_load(self.runs))

    def runs_at(self, scenario: int) -> list[Run]:
        return [run for run in self.runs if run.trial.scenario == scenario]


@dataclass(frozen=True)
class Answer:
    """The verdict, before it has words."""

    decision: Decision
    ranking: list[Assessment]
    """The best first."""
    chosen: Assessment | None
    """The one to run. None if none passes."""
    challenger: Assessment | None = None
    """The one that replaces the baseline, or comes nearest to it."""
    lead: Comparison | None = None
    """That one against the baseline, on the figure that decides."""

    @property
    def policy(self) -> str | None:
        return self.chosen.info.spec if self.chosen else None


def score(figure: Objective, runs: Sequence[Run]) -> float:
    """The median run's figure; over several loads, the geometric mean of those."""
    found = [value for own in by_load(runs) if (value := typical(own, figure.of)) is not None]
    if len(found) < 2:
        return found[0] if found else math.inf
    return float(math.prod(for_a_ratio(figure, value) for value in found) ** (1 / len(found)))


def rank(result: Result, contenders: Sequence[Assessment]) -> list[Assessment]:
    """The best first, whatever their order in the plan."""
    figures = [Objective.parse(result.plan.objective), *_TIE_BREAKS]

    def key(each: Assessment, rounds: float = math.inf) -> tuple[Any, ...]:
        runs = [run for run in each.timed_runs if run.trial.round <= rounds]
        return *each.faults, *(score(figure, runs) for figure in figures)

    def order(a: Assessment, b: Assessment) -> int:
        """On the rounds that both ran, since the machine's speed drifts."""
        rounds = min(max((run.trial.round for run in each.runs), default=0) for each in (a, b))
        ours, theirs = key(a, rounds), key(b, rounds)
        return (ours > theirs) - (ours < theirs)

    return sorted(sorted(contenders, key=key), key=cmp_to_key(order))


def decide(result: Result, contenders: Sequence[Assessment], beyond_luck: bool = False) -> Answer:
    """With `beyond_luck`, a sound baseline yields only to a gain that other traffic would show."""
    ranking, baseline = rank(result, contenders), contenders[0]
    best = ranking[0]
    if not all(each.timed_runs for each in contenders):
        chosen = baseline if baseline.faults == best.faults else best
        return Answer("inconclusive", ranking, None if chosen.failures else chosen)
    if best.failures:
        return Answer("none_passes", ranking, None)
    if baseline.faults > best.faults:
        lead = separate(result, best, baseline)
        shown = lead.standing == "wins" or any(check.gate < 4 for check in baseline.failures)
        return Answer("adopt" if shown else "inconclusive", ranking, best, best, lead)
    peers = {each: c for each in ranking if each.faults == best.faults and (c := each.comparison)}
    winners = [
        each
        for each, found in peers.items()
        if found.standing == "wins" and not (beyond_luck and found.may_be_luck)
    ]
    if winners and best is not baseline:
        decision: Decision = "adopt" if best in winners else "inconclusive"
        return Answer(decision, ranking, best, best, peers[best])
    unsettled = winners or [each for each, found in peers.items() if found.standing == "open"]
    judged_by_time = [each for each in contenders if result.plan.limits or each.comparison]
    trusted_enough = all(e.valid_at_every_load or e.has_wrong_vectors for e in judged_by_time)
    decision = "keep" if trusted_enough and not unsettled and best.lost < 1 else "inconclusive"
    nearest = next((each for each in (*unsettled, *ranking) if each is not baseline), None)
    return Answer(decision, ranking, baseline, nearest, peers.get(nearest) if nearest else None)


def separate(result: Result, better: Assessment, worse: Assessment) -> Comparison:
    """Compare two contenders on the first figure by which the ranking tells them apart.

    Where a limit sits at their common value, one of two equal policies misses it by chance. So a
    missed limit, too, must be shown by the rounds.
    """
    plan, error = result.plan, model_error_of(result)
    if better.faults == worse.faults:
        return compare(plan, better.runs, worse.runs, error)
    any_gain, found = structs.replace(plan, min_gain=0.0), []
    for check in sorted(worse.failures, key=lambda check: -check.gate):
        load = check.run.trial.scenario if check.run and check.gate == 4 else None
        ours, theirs = (e.runs if load is None else e.runs_at(load) for e in (better, worse))
        found.append(compare(any_gain, ours, theirs, error, check.figure, _LOOKS))
    found = found or [compare(plan, better.runs, worse.runs, error, LOST, _LOOKS)]
    return min(found, key=lambda each: each.standing != "wins")
