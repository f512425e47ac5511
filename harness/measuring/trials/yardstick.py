"""A small fixed workload, whose CPU time says how fast the machine is just now.

It is shaped like an encoder's layer, so that it feels the same neighbours. It uses neither the
model nor ONNX Runtime, since a change to those is what it must not hide. Stored results rest on
it, so it can never change. Run as a module, this is its process.
"""

import os
import time
from collections.abc import Sequence
from itertools import cycle
from multiprocessing.connection import Connection

from harness.system.cpus import pin
from harness.system.errors import MachineError
from harness.system.processes import Child, serve_parent

_TOKENS, _HIDDEN, _INNER, _LAYERS = 96, 384, 1536, 8


class Yardstick:
    def __init__(self) -> None:
        self._child = Child(__name__)

    def __enter__(self) -> "Yardstick":
        return self

    def __exit__(self, *_error: object) -> None:
        self._child.kill()

    def times_ns(self, cpus: Sequence[int], steps: int = 1) -> list[int]:
        """So many steps on each of `cpus`; with none, wherever the system puts them."""
        try:
            self._child.connection.send((list(cpus), steps))
            return list(self._child.connection.recv())
        except (EOFError, OSError):
            raise MachineError(
                "the speed test's process ended, or was stopped. Check the free memory."
            ) from None


def _serve(parent: Connection) -> None:
    import numpy as np

    states = np.linspace(-1, 1, _TOKENS * _HIDDEN, dtype=np.float32).reshape(_TOKENS, _HIDDEN)
    shapes = ((_HIDDEN, _INNER), (_INNER, _HIDDEN))
    layers = cycle([[np.full(shape, 0.01, np.float32) for shape in shapes] for _ in range(_LAYERS)])
    inner, out = np.empty((_TOKENS, _INNER), np.float32), np.empty_like(states)

    def step_ns() -> int:
        started_ns = time.thread_time_ns()
        up, down = next(layers)
        np.matmul(np.tanh(np.matmul(states, up, out=inner), out=inner), down, out=out)
        return time.thread_time_ns() - started_ns

    for _ in range(_LAYERS):
        step_ns()
    while True:
        cpus, steps = parent.recv()
        times_ns = []
        for place in [[cpu] for cpu in cpus] or [[]]:
            pin(os.getpid(), place)
            times_ns += [step_ns() for _ in range(steps)]
        parent.send(times_ns)


if __name__ == "__main__":
    serve_parent(_serve)
