"""Workers on the real clock: processes that are watched, and replaced if they die or stall."""

import os
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self

import psutil

from harness.measuring.workers import messages
from harness.measuring.workers.cpu_usage import CpuUsage, EngineFault, lost, thread_limits
from harness.measuring.workers.messages import Ready, Warming, WorkerSetup
from harness.scheduling.batch import Job
from harness.scheduling.loop import Done
from harness.scheduling.request import (
    NS_PER_MS,
    NS_PER_S,
    WORKER_DIED,
    WORKER_RAISED,
    WORKER_STALLED,
    Request,
)
from harness.scheduling.trial import Fault
from harness.system.cpus import allowed_cpus, free_memory_bytes, is_working
from harness.system.errors import HarnessError, InputError, MachineError
from harness.system.processes import Child

START_TIMEOUT_NS = 300 * NS_PER_S
START_ATTEMPTS = 3
LOOK_NS = 5 * NS_PER_S
"""A loading worker that has not worked between two looks is stuck."""
_PROCESS = "harness.measuring.workers.process"
RowOf = Callable[[Request], bytes]
"""Gives a request's row, as its engine made it."""
USABLE_MEMORY = 0.8
"""The rest is for larger batches, and for the workers that are loading."""


class ThreadChild:
    """A worker in a thread, which a pool treats as a child. A stalled one is left behind."""

    def __init__(self, setup: WorkerSetup) -> None:
        self.connection, theirs = Pipe()
        self.pid = os.getpid()
        threading.Thread(target=_serve, args=(theirs, setup), name="engine", daemon=True).start()

    def kill(self) -> None:
        self.connection.close()


def _serve(connection: Connection, setup: WorkerSetup) -> None:
    from harness.measuring.workers.process import serve  # With NumPy, which no driver needs.

    with connection, suppress(EOFError, OSError):
        serve(connection, setup)


class WorkerLost(InputError):
    """A foreign engine hung or ended its process, where that is an error and not an outcome."""


@dataclass
class _Worker:
    number: int
    child: Child | ThreadChild
    descriptor: int
    overdue_ns: int | None
    """When it is given up for stalled. None while it is idle."""
    attempts: int = 1
    job: Job | None = None
    looks: int = 0
    worked_s: float = 0.0
    idle_ns: int = 0
    warming: bool = False

    def still_loading(self, patience_ns: int) -> bool:
        """Whether it has worked lately, or waits for the disk, and has time left."""
        self.looks, before_s = self.looks + 1, self.worked_s
        with suppress(psutil.Error):
            process = psutil.Process(self.child.pid)
            self.worked_s = sum(process.cpu_times()[:2])
            busy = self.worked_s > before_s or is_working(process.pid)
            self.idle_ns = 0 if busy else self.idle_ns + LOOK_NS
            return self.idle_ns < patience_ns and self.has_time()
        return False

    def has_time(self) -> bool:
        return self.looks * LOOK_NS < START_TIMEOUT_NS


