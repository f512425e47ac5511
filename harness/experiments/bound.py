"""Puts the bounds beside a simulation."""

from msgspec.structs import replace

from harness.execution.bound import latency_bound, least_padding
from harness.execution.workload import Workload
from harness.experiments.runners.simulator import Simulator
from harness.records.bound import Bound
from harness.records.result import Result


def add_bounds(result: Result, runner: Simulator, workloads: list[Workload]) -> None:
    """Policies that have the same engine and as many workers share one."""
    found: dict[object, Bound] = {}
    for scenario, workload in enumerate(workloads):
        for number, policy in enumerate(result.plan.policies):
            workers = result.plan.conditions_of(number).workers
            key = scenario, runner.lineup.contender(policy.spec).engine, workers
            if key not in found:
                timetable = runner.as_met_by(workload, policy)[1].timetable
                bound = latency_bound(timetable, runner.cost(policy), workers)
                found[key] = replace(bound, scenario=scenario)
            found[key].policies.append(number)
    result.bounds = list(found.values())
    result.least_padding = least_padding(workloads[0].tokenised.admitted_lengths)
