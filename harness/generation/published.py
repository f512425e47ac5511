"""The published study's figures, and ours beside them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class _Figure:
    policy: str
    max_batch: int
    rate: float
    measure: str
    unit: str
    printed: str
    """As the study prints it, since the digits give its rounding."""


_FIGURES = (
    _Figure("continuous", 32, 1.5, "capacity", "tokens/s", "599"),
    _Figure("continuous", 32, 1.5, "capacity", "req/s", "3.44"),
    _Figure("continuous", 32, 0.2, "useful throughput", "tokens/s", "32-38"),
    _Figure("static", 8, 0.2, "useful throughput", "tokens/s", "32-38"),
    _Figure("continuous", 32, 0.2, "TTFT p95", "ms", "32-33"),
    _Figure("static", 8, 0.2, "TTFT p95", "ms", "3789-4527"),
    _Figure("continuous", 32, 0.8, "TTFT p50", "ms", "28-30"),
    _Figure("continuous", 32, 1.0, "TTFT p50", "ms", "29-31"),
    _Figure("continuous", 32, 1.5, "TTFT p50", "ms", "31-36"),
    _Figure("static", 8, 0.8, "TTFT p50", "s", "3.7-12"),
    _Figure("static", 8, 1.0, "TTFT p50", "s", "6.5-33.8"),
    _Figure("static", 8, 1.5, "TTFT p50", "s", "63.5-74.9"),
    _Figure("static", 8, 1.5, "padding", "%", "51"),
    _Figure("static", 32, 1.5, "padding", "%", "64"),
    _Figure("continuous", 32, 1.5, "idle", "%", "0-1.8"),
    _Figure("continuous", 32, 1.5, "TTFT p95", "ms", "46"),
)
# The study names no batch limits for its range of padding. These are the runs that it quotes.
_PADDING_RUNS = {(8, 0.8), (8, 1.0), (8, 1.5), (32, 1.5)}


def compare(as_published: Sequence[Row], causal: Sequence[Row]) -> list[PublishedFigure]:
    """Both are the rows of the whole study."""

    def beside(
        label: str, measure: str, unit: str, printed: str, wanted: Callable[[Row], bool]
    ) -> PublishedFigure:
        ours, ours_causal = (
            sorted(_MEASURES[measure, unit](row) for row in rows if wanted(row))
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

    def of_figure(figure: _Figure) -> PublishedFigure:
        label = f"{figure.policy} {figure.max_batch}"
        label += "" if figure.measure == "capacity" else f" at {figure.rate} req/s"
        key = (figure.policy, figure.max_batch, figure.rate)
        return beside(
            label,
            figure.measure,
            figure.unit,
            figure.printed,
            lambda row: (row.policy, row.max_batch, row.rate) == key,
        )

    padding = beside(
        "static 8 at 0.8–1.5, 32 at 1.5 req/s",
        "padding",
        "%",
        "47-64",
        lambda row: row.policy == "static" and (row.max_batch, row.rate) in _PADDING_RUNS,
    )
    return [*map(of_figure, _FIGURES), padding]


def agrees(ours: float, printed: str) -> bool:
    """Within 3% of a printed figure, or within half of its last digit."""
    rounding = 0.5 / 10.0 ** len(printed.partition(".")[2])
    return abs(ours - float(printed)) <= max(rounding, TOLERANCE * float(printed))
