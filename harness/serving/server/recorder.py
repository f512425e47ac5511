"""What a server writes down about its calls: the access log and a trace. Never their text."""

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

from harness.scheduling.request import NS_PER_MS, Arrival
from harness.system.errors import InputError
from harness.traces.trace import FORMAT, MAX_REQUESTS, trace_line

STANDARD_OUTPUT = Path("-")
_META = {"format": FORMAT, "origin": {"recorded": "serve"}}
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
        """Write the entry as JSON. Its keys are names that `trace import` knows."""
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
    """Appends a JSON line for each call, opening the file anew so that it can be rotated.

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
        if self._writer.is_alive():
            self._warn(f"Warning: {self._path} is missing its last calls: writing is too slow.")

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
            _write_whole(file, line)


def _write_whole(file: FileIO, lines: bytes) -> None:
    """Write all the lines, or raise OSError and leave no part of them."""
    if (written := file.write(lines)) < len(lines):
        with suppress(OSError):
            file.truncate(file.tell() - written)
        raise OSError("the disk is full")


class Recorder:
    """Writes the offered texts' lengths in whole lines, so the file is a trace after any kill."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self._path, self._warn = path, warn
        self._first_ns = self._requests = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("wb", buffering=0)

    def add(
        self, lengths: list[int], class_name: str | None = None, deadline_ms: float | None = None
    ) -> None:
        """Record one call."""
        if self._file.closed:
            return
        if self._requests + len(lengths) > MAX_REQUESTS:
            self._give_up(f"a trace holds at most {MAX_REQUESTS:,} requests")
            return
        now_ns = time.monotonic_ns()
        self._first_ns = self._first_ns or now_ns
        deadline_ns = None if deadline_ms is None else round(deadline_ms * NS_PER_MS)
        call = f"call {self._requests + 1}" if len(lengths) > 1 else None
        arrival_ns, lines = now_ns - self._first_ns, []
        for number, length in enumerate(lengths, self._requests + 1):
            row = Arrival(str(number), arrival_ns, None, length, class_name, deadline_ns, call=call)
            lines.append(trace_line(row, _META if number == 1 else None))
        try:
            _write_whole(self._file, b"".join(lines))
        except OSError as error:
            self._give_up(error.strerror or str(error))
        else:
            self._requests += len(lengths)

    def close(self) -> None:
        self._file.close()

    def _give_up(self, cause: str) -> None:
        self.close()
        self._warn(f"Recording to {self._path} has stopped: {cause}. Serving goes on.")
