"""The figures of each load, the comparisons and the gates, as tables."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter

from harness.measuring.metrics.metrics import Metrics, has_calls, has_slots
from harness.measuring.metrics.objective import Objective
from harness.measuring.metrics.runs import Run, ending, typical
from harness.measuring.records.result import PolicyInfo, Scenario
from harness.measuring.verdict.comparison import bounds, times
from harness.measuring.verdict.gates import GATES
from harness.measuring.verdict.summary import Summary
from harness.report.page import Block, Grid, GridColumns, Sentence, grid
from harness.report.text import NOTHING, Bad, Good, Moot, milliseconds, number, per_second, percent
from harness.scheduling.request import NS_PER_S, Outcome
from harness.system.messages import counted
from harness.system.percentiles import STATISTICS

STATUS_WORDS = {True: Good("pass"), False: Bad("FAIL"), None: Moot("not applicable")}
_STANDINGS = {"wins": Good("better"), "loses": "not better", "open": "cannot tell"}

Group = tuple[PolicyInfo, Sequence[Run]]


def _median(path: str, spell: Callable[[float | None], str] = number) -> Callable[[Group], str]:
    """A column of one of the metrics: its median over each policy's valid runs."""
    return lambda group: spell(typical(group[1], attrgetter(path)))


def _vectors(group: Group) -> str:
    checked = [run.vectors_equal for run in group[1] if run.vectors_checked]
    return NOTHING if not checked else Good("equal") if all(checked) else Bad("WRONG")


_whole = partial(number, digits=0)
_slots = _median("slot_occupancy", partial(percent, digits=0))
_LATENCY: GridColumns[Group] = {
    "n": _median("counted", _whole),
    **{statistic: _median(f"latency_ms.{statistic}", milliseconds) for statistic in STATISTICS},
    "req/s": _median("throughput_per_s"),
    "vectors": _vectors,
}
_CALLS: GridColumns[Group] = {
    "calls": _median("call_latency_ms.n", _whole),
    **{f"call_{each}": _median(f"call_latency_ms.{each}", milliseconds) for each in STATISTICS},
}
_BATCHES: GridColumns[Group] = {
    "used": _median("used_positions", _whole),
    "occupied": _median("occupied_positions", _whole),
    "padding": _median("padding_share", percent),
    "slots filled": lambda group: _slots(group) if has_slots(group[0]) else "token-bound",
    "mean batch": _median("mean_batch_size", partial(number, digits=2)),
}
_PAUSES: GridColumns[Group] = {
    "pauses": _median("pauses", _whole),
    "paused p95": _median("paused_ms.p95"),
    "paused max": _median("paused_ms.max"),
}
_WORK: GridColumns[Group] = {
    "p50 queue age": _median("queue_age_ms.p50", milliseconds),
    "max queue age": _median("queue_age_ms.max", milliseconds),
    "reordered": lambda group: "yes" if any(run.metrics.reordered for run in group[1]) else "no",
    "encoder": _median("busy_ms", _whole),
    "resting RSS": _median("resting_rss_mb", _whole),
    "peak RSS": _median("peak_rss_mb", _whole),
}


def loads(summary: Summary) -> Iterator[Block]:
    for place, scenario in summary.loads.items():
        groups = summary.runs_at(place)
        seen = [group for group in groups if group[1][0].trial.batches is not None]  # not by URL
        pausing = [group for group in seen if any(run.metrics.pauses for run in group[1])]
        if groups:
            yield Sentence(describe_scenario(scenario), "heading")
        yield _by_policy("Latency, ms", groups, _LATENCY)
        yield _by_policy("Latency of whole calls, ms", groups * has_calls(scenario), _CALLS)
        yield _classes(groups, has_calls(scenario))
        yield outcome_table(groups)
        yield _by_policy("Positions and batches", seen, _BATCHES)
        yield _by_policy("Pauses between layers, ms", pausing, _PAUSES)
        yield _by_policy("Queue and encoder, ms; memory, MB", seen, _WORK)


