"""Predicted trials: the same loop and policies, on the virtual clock."""

from collections.abc import Sequence

from harness.analysis.runs import Run, assess
from harness.core.progress import Tick, unheard
from harness.execution.workers.virtual import predicted_timing
from harness.execution.workload import Workload
from harness.experiments.runners.base import Entrant, LocalRunner, note_lengths
from harness.experiments.runners.model import ModelRunner
from harness.model.cost.model import CostModel
from harness.records.findings import Basis
from harness.records.plan import Plan, PolicyInfo
from harness.records.trial import Trial


class Simulator(LocalRunner):
    basis: Basis = "predicted"
    makes_texts = False

    def cost(self, policy: PolicyInfo) -> CostModel:
        cost = self.lineup.contender(policy.spec).cost
        assert cost is not None
        return cost

    def rehearse(self, workload: Workload, policy: PolicyInfo) -> float:
        return len(workload.timetable.requests) / 30_000

    def trial(
        self, workload: Workload, policy: PolicyInfo, seed: int, tick: Tick, scale: float = 1.0
    ) -> Trial:
        own, met = self.as_met_by(workload, policy)
        timing = predicted_timing(self.cost(policy), seed, scale)
        trial = own.afresh().play(met.timetable, met.conditions, timing)
        return note_lengths(trial, workload, met)

    def room(self, plan: Plan) -> int:
        return 1

    def together(self, entries: Sequence[Entrant], seed: int, tick: Tick) -> list[Trial]:
        return [self.trial(*entry, seed, tick) for entry in entries]

    def run(self, plan: Plan, workload: Workload, policy: int, seed: int, scale: float = 1) -> Run:
        trial = self.trial(workload, plan.policies[policy], seed, unheard, scale)
        trial.policy, trial.round = policy, seed
        return assess(plan, workload.scenario, trial)


def measuring(runner: Simulator, plan: Plan) -> ModelRunner:
    """For trials on the real model, of the same policies with the same cost model."""
    real = ModelRunner(runner.lineup)
    real.interleave = plan.interleave
    return real
