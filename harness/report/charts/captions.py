"""What the timeline says of a request, a batch and a pause."""

import textwrap

from harness.analysis.runs import Run
from harness.core.request import NS_PER_MS
from harness.core.words import counted
from harness.records.trial import BatchRecord, Pause
from harness.report.charts.plot import literal
from harness.report.text import printable, shorten


def describe_pause(run: Run, batch: BatchRecord, pause: Pause) -> str:
    """Plain text, where the others are Plotly's markup."""
    passing = [
        index
        for other in run.trial.batches or ()
        if other.worker == batch.worker and pause.start_ns <= other.dispatch_ns < pause.end_ns
        for index in other.members
    ]
    return (
        f"The batch of {_named(run, batch.members)} paused for "
        f"{(pause.end_ns - pause.start_ns) / NS_PER_MS:,.1f} ms, with "
        f"{counted(pause.layers_done, 'layer')} done, while "
        f"{_named(run, passing) if passing else 'another paused batch'} ran."
    )


def _named(run: Run, members: list[int]) -> str:
    scenario, (first, *others) = run.scenario, members
    own = f"{shorten(scenario.class_name[first], 32)}, {scenario.length[first]:,} tokens"
    named = f"request {shorten(scenario.id[first], 48)} ({own})"
    return named + f" and {len(others)} more" * bool(others)


def describe_request(run: Run, index: int, batch: BatchRecord | None) -> str:
    scenario, trial = run.scenario, run.trial
    arrival_ns, length = scenario.arrival_ns[index], scenario.length[index]
    size = f"{literal(scenario.class_name[index], 32)}, {length} tokens"
    if batch and batch.width and batch.width > length:
        size += f" padded to {batch.width}"
    ending = f"{trial.outcome[index]} after {run.took_ms(index):,.1f} ms"
    if reason := trial.reason[index]:
        ending += f" ({literal(reason.replace('_', ' '))})"
    waited = f"waited {(batch.dispatch_ns - arrival_ns) / NS_PER_MS:,.1f} ms, " if batch else ""
    if batch and batch.pauses:
        paused_ms = sum(pause.end_ns - pause.start_ns for pause in batch.pauses) / NS_PER_MS
        waited += f"paused {paused_ms:,.1f} ms in {counted(len(batch.pauses), 'pause')},<br>"
    return f"<b>{literal(scenario.id[index])}</b><br>{size}<br>{waited}{ending}{_note(batch)}"


def describe_batch(run: Run, batch: BatchRecord, took_ms: float) -> str:
    used = sum(run.scenario.length[index] for index in batch.members)
    shape = f"of {batch.width * len(batch.members):,} positions" if batch.width else "tokens"
    failure = f"<br>{literal(batch.failure.replace('_', ' '))}" if batch.failure else ""
    told = f"<b>Batch of {len(batch.members)}</b>, {took_ms:,.1f} ms<br>{used:,} {shape}{failure}"
    return told + _note(batch)


def _note(batch: BatchRecord | None) -> str:
    lines = textwrap.wrap(f"Note: {printable(batch.note)}", 44) if batch and batch.note else []
    return "".join(f"<br>{literal(line)}" for line in lines)
