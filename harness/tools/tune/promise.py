"""The rate to promise: found in runs that are noisy, and then confirmed. It knows no server.

The edge is the rate at which the limits hold every second time. A promise should hold, and 1.4
times it should not. So it lies midway, where the edge may drift as far one way as the other.
"""

from collections.abc import Callable
from statistics import median

MARGIN = 0.84
_CLOSEST = 0.9
_NEAR = 1.2
"""A run that was further from the edge than this only shows where to look."""
_SETTLED = 1.1
_ENOUGH_RUNS, _MOST_RUNS = 3, 7
_LOWERINGS = (0.95, 0.85, 0.7, 0.45)

Holds = Callable[[float], bool]


def find_edge(edge_seen_at: Callable[[float], float], predicted: float) -> float:
    """Take the median of the edges that runs near it point to. Two that agree are enough."""
    rate, edges = predicted, list[float]()
    for _ in range(_MOST_RUNS):
        seen = edge_seen_at(rate)
        is_near = rate / _NEAR < seen < rate * _NEAR
        edges += [seen] if is_near else []
        if len(edges) == _ENOUGH_RUNS or (edges[1:] and max(edges) <= _SETTLED * min(edges)):
            break
        rate = median(edges) if is_near else seen
    return median(edges or [rate])


def promise(holds: Holds, edge: float, correction: float = 1, held: float = 0) -> float | None:
    """A margin below the edge, and after a miss lower, until it holds twice. None if none does.

    `correction` is how much higher the edge lies for real than it did in these runs. `held` is a
    rate that has held already, with every lower one: well below it, another run would add nothing.
    """
    first = edge * min(MARGIN * correction, _CLOSEST)
    if first * _SETTLED <= held or holds(first):
        return first
    rates = (first * share for share in _LOWERINGS)
    return next((rate for rate in rates if holds(rate) and holds(rate)), None)
