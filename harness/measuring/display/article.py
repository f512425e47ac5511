"""The published experiment's figures and findings, beside a result's own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from operator import attrgetter
from typing import Any, Literal

from msgspec import Struct

from harness.measuring.metrics.metrics import Metrics
from harness.measuring.metrics.runs import Run, equalities, runs_of, typical, typical_run
from harness.measuring.records.result import Result
from harness.measuring.verdict.comparison import Comparison, describe_interval
from harness.measuring.verdict.gates import Check, correctness_checks, failures
from harness.measuring.verdict.summary import Summary, Tool
from harness.report.page import Block, Grid, Place, Section, Sentence
from harness.report.text import NOTHING, Bad, Good, difference, milliseconds, number, percent
from harness.scheduling.request import OVERLONG, Outcome

POLICIES = ("single", "fixed", "longest", "buckets")
BURST_GAP_MS = 400.0
FULL_BATCH_MS = 692.0
"""The article's time for 8 × 256, which follows from its longest wait of 2,047 ms."""
LOAD = FULL_BATCH_MS / BURST_GAP_MS
# In the order of POLICIES. The article did not run `longest`: that column is our arithmetic.
EXACT = {
    "completed": (64, 64, 64, 64),
    "used_positions": (4208, 4208, 4208, 4208),
    "occupied_positions": (4208, 16384, 10368, 4288),
    "padding_share": (0.0, 0.7432, 0.5941, 0.0187),
    "mean_batch_size": (1.0, 8.0, 8.0, 2.67),
}
LONGEST_WAIT_MS = (141.16, 2047.20, None, 144.19)
LARGEST_DIFFERENCE = (None, 0.0, None, 0.0)
Claim = Literal[
    "padding", "buckets_pad_less", "p95", "wait_limit", "backlog", "order", "vectors", "overlong"
]
_NAMES = {
    "completed": "completed, of 64",
    "used_positions": "used positions",
    "occupied_positions": "occupied positions",
    "padding_share": "padding share",
    "mean_batch_size": "mean batch",
}
_HELD = {True: Good("held"), False: Bad("did not hold"), None: "cannot tell"}
_POSITIONS_A_MARK = 12
_SKETCHED_REQUESTS = 8


@dataclass(frozen=True)
class ExactFigure:
    """A figure that must match on any machine, for each policy."""

    name: str
    published: tuple[float, ...]
    virtual: list[float | None]
    measured: list[float | None]
    matches: bool


class Probe(Struct, frozen=True):
    """What became of the overlong input."""

    tokens: int
    outcome: Outcome
    refused: bool
    batches: int
    neighbours_completed: int


class Replication(Struct, frozen=True):
    """The article's figures as they came out here. Each list is in the order of `POLICIES`."""

    exact: list[ExactFigure]
    fixed: Metrics
    buckets: Metrics
    longest_wait_ms: list[float]
    p95_ms: list[float]
    comparison: Comparison | None
    """Of buckets."""
    wait_limit_ms: float
    burst_gap_ms: float
    vectors_equal: bool
    largest_difference: float
    probe: Probe

    @property
    def full_batch_ms(self) -> float:
        return (self.fixed.busy_ms or 0) / (self.fixed.batches or 1)

    @property
    def load(self) -> float:
        return self.full_batch_ms / self.burst_gap_ms

    @property
    def held(self) -> dict[Claim, bool | None]:
        """Whether each of the article's claims held. None where the runs cannot tell."""
        padding, waits = self.fixed.padding_share or 0, self.longest_wait_ms
        standing = self.comparison.standing if self.comparison else "open"
        return {
            "padding": self.fixed.slot_occupancy == 1 and padding > 0.5,
            "buckets_pad_less": (self.buckets.padding_share or 0) < padding / 10,
            "p95": self.p95_ms[-1] >= self.p95_ms[0]
            or {"wins": False, "loses": True}.get(standing),
            "wait_limit": waits[-1] > self.wait_limit_ms + 1,
            "backlog": waits[1] > self.full_batch_ms / 2,
            "order": self.buckets.reordered,
            "vectors": self.vectors_equal,
            "overlong": self.probe.refused and not self.probe.batches,
        }


