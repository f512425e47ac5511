"""What the report of a result says, in order, and where. A new section is one more entry."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from harness.measuring.display import first_screen, slowest, tables, vectors
from harness.measuring.display.charts import gallery
from harness.measuring.records.provenance import facts, method_of
from harness.measuring.records.result import Result
from harness.measuring.verdict.answer import fields, other_traffic
from harness.measuring.verdict.summary import Summary
from harness.measuring.verdict.warnings import ASIDE
from harness.report.page import Page, Place, Section
from harness.report.text import per_second

_compares = attrgetter("compares")


def _gates_matter(summary: Summary) -> bool:
    failed = any(contender.failures for contender in summary.contenders)
    return summary.compares and (failed or summary.result.plan.limits is not None)


def _warnings(place: Place) -> Section[Summary]:
    return Section(partial(first_screen.warnings_at, place), place)


_OPENING: list[Section[Summary]] = [
    Section(
        first_screen.in_brief,
        Place.BRIEF,
        lambda summary: "verifications" not in summary.result.parts,
    ),
    Section(first_screen.in_full, Place.DETAIL),
    Section(first_screen.measurements, Place.FIRST_SCREEN | Place.FULL, _compares),
    Section(first_screen.distances, Place.FIRST_SCREEN | Place.FULL),
    Section(tables.loads, Place.DETAIL, _compares),
    Section(tables.comparisons, Place.DETAIL, _compares),
]
_REST: list[Section[Summary]] = [
    Section(slowest.tables, Place.FULL | Place.SLOWEST, _compares),
    Section(tables.gates, Place.FULL, _gates_matter),
    Section(tables.gates, Place.GATES, lambda summary: summary.compares or summary.verifies),
    Section(first_screen.remedies, Place.FULL | Place.ADVICE),
    Section(vectors.mismatches, Place.TERMINAL | Place.WARNINGS),
    _warnings(Place.FULL | Place.WARNINGS),
    _warnings(ASIDE),
    Section(other_traffic, Place.TERMINAL | Place.VERDICT),
    Section(first_screen.injected, Place.TERMINAL | Place.VERDICT),
    _warnings(Place.TERMINAL | Place.VERDICT),
]


def describe_source(result: Result) -> str:
    """Name what a result was made with, each thing once."""
    policies = range(len(result.plan.policies))
    loads = [each for each in result.scenarios if each.role == "load"]
    rates = [per_second(each.rate_per_s) for each in loads if each.rate_per_s and result.trials]
    named: dict[str, Sequence[str | None]] = {
        "Trace": [each.trace for each in loads],
        "Requests a second": rates,
        "Model": [(result.provenance_of(n).manifest or {}).get("name") for n in policies],
        "Engine": [result.engine_of(n) for n in policies],
        "Machine": [f"{result.provenance.cpu}, {result.provenance.cpus:g} CPUs"],
    }
    told = [
        f"{topic}: {', '.join(dict.fromkeys(filter(None, names)))}."
        for topic, names in named.items()
        if any(names)
    ]
    return " ".join([f"{result.basis.capitalize()}, {result.provenance.created[:10]}.", *told])


def page(summary: Summary) -> Page[Summary]:
    result, (method, clock) = summary.result, method_of(summary.result)
    undecided = summary.answer.decision == "inconclusive"
    undecided |= any(tool.falls_short(summary) for tool in summary.tools)
    traces = ", ".join(dict.fromkeys(load.trace for load in summary.loads.values()))
    added = [section for tool in summary.tools for section in tool.sections]
    closing = [section for tool in summary.tools for section in tool.closing]
    return Page(
        subject=summary,
        sections=[*_OPENING, *added, *_REST, *closing],
        charts=next((tool.gallery for tool in summary.tools if tool.gallery), gallery),
        title=f"{result.kind.capitalize()}: {traces}" if traces else result.kind,
        subtitle=f"{result.provenance.cpu} · {result.provenance.created[:10]} · "
        f"{method}, {clock} clock",
        basis=result.basis,
        source=describe_source(result),
        verdict=fields(summary),
        mood="failed" if summary.failed else "open" if undecided else "settled",
        facts=facts(result),
        words=result.command,
    )
