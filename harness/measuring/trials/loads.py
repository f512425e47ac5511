"""Setting a load from a policy's capacity, and searching for the highest load that holds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from harness.measuring.metrics.runs import assess, describe_invalid
from harness.measuring.records.result import Plan, PolicyInfo
from harness.measuring.trials.runner import Runner
from harness.measuring.trials.workload import TokenisedTrace, stage, undisturbed
from harness.scheduling.request import NS_PER_S, Outcome
from harness.scheduling.trial import Conditions
from harness.system.errors import InputError
from harness.system.messages import Observer
from harness.traces.trace import Trace

_SAMPLE = 256
_NOBODY = Observer()
_ATTEMPTS = 2
Tried = Mapping[float, bool]
"""Whether each load held."""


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
        (trial,) = runner.together([(workload, policy)], 0, observer.during("finding the capacity"))
        doubts = assess(plan, workload.scenario, trial).invalid_because
        if not doubts:
            break
    else:
        observer.note(
            f"Warning: {policy.label}'s capacity, and so each load that is set from it, "
            f"is in doubt: {describe_invalid(doubts[0])}."
        )
    completed = max(trial.outcome.count(Outcome.COMPLETED), 1)
    return completed * NS_PER_S / max(trial.end_ns) * len(requests) / len(admitted)


def edge(tried: Tried) -> tuple[float | None, float | None]:
    """The highest load that held with every lower one, and the lowest that missed."""
    missed = min((load for load, held in tried.items() if not held), default=None)
    return max((load for load in tried if missed is None or load < missed), default=None), missed


@dataclass(frozen=True)
class LoadSearch:
    """Steps from `start` in growing strides until one load holds and one misses, then bisects."""

    start: float
    lowest: float
    highest: float
    """Saturation. A short run can hold above that, by ending before the backlog tells."""
    precision: float
    step: float = 1.16

    def next_load(self, tried: Tried) -> float | None:
        """None once the edge is found."""
        held, missed = edge(tried)
        stride = self.step ** max(len(tried) - 1, 1)
        if held and missed:
            return math.sqrt(held * missed) if missed / held > self.precision else None
        if held:
            return min(held * stride, self.highest) if held < self.highest else None
        if missed:
            return max(missed / stride, self.lowest) if missed > self.lowest else None
        return self.start

    def run(self, holds: Callable[[float], bool], known: Tried | None = None) -> float | None:
        tried = dict(known or {})
        while load := self.next_load(tried):
            tried[load] = holds(load)
        return edge(tried)[0]
