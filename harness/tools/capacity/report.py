"""The verdict of a capacity search, and its table."""

from collections.abc import Iterator, Sequence

from harness.measuring.display.document import with_specs
from harness.measuring.given_options import repeat_command
from harness.measuring.metrics.runs import Run
from harness.measuring.records.result import Decision, Result
from harness.measuring.verdict.answer import (
    NOTHING_TO_RUN,
    command_to_use,
    unfinished_fields,
    what_to_run,
)
from harness.measuring.verdict.comparison import bounds
from harness.measuring.verdict.gates import TOLERANCE, Check
from harness.measuring.verdict.ranking import Answer, Assessment
from harness.measuring.verdict.statistics import Interval, standing_above
from harness.measuring.verdict.summary import Advice, Caveat, Summary, Tool
from harness.measuring.verdict.warnings import busy_machine
from harness.report.chart import Chart, Look
from harness.report.page import Block, Fields, Place, Section, Sentence, grid
from harness.report.text import NOTHING, from_to, number, per_second
from harness.system.messages import counted
from harness.tools.capacity.charts import capacity_chart
from harness.tools.capacity.record import (
    CAPACITY,
    LoadPoint,
    PolicyCapacity,
    fastest_first,
    first_break,
    points_of,
)


def _rows(result: Result) -> list[PolicyCapacity]:
    capacity = CAPACITY.of(result)
    return capacity.policies if capacity else []


def _checks(result: Result, policy: int, _runs: Sequence[Run]) -> Iterator[Check]:
    for row in _rows(result)[policy : policy + 1]:
        if not all(point.vectors_equal for point in row.points):
            yield Check(3, TOLERANCE, False, "a replay gave wrong vectors")
        if not row.load and result.finished:
            broke = first_break(row, result.plan.limits) or "it misses the limits"
            yield Check(0, "highest rate", False, f"even at the lowest rate, {broke}")


def _decide(result: Result, contenders: Sequence[Assessment]) -> Answer:
    """The usual rule, with the highest rate for the objective."""
    rows = _rows(result)
    rates = [row.rate_per_s or 0 for row in rows] or [0] * len(contenders)
    ranking = sorted(contenders, key=lambda each: (each.faults, -rates[each.number]))
    best, baseline = ranking[0], contenders[0]
    if not result.finished or best.failures:
        decision: Decision = "none_passes" if result.finished else "inconclusive"
        return Answer(decision, ranking, None if best.failures else best)
    standing = "wins" if baseline.failures else "loses"
    if best is not baseline and not baseline.failures:
        standing = standing_above(_gain(result, rows[best.number], rows[0]), result.plan.min_gain)
    if standing == "open" or not all(point.valid for row in rows for point in _at_the_edge(row)):
        return Answer("inconclusive", ranking, best if baseline.failures else baseline)
    return (
        Answer("adopt", ranking, best) if standing == "wins" else Answer("keep", ranking, baseline)
    )


def _gain(result: Result, ours: PolicyCapacity, theirs: PolicyCapacity) -> Interval:
    """The ratio of two rates, with what the search could have got wrong."""
    assert ours.rate_per_s and theirs.rate_per_s and ours.range_per_s and theirs.range_per_s
    ratio = ours.rate_per_s / theirs.rate_per_s
    if result.basis == "measured":
        (low, high), (least, most) = ours.range_per_s, theirs.range_per_s
        return Interval(ratio, low / most, high / least)
    slack = 1 + result.provenance.fit_error  # The machine's drift moves both alike.
    return Interval(ratio, ratio / slack, ratio * slack)


def _at_the_edge(row: PolicyCapacity) -> list[LoadPoint]:
    held = [point for point in points_of(row, passed=True) if point.load == row.load]
    return held + points_of(row, passed=False)[:1]


