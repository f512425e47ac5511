"""Live callers as the loop's traffic. One thread runs the loop, and the others leave it notes.

Invariants:
- Each call that `submit` takes is answered, even if the policy or the pool breaks down.
- Nothing is kept of a call that was answered or given up.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import psutil

from harness.measuring.trials.contender import Contender
from harness.measuring.workers.messages import Shape, WorkerSetup
from harness.measuring.workers.pool import ProcessWorkers, RowOf
from harness.scheduling.batch import Job, Layout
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
from harness.serving.calls import BROKEN, CLOSED, EXPIRED, BadInput, Ending, LiveCall, NotServed
from harness.system.errors import HarnessError, MachineError, describe_exception

_FAILURES = {Outcome.EXPIRED: EXPIRED, Outcome.UNFINISHED: CLOSED, Outcome.CANCELLED: CLOSED}
_REHEARSED_LENGTHS = (16, 256, 8, 64, 32, 128)
_BURST = 18


@dataclass
class Stats:
    """Totals since the start, and the state of the queue now. A request is one text."""

    outcomes: dict[str, int] = field(default_factory=lambda: {each.value: 0 for each in Outcome})
    batches: int = 0
    used_positions: int = 0
    occupied_positions: int = 0
    busy_ms: float = 0.0
    restarts: int = 0
    queue_depth: int = 0
    oldest_waiting_ms: float = 0.0
    pauses: int = 0
    ready_workers: int = 0
    """Those that have loaded the model, and whose process is neither dead nor stopped."""

    @property
    def padding_share(self) -> float:
        return 1 - self.used_positions / self.occupied_positions if self.batches else 0.0


def worker_setup(own: Contender, conditions: Conditions) -> WorkerSetup:
    """Rehearse the policy, which shows its layouts and most of its mistakes before any call."""
    model, manifest = own.model, own.model.manifest
    samples = model.tokenizer.encode(["", "Is it warm?", "Warm up the encoder. " * 20])
    lengths = [min(length, manifest.max_length) for length in _REHEARSED_LENGTHS] * 4
    requests = [
        # A burst, and then lone requests.
        Request(str(i), n, max(0, i - _BURST) * NS_PER_S, length_band(n), characters=5 * n, index=i)
        for i, n in enumerate(lengths)
    ]
    trial = replace(own, source=own.policy).rehearse(own.timetable(requests), Conditions())
    packs = {batch.layout == "packed" for batch in trial.batches or ()}
    # A layout() of the user's own may choose otherwise under traffic that no rehearsal foresees.
    if not own.policy.layout.__module__.startswith("harness.") and not model.always_packed:
        packs |= {False, not own.engine.why_not_packed}
    rows = [own.engine.row(sample) for sample in samples if not sample.refusal][-2:]
    warmups: list[Shape] = []
    for packed in sorted(packs, reverse=True):
        own.engine.prepare(layout := Layout.packed() if packed else Layout.own())
        warmups.append(([], layout))
        warmups += [(rows, layout)] * max(manifest.warmups, 1)  # It shows the size.
    return WorkerSetup(
        own.engine,
        warmups,
        in_layers=True in packs and bool(own.layers),
        unscaled=True,
        on_thread=bool(own.engine.origin and own.engine.origin.is_object),
        timeout_ms=conditions.batch_timeout_ms,
    )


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
        self._unanswered: dict[LiveCall, Callable[[Ending], object]] = {}
        self._arrivals: deque[LiveCall] = deque()
        self._withdrawals: deque[LiveCall] = deque()
        self._totals = Stats()
        self._breakdown: HarnessError | None = None
        # Written by the driver's thread alone.
        self._places: dict[str, tuple[LiveCall, int]] = {}
        self._answerable: deque[LiveCall] = deque()
        self._offered = self._open_tokens = self._done_tokens = 0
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

    def submit(self, call: LiveCall, answer: Callable[[Ending], object]) -> None:
        """Offer a tokenised call to the queue. `answer` is called once, from any thread."""
        if on_lengths := call.options.get("on_lengths"):
            on_lengths(list(call.lengths))
        if not call.rows:
            answer([])
            return
        with self._lock:
            self.check_open()
            self._unanswered[call], call.is_submitted = answer, True
            self._arrivals.append(call)
        self._workers.wake()

    @contextmanager
    def attending(self, call: LiveCall) -> Iterator[None]:
        """Give a call's texts their outcome if the block refuses them, or its caller leaves."""
        try:
            yield
        except (BadInput, NotServed) as error:
            outcome = Outcome.EXPIRED if error.reason == EXPIRED else Outcome.REJECTED
            self.count(outcome, len(call.texts))
            raise
        except BaseException:  # Cancelled, or interrupted as by Ctrl-C.
            if call.is_submitted:
                self.withdraw(call)
            else:
                self.count(Outcome.CANCELLED, len(call.texts))
            raise

    def withdraw(self, call: LiveCall) -> None:
        """Its caller gave up."""
        self._withdrawals.append(call)
        self._workers.wake()

    def check_open(self) -> None:
        if self._breakdown is not None or self.closes_ns is not None:
            raise self._why_stopped()

    def count(self, outcome: Outcome, requests: int = 1) -> None:
        with self._lock:
            self._totals.outcomes[outcome] += requests

    def drain(self, drain_ms: float) -> None:
        """Take no more calls, and stop once none is open or the time is up. It does not wait."""
        until_ns = self.now_ns() + round(drain_ms * NS_PER_MS)
        with self._lock:
            if self.closes_ns is None or until_ns < self.closes_ns:
                self.closes_ns = until_ns
        self._workers.wake()

    def stats(self) -> Stats:
        depth, oldest_ns = self._queue
        return replace(
            self._totals,
            outcomes=dict(self._totals.outcomes),
            restarts=self._workers.restarts,
            queue_depth=depth,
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
            if call.failure and call.failure.reason == QUEUE_FULL:
                call.failure.retry_after_s = self._drain_s(scheduler.excess(requests))
        for _ in range(withdrawals):
            for request_id in self._withdrawals.popleft().request_ids:
                scheduler.cancel(request_id, now_ns)

    def started(self, job: Job, now_ns: int) -> None:
        if job.layers_done:
            self._totals.pauses += 1
            return
        if self.on_queue_age is not None and not job.is_rerun:
            for request in job.requests:
                self.on_queue_age((now_ns - request.arrival_ns) / NS_PER_S)
        lengths = job.lengths
        self._totals.occupied_positions += job.layout.occupied_positions(lengths)
        self._totals.used_positions += sum(lengths)
        self._totals.batches += 1

    def finished(self, done: Done, now_ns: int) -> None:
        self._totals.busy_ms += done.busy_ns / NS_PER_MS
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
        if outcome is Outcome.COMPLETED or call.failure:
            return
        reason = _FAILURES.get(outcome, str(reason))
        call.failure = NotServed(reason, self._workers.faults.get(reason))
        if reason == WORKER_RAISED:
            call.failure = NotServed(reason, f"input {place} fails by itself: {call.failure}")
            call.failure.index = place
        self._answerable.append(call)
        if outcome is Outcome.FAILED:  # Its other texts are of no use now.
            self._withdrawals.append(call)

    def settle(self, scheduler: Scheduler, ended: Sequence[Done]) -> bool:
        self._queue = scheduler.queue_depth, scheduler.oldest_arrival_ns()
        while self._answerable:
            call = self._answerable.popleft()
            with self._lock:  # After a breakdown, it has had its answer.
                answer = self._unanswered.pop(call, None)
            if answer is not None:
                answer(call.failure or [call.vectors[place] for place in range(len(call.rows))])
        return self._breakdown is None and bool(self._places or not self._draining)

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
        for place, length in enumerate(call.lengths):
            index, characters = self._offered + place, len(call.texts[place])
            class_name = call.options.get("class_name") or length_band(length)
            request = Request(
                str(index), length, now_ns, class_name, call.deadline_ns, characters, index, name
            )
            self._places[request.id] = call, place
            call.request_ids.append(request.id)
            requests.append(request)
        self._open_tokens += sum(call.lengths)
        self._offered += len(requests)
        return requests

    def _drain_s(self, texts: int) -> float:
        """How long so many of the open texts will take, at the speed so far."""
        busy_ns = self._totals.busy_ms * NS_PER_MS
        token_ns = busy_ns / self._done_tokens if self._done_tokens else PositionCost.position_ns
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
            stranded, self._unanswered = self._unanswered, {}
            lost = len(self._places) + sum(len(call.rows) for call in self._arrivals)
            self.count(Outcome.FAILED if breakdown else Outcome.UNFINISHED, lost)
            self._queue = 0, None
        for answer in stranded.values():
            answer(self._why_stopped())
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
