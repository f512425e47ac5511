"""The rate to promise: found in short runs that are noisy, and then confirmed. It knows no server.

The edge is the rate at which the limits hold every second time. A machine's speed drifts by about
10%, so a promise must lie below 0.9 of the edge to hold, and above 1.1 / 1.4 = 0.79 of it to be
within 1.4 times of failing.
"""

import math
from collections.abc import Callable
from statistics import fmean

MARGIN = 0.8
_CLOSEST = 0.9
_FIRST_STEP, _LEAST_STEP, _LONGEST_STEP = 0.2, 0.06, 0.7
"""As logarithms of a ratio of rates."""
_CONFIRMATIONS = 2
_LOWERINGS = (1, 0.9, 0.78, 0.6, 0.4)

Holds = Callable[[float], bool]


def find_edge(holds: Holds, start: float, runs: int) -> float:
    """Up after a run that holds, and down after one that misses, in steps that halve at each turn.

    Unlike a bisection, it recovers from one run that a hiccup spoiled. It takes up to three more
    runs, if it has not turned twice yet.
    """
    place, step, last, turns = math.log(start), _FIRST_STEP, None, 0
    near: list[float] = []
    for run in range(runs + 3):
        if run >= runs and turns >= 2:
            break
        held = holds(math.exp(place))
        if held is last:
            step = min(1.5 * step, _LONGEST_STEP)
        elif last is not None:
            step, turns = max(step / 2, _LEAST_STEP), turns + 1
        place, last = place + (step if held else -step), held
        near = [*near, place][-4:] if turns else [place]
    return math.exp(fmean(near))


def promise(holds: Holds, edge: float, correction: float = 1) -> float | None:
    """A margin below the edge, and lower until it holds twice running. None if it never does.

    `correction` is how much higher the edge lies for real than it did in these runs.
    """
    first = edge * min(MARGIN * correction, _CLOSEST)
    rates = (first * share for share in _LOWERINGS)
    return next((rate for rate in rates if all(holds(rate) for _ in range(_CONFIRMATIONS))), None)
