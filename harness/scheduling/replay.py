"""A timetable as the loop's traffic, with a record of what becomes of each request and batch.

The loop is open: arrivals keep their scheduled times, so a late driver shows up as latency.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

from harness.scheduling.batch import Job
from harness.scheduling.loop import Done, Loop, Workers
from harness.scheduling.policy import Policy
from harness.scheduling.referee import note_text
from harness.scheduling.request import NS_PER_MS, Arrival, Outcome, Request, length_band
from harness.scheduling.scheduler import Scheduler
from harness.scheduling.trial import BatchRecord, Conditions, Pause, Trial

Deliver = Callable[[int, bytes], None]
"""Takes a completed request's index and its vector."""
_NEVER_NS = 2**80
_OPEN = cast(Outcome, None)
_CHARACTERS_A_TOKEN = 5
"""Assumed for a request that has no text, so that measured and predicted runs sort it alike."""


@dataclass(frozen=True)
class Timetable:
    """What is offered, and when. `requests[i].index` is `i`."""

    requests: Sequence[Request]
    max_length: int
    refusals: dict[int, str] = field(default_factory=dict)
    """Requests that the manifest refuses. They never reach the scheduler."""
    cancellations: Sequence[tuple[int, str]] = ()
    """Times and IDs, in order of time."""
    always_packed: bool = False
    """The manifest runs the packed graph whatever the layout."""
    layers: int = 0
    """The steps of a packed batch. With 0, nothing can pause."""


def offered(
    arrivals: Sequence[Arrival],
    lengths: Sequence[int],
    times_ns: Sequence[int],
    deadline_ns: int | None = None,
) -> tuple[list[Request], list[tuple[int, str]]]:
    """A timetable's requests and cancellations. `deadline_ns` is for those that have none."""
    requests, cancellations = [], []
    calls = {arrival.call for arrival in arrivals}
    for index, (arrival, length, at_ns) in enumerate(zip(arrivals, lengths, times_ns, strict=True)):
        allowed_ns = deadline_ns if arrival.deadline_ns is None else arrival.deadline_ns
        requests.append(
            Request(
                arrival.id,
                length,
                at_ns,
                arrival.class_name or length_band(length),
                None if allowed_ns is None else at_ns + allowed_ns,
                length * _CHARACTERS_A_TOKEN if arrival.text is None else len(arrival.text),
                index,
                arrival.call or (f"{arrival.id} alone" if arrival.id in calls else arrival.id),
            )
        )
        if arrival.cancel_ns is not None:
            cancellations.append((at_ns + arrival.cancel_ns, arrival.id))
    return requests, sorted(cancellations)


def play(
    timetable: Timetable,
    policy: Policy,
    name: str,
    conditions: Conditions,
    workers: Workers,
    *,
    deliver: Deliver | None = None,
    lateness_ns: list[int] | None = None,
    on_start: Callable[[], None] | None = None,
    watched: bool = True,
    corrects_cost: bool = False,
) -> Trial:
    """`lateness_ns` is filled with how long after its time each request was offered."""
    replay = _Replay(timetable, conditions.drain_ms, deliver, lateness_ns)
    Loop(
        policy,
        name,
        conditions,
        replay,
        workers,
        max_length=timetable.max_length,
        always_packed=timetable.always_packed,
        layers=timetable.layers,
        watched=watched,
        corrects_cost=corrects_cost,
    ).run(on_start=on_start)
    replay.trial.restarts = workers.restarts
    return replay.trial


