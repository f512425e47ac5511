"""Jobs and vectors between a pool and its own worker, one message at a time.

The encoder leaves the caches cold, so each line of Python between two batches is dear. A
`Connection` and pickle run many more than this does.
"""

import marshal
import os
import pickle
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from harness.scheduling.batch import Layout
from harness.scheduling.trial import Injection

if TYPE_CHECKING:
    from harness.model.engines.engine import Engine

_HEADER = 4
FRAME = struct.Struct("<qq")
"""Comes before each vector in a trial's file: its request's index, and its size."""


def send(descriptor: int, message: tuple[Any, ...] | None) -> None:
    body = marshal.dumps(message)
    data = len(body).to_bytes(_HEADER) + body
    sent = os.write(descriptor, data)
    while sent < len(data):
        sent += os.write(descriptor, memoryview(data)[sent:])


def receive(descriptor: int) -> Any:
    """Read one message and no further, since a request to pause may follow a job at once."""
    return marshal.loads(_read(descriptor, int.from_bytes(_read(descriptor, _HEADER))))


def _read(descriptor: int, size: int) -> bytes:
    parts = []
    while size:
        parts.append(os.read(descriptor, size))
        if not parts[-1]:
            raise EOFError
        size -= len(parts[-1])
    return b"".join(parts)


Shape = tuple[list[bytes], Layout]
"""An engine's rows, and their layout."""
CALL_TIMEOUT_MS = 120_000
"""For a command that has no --batch-timeout-ms."""


class Sealed:
    """A pickled engine, which a driver can pass on without importing its libraries."""

    def __init__(self, engine: "Engine[Any]") -> None:
        self.name, self.threads, self.foreign = engine.name, engine.threads, engine.foreign
        self.most_worker_bytes, self._pickle = engine.most_worker_bytes, pickle.dumps(engine)

    def open(self) -> "Engine[Any]":
        engine: Engine[Any] = pickle.loads(self._pickle)
        return engine


@dataclass(frozen=True)
class WorkerSetup:
    engine: "Engine[Any] | Sealed"
    warmups: list[Shape]
    """Run before the worker counts as ready. They say which layouts to load, even with no rows."""
    in_layers: bool = False
    """Packed batches run a layer at a time."""
    cpu_clock: bool = False
    """Time the encoder by the CPU time that it gets, and not by the wall."""
    inject: Injection | None = None
    cut_at: int | None = None
    """With `inject`, the bytes of each row that the engine gets."""
    unscaled: bool = False
    """Leave normalising and `truncate_dim` to the receiver, since each live call may choose."""
    on_thread: bool = False
    """A worker is a thread of this process."""
    timeout_ms: float = CALL_TIMEOUT_MS
    """This and the rest are for a foreign engine. It bounds a call of the warm-up, or a silence."""
    strict: bool = False
    """A failed batch is an error, and not just its requests' outcome."""
    metered: bool = False
    """Each reply says how the engine has behaved."""


class Warming:
    """The message that a foreign engine is loaded, and that a call of its warm-up begins."""


@dataclass(frozen=True)
class Ready:
    resting_bytes: int
    dimensions: int | None
    """Of the warm-up's vectors."""
