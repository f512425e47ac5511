"""A sweep's tables."""

import shlex
from collections.abc import Callable, Iterator
from typing import Any

from harness.analysis.bound import bound_of, distance
from harness.analysis.metrics import Objective
from harness.analysis.runs import Run
from harness.analysis.summary import Summary
from harness.analysis.sweep import Point, Swept, crossovers
from harness.report.blocks import Block, Sentence, grid
from harness.report.sections.bound import times
from harness.report.sections.tables import STATUS_WORDS
from harness.report.text import NOTHING
from harness.report.words.comparison import amount
from harness.report.words.sweep import spelled

_P95, _PADDING = Objective("p95"), Objective("padding")
_ROWS_IN_BRIEF, _BEST_ROWS, _CROSSOVERS_IN_BRIEF = 30, 12, 6


def swept(summary: Summary) -> Swept:
    assert isinstance(summary.ruling.reason, Swept)
    return summary.ruling.reason


def is_long(summary: Summary) -> bool:
    return len(swept(summary).points) > _ROWS_IN_BRIEF


def every_point(summary: Summary) -> Iterator[Block]:
    """By contest, and each point once, though it may stand in several."""
    found = swept(summary)
    rows = {id(p): p for cell, _ in found.contests for p in found.points if p.meets(cell)}
    yield _table(summary, "", list(rows.values()))


def best_points(summary: Summary) -> Iterator[Block]:
    contests = swept(summary).contests
    each = max(_BEST_ROWS // len(contests), 1)
    best = {id(point): point for _, rivals in contests for point in rivals[:each]}
    where = f" at each {' and '.join(contests[0][0])}" if contests[0][0] else ""
    title = f"The best {each}{where}, of {len(swept(summary).points):,} points"
    yield _table(summary, title.replace("best 1 ", "best "), list(best.values()))


def _table(summary: Summary, title: str, points: list[Point]) -> Block:
    result, objective = summary.result, summary.objective
    names = result.sweep.varied if result.sweep else ()

    def value(name: str) -> Callable[[Point], str]:
        return lambda point: spelled(point.values.get(name, NOTHING))

    def figure(which: Objective) -> Callable[[Point], str]:
        return lambda point: amount(which, point.figure(which))

    columns: dict[str, Callable[[Point], str]] = {
        "policy": lambda point: point.policy,
        **{name: value(name) for name in names},
        **{
            each.name + f", {each.unit}" * (not each.is_counted): figure(each)
            for each in dict.fromkeys([objective, _P95, Objective("p50"), _PADDING])
        },
    }
    if result.bounds:
        columns["p95 / bound"] = lambda point: times(distance(result, point.runs, _P95))
    if result.plan.limits or not all(point.holds for point in points):
        columns["gates"] = lambda point: STATUS_WORDS[point.holds]
    return grid(title, points, columns)


def crossings(summary: Summary, most: int | None = _CROSSOVERS_IN_BRIEF) -> Iterator[Block]:
    """Those of the contenders that lead somewhere come first."""
    found, plan = swept(summary), summary.result.plan
    leaders = {rivals[0].label for _, rivals in found.contests}
    crossed = sorted(
        crossovers(found, plan.min_gain),
        key=lambda each: (-len({each.ahead_below, each.ahead_above} & leaders), each.load),
    )
    shown = crossed[: most or 100]
    part = f" ({len(shown)} of {len(crossed):,})" * (len(shown) < len(crossed))
    yield grid(
        f"Crossovers{part}, where a lead of over {plan.min_gain:.0%} changes sides",
        shown,
        {
            "ahead below": lambda each: each.ahead_below,
            "ahead above": lambda each: each.ahead_above,
            "near load": lambda each: f"{each.load:.3g}",
            "between": lambda each: " and ".join(map(spelled, each.between)),
        },
        left=2,
    )


def confirmation(summary: Summary) -> Iterator[Block]:
    cell, (best, *others) = swept(summary).contests[-1]
    if others and best.holds:
        rival = next((point for point in others if point.origin != best.origin), None)
        specs = [(rival or best).spec, best.spec]
        if rival is None:
            specs[0] = best.policy + "".join(specs[1].partition("@")[1:]) * ("@" not in best.policy)
        flags = [word for spec in specs for word in ("--policy", spec)]
        flags += ["--load", spelled(cell["load"])] if "load" in cell else []
        yield Sentence("To confirm a pick, measure it on other traffic:", "note")
        yield Sentence(f"batch-budget run --trace OTHER {shlex.join(flags)}", "command")


def sweep_document(summary: Summary, describe: Callable[[Run], object]) -> dict[str, Any]:
    if summary.result.sweep is None:
        return {}
    result, found = summary.result, swept(summary)

    def entry(point: Point) -> dict[str, Any]:
        bound = bound_of(result, point.runs[0])
        return {
            "policy": point.policy,
            "spec": point.spec,
            "values": point.values,
            "passed": point.holds,
            "bound": bound and {"p50_ms": bound.p50_ms, "p95_ms": bound.p95_ms},
            "runs": list(map(describe, point.runs)),
        }

    crossed = list(crossovers(found, result.plan.min_gain))
    return {"sweep": list(map(entry, found.points)), "crossovers": crossed}
