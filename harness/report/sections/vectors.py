"""Whether each request got its own vector, and how well the vectors retrieve."""

from collections.abc import Iterator

from harness.analysis.equality import excuses
from harness.analysis.runs import Run, equalities
from harness.analysis.summary import Summary
from harness.core.words import counted
from harness.records.findings import RetrievalScore
from harness.records.verification import ROUNDING
from harness.report.blocks import Block, Columns, Grid, Sentence, grid
from harness.report.sections.tables import STATUS_WORDS, outcome_table
from harness.report.text import NOTHING, difference, number, percent
from harness.report.words.checks import excuse, mismatch

_MISMATCHES_SHOWN = 5


def equality(summary: Summary) -> Iterator[Block]:
    runs = [run for contender in summary.contenders for run in contender.timed_runs]
    rows = [
        [
            summary.labels[run.trial.policy]
            + _part(run.scenario.name, summary.result.scenarios[0].name),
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
    figures = ("compared", "failed", "largest difference", "smallest cosine")
    headers = ["policy", "graph", "status", *figures]
    if summary.result.verifications:  # Nobody outside sees a graph.
        headers, rows = ["target", *headers[2:]], [[row[0], *row[2:]] for row in rows]
    yield Grid("Vectors, by request ID", headers, rows, left=len(headers) - len(figures))
    if runs and (first := runs[0].trial.equality):
        told = f"Reference: {first.reference}; tolerance {first.tolerance:g}. "
        if first.hidden_swaps:
            pairs = first.compared * (first.compared - 1) // 2
            told += f"Equal texts hide {first.hidden_swaps:,} of the {pairs:,} possible swaps."
        elif not summary.result.verifications:
            told += "All texts differ, so no swap can hide."
        if summary.result.provenance.manifest and (
            refused := runs[0].metrics.not_counted["refused"]
        ):
            told += f" The manifest refused {counted(refused, 'request')}, overlong or not text."
        yield Sentence(told.strip(), "warning" if first.hidden_swaps else "note")
    groups = [(contender.info, contender.runs) for contender in summary.contenders]
    if any(run.trial.batches is None or run.metrics.errors for _, own in groups for run in own):
        yield outcome_table(groups)


def _graphs(summary: Summary, run: Run) -> str:
    """An engine that pads by itself runs none of ours."""
    is_ours = not summary.result.plan.policies[run.trial.policy].padding_assumed
    return ", ".join(run.metrics.graphs) if run.metrics.graphs and is_ours else NOTHING


def _part(name: str, first: str) -> str:
    return name.removeprefix(first) if name.startswith(first) else f", {name}"


def mismatches(summary: Summary) -> Iterator[Block]:
    for contender in () if summary.result.verifications else summary.contenders:
        if failed := next((each for each in equalities(contender.runs) if not each.passed), None):
            wrong = [found for found in failed.mismatches if found.problem != ROUNDING]
            told = [*map(mismatch, wrong[:_MISMATCHES_SHOWN])]
            if (more := failed.failed - failed.rounded - len(told)) > 0:
                told.append(f"and {more:,} more")
            heading = f"{'Wrong' if wrong else 'Beyond the tolerance'} under {contender.info.label}"
            clauses = "; ".join([*told, *map(excuse, excuses(failed))])
            yield Sentence(f"{heading}: {clauses}.", "failure")


def retrieval(summary: Summary, *, brief: bool = False) -> Iterator[Block]:
    if (found := summary.result.retrieval) is None:
        return
    depths, labels = list(found.scores[0].recall), summary.labels
    columns: Columns[RetrievalScore] = {
        "policy or contract": lambda s: s.manifest if s.changes_contract else labels[s.policy],
        **{f"recall@{k}": lambda s, k=k: percent(s.recall[k]) for k in depths},
        "MRR": lambda s: number(s.mrr, 3),
        f"top-{depths[-1]} agreement": lambda s: percent(s.agreement),
        "smallest cosine": lambda s: number(s.min_cosine, 4),
        "refused": lambda s: number(s.refused, 0),
        "truncated": lambda s: number(s.truncated, 0),
    }
    minor = ["MRR", "smallest cosine", *(f"recall@{k}" for k in depths[1:-1])] if brief else []
    title = f"Retrieval on {found.name}: {found.questions:,} questions, {found.passages:,} passages"
    yield grid(title, found.scores, {name: c for name, c in columns.items() if name not in minor})
