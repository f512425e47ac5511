"""Fair queueing between calls, in batches that give way between layers.

Each text gets a tag when it arrives: the tokens that its call will have had once it is served,
counted from the queue's clock. The least tag goes first. So a small call passes a large one, and
large ones take turns. The clock moves on as work is done, so that no tag waits for ever.

Calls that open with a long text share their tags with others of about that length, as if they were
one large call. Once started, such a text gives way to short ones whatever its tag, up to `patience`
times its own tokens.
"""

import heapq
import math
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from harness.scheduling.batch import Batch, Started
from harness.scheduling.policies.packing import CostAware, Outlook, first_deadline_ns
from harness.scheduling.policy import TOKEN_BUDGETS, Ranges
from harness.scheduling.request import NS_PER_S, Request
from harness.scheduling.waiting import Waiting

SMALL_TOKENS = 256
"""A call counts as small for its first so many tokens."""
SHORT_TOKENS = 48
LONG_SLOPE = 15
HURRY_NS = NS_PER_S
"""For so long after a short call, more are expected."""
LOWER_SHARE = 0.2
"""While a lower priority waits, it is owed this many tokens for each that a higher one gets."""
DELAY_TIMES = 2
"""Company from other calls may delay a request by so many times what it has waited already."""


class _Entry(NamedTuple):
    tag: float
    order: int
    start: float
    small: bool
    request: Request


@dataclass
class _Note:
    level: int
    tag: float
    owed: bool
    """It runs on its level's guaranteed share, and so does not give way."""
    yields_until: float = field(default=0, repr=False)
    """For a batch with a long text: what its queue's `short_served` may reach at its expense."""


@dataclass
class _Queue:
    """The requests of one priority."""

    short: list[_Entry] = field(default_factory=list)
    """A heap of the short texts that open a call."""
    other: list[_Entry] = field(default_factory=list)
    calls: dict[str, tuple[float, int]] = field(default_factory=dict)
    """Where each call's texts end on the clock, and their tokens so far."""
    long_ends: dict[int, float] = field(default_factory=dict)
    """The same for the long texts that open a call, by the octave of their length."""
    unserved: OrderedDict[int, _Entry] = field(default_factory=OrderedDict)
    """Those long texts, oldest first. One that leaves unserved gives its share back."""
    clock: float = 0
    short_served: int = 0
    owed_tokens: float = 0
    short_turn: int = 0
    """Short texts go first for so many tokens, so that none waits for a run of overdue batches."""
    short_seen_ns: float = -math.inf

    def add(self, request: Request, weight: float, patience: float) -> None:
        end, tokens = self.calls.get(request.call, (0, 0))
        start, size = max(end, self.clock), request.length / weight
        small = tokens < SMALL_TOKENS and request.length <= SMALL_TOKENS
        if opens_long := not (tokens or small):
            start = max(start, self.long_ends.get(octave := request.length.bit_length(), 0))
            self.long_ends[octave] = start + size
        self.calls[request.call] = start + size, tokens + request.length
        tag = start + (_head_start(request.length) / weight if small and not tokens else size)
        short = not tokens and request.length <= SHORT_TOKENS
        entry = _Entry(tag, request.index, start, small, request)
        heapq.heappush(self.short if short else self.other, entry)
        if opens_long:
            self.unserved[entry.order] = entry
        if short:
            self.short_seen_ns = request.arrival_ns
        if small:  # Under a stream of small calls nothing else moves the clock.
            self.clock += size / patience

    def front(self, waiting: Waiting, by_tag: bool = False) -> list[_Entry]:
        """The heap whose head is next. A policy is not told of cancellations, so they drop here."""
        while self.unserved and next(iter(self.unserved.values())).request not in waiting:
            _, left = self.unserved.popitem(last=False)
            self.long_ends[left.request.length.bit_length()] -= left.tag - left.start
        heaps = self.short, self.other
        if len(self.short) + len(self.other) + len(self.calls) > 4 * len(waiting) + 64:
            for heap in heaps:
                heap[:] = sorted(entry for entry in heap if entry.request in waiting)
            self.calls = {e.request.call: self.calls[e.request.call] for h in heaps for e in h}
        for heap in heaps:
            while heap and heap[0].request not in waiting:
                heapq.heappop(heap)
        if not (self.short and self.other):
            return self.short or self.other
        first = (self.short_turn > 0 and not by_tag) or self.short[0] < self.other[0]
        return self.short if first else self.other


