"""Policies for the packed layout. With no padding to avoid, neither waits for company."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.scheduling.batch import Batch, Layout, Started
from harness.scheduling.cost import Cost, PositionCost, Prices, prices
from harness.scheduling.policy import TOKEN_BUDGETS, Decision, Policy, Ranges, require_count
from harness.scheduling.request import NS_PER_S, Request
from harness.scheduling.waiting import Waiting

OVERLOADED_NS = NS_PER_S
"""For so long after a request has waited in vain, the encoder counts as overloaded."""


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

    @property
    def budget(self) -> int:
        """The most tokens in a batch of several texts."""
        return self.max_tokens

    def decide(self, waiting: Waiting, now_ns: int) -> Decision:
        members = self.choose(waiting, now_ns)
        due_ns = self.due_ns(waiting.oldest())
        if now_ns < due_ns and self._can_grow(members, waiting):
            return due_ns
        return Batch(members)

    def choose(self, waiting: Waiting, now_ns: int) -> list[Request]:
        return first_come(waiting, self.max_batch, self.max_tokens, self.pack)

    def tuning_ranges(self, lengths: Sequence[int]) -> Ranges:
        return {**super().tuning_ranges(lengths), "max_tokens": TOKEN_BUDGETS}

    def _can_grow(self, members: list[Request], waiting: Waiting) -> bool:
        tokens = sum([request.length for request in members])
        return len(members) == len(waiting) < self.max_batch and tokens < self.budget

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_tokens is not None:
            require_count("max_tokens", self.max_tokens)


@dataclass
class Outlook:
    """The state of a `CostAware` policy."""

    overloaded_until_ns: float = -math.inf
    priced: tuple[float, Prices] | None = None
    """One short text's cost, and the prices that went with it."""


@dataclass(frozen=True)
class CostAware(Packed):
    """What `adaptive`, `continuous` and `deadline` share.

    Their budget follows the cost model, they start nothing that cannot end by its deadline, and a
    full queue does not count longer texts against a short one.
    """

    max_batch: int = 256
    max_tokens: int | None = None  # type: ignore[assignment]
    """None takes it from the cost model."""
    cost: Cost = field(default=PositionCost(), repr=False, kw_only=True)

    def new_state(self) -> Outlook:
        return Outlook()

    @property
    def prices(self) -> Prices:
        """They are worked out again only when the cost model has been corrected."""
        state: Outlook = self.state
        probe_ns = self.cost.packed_ns((16,))
        if state.priced is None or state.priced[0] != probe_ns:
            state.priced = probe_ns, prices(self.cost)
        return state.priced[1]

    @property
    def budget(self) -> int:
        return self.max_tokens or self.prices.full_batch

    def rank(self, request: Request) -> float:
        return request.length.bit_length()

    def gives_up(self, request: Request, now_ns: int) -> bool | int:
        """Give up sooner under overload, or each text would start alone and only just in time."""
        assert request.deadline_ns is not None
        (call_ns, token_ns, _), own_ns = self.prices, self.batch_ns([request.length])
        last_ns = request.deadline_ns - own_ns
        spare_ns = call_ns + self.budget * token_ns + own_ns / 2
        halfway_ns = (request.arrival_ns + last_ns) / 2  # By then the cost may be better known.
        for review_ns in (halfway_ns, last_ns - spare_ns):
            if now_ns <= review_ns:
                return math.floor(review_ns) + 1
        if now_ns <= last_ns and not self.is_overloaded(now_ns):
            return math.floor(last_ns) + 1
        if last_ns >= request.arrival_ns:
            self.state.overloaded_until_ns = now_ns + OVERLOADED_NS
        return True

    def is_overloaded(self, now_ns: int) -> bool:
        return bool(now_ns < self.state.overloaded_until_ns)

    def batch_ns(self, lengths: Sequence[int]) -> float:
        if self.pack:
            return self.cost.packed_ns(lengths)
        return self.cost.padded_ns(len(lengths), max(lengths))

    def left_ns(self, batch: Started, waiting: Waiting, now_ns: int) -> float:
        """Return the time that a paused or running batch still needs."""
        whole_ns = self.batch_ns([request.length for request in batch.requests])
        ran_ns = 0 if batch in waiting.paused else now_ns - batch.since_ns
        return max(whole_ns * (1 - batch.layers_done / batch.layers) - ran_ns, 0)

    def is_in_time(self, members: Sequence[Request], now_ns: int) -> bool:
        """Tell whether a batch of these would meet their deadlines, with a quarter to spare."""
        last_ns = first_deadline_ns(members)
        if last_ns == math.inf:
            return True
        return now_ns + 1.25 * self.batch_ns([request.length for request in members]) <= last_ns


def first_deadline_ns(requests: Sequence[Request]) -> float:
    return min([request.deadline_ns or math.inf for request in requests])


@dataclass(frozen=True)
class Adaptive(CostAware):
    """Packed; short work first, with ageing, in batches that grow only with the backlog.

    A request's turn comes `patience` times its own cost after it arrived. So short ones overtake
    a long one for a bounded time, and nothing starves.
    """

    patience: float = 3
    """At 3, in simulation, questions and passages reach their limits at the same rate."""

    def lane(self, request: Request) -> int:
        # The lanes are only an index: within one, costs are close, so arrival order will do.
        return request.length.bit_length()

    def choose(self, waiting: Waiting, now_ns: int) -> list[Request]:
        if len(waiting) == 1:
            return [waiting.oldest()]
        call_ns, budget = self.prices.call_ns, self.budget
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
            if delay_ns > saving_ns or tokens > budget or len(members) == self.max_batch:
                break
            if not self.is_in_time([*members, request], now_ns):
                break
            members.append(request)
        return members

    def tuning_ranges(self, lengths: Sequence[int]) -> Ranges:
        return {**super().tuning_ranges(lengths), "patience": (0, 0.5, 1, 2, 3, 5, 8, 12)}

    def _turn_ns(self, request: Request) -> float:
        return request.arrival_ns + self.patience * self.cost.packed_ns((request.length,))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (math.isfinite(self.patience) and self.patience >= 0):
            raise ValueError(f"patience must be 0 or more, and finite, not {self.patience}")
