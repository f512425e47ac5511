"""What the report of a result says, in order, and where. A new section is one more entry."""

from functools import partial

from harness.analysis.provenance import facts
from harness.analysis.runs import method_of
from harness.analysis.summary import Summary
from harness.report.charts.gallery import gallery
from harness.report.page import Page, Place, Section
from harness.report.sections import (
    answer,
    bound,
    reproduction,
    search,
    setting,
    slowest,
    sweep,
    tables,
    vectors,
    verification,
)
from harness.report.sections.choice import choice_blocks
from harness.report.words.verdict import verdict


def _timed(summary: Summary) -> bool:
    return bool(summary.result.trials) and not summary.verifies


def _adopts(summary: Summary) -> bool:
    """Then a remedy for a loser would be a second answer."""
    return summary.ruling.decision == "adopt" and not summary.failed


def _gates_matter(summary: Summary) -> bool:
    failed = _timed(summary) and any(contender.failures for contender in summary.contenders)
    return failed or summary.result.plan.limits is not None


SECTIONS: list[Section[Summary]] = [
    Section(reproduction.headline, Place.FULL),
    Section(setting.in_brief, Place.BRIEF, lambda summary: not summary.result.verifications),
    Section(setting.in_full, Place.DETAIL),
    Section(vectors.equality, Place.FIRST_SCREEN | Place.FULL, lambda summary: summary.verifies),
    Section(answer.scoreboard, Place.FIRST_SCREEN, _timed),
    Section(answer.distances, Place.FIRST_SCREEN | Place.FULL),
    Section(tables.loads, Place.DETAIL, _timed),
    Section(tables.comparisons, Place.DETAIL, _timed),
    Section(search.highest_rates, Place.FIRST_SCREEN | Place.FULL),
    Section(search.curves, Place.DETAIL),
    Section(search.pareto_front, Place.DETAIL),
    Section(search.predictions, Place.FIRST_SCREEN | Place.FULL),
    Section(bound.distances, Place.FIRST_SCREEN | Place.FULL),
    Section(bound.method, Place.DETAIL),
    Section(partial(vectors.retrieval, brief=True), Place.FIRST_SCREEN),
    Section(vectors.retrieval, Place.DETAIL),
    Section(reproduction.beside_the_article, Place.FIRST_SCREEN),
    Section(reproduction.figures, Place.DETAIL),
    Section(reproduction.load, Place.FIRST_SCREEN | Place.FULL),
    Section(reproduction.claims, Place.DETAIL),
    Section(slowest.worst_requests, Place.FIRST_SCREEN, _timed),
    Section(slowest.tables, Place.FULL | Place.SLOWEST, _timed),
    Section(tables.gates, Place.FULL, _gates_matter),
    Section(tables.gates, Place.GATES),
    Section(answer.advice, Place.FULL | Place.ADVICE),
    Section(answer.next_steps, Place.FULL | Place.ADVICE, _adopts),
    Section(verification.topics, Place.TERMINAL | Place.SUMMARY),
    Section(verification.faults, Place.TERMINAL | Place.VERDICT),
    Section(verification.scripts, Place.FIGURES),
    Section(vectors.mismatches, Place.TERMINAL | Place.WARNINGS),
    Section(answer.warnings, Place.TERMINAL | Place.WARNINGS),
    Section(answer.injected, Place.TERMINAL | Place.VERDICT),
    Section(answer.doubts, Place.TERMINAL | Place.VERDICT),
    Section(answer.next_steps, Place.TERMINAL | Place.VERDICT, lambda each: not _adopts(each)),
    Section(answer.release, Place.TERMINAL | Place.VERDICT),
    Section(choice_blocks, Place.TERMINAL | Place.VERDICT),
]
SWEEP_SECTIONS: list[Section[Summary]] = [
    Section(setting.in_brief, Place.BRIEF),
    Section(setting.in_full, Place.DETAIL),
    Section(sweep.every_point, Place.FIRST_SCREEN | Place.FULL, lambda s: not sweep.is_long(s)),
    Section(sweep.best_points, Place.FIRST_SCREEN, sweep.is_long),
    Section(sweep.every_point, Place.DETAIL, sweep.is_long),
    Section(sweep.crossings, Place.FIRST_SCREEN),
    Section(partial(sweep.crossings, most=None), Place.DETAIL),
    Section(bound.weaknesses, Place.FIRST_SCREEN | Place.FULL),
    Section(bound.method, Place.DETAIL),
    Section(vectors.mismatches, Place.TERMINAL | Place.WARNINGS),
    Section(answer.warnings, Place.TERMINAL | Place.WARNINGS),
    Section(answer.injected, Place.TERMINAL | Place.VERDICT),
    Section(sweep.confirmation, Place.TERMINAL | Place.VERDICT),
]


def page(summary: Summary) -> Page[Summary]:
    result, (method, clock) = summary.result, method_of(summary.result)
    undecided = summary.ruling.decision == "inconclusive" and not summary.verifies
    traces = ", ".join(dict.fromkeys(load.trace for load in summary.loads.values()))
    title = f"{result.kind.capitalize()}: {traces}" if traces else result.kind
    if summary.verifies and result.retrieval is not None:
        title = f"Retrieval: {result.retrieval.name}"
    return Page(
        subject=summary,
        sections=SWEEP_SECTIONS if result.sweep else SECTIONS,
        charts=gallery,
        title=title,
        subtitle=f"{result.provenance.cpu} · {result.provenance.created[:10]} · "
        f"{method}, {clock} clock",
        basis=result.basis,
        verdict=verdict(summary).sentence,
        mood="failed" if summary.failed else "open" if undecided else "settled",
        facts=facts(result),
        words=result.command,
    )
