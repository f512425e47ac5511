"""What `tune` adds to a report: its choice, the headroom, the replicas, and the Pareto front."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import starmap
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
from harness.report.text import never_or, number, per_second
from harness.system.messages import counted
from harness.tools.tune.charts import tuning_charts
from harness.tools.tune.record import TUNING, Candidate, Served, Sizing

_FRONT_SHOWN = 10


def choice(summary: Summary) -> dict[str, Any] | None:
    """The chosen configuration and its headroom, as `--json` has them."""
    if (chosen := summary.answer.chosen) is None:
        return None
    result, sizing = summary.result, sizing_of(summary)
    conditions = result.plan.conditions_of(chosen.number)
    served = iter(sizing.served.latency_ms if sizing and sizing.served else ())
    predicted = iter(sizing.predicted_ms if sizing else ())
    workers_mb = typical(chosen.timed_runs, lambda metrics: metrics.peak_rss_mb)
    front_mb = sizing.front_rss_mb if sizing else None
    return {
        "spec": chosen.info.spec,
        "workers": conditions.workers,
        "threads": conditions.threads,
        "manifest": (result.provenance_of(chosen.number).manifest or {}).get("name"),
        "headroom": [
            {
                "class_name": figure.class_name,
                "statistic": figure.figure,
                "measured_ms": finite(ms),
                "limit_ms": limit_ms,
                "share": finite(ms) and 1 - ms / limit_ms,
                "served_ms": next(served, None),
                "predicted_ms": next(predicted, None),
            }
            for figure, ms, limit_ms in against_limits(result.plan.limits, chosen.timed_runs)
        ],
        "peak_rss_mb": workers_mb,
        "replica_rss_mb": workers_mb + front_mb if workers_mb and front_mb else None,
    }


def sizing_of(summary: Summary) -> Sizing | None:
    """None also where a later release's rules choose another contender than was sized."""
    sizing = tuning.sizing if (tuning := TUNING.of(summary.result)) else None
    return sizing if sizing and sizing.policy == summary.chosen else None


def choice_blocks(summary: Summary) -> Iterator[Block]:
    if (tuning := TUNING.of(summary.result)) is None or (found := choice(summary)) is None:
        return
    spec, sizing, conditions = found["spec"], sizing_of(summary), summary.result.plan.conditions
    bounds = f" and a queue of {conditions.max_queue:,} texts" if conditions.max_queue else ""
    bounds += f" ({conditions.max_bulk_queue:,} in bulk)" if conditions.max_bulk_queue else ""
    yield Sentence("The choice", "heading")
    yield Sentence(
        f"Configuration: {spec}, on {counted(found['workers'], 'worker')} × "
        f"{counted(found['threads'], 'thread')}, with manifest {found['manifest']}{bounds}."
    )
    basis, figures = _replica_figures(found, sizing)
    if figures:
        yield Sentence(f"Headroom, {basis}: {'; '.join(starmap(_headroom, figures))}.")
    if sizing is not None:
        yield Sentence(_replicas(sizing, limited=bool(figures)))
    if (peak_mb := found["replica_rss_mb"] or found["peak_rss_mb"]) is not None:
        front = "with" if found["replica_rss_mb"] else "without"
        memory = f"Memory: {peak_mb:,.0f} MB for a replica, {front} its HTTP process"
        if sizing and (replicas := sizing.replicas or 0) > 1:
            memory += f", so {peak_mb * replicas:,.0f} MB for {replicas:,}"
        yield Sentence(f"{memory}.")
    if sizing and sizing.served:
        yield from map(warn, _doubts(sizing.served, sizing.rate_per_s))
    yield Sentence(f"To paste: --policy {shlex.quote(spec)}", "command")
    if spec in tuning.server_flags:
        yield Sentence(f"For the real server: {tuning.server_flags[spec]}", "command")


def _replica_figures(
    found: dict[str, Any], sizing: Sizing | None
) -> tuple[str, list[tuple[Objective, float, float]]]:
    """The source that is nearest to what a caller will see, and its latencies with their limits."""
    basis, key = "without HTTP and tokenising", "measured_ms"
    if sizing and (served := sizing.served):
        basis, key = f"served at {per_second(served.own_rate_per_s)} requests a second", "served_ms"
    elif sizing and sizing.front_rss_mb:
        basis, key = "predicted with HTTP and tokenising", "predicted_ms"
    return basis, [
        (Objective(each["statistic"], each["class_name"]), each[key] or math.inf, each["limit_ms"])
        for each in found["headroom"]
    ]


def _headroom(figure: Objective, ms: float, limit_ms: float) -> str:
    spare = f" by {1 - ms / limit_ms:.0%}" if ms <= limit_ms else ""
    return figure.statement(ms, limit_ms=limit_ms) + spare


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
    why = f": {sizing.not_served or 'the real server has not run yet, so repeat `tune`'}"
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
    basis, figures = _replica_figures(found, sizing := sizing_of(summary))
    for figure, ms, limit_ms in figures:
        if ms > limit_ms:
            return f"{basis}, {figure.statement(ms, limit_ms=limit_ms)}"
    missed = sizing and sizing.served and not sizing.served.held_own_rate
    return f"{basis}, it misses the limits" if missed else None


def _amend(summary: Summary, told: Fields) -> Fields:
    """Let the whole replica have the last word."""
    tuning, chosen, sizing = TUNING.of(summary.result), summary.answer.chosen, sizing_of(summary)
    if tuning is None or chosen is None or not summary.result.finished:
        return told
    spec, step = chosen.info.spec, command_to_use(summary)
    if spec in tuning.server_flags:
        step = f"Start its own server with: {tuning.server_flags[spec]}"
    if (shortfall := _shortfall(summary)) is None:
        return told._replace(next=step)
    why = f"{spec} is the choice of the replays, which leave out HTTP and tokenising. "
    why += f"But one replica of {spec} is not enough: {shortfall}."
    if sizing and sizing.rate_per_s:
        most = f"{per_second(sizing.rate_per_s)} requests a second"
        step = f"Give each replica of {spec} at most {most}. {step}"
    else:
        step = f"Loosen the limits, or give {spec} more CPUs, and tune again."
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
    charts=tuning_charts,
    document=_document,
)
