"""Whether workers fit in the memory that this process is allowed."""

from collections.abc import Sequence

import psutil

from harness.core.errors import InputError
from harness.execution.workers.messages import WorkerSetup
from harness.execution.workers.pool import ProcessWorkers
from harness.machine.cpus import free_memory_bytes

USABLE_MEMORY = 0.8
"""The rest is for larger batches, and for the workers that are loading."""


def check_room(groups: Sequence[tuple[WorkerSetup, int]]) -> None:
    """For so many workers of each setup, all at once. In doubt, one of each is tried out."""
    usable, most = USABLE_MEMORY * free_memory_bytes(), max(count for _, count in groups)
    if most == 1 or groups[0][0].on_thread:
        return
    known = not any(setup.engine.foreign for setup, _ in groups)
    if known and sum(s.engine.most_worker_bytes * n for s, n in groups) <= usable:
        return
    needed = sum(_measured_bytes(setup) * count for setup, count in groups)
    if needed > usable:
        turns = " With --no-interleave, one contender's are loaded at a time." * (len(groups) > 1)
        raise InputError(
            f"--workers {most} needs about {needed / 2**30:,.1f} GB of memory, and "
            f"{usable / 2**30:,.1f} GB can be used here. "
            f"Give at most {max(int(most * usable / needed), 1)}.{turns}"
        )


def _measured_bytes(setup: WorkerSetup) -> int:
    with ProcessWorkers(setup, 1, 0, lambda _request: b"") as pool:
        return int(psutil.Process(pool.pids()[0]).memory_info().rss)
