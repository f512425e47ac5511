"""An engine called outside any loop: for reference vectors, retrieval and `embed`."""

import threading
import weakref
from dataclasses import replace
from typing import Any

import numpy as np
import psutil

from harness.measuring.workers.cpu_usage import CpuUsage
from harness.measuring.workers.messages import CALL_TIMEOUT_MS, WorkerSetup
from harness.measuring.workers.pool import ProcessWorkers
from harness.model.engines.engine import Engine
from harness.model.pooling import Floats
from harness.scheduling.batch import Job, Layout
from harness.scheduling.request import Request


class Direct:
    """Calls an engine: a built-in one in this process, and a foreign one in a worker."""

    def __init__(
        self, engine: Engine[Any], timeout_ms: float = CALL_TIMEOUT_MS, on_thread: bool = False
    ) -> None:
        self.engine = engine
        self._setup = WorkerSetup(
            engine, [], timeout_ms=timeout_ms, on_thread=on_thread, strict=True, metered=True
        )
        self._pool: ProcessWorkers | None = None
        self._rows: list[bytes] = []
        self._lock = threading.Lock()

    def load(self, layout: Layout) -> None:
        self.engine.prepare(layout)
        if not self.engine.foreign:
            self.engine.load(layout)

    def encode(self, rows: list[bytes], layout: Layout) -> Floats:
        if not self.engine.foreign:
            return self.engine.encode([*map(self.engine.input, rows)], layout)
        with self._lock:
            self._rows[:] = rows
            pool = self._pool or self._start(layout)
            try:
                job = Job(tuple(Request("", 0, 0, index=at) for at in range(len(rows))), layout)
                while not pool.free:  # It died while idle, and is being replaced.
                    pool.wait(None)
                pool.start(job, pool.now_ns())
                while not (ended := pool.wait(None)[1]):
                    pass
            except BaseException:
                if not pool.free:  # A worker whose engine only raised can go on.
                    self.close()
                raise
        return np.array([np.frombuffer(vector, np.float32) for vector in ended[0].vectors])

    @property
    def conduct(self) -> CpuUsage:
        """How the engine has used the CPU in the calls so far."""
        return self._pool.conduct if self._pool else CpuUsage()

    @property
    def worker_bytes(self) -> int:
        """About the most that a worker needs."""
        if self._pool:
            return int(1.5 * psutil.Process(self._pool.pids()[0]).memory_info().rss)
        return self.engine.most_worker_bytes

    def close(self) -> None:
        if pool := self._pool:
            self._pool = None
            pool.close()

    def _start(self, layout: Layout) -> ProcessWorkers:
        rows = self._rows  # Through `self`, the pool would keep this alive.
        setup = replace(self._setup, warmups=[(rows[:1], layout)])
        self._pool = ProcessWorkers(setup, 1, setup.timeout_ms, lambda request: rows[request.index])
        weakref.finalize(self, self._pool.close)
        return self._pool
