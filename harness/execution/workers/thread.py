"""A worker on a thread of the caller's process, for an engine that is loaded there already."""

import os
import threading
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from harness.execution.workers.messages import WorkerSetup


class ThreadChild:
    """To a pool, it is a child process. But a stalled one can only be left behind."""

    def __init__(self, setup: WorkerSetup) -> None:
        self.connection, theirs = Pipe()
        self.pid = os.getpid()
        threading.Thread(target=_serve, args=(theirs, setup), name="engine", daemon=True).start()

    def kill(self) -> None:
        self.connection.close()


def _serve(connection: Connection, setup: WorkerSetup) -> None:
    from harness.execution.workers.process import serve  # With NumPy, which no driver needs.

    with connection, suppress(EOFError, OSError):
        serve(connection, setup)
