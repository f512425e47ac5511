"""Figures over the seeds of a token-generation sweep, and which server does best."""

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter
from statistics import median

from harness.generation.records import HighestRate, Row, Timeline

Seeds = list[Row]
"""The runs of one server at one rate."""


def server_name(server: Row | HighestRate | Timeline) -> str:
    size = "" if server.policy == "sequential" else f" {server.max_batch}"
    return f"{server.policy}{size}{' pools' * server.pools}"


def by_server_and_rate(rows: Iterable[Row]) -> list[Seeds]:
    groups: dict[tuple[float | None, str], Seeds] = {}
    for row in rows:
        groups.setdefault((row.rate, server_name(row)), []).append(row)
    return list(groups.values())


def ranked(rows: Sequence[Row]) -> list[Seeds]:
    """The servers at the highest rate: the best TTFT p95 first, and then the most useful tokens."""
    busiest = max(row.rate or 0 for row in rows)
    return sorted(
        by_server_and_rate(row for row in rows if (row.rate or 0) == busiest),
        key=lambda seeds: (middle(seeds, "ttft_ms.p95"), -middle(seeds, "useful_tokens_per_s")),
    )


def middle(runs: Sequence[object], path: str) -> float:
    """The median over seeds, in which a null counts as infinitely late; NaN without a sample."""
    times, _, rank = path.partition(".")
    sampled = [run for run in runs if not rank or getattr(run, times).n]
    values = [math.inf if value is None else value for value in map(attrgetter(path), sampled)]
    return float(median(values)) if values else math.nan