class _Replay:
    def __init__(
        self,
        timetable: Timetable,
        drain_ms: float,
        deliver: Deliver | None,
        lateness_ns: list[int] | None,
    ) -> None:
        self._closes_ns = timetable.requests[-1].arrival_ns + round(drain_ms * NS_PER_MS)
        self.closes_ns: int | None = self._closes_ns
        self._times_ns = [*(request.arrival_ns for request in timetable.requests), _NEVER_NS]
        self._script, self._deliver, self._lateness_ns = timetable, deliver, lateness_ns
        self._arrived = self._cancelled = self._running = 0
        self._next_ns = timetable.requests[0].arrival_ns
        size = self._size = len(timetable.requests)
        self._batches: list[BatchRecord] = []
        self.trial = Trial(
            outcome=[_OPEN] * size,
            reason=[None] * size,
            dispatch_ns=[None] * size,
            end_ns=[0] * size,
            batch=[None] * size,
            batches=self._batches,
        )

    def next_ns(self) -> int | None:
        return self._next_ns

    def offer(self, scheduler: Scheduler, now_ns: int) -> None:
        if now_ns < self._next_ns:
            return
        requests, cancellations = self._script.requests, self._script.cancellations
        calls: dict[tuple[int, str], list[Request]] = {}
        refusals, times_ns, arrived = self._script.refusals, self._times_ns, self._arrived
        while times_ns[arrived] <= now_ns:
            request = requests[arrived]
            arrived += 1
            if request.index in refusals:
                self.ended(request, Outcome.REJECTED, refusals[request.index], now_ns)
            elif calls or times_ns[arrived] <= now_ns:
                calls.setdefault((request.arrival_ns, request.call), []).append(request)
            else:
                scheduler.arrive((request,), now_ns)
            if self._lateness_ns is not None:
                self._lateness_ns.append(now_ns - request.arrival_ns)
        self._arrived = arrived
        self._next_ns = times_ns[arrived] if arrived < self._size else self._closes_ns
        for call in calls.values() if calls else ():
            scheduler.arrive(call, now_ns)
        if cancellations:
            self._cancel(scheduler, now_ns)

    def _cancel(self, scheduler: Scheduler, now_ns: int) -> None:
        cancellations = self._script.cancellations
        while self._cancelled < len(cancellations) and cancellations[self._cancelled][0] <= now_ns:
            scheduler.cancel(cancellations[self._cancelled][1], now_ns)
            self._cancelled += 1
        if self._cancelled < len(cancellations):
            self._next_ns = min(self._next_ns, cancellations[self._cancelled][0])

    def started(self, job: Job, now_ns: int) -> None:
        if job.layers_done:
            record = self._batches[job.number]
            record.pauses += (Pause(record.end_ns or 0, now_ns, int(job.layers_done)),)
            record.end_ns = None
        else:
            members = [request.index for request in job.requests]
            for index in members:
                self.trial.dispatch_ns[index], self.trial.batch[index] = now_ns, job.number
            padded = job.layout.kind not in ("own", "packed")
            width = job.layout.padded_width(job.lengths) if padded else None
            record = BatchRecord(job.worker, members, job.layout.kind, width, now_ns)
            if job.note is not None:
                record.note = note_text(job.note)
            self._batches.append(record)
        self._running += 1

    def finished(self, done: Done, now_ns: int) -> None:
        record = self._batches[done.job.number]
        record.end_ns, record.failure = now_ns, done.failure
        record.busy_ns += done.busy_ns
        self._running -= 1

    def ended(self, request: Request, outcome: Outcome, reason: str | None, now_ns: int) -> None:
        trial, index = self.trial, request.index
        if trial.outcome[index] is not _OPEN:
            raise RuntimeError(f"request {request.id} was {trial.outcome[index]}, then {outcome}")
        trial.outcome[index], trial.reason[index], trial.end_ns[index] = outcome, reason, now_ns

    def settle(self, scheduler: Scheduler, ended: Sequence[Done]) -> bool:
        if self._deliver is not None:
            for done in ended:
                for request, vector in zip(done.job.requests, done.vectors, strict=False):
                    if self.trial.outcome[request.index] is Outcome.COMPLETED:
                        self._deliver(request.index, vector)
        return self._arrived < self._size or bool(scheduler.open_requests or self._running)
