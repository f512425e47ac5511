"""The experiment behind the four release gates."""

import dataclasses
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache, partial
from itertools import count, cycle

from msgspec.structs import replace

from harness.measuring.commands.command import Command, manifest_of, retrieval_task, trace_of
from harness.measuring.commands.experiment import Experiment
from harness.measuring.commands.verify import probes, with_pauses
from harness.measuring.options import Options
from harness.measuring.trials.loads import capacity_per_s
from harness.measuring.trials.model_runner import ModelRunner
from harness.measuring.trials.workload import Workload, stage, undisturbed
from harness.measuring.verdict.summary import Summary
from harness.scheduling.policy import Policy
from harness.scheduling.request import NS_PER_MS, NS_PER_S, Arrival, offered_per_s
from harness.scheduling.trial import Fault
from harness.system.places import builtins
from harness.tools.review.report import BEFORE_THE_DRAIN, DISRUPTED, DRAINED, KILLED
from harness.traces.trace import Trace, open_trace, part

_IMPATIENCE_MS = (0.001, 0.1, 0.5, 2, 5, 10, 17, 25, 40, 80)
"""Some give up while they wait and some while their batch runs, on any machine."""
REQUIRED = ("longest", "fixed", "buckets")
UTILISATION = {"low load": 0.3, "bursts": 0.6, "near capacity": 0.9}
"""Shares of the baseline's measured capacity."""
OWN_RATE = "own rate"
BURST_SIZE = 16
SPARSE_UTILISATION = 1.6
"""Of one-by-one capacity. Above 1, a short request is always waiting, whatever the policy: the
condition under which serving short ones first starves the rest. The margin outlasts a machine that
speeds up after its capacity was measured."""
SPARSE_REQUESTS = 720
SPARSE_S = 3
"""Three times what a class may go without encoder time."""
SPARSE_DRAIN_MS = 500
DISRUPTED_DRAIN_MS = 60_000
"""Time for a new worker to load a large model."""


def reviewed_policies(specs: Sequence[str | Policy]) -> list[str | Policy]:
    """The baseline, the article's three, and the user's others."""
    baseline, *others = specs or ["single"]
    return [baseline, *(name for name in REQUIRED if name not in specs), *others]


@Command
def review(experiment: Experiment, options: Options) -> Summary:
    """Take policies through the four release gates, at three loads and the trace's own."""
    trace, retrieval = trace_of(options), retrieval_task(options, manifest_of(options))
    runner = ModelRunner(experiment.lineup(manifest_of(options)))
    experiment = experiment.with_policies(runner, reviewed_policies(options.policies))
    calm = undisturbed(experiment.plan.conditions)
    probing = stage(probes(runner, experiment.plan.policies), calm, role="check")
    workloads = [
        *_loads(experiment, runner, trace),
        probing,
        *with_pauses(runner, probing, experiment.plan.policies),
        _sparse_long(experiment, runner),
        *_disruptions(experiment, runner),
    ]
    result = experiment.begin(runner, workloads)
    if retrieval:
        retrieval.score(result, runner, experiment.plan.policies, experiment.observer)
    return experiment.finish(runner, workloads, result)


def _loads(experiment: Experiment, runner: ModelRunner, trace: Trace) -> list[Workload]:
    tokenised, conditions = runner.admit(trace), experiment.plan.conditions
    baseline, staged = experiment.plan.policies[0], partial(stage, tokenised, conditions)

    @cache
    def capacity() -> float:
        found = capacity_per_s(runner, tokenised, baseline, conditions, experiment.observer)
        experiment.observer.note(f"{baseline.label} can serve {found:,.0f} requests a second here.")
        return found

    own = trace.arrival_ns
    even = [index * NS_PER_MS for index in range(len(own))]
    size = min(BURST_SIZE, max(len(own) // 2, 1))
    bursts = [even[index - index % size] for index in range(len(own))]
    workloads = []
    for name, utilisation in UTILISATION.items():
        spaced = own if trace.duration_ns and name != "bursts" else even
        load = experiment.stored_load(name) or utilisation * capacity() / offered_per_s(spaced)
        times = bursts if name == "bursts" else spaced
        workloads.append(staged(name=name, load=load, utilisation=utilisation, arrival_ns=times))
    return [*workloads, staged(name=OWN_RATE)] if trace.duration_ns else workloads


def _disruptions(experiment: Experiment, runner: ModelRunner) -> list[Workload]:
    """A worker's death has a trial of its own, so that it strikes no other topic's requests."""
    low, high = runner.model.tokenizer.min_length, runner.model.manifest.max_length
    calm = replace(undisturbed(experiment.plan.conditions), drain_ms=DISRUPTED_DRAIN_MS)

    def arrivals(topic: str, times_ms: list[int]) -> list[Arrival]:
        return [
            Arrival(f"{topic}-{n}", at_ms * NS_PER_MS, tokens=min(low + more, high))
            for n, at_ms, more in zip(count(1), times_ms, cycle((8, 14, 50, 20, 130)))
        ]

    # Every other caller cancels; and then every other deadline passes.
    cancelled = arrivals("cancellation", [0] * 2 * len(_IMPATIENCE_MS))
    expiring = arrivals("deadlines", [400] * len(cancelled))
    for n, ends_ns in enumerate(round(ms * NS_PER_MS) for ms in _IMPATIENCE_MS):
        cancelled[2 * n] = dataclasses.replace(cancelled[2 * n], cancel_ns=ends_ns)
        expiring[2 * n] = dataclasses.replace(expiring[2 * n], deadline_ns=ends_ns)
    # The first batch kills its worker, and more requests come later.
    killed = arrivals("worker_death", [0] * 10 + [200] * 10)
    # A few requests have time to be served, and then come more than can be before the end.
    drained = arrivals("drain", [0] * BEFORE_THE_DRAIN + [2000] * 40)
    return [
        stage(runner.admit(Trace(name, tuple(requests))), conditions, role="check")
        for name, requests, conditions in (
            (DISRUPTED, cancelled + expiring, calm),
            (KILLED, killed, replace(calm, faults=(Fault("die", 0),))),
            (DRAINED, drained, replace(calm, drain_ms=1)),
        )
    ]


def _sparse_long(experiment: Experiment, runner: ModelRunner) -> Workload:
    """The trace's opening, in which short requests come without a pause."""
    trace = part(open_trace(builtins("trace")["sparse-long"]), 0, SPARSE_REQUESTS)
    tokenised, name = runner.admit(trace), "the sparse long class"
    conditions = replace(undisturbed(experiment.plan.conditions), drain_ms=SPARSE_DRAIN_MS)
    load = experiment.stored_load(name)
    if load is None:
        (single,) = runner.describe(["single"])
        capacity = capacity_per_s(runner, tokenised, single, conditions, experiment.observer)
        load = SPARSE_UTILISATION * capacity / offered_per_s(trace.arrival_ns)
    scaled_ns = [round(arrival.arrival_ns / load) for arrival in trace.requests]
    enough = max(bisect_right(scaled_ns, SPARSE_S * NS_PER_S), SPARSE_REQUESTS // 4)
    tokenised = runner.admit(part(trace, 0, enough))
    return stage(tokenised, conditions, name=name, role="check", load=load)
