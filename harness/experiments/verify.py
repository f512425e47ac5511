"""Does each request get its own vector?"""

from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from harness.analysis.summary import Summary
from harness.core.errors import InputError
from harness.execution.workload import TokenisedTrace, Workload, stage
from harness.experiments.command import Command, manifest_of, trace_of
from harness.experiments.experiment import Experiment
from harness.experiments.probes import lane_bounds, probe_trace
from harness.experiments.retrieval import read_task, score_retrieval, truncating
from harness.experiments.runners.model import ModelRunner
from harness.experiments.verify_targets import verify_targets
from harness.model.load import load_manifest
from harness.options.declared import Options
from harness.records.plan import PolicyInfo


def default_policies(runner: ModelRunner) -> list[str]:
    padded = ["single", "fixed", "longest", "buckets", "token-budget"]
    return padded if runner.engine.why_not_packed else [*padded, "packed", "adaptive", "continuous"]


def probes(runner: ModelRunner, policies: Sequence[PolicyInfo], seed: int = 0) -> TokenisedTrace:
    span = runner.model.tokenizer.min_length, runner.model.manifest.max_length
    contenders = [runner.lineup.contender(policy.spec).afresh() for policy in policies]
    bounds = [n for own in contenders for n in lane_bounds(own.policy, own.spec, *span)]
    return runner.admit(probe_trace(*span, bounds, seed))


def with_pauses(
    runner: ModelRunner, workload: Workload, policies: Sequence[PolicyInfo]
) -> list[Workload]:
    """For the policies that pause, if any: the same again, with a pause after every layer."""
    contenders = [runner.lineup.contender(policy.spec) for policy in policies]
    pausing = [n for n, own in enumerate(contenders) if own.policy.max_paused]
    name, role = f"{workload.scenario.name}, paused at every layer", workload.scenario.role
    conditions = replace(workload.conditions, pause_always=True)
    staged = stage(workload.tokenised, conditions, name=name, role=role, policies=pausing)
    return [staged] if pausing else []


@Command
def verify(experiment: Experiment, options: Options) -> Summary:
    """Check that each request gets its own vector."""
    trace = trace_of(options) if options.trace else None
    if options.urls or options.function is not None:
        return verify_targets(experiment, options, trace)
    manifest = manifest_of(options)
    changes = [*map(load_manifest, options.manifest[1:])]
    changes += [truncating(manifest, length) for length in options.truncate_at]
    retrieval = read_task(options, changes)
    runner = ModelRunner(experiment.lineup(manifest), keeps_texts=True)
    experiment = experiment.with_policies(runner, options.policies or default_policies(runner))
    policies = experiment.plan.policies
    tokenised = probes(runner, policies, options.seed) if trace is None else runner.admit(trace)
    workload = stage(tokenised, experiment.plan.conditions)
    workloads = [workload, *with_pauses(runner, workload, policies)]
    _check_the_fault_can_strike(runner, workloads[-1], policies)
    result = experiment.begin(runner, workloads)
    if retrieval is not None:
        result.retrieval = score_retrieval(retrieval, runner, policies, experiment.observer)
    return experiment.finish(runner, workloads, result)


def _check_the_fault_can_strike(
    runner: ModelRunner, workload: Workload, policies: Sequence[PolicyInfo]
) -> None:
    """A pass under a fault that changed nothing would look like a check that cannot fail."""
    fault, lengths = workload.conditions.inject, workload.tokenised.lengths
    if fault == "no-mask" and not any(
        batch.width and batch.width > min(lengths[index] for index in batch.members)
        for policy in policies
        for batch in runner.dry_run(workload, policy).batches or ()
    ):
        raise InputError(
            "--inject no-mask changes nothing here, as no batch is padded. "
            "Add a policy that pads, such as --policy longest."
        )
    if fault == "wrong-resume" and not any(
        earlier.worker == later.worker and later.dispatch_ns < (earlier.end_ns or 0)
        for policy in policies
        for earlier, later in pairwise(runner.dry_run(workload, policy).batches or ())
    ):
        raise InputError(
            "--inject wrong-resume changes nothing here, as no two batches are paused together. "
            "Use --policy continuous, on the default probes."
        )
    if fault in ("swap", "stale") and len(set(workload.tokenised.rows) - {b""}) < 2:
        raise InputError(f"--inject {fault} needs two different texts. Use a longer --trace.")
