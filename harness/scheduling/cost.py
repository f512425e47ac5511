"""What a batch is expected to cost: the interface that policies are handed, and its correction."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple, Protocol

from harness.scheduling.batch import Layout


class Cost(Protocol):
    """The encoder's expected time for one call."""

    def padded_ns(self, size: int, width: int) -> float: ...

    def packed_ns(self, lengths: Sequence[int]) -> float: ...


@dataclass(frozen=True)
class PositionCost:
    """Positions plus a charge for each call: the cost to assume before any calibration.

    The defaults are of the order of MiniLM on one thread.
    """

    call_ns: float = 1_500_000
    position_ns: float = 125_000

    def padded_ns(self, size: int, width: int) -> float:
        return self.call_ns + self.position_ns * size * width

    def packed_ns(self, lengths: Sequence[int]) -> float:
        return self.call_ns + self.position_ns * sum(lengths)


def batch_ns(cost: Cost, lengths: Sequence[int], layout: Layout) -> float:
    """The expected time of a batch in any layout."""
    if layout.kind == "packed":
        return cost.packed_ns(lengths)
    if layout.kind == "own":
        return sum([cost.padded_ns(1, length) for length in lengths])
    return cost.padded_ns(len(lengths), layout.width or max(lengths))


class Prices(NamedTuple):
    call_ns: float
    """What two short texts save by sharing a call."""
    token_ns: float
    full_batch: int
    """So many tokens that a larger batch would gain under 4%: a power of two, 32 to 65,536."""


def prices(cost: Cost) -> Prices:
    """Reduce a cost model to a charge for each call and one for each token."""
    one_ns = cost.packed_ns((16,))
    call_ns = max(2 * one_ns - cost.packed_ns((16, 16)), 0)
    token_ns = max((cost.packed_ns((16,) * 16) - one_ns) / 240, 1)
    tokens = min(max(28 * call_ns / token_ns, 32), 65_536)
    return Prices(call_ns, token_ns, 2 ** math.ceil(math.log2(tokens)))


class CorrectedCost:
    """A cost model that follows the batches that have run.

    The prior's charge for a call, and the rest of its time, each get a factor. Their ratio comes
    from least squares over about a hundred batches. Their level is the median of the last few, so
    it follows a change of speed soon, and ignores a single stall.
    """

    _KEPT, _RIDGE, _DOUBT = 0.99, 0.5, 0.01

    def __init__(self, prior: Cost) -> None:
        self._prior, self._call_ns = prior, prices(prior).call_ns
        self._sums = [0.0] * 5
        self._recent = deque[tuple[float, float, float]](maxlen=9)
        self._call = self._work = self._most_work_ns = 1.0
        if prior == PositionCost():
            self.doubt()

    def padded_ns(self, size: int, width: int) -> float:
        return self._corrected(self._prior.padded_ns(size, width))

    def packed_ns(self, lengths: Sequence[int]) -> float:
        return self._corrected(self._prior.packed_ns(lengths))

    def observe(self, lengths: Sequence[int], layout: Layout, took_ns: float) -> None:
        calls = len(lengths) if layout.kind == "own" else 1
        prior_ns = max(batch_ns(self._prior, lengths, layout), 1)
        call_ns = min(calls * self._call_ns, prior_ns)
        self._recent.append((call_ns, prior_ns - call_ns, took_ns))
        x, y = call_ns / took_ns, (prior_ns - call_ns) / took_ns  # Errors count as shares.
        terms = zip(self._sums, (x * x, x * y, y * y, x, y), strict=True)
        xx, xy, yy, x1, y1 = self._sums = [self._KEPT * old + new for old, new in terms]
        # Batches of one size cannot tell the factors apart, so a weak pull keeps them equal.
        pull = self._RIDGE * max(x * x, y * y * 1e-6)
        call, work = x1 * (yy + pull) - y1 * (xy - pull), y1 * (xx + pull) - x1 * (xy - pull)
        # Noise can hide a tenth of a batch's time. So tokens cost at least that in the largest
        # batch so far, and a budget cannot leap far beyond what has been tried.
        self._most_work_ns = max(self._KEPT * self._most_work_ns, prior_ns - call_ns, 1)
        work = max(work, call * min(0.1 * call_ns / self._most_work_ns, 1))
        call = max(call, work * 1e-4)
        level = median([took / (call * c + work * w) for c, w, took in self._recent])
        self._call, self._work = call * level, work * level

    def doubt(self) -> None:
        """Expect far less time until a batch has run, or too high a guess would let none start."""
        self._call, self._work = self._call * self._DOUBT, self._work * self._DOUBT
        self._recent.clear()

    def _corrected(self, prior_ns: float) -> float:
        call_ns = min(self._call_ns, prior_ns)
        return self._call * call_ns + self._work * (prior_ns - call_ns)

    def __getattr__(self, name: str) -> Any:
        """Whatever else a cost model of the user's own offers to their policy."""
        return getattr(object.__getattribute__(self, "_prior"), name)
