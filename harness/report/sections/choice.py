"""How `tune` ends: the configuration, its headroom, replicas and memory."""

import shlex
from collections.abc import Iterator

from harness.analysis.choice import Headroom, choice, sizing_of
from harness.analysis.metrics import Objective
from harness.analysis.summary import Summary
from harness.core.words import counted
from harness.records.findings import Served, Sizing
from harness.report.blocks import Block, Sentence, warn
from harness.report.text import number, percent


def choice_blocks(summary: Summary) -> list[Block]:
    tuning = summary.result.tuning
    if tuning is None or (found := choice(summary)) is None:
        return []
    sizing, conditions = sizing_of(summary), summary.result.plan.conditions
    bounds = [f"a queue of {conditions.max_queue:,} texts"] if conditions.max_queue else []
    bounds += [f"({conditions.max_bulk_queue:,} in bulk)"] if conditions.max_bulk_queue else []
    lines = [
        f"Configuration: {found.spec}, on "
        f"{counted(found.workers, 'worker')} × {counted(found.threads, 'thread')}, "
        f"with manifest {found.manifest}{' and ' * bool(bounds)}{' '.join(bounds)}."
    ]
    if found.headroom:
        lines.append(_headroom(found.headroom, sizing))
    if sizing is not None:
        lines.append(_replicas(sizing, limited=bool(found.headroom)))
    if (peak_mb := found.replica_rss_mb or found.peak_rss_mb) is not None:
        front = "with" if found.replica_rss_mb else "without"
        memory = f"Memory: {peak_mb:,.0f} MB for a replica, {front} its front process"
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


def _headroom(limits: list[Headroom], sizing: Sizing | None) -> str:
    basis, figures = "without the front process", [each.measured_ms for each in limits]
    if sizing and sizing.served:
        basis = f"served at {number(sizing.served.own_rate_per_s, 0)} requests a second"
        figures = [each.served_ms for each in limits]
    elif sizing and sizing.front_rss_mb:
        basis, figures = "predicted with the front process", [each.predicted_ms for each in limits]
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
    verb, rate = "holds the limits" if limited else "keeps up", sizing.rate_per_s
    if rate is None:
        found = f"one {verb} at no rate that was tried"
    else:
        found = f"one {verb} to {number(rate, 0 if rate >= 10 else 2)} requests a second"
    if sizing.replicas:
        found += f", so {sizing.target_rate_per_s:,g} a second needs {sizing.replicas:,}"
    if served := sizing.served:
        shared = served.client_cpus == served.server_cpus
        how = (
            f"That was over HTTP, with {counted(len(served.server_cpus), 'CPU')} for the replica, "
            f"and the client {'on the same' if shared else 'on another'}."
        )
    else:
        front = "with" if sizing.front_rss_mb else "without"
        why = f": {sizing.not_served}" if sizing.not_served else ""
        how = f"That is only predicted, {front} the front process and with no margin{why}."
    hint = " Give --target-rate for a count." * bool(rate and not sizing.replicas)
    return f"Replicas, {sizing.basis}: {found}. {how}{hint}"


def _doubts(served: Served, promised_per_s: float | None) -> Iterator[str]:
    if not served.held_own_rate:
        yield (
            "The real server missed the limits at the trace's own rate. "
            "Spread this traffic over more replicas, or loosen the limits."
        )
    elif (promised_per_s or 0) < served.own_rate_per_s:
        yield (
            "The promise is below the rate of the held-out traffic, though that held. It keeps a "
            "margin, and must bear the whole trace's bursts. Plan for more than one replica."
        )
    if served.disturbed:
        yield (
            "Other programs took CPU time from the real server, so its rate may be too low. "
            "Tune again on a quiet machine."
        )