def article_runs(summary: Summary) -> list[list[Run]]:
    """For each policy, the runs that stand beside the article's: a real-time round, if stored."""
    plain = [[run] for run in runs_of(summary.result, summary.result.real_time_trials)]
    return plain or [contender.timed_runs for contender in summary.contenders]


def replicate(summary: Summary) -> Replication | None:
    """Work out the article's figures. None unless the result is a finished `reproduce`."""
    result = summary.result
    if result.reproduction is None or not result.finished:
        return None
    virtual = [run.metrics for run in runs_of(result, result.virtual_trials)]
    plain = article_runs(summary)
    measured = [typical_run(runs).metrics for runs in plain]
    exact = []
    for name, published in EXACT.items():
        ours = [_figure(metrics, name) for metrics in virtual]
        digits = 4 if name == "padding_share" else 2
        matches = [round(value or 0, digits) for value in ours] == list(published)
        exact.append(
            ExactFigure(name, published, ours, [_figure(m, name) for m in measured], matches)
        )
    checked = [t.equality for t in result.trials + result.real_time_trials if t.equality]
    contenders = summary.contenders
    return Replication(
        exact=exact,
        fixed=measured[1],
        buckets=measured[-1],
        longest_wait_ms=[typical(runs, _longest_wait_ms) or 0 for runs in plain],
        p95_ms=[typical(each.timed_runs, lambda m: m.latency_ms.p95) or 0 for each in contenders],
        comparison=contenders[-1].comparison,
        wait_limit_ms=contenders[-1].info.max_wait_ms or 0,
        burst_gap_ms=result.reproduction.burst_gap_ms,
        vectors_equal=all(equality.passed for equality in checked),
        largest_difference=max(equality.max_abs_diff or 0 for equality in checked),
        probe=_probe(next(run for run in contenders[0].runs if run.scenario.role == "check")),
    )


def _figure(metrics: Metrics, name: str) -> float | None:
    value: float | None = metrics.outcomes[name] if name == "completed" else getattr(metrics, name)
    return value


def _longest_wait_ms(metrics: Metrics) -> float | None:
    return max((found.oldest_age_ms for found in metrics.classes.values()), default=None)


def _probe(run: Run) -> Probe:
    index = run.scenario.length.index(tokens := max(run.scenario.length))
    batches = sum(index in batch.members for batch in run.trial.batches or ())
    refused, completed = run.trial.reason[index] == OVERLONG, run.metrics.outcomes["completed"]
    return Probe(tokens, run.trial.outcome[index], refused, batches, completed)


def tell_claims(found: Replication) -> list[tuple[str, bool | None, str]]:
    """Each claim, whether it held, and the evidence."""
    fixed, buckets, probe, waits = found.fixed, found.buckets, found.probe, found.longest_wait_ms
    ratio = found.comparison and found.comparison.shown
    told: dict[Claim, tuple[str, str]] = {
        "padding": (
            "Full batches can be mostly padding",
            f"fixed filled {fixed.slot_occupancy or 0:.0%} of slots, and padded "
            f"{fixed.padding_share or 0:.2%} of positions",
        ),
        "buckets_pad_less": (
            "Buckets remove most padding",
            f"buckets padded {buckets.padding_share or 0:.2%}",
        ),
        "p95": (
            "Buckets do not beat single's p95",
            f"{found.p95_ms[-1]:,.1f} against {found.p95_ms[0]:,.1f} ms"
            + (f" ({describe_interval(ratio)})" if ratio else ""),
        ),
        "wait_limit": (
            "The wait limit does not cap queue age",
            f"under buckets it reached {waits[-1]:,.1f} ms, with a limit of "
            f"{found.wait_limit_ms:g}",
        ),
        "backlog": (
            "Fixed builds a backlog",
            f"its queue age reached {waits[1]:,.1f} ms, or "
            f"{waits[1] / found.full_batch_ms:.1f} batch times",
        ),
        "order": (
            "Buckets change the completion order",
            f"it {'differed from' if buckets.reordered else 'matched'} the arrival order",
        ),
        "vectors": (
            "Batching leaves the vectors alone",
            f"the largest difference was {found.largest_difference:.2g}",
        ),
        "overlong": (
            "An overlong input never reaches the model",
            f"the {probe.tokens}-token input was {probe.outcome} and joined {probe.batches} "
            f"batches; its {probe.neighbours_completed} neighbours completed",
        ),
    }
    return [(told[claim][0], held, told[claim][1]) for claim, held in found.held.items()]


