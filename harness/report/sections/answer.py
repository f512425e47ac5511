"""What stands beside the verdict, on a page's first screen and in the terminal alike."""

import math
from collections.abc import Iterator

from harness.analysis.calls import has_calls
from harness.analysis.comparison import Comparison, compare
from harness.analysis.gates import failures
from harness.analysis.metrics import Objective, limits_on
from harness.analysis.ruling import Assessment, Undecided
from harness.analysis.runs import typical
from harness.analysis.summary import Summary
from harness.analysis.warnings import weakens_verdict
from harness.core.words import counted
from harness.report.blocks import Block, Grid, Sentence, warn
from harness.report.text import NOTHING, Bad, Good, number
from harness.report.words.advice import tell
from harness.report.words.checks import GATES, topic
from harness.report.words.comparison import amount, bounds, times
from harness.report.words.verdict import rollback
from harness.report.words.warnings import warning

_FAULTS = {"raise": "raises an error", "die": "dies", "stall": "stalls"}
_LIMITS_SHOWN = 3


def injected(summary: Summary) -> Iterator[Block]:
    conditions = summary.result.plan.conditions
    flags = [f"--inject {conditions.inject}"] if conditions.inject else []
    flags += [f"a worker {_FAULTS[f.kind]} at {f.at_ms:,g} ms (--fault)" for f in conditions.faults]
    if flags:
        yield Sentence(f"A failure was injected on purpose: {'; '.join(flags)}.", "warning")


def warnings(summary: Summary) -> Iterator[Block]:
    return (warn(warning(found)) for found in summary.caveats if not weakens_verdict(found))


def doubts(summary: Summary) -> Iterator[Block]:
    """The warnings that belong beside the verdict."""
    return (warn(warning(found)) for found in summary.caveats if weakens_verdict(found))


def advice(summary: Summary) -> Iterator[Block]:
    for a in map(tell, summary.advice):
        yield Sentence(
            f"Advice for {a.policy}: {a.symptom}, because {a.mechanism}. Next, {a.change}."
        )


def release(summary: Summary) -> Iterator[Block]:
    """A review's four gates, for the policy to run or else the baseline, and its way back."""
    if not (criterion := rollback(summary)):
        return
    contender, told = summary.contenders[summary.chosen or 0], []
    for gate, name in GATES.items():
        seen = {c.passed for c in (*summary.shared_checks, *contender.checks) if c.gate == gate}
        status = "FAIL" if False in seen else "pass" if True in seen else "not shown"
        told.append(f"{name} {status}")
    yield Sentence(f"Gates for {contender.info.label}: {', '.join(told)}.")
    yield Sentence(criterion)


def distances(summary: Summary) -> Iterator[Block]:
    result = summary.result
    found = {result.engine_of(t.policy): t.from_float32 for t in result.trials if t.from_float32}
    rows = [
        [engine or "", str(each.texts), number(each.mean_cosine, 6), number(each.min_cosine, 6)]
        for engine, each in found.items()
    ]
    headers = ("engine", "texts", "mean cosine", "smallest cosine")
    yield Grid("Each engine's vectors against onnxruntime's float32", headers, rows)


def next_steps(summary: Summary) -> Iterator[Block]:
    """Policies that fail alike share a sentence."""
    if isinstance(reason := summary.ruling.reason, Undecided) and reason.baseline:
        return  # The verdict names the next step: more rounds of a policy that passes.
    labels: dict[tuple[str, str], list[str]] = {}
    for step in map(tell, summary.next_steps):
        why = f"Why: {step.symptom}; {step.mechanism}."
        labels.setdefault((step.change, why), []).append(step.policy)
    for (change, why), names in labels.items():
        yield Sentence(f"Next, for {', '.join(names)}: {change}.", "step", why)


