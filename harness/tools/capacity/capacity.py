"""Finding the highest load at which each policy holds the limits, predicted or replayed."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from harness.measuring.commands.command import Command, trace_of
from harness.measuring.commands.experiment import Experiment
from harness.measuring.commands.rounds import conclude
from harness.measuring.display.article import POLICIES
from harness.measuring.metrics.objective import Objective, limits_on
from harness.measuring.metrics.runs import Run, assess, typical
from harness.measuring.options import Options
from harness.measuring.records.result import Basis, Plan, finite
from harness.measuring.trials.loads import LoadSearch, capacity_per_s, edge
from harness.measuring.trials.model_runner import measuring
from harness.measuring.trials.runner import Runner, Simulator
from harness.measuring.trials.workload import TokenisedTrace, Workload, stage
from harness.measuring.verdict.gates import against_limits, first_failure
from harness.measuring.verdict.summary import Summary
from harness.scheduling.request import offered_per_s
from harness.system.errors import InputError
from harness.system.messages import Tick, counted
from harness.tools.capacity.record import CAPACITY, Capacity, LoadPoint, PolicyCapacity
from harness.tools.predict.replica_cost import whole_replica
from harness.tools.predict.simulate import simulator, with_enough_rounds
from harness.traces.trace import Trace, part

SHARES = (0.005, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
"""Of a policy's saturated throughput."""
PREDICTED_PRECISION = 1.01
MEASURED_PRECISION = 1.08
_MOST_CLASSES = 8
_ENOUGH_REQUESTS = 15_000
"""A run of so many meets all the recorded noise many times, so another seed adds little."""
_SAMPLED = 5000
_LEAST = 100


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
        found = LoadSearch(min(start, highest), top * SHARES[0], highest, PREDICTED_PRECISION)
        return found.run(holds, curve), points

    load, points = search(1.0, top)
    error = 1 + runner.cost(plan.policies[policy]).error
    ends = [search(scale, load)[0] or 0.0 for scale in (error, 1 / error) if load and ranged]
    rates = [each * rate_per_s for each in (load or 0, *ends)]
    return PolicyCapacity(
        policy=policy,
        basis="predicted",
        load=load,
        rate_per_s=load and load * rate_per_s,
        range_per_s=(min(rates), max(rates)) if load else None,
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
        broke=broke.finding if broke else None,
        waited_share=health.waited_share if health else None,
        limited_ms={figure.name: finite(ms) for figure, ms, _ in against_limits(plan.limits, runs)},
    )


@Command
def capacity(experiment: Experiment, options: Options) -> Summary:
    """Find the highest load at which each policy holds the limits."""
    trace, specs = trace_of(options), options.policies or POLICIES
    runner = whole_replica(simulator(experiment, options), options, experiment.observer)
    experiment = experiment.with_policies(runner, specs)
    plan, tokenised = experiment.plan, runner.admit(trace)
    if not trace.duration_ns:
        raise InputError(
            f"trace {trace.name} arrives all at once, so it has no rate to scale. Use another."
        )
    result = experiment.begin(runner, [stage(tokenised, plan.conditions)])
    classes = set(result.scenarios[0].class_name)
    if not limits_on(plan.limits, result.scenarios[0]):
        raise InputError(
            f"--slo sets no latency limit for any class of trace {trace.name}. "
            f"Add one for: {', '.join(sorted(classes)[:_MOST_CLASSES])}."
        )
    is_long = len(trace.requests) > _ENOUGH_REQUESTS
    predicting = with_enough_rounds(experiment, 1) if is_long else plan
    found: list[PolicyCapacity] = []
    for policy in range(len(plan.policies)):
        found.append(predict_capacity(predicting, runner, tokenised, policy))
        experiment.observer.advance(len(found) * (not options.measure), len(specs), "predicting")
    cpus = runner.cpus.time if runner.replica else None

    def record(rows: list[PolicyCapacity]) -> None:
        target = options.target_rate
        rows = [_with_workers(row, target, plan.conditions_of(row.policy).workers) for row in rows]
        CAPACITY.put(result, Capacity(target_rate_per_s=target, policies=rows, replica_cpus=cpus))

    if not options.measure:
        record(found)
        return conclude(result, experiment.save)
    result.basis, each_s = "measured", 4 * (plan.repeats or 1) * (options.replay_s + 2)
    experiment.observer.note(f"Replaying about {each_s:.0f} s for each of {len(specs)} policies.")
    real, searches = measuring(runner, plan), list[MeasuredSearch]()
    alone = Simulator(runner.lineup)  # A replay has no front process.
    for row in found:
        predicted = predict_capacity(predicting, alone, tokenised, row.policy, ranged=False)
        searches.append(MeasuredSearch(plan, real, trace, predicted, options.replay_s))
    while going := [search for search in searches if search.next_load()]:
        steps = sum(len(search.points) for search in searches)
        _step(plan, real, going, experiment.observer.during(f"{counted(steps, 'replay')} done"))
        record([_with_front(search.row(), found[search.policy]) for search in searches])
        experiment.save(result)
    return conclude(result, experiment.save)


