"""Loads that are set from a policy's capacity on this machine."""

from dataclasses import replace

from harness.analysis.runs import assess
from harness.core.errors import InputError
from harness.core.progress import Observer
from harness.core.request import NS_PER_S, Outcome
from harness.execution.workload import TokenisedTrace, Workload, stage, undisturbed
from harness.experiments.experiment import Experiment
from harness.experiments.runners.base import Runner
from harness.records.plan import Conditions, Plan, PolicyInfo
from harness.report.words.warnings import doubt
from harness.workloads.trace import Trace

_SAMPLE = 256
_NOBODY = Observer()
_ATTEMPTS = 2


def capacity_per_s(
    runner: Runner,
    tokenised: TokenisedTrace,
    policy: PolicyInfo,
    conditions: Conditions,
    observer: Observer = _NOBODY,
) -> float:
    """Offered requests a second that `policy` clears when it never runs out of work."""
    requests = tokenised.trace.requests
    admitted = [index for index in range(len(requests)) if index not in tokenised.refusals]
    if not admitted:
        raise InputError(
            f"the manifest refuses every request of trace {tokenised.trace.name}, so it has no "
            "load. Map its lengths with `trace import`."
        )
    # Evenly through the sorted lengths, so that the sample has the trace's mix.
    admitted.sort(key=tokenised.lengths.__getitem__)
    size = min(_SAMPLE, len(admitted))
    chosen = sorted(admitted[int((n + 0.5) * len(admitted) / size)] for n in range(size))
    sample = tuple(
        replace(requests[i], arrival_ns=0, deadline_ns=None, cancel_ns=None) for i in chosen
    )
    workload = stage(runner.admit(Trace(tokenised.trace.name, sample)), undisturbed(conditions))
    plan = Plan(policies=(policy,), conditions=conditions)
    for _ in range(_ATTEMPTS):
        trial = runner.trial(workload, policy, 0, observer.during("finding the capacity"))
        doubts = assess(plan, workload.scenario, trial).doubts
        if not doubts:
            break
    else:
        observer.note(
            f"Warning: {policy.label}'s capacity, and so each load that is set from it, "
            f"is in doubt: {doubt(doubts[0])}."
        )
    completed = max(trial.outcome.count(Outcome.COMPLETED), 1)
    return completed * NS_PER_S / max(trial.end_ns) * len(requests) / len(admitted)


def offered_per_s(arrival_ns: list[int]) -> float:
    return len(arrival_ns) * NS_PER_S / max(arrival_ns[-1] - arrival_ns[0], 1)


def at_own_load(experiment: Experiment, runner: Runner, trace: Trace, load: float) -> Workload:
    """`load` times as fast as the trace says; or, if it names a utilisation, as that comes to."""
    tokenised, conditions = runner.admit(trace), experiment.plan.conditions
    if trace.utilisation is None:
        return stage(tokenised, conditions, load=load)
    utilisation = trace.utilisation * load
    scale = experiment.stored_load(trace.name)
    if scale is None:
        baseline = experiment.plan.policies[0]
        capacity = capacity_per_s(runner, tokenised, baseline, conditions, experiment.observer)
        scale = utilisation * capacity / offered_per_s(trace.arrival_ns)
        experiment.observer.note(
            f"{baseline.label} clears {capacity:,.0f} requests a second here, and {trace.name} "
            f"is set to {utilisation:.0%} of that."
        )
    return stage(tokenised, conditions, load=scale, utilisation=utilisation)
