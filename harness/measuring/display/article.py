"""The published experiment's figures and findings, beside a result's own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from operator import attrgetter

from harness.measuring.metrics.metrics import Metrics
from harness.measuring.metrics.runs import Run, runs_of, typical, typical_run
from harness.measuring.records.result import Result
from harness.measuring.verdict.comparison import bounds
from harness.measuring.verdict.gates import Check, correctness_checks, failures
from harness.measuring.verdict.summary import Summary, Tool
from harness.report.page import Block, Grid, Place, Section, Sentence
from harness.report.text import Bad, Good, milliseconds
from harness.scheduling.request import OVERLONG

POLICIES = ("single", "fixed", "longest", "buckets")
BURST_GAP_MS = 400.0
FULL_BATCH_MS = 692.0
"""The article's time for 8 × 256, which follows from its longest wait of 2,047 ms."""
LOAD = FULL_BATCH_MS / BURST_GAP_MS
# Each figure's heading, its format, and its values in the order of POLICIES. The article did not
# run `longest`: that value is our arithmetic.
EXACT = {
    "completed": ("completed, of 64", ",.0f", (64, 64, 64, 64)),
    "used_positions": ("used positions", ",.0f", (4208, 4208, 4208, 4208)),
    "occupied_positions": ("occupied positions", ",.0f", (4208, 16384, 10368, 4288)),
    "padding_share": ("padding share", ".2%", (0.0, 0.7432, 0.5941, 0.0187)),
    "mean_batch_size": ("mean batch", ".2f", (1.0, 8.0, 8.0, 2.67)),
}
LONGEST_WAIT_MS = (141.16, 2047.20, None, 144.19)
_HELD = {True: Good("held"), False: Bad("did not hold"), None: "cannot tell"}
_POSITIONS_A_MARK = 12
_SKETCHED_REQUESTS = 8


@dataclass(frozen=True)
class ExactFigure:
    """A figure that must match on any machine, for each policy."""

    name: str
    published: Sequence[float]
    virtual: list[float | None]
    measured: list[float | None]
    matches: bool


@dataclass(frozen=True)
class Finding:
    claim: str
    held: bool | None
    """None where the runs cannot tell."""
    evidence: str


@dataclass(frozen=True, kw_only=True)
class Replication:
    """The article's figures as they came out here. The field names are the keys of `--json`."""

    exact: list[ExactFigure]
    published_longest_wait_ms: Sequence[float | None] = LONGEST_WAIT_MS
    longest_wait_ms: list[float]
    full_batch_ms: float
    burst_gap_ms: float
    load: float
    published_load: float = LOAD
    load_in_words: str
    findings: list[Finding]


def article_runs(summary: Summary) -> list[list[Run]]:
    """For each policy, the runs that stand beside the article's: a real-time round, if stored."""
    plain = [[run] for run in runs_of(summary.result, summary.result.real_time_trials)]
    return plain or [contender.timed_runs for contender in summary.contenders]


def replicate(summary: Summary) -> Replication | None:
    """Work out the article's figures. None unless the result is a finished `reproduce`."""
    result, plain = summary.result, article_runs(summary)
    if result.reproduction is None or not result.finished:
        return None
    virtual = [run.metrics for run in runs_of(result, result.virtual_trials)]
    measured = [typical_run(runs).metrics for runs in plain]
    exact = []
    for name, (_, form, published) in EXACT.items():
        ours, real = ([_figure(metrics, name) for metrics in each] for each in (virtual, measured))
        matches = [format(v or 0, form) for v in ours] == [format(v, form) for v in published]
        exact.append(ExactFigure(name, published, ours, real, matches))
    waits_ms = [typical(runs, _longest_wait_ms) or 0 for runs in plain]
    fixed, gap_ms = measured[1], result.reproduction.burst_gap_ms
    batch_ms = (fixed.busy_ms or 0) / (fixed.batches or 1)
    return Replication(
        exact=exact,
        longest_wait_ms=waits_ms,
        full_batch_ms=batch_ms,
        burst_gap_ms=gap_ms,
        load=batch_ms / gap_ms,
        load_in_words=_load_in_words(batch_ms, gap_ms),
        findings=list(_findings(summary, measured, waits_ms, batch_ms)),
    )


