"""How a foreign engine behaves: whether its CPU time is its time, and the words for its faults."""

import math
import os
import resource
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil

from harness.system.cpus import ran_and_waited_ns
from harness.system.errors import HarnessError, NotVectors, users_place

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
_SLEPT_SHARE, _SLEPT_SHARE_IN_A_TEAM = 0.05, 0.25
"""One of several threads also sleeps while it waits for the others."""
_BUSY_SHARE = 0.2
"""Of the busiest thread's time. Libraries keep many threads that do next to nothing."""
_NOTABLE_NS = 1_000_000
_OWN_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class CpuUsage(NamedTuple):
    waits: bool = False
    threads: int | None = None

    def needs_wall(self, allowed_threads: int) -> bool:
        """Whether to time it by the wall: the CPU clock sees one thread, and no waiting."""
        return self.waits or (self.threads or 0) > allowed_threads


class EngineFault(NamedTuple):
    what: str
    """It completes "engine NAME", and quotes no text."""
    remedy: str
    message: str = ""
    """The exception's own, which may quote one."""

    def told(self, engine: str, *, quoting: bool) -> str:
        said = f' It said: "{self.message}".' * bool(self.message and quoting)
        return f"engine {engine} {self.what}.{said} {self.remedy}".strip()


def fault_of(error: BaseException) -> EngineFault:
    if isinstance(error, NotVectors):
        return EngineFault(str(error), "Return an array of numbers with a row for each text.")
    frames = traceback.extract_tb(error.__traceback__)
    place = users_place((frame.filename, frame.lineno) for frame in frames)
    what = "called exit()" if isinstance(error, SystemExit) else f"raised {type(error).__name__}"
    remedy = "" if isinstance(error, HarnessError) else "Fix it there."
    return EngineFault(what + place, remedy, " ".join(str(error).split())[:300].rstrip("."))


def lost(stalled: bool, loading: bool, allowed_ms: float) -> EngineFault:
    """Describe a worker that died or was given up."""
    when = "while it was loaded" if loading else "in a call"
    if stalled:
        return EngineFault(
            f"hung {when}, with no answer in {allowed_ms:,.0f} ms",
            "If it is only slow, raise --batch-timeout-ms.",
        )
    return EngineFault(
        f"ended its process {when}",
        "Look for os._exit(), a crash (PYTHONFAULTHANDLER=1 shows where) or a lack of memory.",
    )


def thread_limits(threads: int) -> dict[str, str]:
    """Make the environment that limits libraries' threads. They read it when imported."""
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


class Meter:
    """Measures an engine's waiting and threads, in a worker, on the thread that calls it."""

    def __init__(self, allowed_threads: int) -> None:
        self._slept_share = _SLEPT_SHARE if allowed_threads == 1 else _SLEPT_SHARE_IN_A_TEAM
        self._ns = Counter[str]()
        self._before = _threads_ns()

    @contextmanager
    def call(self) -> Iterator[None]:
        before = _counters()
        yield
        wall, waited, own, every, sleeps = (b - a for a, b in zip(before, _counters(), strict=True))
        # Time that the host took from a virtual machine looks like sleep, but for the switch.
        slept = max(wall - waited - own, 0) if sleeps else 0
        self._ns.update(wall=wall, own=own, every=every, slept=slept)

    def conduct(self) -> CpuUsage:
        ns = self._ns
        ran = [now - self._before.get(thread, 0) for thread, now in _threads_ns().items()]
        least_ns = max(_BUSY_SHARE * max(ran, default=0), _NOTABLE_NS)
        # Threads that have ended show only in the process's total.
        at_once = math.ceil(ns["every"] / max(ns["wall"], _NOTABLE_NS) - _BUSY_SHARE)
        return CpuUsage(
            ns["slept"] > max(self._slept_share * (ns["own"] + ns["slept"]), _NOTABLE_NS),
            max(sum(each >= least_ns for each in ran), at_once, 1),
        )


def _counters() -> tuple[int, ...]:
    waited_ns = (ran_and_waited_ns(os.getpid()) or (0, 0))[1]
    sleeps = resource.getrusage(_OWN_THREAD).ru_nvcsw
    return time.monotonic_ns(), waited_ns, time.thread_time_ns(), time.process_time_ns(), sleeps


def _threads_ns() -> dict[int, int]:
    threads = [each.id for each in psutil.Process().threads()] if psutil.LINUX else []
    return {thread: (ran_and_waited_ns(thread) or (0, 0))[0] for thread in threads}
