"""The one loop. Simulations, replays, `Batcher` and `embed --policy` all take its step.

The clock belongs to the workers: `wait` jumps on a virtual clock, and sleeps on a real one. Where
requests come from, and who hears of their fate, is the traffic's business.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Protocol

from harness.scheduling.batch import Job
from harness.scheduling.cost import CorrectedCost
from harness.scheduling.policy import Policy
from harness.scheduling.request import NS_PER_MS, Outcome, Request
from harness.scheduling.scheduler import Scheduler
from harness.scheduling.specs import takes_cost
from harness.scheduling.trial import Conditions, Fault
from harness.scheduling.watchdog import policy_watchdog
from harness.system.errors import PolicyError


@dataclass(slots=True)
class Done:
    job: Job
    busy_ns: int = 0
    failure: str | None = None
    vectors: Sequence[bytes] = ()
    """Float32, one for each of the job's requests."""
    paused_at: float = 0
    """The layers that are done, if the job has only paused."""


class Workers(Protocol):
    restarts: int

    @property
    def free(self) -> Sequence[int]:
        """The idle workers' numbers. The last ran last, and has the warmest caches."""

    def start(self, job: Job, now_ns: int, fault: Fault | None) -> None:
        """Give the job to its worker, which starts it or goes on with it."""

    def pause(self, worker: int, now_ns: int) -> None:
        """Ask for a stop at the next layer. The job may end instead."""

    def wait(self, until_ns: int | None) -> tuple[int, Sequence[Done]]:
        """The time and the jobs that ended, once a worker changes state or `until_ns` comes."""


class Traffic(Protocol):
    closes_ns: int | None
    """The end of the drain: what is open then is unfinished."""

    def next_ns(self) -> int | None:
        """When it next has something to offer, or closes, if that is known."""

    def offer(self, scheduler: Scheduler, now_ns: int) -> None:
        """Hand over the calls that have arrived, and then the cancellations."""

    def started(self, job: Job, now_ns: int) -> None:
        """Or resumed, if it has layers done."""

    def finished(self, done: Done, now_ns: int) -> None: ...

    def ended(
        self, request: Request, outcome: Outcome, reason: str | None, now_ns: int
    ) -> None: ...

    def settle(self, scheduler: Scheduler, ended: Sequence[Done]) -> bool:
        """Deliver results, now that no worker waits for it. False once nothing more can happen."""


class Loop:
    def __init__(
        self,
        policy: Policy,
        name: str,
        conditions: Conditions,
        traffic: Traffic,
        workers: Workers,
        *,
        max_length: int,
        always_packed: bool,
        layers: int,
        watched: bool = True,
        rerun_alone: bool = False,
        corrects_cost: bool = False,
    ) -> None:
        """A policy that is not `watched` may take for ever, as it does under a debugger.

        With `corrects_cost`, the policy's cost model follows the batches that have run.
        """
        self._watched, self._worker_count, self._last_done_ns = watched, conditions.workers, 0
        self._cost: CorrectedCost | None = None
        with policy_watchdog(name) if watched else nullcontext():
            if corrects_cost and takes_cost(type(policy)) and vars(policy)["cost"] is not None:
                policy = copy.copy(policy)
                self._cost = vars(policy)["cost"] = CorrectedCost(vars(policy)["cost"])
            self.scheduler = Scheduler(
                policy,
                self._ended if self._cost else traffic.ended,
                conditions,
                max_length=max_length,
                always_packed=always_packed,
                layers=layers,
                rerun_alone=rerun_alone,
                name=name,
            )
        self._name, self._traffic, self._workers = name, traffic, workers
        self._faults = sorted(conditions.faults, key=lambda fault: -fault.at_ms)

    def run(
        self,
        on_stuck: Callable[[PolicyError], None] | None = None,
        on_start: Callable[[], None] | None = None,
    ) -> None:
        """`on_start` comes after all setting up, so that a clock can start then."""
        with policy_watchdog(self._name, on_stuck) if self._watched else nullcontext():
            if on_start is not None:
                on_start()
            while self._step():
                pass

    def _step(self) -> bool:
        """One instant: completions, arrivals, cancellations, expiry, and then decisions."""
        scheduler, traffic, workers = self.scheduler, self._traffic, self._workers
        until_ns, event_ns = traffic.next_ns(), scheduler.next_event_ns()
        if event_ns is not None and (until_ns is None or event_ns < until_ns):
            until_ns = event_ns
        now_ns, ended = workers.wait(until_ns)
        if ended and until_ns is not None and until_ns < now_ns:
            # A late wake-up must not let a result beat its deadline.
            traffic.offer(scheduler, now_ns - 1)
            scheduler.expire(now_ns - 1)
        for done in ended:
            if self._cost:
                self._learn(self._cost, done, now_ns)
            traffic.finished(done, now_ns)
            scheduler.finish(done.job, now_ns, done.failure, done.paused_at)
        traffic.offer(scheduler, now_ns)
        if scheduler.has_deadlines:
            scheduler.expire(now_ns)
        closed = traffic.closes_ns is not None and now_ns >= traffic.closes_ns
        if closed:
            scheduler.abandon(now_ns)
        for job in scheduler.dispatch(now_ns, workers.free):
            due = self._faults and self._faults[-1].at_ms * NS_PER_MS <= now_ns
            workers.start(job, now_ns, self._faults.pop() if due else None)
            traffic.started(job, now_ns)
        for worker in scheduler.pauses(now_ns) if scheduler.can_pause else ():
            workers.pause(worker, now_ns)
        return traffic.settle(scheduler, ended) and not closed

    def _learn(self, cost: CorrectedCost, done: Done, now_ns: int) -> None:
        job, self._last_done_ns = done.job, now_ns
        share = ((done.paused_at or job.layers) - job.layers_done) / job.layers if job.layers else 1
        if done.failure is None and done.busy_ns > 0 and share > 0:
            cost.observe(job.lengths, job.layout, done.busy_ns / share)

    def _ended(self, request: Request, outcome: Outcome, reason: str | None, now_ns: int) -> None:
        """Doubt the cost model if a request has expired while every worker sat idle."""
        all_free = len(self._workers.free) == self._worker_count
        sat_idle = all_free and request.arrival_ns >= self._last_done_ns
        if self._cost and outcome is Outcome.EXPIRED and sat_idle:
            self._cost.doubt()
        self._traffic.ended(request, outcome, reason, now_ns)
