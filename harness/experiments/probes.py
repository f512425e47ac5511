"""The requests that `verify` sends by default: all distinct, and where batchers go wrong."""

import random
from collections.abc import Iterable
from itertools import pairwise

from harness.analysis.disruptions import DISRUPTED, DRAINED
from harness.analysis.gates import PROBES
from harness.core.policy import Policy
from harness.core.referee import Referee
from harness.core.request import NS_PER_MS, Request, length_band
from harness.machine.watchdog import policy_watchdog
from harness.workloads.trace import Arrival, Trace

_USUAL_BOUNDS = (32, 128, 256)
_MOST_BOUNDS = 16
_IMPATIENCE_MS = (0.001, 0.1, 0.5, 2, 5, 10, 17, 25, 40, 80)
"""Some give up while they wait and some while their batch runs, on any machine."""
DEATH_MS = 900
_TEXTS = {
    "empty": "",
    "pad-token": "a [PAD] b",
    "accents": "Crème brûlée für señor Åke",
    "other-scripts": "насос 水泵 مضخة 🔧",
    "lone-surrogate": "broken \ud800 text",
}


def lane_bounds(policy: Policy, name: str, min_length: int, max_length: int) -> list[int]:
    """The lengths after which the policy's lane changes."""
    lengths = range(min_length, max_length + 1)
    with policy_watchdog(name):
        referee = Referee(policy, name, max_length)
        lanes = [referee.lane(Request("probe", n, 0, length_band(n))) for n in lengths]
    bounds = [
        n for n, (lane, next_) in zip(lengths, pairwise(lanes), strict=False) if lane != next_
    ]
    return bounds[:: len(bounds) // _MOST_BOUNDS + 1]


def probe_trace(
    min_length: int, max_length: int, bounds: Iterable[int] = (), seed: int = 0
) -> Trace:
    """A batch of one, then eight of equal length, then a mix from both sides of each bound."""

    def usable(lengths: Iterable[int]) -> list[int]:
        return sorted({min(max(n, min_length + 1), max_length + 1) for n in lengths})

    edges = [bound + side for bound in (*_USUAL_BOUNDS, *bounds, max_length) for side in (0, 1)]
    alone, equal = (min(min_length + extra, max_length) for extra in (9, 18))
    at_ns = 200 * NS_PER_MS
    mix = [Arrival(f"length-{n}", at_ns, tokens=n) for n in usable([3, 7, 12, 82, 162, *edges])]
    mix += [Arrival(name, at_ns, text) for name, text in _TEXTS.items()]
    random.Random(seed).shuffle(mix)
    equals = [Arrival(f"equal-{n}", at_ns // 2, tokens=equal) for n in range(1, 9)]
    return Trace(PROBES, (Arrival("alone", 0, tokens=alone), *equals, *mix))


def disrupted_trace(min_length: int, max_length: int) -> Trace:
    """Every other caller cancels; then every other deadline passes; then a worker is to die."""
    requests = []
    for topic, at_ms in (("cancellation", 0), ("deadlines", 400), ("worker_death", DEATH_MS)):
        for n, tokens in enumerate(_lengths(min_length, max_length, 2 * len(_IMPATIENCE_MS))):
            ends_ns = None if n % 2 else round(_IMPATIENCE_MS[n // 2] * NS_PER_MS)
            late = topic == "worker_death" and n >= len(_IMPATIENCE_MS)
            requests.append(
                Arrival(
                    f"{topic}-{n + 1}",
                    (at_ms + 200 * late) * NS_PER_MS,
                    tokens=tokens,
                    cancel_ns=ends_ns if topic == "cancellation" else None,
                    deadline_ns=ends_ns if topic == "deadlines" else None,
                )
            )
    return Trace(DISRUPTED, tuple(requests))


def drained_trace(min_length: int, max_length: int) -> Trace:
    """A few requests, and then more than can be served before the end."""
    lengths = enumerate(_lengths(min_length, max_length, 44), 1)
    burst_ns = 300 * NS_PER_MS
    requests = [Arrival(f"drain-{n}", burst_ns * (n > 4), tokens=tokens) for n, tokens in lengths]
    return Trace(DRAINED, tuple(requests))


def _lengths(min_length: int, max_length: int, count: int) -> list[int]:
    return [min(min_length + (8, 14, 50, 20, 130)[n % 5], max_length) for n in range(count)]
