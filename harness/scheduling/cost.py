"""What a batch is expected to cost: the interface that policies are handed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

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
