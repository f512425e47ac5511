"""Where output goes: the report to standard output, progress and remarks to standard error."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Annotated, TextIO

import typer
from rich.console import Console

from harness.report.text import make_console, say

Json = Annotated[
    bool, typer.Option("--json", help="Print one JSON document, and all else to standard error.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace what --out names.")]


@dataclass(frozen=True)
class Output:
    console: Console
    """For people. With --json it writes to standard error."""
    _json_stream: TextIO | None

    def document(self, make: Callable[[], object]) -> None:
        """Print the JSON document, if one was asked for."""
        if self._json_stream is not None:
            import msgspec

            # msgspec turns infinity and NaN into null, which is what JSON can hold.
            plain = json.loads(msgspec.json.encode(make()))
            print(json.dumps(plain, indent=1), file=self._json_stream)


@contextmanager
def output(as_json: bool) -> Iterator[Output]:
    """Under --json, even a `print` in a user's policy is kept off standard output."""
    stdout = sys.stdout
    with redirect_stdout(sys.stderr if as_json else stdout):
        yield Output(make_console(), stdout if as_json else None)


def remark(sentence: str) -> None:
    say(make_console(stderr=True), sentence, "dim")


@contextmanager
def progress(title: str) -> Iterator[Callable[[float, float | None], None]]:
    """A bar on standard error, moved by calls of `(done, total)`; in a log, a line now and then.

    It has no thread of its own, so it never competes with a measurement.
    """
    import time

    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    console = make_console(stderr=True)
    interval_s = 0.1 if console.is_terminal else 5.0
    shown_at = time.monotonic()
    columns = (title, BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
    task = bar.add_task(title, total=None)

    def update(done: float, total: float | None) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at < interval_s:
            return
        shown_at = time.monotonic()
        bar.update(task, completed=done, total=total)
        if console.is_terminal:
            bar.start()  # Not before, so that remarks and downloads have the screen until now.
            bar.refresh()
        else:
            left_s = bar.tasks[0].time_remaining
            left = f", about {left_s:,.0f} s left" if left_s else ""
            remark(f"{title}: {done / total:.0%}{left}" if total else f"{title}: {done:,.0f}")

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