def _figure(metrics: Metrics, name: str) -> float | None:
    value: float | None = metrics.outcomes[name] if name == "completed" else getattr(metrics, name)
    return value


def _longest_wait_ms(metrics: Metrics) -> float | None:
    return max((found.oldest_age_ms for found in metrics.classes.values()), default=None)


def _findings(
    summary: Summary, measured: list[Metrics], waits_ms: list[float], batch_ms: float
) -> Iterator[Finding]:
    """Judge each of the article's claims."""
    result, (_, fixed, _, buckets) = summary.result, measured
    padded, lean, slots = fixed.padding_share or 0, buckets.padding_share or 0, fixed.slot_occupancy
    told = f"fixed filled {slots or 0:.0%} of slots, and padded {padded:.2%} of positions"
    yield Finding("Full batches can be mostly padding", slots == 1 and padded > 0.5, told)
    yield Finding("Buckets remove most padding", lean < padded / 10, f"buckets padded {lean:.2%}")

    first, *_, last = summary.contenders
    theirs, ours = (typical(e.timed_runs, lambda m: m.latency_ms.p95) or 0 for e in (first, last))
    found, told = last.comparison, f"{ours:,.1f} against {theirs:,.1f} ms"
    if found and found.shown and found.shown.bounded:
        told += f" (the ratio's 95% interval is {bounds(found.shown)})"
    held = ours >= theirs or {"wins": False, "loses": True}.get(found.standing if found else "open")
    yield Finding("Buckets do not beat single's p95", held, told)

    limit_ms = last.info.max_wait_ms or 0
    told = f"under buckets it reached {waits_ms[-1]:,.1f} ms, with a limit of {limit_ms:g}"
    yield Finding("The wait limit does not cap queue age", waits_ms[-1] > limit_ms + 1, told)
    told = f"its queue age reached {waits_ms[1]:,.1f} ms, and a batch takes {batch_ms:,.0f} ms"
    yield Finding("Fixed builds a backlog", waits_ms[1] > batch_ms / 2, told)
    told = f"it {'differed from' if buckets.reordered else 'matched'} the arrival order"
    yield Finding("Buckets change the completion order", buckets.reordered, told)

    checked = [t.equality for t in result.trials + result.real_time_trials if t.equality]
    largest = max(each.max_abs_diff or 0 for each in checked)
    told = f"the largest difference was {largest:.2g}, against the article's 0"
    yield Finding("Batching leaves the vectors alone", all(each.passed for each in checked), told)

    probe = next(run for run in first.runs if run.scenario.role == "check")
    index = probe.scenario.length.index(tokens := max(probe.scenario.length))
    joined = sum(index in batch.members for batch in probe.batches)
    told = f"the {tokens}-token input was {probe.trial.outcome[index]} and joined {joined} batches"
    told += f"; its {probe.metrics.outcomes['completed']} neighbours completed"
    held = probe.trial.reason[index] == OVERLONG and not joined
    yield Finding("An overlong input never reaches the model", held, told)


def _load_in_words(batch_ms: float, gap_ms: float) -> str:
    load = batch_ms / gap_ms
    if abs(load / LOAD - 1) <= 0.15:
        meaning = "about the same load, so fixed builds a backlog as it did there"
    elif load < 1:
        meaning = "a lighter load, under which no backlog forms; --match-load recreates theirs"
    elif load < LOAD:
        meaning = "a lighter load, so the backlog grows more slowly; --match-load recreates theirs"
    else:
        meaning = "a heavier load, under which bursts may merge; --match-load recreates theirs"
    return (
        f"Here an 8 × 256 batch took {batch_ms:,.0f} ms, with a burst every {gap_ms:,.0f} ms: a "
        f"load of {load:.2f}, against the article's {LOAD:.2f}. That is {meaning}."
    )


