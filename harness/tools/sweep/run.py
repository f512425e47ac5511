"""Running a sweep: its combinations are the contenders and the scenarios of one result."""

import dataclasses
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import msgspec
from msgspec.structs import replace

from harness.measuring.commands.experiment import Experiment, at_own_load
from harness.measuring.commands.rounds import conclude
from harness.measuring.display.article import POLICIES
from harness.measuring.options import Options
from harness.measuring.records.result import Result
from harness.measuring.trials.model_runner import START_UP_S, ModelRunner
from harness.measuring.trials.runner import Simulator, note_lengths
from harness.measuring.trials.workload import Workload, stage
from harness.measuring.verdict.summary import Summary
from harness.model.cost import CostModel, predicted_timing
from harness.scheduling.limits import Limits
from harness.scheduling.loading import load_policy, portable
from harness.scheduling.policy import Policy
from harness.scheduling.replay import Timetable
from harness.scheduling.request import NS_PER_S, Request
from harness.scheduling.trial import Conditions, Trial
from harness.scheduling.virtual import play_virtual
from harness.system.bulk import without_collector
from harness.system.cpus import available_cpus
from harness.system.errors import InputError
from harness.system.messages import counted, duration
from harness.tools.predict.bound import add_bounds
from harness.tools.predict.parallel import in_processes
from harness.tools.sweep.grid import SweepGrid
from harness.tools.sweep.points import SWEEP
from harness.traces.trace import Trace

MOST_SIMULATED, MOST_MEASURED = 2_000, 200
MOST_REQUESTS = 5_000_000
"""Over all trials, since the result keeps each one."""
_MEASURED_ROUNDS = 3
_SIMULATED_A_S, _SETTING_UP_S = 20_000, 0.01
_WORTH_PROCESSES_S = 2


@dataclass(frozen=True)
class Simulation:
    name: str
    policy: str | bytes
    """A spec, or a pickle."""
    timetable: Timetable
    conditions: Conditions
    cost: CostModel
    limits: Limits | None
    seed: int

    def play(self) -> Trial:
        source: str | Policy = (
            pickle.loads(self.policy) if isinstance(self.policy, bytes) else self.policy
        )
        policy = load_policy(source, self.cost, self.limits)
        timing = predicted_timing(self.cost, self.seed)
        return play_virtual(self.timetable, policy, self.name, self.conditions, timing)


def play_all(simulations: Sequence[Simulation], processes: int) -> Iterator[tuple[int, Trial]]:
    """Each trial with its place, as it ends."""
    with in_processes(processes, _player, _abridged) as answers, without_collector():
        for place, answer in answers(simulations):
            yield place, msgspec.msgpack.decode(answer, type=Trial)


def _abridged(each: Simulation, last: Simulation | None) -> Simulation:
    """Requests are sent only when they change."""
    if last and last.timetable.requests is each.timetable.requests:
        return dataclasses.replace(each, timetable=dataclasses.replace(each.timetable, requests=()))
    return each


def _player() -> Callable[[Simulation], bytes]:
    requests: Sequence[Request] = ()

    def play(each: Simulation) -> bytes:
        nonlocal requests
        requests = each.timetable.requests or requests
        trial = dataclasses.replace(
            each, timetable=dataclasses.replace(each.timetable, requests=requests)
        ).play()
        return msgspec.msgpack.encode(trial)

    return play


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
    grid = SweepGrid(options, _policies(experiment, options))
    _refuse_too_many(grid, plan.repeats or 1, trace, options.load, experiment.kind == "run")
    settings, runner = grid.settings(), make_runner()
    specs = [setting.enter(runner.lineup) for setting in settings]
    experiment = dataclasses.replace(experiment, plan=plan).with_policies(runner, specs)
    own = at_own_load(experiment, runner, trace, options.load)
    workloads = [_at_load(experiment, own, load) for load in grid.loads] or [own]
    result = experiment.begin(runner, workloads)
    SWEEP.put(result, grid.record(settings))
    if isinstance(runner, ModelRunner):
        return experiment.finish(runner, workloads, result)
    with without_collector():
        _simulate(experiment, runner, workloads, result)
        add_bounds(result, runner, workloads)
        return conclude(result, experiment.save)


def _policies(experiment: Experiment, options: Options) -> Sequence[str | Policy]:
    """A resumed result's plan holds the points, and not the policies that they came from."""
    stored = experiment.resumed
    if (
        stored
        and (begun := SWEEP.of(stored))
        and [*options.policies] == [p.spec for p in stored.plan.policies]
    ):
        return begun.policies
    return options.policies or POLICIES


def _refuse_too_many(
    grid: SweepGrid, rounds: int, trace: Trace, load: float, measured: bool
) -> None:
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
            Simulation(own.spec, source, seen.timetable, seen.conditions, cost, own.limits, seed)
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
