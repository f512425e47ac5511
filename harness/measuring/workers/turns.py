"""Real workers on a clock of their own, which stands still while other contenders have the CPUs.

Each job really runs, and its measured time puts its end on this clock. Time that a process spent
waiting for a CPU does not count, and nor does most idle time pass for real.

Invariants:
- No worker runs outside its turn: all are stopped, even in the middle of a batch.
- The clock passes a time only when each running job is known to last until then. So jobs that
  overlap on the clock also overlap in fact, and slow each other as they would in a server.
"""

import heapq
import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from harness.measuring.workers.pool import ProcessWorkers
from harness.scheduling.batch import Job
from harness.scheduling.loop import Done
from harness.scheduling.request import NS_PER_MS, WORKER_DIED, WORKER_STALLED
from harness.scheduling.trial import Fault
from harness.system.cpus import ran_and_waited_ns

IDLE_KEPT_NS = 10 * NS_PER_MS
"""Of each idle spell, this much passes for real, so that the next batch starts cold.

Others' turns count towards it, since they leave the caches as cold. But some of it is always slept.
"""
_LEAST_SLEEP_NS = NS_PER_MS
_LONGEST_TURN_NS = 100 * NS_PER_MS
UNDISTURBED_NS = 600_000
"""A hand-over or a wake-up that takes longer has waited for a CPU."""
_UNREPORTED_WAIT_NS = 100 * NS_PER_MS
"""The kernel reports a wait for a CPU only once it is over."""
_SHORTEST_LOOK_NS = 300_000

TakeTurn = Callable[[int], int]
"""Takes the clock's time, and blocks until the next turn. Returns the time at which that ends."""


@dataclass
class _Running:
    """A job, or one step of it, that a worker is really busy with. With no job, it is loading."""

    job: Job | None
    start_ns: int
    overdue_ns: float = math.inf
    stall_ns: int = 0
    busy_before_ns: int = 0
    """In the earlier layers of a job that has not paused since."""
    sent_ns: int = 0
    counters: tuple[int, int] | None = None


