"""What a result shows first: how it was made, the table of measurements, and the warnings."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter

from harness.measuring.display.tables import STATUS_WORDS, describe_scenario
from harness.measuring.metrics.metrics import Metrics, has_calls
from harness.measuring.metrics.objective import LOST, Objective, latency_limits, limits_on
from harness.measuring.metrics.runs import by_load, equalities, typical
from harness.measuring.records.provenance import method_of
from harness.measuring.records.result import Result
from harness.measuring.verdict.advice import advice, next_steps
from harness.measuring.verdict.ranking import Assessment
from harness.measuring.verdict.summary import Summary
from harness.measuring.verdict.warnings import caveats
from harness.report.page import Block, Grid, Place, Sentence, grid, warn
from harness.report.text import NOTHING, Bad, Good, Moot, milliseconds, number, percent
from harness.system.messages import counted

_FAULTS = {"raise": "raises an error", "die": "dies", "stall": "stalls"}
_FAILURES_SHOWN = 3
_MEASUREMENTS: list[
    tuple[str, Callable[[Metrics], float | None], Callable[[float | None], str]]
] = [
    ("padding", attrgetter("padding_share"), percent),
    ("max queue age, ms", attrgetter("queue_age_max_ms"), milliseconds),
    ("peak RSS, MB", attrgetter("peak_rss_mb"), partial(number, digits=0)),
]
_METHODS = {
    "interleaved": " Trials were interleaved, and times are on each one's own {} clock.",
    "real-time": " Each trial ran whole, in real time, on the wall clock.",
    "alternated": " The servers alternated in short blocks, each on its own wall clock.",
    "simulated": "",
}


def injected(summary: Summary) -> Iterator[Block]:
    conditions = summary.result.plan.conditions
    flags = [f"--inject {conditions.inject}"] if conditions.inject else []
    flags += [f"a worker {_FAULTS[f.kind]} at {f.at_ms:,g} ms (--fault)" for f in conditions.faults]
    if flags:
        yield Sentence(f"A failure was injected on purpose: {'; '.join(flags)}.", "warning")


def warnings_at(place: Place, summary: Summary) -> Iterator[Block]:
    return (warn(found.text) for found in caveats(summary) if found.place == place)


def remedies(summary: Summary) -> Iterator[Block]:
    for each in (*next_steps(summary), *advice(summary)):
        why = f"Under {each.policy}, {each.symptom}: {each.mechanism}."
        yield Sentence(f"For {each.policy}, {each.change}.", "step", why)


def measurements(summary: Summary) -> Iterator[Block]:
    """The ranking, with each policy's vectors, latency, padding, queue age and memory."""
    ranking, limits = summary.answer.ranking, latency_limits(summary.result.plan.limits)
    columns: dict[str, Callable[[Assessment], str]] = {"policy": attrgetter("label")}
    if any(each.vectors_checked for each in ranking):
        columns["vectors"] = _vectors
    if limits or any(each.failures for each in ranking):
        columns["gates"] = _gates
    left, lost = len(columns), any(each.lost for each in ranking)
    for figure in _deciding_figures(summary)[: 2 if lost or "vectors" in columns else 3]:
        columns[_heading(figure)] = partial(_cell, summary, figure)
    for heading, read, spell in _MEASUREMENTS:
        if heading not in columns and any(_worst(each, read) is not None for each in ranking):
            columns[heading] = partial(_worst_cell, read, spell)
    if lost:
        columns["lost"] = lambda each: LOST.cell(each.lost)
    yield grid("", ranking, columns, left)
    for each in [each for each in ranking if each.failures][:_FAILURES_SHOWN]:
        yield Sentence(f"Under {each.label}, {each.failures[0].finding}.", "failure")
    told = "Latency leaves out tokenising and HTTP."
    if any(trial.batches is None for trial in summary.result.trials):
        told = "Latency is as the client saw it, with the batcher's tokenising and any HTTP."
    if len(summary.loads) > 1:
        told += f" A figure is the worst of {len(summary.loads)} loads."
    yield Sentence(told, "note")


def _deciding_figures(summary: Summary) -> list[Objective]:
    """List figures by weight: the one that decided, the objective, missed limits, and the rest."""
    lead, first = summary.answer.lead, next(iter(summary.loads.values()))
    missed = [check.figure for each in summary.answer.ranking for check in each.failures]
    usual = ["p95", *(["call_p95"] if has_calls(first) else []), "p50"]
    wanted = [lead.figure if lead else next(iter(missed), None), summary.objective, *missed]
    wanted += [*limits_on(summary.result.plan.limits, first), *map(Objective, usual)]
    return [each for each in dict.fromkeys(wanted) if each and each != LOST]


def _heading(figure: Objective) -> str:
    name = {"peak-rss": "peak RSS"}.get(figure.figure, figure.name)
    name = name if figure.is_latency else name.replace("-", " ")
    return name if figure.is_counted else f"{name}, {figure.unit}"


def _cell(summary: Summary, figure: Objective, each: Assessment) -> str:
    value = _worst(each, figure.of)
    is_over = (value or 0) > latency_limits(summary.result.plan.limits).get(figure, math.inf)
    return Bad(figure.cell(value)) if is_over else figure.cell(value)


def _worst(each: Assessment, read: Callable[[Metrics], float | None]) -> float | None:
    values = [typical(runs, read) for runs in by_load(each.runs)]
    return max((value for value in values if value is not None), default=None)


def _worst_cell(
    read: Callable[[Metrics], float | None], spell: Callable[[float | None], str], each: Assessment
) -> str:
    return spell(_worst(each, read))


def _gates(each: Assessment) -> str:
    is_judged = each.failures or any(run.metrics.counted for run in each.timed_runs)
    return STATUS_WORDS[not each.failures] if is_judged else Moot("not judged")


def _vectors(each: Assessment) -> str:
    """Count the right vectors in the run with the most wrong ones, or else in a timed one."""
    checked = equalities(each.timed_runs) + equalities(each.runs)
    if (worst := max(checked, key=attrgetter("failed"), default=None)) is None:
        return NOTHING
    if worst.failed or each.has_wrong_vectors:
        return Bad(f"{worst.failed:,} of {worst.compared:,} WRONG" if worst.failed else "WRONG")
    return Good(f"{worst.compared:,} of {worst.compared:,} right") if worst.compared else NOTHING


def distances(summary: Summary) -> Iterator[Block]:
    result = summary.result
    found = {result.engine_of(t.policy): t.from_float32 for t in result.trials if t.from_float32}
    rows = [
        [engine or "", str(each.texts), number(each.mean_cosine, 6), number(each.min_cosine, 6)]
        for engine, each in found.items()
    ]
    headers = ("engine", "texts", "mean cosine", "smallest cosine")
    yield Grid("Each engine's vectors against onnxruntime's float32", headers, rows)


def in_brief(summary: Summary) -> Iterator[Block]:
    told, loads = _describe(summary.result), list(summary.loads.values())
    if len(loads) == 1 and not summary.verifies and summary.result.trials:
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
        parts.append(f"medians of {rounds} rounds" + ("" if result.plan.repeats else " at most"))
    if conditions.inject:
        parts.append(f"with the fault {conditions.inject} injected")
    verb = "Measured on" if result.basis == "measured" else "Predicted for"
    method, clock = method_of(result)
    how = _METHODS[method].format("CPU" if clock == "cpu" else clock)
    return f"{verb} {provenance.cpu}: {', '.join(parts)}.{how}"
