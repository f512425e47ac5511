"""Does each request get its own vector?"""

from collections.abc import Sequence

from harness.analysis.summary import Summary
from harness.core.errors import InputError
from harness.experiments.bench import Bench
from harness.experiments.probe_trace import lane_bounds, probe_trace
from harness.experiments.retrieval import RetrievalTask, score_retrieval
from harness.experiments.study import Study
from harness.experiments.workload import Inputs, Workload, stage
from harness.records.plan import PolicyInfo
from harness.workloads.trace import Trace


def default_policies(bench: Bench) -> list[str]:
    padded = ["single", "fixed", "longest", "buckets", "token-budget"]
    return [*padded, "packed", "adaptive"] if bench.can_pack() else padded


def probes(bench: Bench, policies: Sequence[PolicyInfo]) -> Inputs:
    span = bench.tokenizer.min_length, bench.manifest.max_length
    bounds = [n for p in policies for n in lane_bounds(bench.policy(p.spec), p.spec, *span)]
    return bench.admit(probe_trace(*span, bounds))


def verify(
    study: Study,
    bench: Bench,
    specs: Sequence[str] | None,
    trace: Trace | None,
    retrieval: RetrievalTask | None,
) -> Summary:
    study = study.with_policies(bench, specs or default_policies(bench))
    policies = study.plan.policies
    inputs = probes(bench, policies) if trace is None else bench.admit(trace)
    workload = stage(inputs, study.plan.conditions)
    _check_the_fault_can_strike(bench, workload, policies)
    result = study.begin(bench, [workload])
    if retrieval is not None:
        result.retrieval = score_retrieval(retrieval, bench, policies, study.observer)
    return study.finish(bench, [workload], result)


def _check_the_fault_can_strike(
    bench: Bench, workload: Workload, policies: Sequence[PolicyInfo]
) -> None:
    """A pass under a fault that changed nothing would look like a check that cannot fail."""
    fault, lengths = workload.conditions.inject, workload.inputs.lengths
    if fault == "no-mask" and not any(
        batch.width and batch.width > min(lengths[index] for index in batch.members)
        for policy in policies
        for batch in bench.dry_run(workload, policy).batches or ()
    ):
        raise InputError(
            "--inject no-mask changes nothing here, as no batch is padded. "
            "Add a policy that pads, such as --policy longest."
        )
    if fault in ("swap", "stale") and len(set(workload.inputs.rows) - {b""}) < 2:
        raise InputError(f"--inject {fault} needs two different texts. Use a longer --trace.")
