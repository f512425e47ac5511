"""The statistic of benchmarks/servers: the rate at which 5% of a class's requests are late.

A trial is a dict with `rate_per_s` and, by class, `requests`; and by limits and class, `late`.
It counts only for the limits that it has there.
"""

import math
import random

import numpy as np
from scipy import stats
from scipy.optimize import isotonic_regression

LATE_SHARE = 0.05
STRIDE = 1.4
"""A longer one could land so far beyond capacity that the backlog takes long to clear."""
NUDGE = 1.1
LOWEST_RATE = 2
RESAMPLES = 500


def rate_held(trials, kind):
    """The lower of the classes' rates. It is never above the highest rate that was tried."""
    trials = _under(trials, kind)
    return min(_crossing(trials, kind, name) for name in trials[0]["requests"])


def p99_ms(trials, kind):
    """By class, over the three trials that are nearest to the rate held."""
    held = rate_held(trials, kind)
    near = sorted(_under(trials, kind), key=lambda t: abs(math.log(t["rate_per_s"] / held)))[:3]
    found = {}
    for name in trials[0]["requests"]:
        slowest = sorted((ms for t in near for ms in t["slowest_ms"][name]), reverse=True)
        beyond = sum(t["requests"][name] for t in near) // 100
        found[name] = slowest[beyond] if slowest else None
    return found


def _under(trials, kind):
    return [trial for trial in trials if kind in trial["late"]]


def _crossing(trials, kind, name):
    """Centred isotonic regression: trials are pooled until the late share rises with the rate."""
    rows = [(t["rate_per_s"], t["requests"][name], t["late"][kind][name]) for t in trials]
    rows = sorted(row for row in rows if row[1])
    if not rows:
        return max(trial["rate_per_s"] for trial in trials)
    rates, requests, late = np.array(rows, float).T
    fit = isotonic_regression(late / requests, weights=requests)
    starts = fit.blocks[:-1]
    shares = [0, *fit.x[starts]]
    centres = [0, *np.add.reduceat(rates * requests, starts) / fit.weights]
    if shares[1] == 0:  # Trials with nothing late are not pooled: the fastest of them counts.
        centres[1] = rates[fit.blocks[1] - 1]
    if shares[-1] <= LATE_SHARE:
        return float(rates[-1])
    above = next(n for n, share in enumerate(shares) if share > LATE_SHARE)
    return float(
        np.interp(LATE_SHARE, *(each[above - 1 : above + 1] for each in (shares, centres)))
    )


def beyond_trials(trials, kind):
    """Whether the rate held lies `above` or `below` all that were tried; else None."""
    rates, held = [t["rate_per_s"] for t in _under(trials, kind)], rate_held(trials, kind)
    return "above" if held >= max(rates) else "below" if held < min(rates) else None


def next_rate(trials, kind, cycle):
    """Outwards until the edge lies between two trials, and then on each side of it in turn."""
    rates, beyond = [t["rate_per_s"] for t in _under(trials, kind)], beyond_trials(trials, kind)
    if beyond == "above":
        return max(rates) * STRIDE
    rate = min(rates) / STRIDE if beyond else rate_held(trials, kind) * NUDGE ** (-1) ** cycle
    return max(rate, LOWEST_RATE)


def estimates(cycles, kind, ours):
    """Each server's rate, and ours over the best other's, with 95% bootstrap intervals.

    A cycle holds each server's trials. Whole cycles are drawn, so that the servers stay paired.
    """

    def figures(drawn):
        held = {n: rate_held([t for cycle in drawn for t in cycle[n]], kind) for n in cycles[0]}
        return held | {"ratio": held[ours] / max(rate for n, rate in held.items() if n != ours)}

    draw = random.Random(0).choices
    again = [figures(draw(cycles, k=len(cycles))) for _ in range(RESAMPLES * (len(cycles) > 1))]
    found = {}
    for name, value in figures(cycles).items():
        found[name] = {"value": value, "interval": None}
        if again:  # With so few cycles, the resamples' own percentiles would be too narrow.
            size, deviation = len(cycles), np.std([math.log(each[name]) for each in again])
            radius = stats.t.ppf(0.975, size - 1) * deviation * math.sqrt(size / (size - 1))
            found[name]["interval"] = [value * math.exp(side * radius) for side in (-1, 1)]
    return found
