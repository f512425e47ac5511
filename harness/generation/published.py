"""The published study's figures, and ours beside them."""

from collections.abc import Callable, Sequence

from harness.generation.records import PublishedFigure, Row

TOLERANCE = 0.03

_MEASURES: dict[tuple[str, str], Callable[[Row], float]] = {
    ("useful throughput", "tokens/s"): lambda row: row.useful_tokens_per_s,
    ("capacity", "tokens/s"): lambda row: row.capacity_tokens_per_s,
    ("capacity", "req/s"): lambda row: row.capacity_requests_per_s,
    ("TTFT p50", "ms"): lambda row: row.ttft_ms.p50 or 0.0,
    ("TTFT p50", "s"): lambda row: (row.ttft_ms.p50 or 0.0) / 1000,
    ("TTFT p95", "ms"): lambda row: row.ttft_ms.p95 or 0.0,
    ("padding", "%"): lambda row: 100 * row.padding_share,
    ("idle", "%"): lambda row: 100 * row.idle_share,
}


_Run = tuple[str, int, float]
"""A policy, its batch limit and a rate."""

# A run, a measure, its unit, and the figure as printed, since the digits give its rounding.
_FIGURES = (
    ("continuous", 32, 1.5, "capacity", "tokens/s", "599"),
    ("continuous", 32, 1.5, "capacity", "req/s", "3.44"),
    ("continuous", 32, 0.2, "useful throughput", "tokens/s", "32-38"),
    ("static", 8, 0.2, "useful throughput", "tokens/s", "32-38"),
    ("continuous", 32, 0.2, "TTFT p95", "ms", "32-33"),
    ("static", 8, 0.2, "TTFT p95", "ms", "3789-4527"),
    ("continuous", 32, 0.8, "TTFT p50", "ms", "28-30"),
    ("continuous", 32, 1.0, "TTFT p50", "ms", "29-31"),
    ("continuous", 32, 1.5, "TTFT p50", "ms", "31-36"),
    ("static", 8, 0.8, "TTFT p50", "s", "3.7-12"),
    ("static", 8, 1.0, "TTFT p50", "s", "6.5-33.8"),
    ("static", 8, 1.5, "TTFT p50", "s", "63.5-74.9"),
    ("static", 8, 1.5, "padding", "%", "51"),
    ("static", 32, 1.5, "padding", "%", "64"),
    ("continuous", 32, 1.5, "idle", "%", "0-1.8"),
    ("continuous", 32, 1.5, "TTFT p95", "ms", "46"),
)
# The study names no batch limits for its range of padding. These are the runs that it quotes.
_PADDING_RUNS = {("static", 8, 0.8), ("static", 8, 1.0), ("static", 8, 1.5), ("static", 32, 1.5)}


def compare(as_published: Sequence[Row], causal: Sequence[Row]) -> list[PublishedFigure]:
    """Both are the rows of the whole study."""

    def beside(
        label: str, runs: set[_Run], measure: str, unit: str, printed: str
    ) -> PublishedFigure:
        read = _MEASURES[measure, unit]
        ours, ours_causal = (
            sorted(read(row) for row in rows if (row.policy, row.max_batch, row.rate) in runs)
            for rows in (as_published, causal)
        )
        ends = printed.split("-")
        if len(ends) == 1:
            # Where the study gives one number for a figure that varies, it is one seed's.
            matches = any(agrees(value, printed) for value in ours)
        else:
            matches = agrees(ours[0], ends[0]) and agrees(ours[-1], ends[1])
        return PublishedFigure(
            figure=f"{label}: {measure}",
            unit=unit,
            published=(float(ends[0]), float(ends[-1])),
            as_published=(ours[0], ours[-1]),
            causal=(ours_causal[0], ours_causal[-1]),
            matches=matches,
        )

    figures = []
    for policy, size, rate, measure, unit, printed in _FIGURES:
        label = f"{policy} {size}" + ("" if measure == "capacity" else f" at {rate} req/s")
        figures.append(beside(label, {(policy, size, rate)}, measure, unit, printed))
    padding = beside("static 8 at 0.8–1.5, 32 at 1.5 req/s", _PADDING_RUNS, "padding", "%", "47-64")
    return [*figures, padding]


def agrees(ours: float, printed: str) -> bool:
    """Within 3% of a printed figure, or within half of its last digit."""
    rounding = 0.5 / 10.0 ** len(printed.partition(".")[2])
    return abs(ours - float(printed)) <= max(rounding, TOLERANCE * float(printed))
