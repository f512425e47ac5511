"""Runs a plan's trials in seeded rounds, saves as it goes, and knows when to stop."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count

from harness.measuring.metrics.runs import Run, runs_of
from harness.measuring.records.result import Result
from harness.measuring.trials.runner import Runner
from harness.measuring.trials.workload import Workload
from harness.measuring.verdict.answer import verdict
from harness.measuring.verdict.comparison import Comparison, compare, model_error_of
from harness.measuring.verdict.ranking import Assessment
from harness.measuring.verdict.summary import Summary, summarise
from harness.system.messages import Observer, counted, duration, flag_values

_LEAST_ROUNDS = 3
_ROUNDS_ALONE = 5
"""With no challenger there is no verdict to wait for, but a later `compare` needs rounds."""
_MOST_ROUNDS = 200
_OVERTIME = 1.5
_FAR_BEHIND = 1.25
_TRUSTED = 0.9
"""A group of trials counts as at most this far done until it has ended."""

Slot = tuple[int, int]
"""A scenario and a policy."""


def conclude(
    result: Result, save: Callable[[Result], None], runs: list[Run] | None = None
) -> Summary:
    result.finished = True
    summary = summarise(result, runs)
    result.verdict = verdict(summary)
    save(result)
    return summary


def _could_win(challenger: Assessment, summary: Summary) -> bool:
    """Tell whether more rounds might show that this is the one to adopt.

    It must beat the leader. That is the best, unless the baseline is shown to be about as good.
    While the leader is unsound, even a slower challenger may be the one.
    """
    result, baseline, best = summary.result, summary.contenders[0], summary.answer.ranking[0]
    leader = baseline if baseline.faults == best.faults and _loses(best.comparison) else best
    if challenger.has_wrong_vectors:
        return False
    if challenger is leader or leader.failures:
        return True
    if baseline.faults == best.faults and _loses(challenger.comparison):
        return False
    versus = partial(compare, result.plan, model_error=model_error_of(result))
    if leader is not baseline and _is_far_ahead(versus(leader.runs, challenger.runs)):
        return False
    return not _loses(versus(challenger.runs, leader.runs))


def _is_far_ahead(found: Comparison) -> bool:
    """Among challengers no proof is needed: one that is left behind can cause no false winner."""
    ahead = [log <= -math.log(_FAR_BEHIND) for log in found.finite_logs]
    return bool(ahead) and all(ahead) and not found.note and not found.may_be_luck


def _loses(found: Comparison | None) -> bool:
    """Requests that were lost in one round alone may have met a stall of the machine."""
    return bool(found and found.standing == "loses" and (found.rounds[1:] or not found.note))


class Rounds:
    """Adds the trials that `result` lacks."""

    def __init__(
        self,
        result: Result,
        workloads: Sequence[Workload],
        runner: Runner,
        save: Callable[[Result], None],
        observer: Observer,
    ) -> None:
        self._result, self._plan, self._workloads = result, result.plan, workloads
        self._runner, self._save, self._observer = runner, save, observer
        self._everyone = list(range(len(result.plan.policies)))
        self._seconds = {
            (scenario, policy): runner.rehearse(workloads[scenario], result.plan.policies[policy])
            for scenario, policy in self._slots(0, self._everyone)
        }
        self._seconds |= {(trial.scenario, trial.policy): trial.wall_s for trial in result.trials}
        self._done = {(trial.round, trial.scenario, trial.policy) for trial in result.trials}
        self._runs = runs_of(result, result.trials)
        self._shown = 0.0

    def run(self) -> Summary:
        result = self._result
        if result.basis == "measured":
            self._observer.note(self._announcement())
            self._save(result)
        for round_ in count():
            if not (policies := self._contenders(round_)):
                break
            left = [s for s in self._slots(round_, policies) if (round_, *s) not in self._done]
            for scenario in dict.fromkeys(scenario for scenario, _ in left):
                for group in self._groups([p for s, p in left if s == scenario]):
                    self._run_group(round_, scenario, group)
        return conclude(result, self._save, self._runs)

    def _contenders(self, round_: int) -> list[int]:
        """Who takes part in this round: nobody, once the plan is carried out."""
        plan = self._plan
        if plan.repeats is not None or not round_:
            return self._everyone if round_ < (plan.repeats or 1) else []
        summary = summarise(self._result, [run for run in self._runs if run.trial.round < round_])
        challengers = summary.contenders[1:]
        unsettled = [each.number for each in challengers if _could_win(each, summary)]
        clear = summary.answer.decision != "inconclusive"
        # The verdict sets the best beside the baseline, and beside the next best.
        paired = {0, *(each.number for each in summary.answer.ranking[:2])}
        policies = sorted({*paired, *unsettled}) if unsettled or clear else self._everyone
        if any(done[0] == round_ for done in self._done):
            return policies  # A resumed run finishes the round that it was in.
        least = (_LEAST_ROUNDS if unsettled else 2) if challengers else _ROUNDS_ALONE
        needed_s = sum(self._seconds[slot] for slot in self._slots(round_, policies))
        if (clear and round_ >= least) or round_ >= _MOST_ROUNDS:
            return []
        if round_ < plan.least_rounds or needed_s <= plan.budget_s - self._spent_s():
            return policies
        return self._nearly_settled(summary, round_)

    def _nearly_settled(self, summary: Summary, round_: int) -> list[int]:
        """The baseline and the leader, if a little more than the default budget would settle it."""
        plan, lead = self._plan, summary.answer.lead
        if plan.least_rounds == 1 or flag_values(self._result.command, "--budget-s"):
            return []
        if lead is None or not lead.rounds or lead.rounds_lower < len(lead.rounds):
            return []
        pair = [0, lead.rounds[0][0][0].trial.policy]
        more = (lead.rounds_to_settle(anytime=True) or _MOST_ROUNDS) - len(lead.rounds)
        more_s = more * sum(self._seconds[slot] for slot in self._slots(round_, pair))
        soon = round_ + more <= 2 * plan.least_rounds
        return pair if soon or self._spent_s() + more_s <= _OVERTIME * plan.budget_s else []

    def _slots(self, round_: int, policies: list[int]) -> Iterator[Slot]:
        """A round's trials. Checks run in the first round alone."""
        for number, scenario in enumerate(self._result.scenarios):
            if scenario.role == "load" or (scenario.role == "check" and round_ == 0):
                order = [policy for policy in policies if policy in (scenario.policies or policies)]
                random.Random(f"{self._plan.seed} {round_} {number}").shuffle(order)
                yield from ((number, policy) for policy in order)

    def _groups(self, policies: list[int]) -> list[list[int]]:
        """Those that run together. In turns, a challenger meets the baseline of its own group."""
        room = self._runner.room(self._plan)
        if not self._runner.interleave:
            return [policies[start : start + room] for start in range(0, len(policies), room)]
        if len(policies if 0 in policies else self._everyone) <= room:
            return [policies]
        others, size = [policy for policy in policies if policy], max(room - 1, 1)
        return [[0, *others[start : start + size]] for start in range(0, len(others), size)]

    def _run_group(self, round_: int, scenario: int, policies: list[int]) -> None:
        result, plan, runner = self._result, self._plan, self._runner
        started_s, before_s = time.monotonic(), self._spent_s()
        expected_s = sum(self._seconds[scenario, policy] for policy in policies)
        total_s = max(before_s + max(self._left_s(), expected_s), 1e-9)

        def tick(awaited: str = "", share: float | None = None, /) -> None:
            if share is None:
                share = min((time.monotonic() - started_s) / max(expected_s, 1e-9), 1)
            done_s = before_s + share * _TRUSTED * expected_s
            self._shown = max(self._shown, done_s / total_s)
            self._observer.advance(self._shown, 1, f"round {round_ + 1}: {awaited}" * bool(awaited))

        entries = [(self._workloads[scenario], plan.policies[policy]) for policy in policies]
        trials = runner.together(entries, plan.seed * 1000 + round_, tick)
        group = (runner.interleave and 0 in policies) * sum(
            (t.round, t.scenario, t.policy) == (round_, scenario, 0) for t in result.trials
        )
        each_s = (time.monotonic() - started_s) / len(trials)
        for policy, trial in zip(policies, trials, strict=True):
            trial.scenario, trial.policy, trial.round, trial.group = scenario, policy, round_, group
            trial.wall_s = self._seconds[scenario, policy] = each_s
            self._done.add((round_, scenario, policy))
        result.trials += trials
        if result.basis == "measured":
            self._save(result)
        self._runs += runs_of(result, trials)
        tick()

    def _spent_s(self) -> float:
        return sum(trial.wall_s for trial in self._result.trials)

    def _left(self, rounds: int) -> list[Slot]:
        wanted = [(n, slot) for n in range(rounds) for slot in self._slots(n, self._everyone)]
        return [slot for n, slot in wanted if (n, *slot) not in self._done]

    def _left_s(self) -> float:
        plan = self._plan
        sure_s = sum(self._seconds[slot] for slot in self._left(plan.repeats or plan.least_rounds))
        return sure_s if plan.repeats else max(plan.budget_s - self._spent_s(), sure_s)

    def _announcement(self) -> str:
        left_s = self._left_s()
        hint = " `simulate` predicts it in seconds." if left_s > 1800 else ""
        if self._plan.repeats is None:
            return (
                f"Running rounds until the verdict is clear: up to about {duration(left_s)}.{hint}"
            )
        left = self._left(self._plan.repeats)
        checks = sum(self._result.scenarios[scenario].role == "check" for scenario, _ in left)
        among = f", {checks} of them untimed" if checks else ""
        return f"{counted(len(left), 'trial')} to run{among}: about {duration(left_s)}.{hint}"
