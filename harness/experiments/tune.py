"""Searches configurations on one part of a trace, and judges the best on another, for real."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import count

from msgspec.structs import replace

from harness.analysis.metrics import Objective, latency_limits
from harness.analysis.summary import Summary
from harness.core.errors import InputError
from harness.core.request import NS_PER_S
from harness.execution.workload import Workload, stage
from harness.experiments.candidates import SearchSetup, judges, may_lead_by_luck
from harness.experiments.command import Command, trace_of
from harness.experiments.experiment import Experiment
from harness.experiments.loads import at_own_load
from harness.experiments.replica.cost import whole_replica
from harness.experiments.replica.queue import queue_bounds
from harness.experiments.replica.simulator import ReplicaSimulator
from harness.experiments.replica.sizing import Sizer
from harness.experiments.retrieval import contract_change, read_task, score_retrieval
from harness.experiments.runners.simulator import measuring
from harness.experiments.search import finalists, front, place, plainest, search
from harness.experiments.simulate import simulator
from harness.experiments.space import families
from harness.model.load import load_manifest
from harness.options.declared import Options
from harness.policies.servers import Preset
from harness.records.findings import Candidate, Sizing, Tuning
from harness.records.plan import Plan
from harness.workloads.trace import Trace
from harness.workloads.windows import busiest_stretch, densest_requests, part

SEARCHED_REQUESTS = 20_000
CALIBRATION_S = 20
"""Shorter than `calibrate`'s: there are several, and real replays have the last word."""
_SIZED_REQUESTS = 3000
_LEAST_REQUESTS = 16


@Command
def tune(experiment: Experiment, options: Options) -> Summary:
    """Search policies, workers and threads on half a trace, and confirm on the other, for real."""
    trace, baseline = trace_of(options), str(next(iter(options.policies), "single"))
    if len(trace.requests) < _LEAST_REQUESTS:
        raise InputError(
            f"trace {trace.name} has {len(trace.requests)} requests, too few to search on one half "
            f"and judge on the other. Give at least {_LEAST_REQUESTS}."
        )
    changes = [load_manifest(name) for name in options.manifest[1:]]
    retrieval = options.retrieval and read_task(options, changes)
    workers_alone = simulator(experiment, options, CALIBRATION_S)
    runner = whole_replica(workers_alone, options, experiment.observer)
    experiment = experiment.with_policies(runner, [baseline])
    whole = at_own_load(experiment, workers_alone, trace, options.load)
    experiment.begin(runner, [whole])  # A wrong objective is refused now, not after the search.
    conditions, load = experiment.plan.conditions, whole.scenario.load
    halves = split(whole, experiment.plan)
    first, second = halves or (trace, trace)

    searched = stage(
        runner.admit(densest_requests(first, SEARCHED_REQUESTS)), conditions, load=load
    )
    candidates = _candidates(experiment, runner, options, searched, whole)
    by_luck = partial(may_lead_by_luck, runner, SearchSetup(experiment.plan, searched))
    best = plainest(finalists(candidates, options.finalists), candidates, by_luck)
    pareto = front(candidates)
    experiment.observer.note(
        f"Simulated {len(candidates)} settings on {len(searched.tokenised.lengths):,} requests. "
        f"The best now meet the baseline on {'the second half' if halves else 'the same trace'}."
    )

    real = measuring(runner, experiment.plan)
    experiment = experiment.with_policies(real, [baseline, *best])
    sample = runner.admit(part(trace, 0, min(len(trace.requests), _SIZED_REQUESTS)))
    bounds = queue_bounds(experiment.plan, runner, sample, load) if trace.duration_ns else {}
    conditions = replace(conditions, **bounds)
    plan = replace(experiment.plan, conditions=conditions)
    experiment = dataclasses.replace(experiment, plan=plan)
    name = f"{trace.name}, held out" if halves else trace.name
    judged = _judged_classes(plan) & set(whole.scenario.class_name)
    for doublings in count():  # A replay that lacked a class would pass its limits unseen.
        replayed = busiest_stretch(second, 2**doublings * options.replay_s * NS_PER_S * load)
        workload = stage(real.admit(replayed), conditions, name=name, load=load)
        if judged <= set(workload.scenario.class_name):
            break
    result = experiment.begin(real, [workload])
    server_flags = {}
    for own in (runner.lineup.contender(info.spec) for info in experiment.plan.policies):
        if isinstance(own.policy, Preset):
            server_flags[own.spec] = own.policy.flags()
            if warning := own.policy.warning(own.model.manifest.max_length):
                experiment.observer.note(f"{own.spec}: {warning}")
    result.tuning = Tuning(
        searched_requests=len(searched.tokenised.lengths),
        held_out=halves is not None,
        candidates=[
            replace(c, on_front=c.passed and place(c) in pareto, finalist=c.spec in best)
            for c in candidates
        ],
        server_flags=server_flags,
        contracts=[contract_change(real, manifest, trace) for manifest in changes],
        chosen_bounds=list(bounds),
    )
    if retrieval:
        result.retrieval = score_retrieval(
            retrieval, real, experiment.plan.policies[:1], experiment.observer
        )
    summary = experiment.finish(real, [workload], result)
    if summary.chosen is not None and sample.trace.duration_ns:
        sizer = Sizer(
            result.plan, summary.chosen, runner, sample, second, workload, options.replay_s
        )
        for sizing in _sizings(sizer, experiment, options, result.tuning):
            result.tuning = replace(result.tuning, sizing=_counted(sizing, options.target_rate))
            experiment.save(result)
    return summary


