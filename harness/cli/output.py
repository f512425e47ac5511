"""Where output goes: the report to standard output, progress and remarks to standard error."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Annotated, TextIO

import typer
from rich.console import Console

from harness.cli.progress import clear_progress
from harness.report.text import make_console, say

Json = Annotated[
    bool, typer.Option("--json", help="Print one JSON document, and all else to standard error.")
]
Full = Annotated[bool, typer.Option("--full", help="Print every table, and not the answer alone.")]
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


def remark(sentence: str, style: str = "dim") -> None:
    clear_progress()
    say(make_console(stderr=True), sentence, style)
