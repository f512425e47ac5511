"""Where and how a result was made."""

from collections.abc import Iterator

from harness.analysis.runs import method_of
from harness.analysis.summary import Summary
from harness.core.request import NS_PER_S
from harness.core.words import counted
from harness.records.result import Result, Scenario
from harness.report.blocks import Block, Sentence

_METHODS = {
    "interleaved": " Trials were interleaved, and times are on each one's own {} clock.",
    "real-time": " Each trial ran whole, in real time, on the wall clock.",
    "alternated": " The servers alternated in short blocks, each on its own wall clock.",
    "simulated": "",
}


def in_brief(summary: Summary) -> Iterator[Block]:
    told, loads = _describe(summary.result), list(summary.loads.values())
    if len(loads) == 1 and not summary.verifies and summary.result.capacity is None:
        told = f"{describe_scenario(loads[0])}. {told}"
    yield Sentence(told, "note")


def in_full(summary: Summary) -> Iterator[Block]:
    yield Sentence(_describe(summary.result))


def _describe(result: Result) -> str:
    provenance, conditions = result.provenance, result.plan.conditions
    rounds = len({trial.round for trial in result.trials})
    parts = [f"manifest {provenance.manifest['name']}"] if provenance.manifest else []
    if all(trial.batches is not None for trial in result.trials):
        parts.append(
            f"{counted(conditions.workers, 'worker')} × {counted(conditions.threads, 'thread')}"
        )
        if any(policy.workers or policy.variant for policy in result.plan.policies):
            parts[-1] += " unless a spec says otherwise"
    else:
        parts.append("as a client")
    if rounds > 1:
        parts.append(f"medians of {rounds} rounds" + " at most" * (result.plan.repeats is None))
    if conditions.inject:
        parts.append(f"with the fault {conditions.inject} injected")
    verb = "Measured on" if result.basis == "measured" else "Predicted for"
    method, clock = method_of(result)
    how = _METHODS[method].format("CPU" if clock == "cpu" else clock)
    return f"{verb} {provenance.cpu}: {', '.join(parts)}.{how}"


def describe_scenario(scenario: Scenario) -> str:
    size = f"{counted(len(scenario.id), 'request')} in {scenario.duration_ns / NS_PER_S:,.1f} s"
    if scenario.utilisation is not None:
        return f"{scenario.name}: {size}, at {scenario.utilisation:.0%} of the baseline's capacity"
    return f"{scenario.name}: {size}" + (
        f", at load {scenario.load:g}" if scenario.load != 1 else ""
    )
