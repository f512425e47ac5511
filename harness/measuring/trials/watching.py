"""Trials on the model, each in a fresh process, and watched from this one.

Alone, a trial runs in real time. Interleaved, the one whose clock is furthest behind goes next, so
all meet the same requests on the same CPUs at nearly the same moment.
"""

import select
import time
from collections.abc import Sequence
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

SAMPLE_S = 0.001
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
    instance: bytes | None
    """The pickled policy, if it came as an object and not as a spec."""
    cost: Cost | None
    limits: Limits | None
    timetable: Timetable
    rows: list[bytes]
    conditions: Conditions
    workers: WorkerSetup
    vectors_fd: int
    """Where the vectors go, by request index."""


def replay(setup: TrialSetup, tick: Tick) -> Trial:
    """In real time, with the yardstick before and after it, on the CPUs that its workers had."""
    with ExitStack() as stack:
        yardstick = stack.enter_context(Yardstick())
        process = _TrialProcess(setup, stack, tick)
        process.watch()
        times_ns = yardstick.times_ns(process.workers_cpus(), _YARDSTICK_STEPS)
        process.meter = HealthMeter(psutil.Process(process.child.pid), process.memory.workers)
        process.go(None)
        assert process.trial is not None
        times_ns += yardstick.times_ns(process.workers_cpus(), _YARDSTICK_STEPS)
        process.trial.yardstick_ns = fmean(times_ns)
        return process.trial


def side_by_side(setups: Sequence[TrialSetup], tick: Tick) -> list[Trial]:
    """All at once, on any CPU, for trials whose times are not compared."""
    with ExitStack() as stack:
        processes = [_TrialProcess(setup, stack, tick) for setup in setups]
        for process in processes:
            process.watch()
            process.meter = HealthMeter(None, process.memory.workers)
            process.child.send(None)
        for process in processes:
            process.watch()
        return [process.trial for process in processes if process.trial]


def interleave(setups: Sequence[TrialSetup], tick: Tick) -> list[Trial]:
    with ExitStack() as stack:
        yardstick = stack.enter_context(Yardstick())
        processes = [_TrialProcess(setup, stack, tick) for setup in setups]
        for process in processes:
            process.watch()
        cpus = quietest_cpus(max(s.conditions.workers * s.conditions.threads for s in setups))
        for process, setup in zip(processes, setups, strict=True):
            process.meter = HealthMeter(None, process.memory.workers)
            process.go(cpus[: setup.conditions.workers * setup.conditions.threads])
        times_ns, due_s = yardstick.times_ns(cpus), 0.0
        while behind := sorted([p for p in processes if not p.trial], key=lambda p: p.clock_ns):
            process = behind[0]
            process.go(behind[:2][-1].clock_ns + LEAD_NS * (1 if behind[1:] else 4))
            if time.monotonic() >= due_s or process.trial:
                times_ns += yardstick.times_ns(cpus)
                due_s = time.monotonic() + _YARDSTICK_EVERY_S * max(len(cpus), 1)
            if process.trial:
                process.trial.yardstick_ns, process.trial.pinned_cpus = fmean(times_ns), cpus
        return [process.trial for process in processes if process.trial]


class _TrialProcess:
    def __init__(self, setup: TrialSetup, stack: ExitStack, tick: Tick) -> None:
        name = f"a trial of {setup.policy.spec}"
        self.child = stack.enter_context(closing(WatchedChild(_DRIVER, name, [setup.vectors_fd])))
        self.memory = MemorySampler()
        self.meter: HealthMeter | None = None
        self.trial: Trial | None = None
        self.clock_ns = 0
        self._setup, self._tick, self._ticked_s = setup, tick, time.monotonic()
        self.child.send(setup)

    def workers_cpus(self) -> list[int]:
        """Where they last ran, if the system says."""
        with suppress(psutil.Error, AttributeError):
            return sorted({worker.cpu_num() for worker in self.memory.workers})
        return []

    def go(self, message: object) -> None:
        self.child.send(message)
        self.watch()

    def watch(self) -> None:
        """Samples its workers' RSS until it next waits for us."""
        started_s = time.monotonic()
        while True:
            now_s = time.monotonic()
            if self.meter is not None:
                self.memory.sample(self.clock_ns / NS_PER_MS + (now_s - started_s) * 1000)
            if now_s - self._ticked_s >= _TICK_S:
                self._ticked_s = now_s
                self.child.check()
                self._tick(*self._awaited(now_s - started_s))
            wait_s = SAMPLE_S - (time.monotonic() - started_s) % SAMPLE_S if self.meter else _TICK_S
            if select.select([self.child.connection], [], [], wait_s)[0] and self._receive():
                return

    def _awaited(self, turn_s: float) -> tuple[str, float]:
        """What we wait for, and the share of the trace that has been played."""
        label, last_ns = self._setup.policy.label, self._setup.timetable.requests[-1].arrival_ns
        at_ns = self.clock_ns if self._setup.workers.cpu_clock else turn_s * NS_PER_S
        share = min(at_ns / max(last_ns, 1), 1) if self.meter else 0
        if (silent_s := self.child.pulse.silent_s) >= _NOTABLE_SILENCE_S:
            return f"no sign of life from {label} for {silent_s:.0f} s", share
        if self.meter is None:
            return f"loading the model for {label}", share
        if at_ns >= last_ns + NS_PER_S:
            return f"{label}, {(at_ns - last_ns) / NS_PER_S:,.0f} s after the last arrival", share
        return f"running {label}", share

    def _receive(self) -> bool:
        match self.child.receive():
            case ("worker", pid):
                with suppress(psutil.Error):
                    self.memory.workers.append(psutil.Process(pid))
                return False
            case ("waiting", clock_ns):
                self.clock_ns = clock_ns
            case ("done", Trial() as trial, lateness_ns, resting_bytes) if self.meter is not None:
                trial.health = self.meter.health(lateness_ns)
                trial.memory = self.memory.result(resting_bytes)
                self.trial = trial
        return True