class TurnWorkers:
    def __init__(self, pool: ProcessWorkers, batch_timeout_ms: float, take_turn: TakeTurn) -> None:
        """Wrap a pool, whose own timeout must be out of reach, and wait for the first turn."""
        self.free = list(pool.free)
        self.restarts = 0
        self._pool, self._take_turn = pool, take_turn
        self._timeout_ns = round(batch_timeout_ms * NS_PER_MS)
        self._running: dict[int, _Running] = {}
        self._events: list[tuple[int, int, Done | None, _Running]] = []  # one a worker at most
        self._pause_ns: dict[int, int] = {}
        self._now_ns = self._away_ns = self._rested_ns = self._handover_ns = 0
        self._disturbed = False
        self._yield_turn(0)
        self._mark()

    def reset_clock(self) -> None:
        """Discount the driver's time until now. Call it before the first `wait`."""
        self._mark()

    def start(self, job: Job, now_ns: int, fault: Fault | None) -> None:
        start_ns = self._now_ns + self._driver_ns()
        self.free.remove(job.worker)
        self._pause_ns.pop(job.worker, None)
        self._rested_ns = 0
        running = _Running(job, start_ns, now_ns + self._timeout_ns - job.spent_ns)
        running.stall_ns = round(((fault and fault.stall_ms) or 0) * NS_PER_MS)
        # Steps go one at a time, so that a pause falls where this clock says, and not the wall.
        self._send(running, replace(job, one_step=True) if job.layers else job, fault)

    def pause(self, worker: int, now_ns: int) -> None:
        self._pause_ns[worker] = self._now_ns + self._driver_ns()

    def wait(self, until_ns: int | None) -> tuple[int, Sequence[Done]]:
        assert until_ns is not None, "a replay always has an end"
        self._now_ns += self._driver_ns()
        free, ended = len(self.free), list[Done]()
        while not ended and len(self.free) == free:
            target_ns = min(until_ns, self._events[0][0]) if self._events else until_ns
            if not self._running:
                self._rest(target_ns)
            elif not self._work(target_ns):
                continue
            self._now_ns = max(self._now_ns, target_ns)
            while self._events and self._events[0][0] <= self._now_ns:
                self._happen(*heapq.heappop(self._events), ended)
            if self._now_ns >= until_ns:
                break
        self._mark()
        return self._now_ns, ended

    def _happen(
        self, at_ns: int, worker: int, done: Done | None, ran: _Running, ended: list[Done]
    ) -> None:
        asked = self._pause_ns.get(worker, math.inf) <= at_ns
        if done is not None and done.paused_at and not (asked or done.job.one_step):
            onward = replace(done.job, layers_done=done.paused_at, kept=None, one_step=True)
            self._send(_Running(done.job, at_ns, ran.overdue_ns, 0, done.busy_ns), onward, None)
            return
        if done is not None:
            ended.append(done)
        if done is None or done.failure not in (WORKER_DIED, WORKER_STALLED):
            self.free.append(worker)
        else:
            self.restarts += 1
            self._begin(worker, _Running(None, at_ns))

    def _send(self, running: _Running, job: Job, fault: Fault | None) -> None:
        while job.worker not in self._pool.free:  # It died while idle, and is being replaced.
            self._collect(None)
        self._begin(job.worker, running)
        self._pool.start(job, self._pool.now_ns(), fault)

    def _begin(self, worker: int, running: _Running) -> None:
        running.counters = ran_and_waited_ns(self._pool.pids()[worker])
        running.sent_ns = self._wall_ns()
        self._running[worker] = running

    def _work(self, target_ns: int) -> bool:
        """Let the workers run for a moment. True if all are known to be busy until `target_ns`."""
        # Where no other worker could start, there is no hurry to move the clock.
        hurry = bool(self.free or self._events)
        doubt_ns = 0 if hurry and not self._disturbed else _UNREPORTED_WAIT_NS
        reached = {worker: self._reached_ns(worker, doubt_ns) for worker in self._running}
        for worker, running in self._running.items():
            if reached[worker] < running.overdue_ns:
                continue
            if self._pool.is_progressing(worker):
                running.overdue_ns = reached[worker] + self._timeout_ns
            else:
                self._pool.give_up(worker)
        reached_ns = min(reached.values())
        if reached_ns >= self._turn_ends_ns or self._wall_ns() >= self._turn_limit_ns:
            self._yield_turn(reached_ns)
        ahead_ns = min(target_ns if hurry else math.inf, self._turn_ends_ns) - reached_ns
        wait_ns = max(round(min(ahead_ns, _LONGEST_TURN_NS)), _SHORTEST_LOOK_NS)
        return not self._collect(0 if reached_ns >= target_ns else wait_ns) and (
            reached_ns >= target_ns
        )

    def _reached_ns(self, worker: int, doubt_ns: int) -> int:
        """A time that the worker's job has lasted until. Hanging counts, as it would on a wall."""
        running = self._running[worker]
        wall_ns = self._wall_ns() - running.sent_ns
        now = ran_and_waited_ns(self._pool.pids()[worker]) if running.counters else None
        if now is None or running.counters is None:
            return running.start_ns + max(wall_ns - doubt_ns, 0)
        ran_ns, waited_ns = now[0] - running.counters[0], now[1] - running.counters[1]
        return running.start_ns + max(ran_ns - NS_PER_MS, wall_ns - waited_ns - doubt_ns, 0)

    def _collect(self, wait_ns: int | None) -> bool:
        """Put whatever really ends within this time on the clock. True if anything did."""
        pool, before = self._pool, len(self._events)
        _, ended = pool.wait(None if wait_ns is None else pool.now_ns() + wait_ns)
        wall_ns = self._wall_ns()
        for done in ended:
            worker = done.job.worker
            running = self._running.pop(worker)
            took_ns = wall_ns - running.sent_ns
            if done.failure is None:
                took_ns = self._undisturbed_ns(took_ns, done.busy_ns, running)
            end_ns = running.start_ns + took_ns
            late = end_ns > running.overdue_ns and not pool.may_take_long(done.job)
            if late and done.failure is None:  # It ended between two looks.
                pool.replace(worker)
                done = Done(done.job, failure=WORKER_STALLED)
            if done.failure == WORKER_STALLED:
                end_ns = round(running.overdue_ns)
            assert running.job is not None
            done.job, done.busy_ns = running.job, done.busy_ns + running.busy_before_ns
            heapq.heappush(self._events, (end_ns, worker, done, running))
        for worker in [w for w, each in self._running.items() if not each.job and w in pool.free]:
            end_ns = self._reached_ns(worker, 0)
            heapq.heappush(self._events, (end_ns, worker, None, self._running.pop(worker)))
        return len(self._events) > before

    def _undisturbed_ns(self, wall_ns: int, busy_ns: int, running: _Running) -> int:
        """The encoder's CPU time, and the hand-over's own time if nothing got in its way."""
        handover_ns = wall_ns - busy_ns - running.stall_ns
        self._disturbed = handover_ns > UNDISTURBED_NS
        if running.busy_before_ns:  # A server has no hand-over between layers.
            return busy_ns
        if self._disturbed or running.stall_ns:  # A stall goes on during others' turns.
            return busy_ns + running.stall_ns + self._handover_ns
        self._handover_ns += (max(handover_ns, 0) - self._handover_ns) // 4
        return wall_ns

    def _rest(self, target_ns: int) -> None:
        if target_ns >= self._turn_ends_ns or self._wall_ns() >= self._turn_limit_ns:
            before_ns = self._away_ns
            self._yield_turn(target_ns)
            rested_ns = self._rested_ns + self._away_ns - before_ns
            self._rested_ns = max(self._rested_ns, min(rested_ns, IDLE_KEPT_NS - _LEAST_SLEEP_NS))
        sleep_ns = min(target_ns - self._now_ns, IDLE_KEPT_NS - self._rested_ns)
        if sleep_ns > 0 and not self._events:
            self._rested_ns += sleep_ns
            due_ns = self._wall_ns() + sleep_ns
            self._collect(sleep_ns)
            if 0 < (late_ns := self._wall_ns() - due_ns) < UNDISTURBED_NS:
                self._now_ns = target_ns + late_ns

    def _yield_turn(self, position_ns: int) -> None:
        self._signal(signal.SIGSTOP)
        left_ns = time.monotonic_ns()
        self._turn_ends_ns = self._take_turn(position_ns)
        self._away_ns += time.monotonic_ns() - left_ns
        self._turn_limit_ns = self._wall_ns() + _LONGEST_TURN_NS
        self._signal(signal.SIGCONT)

    def _signal(self, number: signal.Signals) -> None:
        for pid in self._pool.pids().values():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def _wall_ns(self) -> int:
        """Real time, without the others' turns."""
        return time.monotonic_ns() - self._away_ns

    def _mark(self) -> None:
        self._counters = ran_and_waited_ns(os.getpid())
        self._marked_ns = time.monotonic_ns()

    def _driver_ns(self) -> int:
        """The loop's and the policy's own time since `wait` returned."""
        took_ns = time.monotonic_ns() - self._marked_ns
        if (
            took_ns > _SHORTEST_LOOK_NS
            and self._counters
            and (now := ran_and_waited_ns(os.getpid()))
        ):
            took_ns -= now[1] - self._counters[1]
        return max(took_ns, 0)
