"""Trials on the model, each in a fresh process, and watched from this one.

Alone, a trial runs in real time. Interleaved, the one whose clock is furthest behind goes next, so
all meet the same requests on the same CPUs at nearly the same moment.
"""

import select
import time
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from statistics import fmean

import psutil

from harness.measuring.records.result import PolicyInfo
from harness.measuring.trials.health import HealthMeter, MemorySampler
from harness.measuring.trials.yardstick import Yardstick
from harness.measuring.workers.messages import WorkerSetup
from harness.scheduling.cost import Cost
from harness.scheduling.limits import Limits
from harness.scheduling.pulse import WatchedChild
from harness.scheduling.replay import Timetable
from harness.scheduling.request import NS_PER_MS, NS_PER_S
from harness.scheduling.trial import Conditions, Trial
from harness.system.cpus import quietest_cpus
from harness.system.messages import Tick

SAMPLE_S, _UNTIMED_SAMPLE_S = 0.001, 0.02
LEAD_NS = 15 * NS_PER_MS
"""A turn ends once its clock is this far ahead of the next contender's."""
_YARDSTICK_EVERY_S = 0.05
_YARDSTICK_STEPS = 16
_TICK_S = 0.5
_NOTABLE_SILENCE_S = 3
_DRIVER = "harness.measuring.trials.driver"


@dataclass(frozen=True)
class TrialSetup:
    """All that the trial's process is told."""

    policy: PolicyInfo
    source: str | bytes
    """The policy's spec with nothing after an @; or the object, pickled."""
    cost: Cost | None
    limits: Limits | None
    timetable: Timetable
    rows: list[bytes]
    conditions: Conditions
    workers: WorkerSetup
    vectors_fd: int
    """Where the vectors go, by request index."""

    @property
    def cpus(self) -> int:
        return self.conditions.workers * self.conditions.threads


def replay(setup: TrialSetup, tick: Tick) -> Trial:
    """In real time, with the yardstick before and after it, on the CPUs that its workers had."""
    with Yardstick() as yardstick, closing(_TrialProcess(setup)) as process:
        _watch([process], tick)
        times_ns = yardstick.times_ns(process.workers_cpus(), _YARDSTICK_STEPS)
        process.begin(None, alone=True)
        trial = _watch([process], tick).trial
        assert trial is not None
        times_ns += yardstick.times_ns(process.workers_cpus(), _YARDSTICK_STEPS)
        trial.yardstick_ns = fmean(times_ns)
        return trial


def side_by_side(setups: Sequence[TrialSetup], at_once: int, tick: Tick) -> list[Trial]:
    """So many at once, on any CPU, for trials whose times are not compared."""
    waiting, running = deque(enumerate(setups)), dict[_TrialProcess, int]()
    trials: dict[int, Trial] = {}

    def tick_all(awaited: str = "", _share: float | None = None, /) -> None:
        tick(awaited)  # One trial's share says nothing of them all.

    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                place, setup = waiting.popleft()
                running[_TrialProcess(setup)] = place
            process = _watch(running, tick_all, _UNTIMED_SAMPLE_S)
            if process.trial is None:
                process.begin(None)
            else:
                trials[running.pop(process)] = process.trial
                process.close()
    finally:
        for process in running:
            process.close()
    return [trials[place] for place in range(len(setups))]


def interleave(setups: Sequence[TrialSetup], tick: Tick) -> list[Trial]:
    with ExitStack() as stack:
        yardstick = stack.enter_context(Yardstick())
        processes = [stack.enter_context(closing(_TrialProcess(setup))) for setup in setups]
        for process in processes:
            _watch([process], tick)
        cpus = quietest_cpus(max(setup.cpus for setup in setups))
        for process, setup in zip(processes, setups, strict=True):
            process.begin(cpus[: setup.cpus])
            _watch([process], tick)
        times_ns, due_s = yardstick.times_ns(cpus), 0.0
        while behind := sorted([p for p in processes if not p.trial], key=lambda p: p.clock_ns):
            process = behind[0]
            process.go(behind[:2][-1].clock_ns + LEAD_NS * (1 if behind[1:] else 4))
            _watch([process], tick)
            if time.monotonic() >= due_s or process.trial:
                times_ns += yardstick.times_ns(cpus)
                due_s = time.monotonic() + _YARDSTICK_EVERY_S * max(len(cpus), 1)
            if process.trial:
                process.trial.yardstick_ns, process.trial.pinned_cpus = fmean(times_ns), cpus
        return [process.trial for process in processes if process.trial]


