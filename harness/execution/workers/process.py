"""A worker process: one engine, one batch at a time. Its RSS is the model's."""

import gc
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from multiprocessing.connection import Connection

import numpy as np
import psutil

from harness.core.batch import Layout
from harness.core.errors import HarnessError
from harness.core.request import WORKER_RAISED
from harness.execution.workers import messages
from harness.execution.workers.messages import Ready, WorkerSetup
from harness.machine.child import serve_parent
from harness.model.batches import Pass
from harness.model.pooling import Row

LINGER_NS = 500_000
"""After a batch, stay awake this long for the next: waking an idle CPU can cost a third of it."""


class Worker:
    def __init__(self, setup: WorkerSetup, wants_pause: Callable[[], object]) -> None:
        self._setup, self._wants_pause = setup, wants_pause
        self._engine, self._model = setup.engine, setup.engine.model
        if setup.unscaled:
            self._model.leave_unscaled()
        self._paused: dict[int, Pass] = {}
        # With several threads the main one works or spins throughout, so its time is the batch's.
        by_cpu = setup.cpu_clock and self._model.manifest.inter_op_threads == 1
        self.clock_ns = time.thread_time_ns if by_cpu else time.monotonic_ns

    def warm_up(self) -> int:
        """Returns the RSS with the graphs loaded and unused."""
        warmups = [(rows, self._model.layout(asked)) for rows, asked in self._setup.warmups]
        stepped = Layout.packed() if self._setup.in_layers else None
        for _, layout in warmups:
            self._engine.load(layout, in_layers=layout == stepped)
        resting_bytes = psutil.Process().memory_info().rss
        for rows, layout in warmups:
            if rows and layout == stepped:
                self.steps(rows, 0, None, (), False)
            elif rows:
                self.whole(rows, layout)
        return int(resting_bytes)

    def whole(self, rows: list[bytes], layout: Layout) -> tuple[list[bytes], int]:
        ids = self._ids(rows)
        if self._setup.inject == "no-mask" and (width := layout.padded_width([*map(len, ids)])):
            padding = self._model.manifest.pad_id  # The engine will take it for text.
            ids = [np.pad(row, (0, width - len(row)), constant_values=padding) for row in ids]
        return [vector.tobytes() for vector in self._engine.encode(ids, layout)], 0

    def steps(
        self,
        rows: list[bytes],
        number: int,
        kept: list[int] | None,
        beside: tuple[int, ...],
        one_layer: bool,
    ) -> tuple[list[bytes], int]:
        """Layers until the end or a pause: the vectors, or else how many layers are done."""
        paused = self._paused
        if not rows and beside and self._setup.inject == "wrong-resume":
            paused[number], paused[beside[0]] = paused[beside[0]], paused[number]
        batch = self._engine.begin(self._ids(rows)) if rows else paused[number]
        self._paused = {other: paused[other] for other in beside if other in paused}
        if kept is not None:
            batch.keep(kept)
        while True:
            batch.step()
            if batch.done == batch.layers:
                return [vector.tobytes() for vector in batch.vectors()], 0
            if one_layer or self._wants_pause():
                self._paused[number] = batch
                return [], batch.done

    def _ids(self, rows: list[bytes]) -> list[Row]:
        return [np.frombuffer(row, np.int32)[: self._setup.cut_at] for row in rows]


def serve(connection: Connection) -> None:
    descriptor, poll = connection.fileno(), select.poll()
    poll.register(descriptor, select.POLLIN)
    # While a job runs, the only message that can come is a request to pause.
    has_message = partial(poll.poll, 0)
    try:
        worker = Worker(connection.recv(), has_message)
        resting_bytes = worker.warm_up()
    except Exception as error:
        connection.send(error if isinstance(error, HarnessError) else RuntimeError(repr(error)))
        return
    gc.freeze()
    connection.send(Ready(resting_bytes))

    layout_of, clock_ns = cache(Layout), worker.clock_ns
    while True:
        until_ns = time.monotonic_ns() + LINGER_NS
        while not has_message() and time.monotonic_ns() < until_ns:
            os.sched_yield()
        if (message := messages.receive(descriptor)) is None:
            continue  # A request to pause, which was met or came too late.
        rows, shape, steps, fault = message
        try:
            started_ns = clock_ns()
            found = worker.steps(rows, *steps) if steps else worker.whole(rows, layout_of(*shape))
            busy_ns = clock_ns() - started_ns
            if fault is not None:
                _strike(*fault)
        except Exception:
            # The runtime's message may quote a token ID, so it goes no further.
            messages.send(descriptor, (0, WORKER_RAISED, [], 0))
        else:
            messages.send(descriptor, (busy_ns, None, *found))


def _strike(kind: str, stall_ms: float | None) -> None:
    if kind == "raise":
        raise RuntimeError("a scheduled fault")
    if kind == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    threading.Event().wait(None if stall_ms is None else stall_ms / 1000)


if __name__ == "__main__":
    serve_parent(serve)
