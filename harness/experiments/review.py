"""The experiment behind the four release gates."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cache

from msgspec.structs import replace

from harness.analysis.disruptions import DISRUPTED
from harness.analysis.summary import Summary
from harness.core.policy import Policy
from harness.core.request import NS_PER_MS, NS_PER_S
from harness.execution.workload import Workload, stage, undisturbed
from harness.experiments.command import Command, manifest_of, trace_of
from harness.experiments.experiment import Experiment
from harness.experiments.loads import capacity_per_s, offered_per_s
from harness.experiments.probes import DEATH_MS, disrupted_trace, drained_trace
from harness.experiments.retrieval import read_task, score_retrieval
from harness.experiments.runners.model import ModelRunner
from harness.experiments.verify import probes, with_pauses
from harness.files.places import builtins
from harness.options.declared import Options
from harness.records.plan import Fault
from harness.workloads.reading import read_trace
from harness.workloads.trace import Trace
from harness.workloads.windows import part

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
    trace, retrieval = trace_of(options), read_task(options)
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
    if retrieval is not None and result.retrieval is None:
        result.retrieval = score_retrieval(
            retrieval, runner, experiment.plan.policies, experiment.observer
        )
    return experiment.finish(runner, workloads, result)


def _loads(experiment: Experiment, runner: ModelRunner, trace: Trace) -> list[Workload]:
    tokenised, conditions, baseline = (
        runner.admit(trace),
        experiment.plan.conditions,
        experiment.plan.policies[0],
    )

    @cache
    def capacity() -> float:
        found = capacity_per_s(runner, tokenised, baseline, conditions, experiment.observer)
        experiment.observer.note(f"{baseline.label} clears {found:,.0f} requests a second here.")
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
        workloads.append(
            stage(
                tokenised,
                conditions,
                name=name,
                load=load,
                utilisation=utilisation,
                arrival_ns=times,
            )
        )
    if trace.duration_ns and _takes_part(experiment, OWN_RATE):
        workloads.append(stage(tokenised, conditions, name=OWN_RATE))
    return workloads


def _takes_part(experiment: Experiment, scenario: str) -> bool:
    """A review that was begun without a scenario is finished without it."""
    return experiment.resumed is None or experiment.stored_load(scenario) is not None


def _disruptions(experiment: Experiment, runner: ModelRunner) -> list[Workload]:
    if not _takes_part(experiment, DISRUPTED):
        return []
    span = runner.model.tokenizer.min_length, runner.model.manifest.max_length
    calm = undisturbed(experiment.plan.conditions)
    dying = replace(calm, faults=(Fault("die", DEATH_MS),), drain_ms=DISRUPTED_DRAIN_MS)
    return [
        stage(runner.admit(disrupted_trace(*span)), dying, role="check"),
        stage(runner.admit(drained_trace(*span)), replace(calm, drain_ms=1), role="check"),
    ]


def _sparse_long(experiment: Experiment, runner: ModelRunner) -> Workload:
    """The trace's opening, in which short requests come without a pause."""
    trace = part(read_trace(builtins("trace")["sparse-long"]), 0, SPARSE_REQUESTS)
    tokenised, name = runner.admit(trace), "the sparse long class"
    conditions = replace(undisturbed(experiment.plan.conditions), drain_ms=SPARSE_DRAIN_MS)
    load = experiment.stored_load(name)
    if load is None:
        capacity = capacity_per_s(
            runner, tokenised, runner.describe(["single"])[0], conditions, experiment.observer
        )
        load = SPARSE_UTILISATION * capacity / offered_per_s(trace.arrival_ns)
    scaled_ns = [round(arrival.arrival_ns / load) for arrival in trace.requests]
    enough = max(bisect_right(scaled_ns, SPARSE_S * NS_PER_S), SPARSE_REQUESTS // 4)
    tokenised = runner.admit(part(trace, 0, enough))
    return stage(tokenised, conditions, name=name, role="check", load=load)
