"""Whether each request got its own vector: the tables, and the verdict of `verify`."""

from collections.abc import Iterable, Iterator, Sequence

from harness.measuring.display.tables import STATUS_WORDS, outcome_table
from harness.measuring.metrics.equality import ROUNDING, excuses, mismatch
from harness.measuring.metrics.runs import Run, equalities
from harness.measuring.records.result import Result
from harness.measuring.verdict.advice import next_steps
from harness.measuring.verdict.answer import unfinished_fields, what_to_run
from harness.measuring.verdict.coverage import probe_coverage
from harness.measuring.verdict.gates import answered
from harness.measuring.verdict.ranking import Answer, Assessment
from harness.measuring.verdict.summary import Summary, Tool
from harness.report.page import Block, Fields, Grid, Place, Section, Sentence
from harness.report.text import NOTHING, difference, joined, number
from harness.system.messages import counted

_MISMATCHES_SHOWN = 5


def equality(summary: Summary) -> Iterator[Block]:
    runs = [run for contender in summary.contenders for run in contender.timed_runs]
    rows = [
        [
            summary.labels[run.trial.policy] + _part(run, summary.result.scenarios[0].name),
            _graphs(summary, run),
            STATUS_WORDS[found.passed if run.vectors_checked else None],
            number(found.compared, 0),
            number(found.failed, 0),
            difference(found.max_abs_diff),
            number(found.min_cosine, 6),
        ]
        for run in runs
        if (found := run.trial.equality)
    ]
    headers = ["target" if _is_blackbox(summary) else "policy", "graph", "status", "compared"]
    headers += ["failed", "largest difference", "smallest cosine"]
    yield Grid("Vectors, by request ID", headers, rows, left=3).without_empty_columns()
    if runs and (first := runs[0].trial.equality):
        told = f"Reference: {first.reference}; tolerance {first.tolerance:g}. "
        if first.hidden_swaps:
            pairs = first.compared * (first.compared - 1) // 2
            told += f"Equal texts hide {first.hidden_swaps:,} of the {pairs:,} possible swaps."
        elif not _is_blackbox(summary):
            told += "All texts differ, so no swap can hide."
        refused = runs[0].metrics.not_counted["refused"]
        if refused and summary.result.provenance.manifest:
            told += f" The manifest refuses {counted(refused, 'request')}, as overlong or not text."
        yield Sentence(told.strip(), "warning" if first.hidden_swaps else "note")
    every = [run for contender in summary.contenders for run in contender.runs]
    if any(run.trial.batches is None or run.metrics.errors for run in every):
        yield outcome_table(summary.contenders)


def _graphs(summary: Summary, run: Run) -> str:
    """Name the graphs that a run used. An engine that pads by itself runs none of ours."""
    is_ours = not summary.result.plan.policies[run.trial.policy].padding_assumed
    return ", ".join(run.metrics.graphs) if run.metrics.graphs and is_ours else NOTHING


def _part(run: Run, first: str) -> str:
    name = run.scenario.name
    return name.removeprefix(first) if name.startswith(first) else f", {name}"


def mismatches(summary: Summary) -> Iterator[Block]:
    for contender in () if summary.verifies and _is_blackbox(summary) else summary.contenders:
        if failed := next((each for each in equalities(contender.runs) if not each.passed), None):
            wrong = [found for found in failed.mismatches if found.problem != ROUNDING]
            told = [*map(mismatch, wrong[:_MISMATCHES_SHOWN])]
            if (more := failed.failed - failed.rounded - len(told)) > 0:
                told.append(f"and {more:,} more")
            heading = f"{'Wrong' if wrong else 'Beyond the tolerance'} under {contender.info.label}"
            clauses = "; ".join([*told, *excuses(failed).values()])
            yield Sentence(f"{heading}: {clauses}.", "failure")


def _is_blackbox(summary: Summary) -> bool:
    return summary.result.engine_of(0) is None


def _decide(_result: Result, contenders: Sequence[Assessment]) -> Answer:
    """Rank by faults. No speed is measured, so those that pass keep their given order."""
    ranking = sorted(contenders, key=lambda each: each.faults[:3])
    chosen = None if ranking[0].failures else ranking[0]
    if not all(each.timed_runs for each in contenders):
        return Answer("inconclusive", ranking, chosen)
    if chosen is None:
        return Answer("none_passes", ranking, None)
    return Answer("adopt" if chosen.number else "keep", ranking, chosen)


def explain_vectors(summary: Summary) -> Fields:
    if not all(each.timed_runs for each in summary.contenders):
        return unfinished_fields(summary)
    checked = equalities(run for each in summary.contenders for run in each.runs)
    compared = sum(each.compared for each in checked)
    largest = max((each.max_abs_diff or 0 for each in checked), default=0)
    why = f"Each request got its own vector under {joined(summary.labels)}: {compared:,} compared, "
    why += f"largest difference {largest:.2g}."
    step = "To compare speeds, use `batch-budget run`."
    if failing := [each for each in summary.contenders if each.failures]:
        names = joined([each.label for each in failing])
        why = f"Verification failed for {names}: {failing[0].failures[0].evidence}."
        step = next((f"For {s.policy}, {s.change}." for s in next_steps(summary)), step)
    sure = f"{counted(compared, 'vector')} of {joined(summary.labels)} were compared by request ID."
    cost = "`verify` measures no speed, and so no cost."
    unverified = f"Nothing yet: {joined(summary.labels)} must first pass `verify`"
    run = what_to_run(summary) if summary.answer.chosen else unverified
    return Fields(run, why, sure, cost, step)


def _coverage(summary: Summary) -> Iterable[Block]:
    return () if _is_blackbox(summary) else probe_coverage(summary).blocks()


TOOL = Tool(
    checks=lambda _result, _policy, runs: [answered(runs)],
    compares=False,
    decide=_decide,
    explain=explain_vectors,
    sections=[
        Section(equality, Place.FIRST_SCREEN | Place.FULL),
        Section(_coverage, Place.TERMINAL | Place.SUMMARY),
    ],
    document=lambda summary: probe_coverage(summary).document(),
)