def _with_front(measured: PolicyCapacity, whole: PolicyCapacity) -> PolicyCapacity:
    """The front is taken to cost a measured rate the same share as it costs the predicted one."""
    if not (measured.rate_per_s and measured.predicted_rate_per_s):
        return measured
    share = min((whole.rate_per_s or 0) / measured.predicted_rate_per_s, 1)
    return replace(measured, replica_rate_per_s=measured.rate_per_s * share)


def _with_workers(row: PolicyCapacity, target: float | None, each: int) -> PolicyCapacity:
    """Count the workers for the target rate, in replicas that have `each` of them."""
    rate = row.rate_per_s if row.replica_rate_per_s is None else row.replica_rate_per_s
    return replace(row, workers_needed=math.ceil(target / rate) * each if target and rate else None)


class MeasuredSearch:
    """One policy's search with real replays, from its predicted load on."""

    def __init__(
        self, plan: Plan, real: Runner, trace: Trace, predicted: PolicyCapacity, replay_s: float
    ) -> None:
        self.policy, self.points = predicted.policy, list[LoadPoint]()
        self.rate_per_s = offered_per_s(trace.arrival_ns)
        self._plan, self._real, self._trace = plan, real, trace
        self._predicted, self._replay_s = predicted, replay_s
        sample = real.admit(part(trace, 0, min(len(trace.requests), _SAMPLED)))
        top = capacity_per_s(real, sample, plan.policies[self.policy], plan.conditions)
        top /= self.rate_per_s
        # Where no load is predicted to hold, one replay checks a light load that is to miss.
        light = [p.load for p in predicted.points if not p.passed and p.load <= 0.21 * top]
        start = min(predicted.load or max(light, default=0.2 * top), top)
        lowest = start / 8 if predicted.load else start
        # Should that one hold, so must the lightest. Only an interleaved replay can afford it.
        affords_it = real.interleave and not predicted.load
        self._lightest = min(light, default=None) if affords_it else None
        self._search = LoadSearch(start, lowest, top, MEASURED_PRECISION)

    def next_load(self) -> float | None:
        tried = {point.load: point.passed for point in self.points}
        if self._lightest and self._lightest not in tried and any(tried.values()):
            return self._lightest
        return self._search.next_load(tried)

    def workload(self, load: float) -> Workload:
        trace, rate_per_s = self._trace, load * self.rate_per_s
        # Idle time costs an interleaved replay little, so a light load can have enough requests.
        size = max(round(rate_per_s * self._replay_s), _LEAST if self._real.interleave else 2)
        window = part(trace, 0, min(size, len(trace.requests)))
        # The opening's own rate may be far from the trace's, so it is scaled by that.
        scale = rate_per_s / offered_per_s(window.arrival_ns)
        workload = stage(self._real.admit(window), self._plan.conditions, load=scale)
        if not window.duration_ns or not limits_on(self._plan.limits, workload.scenario):
            raise InputError(
                f"--replay-s {self._replay_s:g} covers too little of trace {trace.name} to test "
                "the limits. Raise it."
            )
        return workload

    def row(self) -> PolicyCapacity:
        passed, failed = edge({point.load: point.passed for point in self.points})
        rate = passed and passed * self.rate_per_s
        above = failed * self.rate_per_s if failed else (rate or 0) * MEASURED_PRECISION
        return PolicyCapacity(
            policy=self.policy,
            basis="measured",
            load=passed,
            rate_per_s=rate,
            range_per_s=(rate, above) if rate else None,
            open_ended=failed is None,
            predicted_rate_per_s=self._predicted.rate_per_s,
            points=sorted(self._predicted.points + self.points, key=lambda point: point.load),
        )


def _step(plan: Plan, real: Runner, searches: list[MeasuredSearch], tick: Tick) -> None:
    """Each search's next load. They take turns, so that the machine's drift falls on all alike."""
    loads = {search: search.next_load() or 0.0 for search in searches}
    workloads = {search: search.workload(load) for search, load in loads.items()}
    runs: dict[MeasuredSearch, list[Run]] = {search: [] for search in searches}
    repeats, room = plan.repeats or 1, real.room(plan) if real.interleave else 1
    for round_ in range(repeats + 1):  # One retry, for an invalid trial.
        short = [search for search in searches if sum(r.valid for r in runs[search]) < repeats]
        for group in (short[start : start + room] for start in range(0, len(short), room)):
            entries = [(workloads[search], plan.policies[search.policy]) for search in group]
            for search, trial in zip(group, real.together(entries, round_, tick), strict=True):
                trial.policy, trial.round = search.policy, round_
                runs[search].append(assess(plan, workloads[search].scenario, trial))
    for search, load in loads.items():
        search.points.append(load_point(plan, runs[search], "measured", load, search.rate_per_s))
