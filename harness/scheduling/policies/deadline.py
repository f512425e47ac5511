"""Earliest deadline first, putting off the costliest work when not all can be in time.

A request has *goals*: a time for each limit on it, and a last one by which it ends even if it is
put off. Whom to put off is Moore and Hodgson's rule (1968). Each decision plans anew, so a request
drops a goal only once it cannot meet it. Whatever has no goal is left to `continuous`, and runs
when nothing else waits.
"""

import heapq
import math
from bisect import insort
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from harness.scheduling.batch import Batch, Started
from harness.scheduling.limits import Limit, Limits
from harness.scheduling.policies.continuous import Continuous, Queues
from harness.scheduling.policy import Ranges
from harness.scheduling.request import NS_PER_MS, NS_PER_S, Request
from harness.scheduling.waiting import Waiting

TURN_NS = NS_PER_S // 2
"""A class that has had nothing for so long gets a turn."""
SPENT_SHARE, REMEMBERED = 0.9, 400
"""It spends this much of the lateness that a limit allows, over about so many requests."""
PLANNED_TOKENS, PLANNED_TEXTS = 4096, 32
"""A plan looks so far ahead, or at one batch if that is more: it costs the same in any queue."""


@dataclass
class _Call:
    name: str = ""
    texts: int = 0
    counted: set[Limit] = field(default_factory=set)
    missed: set[Limit] = field(default_factory=set)


@dataclass
class _Promise:
    request: Request
    call: _Call
    goals: list[tuple[float, Limit | None]]
    """The times still to be met, the earliest first. Only the last is for no limit."""
    is_late: bool = False

    @property
    def due_ns(self) -> float:
        """Its next goal, less a margin for the cost model's error and the way to the caller."""
        allowed_ns = self.goals[0][0] - self.request.arrival_ns
        share = 0.9 if self.is_late else 0.985
        return self.request.arrival_ns + share * allowed_ns - min(NS_PER_MS, allowed_ns / 20)


class _Promises(dict[str, _Promise]):
    """A batch's note: its members' promises by ID, and what `continuous` reads from any note."""

    level = yields_until = 0


class _Work(NamedTuple):
    """A waiting request, or a started batch with its most urgent member."""

    due_ns: float
    order: int
    promise: _Promise
    work_ns: float
    batch: Started | None = None


_Plan = list[tuple[_Work, float]]
"""The work that is not put off, in order, each with the time that it adds."""


@dataclass
class _State(Queues):
    heap: list[tuple[float, int, _Promise]] = field(default_factory=list)
    credit: dict[Limit, float] = field(default_factory=lambda: defaultdict(float))
    """How many more may miss each limit."""
    last_call: _Call = field(default_factory=_Call)
    served_ns: dict[str, int] = field(default_factory=dict)
    """When each class last ran, if that was within `TURN_NS`."""
    turn: tuple[Request | None, int] = None, 0
    """Who has a turn, and until when."""