def _explain(summary: Summary) -> Fields:
    result, chosen, rows = summary.result, summary.answer.chosen, _rows(summary.result)
    if not result.finished:
        return unfinished_fields(summary)
    if chosen is None:
        best = summary.answer.ranking[0]
        why = f"No policy holds the limits. Under {best.label}, {best.failures[0].finding}."
        sure = f"{best.label} was tried at {counted(len(rows[best.number].points), 'rate')}."
        cost = "More replicas would not help any of these policies."
        return Fields(NOTHING_TO_RUN, why, sure, cost, repeat_command(result, "simulate"))

    def holds(each: Assessment) -> str:
        if each.failures:
            return f"Under {each.label}, {each.failures[0].finding}."
        rate = per_second(rows[each.number].rate_per_s)
        return f"{each.label} holds the limits up to {rate} requests a second."

    row, others = rows[chosen.number], [e for e in summary.answer.ranking if e is not chosen]
    rivals = [summary.contenders[0]] if chosen.number else others[:1]
    sure = (
        f"The rate of {chosen.label} lies in {from_to(row.range_per_s or (None, None))} a second."
    )
    for rival in (each for each in rivals if not each.failures):
        gain = _gain(result, row, rows[rival.number])
        caution = ", which is inconclusive" if summary.answer.decision == "inconclusive" else ""
        sure += f" {chosen.label} holds {bounds(gain)} times the rate of {rival.label}{caution}."
    broke = first_break(row, result.plan.limits)
    cost = f"Just above its highest rate, under {chosen.label}, "
    cost += f"{broke or 'the queue grows without end'}."
    if row.workers_needed and (capacity := CAPACITY.of(result)):
        replicas = row.workers_needed // result.plan.conditions_of(row.policy).workers
        target = f"For {capacity.target_rate_per_s:g} a second"
        cost += f" {target}, {chosen.label} needs {counted(replicas, 'replica')}."
    step = (
        command_to_use(summary)
        if result.basis == "measured"
        else repeat_command(result, more=["--measure"])
    )
    return Fields(what_to_run(summary), " ".join(map(holds, [chosen, *rivals])), sure, cost, step)


def _next_steps(summary: Summary) -> list[Advice]:
    change = "run `simulate` with the same trace and limits, to find the requests at fault"
    return [
        Advice(each.label, each.failures[0].finding, "more replicas would not help", change)
        for each in summary.contenders
        if each.failures
    ]


def _warnings(summary: Summary) -> Iterator[Caveat]:
    rows = _rows(summary.result)
    for row in rows:
        missed, held = points_of(row, passed=False), points_of(row, passed=True)
        if missed and held and missed[0].load < held[-1].load:
            yield Caveat(
                f"{summary.labels[row.policy]} holds the limits at {held[-1].rate_per_s:,.2f} "
                f"requests a second, but not at the lower rate of {missed[0].rate_per_s:,.2f}."
            )
    if not all(point.valid for row in rows for point in _at_the_edge(row)):
        yield Caveat("A replay that sets a rate was invalid. Run it again on a quiet machine.")
    if summary.result.plan.interleave:
        yield from busy_machine(
            [p.waited_share for row in rows for p in row.points if p.waited_share is not None]
        )


def highest_rates(summary: Summary) -> Iterator[Block]:
    result = summary.result
    if (capacity := CAPACITY.of(result)) is None:
        return

    def what_breaks(row: PolicyCapacity) -> str:
        if row.open_ended and row.load:
            return "saturation"
        return first_break(row, result.plan.limits) or NOTHING

    cpus, target = capacity.replica_cpus, capacity.target_rate_per_s or 0
    columns = {
        "policy": lambda row: summary.labels[row.policy],
        "what breaks first": what_breaks,
        "req/s": lambda row: "none" if row.rate_per_s is None else number(row.rate_per_s),
        "range": lambda row: from_to(row.range_per_s) if row.range_per_s else NOTHING,
        "× the trace's rate": lambda row: number(row.load, 2),
        "predicted": lambda row: number(row.predicted_rate_per_s),
        "with HTTP": lambda row: number(row.replica_rate_per_s if cpus else None),
        f"workers for {target:g}/s": lambda row: number(row.workers_needed, 0),
    }
    title = f"The highest rate that holds the limits, {result.basis}"
    yield grid(title, fastest_first(capacity), columns, left=2).without_empty_columns()
    includes = "These rates leave out the time for HTTP and tokenising."
    if cpus:
        front = f"the HTTP process, which shares {cpus:g} CPU{'s' * (cpus != 1)} with the workers"
        includes = f"These rates include {front}."
        if result.basis == "measured":
            includes = f"The replays leave out {front}. What that costs is predicted."
    if any(row.workers_needed for row in capacity.policies):
        includes += (
            " The count of workers is for replicas like this one, each with CPUs of its own and "
            "traffic of this shape. It has no margin: `tune` confirms a rate on the real server."
        )
    yield Sentence(includes, "note")


def _charts(summary: Summary, looks: list[Look]) -> list[Chart]:
    capacity = CAPACITY.of(summary.result)
    return [capacity_chart(capacity, summary.result.plan.limits, looks)] if capacity else []


TOOL = Tool(
    parts=[CAPACITY],
    checks=_checks,
    compares=False,
    decide=_decide,
    explain=_explain,
    next_steps=_next_steps,
    warnings=_warnings,
    sections=[Section(highest_rates, Place.FIRST_SCREEN | Place.FULL)],
    charts=_charts,
    document=lambda s: {"capacity": with_specs(CAPACITY.of(s.result), s.result.plan)},
)
