"""What `run` would measure, predicted; and on request, that prediction against real replays."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from statistics import fmean

from msgspec.structs import replace

from harness.measuring.commands.command import Command, manifest_of, trace_of
from harness.measuring.commands.experiment import Experiment, at_own_load
from harness.measuring.commands.rounds import conclude
from harness.measuring.display.article import POLICIES
from harness.measuring.metrics.objective import Objective
from harness.measuring.metrics.runs import Run, trusted, typical
from harness.measuring.options import Options
from harness.measuring.records.result import Plan, finite
from harness.measuring.records.store import REPLAYS
from harness.measuring.trials.model_runner import measuring
from harness.measuring.trials.runner import Simulator
from harness.measuring.trials.workload import Workload, stage
from harness.measuring.verdict.comparison import LEAST_ROUNDS
from harness.measuring.verdict.summary import Summary
from harness.model.cost import read_cost_model
from harness.model.model import load_manifest
from harness.scheduling.cost import batch_ns
from harness.scheduling.loading import load_policy
from harness.scheduling.policy import Policy
from harness.scheduling.specs import split_contender
from harness.system.messages import flag_values
from harness.tool_table import tool_module
from harness.tools.predict.bound import add_bounds
from harness.tools.predict.calibrate import find_cost_model
from harness.tools.predict.record import PREDICTIONS, Prediction, Range, Replayed
from harness.traces.trace import Trace, densest_requests

_SEEDS = 5
_ENOUGH_REQUESTS = 500_000
"""So many have met all the recorded noise hundreds of times, so further rounds repeat them."""
_RANGED_REQUESTS = 50_000
_P50, _P95 = Objective("p50").of, Objective("p95").of


@Command
def simulate(experiment: Experiment, options: Options) -> Summary:
    """Predict what `run` would measure, on a virtual clock."""
    trace, specs = trace_of(options), options.policies or POLICIES
    if options.vary:
        make_runner = partial(simulator, experiment, options)
        swept: Summary = tool_module("sweep.run").sweep(experiment, options, trace, make_runner)
        return swept
    least = LEAST_ROUNDS if specs[1:] else 1
    plan = with_enough_rounds(experiment, max(_ENOUGH_REQUESTS // len(trace.requests), least))
    experiment = dataclasses.replace(experiment, plan=plan)
    runner = simulator(experiment, options)
    return simulate_on(experiment, runner, specs, trace, options.load, options.validate)


def with_enough_rounds(experiment: Experiment, enough: int) -> Plan:
    """Its plan with no more rounds than are enough, unless the user asked for them."""
    plan = experiment.plan
    if flag_values(experiment.command, "--repeats") or plan.repeats is None:
        return plan
    return replace(plan, repeats=min(plan.repeats, enough))


def simulator(experiment: Experiment, options: Options) -> Simulator:
    for spec in options.policies:  # A mistyped one should not have to wait for a calibration.
        policy, own = split_contender(spec) if isinstance(spec, str) else (spec, None)
        load_policy(policy)
        if own and own.manifest:
            load_manifest(own.manifest)
    find_cost = partial(find_cost_model, observer=experiment.observer)
    lineup = experiment.lineup(manifest_of(options), find_cost)
    engine, path = lineup.engine(), options.cost_model
    return Simulator(lineup, read_cost_model(path, engine) if path else find_cost(engine))


def simulate_on(
    experiment: Experiment,
    runner: Simulator,
    specs: Sequence[str | Policy],
    trace: Trace,
    load: float,
    validate: bool,
) -> Summary:
    experiment = experiment.with_policies(runner, specs)
    workload = at_own_load(experiment, runner, trace, load)
    summary = dataclasses.replace(experiment, folder=None).conduct(runner, [workload])
    result, predictions = summary.result, []
    for number, contender in enumerate(summary.contenders):
        runs = contender.runs
        p95_ms = [run.metrics.latency_ms.p95 for run in runs]
        p95_ms += _skewed_p95_ms(runner, experiment.plan, workload, number, p95_ms[0])
        predictions.append(
            Prediction(
                policy=number,
                utilisation=typical(runs, lambda metrics: metrics.utilisation) or 0.0,
                p50_ms=finite(typical(runs, _P50)),
                p95_ms=finite(typical(runs, _P95)),
                p95_range_ms=_range(p95_ms),
            )
        )
    add_bounds(result, runner, [workload])
    PREDICTIONS.put(result, predictions)
    runs = [run for contender in summary.contenders for run in contender.runs]
    if validate:
        experiment.save(result)
        real = _replay(experiment, runner, trace, workload).contenders
        predictions[:] = [
            replace(found, replayed=_replayed(own.runs, runner, experiment.plan, workload))
            for found, own in zip(predictions, real, strict=True)
        ]
    return conclude(result, experiment.save, runs)


def _skewed_p95_ms(
    runner: Simulator, plan: Plan, workload: Workload, policy: int, p95_ms: float | None
) -> list[float | None]:
    """With every cost lower, and higher, by the model's error.

    For a long trace, `p95_ms` moves by the same factors as that of the busiest part does.
    """

    def skewed(workload: Workload, scale: float) -> float | None:
        return runner.run(plan, workload, policy, plan.seed, scale).metrics.latency_ms.p95

    trace, error = workload.tokenised.trace, 1 + runner.cost(plan.policies[policy]).error
    if len(trace.requests) > 3 * _RANGED_REQUESTS and p95_ms and finite(p95_ms):
        busiest = runner.admit(densest_requests(trace, _RANGED_REQUESTS))
        part = stage(busiest, workload.conditions, load=workload.scenario.load)
        if usual_ms := finite(skewed(part, 1)):
            return [p95_ms * (skewed(part, by) or 0) / usual_ms for by in (1 / error, error)]
    return [skewed(workload, by) for by in (1 / error, error)]


def _replay(
    experiment: Experiment, runner: Simulator, trace: Trace, simulated: Workload
) -> Summary:
    """The same trials for real, stored as a result of their own inside the prediction's folder."""
    real, scenario = measuring(runner, experiment.plan), simulated.scenario
    load, utilisation = scenario.load, scenario.utilisation
    workload = stage(real.admit(trace), simulated.conditions, load=load, utilisation=utilisation)
    folder = experiment.folder and experiment.folder / REPLAYS
    return dataclasses.replace(experiment, kind="run", folder=folder).conduct(real, [workload])


