"""Simulates candidate policies, on every core. Run as a module, it is one such process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Protocol

from msgspec.structs import replace

from harness.analysis.comparison import compare
from harness.analysis.gates import against_limits, first_failure
from harness.analysis.metrics import Objective
from harness.core.errors import HarnessError, MachineError
from harness.execution.contender import Lineup
from harness.execution.workload import Workload
from harness.experiments.replica.simulator import ReplicaSimulator
from harness.experiments.runners.simulator import Simulator
from harness.machine.child import Child, serve_parent
from harness.machine.cpus import available_cpus
from harness.records.findings import Candidate, finite
from harness.records.plan import Plan

AT_ONCE = 8
"""Candidates that are proposed together. It is not the core count, so a seed means one search."""

Proposal = tuple[str, str]
"""A family, and a spec of it."""


class Judge(Protocol):
    def __call__(self, proposals: Sequence[Proposal]) -> list[Candidate]: ...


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
    children: list[Child] = []

    def judge(proposals: Sequence[Proposal]) -> list[Candidate]:
        waiting, free = list(proposals), [child.connection for child in children]
        busy: list[Connection] = []
        found: dict[str, Candidate] = {}
        while waiting or busy:
            while waiting and free:
                busy.append(free.pop())
                busy[-1].send(waiting.pop())
            ready = wait(busy)
            for connection in [connection for connection in busy if connection in ready]:
                answer = connection.recv()
                if isinstance(answer, HarnessError):
                    raise answer
                found[answer.spec] = answer
                busy.remove(connection)
                free.append(connection)
        return [found[spec] for _, spec in proposals]

    try:
        children += (Child(__name__) for _ in range(min(max(int(available_cpus()), 1), AT_ONCE)))
        for child in children:
            child.connection.send((setup, *lineup, runner.cpus))
        yield judge
    except (EOFError, ConnectionError):
        raise MachineError("a search process ended unexpectedly. Check the free memory.") from None
    finally:
        for child in children:
            child.kill()


def _serve(parent: Connection) -> None:
    setup, manifest, engine, costs, cpus = parent.recv()
    lineup = Lineup(manifest, setup.plan.conditions.threads, engine=engine)
    lineup.costs = costs
    runner = ReplicaSimulator(lineup, cpus)
    while True:
        parent.send(predict(runner, setup, *parent.recv()))


if __name__ == "__main__":
    serve_parent(_serve)
