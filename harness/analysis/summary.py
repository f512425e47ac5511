"""All that can be said of a stored result. Every table, chart and document starts here."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.analysis import warnings
from harness.analysis.advice import Advice, advise
from harness.analysis.capacity import decide_capacity
from harness.analysis.comparison import compare, model_error_of
from harness.analysis.gates import Check, policy_checks, shared_checks
from harness.analysis.metrics import Objective
from harness.analysis.remedies import capacity_steps, next_steps
from harness.analysis.ruling import Assessment, Ruling
from harness.analysis.runs import Run, by_load, runs_of, typical_run
from harness.analysis.sweep import decide_sweep
from harness.analysis.verdict import decide, decide_verification
from harness.records.plan import PolicyInfo
from harness.records.result import Result, Scenario


@dataclass(frozen=True)
class Summary:
    result: Result
    contenders: list[Assessment]
    """In the plan's order: the baseline first."""
    shared_checks: list[Check]
    ruling: Ruling
    caveats: list[warnings.Caveat]
    advice: list[Advice]
    next_steps: list[Advice]
    """For each policy that fails, the baseline included."""

    @property
    def verifies(self) -> bool:
        """It judges vectors alone, and no timing."""
        return self.result.kind == "verify"

    @property
    def loads(self) -> dict[int, Scenario]:
        """By their places among the scenarios."""
        return {n: each for n, each in enumerate(self.result.scenarios) if each.role == "load"}

    @property
    def objective(self) -> Objective:
        return Objective.parse(self.result.plan.objective)

    def runs_at(self, scenario: int) -> list[tuple[PolicyInfo, list[Run]]]:
        """Each contender that ran it, with those runs."""
        return [(each.info, runs) for each in self.contenders if (runs := each.runs_at(scenario))]

    @property
    def labels(self) -> list[str]:
        return [contender.info.label for contender in self.contenders]

    @property
    def chosen(self) -> int | None:
        """The place in the plan of the contender that the verdict names."""
        specs = [contender.info.spec for contender in self.contenders]
        return None if self.ruling.policy is None else specs.index(self.ruling.policy)

    @property
    def failed(self) -> bool:
        """An equality check failed, or no policy passed the gates: exit status 1."""
        if self.verifies:
            return any(contender.failures for contender in self.contenders)
        result = self.result
        trials = result.trials + result.real_time_trials
        rows = result.capacity.policies if result.capacity else []
        equal = [trial.equality.passed for trial in trials if trial.equality]
        equal += [found.replayed.vectors_equal for found in result.predictions if found.replayed]
        equal += [point.vectors_equal for row in rows for point in row.points]
        return not all(equal) or self.ruling.decision == "none_passes"


def summarise(result: Result, runs: Sequence[Run] | None = None) -> Summary:
    """`runs` saves assessing the trials again, where the caller already has."""
    plan = result.plan
    runs = runs_of(result, result.trials) if runs is None else runs
    own = [[run for run in runs if run.trial.policy == n] for n in range(len(plan.policies))]
    timed = result.kind not in ("verify", "capacity")
    judged = timed and result.sweep is None
    model_error = model_error_of(result)
    contenders = [
        Assessment(
            info,
            own[number],
            policy_checks(result, number, own[number]),
            compare(plan, own[number], own[0], model_error) if number and judged else None,
        )
        for number, info in enumerate(plan.policies)
    ]
    shared = shared_checks(result, runs)
    if result.capacity is not None:
        ruling = decide_capacity(result, result.capacity)
    elif result.sweep is not None:
        ruling = decide_sweep(result, result.sweep, contenders)
    elif result.kind == "verify":
        ruling = decide_verification(result, contenders)
    else:
        ruling = decide(result, contenders, shared)
    caveats = [
        *warnings.about_inputs(result, runs),
        *(warnings.about_timings(result, runs) if timed else ()),
        *warnings.about_method(result),
    ]
    given = result.verdict
    if given and (given.decision, given.policy) != (ruling.decision, ruling.policy):
        caveats.append(warnings.Overturned(given))
    advice = [advice for contender in contenders if judged for advice in _advice(contender)]
    steps = [step for contender in contenders for step in next_steps(result, contender)]
    steps += capacity_steps(result)
    return Summary(result, contenders, shared, ruling, caveats, advice, steps)


def _advice(contender: Assessment) -> list[Advice]:
    """Each cause once, from the load that comes last among those that show it."""
    runs = [typical_run(runs) for runs in by_load(contender.runs)]
    found = [advice for run in runs for advice in advise(contender.info, run)]
    return list({advice.cause: advice for advice in found}.values())
