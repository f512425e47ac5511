"""The simulator, with a front process before the scheduler, and CPUs that all of them share.

The front takes one call at a time, and does all its work for that call, the reply included, when
the call arrives. It gets a CPU whenever it wants one, as a process that wakes up does.
"""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from harness.measuring.records.result import PolicyInfo
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.runner import Simulator, note_lengths
from harness.measuring.trials.workload import Workload
from harness.model.cost import ReplicaCost, predicted_timing
from harness.scheduling.batch import Job
from harness.scheduling.loop import Done
from harness.scheduling.replay import play
from harness.scheduling.request import Request
from harness.scheduling.trial import Fault, Trial
from harness.scheduling.virtual import VirtualWorkers
from harness.system.bulk import without_collector
from harness.system.cpus import Cpus
from harness.system.messages import Tick

Speed = Callable[[int, bool], float]
"""From the workers that run, and whether the front does, to a share of a lone worker's speed."""

NO_FRONT = ReplicaCost(
    call_ns=0, text_ns=0, token_ns=0, front_rss_mb=0, other_core=1, same_core=1, same_cpu=1
)


class ReplicaSimulator(Simulator):
    def __init__(self, lineup: ContenderResolver, cpus: Cpus) -> None:
        super().__init__(lineup)
        self.cpus, self.scale, own = cpus, 1.0, lineup.cost(self.engine)
        self.replica = own.replica if own else None

    def changed(self, cpus: Cpus, scale: float = 1) -> "ReplicaSimulator":
        """On other CPUs, and with all work dearer or cheaper."""
        other = copy.copy(self)
        other.cpus, other.scale = cpus, scale
        return other

    @without_collector()
    def trial(
        self, workload: Workload, policy: PolicyInfo, seed: int, tick: Tick, scale: float = 1.0
    ) -> Trial:
        own, met = self.as_met_by(workload, policy)
        cost, conditions, scale = self.replica or NO_FRONT, met.conditions, scale * self.scale
        requests, turns_ns = through_front(
            met.timetable.requests, cost, scale / min(self.cpus.time, 1)
        )
        alone = VirtualWorkers(conditions, predicted_timing(self.cost(policy), seed, scale))
        speed = partial(worker_speed, cost, self.cpus, conditions.threads)
        workers = SharingWorkers(alone, speed, turns_ns)
        timetable = dataclasses.replace(met.timetable, requests=requests)
        trial = play(timetable, own.afresh().policy, own.spec, conditions, workers)
        trial.method, trial.clock = "simulated", "virtual"
        return note_lengths(trial, workload, met)


def through_front(
    requests: Sequence[Request], cost: ReplicaCost, scale: float
) -> tuple[list[Request], list[int]]:
    """The requests as they reach the scheduler; and when the front starts and stops, in turn."""
    passed, turns_ns, free_ns = list[Request](), list[int](), 0
    for (at_ns, _), texts in groupby(requests, lambda request: (request.arrival_ns, request.call)):
        call = list(texts)
        work_ns = cost.call_ns + sum([cost.text_ns + cost.token_ns * r.length for r in call])
        start_ns = max(at_ns, free_ns)
        free_ns = start_ns + round(work_ns * scale)
        turns_ns += (start_ns, free_ns)
        passed += [dataclasses.replace(request, arrival_ns=free_ns) for request in call]
    return passed, turns_ns


def worker_speed(cost: ReplicaCost, cpus: Cpus, threads: int, running: int, front: bool) -> float:
    def slowdown(busy: float) -> float:
        busy = min(busy, cpus.count)
        paired = min(max(2 * (busy - cpus.cores) / busy, 0), 1)
        return 1 if busy <= 1 else (1 - paired) * cost.other_core + paired * cost.same_core

    def together(wanted: int, front: bool) -> float:
        share = min(max(cpus.time - front, 0) / wanted, 1)
        return share / slowdown(wanted + front) / (cost.same_cpu if wanted > cpus.count else 1)

    # A cost model already holds what a worker's own threads cost each other.
    alone = 1 / slowdown(threads)
    return together(running * threads, front) / alone if running else 1.0


class SharingWorkers:
    """Virtual workers, on a clock of their own that runs slow while they are short of CPUs."""

    def __init__(self, alone: VirtualWorkers, speed: Speed, turns_ns: Sequence[int]) -> None:
        self._alone, self._turns_ns, self._count = alone, deque(turns_ns), len(alone.free)
        self._speeds = [(speed(n, False), speed(n, True)) for n in range(self._count + 1)]
        self.restarts = self._now_ns = self._work_ns = 0

    @property
    def free(self) -> Sequence[int]:
        return self._alone.free

    def start(self, job: Job, now_ns: int, fault: Fault | None) -> None:
        self._alone.start(job, self._work_ns, fault)

    def pause(self, worker: int, now_ns: int) -> None:
        self._alone.pause(worker, self._work_ns)

    def wait(self, until_ns: int | None) -> tuple[int, Sequence[Done]]:
        alone, turns_ns, idle = self._alone, self._turns_ns, len(self.free)
        while until_ns is None or self._now_ns < until_ns:
            while turns_ns and turns_ns[0] <= self._now_ns:
                turns_ns.popleft()
            speed = self._speeds[self._count - idle][len(turns_ns) % 2]
            stop_ns = min(turns_ns[0], until_ns or turns_ns[0]) if turns_ns else until_ns
            before_ns, ended = self._work_ns, list[Done]()
            if speed:
                due_ns = stop_ns and before_ns + int((stop_ns - self._now_ns) * speed)
                self._work_ns, ended[:] = alone.wait(due_ns)
            if stop_ns is None or ended or len(alone.free) != idle:
                self._now_ns += int((self._work_ns - before_ns) / speed)
                self.restarts = alone.restarts
                return self._now_ns, ended
            self._now_ns = stop_ns
        return self._now_ns, ()
