"""Least-cost padded batches, for models that cannot be packed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from harness.scheduling.batch import Batch
from harness.scheduling.cost import Cost, PositionCost
from harness.scheduling.policy import TOKEN_BUDGETS, Decision, Policy, Ranges, require_count
from harness.scheduling.request import Request
from harness.scheduling.waiting import Waiting


@dataclass(frozen=True)
class TokenBudget(Policy):
    """The oldest `window` requests, sorted by length and cut into the cheapest padded batches.

    The cuts come from dynamic programming, as in TurboTransformers. The whole window runs before
    the next is looked at, so nothing starves.
    """

    max_batch: int = 32
    max_wait_ms: float = 0
    max_tokens: int = 1024
    window: int = 64
    cost: Cost = field(default=PositionCost(), repr=False)

    def decide(self, waiting: Waiting, now_ns: int) -> Decision:
        due_ns = self.due_ns(waiting.oldest())
        if now_ns < due_ns and len(waiting) < self.max_batch:
            occupied = len(waiting) * max([request.length for request in waiting])
            if occupied < self.max_tokens:
                return due_ns
        return self._cut(sorted(waiting.first(self.window), key=attrgetter("length")))

    def tuning_ranges(self, lengths: Sequence[int]) -> Ranges:
        return {**super().tuning_ranges(lengths), "max_tokens": TOKEN_BUDGETS}

    def _cut(self, ordered: list[Request]) -> list[Batch]:
        # best[end] is the least cost of ordered[:end], and where the last of its batches starts.
        best = [(0.0, 0)]
        for end, longest in enumerate(ordered, 1):
            most = max(1, min(end, self.max_batch, self.max_tokens // longest.length))
            best.append(
                min(
                    (best[end - size][0] + self.cost.padded_ns(size, longest.length), end - size)
                    for size in range(1, most + 1)
                )
            )
        batches = []
        end = len(ordered)
        while end:
            start = best[end][1]
            batches.append(Batch(ordered[start:end]))
            end = start
        return batches[::-1]

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("max_tokens", self.max_tokens)
        require_count("window", self.window)
