"""Watching a trial from outside: the workers' memory, and what else the machine was doing."""

import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from harness.scheduling.request import NS_PER_MS
from harness.scheduling.trial import Health, Memory
from harness.system.cpus import allowed_cpus, available_cpus, by_cpu, ran_and_waited_ns, throttled_s
from harness.system.percentiles import spread

MB = 2**20
_POINTS_KEPT = 400
_SHORTEST_WINDOW_S = 0.5
"""The kernel counts CPU time in ticks of 10 ms, which say little about a shorter trial."""


class MemorySampler:
    """Keeps the largest sample of each interval, and widens the intervals as a trial goes on."""

    def __init__(self) -> None:
        self.workers: list[psutil.Process] = []
        self._samples = 0
        self._interval_ms = 1.0
        self._peaks: dict[int, int] = {}

    def sample(self, at_ms: float) -> None:
        rss = 0
        for worker in list(self.workers):
            try:
                rss += worker.memory_info().rss
            except psutil.Error:
                self.workers.remove(worker)
        self._samples += 1
        slot = int(at_ms / self._interval_ms)
        self._peaks[slot] = max(rss, self._peaks.get(slot, 0))
        if len(self._peaks) > _POINTS_KEPT:
            self._interval_ms *= 2
            peaks, self._peaks = self._peaks, {}
            for slot, rss in peaks.items():
                self._peaks[slot // 2] = max(rss, self._peaks.get(slot // 2, 0))

    def result(self, resting_bytes: int) -> Memory:
        return Memory(
            resting_mb=round(resting_bytes / MB, 1),
            peak_mb=round(max(self._peaks.values(), default=resting_bytes) / MB, 1),
            samples=self._samples,
            time_ms=[(slot + 1) * self._interval_ms for slot in sorted(self._peaks)],
            rss_mb=[round(self._peaks[slot] / MB, 1) for slot in sorted(self._peaks)],
        )


class HealthMeter:
    """From its creation to `health`. `ours` is the trial's process, if it is the only one."""

    def __init__(self, ours: psutil.Process | None, workers: Sequence[psutil.Process] = ()) -> None:
        self._ours = ours
        self._workers = {worker.pid: ran_and_waited_ns(worker.pid) for worker in workers}
        self._started_s = time.monotonic()
        self._counted = True
        self._before = self._counters()

    def health(self, lateness_ns: Sequence[int]) -> Health:
        window_s = time.monotonic() - self._started_s
        idle_s, stolen_s, held_s, ours_s = (
            after - before for after, before in zip(self._counters(), self._before, strict=True)
        )
        cpus = len(allowed_cpus())
        telling = window_s >= _SHORTEST_WINDOW_S and self._counted
        # macOS gives no time for a child that has ended, so its work would look like a stranger's.
        lost = psutil.MACOS and not all(map(psutil.pid_exists, self._workers))
        others = max(0.0, cpus - (idle_s + stolen_s + ours_s) / window_s)
        late = spread(late_ns / NS_PER_MS for late_ns in lateness_ns)
        return Health(
            lateness_p50_ms=late.p50 or 0.0,
            lateness_p95_ms=late.p95 or 0.0,
            lateness_max_ms=late.max or 0.0,
            cpus=available_cpus(),
            allowed_cpus=cpus,
            other_cpus=others if telling and self._ours and not lost else None,
            stolen_share=stolen_s / (window_s * cpus) if telling else 0.0,
            throttled_share=held_s / window_s,
            waited_share=self._waited_share(),
        )

    def _waited_share(self) -> float | None:
        ran_ns = waited_ns = 0
        for pid, before in self._workers.items():
            if before and (after := ran_and_waited_ns(pid)):
                ran_ns, waited_ns = ran_ns + after[0] - before[0], waited_ns + after[1] - before[1]
        return waited_ns / (ran_ns + waited_ns) if ran_ns else None

    def _counters(self) -> tuple[float, float, float, float]:
        # Idle time is exact on a tickless kernel, while busy time is only sampled.
        every = by_cpu(psutil.cpu_times(percpu=True))
        allowed = [every[cpu] for cpu in allowed_cpus() if cpu in every]
        # Some sandboxes report no times at all, and some leave CPUs out.
        self._counted &= len(allowed) == len(allowed_cpus()) and any(map(any, allowed))
        idle_s = sum(times.idle + getattr(times, "iowait", 0) for times in allowed)
        stolen_s = sum(getattr(times, "steal", 0) for times in allowed)
        ours_s = 0.0
        if self._ours is not None:
            with suppress(psutil.Error):
                for process in {psutil.Process(), self._ours, *self._ours.children()}:
                    ours_s += sum(process.cpu_times()[:4])  # with the workers that it has buried
        return idle_s, stolen_s, throttled_s(), ours_s
