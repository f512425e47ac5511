"""A worker process: one encoder, one batch at a time. Its RSS is the model's."""

import gc
import os
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import numpy as np
import psutil

from harness.core.batch import Layout
from harness.core.errors import HarnessError
from harness.core.request import WORKER_RAISED
from harness.drivers.child import join_parent
from harness.drivers.worker_setup import Ready, WorkerSetup
from harness.model.encoder import Encoder, graph_for
from harness.records.plan import Fault


def serve(connection: Connection) -> None:
    setup: WorkerSetup = connection.recv()
    encoder = Encoder(setup.manifest, setup.files, setup.threads)

    def encode(rows: list[bytes], layout: Layout) -> tuple[int, list[bytes]]:
        ids = [np.frombuffer(row, np.int32)[: setup.cut_at] for row in rows]
        started_ns = time.monotonic_ns()
        vectors = encoder.encode(ids, layout, masked=setup.masked)
        return time.monotonic_ns() - started_ns, [vector.tobytes() for vector in vectors]

    try:
        for _, layout in setup.warmups:
            encoder.load(graph_for(setup.manifest, layout))
        resting_bytes = psutil.Process().memory_info().rss
        for rows, layout in setup.warmups:
            if rows:
                encode(rows, layout)
    except Exception as error:
        connection.send(error if isinstance(error, HarnessError) else RuntimeError(repr(error)))
        return
    gc.freeze()
    connection.send(Ready(resting_bytes))

    while True:
        rows, kind, width, fault = connection.recv()
        try:
            busy_ns, vectors = encode(rows, Layout(kind, width))
            if fault is not None:
                _strike(fault)
        except Exception:
            # The runtime's message may quote a token ID, so it goes no further.
            connection.send((0, WORKER_RAISED, ()))
        else:
            connection.send((busy_ns, None, vectors))


def _strike(fault: Fault) -> None:
    if fault.kind == "raise":
        raise RuntimeError("a scheduled fault")
    if fault.kind == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    threading.Event().wait(None if fault.stall_ms is None else fault.stall_ms / 1000)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(join_parent())
