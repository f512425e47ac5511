"""Simulates candidate policies, on every core."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from harness.analysis.comparison import compare
from harness.analysis.gates import against_limits, first_failure
from harness.analysis.metrics import Objective
from harness.execution.contender import Costs, Lineup
from harness.execution.parallel import in_processes
from harness.execution.workload import Workload
from harness.experiments.replica.simulator import ReplicaSimulator
from harness.experiments.runners.simulator import Simulator
from harness.machine.cpus import Cpus, available_cpus
from harness.model.manifest import Manifest
from harness.records.findings import Candidate, finite
from harness.records.plan import Plan

AT_ONCE = 8
"""Candidates that are proposed together. It is not the core count, so a seed means one search."""

Proposal = tuple[str, str]
"""A family, and a spec of it."""
Judge = Callable[[Sequence[Proposal]], list[Candidate]]


@dataclass(frozen=True)
class SearchSetup:
    plan: Plan
    workload: Workload


def predict(runner: Simulator, setup: SearchSetup, family: str, spec: str) -> Candidate:
    """Every candidate meets the same noise, so that chance does not pick the winner."""
    plan = replace(setup.plan, policies=runner.describe([spec]))
    run = runner.run(plan, setup.workload, 0, plan.seed)
    shares = [ms / limit_ms for _, ms, limit_ms in against_limits(plan.limits, [run])]
    return Candidate(
        spec=spec,
        family=family,
        passed=first_failure(plan.limits, [run]) is None,
        objective=finite(Objective.parse(plan.objective).of(run.metrics)),
        p95_ms=finite(run.metrics.latency_ms.p95),
        busy_ms=run.metrics.busy_ms or 0.0,
        limit_share=finite(max(shares, default=None)),
    )


def may_lead_by_luck(runner: Simulator, setup: SearchSetup, spec: str, rival: str) -> bool:
    plan = replace(setup.plan, policies=runner.describe([rival, spec]))
    theirs, ours = (runner.run(plan, setup.workload, number, plan.seed) for number in (0, 1))
    return compare(plan, [ours], [theirs]).may_be_luck


@contextmanager
def judges(runner: ReplicaSimulator, setup: SearchSetup, apart: bool) -> Iterator[Judge]:
    """`apart` is in other processes, which can open an engine only by its name."""
    if not apart:
        yield lambda proposals: [predict(runner, setup, *proposal) for proposal in proposals]
        return
    lineup = runner.model.manifest, runner.engine.name, runner.lineup.costs
    start = partial(_predictor, setup, *lineup, runner.cpus)
    with in_processes(min(max(int(available_cpus()), 1), AT_ONCE), start) as answers:
        yield lambda proposals: [candidate for _, candidate in sorted(answers(proposals))]


def _predictor(
    setup: SearchSetup, manifest: Manifest, engine: str, costs: Costs, cpus: Cpus
) -> Callable[[Proposal], Candidate]:
    lineup = Lineup(manifest, setup.plan.conditions.threads, engine=engine)
    lineup.costs = costs
    runner = ReplicaSimulator(lineup, cpus)
    return lambda proposal: predict(runner, setup, *proposal)
