"""The rate to promise: found in runs that are noisy, and then confirmed. It knows no server.

The edge is the rate at which the limits hold every second time. A machine's speed drifts by about
10%, so a promise must lie below 0.9 of the edge to hold, and above 1.1 / 1.4 = 0.79 of it to be
within 1.4 times of failing.
"""

from collections.abc import Callable

import numpy as np

MARGIN = 0.81
_CLOSEST = 0.9
_EDGES = np.linspace(-3, 3, 601)
"""Those that are weighed, as logarithms of their ratio to the prediction."""
_PREDICTION_ERROR, _DRIFT, _SETTLED = 0.25, 0.04, 0.06
_LEAST_RUNS, _MOST_RUNS = 4, 8
_SPOILED = 0.05
"""The share of runs that miss through a hiccup, at any rate."""
_LOWERINGS = (0.9, 0.8, 0.65, 0.45)

Holds = Callable[[float], bool]


def find_edge(holds: Holds, predicted: float) -> float:
    """Each run is at the median of the edges, weighed by how well they explain the runs so far.

    That is a bisection which recovers from a wrong answer. It goes on while the edge is in doubt.
    """
    weights = (1 + (_EDGES / _PREDICTION_ERROR) ** 2) ** -1.5  # A prediction can be far off.
    for run in range(_MOST_RUNS + 1):
        shares = np.cumsum(weights) / weights.sum()
        low, middle, high = np.interp([0.16, 0.5, 0.84], shares, _EDGES)
        rate = predicted * float(np.exp(middle))
        if run == _MOST_RUNS or (run >= _LEAST_RUNS and high - low < 2 * _SETTLED):
            break
        chance = (1 - _SPOILED) / (1 + np.exp((middle - _EDGES) / _DRIFT))
        weights *= chance if holds(rate) else 1 - chance
    return rate


def promise(holds: Holds, edge: float, correction: float = 1) -> float | None:
    """A margin below the edge, and after a miss lower, until it holds twice. None if none does.

    `correction` is how much higher the edge lies for real than it did in these runs.
    """
    first = edge * min(MARGIN * correction, _CLOSEST)
    if holds(first):
        return first
    rates = (first * share for share in _LOWERINGS)
    return next((rate for rate in rates if holds(rate) and holds(rate)), None)
