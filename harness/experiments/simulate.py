"""Predicted trials: the same scheduler and policies, on the virtual clock."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import msgspec

from harness.analysis.objective import Objective
from harness.analysis.runs import Run, assess, trusted, typical
from harness.analysis.summary import Summary
from harness.core.batch import Layout
from harness.core.protocols import batch_ns
from harness.drivers.predicted import predicted_timing
from harness.drivers.virtual import play_virtual
from harness.experiments.bench import Bench
from harness.experiments.calibrate import find_cost_model
from harness.experiments.loads import at_own_load
from harness.experiments.local import LocalRig
from harness.experiments.rig import Tick
from harness.experiments.study import Study
from harness.experiments.workload import Inputs, Workload, admit, stage
from harness.model.cost import CostModel
from harness.model.manifest import Manifest
from harness.policies.spec import load_policy
from harness.records.findings import Basis, Prediction, Replayed, finite
from harness.records.plan import Plan, PolicyInfo
from harness.records.trial import Trial
from harness.workloads.trace import Trace

_P50, _P95 = Objective("p50").of, Objective("p95").of


class Simulator(LocalRig):
    basis: Basis = "predicted"

    def __init__(self, manifest: Manifest, model: CostModel) -> None:
        super().__init__(manifest, model)
        self.model = model

    def admit(self, trace: Trace) -> Inputs:
        return admit(trace, self.manifest, self.tokenizer, make_texts=False)

    def rehearse(self, workload: Workload, policy: PolicyInfo) -> float:
        return len(workload.script.requests) / 30_000

    def trial(
        self, workload: Workload, policy: PolicyInfo, seed: int, tick: Tick, scale: float = 1.0
    ) -> Trial:
        timing = predicted_timing(self.model, seed, scale)
        loaded = self.policy(policy.spec)
        return play_virtual(workload.script, loaded, policy.spec, workload.conditions, timing)

    def run(self, plan: Plan, workload: Workload, policy: int, seed: int, scale: float = 1) -> Run:
        trial = self.trial(workload, plan.policies[policy], seed, lambda: None, scale)
        trial.policy, trial.round = policy, seed
        return assess(plan, workload.scenario, trial)


def simulator(
    study: Study, manifest: Manifest, path: Path | None, specs: Sequence[str]
) -> Simulator:
    for spec in specs:
        load_policy(spec)  # A mistyped policy should not have to wait for a calibration.
    threads = study.plan.conditions.threads
    return Simulator(manifest, find_cost_model(manifest, threads, path, study.observer))


def simulate(
    study: Study, rig: Simulator, specs: Sequence[str], trace: Trace, load: float, validate: bool
) -> Summary:
    study = study.with_policies(rig, specs)
    workload = at_own_load(study, rig, trace, load)
    summary = dataclasses.replace(study, folder=None).conduct(rig, [workload])
    for number, contender in enumerate(summary.contenders):
        runs = contender.runs
        p95_ms = [run.metrics.latency_ms.p95 or 0.0 for run in runs]
        for scale in (1 / (1 + rig.model.error), 1 + rig.model.error):
            skewed = rig.run(study.plan, workload, number, study.plan.seed, scale)
            p95_ms.append(skewed.metrics.latency_ms.p95 or 0.0)
        summary.result.predictions.append(
            Prediction(
                policy=number,
                utilisation=typical(runs, lambda metrics: metrics.utilisation) or 0.0,
                p50_ms=finite(typical(runs, _P50)),
                p95_ms=finite(typical(runs, _P95)),
                p95_range_ms=(finite(min(p95_ms)), finite(max(p95_ms))),
            )
        )
    study.save(summary.result)
    if validate:
        real = _replay(study, rig, trace, workload).contenders
        summary.result.predictions = [
            msgspec.structs.replace(found, replayed=_replayed(real[found.policy].runs, rig.model))
            for found in summary.result.predictions
        ]
        study.save(summary.result)
    return summary


def _replay(study: Study, rig: Simulator, trace: Trace, simulated: Workload) -> Summary:
    """The same trials for real, stored as a result of their own inside the prediction's folder."""
    bench, scenario = (
        Bench(rig.manifest, study.plan.conditions.threads, rig.model),
        simulated.scenario,
    )
    workload = stage(
        bench.admit(trace),
        simulated.conditions,
        load=scenario.load,
        utilisation=scenario.utilisation,
    )
    folder = study.folder and study.folder / "measured"
    return dataclasses.replace(study, kind="run", folder=folder).conduct(bench, [workload])


def _replayed(runs: Sequence[Run], model: CostModel) -> Replayed:
    p50, p95 = ([figure(run.metrics) or 0.0 for run in trusted(runs)] for figure in (_P50, _P95))
    ran = [(b, run) for run in trusted(runs) for b in run.trial.batches or () if b.busy_ns]
    modelled_ns = fmean(model.noise) * sum(
        batch_ns(model, [run.scenario.length[i] for i in b.members], Layout(b.layout, b.width))
        for b, run in ran
    )
    return Replayed(
        cost_ratio=sum(batch.busy_ns for batch, _ in ran) / modelled_ns if ran else None,
        p50_ms=finite(typical(runs, _P50)),
        p95_ms=finite(typical(runs, _P95)),
        p50_range_ms=(finite(min(p50)), finite(max(p50))),
        p95_range_ms=(finite(min(p95)), finite(max(p95))),
        valid_runs=sum(run.valid for run in runs),
        vectors_equal=all(run.vectors_equal for run in runs),
    )
