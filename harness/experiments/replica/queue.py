"""Queue bounds that suit the limits."""

import math
from collections.abc import Iterable
from itertools import accumulate

from harness.analysis.gates import first_failure
from harness.analysis.metrics import latency_limits, left_queue_ns
from harness.analysis.runs import Run
from harness.core.request import SMALL_CALL
from harness.execution.workload import TokenisedTrace, stage
from harness.experiments.loads import capacity_per_s, offered_per_s
from harness.experiments.runners.simulator import Simulator
from harness.options.declared import QUEUE
from harness.records.plan import Plan

_NEAR_SATURATION = 0.9
_SPARE = 1.5


def queue_bounds(
    plan: Plan, runner: Simulator, tokenised: TokenisedTrace, load: float
) -> dict[str, int]:
    """Those that the plan leaves open, wide enough for each of its contenders.

    A text that waits behind more than a replica clears within its limit is late anyway, so it is
    better refused. But no burst of this trace is refused at a rate that the replica can hold.
    """
    if plan.conditions.max_queue is not None:
        return {}
    own = stage(tokenised, plan.conditions, load=load)
    scenario, everything = own.scenario, range(len(tokenised.lengths))
    bounds = {}
    for name, places in (
        ("max_queue", sorted(set(everything) - set(scenario.bulk))),
        ("max_bulk_queue", scenario.bulk),
    ):
        if name == "max_queue" or (places and plan.conditions.max_bulk_queue is None):
            classes = {None, *(scenario.class_name[place] for place in places)}
            limits_ms = [
                ms for f, ms in latency_limits(plan.limits).items() if f.class_name in classes
            ]
            # A small call is judged by the small calls that wait, and a bulk call by all.
            bounds[name] = (
                max(limits_ms, default=None),
                places if name == "max_queue" else everything,
            )
    found = dict.fromkeys(bounds, SMALL_CALL)
    for number, policy in enumerate(plan.policies):
        clears_per_s = capacity_per_s(runner, tokenised, policy, plan.conditions)
        busy_load = _NEAR_SATURATION * clears_per_s / offered_per_s(tokenised.trace.arrival_ns)
        runs = [runner.run(plan, stage(tokenised, plan.conditions, load=busy_load), number, 0)]
        if first_failure(plan.limits, [run := runner.run(plan, own, number, 0)]) is None:
            runs.append(run)
        for name, (limit_ms, waiting) in bounds.items():
            in_time = QUEUE if limit_ms is None else clears_per_s * limit_ms / 1000
            bursts = _SPARE * max(_deepest(run, waiting) for run in runs)
            found[name] = math.ceil(max(found[name], in_time, bursts))
    return found


def _deepest(run: Run, places: Iterable[int]) -> int:
    """The most of these requests that waited at once."""
    arrived_ns, left_ns = run.scenario.arrival_ns, left_queue_ns(run.trial)
    steps = sorted(step for n in places for step in ((arrived_ns[n], 1), (left_ns[n], -1)))
    return max(accumulate(change for _, change in steps), default=0)
