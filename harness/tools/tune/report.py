"""What `tune` adds to a report: its choice, the headroom, the replicas, and the Pareto front."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.measuring.display.document import with_specs
from harness.measuring.metrics.objective import Objective
from harness.measuring.metrics.runs import cpus, typical
from harness.measuring.records.result import Result, finite
from harness.measuring.verdict.answer import command_to_use
from harness.measuring.verdict.gates import against_limits
from harness.measuring.verdict.ranking import Answer, Assessment, decide, separate
from harness.measuring.verdict.summary import Caveat, Summary, Tool
from harness.report.page import Block, Fields, Grid, Place, Section, Sentence, warn
from harness.report.text import never_or, number, per_second, percent
from harness.system.messages import counted
from harness.tools.tune.charts import tuning_chart
from harness.tools.tune.record import TUNING, Candidate, Served, Sizing

_FRONT_SHOWN = 10


@dataclass(frozen=True)
class Headroom:
    class_name: str | None
    statistic: str
    measured_ms: float | None
    limit_ms: float
    share: float | None
    """Of the limit, how much is left in the replays, which have no front process."""
    served_ms: float | None = None
    """As a client of the real server saw it."""
    predicted_ms: float | None = None
    """For the whole replica."""


@dataclass(frozen=True)
class Choice:
    """The field names are the keys of `--json`."""

    spec: str
    workers: int
    threads: int
    manifest: str | None
    headroom: list[Headroom]
    peak_rss_mb: float | None
    """Of all its workers together."""
    replica_rss_mb: float | None
    """With the front process, where that was measured."""


def choice(summary: Summary) -> Choice | None:
    if (number := summary.chosen) is None:
        return None
    result, contender = summary.result, summary.contenders[number]
    conditions, runs = result.plan.conditions_of(number), contender.timed_runs
    sizing = sizing_of(summary)
    served = iter(sizing.served.latency_ms if sizing and sizing.served else ())
    predicted = iter(sizing.predicted_ms if sizing else ())
    workers_mb = typical(runs, lambda metrics: metrics.peak_rss_mb)
    front_mb = sizing.front_rss_mb if sizing else None
    return Choice(
        contender.info.spec,
        conditions.workers,
        conditions.threads,
        (result.provenance_of(number).manifest or {}).get("name"),
        [
            Headroom(
                figure.class_name,
                figure.figure,
                finite(ms),
                limit_ms,
                finite(ms) and 1 - ms / limit_ms,
                next(served, None),
                next(predicted, None),
            )
            for figure, ms, limit_ms in against_limits(result.plan.limits, runs)
        ],
        workers_mb,
        workers_mb + front_mb if workers_mb and front_mb else None,
    )


def sizing_of(summary: Summary) -> Sizing | None:
    """None also where a later release's rules choose another contender than was sized."""
    sizing = tuning.sizing if (tuning := TUNING.of(summary.result)) else None
    return sizing if sizing and sizing.policy == summary.chosen else None


def choice_blocks(summary: Summary) -> list[Block]:
    tuning = TUNING.of(summary.result)
    if tuning is None or (found := choice(summary)) is None:
        return []
    sizing, conditions = sizing_of(summary), summary.result.plan.conditions
    bounds = [f"a queue of {conditions.max_queue:,} texts"] if conditions.max_queue else []
    bounds += [f"({conditions.max_bulk_queue:,} in bulk)"] if conditions.max_bulk_queue else []
    lines = [
        f"Configuration: {found.spec}, on "
        f"{counted(found.workers, 'worker')} × {counted(found.threads, 'thread')}, "
        f"with manifest {found.manifest}{' and ' if bounds else ''}{' '.join(bounds)}."
    ]
    if found.headroom:
        lines.append(_headroom(found.headroom, sizing))
    if sizing is not None:
        lines.append(_replicas(sizing, limited=bool(found.headroom)))
    if (peak_mb := found.replica_rss_mb or found.peak_rss_mb) is not None:
        front = "with" if found.replica_rss_mb else "without"
        memory = f"Memory: {peak_mb:,.0f} MB for a replica, {front} its HTTP process"
        if sizing and (replicas := sizing.replicas or 0) > 1:
            memory += f", so {peak_mb * replicas:,.0f} MB for {replicas:,}"
        lines.append(f"{memory}.")
    commands = [f"To paste: --policy {shlex.quote(found.spec)}"]
    if found.spec in tuning.server_flags:
        commands.append(f"For the real server: {tuning.server_flags[found.spec]}")
    return [
        Sentence("The choice", "heading"),
        *map(Sentence, lines),
        *map(warn, _doubts(sizing.served, sizing.rate_per_s) if sizing and sizing.served else ()),
        *(Sentence(line, "command") for line in commands),
    ]


