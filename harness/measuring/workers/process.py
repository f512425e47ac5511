"""A worker process: one engine, one batch at a time. Its RSS is the model's."""

import gc
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil

from harness.measuring.workers import messages
from harness.measuring.workers.cpu_usage import Meter, fault_of
from harness.measuring.workers.messages import Ready, Sealed, Warming, WorkerSetup
from harness.model.batches import Pass
from harness.scheduling.batch import Layout
from harness.scheduling.request import WORKER_RAISED
from harness.system.errors import HarnessError, NotVectors
from harness.system.processes import serve_parent

LINGER_NS = 500_000
"""After a batch, stay awake this long for the next: waking an idle CPU can cost a third of it."""


class Worker:
    def __init__(self, setup: WorkerSetup, wants_pause: Callable[[], object]) -> None:
        self._setup, self._wants_pause = setup, wants_pause
        self._engine = setup.engine.open() if isinstance(setup.engine, Sealed) else setup.engine
        self._model = self._engine.model
        if setup.unscaled and self._engine.applies_manifest:
            self._model.leave_unscaled()
        self._paused: dict[int, Pass] = {}
        # With several threads the main one works or spins throughout, so its time is the batch's.
        by_cpu = setup.cpu_clock and self._model.manifest.inter_op_threads == 1
        self.clock_ns = time.thread_time_ns if by_cpu else time.monotonic_ns

    def warm_up(self, on_call: Callable[[], object] = lambda: None) -> Ready:
        warmups = [(rows, self._model.layout(asked)) for rows, asked in self._setup.warmups]
        stepped = Layout.packed() if self._setup.in_layers else None
        for _, layout in warmups:
            self._engine.load(layout, in_layers=layout == stepped)
        resting_bytes = psutil.Process().memory_info().rss
        vectors: list[bytes] = []
        for rows, layout in [shape for shape in warmups if shape[0]]:
            on_call()
            steps = layout == stepped
            vectors, _ = self.steps(rows, 0, None, (), False) if steps else self.whole(rows, layout)
        return Ready(int(resting_bytes), len(vectors[0]) // 4 if vectors else None)

    def whole(self, rows: list[bytes], layout: Layout) -> tuple[list[bytes], int]:
        ids = self._inputs(rows)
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
        one_step: bool,
    ) -> tuple[list[bytes], float]:
        """Run steps until the end or a pause. Return the vectors, or else the layers done."""
        paused = self._paused
        if not rows and beside and self._setup.inject == "wrong-resume":
            paused[number], paused[beside[0]] = paused[beside[0]], paused[number]
        batch = self._engine.begin(self._inputs(rows)) if rows else paused[number]
        self._paused = {other: paused[other] for other in beside if other in paused}
        if kept is not None:
            batch.keep(kept)
        while True:
            batch.step()
            if batch.done == batch.layers:
                return [vector.tobytes() for vector in batch.vectors()], 0
            if one_step or self._wants_pause():
                self._paused[number] = batch
                return [], batch.done

    def _inputs(self, rows: list[bytes]) -> list[Any]:
        return [self._engine.input(row[: self._setup.cut_at]) for row in rows]


def serve(connection: Connection, setup: WorkerSetup | None = None) -> None:
    """Warm up, and then run each job that comes. A process reads its setup from the connection."""
    descriptor, poll = connection.fileno(), select.poll()
    poll.register(descriptor, select.POLLIN)
    # While a job runs, the only message that can come is a request to pause.
    has_message = partial(poll.poll, 0)
    try:
        setup = setup or connection.recv()
        worker, foreign = Worker(setup, has_message), setup.engine.foreign
        ready = worker.warm_up(lambda: connection.send(Warming()) if foreign else None)
    except BaseException as error:
        worded = isinstance(error, HarnessError) and not isinstance(error, NotVectors)
        connection.send(error if worded else fault_of(error))
        return
    if not setup.on_thread:
        gc.freeze()
    meter = Meter(setup.engine.threads) if setup.metered and not setup.on_thread else None
    connection.send(ready)

    layout_of, clock_ns, metering = (
        cache(Layout),
        worker.clock_ns,
        meter.call if meter else nullcontext,
    )
    linger_ns = 0 if setup.on_thread else LINGER_NS  # A thread would hold up its callers.
    while True:
        until_ns = time.monotonic_ns() + linger_ns
        while not has_message() and time.monotonic_ns() < until_ns:
            os.sched_yield()
        if (message := messages.receive(descriptor)) is None:
            continue  # A request to pause, which was met or came too late.
        rows, shape, steps, fault = message
        try:
            with metering():
                started_ns = clock_ns()
                found = (
                    worker.steps(rows, *steps) if steps else worker.whole(rows, layout_of(*shape))
                )
                busy_ns = clock_ns() - started_ns
            if fault is not None:
                _strike(*fault)
        except BaseException as error:
            messages.send(descriptor, (0, WORKER_RAISED, [], 0, tuple(fault_of(error))))
        else:
            messages.send(descriptor, (busy_ns, None, *found, meter and tuple(meter.conduct())))


def _strike(kind: str, stall_ms: float | None) -> None:
    if kind == "raise":
        raise RuntimeError("a scheduled fault")
    if kind == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    threading.Event().wait(None if stall_ms is None else stall_ms / 1000)


if __name__ == "__main__":
    serve_parent(serve)
