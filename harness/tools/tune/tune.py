"""Searches configurations on one part of a trace, and judges the best on another, for real."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import accumulate, count

from msgspec.structs import replace

from harness.measuring.commands.command import Command, manifest_of, retrieval_task, trace_of
from harness.measuring.commands.experiment import Experiment, at_own_load
from harness.measuring.metrics.metrics import left_queue_ns
from harness.measuring.metrics.objective import Objective, latency_limits
from harness.measuring.metrics.runs import Run
from harness.measuring.options import QUEUE, Options
from harness.measuring.records.result import Plan, Result
from harness.measuring.trials.loads import capacity_per_s
from harness.measuring.trials.model_runner import ModelRunner, measuring
from harness.measuring.trials.reference import paired_cosines
from harness.measuring.trials.runner import Simulator
from harness.measuring.trials.workload import TokenisedTrace, Workload, stage
from harness.measuring.verdict.answer import verdict
from harness.measuring.verdict.gates import first_failure
from harness.measuring.verdict.summary import Summary
from harness.measuring.workers.direct import Direct
from harness.model.manifest import Manifest
from harness.model.model import load_manifest
from harness.scheduling.policies.servers import Preset
from harness.scheduling.request import NS_PER_S, SMALL_CALL, offered_per_s
from harness.system.errors import InputError
from harness.system.messages import counted
from harness.tools.predict.replica import ReplicaSimulator
from harness.tools.predict.replica_cost import whole_replica
from harness.tools.predict.simulate import simulator
from harness.tools.tune.record import TUNING, Candidate, ContractChange, Sizing, Tuning
from harness.tools.tune.search import finalists, judges, marked, may_lead_by_luck, plainest, search
from harness.tools.tune.sizing import Sizer
from harness.tools.tune.space import families
from harness.traces.trace import Trace, busiest_stretch, densest_requests, part

SEARCHED_REQUESTS = 20_000
_SIZED_REQUESTS = 3000
_LEAST_REQUESTS = 16
_NEAR_SATURATION = 0.9
_SPARE = 1.5


def _is_whole(result: Result) -> bool:
    """The real server comes after the rounds, which are all that `finished` speaks of."""
    if (tuning := TUNING.of(result)) and (sizing := tuning.sizing):
        return bool(sizing.served or sizing.not_served)
    is_sized = result.verdict and result.verdict.policy and result.scenarios[0].duration_ns
    return result.finished and not is_sized


@partial(Command, is_whole=_is_whole)
def tune(experiment: Experiment, options: Options) -> Summary:
    """Search policies, workers and threads on half a trace, and confirm on the other, for real."""
    trace, baseline = trace_of(options), str(next(iter(options.policies), "single"))
    if len(trace.requests) < _LEAST_REQUESTS:
        raise InputError(
            f"trace {trace.name} has {len(trace.requests)} requests, too few to search on one half "
            f"and judge on the other. Give at least {_LEAST_REQUESTS}."
        )
    changes = [load_manifest(name) for name in options.manifest[1:]]
    retrieval = retrieval_task(options, manifest_of(options))
    workers_alone = simulator(experiment, options)
    runner = whole_replica(workers_alone, options, experiment.observer)
    experiment = experiment.with_policies(runner, [baseline])
    whole = at_own_load(experiment, workers_alone, trace, options.load)
    experiment.begin(runner, [whole])  # A wrong objective is refused now, not after the search.
    conditions, load = experiment.plan.conditions, whole.scenario.load
    halves = split(whole, experiment.plan)
    first, second = halves or (trace, trace)
    judged = _judged_classes(experiment.plan) & set(whole.scenario.class_name)
    for doublings in count():  # A replay that lacked a class would pass its limits unseen.
        replayed = busiest_stretch(second, 2**doublings * options.replay_s * NS_PER_S * load)
        if judged <= set(stage(runner.admit(replayed), conditions).scenario.class_name):
            break

    densest = densest_requests(first, SEARCHED_REQUESTS)
    searched = stage(runner.admit(densest), conditions, load=load)
    earlier = experiment.resumed
    is_same = earlier and earlier.scenarios[0].trace_digest == replayed.digest
    if earlier and is_same and (kept := TUNING.of(earlier)):
        candidates = kept.candidates
    else:
        candidates = _candidates(experiment, runner, options, searched, whole)
    by_luck = partial(may_lead_by_luck, runner, experiment.plan, searched)
    best = plainest(finalists(candidates, options.finalists), candidates, by_luck)
    experiment.observer.note(
        f"Simulated {len(candidates)} settings on {len(densest.requests):,} requests. "
        f"Measuring {counted(len(best), 'finalist')} against {baseline}, on "
        f"{'the half of the trace that the search did not see' if halves else 'the same trace'}."
    )

    real = measuring(runner, experiment.plan)
    experiment = experiment.with_policies(real, [baseline, *best])
    sample = runner.admit(part(trace, 0, min(len(trace.requests), _SIZED_REQUESTS)))
    bounds = queue_bounds(experiment.plan, runner, sample, load) if trace.duration_ns else {}
    conditions = replace(conditions, **bounds)
    plan = replace(experiment.plan, conditions=conditions)
    experiment = dataclasses.replace(experiment, plan=plan)
    name = f"{trace.name}, held out" if halves else trace.name
    workload = stage(real.admit(replayed), conditions, name=name, load=load)
    result = experiment.begin(real, [workload])
    server_flags = {}
    for own in (runner.lineup.contender(info.spec) for info in experiment.plan.policies):
        if isinstance(own.policy, Preset):
            server_flags[own.spec] = own.policy.flags()
            if warning := own.policy.warning(own.model.manifest.max_length):
                experiment.observer.note(f"{own.spec}: {warning}")
    tuning = Tuning(
        searched_requests=len(densest.requests),
        held_out=halves is not None,
        candidates=marked(candidates, best),
        server_flags=server_flags,
        contracts=[contract_change(real, manifest, trace) for manifest in changes],
        chosen_bounds=list(bounds),
    )
    TUNING.put(result, tuning)
    if retrieval:
        retrieval.score(result, real, experiment.plan.policies[:1], experiment.observer)
    summary = experiment.finish(real, [workload], result)
    if (chosen := summary.chosen) is not None and sample.trace.duration_ns:
        sizer = Sizer(result.plan, chosen, runner, sample, second, workload, options.replay_s)

        def store(sizing: Sizing) -> None:
            target, rate = options.target_rate, sizing.rate_per_s
            replicas = math.ceil(target / rate) if target and rate else None
            sizing = replace(sizing, target_rate_per_s=target, replicas=replicas)
            TUNING.put(result, replace(tuning, sizing=sizing))
            result.verdict = verdict(summary)
            experiment.save(result)

        store(predicted := sizer.predicted())  # It is kept, should the rest be interrupted.
        if options.quick or experiment.folder is None:
            store(replace(predicted, not_served="--quick starts no server"))
        elif plan.policies[chosen].spec in server_flags:
            why = "it is for another server, which `run --url` measures"
            store(replace(predicted, not_served=why))
        else:
            store(sizer.served(predicted, experiment.folder, experiment.observer))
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
    with judges(runner, plan, workload, apart=named) as judge:
        return search(baseline, space, options.candidates, plan.seed, judge, experiment.observer)


def queue_bounds(
    plan: Plan, runner: Simulator, tokenised: TokenisedTrace, load: float
) -> dict[str, int]:
    """Those that the plan leaves open, wide enough for each of its contenders.

    A text that waits behind more than a replica clears within its limit is late anyway, so it is
    better refused. But no burst of this trace is refused at a rate that the replica can hold.
    """
    if plan.conditions.max_queue is not None:
        return {}
    own = stage(tokenised, plan.conditions, load=load)
    scenario, everything = own.scenario, range(len(tokenised.lengths))
    small = sorted(set(everything) - set(scenario.bulk))
    # A small call is judged by the small calls that wait, and a bulk call by all.
    queues: dict[str, tuple[Iterable[int], Iterable[int]]] = {"max_queue": (small, small)}
    if scenario.bulk and plan.conditions.max_bulk_queue is None:
        queues["max_bulk_queue"] = scenario.bulk, everything
    found, limits = dict.fromkeys(queues, SMALL_CALL), latency_limits(plan.limits)
    for number, policy in enumerate(plan.policies):
        clears_per_s = capacity_per_s(runner, tokenised, policy, plan.conditions)
        busy_load = _NEAR_SATURATION * clears_per_s / offered_per_s(tokenised.trace.arrival_ns)
        runs = [runner.run(plan, stage(tokenised, plan.conditions, load=busy_load), number, 0)]
        if first_failure(plan.limits, [run := runner.run(plan, own, number, 0)]) is None:
            runs.append(run)
        for name, (members, waiting) in queues.items():
            classes = {None, *(scenario.class_name[member] for member in members)}
            limits_ms = [ms for figure, ms in limits.items() if figure.class_name in classes]
            in_time = clears_per_s * max(limits_ms) / 1000 if limits_ms else QUEUE
            bursts = _SPARE * max(_deepest(run, waiting) for run in runs)
            found[name] = math.ceil(max(found[name], in_time, bursts))
    return found


def _deepest(run: Run, places: Iterable[int]) -> int:
    """The most of these requests that waited at once."""
    arrived_ns, left_ns = run.scenario.arrival_ns, left_queue_ns(run.trial)
    steps = sorted(step for n in places for step in ((arrived_ns[n], 1), (left_ns[n], -1)))
    return max(accumulate(change for _, change in steps), default=0)


def contract_change(runner: ModelRunner, manifest: Manifest, trace: Trace) -> ContractChange:
    """It needs no labels. Both manifests get the same texts, evenly from the trace."""
    other = runner.lineup.engine_for(manifest)
    found = paired_cosines(runner.direct(runner.engine), Direct(other), trace)
    return ContractChange(
        manifest=manifest.name,
        texts=len(found),
        min_cosine=float(found.min()) if len(found) else None,
        mean_cosine=float(found.mean()) if len(found) else None,
    )