def scoreboard(summary: Summary) -> Iterator[Block]:
    """A row for each policy, with the columns that decide first."""
    lead, columns = summary.ruling.lead, _columns(summary)
    if len(summary.contenders) > 1:
        ratios = [_against_baseline(summary, each) for each in summary.contenders[1:]]
        figure = lead.figure if lead else summary.objective
        bounded = any(each and each.interval and each.interval.bounded for each in ratios)
        heading = f"{figure.name} " * figure.is_latency + "ratio" + " (95% interval)" * bounded
        columns[heading] = ["baseline", *map(_ratio, ratios)]
    rows = [
        [each.info.label, _gates(summary, each), *cells]
        for each, *cells in zip(summary.contenders, *columns.values(), strict=True)
    ]
    yield Grid("", ["policy", "gates", *columns], rows, left=2)
    gaps = ["latency, since no --slo was given"] if summary.result.plan.limits is None else []
    if not any(contender.vectors_checked for contender in summary.contenders):
        gaps.append("vectors, since none was checked")
    told = "Latency leaves out tokenising and HTTP."
    if any(trial.batches is None for trial in summary.result.trials):
        told = "Latency is as the client saw it, with the batcher's tokenising and any HTTP."
    if gaps and summary.result.reproduction is None:
        told += f" The gates do not judge {', or '.join(gaps)}."
    yield Sentence(told, "note")


def _columns(summary: Summary) -> dict[str, list[str]]:
    """The figure that decided, the limited ones and the objective. A missed limit is marked."""
    plan, lead, loads = summary.result.plan, summary.ruling.lead, summary.loads
    objective, first = summary.objective, next(iter(loads.values()))
    limits = limits_on(plan.limits, first)
    columns: dict[str, list[str]] = {}

    def add(figure: Objective, places: list[int], where: str = "") -> None:
        cells = []
        for each in summary.contenders:
            values = [typical(each.runs_at(place), figure.of) for place in places]
            value = max((value for value in values if value is not None), default=None)
            mark = Bad if (value or 0) > limits.get(figure, math.inf) else None
            cells.append(mark(amount(figure, value)) if mark else amount(figure, value))
        name = figure.name.replace("rss", "RSS").replace("outcomes", "not completed")
        name = name if figure.is_latency else name.replace("-", " ")
        heading = name + where * (len(loads) > 1) + f", {figure.unit}" * (not figure.is_counted)
        if not any(cells == own and other.startswith(name) for other, own in columns.items()):
            columns[heading] = cells

    if lead and (places := _places(lead)) and len(places) == 1:
        add(lead.figure, places, f" at {loads[places[0]].name}")
    failed = {check.name for each in summary.contenders for check in each.failures}
    for figure in sorted(limits, key=lambda each: each.name not in failed)[:_LIMITS_SHOWN]:
        add(figure, list(loads), " at its worst")
    if len(loads) == 1:
        usual = [
            "p95",
            *["call_p95"] * has_calls(first),
            *["p50", "padding"] * (not columns or not limits),
        ]
        for figure in (objective, *map(Objective, usual)):
            add(figure, list(loads))
    elif not limits or not (lead and lead.figure in limits and len(lead.values) == 1):
        for place, load in loads.items():
            add(objective, [place], f" at {load.name}")
    return columns


def _places(found: Comparison) -> list[int]:
    """The loads that it covers."""
    return [run.trial.scenario for pairs in found.rounds[:1] for run, _ in pairs]


def _against_baseline(summary: Summary, contender: Assessment) -> Comparison | None:
    """On the figure that decided."""
    lead = summary.ruling.lead
    if lead is None or not (places := _places(lead)):
        return contender.comparison
    ours, theirs = (
        [run for place in places for run in each.runs_at(place)]
        for each in (contender, summary.contenders[0])
    )
    return compare(lead.plan, ours, theirs, lead.model_error, lead.figure)


def _gates(summary: Summary, contender: Assessment) -> str:
    checks = [*summary.shared_checks, *contender.checks]
    if failed := dict.fromkeys(map(topic, failures(checks))):
        return Bad(f"FAIL {', '.join(failed)}")
    if not contender.runs:
        return "not run"
    if any(check.gate == 4 and check.passed for check in checks):
        return Good("pass")
    return Good("correct") if contender.vectors_checked else "not judged"


def _ratio(found: Comparison | None) -> str:
    if found is None or (ratio := found.shown) is None:
        return NOTHING
    return times(ratio.ratio) + (bounds(ratio, " ({})") or f" in {counted(ratio.pairs, 'round')}")
