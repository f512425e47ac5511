"""Percentiles by nearest rank. A request that never completed is `math.inf`, and null in JSON."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

STATISTICS = ("p50", "p95", "p99", "max")


@dataclass(frozen=True)
class Spread:
    """The count and percentiles of some samples. Each figure is None where there is no sample."""

    n: int
    p50: float | None
    p95: float | None
    p99: float | None
    max: float | None


def nearest_rank(sorted_values: Sequence[float], percent: float) -> float:
    # Rounded first, so that 95% of 60 is rank 57 and not, by a last bit, 58.
    rank = math.ceil(round(percent * len(sorted_values) / 100, 9))
    return sorted_values[max(rank, 1) - 1]


def spread(values: Iterable[float]) -> Spread:
    return spread_of_sorted(sorted(values))


def spread_of_sorted(ordered: Sequence[float]) -> Spread:
    if not ordered:
        return Spread(0, None, None, None, None)
    return Spread(len(ordered), *(nearest_rank(ordered, p) for p in (50, 95, 99, 100)))


def samples_needed(percent: float, confidence: float = 0.99) -> int:
    """The fewest requests that, all within a limit, confirm it for this percentile."""
    return math.ceil(math.log(1 - confidence) / math.log(percent / 100))