def _replayed(runs: Sequence[Run], runner: Simulator, plan: Plan, workload: Workload) -> Replayed:
    model = runner.cost(plan.policies[runs[0].trial.policy])
    drift, corrected = None, []
    if model.yardstick_ns:
        drift = fmean(run.trial.yardstick_ns or 0 for run in trusted(runs)) / model.yardstick_ns
        seeds = [plan.seed * 1000 + round_ for round_ in range(plan.repeats or _SEEDS)]
        corrected = [runner.run(plan, workload, runs[0].trial.policy, s, drift) for s in seeds]
    p50, p95 = ([figure(run.metrics) for run in trusted(runs)] for figure in (_P50, _P95))
    ran = [(b, run) for run in trusted(runs) for b in run.trial.batches or () if b.busy_ns]
    modelled_ns = fmean(model.noise) * sum(
        batch_ns(model, [run.scenario.length[i] for i in b.members], b.shape) for b, run in ran
    )
    return Replayed(
        cost_ratio=sum(batch.busy_ns for batch, _ in ran) / modelled_ns if ran else None,
        p50_ms=finite(typical(runs, _P50)),
        p95_ms=finite(typical(runs, _P95)),
        p50_range_ms=_range(p50),
        p95_range_ms=_range(p95),
        drift=drift,
        corrected_p50_ms=finite(typical(corrected, _P50)),
        corrected_p95_ms=finite(typical(corrected, _P95)),
        valid_runs=sum(run.valid for run in runs),
        vectors_equal=all(run.vectors_equal for run in runs),
    )


def _range(figures: Sequence[float | None]) -> Range:
    """A run in which no request is counted has no figure."""
    known = [figure for figure in figures if figure is not None]
    return finite(min(known, default=None)), finite(max(known, default=None))
