"""A trace of what a server is offered: times, lengths, calls and classes, never text."""

import time
from collections.abc import Callable
from pathlib import Path

from harness.core.errors import InputError
from harness.core.request import NS_PER_MS
from harness.live.server.access_log import write_whole
from harness.workloads.trace import FORMAT, MAX_REQUESTS, Arrival
from harness.workloads.writing import trace_line


class Recorder:
    """Writes whole lines at once, so that the file is a trace at any moment, even after a kill."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self._path, self._warn = path, warn
        self._first_ns = self._requests = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("wb", buffering=0)

    def add(
        self, lengths: list[int], class_name: str | None = None, deadline_ms: float | None = None
    ) -> None:
        """One call."""
        if self._file.closed:
            return
        if self._requests + len(lengths) > MAX_REQUESTS:
            self._give_up(f"a trace holds at most {MAX_REQUESTS:,} requests")
            return
        now_ns = time.monotonic_ns()
        self._first_ns = self._first_ns or now_ns
        deadline_ns = None if deadline_ms is None else round(deadline_ms * NS_PER_MS)
        call = f"call {self._requests + 1}" if len(lengths) > 1 else None
        lines = b"".join(
            trace_line(
                Arrival(
                    str(number),
                    now_ns - self._first_ns,
                    None,
                    length,
                    class_name,
                    deadline_ns,
                    call=call,
                ),
                {"format": FORMAT, "origin": {"recorded": "serve"}} if number == 1 else None,
            )
            for number, length in enumerate(lengths, self._requests + 1)
        )
        try:
            write_whole(self._file, lines)
        except OSError as error:
            self._give_up(error.strerror or str(error))
        else:
            self._requests += len(lengths)

    def close(self) -> None:
        self._file.close()

    def _give_up(self, cause: str) -> None:
        self.close()
        self._warn(f"Recording to {self._path} has stopped: {cause}. Serving goes on.")


def check_destination(path: Path, force: bool) -> None:
    if path.is_dir() or path.suffix != ".jsonl":
        raise InputError(f"--record {path}: a recording is JSON Lines. Name a .jsonl file.")
    if path.exists() and not force:
        raise InputError(f"--record {path} exists. Name another file, or add --force.")
