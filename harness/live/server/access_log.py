"""A JSON line for each call: who called, what became of it, and its lengths. Never its text."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path
from queue import Full, Queue

import msgspec

from harness.core.errors import InputError

STANDARD_OUTPUT = Path("-")
_LINES_KEPT = 10_000
_LAST_LINES_S = 1
DISCONNECTED = 499
"""The status that nginx logs for a client that left before its answer."""


@dataclass(slots=True)
class LogEntry:
    """What is known of an HTTP request so far."""

    client: str | None
    route: str | None
    """As the server spells it. The path that a client sent could hold anything."""
    status: int = DISCONNECTED
    code: str = "disconnected"
    class_name: str | None = None
    deadline_ms: float | None = None
    lengths: list[int] | None = None
    _started_s: float = field(default_factory=time.monotonic)

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_s

    def line(self) -> bytes:
        """The keys are names that `trace import` knows."""
        elapsed_s = self.elapsed_s
        start = datetime.fromtimestamp(time.time() - elapsed_s, UTC)
        duration_ms = round(elapsed_s * 1000, 3)
        fields = {
            "start_time": start.isoformat(timespec="microseconds"),
            "client": self.client,
            "route": self.route,
            "status": self.status,
            "code": self.code,
            "duration_ms": duration_ms,
            "tokens": self.lengths,
            "class": self.class_name,
            "deadline_ms": self.deadline_ms,
            "cancel_ms": duration_ms if self.status == DISCONNECTED else None,
        }
        return msgspec.json.encode(fields) + b"\n"


class AccessLog:
    """The file is opened for each line, so that it can be rotated at any time.

    A thread does the writing, so that a slow disk or a stalled reader cannot stop the server.
    """

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self._path, self._warn, self._failing = path, warn, False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._append(b"")
        except OSError as error:
            raise InputError(
                f"--access-log {path} cannot be written: {error.strerror}. Name another file."
            ) from None
        self._lines: Queue[bytes | None] = Queue(_LINES_KEPT)
        self._writer = threading.Thread(target=self._write, name="access-log", daemon=True)
        self._writer.start()

    def add(self, entry: LogEntry) -> None:
        try:
            self._lines.put_nowait(entry.line())
        except Full:
            self._missing("it is written more slowly than calls come")

    def close(self) -> None:
        with suppress(Full):
            self._lines.put_nowait(None)
        self._writer.join(_LAST_LINES_S)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            try:
                self._append(line)
            except OSError as error:
                self._missing(error.strerror or str(error))
            else:
                self._failing = self._failing and not self._lines.empty()

    def _missing(self, cause: str) -> None:
        if not self._failing:
            self._warn(f"Warning: {self._path} is missing calls: {cause}. Serving goes on.")
        self._failing = True

    def _append(self, line: bytes) -> None:
        if self._path == STANDARD_OUTPUT:
            os.write(1, line)
            return
        with self._path.open("ab", buffering=0) as file:
            write_whole(file, line)


def write_whole(file: FileIO, lines: bytes) -> None:
    """Raises OSError rather than leave a part of them."""
    if (written := file.write(lines)) < len(lines):
        with suppress(OSError):
            file.truncate(file.tell() - written)
        raise OSError("the disk is full")