def split(whole: Workload, plan: Plan) -> tuple[Trace, Trace] | None:
    """Two halves, with no call cut in two. None if one would lack a class that is judged."""
    trace, requests = whole.tokenised.trace, whole.timetable.requests
    size = len(requests)
    cuts = [n for n in range(1, size) if requests[n].call != requests[n - 1].call]
    cut = min(cuts, key=lambda n: abs(n - size // 2), default=0)
    classes, judged = whole.scenario.class_name, _judged_classes(plan)
    if min(cut, size - cut) < size // 4 or judged & (set(classes[:cut]) ^ set(classes[cut:])):
        return None
    return part(trace, 0, cut), part(trace, cut, size)


def _judged_classes(plan: Plan) -> set[str | None]:
    return {f.class_name for f in (*latency_limits(plan.limits), Objective.parse(plan.objective))}


def _candidates(
    experiment: Experiment,
    runner: ReplicaSimulator,
    options: Options,
    workload: Workload,
    whole: Workload,
) -> list[Candidate]:
    tokenised, plan = workload.tokenised, experiment.plan
    lengths = tokenised.admitted_lengths or [tokenised.max_length]
    baseline = plan.policies[0].spec
    largest_call = max(Counter(request.call for request in whole.timetable.requests).values())
    space = families(runner, options, baseline, lengths, largest_call)
    named = all(isinstance(engine, str) for engine in options.engine)
    with judges(runner, SearchSetup(plan, workload), apart=named) as judge:
        return search(baseline, space, options.candidates, plan.seed, judge, experiment.observer)


def _sizings(
    sizer: Sizer, experiment: Experiment, options: Options, tuning: Tuning
) -> Iterator[Sizing]:
    """The prediction comes first, so that it is stored if the rest is interrupted."""
    yield (predicted := sizer.predicted())
    if options.quick or experiment.folder is None:
        yield replace(predicted, not_served="--quick starts no server")
    elif sizer.plan.policies[sizer.policy].spec in tuning.server_flags:
        yield replace(predicted, not_served="it is for another server, which `run --url` measures")
    else:
        yield sizer.served(predicted, experiment.folder, experiment.observer)


def _counted(sizing: Sizing, target: float | None) -> Sizing:
    replicas = math.ceil(target / sizing.rate_per_s) if target and sizing.rate_per_s else None
    return replace(sizing, target_rate_per_s=target, replicas=replicas)