class ProcessWorkers:
    def __init__(
        self,
        setup: WorkerSetup,
        count: int,
        batch_timeout_ms: float,
        row: RowOf,
        on_spawn: Callable[[int], None] = lambda _pid: None,
    ) -> None:
        """Start the workers, and return once all are warm, with the clock at zero."""
        self.restarts = 0
        self.resting_bytes = 0
        self.dimensions: int | None = None
        self.conduct = CpuUsage()
        self.faults: dict[str, str] = {}
        """For a foreign engine: by reason, its last failure in words that quote no text."""
        self._foreign, self._started = setup.engine.foreign, False
        self._patience_ns = max(LOOK_NS, round(setup.timeout_ms * NS_PER_MS) * self._foreign)
        self._setup, self._row, self._on_spawn = setup, row, on_spawn
        self._timeout_ns = round(batch_timeout_ms * NS_PER_MS)
        self._bell, self._bell_pull = socket.socketpair()
        self._bell_pull.setblocking(False)
        self._workers: dict[int, _Worker] = {}  # by file descriptor
        self._numbered: dict[int, _Worker] = {}
        self.free: list[int] = []
        self.warm_pids: tuple[int, ...] = ()  # Replaced whole, so any thread may read it.
        self.reset_clock()
        try:
            # Loading takes the most memory, so no more load at once than there are CPUs.
            while len(self.free) < count:
                most = min(count, len(self.free) + len(allowed_cpus()))
                for number in range(len(self._workers), most):
                    self._spawn(number, attempts=1)
                self.wait(None)
        except BaseException:
            self.close()
            raise
        self.restarts, self._started = 0, True
        self.reset_clock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def pids(self) -> dict[int, int]:
        return {worker.number: worker.child.pid for worker in self._workers.values()}

    def reset_clock(self) -> None:
        self._origin_ns = time.monotonic_ns()

    def now_ns(self) -> int:
        return time.monotonic_ns() - self._origin_ns

    def start(self, job: Job, now_ns: int, fault: Fault | None = None) -> None:
        self.free.remove(job.worker)
        worker = self._numbered[job.worker]
        worker.job, worker.overdue_ns = job, now_ns + self._timeout_ns - job.spent_ns
        rows = [] if job.layers_done else [self._row(request) for request in job.requests]
        steps = (job.number, job.kept, job.beside, job.one_step) if job.layers else None
        strike = None if fault is None else (fault.kind, fault.stall_ms)
        self._send(worker, (rows, (job.layout.kind, job.layout.width), steps, strike))

    def pause(self, worker: int, now_ns: int) -> None:
        self._send(self._numbered[worker], None)

    def may_take_long(self, job: Job | None) -> bool:
        """Whether a job may outlast the timeout while it works. A foreign engine's may not."""
        return bool(job and job.is_large and not self._foreign)

    def is_progressing(self, number: int) -> bool:
        worker = self._numbered[number]
        return self.may_take_long(worker.job) and (
            is_working(worker.child.pid) or bool(_readable([worker.descriptor], 0))
        )

    def give_up(self, worker: int) -> None:
        """Take a worker for stalled at the next `wait`."""
        self._numbered[worker].overdue_ns = 0

    def replace(self, worker: int) -> None:
        """Start another process in an idle one's place."""
        self._replace(self._numbered[worker], WORKER_STALLED, [])

    def wait(self, until_ns: int | None) -> tuple[int, Sequence[Done]]:
        """Wait for jobs to end. Raise MachineError if a worker cannot be started again."""
        limits = [w.overdue_ns for w in self._workers.values() if w.overdue_ns is not None]
        if until_ns is not None:
            limits.append(until_ns)
        timeout_s = max(0, min(limits) - self.now_ns()) / NS_PER_S if limits else None
        ended: list[Done] = []
        for descriptor in _readable([self._bell.fileno(), *self._workers], timeout_s):
            if descriptor == self._bell.fileno():
                self._bell.recv(4096)
            else:
                self._receive(self._workers[descriptor], ended)
        now_ns = self.now_ns()
        for worker in list(self._workers.values()):
            if worker.overdue_ns is None or worker.overdue_ns > now_ns:
                continue
            if not (worker.job or worker.warming) and worker.still_loading(self._patience_ns):
                worker.overdue_ns = now_ns + LOOK_NS
            elif worker.overdue_ns and self.is_progressing(worker.number):
                worker.overdue_ns = now_ns + self._timeout_ns
            else:
                self._replace(worker, WORKER_STALLED, ended)
        return now_ns, ended

    def wake(self) -> None:
        """Make `wait` return."""
        with suppress(OSError):
            self._bell_pull.send(b"\0")

    def close(self) -> None:
        for worker in self._workers.values():
            worker.child.kill()
        self._workers.clear()
        self.free.clear()
        self._bell.close()
        self._bell_pull.close()

    def _send(self, worker: _Worker, message: tuple[Any, ...] | None) -> None:
        try:  # noqa: SIM105
            messages.send(worker.descriptor, message)
        except OSError:
            pass  # It has just died, and `wait` will find out.

    def _receive(self, worker: _Worker, ended: list[Done]) -> None:
        try:
            starting = worker.job is None
            message = (
                worker.child.connection.recv() if starting else messages.receive(worker.descriptor)
            )
        except (EOFError, OSError):
            self._replace(worker, WORKER_DIED, ended)
            return
        if worker.job is not None:
            ended.append(done := Done(worker.job, *message[:-1]))
            self._set_free(worker)
            if done.failure and self._foreign:
                self._blame(done.failure, EngineFault(*message[-1]))
            elif not done.failure and message[-1]:
                self.conduct = CpuUsage(*message[-1])
        elif isinstance(message, Warming):
            worker.warming, worker.overdue_ns = True, self.now_ns() + self._patience_ns
        elif isinstance(message, Ready):
            self.resting_bytes, self.dimensions = message.resting_bytes, message.dimensions
            self.warm_pids += (worker.child.pid,)
            self._set_free(worker)
        elif isinstance(message, HarnessError):
            raise message
        elif self._foreign:
            raise InputError(message.told(self._setup.engine.name, quoting=True))
        else:
            raise MachineError(
                f"the encoder failed in warm-up: {message.message}. Check the manifest."
            )

    def _set_free(self, worker: _Worker) -> None:
        worker.job, worker.overdue_ns, worker.attempts = None, None, 0
        self.free.append(worker.number)

    def _blame(self, failure: str, fault: EngineFault) -> None:
        name = self._setup.engine.name
        if self._setup.strict or not self._started:
            kind = InputError if failure == WORKER_RAISED else WorkerLost
            raise kind(fault.told(name, quoting=True))
        self.faults[failure] = fault.told(name, quoting=False)

    def _replace(self, worker: _Worker, failure: str, ended: list[Done]) -> None:
        del self._workers[worker.descriptor]
        self.warm_pids = tuple(w.child.pid for w in self._workers.values() if not w.attempts)
        worker.child.kill()
        if self._foreign and (worker.job or worker.attempts or failure == WORKER_STALLED):
            allowed_ms = (
                self._patience_ns / NS_PER_MS if worker.attempts else self._setup.timeout_ms
            )
            loading = bool(worker.attempts and not worker.warming)
            self._blame(failure, lost(failure == WORKER_STALLED, loading, allowed_ms))
        if worker.number in self.free:
            self.free.remove(worker.number)
        if worker.job is not None:
            ended.append(Done(worker.job, failure=failure))
        if worker.attempts and not worker.has_time():
            raise MachineError(
                f"a worker has not loaded the model in {START_TIMEOUT_NS // NS_PER_S} s. "
                "Check the disk and the free memory."
            )
        if worker.attempts >= START_ATTEMPTS:
            how = "stalled" if failure == WORKER_STALLED else "ended"
            raise MachineError(
                f"a worker {how} {START_ATTEMPTS} times while loading the model. "
                "Check that there is memory for it, or use fewer --workers."
            )
        self.restarts += 1
        self._spawn(worker.number, worker.attempts + 1)

    def _spawn(self, number: int, attempts: int) -> None:
        setup = self._setup
        limits = thread_limits(setup.engine.threads) if self._foreign else {}
        child = ThreadChild(setup) if setup.on_thread else Child(_PROCESS, env=limits)
        worker = _Worker(
            number, child, child.connection.fileno(), self.now_ns() + LOOK_NS, attempts
        )
        self._workers[worker.descriptor] = self._numbered[number] = worker
        with suppress(OSError):
            if not setup.on_thread:
                child.connection.send(setup)
        self._on_spawn(child.pid)


