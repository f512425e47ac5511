"""`verify` for policies: does each request get its own vector?

By default it sends probes: texts that are all distinct, with the lengths at which batchers go
wrong.
"""

import random
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import cast

from msgspec.structs import replace

from harness.measuring.commands.command import Command, manifest_of, retrieval_task, trace_of
from harness.measuring.commands.experiment import Experiment
from harness.measuring.options import Options
from harness.measuring.records.result import PolicyInfo
from harness.measuring.trials.model_runner import ModelRunner, dry_run
from harness.measuring.trials.workload import TokenisedTrace, Workload, stage
from harness.measuring.verdict.gates import PROBES
from harness.measuring.verdict.summary import Summary
from harness.scheduling.policy import Policy
from harness.scheduling.referee import Referee
from harness.scheduling.request import NS_PER_MS, Arrival, Request, length_band
from harness.scheduling.watchdog import policy_watchdog
from harness.system.errors import InputError
from harness.tool_table import tool_module
from harness.traces.trace import Trace

_USUAL_BOUNDS = (32, 128, 256)
_MOST_BOUNDS = 16
_TEXTS = {
    "empty": "",
    "pad-token": "a [PAD] b",
    "accents": "Crème brûlée für señor Åke",
    "other-scripts": "насос 水泵 مضخة 🔧",
    "lone-surrogate": "broken \ud800 text",
}


def lane_bounds(policy: Policy, name: str, min_length: int, max_length: int) -> list[int]:
    """The lengths after which the policy's lane changes."""
    lengths = range(min_length, max_length + 1)
    with policy_watchdog(name):
        referee = Referee(policy, name, max_length)
        lanes = [referee.lane(Request("probe", n, 0, length_band(n))) for n in lengths]
    bounds = [
        n for n, (lane, next_) in zip(lengths, pairwise(lanes), strict=False) if lane != next_
    ]
    return bounds[:: len(bounds) // _MOST_BOUNDS + 1]


def probe_trace(
    min_length: int, max_length: int, bounds: Iterable[int] = (), seed: int = 0
) -> Trace:
    """A batch of one, then eight of equal length, then a mix from both sides of each bound."""

    def usable(lengths: Iterable[int]) -> list[int]:
        return sorted({min(max(n, min_length + 1), max_length + 1) for n in lengths})

    edges = [bound + side for bound in (*_USUAL_BOUNDS, *bounds, max_length) for side in (0, 1)]
    alone, equal = (min(min_length + extra, max_length) for extra in (9, 18))
    at_ns = 200 * NS_PER_MS
    mix = [Arrival(f"length-{n}", at_ns, tokens=n) for n in usable([3, 7, 12, 82, 162, *edges])]
    mix += [Arrival(name, at_ns, text) for name, text in _TEXTS.items()]
    random.Random(seed).shuffle(mix)
    equals = [Arrival(f"equal-{n}", at_ns // 2, tokens=equal) for n in range(1, 9)]
    return Trace(PROBES, (Arrival("alone", 0, tokens=alone), *equals, *mix))


def default_policies(runner: ModelRunner) -> list[str]:
    padded = ["single", "fixed", "longest", "buckets", "token-budget"]
    return (
        padded
        if runner.engine.why_not_packed
        else [*padded, "packed", "adaptive", "continuous", "deadline"]
    )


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
    if options.urls or options.function:
        return cast(
            Summary, tool_module("blackbox.verify").verify_targets(experiment, options, trace)
        )
    if options.retrieval is None and (options.manifest[1:] or options.truncate_at):
        raise InputError("a second --manifest, or --truncate-at, needs --retrieval FILE. Add it.")
    manifest = manifest_of(options)
    retrieval = retrieval_task(options, manifest)
    runner = ModelRunner(experiment.lineup(manifest), keeps_texts=True)
    experiment = experiment.with_policies(runner, options.policies or default_policies(runner))
    policies = experiment.plan.policies
    tokenised = probes(runner, policies, options.seed) if trace is None else runner.admit(trace)
    workload = stage(tokenised, experiment.plan.conditions)
    workloads = [workload, *with_pauses(runner, workload, policies)]
    _check_the_fault_can_strike(runner, workloads[-1], policies)
    result = experiment.begin(runner, workloads)
    if retrieval:
        retrieval.score(result, runner, policies, experiment.observer)
    return experiment.finish(runner, workloads, result)


def _check_the_fault_can_strike(
    runner: ModelRunner, workload: Workload, policies: Sequence[PolicyInfo]
) -> None:
    """A pass under a fault that changed nothing would look like a check that cannot fail."""
    fault, lengths = workload.conditions.inject, workload.tokenised.lengths
    played = (dry_run(*runner.as_met_by(workload, policy)).batches or [] for policy in policies)
    if fault == "no-mask" and not any(
        batch.width and batch.width > min(lengths[index] for index in batch.members)
        for batch in chain.from_iterable(played)
    ):
        raise InputError(
            "--inject no-mask changes nothing here, as no batch is padded. "
            "Add a policy that pads, such as --policy longest."
        )
    if fault == "wrong-resume" and not any(
        earlier.worker == later.worker and later.dispatch_ns < (earlier.end_ns or 0)
        for earlier, later in chain.from_iterable(map(pairwise, played))
    ):
        raise InputError(
            "--inject wrong-resume changes nothing here, as no two batches are paused together. "
            "Use --policy continuous, with no --trace."
        )
    if fault in ("swap", "stale") and len(set(workload.tokenised.rows) - {b""}) < 2:
        raise InputError(f"--inject {fault} needs two different texts. Use a longer --trace.")
