"""The CPUs and memory that a process really gets: `os.cpu_count()` ignores affinity and quotas."""

import os
import platform
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
STAT = Path("/proc/stat")
TOPOLOGY = Path("/sys/devices/system/cpu")
T = TypeVar("T")


@dataclass(frozen=True)
class Cpus:
    """The logical CPUs, cores and CPU time that some processes share."""

    count: int
    cores: int
    time: float
    """`count`, or less under a quota."""


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def available_cpus() -> float:
    """Count the usable CPUs: the affinity, capped by the tightest quota. It can be a fraction."""
    limits = [float(len(allowed_cpus()))]
    for group in _groups():
        words = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():
            limits.append(int(words[0]) / int(words[1]))
    return min(limits)


def by_cpu(listed: Sequence[T]) -> dict[int, T]:
    """Key one of psutil's lists by CPU number. It lists by position, and numbers may have gaps."""
    numbers = [int(word[3:]) for word in _words(STAT) if re.fullmatch(r"cpu\d+", word)]
    return dict(zip(numbers or range(len(listed)), listed, strict=False))


def quietest_cpus(count: int) -> list[int]:
    """Choose idle CPUs, distinct cores first. Empty where nothing can be pinned, as on macOS."""
    if not hasattr(os, "sched_setaffinity"):
        return []
    busy = by_cpu(psutil.cpu_percent(0.05, percpu=True))
    cores = cores_of(allowed_cpus())
    quiet = [sorted(core, key=lambda cpu: busy.get(cpu, 0) > 50) for core in cores]
    # A busy hyperthread takes from its whole core, so an idle core comes before its idle half.
    ranked = sorted(
        (busy.get(cpu, 0) > 50, place, busy.get(core[-1], 0) > 50, cpu)
        for core in quiet
        for place, cpu in enumerate(core)
    )
    return sorted(cpu for *_, cpu in ranked[:count])


def cores_of(cpus: Sequence[int]) -> list[list[int]]:
    """These CPUs, with the hyperthreads of one core together."""
    cores: dict[str, list[int]] = {}
    for cpu in cpus:
        siblings = _words(TOPOLOGY / f"cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings[0] if siblings else str(cpu), []).append(cpu)
    return list(cores.values())


def measured_cpus(cpus: Sequence[int] = ()) -> Cpus:
    """Describe these CPUs, or else all that are allowed."""
    cpus = cpus or allowed_cpus()
    return Cpus(len(cpus), len(cores_of(cpus)), min(len(cpus), available_cpus()))


def split_cpus(wanted: int) -> tuple[list[int], list[int]]:
    """Divide the CPUs between a server, whose workers want so many, and its client.

    The first CPU to spare is the client's, and the second the server's front process's. With none,
    both get all.
    """
    if available_cpus() < wanted + 1 or not (chosen := quietest_cpus(wanted + 2)):
        return allowed_cpus(), allowed_cpus()
    client = min(reversed(cores_of(chosen)), key=len)[-1]
    return [cpu for cpu in chosen if cpu != client], [client]


@contextmanager
def confined(cpus: Sequence[int]) -> Iterator[None]:
    """Pin this thread, and those that it starts meanwhile, to these CPUs for the block."""
    before = allowed_cpus()
    if can := cpus and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        if can:
            os.sched_setaffinity(0, before)


def cpu_time_ns(pid: int) -> int:
    """Read the CPU time of all of a process's threads. psutil would count in ticks of 10 ms."""
    if sys.platform == "linux":
        with suppress(OSError):
            return time.clock_gettime_ns(~pid << 3 | 2)  # The ID that clock_getcpuclockid gives.
    return round(float(sum(psutil.Process(pid).cpu_times()[:2])) * 1e9)


def is_working(pid: int) -> bool:
    """Whether one of its threads has a CPU, or waits for one or for the disk."""
    with suppress(psutil.Error):
        threads = [each.id for each in psutil.Process(pid).threads()] if psutil.LINUX else [pid]
        states = {psutil.Process(thread).status() for thread in threads}
        return bool(states & {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP})
    return False


def pin(pid: int, cpus: Sequence[int]) -> None:
    """Pin a process, and all its threads, to these CPUs."""
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir() if cpus else ():
            os.sched_setaffinity(int(task.name), cpus)


def ran_and_waited_ns(pid: int) -> tuple[int, int] | None:
    """How long its main thread has had a CPU, and waited for one. Only Linux says."""
    try:
        descriptor = os.open(f"/proc/{pid}/schedstat", os.O_RDONLY)
        try:
            ran, waited, _ = os.read(descriptor, 128).split()
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return None
    return int(ran), int(waited)


def free_memory_bytes() -> int:
    """What the system has available, capped by what the tightest cgroup has left."""
    limits = [int(psutil.virtual_memory().available)]
    for group in _groups("memory"):
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        # Above memory.high a process is throttled. Version 1 tells of ancestors that are hidden.
        caps = [stat.get("hierarchical_memory_limit", "")]
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            caps += _words(group / name)
        # Unlike the rest of the page cache, shared memory cannot be dropped to make room.
        kinds = ("anon", "shmem") if "anon" in stat else ("total_rss", "total_shmem")
        used = sum(int(stat.get(kind, 0)) for kind in kinds)
        limits += [max(int(cap) - used, 0) for cap in caps if cap.isdigit()]
    return min(limits)


def throttled_s() -> float:
    """How long a quota has held this process's group back, in all."""
    seconds = [0.0]
    for group in _groups():
        words = _words(group / "cpu.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        seconds.append(int(stat.get("throttled_usec", 0)) / 1e6)
        seconds.append(int(stat.get("throttled_time", 0)) / 1e9)
    return max(seconds)


def cpu_name() -> str:
    """Name the CPU, with its family and model: a virtual machine may name several alike."""
    info = cpu_info()
    name = info.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in info:
        return f"{name} (family {info['cpu family']}, model {info.get('model')})"
    return f"{name} (part {info['CPU part']})" if "CPU part" in info else name


def cpu_info() -> dict[str, str]:
    try:
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return {}
    pairs = (line.partition(":") for line in first.split("\n"))
    return {key.strip(): value.strip() for key, _, value in pairs}


def _groups(controller: str = "cpu") -> list[Path]:
    """This process's cgroup and its ancestors, in version 2 or 1."""
    groups = []
    for line in _words(MEMBERSHIP):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            groups += [root / part for part in (own, *own.parents)]
    return groups


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
