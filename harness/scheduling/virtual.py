"""The virtual clock: workers that take the time that a cost function says, and run nothing."""

import heapq
from collections.abc import Callable, Sequence

from harness.scheduling.batch import Job
from harness.scheduling.cost import Cost, batch_ns
from harness.scheduling.loop import Done
from harness.scheduling.policy import Policy
from harness.scheduling.replay import Timetable, play
from harness.scheduling.request import NS_PER_MS, WORKER_DIED, WORKER_RAISED, WORKER_STALLED
from harness.scheduling.trial import Conditions, Fault, Trial
from harness.system.bulk import without_collector

RESTART_NS = 700 * NS_PER_MS
"""Assumed for a new worker to load and warm up."""

Timing = Callable[[Job, int], tuple[int, int]]
"""From a job and how long its worker was idle, to the encoder's time and the harness's own."""


def exact_timing(cost: Cost) -> Timing:
    return lambda job, _idle_ns: (round(batch_ns(cost, job.lengths, job.layout)), 0)


@without_collector()
def play_virtual(
    timetable: Timetable, policy: Policy, name: str, conditions: Conditions, timing: Timing
) -> Trial:
    trial = play(timetable, policy, name, conditions, VirtualWorkers(conditions, timing))
    trial.method, trial.clock = "simulated", "virtual"
    return trial


class VirtualWorkers:
    def __init__(self, conditions: Conditions, timing: Timing) -> None:
        self.restarts = 0
        self._timing = timing
        self._timeout_ns = round(conditions.batch_timeout_ms * NS_PER_MS)
        self.free = list(reversed(range(conditions.workers)))
        self._idle_since_ns = [0] * conditions.workers
        # A worker has one event at most: its job ends, or (None) it is back from a restart.
        self._events: list[tuple[int, int, Done | None]] = []

    def start(self, job: Job, now_ns: int, fault: Fault | None) -> None:
        self.free.remove(job.worker)
        busy_ns, overhead_ns = self._timing(job, now_ns - self._idle_since_ns[job.worker])
        done = Done(job, busy_ns)
        if job.layers:
            each, left = _steps(job)
            done.busy_ns = busy_ns * left // (job.layers * each)
            if job.one_step and left > 1:
                done.busy_ns, done.paused_at = done.busy_ns // left, job.layers - (left - 1) / each
        took_ns, allowed_ns = done.busy_ns + overhead_ns, self._timeout_ns - job.spent_ns
        if took_ns >= allowed_ns and job.is_large:
            allowed_ns *= took_ns // allowed_ns + 1
        if fault is not None and fault.kind == "stall":
            took_ns += allowed_ns if fault.stall_ms is None else round(fault.stall_ms * NS_PER_MS)
        elif fault is not None:
            done = Done(job, failure=WORKER_DIED if fault.kind == "die" else WORKER_RAISED)
        if took_ns >= allowed_ns:
            took_ns, done = allowed_ns, Done(job, failure=WORKER_STALLED)
        heapq.heappush(self._events, (now_ns + took_ns, job.worker, done))

    def pause(self, worker: int, now_ns: int) -> None:
        (place,) = (n for n, event in enumerate(self._events) if event[1] == worker)
        end_ns, _, done = self._events[place]
        if done is None or done.paused_at or not done.busy_ns:
            return
        each, left = _steps(done.job)
        step_ns = max(done.busy_ns // left, 1)
        if spared := min((end_ns - now_ns) // step_ns, left - 1):
            done.busy_ns -= spared * step_ns
            done.paused_at = done.job.layers - spared / each
            self._events[place] = (end_ns - spared * step_ns, worker, done)
            heapq.heapify(self._events)

    def wait(self, until_ns: int | None) -> tuple[int, Sequence[Done]]:
        events = self._events
        if until_ns is not None and (not events or events[0][0] > until_ns):
            return until_ns, ()
        now_ns = events[0][0]
        ended = []
        while events and events[0][0] == now_ns:
            _, worker, done = heapq.heappop(events)
            if done is not None:
                ended.append(done)
            if done is not None and done.failure in (WORKER_DIED, WORKER_STALLED):
                self.restarts += 1
                heapq.heappush(events, (now_ns + RESTART_NS, worker, None))
            else:
                self.free.append(worker)
                self._idle_since_ns[worker] = now_ns
        return now_ns, ended


def _steps(job: Job) -> tuple[int, int]:
    """Those of each layer, and those that are left."""
    each = job.steps_a_layer
    return each, max(round((job.layers - job.layers_done) * each), 1)
