"""A result's tables: the ranking, the figures of each load, the comparisons and the gates."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from operator import attrgetter
from typing import Any

from harness.measuring.metrics.metrics import Metrics, has_calls, has_slots
from harness.measuring.metrics.objective import LOST, Objective, latency_limits, limits_on
from harness.measuring.metrics.runs import ending, equalities, typical, worst
from harness.measuring.records.result import Scenario
from harness.measuring.verdict.comparison import bounds, times
from harness.measuring.verdict.gates import GATES
from harness.measuring.verdict.ranking import Assessment
from harness.measuring.verdict.summary import Summary
from harness.report.page import Block, Grid, GridColumns, Sentence, grid
from harness.report.text import NOTHING, Bad, Good, Moot, milliseconds, number, per_second, percent
from harness.scheduling.request import NS_PER_S, Outcome
from harness.system.messages import counted
from harness.system.percentiles import STATISTICS

STATUS_WORDS = {True: Good("pass"), False: Bad("FAIL"), None: Moot("not applicable")}
_STANDINGS = {"wins": Good("better"), "loses": "not better", "open": "cannot tell"}
_FAILURES_SHOWN = 3


def figure_columns(summary: Summary, figures: Sequence[Objective]) -> GridColumns[Any]:
    """Make a column of each figure, for rows that have `runs`. One over its limit is marked."""
    limits = latency_limits(summary.result.plan.limits)

    def cell(figure: Objective, row: Any) -> str:
        value = worst(row.runs, figure.of)
        is_over = (value or 0) > limits.get(figure, math.inf)
        return Bad(figure.cell(value)) if is_over else figure.cell(value)

    return {figure.heading: partial(cell, figure) for figure in figures}


def _metric(path: str, spell: Callable[[Any], str] = number) -> Callable[[Assessment], str]:
    return lambda each: spell(worst(each.runs, attrgetter(path)))


_whole = partial(number, digits=0)
_slots = _metric("slot_occupancy", partial(percent, digits=0))
_POLICY: GridColumns[Assessment] = {"policy": attrgetter("label")}
_MEASUREMENTS = {
    "padding": _metric("padding_share", Objective("padding").cell),
    "max queue age, ms": _metric("queue_age_max_ms", milliseconds),
    "peak RSS, MB": _metric("peak_rss_mb", _whole),
}
_BATCHES: GridColumns[Assessment] = {
    "used": _metric("used_positions", _whole),
    "occupied": _metric("occupied_positions", _whole),
    "padding": _metric("padding_share", percent),
    "slots filled": lambda each: _slots(each) if has_slots(each.info) else "no slots",
    "mean batch": _metric("mean_batch_size", partial(number, digits=2)),
    "req/s": _metric("throughput_per_s"),
}
_PAUSES: GridColumns[Assessment] = {
    "pauses": _metric("pauses", _whole),
    "paused p95": _metric("paused_ms.p95"),
    "paused max": _metric("paused_ms.max"),
}
_WORK: GridColumns[Assessment] = {
    "p50 queue age": _metric("queue_age_ms.p50", milliseconds),
    "max queue age": _metric("queue_age_ms.max", milliseconds),
    "reordered": lambda each: "yes" if any(run.metrics.reordered for run in each.runs) else "no",
    "encoder": _metric("busy_ms", _whole),
    "resting RSS": _metric("resting_rss_mb", _whole),
    "peak RSS": _metric("peak_rss_mb", _whole),
}


def measurements(summary: Summary) -> Iterator[Block]:
    """Tabulate the ranking, with each policy's vectors, latency, padding, queue age and memory."""
    ranking, columns = summary.answer.ranking, dict(_POLICY)
    failing = [each for each in ranking if each.failures]
    if any(run.vectors_checked for each in ranking for run in each.runs):
        columns["vectors"] = _vectors
    if failing or latency_limits(summary.result.plan.limits):
        columns["gates"] = _gates
    left, lost = len(columns), any(each.lost for each in ranking)
    room = 2 if lost or "vectors" in columns else 3
    columns |= {**figure_columns(summary, _deciding_figures(summary)[:room]), **_MEASUREMENTS}
    if lost:
        columns["lost"] = lambda each: LOST.cell(each.lost)
    yield grid("", ranking, columns, left).without_empty_columns()
    for each in failing[:_FAILURES_SHOWN]:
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


def _gates(each: Assessment) -> str:
    is_judged = each.failures or any(run.metrics.counted for run in each.timed_runs)
    return STATUS_WORDS[not each.failures] if is_judged else Moot("not judged")


def _vectors(each: Assessment) -> str:
    """Count the right vectors in the run with the most wrong ones, or else in a timed one."""
    checked = equalities(each.timed_runs) + equalities(each.runs)
    if (found := max(checked, key=attrgetter("failed"), default=None)) is None:
        return NOTHING
    if found.failed or each.has_wrong_vectors:
        return Bad(f"{found.failed:,} of {found.compared:,} WRONG" if found.failed else "WRONG")
    return Good(f"{found.compared:,} of {found.compared:,} right") if found.compared else NOTHING


def distances(summary: Summary) -> Iterator[Block]:
    result = summary.result
    found = {result.engine_of(t.policy): t.from_float32 for t in result.trials if t.from_float32}
    rows = [
        [engine or "", str(each.texts), number(each.mean_cosine, 6), number(each.min_cosine, 6)]
        for engine, each in found.items()
    ]
    headers = ("engine", "texts", "mean cosine", "smallest cosine")
    yield Grid("Each engine's vectors against onnxruntime's float32", headers, rows)


