"""Who pays for a win: what gets worse under the policy that the verdict adopts."""

from dataclasses import dataclass

from harness.analysis.metrics import Objective
from harness.analysis.runs import by_load, typical
from harness.analysis.summary import Summary

NOTABLE = 1.2
"""A figure is named once it is this many times the baseline's."""


@dataclass(frozen=True)
class Price:
    figure: Objective
    scenario: str
    baseline: float
    winner: float

    @property
    def ratio(self) -> float:
        return self.winner / self.baseline


def prices(summary: Summary) -> list[Price] | None:
    """The worst figure of each class, and any cost, the largest first. None if nobody won."""
    if not summary.chosen or not summary.result.trials:
        return None
    before = {runs[0].trial.scenario: runs for runs in by_load(summary.contenders[0].runs)}
    worst: dict[tuple[str | None, str], Price] = {}
    for runs in by_load(summary.contenders[summary.chosen].runs):
        figures = [Objective(s, name) for name in runs[0].metrics.classes for s in ("p50", "p95")]
        for figure in (*figures, Objective("encoder-time"), Objective("peak-rss")):
            old = typical(before.get(runs[0].trial.scenario, []), figure.of)
            new = typical(runs, figure.of)
            if old and new and new / old >= NOTABLE:
                price = Price(figure, runs[0].scenario.name, old, new)
                payer = (figure.class_name, "" if figure.is_latency else figure.figure)
                worst[payer] = max(worst.get(payer, price), price, key=lambda each: each.ratio)
    return sorted(worst.values(), key=lambda price: -price.ratio)