def _replica_figures(
    limits: list[Headroom], sizing: Sizing | None
) -> tuple[str, list[float | None]]:
    """The figures that come nearest to what a caller will see, and where they come from."""
    if sizing and sizing.served:
        basis = f"served at {per_second(sizing.served.own_rate_per_s)} requests a second"
        return basis, [each.served_ms for each in limits]
    if sizing and sizing.front_rss_mb:
        return "predicted with HTTP and tokenising", [each.predicted_ms for each in limits]
    return "without HTTP and tokenising", [each.measured_ms for each in limits]


def _headroom(limits: list[Headroom], sizing: Sizing | None) -> str:
    basis, figures = _replica_figures(limits, sizing)
    told = [
        f"{Objective(each.statistic, each.class_name).words} is "
        f"{'unbounded' if ms is None else f'{number(ms)} ms'}, "
        + (
            f"{percent(1 - ms / each.limit_ms, 0)} under"
            if ms is not None and ms <= each.limit_ms
            else "over"
        )
        + f" its {each.limit_ms:g} ms"
        for each, ms in zip(limits, figures, strict=True)
    ]
    return f"Headroom, {basis}: {'; '.join(told)}."


def _replicas(sizing: Sizing, limited: bool) -> str:
    served, rate = sizing.served, sizing.rate_per_s
    within = " within the limits" if limited else ""
    told = f"At no rate that was tried does one replica keep up{within}."
    if rate is not None:
        verb = "holds" if served else "should hold"
        told = f"One replica {verb} {per_second(rate)} requests a second{within}"
        if sizing.replicas:
            told += f", so {sizing.target_rate_per_s:,g} a second needs {sizing.replicas:,}"
        told += "." if sizing.replicas else ". Give --target-rate for a count of replicas."
    if served:
        own = counted(len(served.server_cpus), "CPU")
        client = "on the same" if served.client_cpus == served.server_cpus else "on another"
        return f"{told} That was over HTTP, with {own} for the replica, and the client {client}."
    front = "" if sizing.front_rss_mb else " and without HTTP and tokenising"
    why = f": {sizing.not_served}" if sizing.not_served else ""
    return f"{told} This is a prediction, with no safety margin{front}{why}."


def _doubts(served: Served, promised_per_s: float | None) -> Iterator[str]:
    if served.held_own_rate and (promised_per_s or 0) < served.own_rate_per_s:
        yield (
            "The promise is below the rate of the held-out traffic, though that held. It keeps a "
            "margin, and must bear the whole trace's bursts. Plan for more than one replica."
        )
    if served.disturbed:
        yield (
            "Other programs took CPU time from the real server, so its rate may be too low. "
            "Tune again on a quiet machine."
        )