def loads(summary: Summary) -> Iterator[Block]:
    for place, scenario in summary.loads.items():
        if not (policies := summary.at(place)):
            continue
        seen = [each for each in policies if each.runs[0].trial.batches is not None]  # not by URL
        pausing = [each for each in seen if any(run.metrics.pauses for run in each.runs)]
        yield Sentence(describe_scenario(scenario), "heading")
        yield _latencies("Latency, ms", policies, "")
        yield _latencies("Latency of whole calls, ms", policies * has_calls(scenario), "call_")
        yield outcome_table(policies)
        for title, rows, columns in (
            ("Positions, batches and throughput", policies, _BATCHES),
            ("Pauses between layers, ms", pausing, _PAUSES),
            ("Queue and encoder, ms; memory, MB", seen, _WORK),
        ):
            yield grid(title, rows, {**_POLICY, **columns}).without_empty_columns()


def describe_scenario(scenario: Scenario) -> str:
    told = f"{counted(len(scenario.id), 'request')} in {scenario.duration_ns / NS_PER_S:,.1f} s"
    if scenario.rate_per_s:
        told += f", or {per_second(scenario.rate_per_s)} a second"
    if scenario.utilisation is not None:
        told += f" ({scenario.utilisation:.0%} of the baseline's capacity)"
    elif scenario.load != 1:
        told += f" (load {scenario.load:g})"
    return f"{scenario.name}: {told}"


def _latencies(title: str, policies: Sequence[Assessment], prefix: str) -> Grid:
    """Tabulate the latency of texts, or with the prefix `call_` of calls: in all, and by class."""
    names = sorted({name for each in policies for name in each.runs[0].metrics.largest_classes()})
    rows = []
    for name, each in product([None, *names] if names[1:] else [None], policies):
        figures = [Objective(prefix + statistic, name) for statistic in STATISTICS]
        cells = [milliseconds(typical(each.runs, figure.of)) for figure in figures]
        oldest = None if prefix else typical(each.runs, partial(_queue_age_ms, name))
        size = _whole(typical(each.runs, figures[0].samples))
        rows.append([name or "all classes", each.label, size, *cells, milliseconds(oldest)])
    headers = ("class", "policy", "n", *(prefix + each for each in STATISTICS), "max queue age")
    return Grid(title, headers, rows, left=2).without_empty_columns()


def _queue_age_ms(class_name: str | None, metrics: Metrics) -> float | None:
    """Return the longest wait, of a class or of all. A lost request counts as infinitely old."""
    if class_name is None or metrics.queue_age_ms is None:
        return metrics.queue_age_max_ms
    if (own := metrics.classes.get(class_name)) is None:
        return None
    return own.oldest_age_ms if own.completed == own.latency_ms.n else math.inf


def outcome_table(policies: Sequence[Assessment]) -> Grid:
    eventful = any(r.metrics.truncated or r.metrics.reasons for e in policies for r in e.runs)
    # What has no settings is somebody else's function or server.
    kind = "policy" if any(each.info.max_batch for each in policies) else "target"
    columns: GridColumns[Assessment] = {kind: attrgetter("label"), "requests": _tally}
    return grid("Outcomes, over all runs", policies if eventful else [], columns, left=2)


def _tally(each: Assessment) -> str:
    tally: Counter[str] = Counter()
    for run in each.runs:
        tally["completed"] += run.metrics.outcomes[Outcome.COMPLETED]
        tally["of them truncated"] += run.metrics.truncated
        for outcome, reasons in run.metrics.reasons.items():
            tally.update({ending(outcome, why): count for why, count in reasons.items()})
    told = ", ".join(f"{count:,} {what}" for what, count in tally.items() if count)
    return f"{sum(run.metrics.offered for run in each.runs):,} offered: {told}"


def comparisons(summary: Summary) -> Iterator[Block]:
    rows = []
    unknown: dict[str, list[str]] = {}
    for each in summary.contenders:
        if (found := each.comparison) is not None:
            standing = "worse" if found.worse else _STANDINGS[found.standing]
            figures = [NOTHING, NOTHING, "0"]
            if ratio := found.shown:
                figures = [times(ratio.ratio), bounds(ratio) or NOTHING, str(ratio.pairs)]
            traffic = found.traffic_interval
            figures.append(bounds(traffic) if traffic else NOTHING)
            if why := found.interval and found.traffic_note:
                unknown.setdefault(why, []).append(each.label)
            rows.append([each.label, Bad("fails a gate") if each.failures else standing, *figures])
    title = f"Against {summary.labels[0]}, on {summary.objective.words} (lower is better)"
    headers = ("policy", "standing", "ratio", "95% interval", "pairs", "on other traffic")
    yield Grid(title, headers, rows, left=2)
    for why, labels in unknown.items():
        told = f"The ratio on other traffic cannot be estimated for {', '.join(labels)}: {why}."
        yield Sentence(told, "note")


def gates(summary: Summary) -> Iterator[Block]:
    """Make a table for each gate. A check that reads alike for every policy is given once."""
    checks = [("all", check) for check in summary.shared_checks]
    checks += [(each.label, check) for each in summary.contenders for check in each.checks]
    for gate, title in GATES.items() if summary.result.trials else ():
        holders: dict[str, dict[tuple[str, str], list[str]]] = {}
        for label, check in checks:
            if check.gate == gate:
                reading = STATUS_WORDS[check.passed], check.evidence
                holders.setdefault(check.name, {}).setdefault(reading, []).append(label)
        rows = [
            [name, "all" if len(labels) == len(summary.labels) > 1 else ", ".join(labels), *reading]
            for name, readings in holders.items()
            for reading, labels in readings.items()
        ]
        yield Grid(f"Gate {gate}: {title}", ("check", "policy", "status", "evidence"), rows, left=4)
