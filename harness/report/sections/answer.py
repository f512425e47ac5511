"""What stands beside the verdict, on a page's first screen and in the terminal alike."""

from collections.abc import Iterator

from harness.analysis.calls import has_calls
from harness.analysis.gates import failures
from harness.analysis.metrics import Objective
from harness.analysis.runs import by_load, typical
from harness.analysis.summary import Summary
from harness.analysis.tradeoffs import NOTABLE, Price, prices
from harness.analysis.verdict import Assessment
from harness.report.blocks import Block, Grid, Sentence, warn
from harness.report.text import NOTHING, Bad, Good, milliseconds, number, percent
from harness.report.words.advice import tell
from harness.report.words.checks import GATES
from harness.report.words.verdict import bounds, rollback
from harness.report.words.warnings import warning

_FAULTS = {"raise": "raises an error", "die": "dies", "stall": "stalls"}
_PRICES_NAMED = 3


def injected(summary: Summary) -> Iterator[Block]:
    conditions = summary.result.plan.conditions
    flags = [f"--inject {conditions.inject}"] if conditions.inject else []
    flags += [f"a worker {_FAULTS[f.kind]} at {f.at_ms:,g} ms (--fault)" for f in conditions.faults]
    if flags:
        yield Sentence(f"A failure was injected on purpose: {'; '.join(flags)}.", "warning")


def warnings(summary: Summary) -> Iterator[Block]:
    return (warn(warning(found)) for found in summary.caveats)


def advice(summary: Summary) -> Iterator[Block]:
    for a in map(tell, summary.advice):
        yield Sentence(
            f"Advice for {a.policy}: {a.symptom}, because {a.mechanism}. Next, {a.change}."
        )
    if criterion := rollback(summary):
        yield Sentence(criterion)


def who_pays(summary: Summary) -> list[Sentence]:
    if (found := prices(summary)) is None:
        return []
    winner = summary.contenders[summary.chosen or 0]
    if not found:
        told = f"no class's median or p95 is {NOTABLE - 1:.0%} above the baseline's"
        costs = {"encoder time": Objective("encoder-time"), "memory": Objective("peak-rss")}
        seen = [name for name, cost in costs.items() if typical(winner.timed_runs, cost.of)]
        rest = f", nor is {' or '.join(seen)}" if seen else ""
        return [Sentence(f"Who pays: {told}{rest}.")]
    several = len(by_load(winner.runs)) > 1
    named = [_describe_price(price, several) for price in found[:_PRICES_NAMED]]
    more = f"; and {len(found) - len(named):,} more" if len(found) > len(named) else ""
    return [Sentence(f"Who pays: under {winner.info.label}, {'; '.join(named)}{more}.")]


def _describe_price(price: Price, name_the_load: bool) -> str:
    figure = price.figure
    what = figure.words
    if figure.is_latency:
        what = f"the {figure.figure.replace('p50', 'median')} of {figure.class_name} requests"
    where = f" at {price.scenario}" if name_the_load else ""
    if price.winner == float("inf"):
        return f"{what}{where} lands on a request that never completed"
    return (
        f"{what}{where} rises from {number(price.baseline)} to {number(price.winner)} "
        f"{figure.unit} ({price.ratio:.1f} times)"
    )


def next_steps(summary: Summary) -> Iterator[Block]:
    """Policies that fail alike share a sentence."""
    labels: dict[tuple[str, str], list[str]] = {}
    for step in map(tell, summary.next_steps):
        why = f"Why: {step.symptom}; {step.mechanism}."
        labels.setdefault((step.change, why), []).append(step.policy)
    for (change, why), names in labels.items():
        yield Sentence(f"Next, for {', '.join(names)}: {change}.", "step", why)


def scoreboard(summary: Summary) -> Iterator[Block]:
    """A row for each policy, with the columns that decide first."""
    objective, p95 = Objective.parse(summary.result.plan.objective), Objective("p95")
    columns = [(p95, n, f"{load.name} p95, ms") for n, load in summary.loads.items()]
    if len(columns) == 1:
        calls = [Objective("call_p95")] * has_calls(summary.loads[columns[0][1]])
        figures = dict.fromkeys([objective, p95, *calls, Objective("p50"), Objective("padding")])
        columns = [(figure, columns[0][1], _heading(figure)) for figure in figures]
    headers = ["policy", "gates", *(heading for _, _, heading in columns)]
    if compared := len(summary.contenders) > 1:
        headers.append(f"{objective.words} " * objective.is_latency + "ratio (95% interval)")
    rows = [
        [each.info.label, _gates(summary, each)]
        + [_amount(figure, typical(each.runs_at(load), figure.of)) for figure, load, _ in columns]
        + [_ratio(each)] * compared
        for each in summary.contenders
    ]
    yield Grid("", headers, rows, left=2)
    gaps = ["latency, since no --slo was given"] if summary.result.plan.limits is None else []
    if not any(contender.vectors_checked for contender in summary.contenders):
        gaps.append("vectors, since none was checked")
    if gaps and summary.result.reproduction is None:
        yield Sentence(f"The gates do not judge {', or '.join(gaps)}.", "note")


def _heading(figure: Objective) -> str:
    name = figure.figure.replace("-", " ").replace("rss", "RSS")
    name = f"{figure.class_name} {name}" if figure.class_name else name
    return name if figure.is_counted else f"{name}, {figure.unit}"


def _amount(figure: Objective, value: float | None) -> str:
    if figure.unit == "share":
        return percent(value)
    return milliseconds(value) if figure.is_latency else number(value, 0)


def _gates(summary: Summary, contender: Assessment) -> str:
    checks = [*summary.shared_checks, *contender.checks]
    if failed := sorted({check.gate for check in failures(checks)}):
        return Bad(f"FAIL {', '.join(GATES[gate] for gate in failed)}")
    if not contender.runs:
        return "not run"
    if any(check.gate == 4 and check.passed for check in checks):
        return Good("pass")
    return Good("correct") if contender.vectors_checked else "not judged"


def _ratio(contender: Assessment) -> str:
    if contender.comparison is None:
        return "baseline"
    ratio = contender.comparison.interval
    return f"{ratio.ratio:,.2f}{bounds(ratio, ' ({})')}" if ratio else NOTHING
