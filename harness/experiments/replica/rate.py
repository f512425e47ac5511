"""The highest rate at which the simulator holds the limits."""

from collections.abc import Sequence

from harness.analysis.gates import first_failure
from harness.analysis.metrics import Objective
from harness.analysis.runs import Run, typical
from harness.core.search import LoadSearch
from harness.execution.workload import TokenisedTrace, stage
from harness.experiments.loads import capacity_per_s, offered_per_s
from harness.experiments.runners.simulator import Simulator
from harness.records.findings import Basis, LoadPoint, PolicyCapacity, finite
from harness.records.plan import Plan
from harness.report.words.checks import symptom

SHARES = (0.005, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
"""Of a policy's saturated throughput."""
PREDICTED_PRECISION = 1.01
STEP = 1.16


def predict_capacity(
    plan: Plan, runner: Simulator, tokenised: TokenisedTrace, policy: int, ranged: bool = True
) -> PolicyCapacity:
    """Without `ranged` it is quicker, and its range says nothing."""
    rate_per_s = offered_per_s(tokenised.trace.arrival_ns)
    top = capacity_per_s(runner, tokenised, plan.policies[policy], plan.conditions) / rate_per_s

    def search(scale: float, start: float) -> tuple[float | None, list[LoadPoint]]:
        points: list[LoadPoint] = []

        def holds(load: float) -> bool:
            workload = stage(tokenised, plan.conditions, load=load)
            seeds = range(plan.seed, plan.seed + (plan.repeats or 1))
            runs = [runner.run(plan, workload, policy, seed, scale) for seed in seeds]
            points.append(load_point(plan, runs, "predicted", load, rate_per_s))
            return points[-1].passed

        # The whole curve first, as a policy that waits for company can miss a limit at low load.
        curve = {top * share: holds(top * share) for share in SHARES} if scale == 1 else {}
        highest = top / scale
        return LoadSearch(
            start=min(start, highest),
            lowest=top * SHARES[0],
            highest=highest,
            step=STEP,
            precision=PREDICTED_PRECISION,
        ).run(holds, curve), points

    load, points = search(1.0, top)
    error = 1 + runner.cost(plan.policies[policy]).error
    ends = [search(scale, load)[0] or 0.0 for scale in (error, 1 / error) if load and ranged]
    return PolicyCapacity(
        policy=policy,
        basis="predicted",
        load=load,
        rate_per_s=load and load * rate_per_s,
        range_per_s=(min([load, *ends]) * rate_per_s, max([load, *ends]) * rate_per_s)
        if load
        else None,
        open_ended=load == top,
        points=sorted(points, key=lambda point: point.load),
    )


def load_point(
    plan: Plan, runs: Sequence[Run], basis: Basis, load: float, rate_per_s: float
) -> LoadPoint:
    broke, health = first_failure(plan.limits, runs), runs[0].trial.health
    equal = all(run.vectors_equal for run in runs)
    limited = plan.limits.classes if plan.limits else {}
    return LoadPoint(
        basis=basis,
        load=load,
        rate_per_s=load * rate_per_s,
        passed=equal and broke is None,
        p50_ms=finite(typical(runs, Objective("p50").of)),
        p95_ms=finite(typical(runs, Objective("p95").of)),
        class_p95_ms={
            name: finite(typical(runs, Objective("p95", name).of))
            for name in limited
            if name in runs[0].metrics.classes
        },
        error_share=typical(runs, lambda metrics: metrics.error_share) or 0.0,
        valid=any(run.valid for run in runs),
        vectors_equal=equal,
        broke=symptom(broke) if broke else None,
        waited_share=health.waited_share if health else None,
    )
