"""Policies for the packed layout. With no padding to avoid, neither waits for company."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from harness.scheduling.batch import Batch, Layout
from harness.scheduling.cost import Cost, PositionCost
from harness.scheduling.policy import TOKEN_BUDGETS, Decision, Policy, Ranges, require_count
from harness.scheduling.request import Request
from harness.scheduling.waiting import Waiting


def first_come(waiting: Waiting, max_batch: int, max_tokens: int, pack: bool) -> list[Request]:
    """The oldest requests that fit, and at least one. Without `pack`, padding counts."""
    members: list[Request] = []
    tokens = width = 0
    for request in waiting:
        width = max(width, request.length)
        tokens = tokens + request.length if pack else width * (len(members) + 1)
        if members and (tokens > max_tokens or len(members) == max_batch):
            break
        members.append(request)
    return members


@dataclass(frozen=True)
class Packed(Policy):
    """First come, first served, packed end to end up to `max_tokens`."""

    max_batch: int = 64
    max_wait_ms: float = 0
    max_tokens: int = 512
    pack: bool = field(default=True, kw_only=True)
    """False where nothing can be packed: batches are padded."""

    def layout(self, requests: Sequence[Request]) -> Layout:
        return Layout.packed() if self.pack else Layout.longest()

    def decide(self, waiting: Waiting, now_ns: int) -> Decision:
        members = self.choose(waiting)
        due_ns = self.due_ns(waiting.oldest())
        if now_ns < due_ns and self._can_grow(members, waiting):
            return due_ns
        return Batch(members)

    def choose(self, waiting: Waiting) -> list[Request]:
        return first_come(waiting, self.max_batch, self.max_tokens, self.pack)

    def tuning_ranges(self, lengths: Sequence[int]) -> Ranges:
        return {**super().tuning_ranges(lengths), "max_tokens": TOKEN_BUDGETS}

    def _can_grow(self, members: list[Request], waiting: Waiting) -> bool:
        tokens = sum([request.length for request in members])
        return len(members) == len(waiting) < self.max_batch and tokens < self.max_tokens

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("max_tokens", self.max_tokens)


@dataclass(frozen=True)
class Adaptive(Packed):
    """Packed; short work first, with ageing, in batches that grow only with the backlog.

    A request's turn comes `patience` times its own cost after it arrived. So short ones overtake
    a long one for a bounded time, and nothing starves.
    """

    patience: float = 3
    cost: Cost = field(default=PositionCost(), repr=False)

    def lane(self, request: Request) -> int:
        # The lanes are only an index: within one, costs are close, so arrival order will do.
        return request.length.bit_length()

    def choose(self, waiting: Waiting) -> list[Request]:
        if len(waiting) == 1:
            return [waiting.oldest()]
        call_ns = self._call_ns
        in_turn = heapq.merge(*waiting.lanes().values(), key=self._turn_ns)
        members = [next(in_turn)]
        tokens = width = members[0].length
        for request in in_turn:
            if self.pack:
                tokens += request.length
                work_ns = self.cost.packed_ns((request.length,)) - call_ns
                saved_ns = call_ns
            else:  # Its work includes the padding that it needs, or causes.
                before_ns = self.cost.padded_ns(len(members), width)
                width = max(width, request.length)
                tokens = width * (len(members) + 1)
                work_ns = self.cost.padded_ns(len(members) + 1, width) - before_ns
                saved_ns = self.cost.padded_ns(1, request.length) - work_ns
            # Joining delays each member by this request's work, and saves a call for each
            # request that still waits.
            delay_ns = len(members) * work_ns
            saving_ns = (len(waiting) - len(members)) * saved_ns
            if delay_ns > saving_ns or tokens > self.max_tokens or len(members) == self.max_batch:
                break
            members.append(request)
        return members

    def tuning_ranges(self, lengths: Sequence[int]) -> Ranges:
        return {**super().tuning_ranges(lengths), "patience": (0, 0.5, 1, 2, 3, 5, 8, 12)}

    @cached_property
    def _call_ns(self) -> float:
        """What two short requests save by sharing a call."""
        return 2 * self.cost.packed_ns((16,)) - self.cost.packed_ns((16, 16))

    def _turn_ns(self, request: Request) -> float:
        return request.arrival_ns + self.patience * self.cost.packed_ns((request.length,))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (math.isfinite(self.patience) and self.patience >= 0):
            raise ValueError(f"patience must be 0 or more, and finite, not {self.patience}")
