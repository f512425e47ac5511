"""Intervals for a ratio, from paired runs.

The run is the sample, not the request: requests in one run share a queue. Two policies are paired
within a round, so that the machine's drift cancels, and the mean is taken over log ratios.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pvariance, stdev
from typing import Literal

ALPHA = 0.05
_SEQUENCE_ALPHA = 0.03
"""Both sides together. Under repeated looks fewer than one equal challenger in a hundred wins."""
_PRIOR_PRECISION = 0.1
"""The confidence sequence is tightest for gains of about three standard deviations."""

Standing = Literal["wins", "loses", "open"]


@dataclass(frozen=True)
class Interval:
    ratio: float
    low: float
    high: float
    """0 and infinity where there are too few pairs to say anything."""
    pairs: int = 0

    @property
    def bounded(self) -> bool:
        return self.high < math.inf


def paired_interval(log_ratios: Sequence[float], challengers: int, *, anytime: bool) -> Interval:
    """95% for all challengers together, by Bonferroni.

    With `anytime`, the interval holds at every look, so a run may stop when it pleases.
    """
    alpha = (_SEQUENCE_ALPHA if anytime else ALPHA) / challengers
    count, radius = len(log_ratios), math.inf
    if count > 1 and anytime:
        radius = _sequence_radius(log_ratios, alpha)
    elif count > 1:
        radius = t_quantile(count - 1, alpha) * stdev(log_ratios) / math.sqrt(count)
    return around(fmean(log_ratios), radius, count)


def unpaired_interval(after: Sequence[float], before: Sequence[float]) -> Interval:
    """Welch's 95% interval for the ratio of two geometric means, from separate experiments."""
    logs = [[math.log(value) for value in side] for side in (after, before)]
    radius = math.inf
    if min(map(len, logs)) >= 2:
        parts = [(stdev(side) ** 2 / len(side), len(side) - 1) for side in logs]
        variance = sum(part for part, _ in parts)
        radius = 0.0
        if variance:
            freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)
            radius = t_quantile(freedom, ALPHA) * math.sqrt(variance)
    return around(fmean(logs[0]) - fmean(logs[1]), radius, min(map(len, logs)))


def standing(interval: Interval, min_gain: float) -> Standing:
    """A win is the minimum gain in the estimate, and a gain across the whole interval."""
    if interval.ratio <= 1 - min_gain and interval.high < 1:
        return "wins"
    return "loses" if interval.low >= 1 - min_gain else "open"


def standing_above(interval: Interval, min_rise: float) -> Standing:
    """The same rule, for a ratio that wins by being high."""
    high = 1 / interval.low if interval.low else math.inf
    inverse = Interval(1 / interval.ratio, 1 / interval.high, high, interval.pairs)
    return standing(inverse, min_rise / (1 + min_rise))


def around(centre: float, radius: float, pairs: int) -> Interval:
    high = math.exp(centre + radius) if radius < 100 else math.inf
    return Interval(math.exp(centre), math.exp(centre - radius), high, pairs)


def t_quantile(freedom: float, alpha: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - alpha / 2))


def _sequence_radius(values: Sequence[float], alpha: float) -> float:
    """The scale-invariant Gaussian-mixture t confidence sequence of Wang and Ramdas."""
    n, precision = len(values), _PRIOR_PRECISION
    level = (alpha**2 * precision / (n + precision)) ** (1 / n)
    room = (n + precision) * level - precision
    if room <= 0:
        return math.inf
    return math.sqrt(pvariance(values) * (n + precision) * (1 - level) / room)
