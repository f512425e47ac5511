"""A sweep's verdict and its tables."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from harness.measuring.display.document import run_document
from harness.measuring.display.tables import STATUS_WORDS, figure_columns
from harness.measuring.given_options import repeat_command
from harness.measuring.metrics.objective import Objective
from harness.measuring.metrics.runs import Run
from harness.measuring.records.result import Result
from harness.measuring.verdict import answer
from harness.measuring.verdict.summary import Summary, Tool
from harness.report.page import Block, Fields, Grid, Place, Section, grid
from harness.report.text import NOTHING, Bad, joined, per_second
from harness.system.messages import counted
from harness.tools.predict.report import as_multiple, bound_of, distance
from harness.tools.sweep.charts import sweep_gallery
from harness.tools.sweep.points import (
    SWEEP,
    Point,
    best_at,
    crossovers,
    decide_sweep,
    deciding_figures,
    setting,
    spelled,
    sweep_values,
    swept,
)

_P95 = Objective("p95")
_ROWS_IN_BRIEF, _BEST_ROWS, _CROSSOVERS_IN_BRIEF = 30, 12, 6


def _is_long(summary: Summary) -> bool:
    return len(swept(summary).points) > _ROWS_IN_BRIEF


def every_point(summary: Summary) -> Iterator[Block]:
    """By contest, and each point once, though it may stand in several."""
    found = swept(summary)
    yield _table(summary, "", [p for at, _ in found.contests for p in found.points if p.meets(at)])


def best_points(summary: Summary) -> Iterator[Block]:
    contests = swept(summary).contests
    each = max(_BEST_ROWS // len(contests), 1)
    where = f" at each {' and '.join(contests[0][0])}" if contests[0][0] else ""
    title = f"The best {counted(each, 'point')}{where}, of {len(swept(summary).points):,}"
    yield _table(summary, title, [point for _, rivals in contests for point in rivals[:each]])


def _table(summary: Summary, title: str, points: list[Point]) -> Block:
    result, deciding, names = summary.result, deciding_figures(summary), swept(summary).sweep.varied
    shown = [*dict.fromkeys([*deciding, _P95, Objective("p50"), Objective("padding")])]
    columns: dict[str, Callable[[Point], str]] = {
        "policy": lambda point: point.policy,
        **{name: lambda p, name=name: spelled(p.values.get(name, NOTHING)) for name in names},
        "requests a second": lambda p: per_second(p.rate_per_s) if "load" in names else NOTHING,
        **figure_columns(summary, shown[: max(4, len(deciding))]),
        "p95 / floor": lambda point: as_multiple(distance(result, point.runs, _P95)),
    }
    if result.plan.limits or not all(point.holds for point in points):
        columns["gates"] = lambda point: STATUS_WORDS[point.holds]
    return grid(title, dict.fromkeys(points), columns).without_empty_columns()


def winners(summary: Summary) -> Iterator[Block]:
    """Map who wins where, over the two names that have most values."""
    found, objective = swept(summary), summary.objective
    if len(found.axes) < 2 or not found.points:
        return
    (along, across, *_), rows = found.axes, []
    for value in found.sweep.varied[along]:
        rows.append([spelled(value)])
        if along == "load":
            rows[-1][0] += f" ({per_second(found.rate_at(float(value or 0)))} a second)"
        for other in found.sweep.varied[across]:
            best = best_at(found.points, {along: value, across: other})
            told = f"{best.policy}: {objective.cell(best.score)}" if best else NOTHING
            rows[-1].append(Bad(f"{told}, FAIL") if best and not best.holds else told)
    headers = [along, *(setting({across: other}) for other in found.sweep.varied[across])]
    title = f"The best policy at each {along} and {across}, and its {objective.heading}"
    yield Grid(title, headers, rows)


def crossings(summary: Summary, most: int | None = _CROSSOVERS_IN_BRIEF) -> Iterator[Block]:
    """Those of the contenders that lead somewhere come first."""
    found, plan = swept(summary), summary.result.plan
    leaders = {rivals[0].label for _, rivals in found.contests}
    crossed = sorted(
        crossovers(found, plan.min_gain),
        key=lambda each: (-len({each.ahead_below, each.ahead_above} & leaders), each.load),
    )
    shown = crossed[: most or 100]
    part = f" ({len(shown)} of {len(crossed):,})" if len(shown) < len(crossed) else ""
    yield grid(
        f"Crossovers{part}, where a lead of over {plan.min_gain:.0%} changes sides",
        shown,
        {
            "ahead below": lambda each: each.ahead_below,
            "ahead above": lambda each: each.ahead_above,
            "near load": lambda each: f"{each.load:.3g}",
            "requests a second": lambda each: per_second(found.rate_at(each.load)),
            "between": lambda each: " and ".join(map(spelled, each.between)),
        },
        left=2,
    )


def _explain(summary: Summary) -> Fields:
    found, objective = swept(summary), summary.objective
    if not all(each.timed_runs for each in summary.contenders):
        return answer.unfinished_fields(summary)
    best, *others = found.ranking
    points = [point for point in found.points if point.label == best.label]
    size = counted(len(found.points), "point")
    if found.chosen is None:
        why = f"None of the {size} holds the limits with right vectors."
        cost, step = "Any of these settings would fail a gate.", "Try lower loads, or more workers."
        policies = joined(list(dict.fromkeys(point.policy for point in found.points)))
        sure = f"That holds for the settings of {policies} that were tried."
        return Fields(answer.NOTHING_TO_RUN, why, sure, cost, step)
    firsts = {rivals[0] for _, rivals in found.contests}
    leads = [point for point in points if point.holds and point in firsts]
    at = max(leads or [p for p in points if p.holds], key=lambda point: point.rate_per_s or 0)
    load = at.runs[0].trial.scenario
    why = " ".join(answer.under(summary, each, objective, load) for each in (best, *others[:1]))
    if others and len(points) > 1:
        rates = [per_second(point.rate_per_s) for point in leads]
        where = f"only over all {len(points)} rates together"
        if len(leads) == len(points):
            where = f"at every rate, from {rates[0]} to {rates[-1]} requests a second"
        elif leads:
            where = f"over all {len(points)} rates together, and at {joined(rates)} a second"
        why = f"{best.label} ranks first {where}. {answer.under(summary, best, objective, load)}"
    sure = f"A sweep proves no winner: among {size}, {best.label} may lead by chance."
    if missed := [per_second(point.rate_per_s) for point in points if not point.holds]:
        sure += f" {best.label} fails a gate at {missed[0]} requests a second."
    # The first contender sets the scale of a load, so it comes first again.
    rivals = dict.fromkeys([summary.contenders[0], best, *others[: 1 if best.number == 0 else 0]])
    more = [word for each in rivals for word in ("--policy", each.info.spec)]
    more += ["--load", spelled(at.values["load"])] if "load" in at.values else []
    step = repeat_command(summary.result, "run", ["vary", "policies", "repeats"], more)
    return Fields(answer.what_to_run(summary), why, sure, answer.cost_of(summary, best), step)


def _columns(result: Result, run: Run) -> dict[str, Any]:
    sweep = SWEEP.of(result)
    return dict.fromkeys(sweep.varied) | sweep_values(sweep, run) if sweep else {}


def _document(summary: Summary) -> dict[str, Any]:
    result, found = summary.result, swept(summary)

    def entry(point: Point) -> dict[str, Any]:
        bound = bound_of(result, point.runs[0])
        return {
            "policy": point.policy,
            "spec": point.spec,
            "values": point.values,
            "rate_per_s": point.rate_per_s,
            "passed": point.holds,
            "bound": bound and {"p50_ms": bound.p50_ms, "p95_ms": bound.p95_ms},
            "runs": list(map(run_document, point.runs)),
        }

    crossed = list(crossovers(found, result.plan.min_gain))
    return {"sweep": list(map(entry, found.points)), "crossovers": crossed}


TOOL = Tool(
    parts=[SWEEP],
    compares=False,
    decide=decide_sweep,
    explain=_explain,
    sections=[
        Section(every_point, Place.FIRST_SCREEN | Place.FULL, lambda s: not _is_long(s)),
        Section(best_points, Place.FIRST_SCREEN, _is_long),
        Section(every_point, Place.DETAIL, _is_long),
        Section(winners, Place.DETAIL),
        Section(crossings, Place.FIRST_SCREEN),
        Section(partial(crossings, most=None), Place.DETAIL),
    ],
    gallery=sweep_gallery,
    document=_document,
    columns=_columns,
)