def load_in_words(found: Replication) -> str:
    if abs(found.load / LOAD - 1) <= 0.15:
        meaning = "about the same load, so fixed builds a backlog as it did there"
    elif found.load < 1:
        meaning = "a lighter load, under which no backlog forms; --match-load recreates theirs"
    elif found.load < LOAD:
        meaning = "a lighter load, so the backlog grows more slowly; --match-load recreates theirs"
    else:
        meaning = "a heavier load, under which bursts may merge; --match-load recreates theirs"
    return (
        f"Here an 8 × 256 batch took {found.full_batch_ms:,.0f} ms, with a burst every "
        f"{found.burst_gap_ms:,.0f} ms: a load of {found.load:.2f}, against the article's "
        f"{LOAD:.2f}. That is {meaning}."
    )


def headline(summary: Summary) -> Iterator[Block]:
    if (found := replicate(summary)) is None:
        return
    held = f"{sum(map(bool, found.held.values()))} of its {len(found.held)} findings held"
    if differing := [_NAMES[figure.name] for figure in found.exact if not figure.matches]:
        told = f"The article's figures did not reproduce ({'; '.join(differing)}), and {held}."
        yield Sentence(told, "failure")
    else:
        _, fixed, _, buckets = next(f.virtual for f in found.exact if f.name == "padding_share")
        padding = f"{fixed:.2%} padding under fixed, and {buckets:.2%} under buckets"
        yield Sentence(f"The article's figures reproduced: {padding}. Here, {held}.")


def beside_the_article(summary: Summary) -> Iterator[Block]:
    """The published policies' figures over ours, and any finding that did not hold."""
    if (found := replicate(summary)) is None:
        return
    rows, spelt = [], [_spell(figure) for figure in found.exact]
    for place, policy in enumerate(POLICIES):
        if (published_wait := LONGEST_WAIT_MS[place]) is not None:
            published, virtual, measured = ([each[n][place] for each in spelt] for n in range(3))
            rows.append([f"{policy}, article", *published, milliseconds(published_wait)])
            age_ms = typical(summary.contenders[place].timed_runs, attrgetter("queue_age_max_ms"))
            rows.append([f"{policy}, here", *measured, milliseconds(age_ms)])
            if virtual != measured:  # The virtual clock decides whether the figures reproduced.
                rows.append([f"{policy}, virtual", *virtual, NOTHING])
    title = "Beside the published experiment"
    yield Grid(title, ["policy", *_NAMES.values(), "max queue age, ms"], rows)
    yield from headline(summary)
    for claim, held, evidence in tell_claims(found):
        if not held:
            yield Sentence(f"{claim}: {_HELD[held]}; {evidence}.")


