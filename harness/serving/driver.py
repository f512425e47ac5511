"""Live callers as the loop's traffic. One thread runs the loop, and the others leave it notes.

Invariants:
- Each call that `submit` takes is answered, even if the policy or the pool breaks down.
- Nothing is kept of a call that was answered or given up.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import psutil

from harness.measuring.trials.contender import Contender
from harness.measuring.workers.pool import ProcessWorkers, RowOf
from harness.scheduling.batch import Job
from harness.scheduling.cost import PositionCost
from harness.scheduling.loop import Done, Loop
from harness.scheduling.request import (
    NS_PER_MS,
    NS_PER_S,
    QUEUE_FULL,
    WORKER_RAISED,
    Outcome,
    Request,
    length_band,
)
from harness.scheduling.scheduler import Scheduler
from harness.scheduling.trial import Conditions
from harness.serving.calls import BROKEN, CLOSED, EXPIRED, LiveCall, NotServed
from harness.system.errors import HarnessError, MachineError, describe_exception

_FAILURES = {Outcome.EXPIRED: EXPIRED, Outcome.UNFINISHED: CLOSED, Outcome.CANCELLED: CLOSED}


@dataclass(frozen=True)
class Stats:
    """Totals since the start, and the state of the queue now. A request is one text."""

    outcomes: dict[str, int]
    batches: int
    used_positions: int
    occupied_positions: int
    busy_ms: float
    restarts: int
    queue_depth: int
    oldest_waiting_ms: float
    pauses: int = 0
    ready_workers: int = 0
    """Those that have loaded the model, and whose process is neither dead nor stopped."""

    @property
    def padding_share(self) -> float:
        return 1 - self.used_positions / self.occupied_positions if self.batches else 0.0


class Live:
    def __init__(
        self,
        own: Contender,
        conditions: Conditions,
        start_workers: Callable[[RowOf], ProcessWorkers],
        layers: int,
    ) -> None:
        """Returns once every worker is warm."""
        self.stopped: Future[None] = Future()
        """Done when the workers are gone. It holds the error, if that was a breakdown."""
        self.stopped.set_running_or_notify_cancel()
        self.closes_ns: int | None = None
        self.on_queue_age: Callable[[float], object] | None = None
        """Told how many seconds each text had waited when it started, on the driver's thread."""
        # Shared with callers.
        self._lock = threading.RLock()  # A finaliser may call `drain` at any point.
        self._unanswered: set[LiveCall] = set()
        self._arrivals: deque[LiveCall] = deque()
        self._withdrawals: deque[LiveCall] = deque()
        self._outcomes = Counter(dict.fromkeys(Outcome, 0))
        self._breakdown: HarnessError | None = None
        # Written by the driver's thread alone.
        self._places: dict[str, tuple[LiveCall, int]] = {}
        self._answerable: list[LiveCall] = []
        self._failed: list[LiveCall] = []
        self._offered = self._batches = self._used = self._occupied = self._busy_ns = 0
        self._pauses = self._open_tokens = self._done_tokens = 0
        self._worker_count = conditions.workers
        self._draining = False
        self._queue: tuple[int, int | None] = (0, None)

        self._workers = start_workers(self._row)
        self.now_ns, self.dimensions = self._workers.now_ns, self._workers.dimensions
        try:
            self._loop = Loop(
                own.policy,
                own.spec,
                conditions,
                self,
                self._workers,
                max_length=own.model.manifest.max_length,
                always_packed=own.model.always_packed,
                layers=layers,
                rerun_alone=True,
                corrects_cost=True,
            )
        except BaseException:
            self._workers.close()
            raise
        threading.Thread(target=self._drive, name="batcher", daemon=True).start()

    def submit(self, call: LiveCall) -> None:
        with self._lock:
            self.check_open()
            self._unanswered.add(call)
            self._arrivals.append(call)
        self._workers.wake()

    def withdraw(self, call: LiveCall) -> None:
        """Its caller gave up."""
        self._withdrawals.append(call)
        self._workers.wake()

    def check_open(self) -> None:
        if self._breakdown is not None or self.closes_ns is not None:
            raise self._why_stopped()

    def count(self, outcome: Outcome, requests: int = 1) -> None:
        with self._lock:
            self._outcomes[outcome] += requests

    def drain(self, drain_ms: float) -> None:
        """Take no more calls, and stop once none is open or the time is up. It does not wait."""
        until_ns = self.now_ns() + round(drain_ms * NS_PER_MS)
        with self._lock:
            if self.closes_ns is None or until_ns < self.closes_ns:
                self.closes_ns = until_ns
        self._workers.wake()

    def stats(self) -> Stats:
        depth, oldest_ns = self._queue
        return Stats(
            outcomes={outcome.value: self._outcomes[outcome] for outcome in Outcome},
            batches=self._batches,
            used_positions=self._used,
            occupied_positions=self._occupied,
            busy_ms=self._busy_ns / NS_PER_MS,
            restarts=self._workers.restarts,
            queue_depth=depth,
            pauses=self._pauses,
            ready_workers=0 if self.stopped.done() else sum(map(_can_run, self._workers.warm_pids)),
            oldest_waiting_ms=0.0 if oldest_ns is None else (self.now_ns() - oldest_ns) / NS_PER_MS,
        )

    def next_ns(self) -> int | None:
        return self.closes_ns

    def offer(self, scheduler: Scheduler, now_ns: int) -> None:
        # Both are read first: each call that came before them is then among the arrivals.
        self._draining, withdrawals = self.closes_ns is not None, len(self._withdrawals)
        for _ in range(len(self._arrivals)):
            call = self._arrivals.popleft()
            scheduler.arrive(requests := self._requests(call, now_ns), now_ns)
            if call.failure == QUEUE_FULL:
                call.excess = scheduler.excess(requests)
        # A failed call's other texts are of no use now.
        given_up, self._failed = self._failed, []
        for call in given_up + [self._withdrawals.popleft() for _ in range(withdrawals)]:
            for request_id in call.request_ids:
                scheduler.cancel(request_id, now_ns)

    def started(self, job: Job, now_ns: int) -> None:
        if job.layers_done:
            self._pauses += 1
            return
        if self.on_queue_age is not None and not job.is_rerun:
            for request in job.requests:
                self.on_queue_age((now_ns - request.arrival_ns) / NS_PER_S)
        lengths = job.lengths
        self._occupied += job.layout.occupied_positions(lengths)
        self._used += sum(lengths)
        self._batches += 1

    def finished(self, done: Done, now_ns: int) -> None:
        self._busy_ns += done.busy_ns
        self._done_tokens += sum(done.job.lengths) if done.vectors else 0
        for request, vector in zip(done.job.requests, done.vectors, strict=False):
            if request.id in self._places:
                call, place = self._places[request.id]
                call.vectors[place] = vector
                if len(call.vectors) == len(call.rows):
                    self._answerable.append(call)

    def ended(self, request: Request, outcome: Outcome, reason: str | None, now_ns: int) -> None:
        call, place = self._places.pop(request.id)
        self._open_tokens -= request.length
        self.count(outcome)
        if outcome is not Outcome.COMPLETED and call.failure is None:
            call.failure, call.failed_place = _FAILURES.get(outcome, reason), place
            self._answerable.append(call)
            if outcome is Outcome.FAILED:
                self._failed.append(call)

    def settle(self, scheduler: Scheduler, ended: Sequence[Done]) -> bool:
        self._queue = scheduler.queue_depth, scheduler.oldest_arrival_ns()
        for call in self._answerable:
            if call.failure:
                call.answer(self._error(call, call.failure))
            else:
                call.succeed()
        with self._lock:
            self._unanswered.difference_update(self._answerable)
        self._answerable.clear()
        return self._breakdown is None and bool(self._places or not self._draining)

    def _error(self, call: LiveCall, reason: str) -> NotServed:
        error = NotServed(reason, self._workers.faults.get(reason))
        if reason == QUEUE_FULL:
            error.retry_after_s = self._drain_s(call.excess)
        elif reason == WORKER_RAISED:
            error = NotServed(reason, f"input {call.failed_place} fails by itself: {error}")
            error.index = call.failed_place
        return error

    def _drive(self) -> None:
        try:
            self._loop.run(on_stuck=self._stop)
        except HarnessError as error:
            self._stop(error)
        except BaseException as error:  # Whatever it is, no caller may be left waiting.
            self._stop(MachineError(f"the batcher failed: {describe_exception(error)}."))
        else:
            self._stop(None)

    def _requests(self, call: LiveCall, now_ns: int) -> list[Request]:
        requests, name = [], str(self._offered)
        for place, (length, characters) in enumerate(
            zip(call.lengths, call.characters, strict=True)
        ):
            index = self._offered + place
            request = Request(
                str(index),
                length,
                now_ns,
                call.class_name or length_band(length),
                call.deadline_ns,
                characters,
                index,
                name,
            )
            self._places[request.id] = call, place
            call.request_ids.append(request.id)
            requests.append(request)
            self._open_tokens += length
        self._offered += len(requests)
        return requests

    def _drain_s(self, texts: int) -> float:
        """How long so many of the open texts will take, at the speed so far."""
        token_ns = (
            self._busy_ns / self._done_tokens if self._done_tokens else PositionCost.position_ns
        )
        tokens = texts * self._open_tokens / max(len(self._places), 1)
        return tokens * token_ns / self._worker_count / NS_PER_S

    def _row(self, request: Request) -> bytes:
        call, place = self._places[request.id]
        return call.rows[place]

    def _stop(self, breakdown: HarnessError | None) -> None:
        with self._lock:
            if self._breakdown is not None:
                return
            self._breakdown = breakdown
            stranded, self._unanswered = self._unanswered, set()
            lost = len(self._places) + sum(len(call.rows) for call in self._arrivals)
            self._outcomes[Outcome.FAILED if breakdown else Outcome.UNFINISHED] += lost
            self._queue = 0, None
        for call in stranded:
            call.answer(self._why_stopped())
        self._workers.close()
        if breakdown is None:
            self.stopped.set_result(None)
        else:
            self.stopped.set_exception(breakdown)

    def _why_stopped(self) -> NotServed:
        if self._breakdown is None:
            return NotServed(CLOSED)
        return NotServed(BROKEN, f"the batcher has stopped: {self._breakdown}")


def _can_run(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