def pareto_front(summary: Summary) -> Iterator[Block]:
    if (tuning := TUNING.of(summary.result)) is None:
        return
    baseline = tuning.candidates[0]
    front = {(c.p95_ms, c.busy_ms): c for c in reversed(tuning.candidates) if c.on_front}
    ordered = sorted(front.values(), key=lambda candidate: -candidate.busy_ms)
    shown = [baseline, *(c for c in tuning.candidates if c.finalist)]
    shown += [c for c in ordered[:: len(ordered) // _FRONT_SHOWN + 1] if c not in shown]
    rows = [
        [c.spec, _roles(c, baseline), never_or(c.p95_ms), number(c.busy_ms, 0)]
        for c in sorted(shown, key=lambda c: (c.p95_ms is None, c.p95_ms))
    ]
    front_cost = (summary.result.provenance.cost_model or {}).get("replica")
    title = (
        f"The Pareto front of {len(tuning.candidates)} settings, predicted on "
        f"{tuning.searched_requests:,} {'other ' * tuning.held_out}requests, "
        f"{'with' if front_cost else 'without'} HTTP and tokenising"
    )
    yield Grid(title, ("spec", "role", "p95 ms", "encoder ms"), rows, left=2)
    rows = [
        [c.manifest, str(c.texts), number(c.mean_cosine, 4), number(c.min_cosine, 4)]
        for c in tuning.contracts
    ]
    headers = ("manifest", "texts", "mean cosine", "smallest cosine")
    yield Grid("Each other manifest's vectors against the first's", headers, rows)


def _roles(found: Candidate, baseline: Candidate) -> str:
    roles = {"baseline": found is baseline, "finalist": found.finalist, "front": found.on_front}
    held = [role for role, holds in roles.items() if holds]
    return ", ".join(held + ["fails a gate"] * (not found.passed))


def _decide(result: Result, contenders: Sequence[Assessment]) -> Answer:
    """The usual rule, but neither a change nor more CPUs are taken for what may be luck."""
    answer = decide(result, contenders, beyond_luck=True)
    if answer.decision != "adopt" or (best := answer.chosen) is None:
        return answer
    for each in sorted(answer.ranking, key=lambda each: cpus(result.plan, each.number)):
        if cpus(result.plan, each.number) >= cpus(result.plan, best.number):
            break
        if each.number and each.faults == best.faults and separate(result, best, each).may_be_luck:
            alone = decide(result, [contenders[0], each], beyond_luck=True)
            if alone.decision == "adopt":
                return replace(alone, ranking=answer.ranking)
    return answer


def _shortfall(summary: Summary) -> str | None:
    """Say which limit a whole replica misses, if any. The replays leave out HTTP and tokenising."""
    if (found := choice(summary)) is None:
        return None
    basis, figures = _replica_figures(found.headroom, sizing := sizing_of(summary))
    for each, ms in zip(found.headroom, figures, strict=True):
        if (ms := ms or math.inf) > each.limit_ms:
            figure = Objective(each.statistic, each.class_name)
            return f"{basis}, {figure.statement(ms, '', each.limit_ms)}"
    missed = sizing and sizing.served and not sizing.served.held_own_rate
    return f"{basis}, it misses the limits" if missed else None


def _amend(summary: Summary, told: Fields) -> Fields:
    """Let the whole replica have the last word."""
    tuning, found, sizing = TUNING.of(summary.result), choice(summary), sizing_of(summary)
    if tuning is None or found is None or not summary.result.finished:
        return told
    step = command_to_use(summary)
    if found.spec in tuning.server_flags:
        step = f"Start its own server with: {tuning.server_flags[found.spec]}"
    if (shortfall := _shortfall(summary)) is None:
        return told._replace(next=step)
    why = f"{found.spec} is the choice of the replays, which leave out HTTP and tokenising. "
    why += f"But one replica of {found.spec} is not enough: {shortfall}."
    if sizing and sizing.rate_per_s:
        most = f"{per_second(sizing.rate_per_s)} requests a second"
        step = f"Give each replica of {found.spec} at most {most}. {step}"
    else:
        step = f"Loosen the limits, or give {found.spec} more CPUs, and tune again."
    return told._replace(why=why, next=step)


def _warnings(summary: Summary) -> Iterator[Caveat]:
    if (tuning := TUNING.of(summary.result)) and not tuning.held_out:
        yield Caveat(
            "The trace's halves are too unlike, so the search and the replays shared its requests. "
            "For a test on unseen ones, give a trace with every limited class in both halves."
        )


def _document(summary: Summary) -> dict[str, Any]:
    found = {"tuning": TUNING.of(summary.result), "choice": choice(summary)}
    return dict(with_specs(found, summary.result.plan))


TOOL = Tool(
    parts=[TUNING],
    decide=_decide,
    amend=_amend,
    falls_short=_shortfall,
    warnings=_warnings,
    sections=[Section(pareto_front, Place.DETAIL)],
    closing=[Section(choice_blocks, Place.TERMINAL | Place.VERDICT)],
    charts=lambda s, looks: (
        [tuning_chart(s, found, looks)] if (found := TUNING.of(s.result)) else []
    ),
    document=_document,
)