@dataclass(frozen=True)
class Deadline(Continuous):
    """Serves by the limits of --slo; puts off the costliest work when not all can be in time."""

    limits: Limits = field(default=Limits(), repr=False)

    def new_state(self) -> _State:
        return _State()

    def lane(self, request: Request) -> str:
        super().lane(request)
        state, limits = self.state, self.limits.on(request.class_name)
        if state.last_call.name != request.call:
            state.last_call = _Call(request.call)
        call = state.last_call
        call.texts += 1
        for limit in limits:
            if not (limit.of_calls and limit in call.counted):
                call.counted.add(limit)
                self._add_credit(limit, SPENT_SHARE * limit.late_share)
        if (last_ns := min(self._last_ns(request), request.deadline_ns or math.inf)) < math.inf:
            goals = [(request.arrival_ns + limit.ms * NS_PER_MS, limit) for limit in limits]
            earlier = [goal for goal in goals if goal[0] < last_ns]
            promise = _Promise(request, call, [*earlier, (last_ns, None)])
            heapq.heappush(state.heap, (promise.due_ns, request.index, promise))
        return request.class_name

    def decide(self, waiting: Waiting, now_ns: int) -> Batch:
        plan = self._plan(waiting, now_ns)
        if plan and isinstance(starved := self._starved(waiting, now_ns), Request):
            self._give_turn(starved, now_ns)
            batch = _batch([_Promise(starved, _Call(), [(self._last_ns(starved), None)])])
        elif unstarted := [work for work, _ in plan if not work.batch]:
            batch = self._first_batch(unstarted, now_ns)
        else:
            batch = super().decide(waiting, now_ns)
        self._note_served(batch.requests, now_ns)
        return batch

    def should_pause(self, batch: Started, waiting: Waiting, now_ns: int) -> bool | int:
        self._note_served(batch.requests, now_ns)
        whose, until_ns = self.state.turn
        if whose is batch.requests[0] and now_ns < until_ns:
            return int(until_ns)
        if not (plan := self._plan(waiting, now_ns, batch)):
            return super().should_pause(batch, waiting, now_ns)
        if self._starved(waiting, now_ns):
            return True
        spare_ns = self._spare_ns(batch, plan, waiting, now_ns)
        return now_ns + math.ceil(min(spare_ns, TURN_NS / 2)) if spare_ns else True

    def resume(self, waiting: Waiting, now_ns: int) -> Started | None:
        chosen = None
        if not (plan := self._plan(waiting, now_ns)):
            chosen = super().resume(waiting, now_ns)
        elif isinstance(starved := self._starved(waiting, now_ns), Started):
            self._give_turn((chosen := starved).requests[0], now_ns)
        elif not starved and (first := next((w.batch for w, _ in plan if w.batch), None)):
            chosen = first if self._spare_ns(first, plan, waiting, now_ns) else None
        self._note_served(chosen.requests if chosen else (), now_ns)
        return chosen

    def rank(self, request: Request) -> float:
        limits = self.limits.on(request.class_name)
        tighter = [ms for ms in self.limits.every_ms() if not limits or ms < limits[0].ms]
        return 10_000 * len(tighter) + super().rank(request)

    @property
    def max_paused(self) -> int:
        return super().max_paused * (4 if self._tightest_ns < math.inf else 1)

    @property
    def budget(self) -> int:
        """A layer, or a batch that cannot pause, must leave time for the tightest limit."""
        call_ns, token_ns, full_batch = self.prices
        most_ns = max(self._tightest_ns * (2 if self.pack else 0.5), 3 * call_ns)
        return self.max_tokens or math.ceil(min(full_batch, most_ns / token_ns))

    def tuning_ranges(self, lengths: Sequence[int]) -> Ranges:
        return {}

    def _plan(self, waiting: Waiting, now_ns: int, running: Started | None = None) -> _Plan:
        """Go through the work by its goals. When one would be missed, put off some work so far."""
        works = self._most_urgent(waiting, now_ns, PLANNED_TEXTS if running else self.max_batch)
        for batch in (*waiting.paused, running):
            if batch and isinstance(batch.note, _Promises):
                left_ns = self.left_ns(batch, waiting, now_ns)
                members = [batch.note[request.id] for request in batch.requests]
                for promise in members:
                    self._drop_goals(promise, now_ns + left_ns)
                first = min(members, key=lambda promise: promise.due_ns)
                works.append(_Work(first.due_ns, first.request.index, first, left_ns, batch))
        (call_ns, token_ns, _), workers = self.prices, waiting.workers
        full_ns = call_ns + self.budget * token_ns
        all_end_ns = now_ns + sum([work.work_ns + call_ns for work in works]) / workers
        plan: dict[int, tuple[_Work, float]] = {}
        unranked: list[_Work] = []
        by_ease: list[tuple[tuple[bool, bool, bool, float], int]] = []
        end_ns, batch_ends_ns = float(now_ns), -math.inf
        for work in sorted(works):
            added_ns = work.work_ns / workers
            if work.batch:
                batch_ends_ns = -math.inf
            elif end_ns + added_ns > batch_ends_ns:  # It opens a batch, and pays for the call.
                added_ns += call_ns / workers
                batch_ends_ns = min(work.due_ns, end_ns + full_ns / workers)
            plan[work.order] = work, added_ns
            unranked.append(work)
            end_ns += added_ns
            while end_ns > work.due_ns and len(plan) > 1 and work.order in plan:
                while unranked:
                    other = unranked.pop()
                    insort(by_ease, (self._ease(other, all_end_ns), other.order))
                if not by_ease[-1][0][0]:
                    break
                end_ns -= plan.pop(by_ease.pop()[1])[1]
        return list(plan.values())

    def _ease(self, work: _Work, all_end_ns: float) -> tuple[bool, bool, bool, float]:
        """Rank work for being put off: it may be, it can wait, its limit allows it, it is dear."""
        promise = work.promise
        limit, last_ns = promise.goals[0][1], promise.goals[-1][0]
        can_wait = all_end_ns <= last_ns
        saved_ns = work.work_ns / (len(work.batch.requests) if work.batch else 1)
        return (
            can_wait or last_ns == promise.request.deadline_ns,
            can_wait,
            limit is not None and self.state.credit[limit] >= 1,
            saved_ns * (promise.call.texts if limit and limit.of_calls else 1),
        )

    def _most_urgent(self, waiting: Waiting, now_ns: int, texts: int) -> list[_Work]:
        """Return the head of the heap. A class that has missed a last goal loses all its goals."""
        heap = self.state.heap
        if len(heap) > 4 * len(waiting) + 64:
            heap[:] = sorted(entry for entry in heap if entry[2].request in waiting)
        if not heap:
            return []
        self._heads(waiting)  # It clears what has left out of the queues of `continuous`.
        lanes, (call_ns, _, full_batch) = waiting.lanes().items(), self.prices
        swamped = {name for name, lane in lanes if self._last_ns(next(iter(lane))) < now_ns}
        found: list[_Work] = []
        tokens = max(full_batch, PLANNED_TOKENS)
        while heap and tokens > 0 and len(found) < max(texts, PLANNED_TEXTS):
            due_ns, order, promise = heapq.heappop(heap)
            request = promise.request
            if request not in waiting or request.class_name in swamped or self._forfeits(promise):
                continue
            alone_ns = self.batch_ns([request.length])
            if self._drop_goals(promise, now_ns + alone_ns):
                heapq.heappush(heap, (promise.due_ns, order, promise))
            else:
                found.append(_Work(due_ns, order, promise, max(alone_ns - call_ns, 0)))
                tokens -= request.length
        for work in found:
            heapq.heappush(heap, work[:3])
        return found

    def _forfeits(self, promise: _Promise) -> bool:
        """Tell whether only `patience` speaks for it, in a class that is far over its limit."""
        if promise.goals[1:] or promise.goals[0][0] == promise.request.deadline_ns:
            return False
        limits, credit = self.limits.on(promise.request.class_name), self.state.credit
        return all(limit.late_share for limit in limits) and any(
            credit[limit] < -REMEMBERED * limit.late_share / 2 for limit in limits
        )

    def _first_batch(self, works: list[_Work], now_ns: int) -> Batch:
        """Add company while the first stays in time, unless it cannot be anyway."""
        first, layout, budget = works[0].promise, self.layout(()), self.budget
        taken, lengths = [first], [first.request.length]
        is_lost = now_ns + self.batch_ns(lengths) > first.goals[0][0]
        for work in works[1 : self.max_batch]:
            lengths.append(work.promise.request.length)
            together_ns = self.batch_ns(lengths)
            pads_too_much = not self.pack and together_ns > sum(
                map(self.batch_ns, (lengths[:-1], lengths[-1:]))
            )
            too_late = now_ns + together_ns > works[0].due_ns and not is_lost
            if too_late or pads_too_much or layout.occupied_positions(lengths) > budget:
                break
            taken.append(work.promise)
        return _batch(taken)

    def _spare_ns(self, batch: Started, plan: _Plan, waiting: Waiting, now_ns: int) -> float:
        """Return how long a batch may go on ahead of more urgent work, which gathers meanwhile."""
        slack_ns, end_ns = math.inf, float(now_ns)
        for work, added_ns in plan:
            if work.batch is batch:
                break
            end_ns += added_ns
            slack_ns = min(slack_ns, 0.75 * (work.due_ns - end_ns))
        if slack_ns < math.inf and (work.batch is not batch or work.promise.is_late):
            return 0  # What is put off takes nobody's slack.
        if slack_ns >= self.left_ns(batch, waiting, now_ns):
            return math.inf
        step_ns = self.batch_ns([request.length for request in batch.requests]) / batch.layers
        return slack_ns - step_ns if slack_ns - step_ns > 2 * NS_PER_MS else 0

    def _drop_goals(self, promise: _Promise, end_ns: float) -> bool:
        """Drop the goals that it would miss by ending then, and tell whether there were any."""
        goals, missed, before = promise.goals, promise.call.missed, len(promise.goals)
        while (limit := goals[0][1]) and (end_ns > goals[0][0] or limit in missed):
            if limit not in missed:
                self._add_credit(limit, -1)
            if limit.of_calls:
                missed.add(limit)
            promise.is_late = True
            del goals[0]
        return len(goals) < before

    def _add_credit(self, limit: Limit, misses: float) -> None:
        most = REMEMBERED * limit.late_share
        self.state.credit[limit] = min(max(self.state.credit[limit] + misses, -most), most)

    def _last_ns(self, request: Request) -> float:
        """Return its last goal: its `max` limit, or else `patience` times its loosest limit."""
        allowed_ms = math.inf
        for limit in self.limits.on(request.class_name):
            if not limit.late_share:
                return request.arrival_ns + limit.ms * NS_PER_MS
            allowed_ms = self.patience * limit.ms
        return request.arrival_ns + allowed_ms * NS_PER_MS

    def _starved(self, waiting: Waiting, now_ns: int) -> Request | Started | None:
        """Return a paused batch, or else the oldest request, of a class that is due a turn."""
        self._note_served((), now_ns)
        served = self.state.served_ns
        for batch in waiting.paused:
            if any(request.class_name not in served for request in batch.requests):
                return batch
        oldest = [next(iter(lane)) for name, lane in waiting.lanes().items() if name not in served]
        return next((each for each in oldest if each.arrival_ns <= now_ns - TURN_NS), None)

    def _give_turn(self, request: Request, now_ns: int) -> None:
        lasts_ns = min(TURN_NS / self.patience, self._tightest_ns / 3)
        self.state.turn = request, now_ns + round(lasts_ns)

    def _note_served(self, requests: Sequence[Request], now_ns: int) -> None:
        recent = {name: ns for name, ns in self.state.served_ns.items() if ns > now_ns - TURN_NS}
        self.state.served_ns = recent | {request.class_name: now_ns for request in requests}

    @cached_property
    def _tightest_ns(self) -> float:
        return min(self.limits.every_ms(), default=math.inf) * NS_PER_MS


def _batch(promises: list[_Promise]) -> Batch:
    note = _Promises({promise.request.id: promise for promise in promises})
    return Batch([promise.request for promise in promises], note)