def describe_scenario(scenario: Scenario) -> str:
    told = f"{counted(len(scenario.id), 'request')} in {scenario.duration_ns / NS_PER_S:,.1f} s"
    if scenario.rate_per_s:
        told += f", or {per_second(scenario.rate_per_s)} a second"
    if scenario.utilisation is not None:
        told += f" ({scenario.utilisation:.0%} of the baseline's capacity)"
    elif scenario.load != 1:
        told += f" (load {scenario.load:g})"
    return f"{scenario.name}: {told}"


def _by_policy(
    title: str, groups: Sequence[Group], columns: GridColumns[Group], left: int = 1
) -> Grid:
    return grid(title, groups, {"policy": lambda group: group[0].label, **columns}, left)


def _classes(groups: Sequence[Group], calls: bool) -> Grid:
    rows, figures = [], ("p50", "p95", *("call_p50", "call_p95") * calls)
    for policy, runs in groups:
        for name in runs[0].metrics.largest_classes():
            oldest = milliseconds(typical(runs, partial(_queue_age_ms, name)))
            cells = [milliseconds(typical(runs, Objective(s, name).of)) for s in figures]
            size = runs[0].metrics.classes[name].latency_ms.n
            rows.append([name, policy.label, number(size, 0), *cells, oldest])
    several = len({row[0] for row in rows}) > 1
    rows.sort(key=lambda row: row[0])
    headers = ("class", "policy", "n", *figures, "max queue age")
    return Grid("Latency by class, ms", headers, rows if several else [], left=2)


def _queue_age_ms(class_name: str, metrics: Metrics) -> float | None:
    """Return a class's longest wait. A lost request counts as infinitely old."""
    if (own := metrics.classes.get(class_name)) is None:
        return None
    return own.oldest_age_ms if own.completed == own.latency_ms.n else math.inf


def outcome_table(groups: Sequence[Group]) -> Grid:
    eventful = any(r.metrics.truncated or r.metrics.reasons for _, runs in groups for r in runs)
    return _by_policy(
        "Outcomes, over all runs", groups if eventful else [], {"requests": _tally}, 2
    )


def _tally(group: Group) -> str:
    tally: Counter[str] = Counter()
    for run in group[1]:
        tally["completed"] += run.metrics.outcomes[Outcome.COMPLETED]
        tally["of them truncated"] += run.metrics.truncated
        for outcome, reasons in run.metrics.reasons.items():
            tally.update({ending(outcome, why): count for why, count in reasons.items()})
    told = ", ".join(f"{count:,} {what}" for what, count in tally.items() if count)
    return f"{sum(run.metrics.offered for run in group[1]):,} offered: {told}"


def comparisons(summary: Summary) -> Iterator[Block]:
    rows = []
    unknown: dict[str, list[str]] = {}
    for contender in summary.contenders:
        if (found := contender.comparison) is not None:
            standing = "worse" if found.worse else _STANDINGS[found.standing]
            figures = [NOTHING, NOTHING, "0"]
            if ratio := found.shown:
                figures = [times(ratio.ratio), bounds(ratio) or NOTHING, str(ratio.pairs)]
            traffic = found.traffic_interval
            figures.append(bounds(traffic) if traffic else NOTHING)
            if why := found.interval and found.traffic_note:
                unknown.setdefault(why, []).append(contender.info.label)
            standing = Bad("fails a gate") if contender.failures else standing
            rows.append([contender.info.label, standing, *figures])
    title = f"Against {summary.labels[0]}, on {summary.objective.words} (lower is better)"
    headers = ("policy", "standing", "ratio", "95% interval", "pairs", "on other traffic")
    yield Grid(title, headers, rows, left=2)
    for why, labels in unknown.items():
        told = f"The ratio on other traffic cannot be estimated for {', '.join(labels)}: {why}."
        yield Sentence(told, "note")


def gates(summary: Summary) -> Iterator[Block]:
    """A table for each gate. A check that reads alike for every policy is given once."""
    checks = [("all", check) for check in summary.shared_checks]
    checks += [(each.info.label, check) for each in summary.contenders for check in each.checks]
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
