"""`--vary`: every combination of some values, as the contenders and the scenarios of one result."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import product

from msgspec.structs import replace

from harness.analysis.reproduction import POLICIES
from harness.analysis.summary import Summary
from harness.core.collector import without_collector
from harness.core.errors import InputError
from harness.core.policy import Policy
from harness.core.request import NS_PER_S
from harness.core.words import counted, duration
from harness.execution.sweep import Simulation, play_all
from harness.execution.workload import Workload, stage
from harness.experiments.bound import add_bounds
from harness.experiments.experiment import Experiment
from harness.experiments.loads import at_own_load
from harness.experiments.rounds import conclude
from harness.experiments.runners.base import note_lengths
from harness.experiments.runners.model import START_UP_S, ModelRunner
from harness.experiments.runners.simulator import Simulator
from harness.experiments.sweep_grid import Grid
from harness.machine.cpus import available_cpus
from harness.options.declared import Options
from harness.policies.load import portable
from harness.records.result import Result
from harness.records.trial import Trial
from harness.workloads.trace import Trace

MOST_SIMULATED, MOST_MEASURED = 2_000, 200
MOST_REQUESTS = 5_000_000
"""Over all trials, since the result keeps each one."""
_MEASURED_ROUNDS = 3
_SIMULATED_A_S, _SETTING_UP_S = 20_000, 0.01
_WORTH_PROCESSES_S = 2


def sweep(
    experiment: Experiment,
    options: Options,
    trace: Trace,
    make_runner: Callable[[], Simulator | ModelRunner],
) -> Summary:
    """The runner is made late, so that a mistake does not wait for a calibration."""
    if options.validate:
        raise InputError("--validate does not go with --vary. Measure points with `run --vary`.")
    plan = replace(experiment.plan, repeats=experiment.plan.repeats or _MEASURED_ROUNDS)
    grid = Grid(options, _policies(experiment, options))
    _refuse_too_many(grid, plan.repeats or 1, trace, options.load, experiment.kind == "run")
    settings, runner = grid.settings(), make_runner()
    specs = [setting.enter(runner.lineup) for setting in settings]
    experiment = dataclasses.replace(experiment, plan=plan).with_policies(runner, specs)
    own = at_own_load(experiment, runner, trace, options.load)
    workloads = [_at_load(experiment, own, load) for load in grid.loads] or [own]
    result = experiment.begin(runner, workloads)
    result.sweep = grid.record(settings)
    if isinstance(runner, ModelRunner):
        return experiment.finish(runner, workloads, result)
    with without_collector():
        _simulate(experiment, runner, workloads, result)
        add_bounds(result, runner, workloads)
        return conclude(result, experiment.save)


def _policies(experiment: Experiment, options: Options) -> Sequence[str | Policy]:
    """A resumed result's plan holds the points, and not the policies that they came from."""
    stored = experiment.resumed
    if stored and stored.sweep and [*options.policies] == [p.spec for p in stored.plan.policies]:
        return stored.sweep.policies
    return options.policies or POLICIES


def _refuse_too_many(grid: Grid, rounds: int, trace: Trace, load: float, measured: bool) -> None:
    trials, size = grid.points * rounds, len(trace.requests)
    most = min(MOST_MEASURED if measured else MOST_SIMULATED, MOST_REQUESTS // (rounds * size))
    if grid.points <= most:
        return
    each_s = (size / _SIMULATED_A_S + _SETTING_UP_S) / max(available_cpus(), 1)
    if measured:
        loads = grid.loads or [load]
        each_s = START_UP_S + trace.duration_ns / NS_PER_S * sum(1 / n for n in loads) / len(loads)
    remedy = "narrow it with `simulate`" if measured else "let `tune` search"
    raise InputError(
        f"--vary asks for {grid.points:,} points, which in {counted(rounds, 'round')} of "
        f"{counted(size, 'request')} would take about {duration(trials * each_s)}. The most that "
        f"one result holds is {most:,}. Give fewer values or a shorter trace, or {remedy}."
    )


def _at_load(experiment: Experiment, own: Workload, load: float) -> Workload:
    scenario = own.scenario
    name = f"{scenario.name} at load {load:.12g}"
    return stage(
        own.tokenised,
        own.conditions,
        name=name,
        load=experiment.stored_load(name) or scenario.load * load,
        utilisation=scenario.utilisation and scenario.utilisation * load,
    )


def _simulate(
    experiment: Experiment, runner: Simulator, workloads: list[Workload], result: Result
) -> None:
    """Each point has the trials that `simulate` would give it alone."""
    plan, simulations, met = result.plan, [], {}
    rounds = range(plan.repeats or 1)
    slots = list(product(range(len(workloads)), range(len(plan.policies)), rounds))
    for scenario, policy, round_ in slots:
        own, seen = runner.as_met_by(workloads[scenario], plan.policies[policy])
        source = own.source if isinstance(own.source, str) else portable(own.policy, own.spec)
        cost, seed = runner.cost(plan.policies[policy]), plan.seed * 1000 + round_
        simulations.append(
            Simulation(own.spec, source, seen.timetable, seen.conditions, cost, seed)
        )
        met[scenario, policy] = seen
    processes = min(int(available_cpus()), len(slots))
    needed_s = len(slots) * len(workloads[0].scenario.id) / _SIMULATED_A_S
    ended: Iterable[tuple[int, Trial]] = enumerate(map(Simulation.play, simulations))
    if processes > 1 and needed_s > _WORTH_PROCESSES_S:
        ended = play_all(simulations, processes)
    started_s, trials = time.monotonic(), {}
    for place, trial in ended:
        trial.scenario, trial.policy, trial.round = slots[place]
        trials[place] = note_lengths(trial, workloads[trial.scenario], met[slots[place][:2]])
        experiment.observer.advance(len(trials), len(slots), "sweeping")
    result.trials = [trials[place] for place in range(len(slots))]
    for trial in result.trials:
        trial.wall_s = (time.monotonic() - started_s) / len(slots)