def _watch(
    processes: Collection["_TrialProcess"], tick: Tick, sample_s: float = SAMPLE_S
) -> "_TrialProcess":
    """Look after these until one of them waits for us, and return that one."""
    started_s = time.monotonic()
    while True:
        for process in processes:
            process.look(tick)
        sampling = any(process.meter for process in processes)
        wait_s = sample_s - (time.monotonic() - started_s) % sample_s if sampling else _TICK_S
        for process in select.select(list(processes), [], [], wait_s)[0]:
            if process.waits():
                return process


class _TrialProcess(WatchedChild):
    def __init__(self, setup: TrialSetup) -> None:
        self.meter: HealthMeter | None = None
        """None until the trial begins."""
        self.trial: Trial | None = None
        self.clock_ns = 0
        self._setup, self._memory = setup, MemorySampler()
        self._ticked_s = self._went_s = time.monotonic()
        super().__init__(_DRIVER, f"a trial of {setup.policy.spec}", [setup.vectors_fd])
        self.send(setup)

    def fileno(self) -> int:
        return self.connection.fileno()

    def workers_cpus(self) -> list[int]:
        """Where they last ran, if the system says."""
        with suppress(psutil.Error, AttributeError):
            return sorted({worker.cpu_num() for worker in self._memory.workers})
        return []

    def begin(self, cpus: list[int] | None, alone: bool = False) -> None:
        """With `cpus`, it takes turns on those."""
        ours = psutil.Process(self.pid) if alone else None
        self.meter = HealthMeter(ours, self._memory.workers)
        self.go(cpus)

    def go(self, message: object) -> None:
        self.send(message)
        self._went_s = time.monotonic()

    def look(self, tick: Tick) -> None:
        """Sample its workers' RSS, and now and then check that it lives."""
        now_s = time.monotonic()
        if self.meter is not None:
            self._memory.sample(self.clock_ns / NS_PER_MS + (now_s - self._went_s) * 1000)
        if now_s - self._ticked_s >= _TICK_S:
            self._ticked_s = now_s
            self.check()
            tick(*self._awaited(now_s - self._went_s))

    def waits(self) -> bool:
        """Take its message, and say whether it now waits for us."""
        match self.receive():
            case ("worker", pid):
                with suppress(psutil.Error):
                    self._memory.workers.append(psutil.Process(pid))
                return False
            case ("waiting", clock_ns):
                self.clock_ns = clock_ns
            case ("done", Trial() as trial, lateness_ns, resting_bytes) if self.meter is not None:
                trial.health = self.meter.health(lateness_ns)
                trial.memory = self._memory.result(resting_bytes)
                self.trial = trial
        return True

    def _awaited(self, turn_s: float) -> tuple[str, float]:
        """What we wait for, and the share of the trace that has been played."""
        label, last_ns = self._setup.policy.label, self._setup.timetable.requests[-1].arrival_ns
        at_ns = self.clock_ns if self._setup.workers.cpu_clock else turn_s * NS_PER_S
        share = min(at_ns / max(last_ns, 1), 1) if self.meter else 0
        if (silent_s := self.pulse.silent_s) >= _NOTABLE_SILENCE_S:
            return f"no sign of life from {label} for {silent_s:.0f} s", share
        if self.meter is None:
            return f"loading the model for {label}", share
        if at_ns >= last_ns + NS_PER_S:
            return f"{label}, {(at_ns - last_ns) / NS_PER_S:,.0f} s after the last arrival", share
        return f"running {label}", share