def _readable(descriptors: list[int], timeout_s: float | None) -> list[int]:
    """Wait for input. `select` sleeps to the microsecond, and `poll` takes any descriptor."""
    try:
        return select.select(descriptors, [], [], timeout_s)[0]
    except ValueError:
        poll = select.poll()
        for descriptor in descriptors:
            poll.register(descriptor, select.POLLIN)
        return [ready for ready, _ in poll.poll(None if timeout_s is None else timeout_s * 1000)]


def check_room(groups: Sequence[tuple[WorkerSetup, int]]) -> None:
    """Refuse more workers than the memory holds. In doubt, one of each setup is tried out."""
    usable, most = USABLE_MEMORY * free_memory_bytes(), max(count for _, count in groups)
    if most == 1 or groups[0][0].on_thread:
        return
    known = not any(setup.engine.foreign for setup, _ in groups)
    if known and sum(s.engine.most_worker_bytes * n for s, n in groups) <= usable:
        return
    needed = sum(_measured_bytes(setup) * count for setup, count in groups)
    if needed > usable:
        turns = " With --no-interleave, one policy's are loaded at a time." * (len(groups) > 1)
        raise InputError(
            f"--workers {most} needs about {needed / 2**30:,.1f} GB of memory, and "
            f"{usable / 2**30:,.1f} GB can be used here. "
            f"Give at most {max(int(most * usable / needed), 1)}.{turns}"
        )


def _measured_bytes(setup: WorkerSetup) -> int:
    with ProcessWorkers(setup, 1, 0, lambda _request: b"") as pool:
        return int(psutil.Process(pool.pids()[0]).memory_info().rss)
