"""Where output goes: the report to standard output, progress and remarks to standard error."""

import json
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

import click
import msgspec

from harness.report.text import make_console, printable, say
from harness.system.errors import InputWarning
from harness.system.messages import Advance

if TYPE_CHECKING:
    from rich.progress import Progress
_bars: list["Progress"] = []
Full = Annotated[bool, "Print every table, and not the answer alone."]
Force = Annotated[bool, "Replace what --out names."]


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


@dataclass
class Output:
    """A command's output. With --json, its console and even a policy's `print` go to stderr."""

    json: Annotated[bool, "Print one JSON document, and all else to standard error."] = False

    def __post_init__(self) -> None:
        self._stdout = sys.stdout
        if self.json:
            click.get_current_context().with_resource(redirect_stdout(sys.stderr))
        self.console = make_console()

    def document(self, make: Callable[[], object]) -> None:
        """Print the JSON document, if one was asked for."""
        if self.json:
            # msgspec turns infinity and NaN into null, which is what JSON can hold.
            plain = json.loads(msgspec.json.encode(make()))
            print(json.dumps(plain, indent=1), file=self._stdout)


Shown = Annotated[Output, "Output"]


@contextmanager
def showing_warnings() -> Iterator[None]:
    """Print each `InputWarning` once, as a remark."""
    show_other, remark_once = warnings.showwarning, cache(remark)

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        if isinstance(message, InputWarning):
            remark_once(f"Warning: {message}", "yellow")
        else:
            show_other(message, *details, **more)

    with warnings.catch_warnings(action="always", category=InputWarning):
        warnings.showwarning = show
        yield


def remark(sentence: str, style: str = "dim") -> None:
    for bar in _bars:  # It comes back when it next moves.
        bar.live.stop()
    say(make_console(stderr=True), sentence, style)