def beside_the_article(summary: Summary) -> Iterator[Block]:
    """Set the published policies' figures over ours, and tell any finding that did not hold."""
    if (found := replicate(summary)) is None:
        return

    def cells(source: str, place: int) -> list[str]:
        return [format(getattr(f, source)[place] or 0, EXACT[f.name][1]) for f in found.exact]

    rows = []
    for n, (policy, wait_ms) in enumerate(zip(POLICIES, LONGEST_WAIT_MS, strict=True)):
        if wait_ms is not None:
            age_ms = typical(summary.contenders[n].timed_runs, attrgetter("queue_age_max_ms"))
            rows.append([f"{policy}, article", *cells("published", n), milliseconds(wait_ms)])
            rows.append([f"{policy}, here", *cells("measured", n), milliseconds(age_ms)])
        # The virtual clock decides whether the figures reproduced.
        if not cells("published", n) == cells("virtual", n) == cells("measured", n):
            rows.append([f"{policy}, virtual", *cells("virtual", n), ""])
    headers = ["policy", *(heading for heading, *_ in EXACT.values()), "max queue age, ms"]
    yield Grid("Beside the published experiment (queue age depends on the machine)", headers, rows)
    held = f"{sum(bool(f.held) for f in found.findings)} of its {len(found.findings)} findings held"
    if differing := "; ".join(EXACT[f.name][0] for f in found.exact if not f.matches):
        told = f"The article's figures did not reproduce ({differing}), and {held}."
        yield Sentence(told, "failure")
    else:
        _, fixed, _, buckets = next(f.virtual for f in found.exact if f.name == "padding_share")
        padding = f"{fixed:.2%} padding under fixed, and {buckets:.2%} under buckets"
        yield Sentence(f"The article's figures reproduced: {padding}. Here, {held}.")
    for each in found.findings:
        if not each.held:
            yield Sentence(f"{each.claim}: {_HELD[each.held]}; {each.evidence}.")
    yield Sentence(found.load_in_words)


def details(summary: Summary) -> Iterator[Block]:
    if (found := replicate(summary)) is None:
        return
    rows = [[each.claim, _HELD[each.held], each.evidence] for each in found.findings]
    yield Grid("The article's findings", ("finding", "here", "evidence"), rows, left=3)
    columns = [_sketch(typical_run(runs)) for runs in article_runs(summary)[1:]]
    key = f"█ used, · padding; a mark is {_POSITIONS_A_MARK} positions"
    lines = list(zip_longest(*columns, fillvalue=""))
    yield Grid(f"The first burst's batches ({key})", POLICIES[1:], lines, left=3, sketch=True)


def _sketch(run: Run) -> list[str]:
    lines: list[str] = []
    for batch in run.batches:
        if min(batch.members) < _SKETCHED_REQUESTS:
            for length in (run.scenario.length[index] for index in batch.members):
                used = "█" * math.ceil(length / _POSITIONS_A_MARK)
                lines.append(used.ljust(math.ceil((batch.width or 0) / _POSITIONS_A_MARK), "·"))
            lines.append("")
    return lines[:-1]


def _real_time_vectors(result: Result, policy: int, _runs: Sequence[Run]) -> list[Check]:
    own = [trial for trial in result.real_time_trials if trial.policy == policy]
    return failures(correctness_checks(result, policy, runs_of(result, own)))


TOOL = Tool(
    checks=_real_time_vectors,
    sections=[
        Section(beside_the_article, Place.FIRST_SCREEN | Place.FULL),
        Section(details, Place.DETAIL),
    ],
    document=lambda summary: {"reproduction": replicate(summary)},
)
