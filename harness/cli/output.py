"""Where output goes: the report to standard output, progress and remarks to standard error."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, TextIO

import typer
from rich.console import Console

from harness.report.text import make_console, printable, say
from harness.system.messages import Advance

if TYPE_CHECKING:
    from rich.progress import Progress
_bars: list["Progress"] = []
Json = Annotated[
    bool, typer.Option("--json", help="Print one JSON document, and all else to standard error.")
]
Full = Annotated[bool, typer.Option("--full", help="Print every table, and not the answer alone.")]
Force = Annotated[bool, typer.Option("--force", help="Replace what --out names.")]


@contextmanager
def progress(title: str) -> Iterator[Advance]:
    """Show a progress bar. It has no thread, so it never competes with a measurement."""
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

    console = make_console(stderr=True)
    interval_s = 0.1 if console.is_terminal else 5.0
    words = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
    bar = Progress(title, BarColumn(12), words, console=console, auto_refresh=False, transient=True)
    task = bar.add_task("", total=None)
    shown_at = moved_at = time.monotonic()
    last_done = 0.0

    def advance(done: float, total: float | None, awaited: str = "", /) -> None:
        nonlocal shown_at, moved_at, last_done
        now = time.monotonic()
        if done != last_done:
            moved_at, last_done = now, done
        if now - shown_at < interval_s:
            return
        shown_at = now
        bar.update(task, completed=done, total=total)
        left_s = bar.tasks[0].time_remaining if now - moved_at < 2 else None
        state = describe(done, total, left_s, awaited)
        if console.is_terminal:
            bar.update(task, description=state)
            bar.start()  # Not before, so that remarks and downloads have the screen until now.
            bar.refresh()
        else:
            say(console, f"{title}: {state}", "dim")

    _bars.append(bar)
    try:
        yield advance
    finally:
        bar.live.stop()
        _bars.remove(bar)


def describe(done: float, total: float | None, left_s: float | None, awaited: str) -> str:
    """Put progress into words. The share is rounded down, so that 100% means done."""
    if not (done or total):
        return printable(awaited)
    state = f"{math.floor(100 * done / total)}%" if total else f"{done:,.0f}"
    if left_s:
        state += f", about {left_s:,.0f} s left"
    return f"{state} ({printable(awaited)})" if awaited else state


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
    """Open a command's output. With --json, even a policy's `print` goes to standard error."""
    stdout = sys.stdout
    with redirect_stdout(sys.stderr if as_json else stdout):
        yield Output(make_console(), stdout if as_json else None)


def remark(sentence: str, style: str = "dim") -> None:
    for bar in _bars:  # It comes back when it next moves.
        bar.live.stop()
    say(make_console(stderr=True), sentence, style)
