"""The retrieval scores that a result stores, their gate and their table."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from harness.measuring.display.document import with_specs
from harness.measuring.metrics.runs import Run
from harness.measuring.records.result import Part, Result
from harness.measuring.verdict.gates import RETRIEVAL, Check
from harness.measuring.verdict.summary import Summary, Tool
from harness.report.page import Block, Fields, GridColumns, Place, Section, grid
from harness.report.text import joined, number, percent


class RetrievalScore(Struct, frozen=True, kw_only=True):
    """One policy under one manifest. The first score of a result is the baseline's."""

    policy: int
    manifest: str
    changes_contract: bool
    """True where the manifest is not the baseline's: a price, and no gate."""
    recall: dict[int, float]
    """By k: the mean share of a question's relevant passages among its top k."""
    mrr: float
    agreement: float
    """The mean overlap of a question's top k with the baseline's, at the largest k."""
    min_cosine: float | None
    """Against the baseline's vector of the same text."""
    mean_cosine: float | None
    refused: int
    """Texts with no vector. Such a passage cannot be found; such a question is a miss."""
    truncated: int


class Retrieval(Struct, frozen=True):
    name: str
    questions: int
    passages: int
    scores: list[RetrievalScore]


SCORES = Part("retrieval", Retrieval)
RECALL_LOSS = 0.005
"""How far a policy's recall may fall below the baseline's: ties may break otherwise, no more."""


def _table(summary: Summary) -> Iterator[Block]:
    if (found := SCORES.of(summary.result)) is None:
        return
    depths, labels = list(found.scores[0].recall), summary.labels
    columns: GridColumns[RetrievalScore] = {
        "policy or manifest": lambda s: s.manifest if s.changes_contract else labels[s.policy],
        **{f"recall@{k}": lambda s, k=k: percent(s.recall[k]) for k in depths},
        "MRR": lambda s: number(s.mrr, 3),
        f"top-{depths[-1]} agreement": lambda s: percent(s.agreement),
        "smallest cosine": lambda s: number(s.min_cosine, 4),
        "refused": lambda s: number(s.refused, 0),
        "truncated": lambda s: number(s.truncated, 0),
    }
    title = f"Retrieval on {found.name}: {found.questions:,} questions, {found.passages:,} passages"
    yield grid(title, found.scores, columns)


def _checks(result: Result, policy: int, _runs: Sequence[Run]) -> Iterator[Check]:
    scores = found.scores if (found := SCORES.of(result)) else []
    for own in [s for s in scores if s.policy == policy and not s.changes_contract][:1]:
        baseline, deepest = scores[0].recall, max(own.recall)
        lower = [k for k, recall in own.recall.items() if recall < baseline[k] - RECALL_LOSS]
        k = max(lower, default=deepest)
        told = f"recall@{k} is {own.recall[k]:.1%} against the baseline's {baseline[k]:.1%}"
        yield Check(3, RETRIEVAL, not lower, told, [f"top-{deepest} agreement {own.agreement:.1%}"])


def _amend(summary: Summary, told: Fields) -> Fields:
    """`verify` measures no speed, so the cost that it can tell is a loss of recall."""
    if not summary.verifies or (found := SCORES.of(summary.result)) is None:
        return told
    k, recalls = max(found.scores[0].recall), []
    for s in found.scores:
        whose = f"with {s.manifest}" if s.changes_contract else f"under {summary.labels[s.policy]}"
        recalls.append(f"{s.recall[k]:.1%} {whose}")
    return told._replace(cost=f"On {found.name}, recall@{k} is {joined(recalls)}.")


TOOL = Tool(
    parts=[SCORES],
    checks=_checks,
    amend=_amend,
    sections=[Section(_table, Place.FIRST_SCREEN | Place.FULL)],
    document=lambda s: {"retrieval": with_specs(SCORES.of(s.result), s.result.plan)},
)