@dataclass
class Queues(Outlook):
    """The state of `continuous`: a queue for each priority."""

    levels: dict[int, _Queue] = field(default_factory=lambda: defaultdict(_Queue))


@dataclass(frozen=True)
class Continuous(CostAware):
    """Shares the encoder fairly between calls; long batches pause between layers for small ones."""

    max_wait_ms: float = field(default=0, init=False)
    patience: float = 12
    """Bulk work gets at least one token for so many that small calls get."""
    priority: tuple[str, ...] = ()
    """Classes, the most urgent first. Any other class comes last."""
    weights: tuple[str, ...] = ()
    """Each is CLASS=WEIGHT. A call of any other class weighs 1."""

    def new_state(self) -> Queues:
        return Queues()

    def lane(self, request: Request) -> Hashable:
        weight = self._weights.get(request.class_name, 1)
        self.state.levels[self._level(request)].add(request, weight, self.patience)
        return None

    def rank(self, request: Request) -> float:
        return 64 * self._level(request) + super().rank(request)

    @property
    def max_paused(self) -> int:
        return 4 if self.pack else 0

    def decide(self, waiting: Waiting, now_ns: int) -> Batch:
        heads = self._heads(waiting)
        paused = {batch.note.level for batch in waiting.paused}  # Their share goes to that batch.
        owed = [
            level
            for level, head in heads.items()
            if level not in paused and self.state.levels[level].owed_tokens >= head.request.length
        ]
        level = max(owed) if owed else min(heads)
        queue, taken = self.state.levels[level], list[_Entry]()
        if any(self._yields(batch) for batch in waiting.paused):
            queue.short_turn = max(queue.short_turn, 1)
        short = queue.front(waiting) is queue.short
        while (heap := queue.front(waiting)) and (not taken or self._joins(taken, heap[0], now_ns)):
            taken.append(heapq.heappop(heap))
            queue.unserved.pop(taken[-1].order, None)
        tokens = sum([entry.request.length for entry in taken])
        queue.clock = max(queue.clock, taken[0].start)
        queue.short_turn = queue.short_turn - tokens if short else tokens * bool(queue.short)
        queue.short_served += tokens * short
        queue.owed_tokens = queue.owed_tokens - tokens if owed else 0
        for lower in {*heads, *paused}:
            self.state.levels[lower].owed_tokens += LOWER_SHARE * tokens * (lower > level)
        note = _Note(level, taken[-1].tag, bool(owed))
        if any(entry.request.length > SMALL_TOKENS for entry in taken):
            note.yields_until = queue.short_served + self.patience * tokens
        return Batch([entry.request for entry in taken], note)

    def should_pause(self, batch: Started, waiting: Waiting, now_ns: int) -> bool | int:
        note: _Note = batch.note
        if note.owed or not (heads := self._heads(waiting)):
            return False
        level = min(heads)
        if (last_ns := first_deadline_ns(batch.requests)) < math.inf:
            left_ns = self.left_ns(batch, waiting, now_ns)
            other_ns = self.batch_ns([heads[level].request.length])
            if left_ns <= last_ns - now_ns < 1.25 * (left_ns + other_ns):
                return False  # It is in time, and would not be after a pause.
        if level != note.level:
            return level < note.level
        if self._yields(batch):
            return True
        head, others = heads[level], len(waiting.paused) - (batch in waiting.paused)
        if head.request.length > SMALL_TOKENS and others >= self.max_paused - 1:
            return False  # The last place is kept, so that a long text can always pause.
        # Work of about the same size gains too little from a pause to be worth the other's delay.
        call_ns, token_ns, _ = self.prices
        size = max(head.request.length, call_ns / token_ns)
        return head.tag < note.tag and 2 * size <= _tokens_left(batch)

    def resume(self, waiting: Waiting, now_ns: int) -> Started | None:
        for batch in waiting.paused:
            queue = self.state.levels[batch.note.level]
            if queue.owed_tokens >= _tokens_left(batch):
                queue.owed_tokens, batch.note.owed = 0, True
                return batch
        best = min(waiting.paused, key=lambda batch: (batch.note.level, batch.note.tag))
        if self.should_pause(best, waiting, now_ns):
            return None
        self.state.levels[best.note.level].owed_tokens = 0
        return best

    def tuning_ranges(self, lengths: Sequence[int]) -> Ranges:
        return {"max_tokens": TOKEN_BUDGETS[:9], "patience": (2, 3, 5, 8, 12, 16, 24, 40)}

    def _level(self, request: Request) -> int:
        name = request.class_name
        return self.priority.index(name) if name in self.priority else len(self.priority)

    def _yields(self, batch: Started) -> bool:
        """Whether a short text waits, and this batch has a long one that must let it by."""
        queue = self.state.levels[batch.note.level]
        return bool(queue.short) and queue.short_served < batch.note.yields_until

    def _heads(self, waiting: Waiting) -> dict[int, _Entry]:
        fronts = {
            level: queue.front(waiting, by_tag=True) for level, queue in self.state.levels.items()
        }
        return {level: heap[0] for level, heap in fronts.items() if heap}

    def _joins(self, taken: list[_Entry], entry: _Entry, now_ns: int) -> bool:
        members, layout = [each.request for each in (*taken, entry)], self.layout(())
        lengths = [request.length for request in members]
        hurry = (
            now_ns - max([queue.short_seen_ns for queue in self.state.levels.values()]) < HURRY_NS
        )
        overloaded = self.is_overloaded(now_ns)
        # A layer's time bounds a short call's wait.
        most = self.budget // 2 if hurry and not overloaded else self.budget
        if len(members) > self.max_batch or layout.occupied_positions(lengths) > most:
            return False
        together_ns = self.batch_ns(lengths)
        apart_ns = [self.batch_ns(part) for part in (lengths[:-1], lengths[-1:])]
        if (together_ns > sum(apart_ns) and not self.pack) or not self.is_in_time(members, now_ns):
            return False
        if overloaded or all(request.call == entry.request.call for request in members):
            return True
        if taken[0].small and not entry.small:
            return False
        waited_ns = now_ns - max([request.arrival_ns for request in members])
        saved_ns = sum(apart_ns) - together_ns
        return together_ns - min(apart_ns) <= saved_ns + DELAY_TIMES * waited_ns

    @cached_property
    def _weights(self) -> dict[str, float]:
        return {name: float(text) for name, _, text in (w.rpartition("=") for w in self.weights)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.patience < math.inf:
            raise ValueError(f"patience must be above 0, and finite, not {self.patience}")
        try:
            usable = all(name and 0 < weight < math.inf for name, weight in self._weights.items())
        except ValueError:
            usable = False
        if not usable:
            raise ValueError("each of weights must be CLASS=WEIGHT, as in weights=query=4/ingest=1")


def _head_start(tokens: int) -> float:
    """A call's first text is tagged so. A short one goes before any large call's next text.

    Long ones are tagged nearly alike, and so keep their order of arrival, which is best for a p95.
    """
    return min(tokens - SHORT_TOKENS, 0) + LONG_SLOPE * max(math.log(tokens / SHORT_TOKENS), 0)


def _tokens_left(batch: Started) -> float:
    return sum([request.length for request in batch.requests]) * (
        1 - batch.layers_done / batch.layers
    )