def figures(summary: Summary) -> Iterator[Block]:
    if (found := replicate(summary)) is None:
        return
    yield Sentence("Beside the published experiment", "heading")
    rows, unpublished = [], POLICIES.index("longest")
    for figure in found.exact:
        published, virtual, measured = _spell(figure)
        published[unpublished] = f"({published[unpublished]})"
        rows += [
            [_NAMES[figure.name], "published", *published, ""],
            ["", "virtual clock", *virtual, Good("match") if figure.matches else Bad("DIFFER")],
            ["", "measured", *measured, ""],
        ]
    title = "Figures that must match on any machine (bracketed: not published, our arithmetic)"
    yield Grid(title, ("figure", "source", *POLICIES, ""), rows, left=2)

    columns = [_sketch(typical_run(runs)) for runs in article_runs(summary)[1:]]
    title = (
        f"The first burst's batches (█ used, · padding; a mark is {_POSITIONS_A_MARK} positions)"
    )
    lines = list(zip_longest(*columns, fillvalue=""))
    yield Grid(title, summary.labels[1:], lines, left=len(columns), sketch=True)

    differences = [
        max(equality.max_abs_diff or 0 for equality in equalities(contender.runs))
        for contender in summary.contenders
    ]
    rows = [
        ["max queue age, ms", "published", *map(number, LONGEST_WAIT_MS)],
        ["", "measured", *map(number, found.longest_wait_ms)],
        ["largest difference", "published", *map(difference, LARGEST_DIFFERENCE)],
        ["", "measured", *map(difference, differences)],
    ]
    title = "Figures that depend on the machine"
    title += ", from the one round in real time" if summary.result.real_time_trials else ""
    yield Grid(title, ("figure", "source", *POLICIES), rows, left=2)


def load(summary: Summary) -> Iterator[Block]:
    if found := replicate(summary):
        yield Sentence(load_in_words(found))


def claims(summary: Summary) -> Iterator[Block]:
    if found := replicate(summary):
        rows = [[claim, _HELD[held], evidence] for claim, held, evidence in tell_claims(found)]
        yield Grid("The article's findings", ("finding", "here", "evidence"), rows, left=3)


def _spell(figure: ExactFigure) -> list[list[str]]:
    """Spell a figure for each policy: as published, on the virtual clock, and as measured."""
    spell = percent if figure.name == "padding_share" else number
    digits = 2 if figure.name in ("padding_share", "mean_batch_size") else 0
    sources = (figure.published, figure.virtual, figure.measured)
    return [[spell(value, digits) for value in values] for values in sources]


def _sketch(run: Run) -> list[str]:
    lines: list[str] = []
    for batch in run.trial.batches or ():
        if min(batch.members) < _SKETCHED_REQUESTS:
            for index in batch.members:
                length = run.scenario.length[index]
                used, width = (
                    math.ceil(n / _POSITIONS_A_MARK) for n in (length, batch.width or length)
                )
                lines.append("█" * used + "·" * (width - used))
            lines.append("")
    return lines[:-1]


def _document(found: Replication) -> dict[str, Any]:
    keys = ("claim", "held", "evidence")
    return {
        "exact": found.exact,
        "published_longest_wait_ms": LONGEST_WAIT_MS,
        "longest_wait_ms": found.longest_wait_ms,
        "full_batch_ms": found.full_batch_ms,
        "burst_gap_ms": found.burst_gap_ms,
        "load": found.load,
        "published_load": LOAD,
        "load_in_words": load_in_words(found),
        "findings": [dict(zip(keys, told, strict=True)) for told in tell_claims(found)],
    }


def _real_time_vectors(result: Result, policy: int, _runs: Sequence[Run]) -> Iterator[Check]:
    own = [trial for trial in result.real_time_trials if trial.policy == policy]
    return iter(failures(correctness_checks(result, policy, runs_of(result, own))))


TOOL = Tool(
    checks=_real_time_vectors,
    sections=[
        Section(beside_the_article, Place.FIRST_SCREEN),
        Section(figures, Place.DETAIL),
        Section(headline, Place.FULL),
        Section(load, Place.FIRST_SCREEN | Place.FULL),
        Section(claims, Place.DETAIL),
    ],
    document=lambda summary: {"reproduction": (found := replicate(summary)) and _document(found)},
)
