"""Printing a report's blocks on the terminal."""

from collections.abc import Iterable

from rich.console import Console

from harness.report.page import Block, Fields, Grid
from harness.report.text import BRIEF_WIDTH, say, table

MORE = "The rest is in the report, or printed with --full."
_STYLES = {"heading": "bold underline", "warning": "yellow", "failure": "red", "note": "dim"}


def show(console: Console, blocks: Iterable[Block], *, wrap: bool | None = None) -> None:
    previous: Block | None = None
    for block in blocks:
        if previous is not None and (
            isinstance(block, Grid) or isinstance(previous, Grid) or block.tone == "heading"
        ):
            console.print()
        if isinstance(block, Grid):
            if block.title:
                say(console, block.title, "bold", wrap=wrap)
            console.print(table(block.headers, block.rows, left=block.left))
        else:
            style = _STYLES.get(block.tone, "")
            wrapped = False if block.tone == "command" else wrap
            say(console, str(block), style, wrap=wrapped, indent="  ")
        previous = block


def narrow(console: Console) -> bool:
    """Fit the short output to 80 columns, in a pipe too. Return the `wrap` that goes with it."""
    console.width = min(console.width, BRIEF_WIDTH)
    return True


def show_verdict(console: Console, verdict: Fields | str, failed: bool, wrap: bool | None) -> None:
    style = "bold red" if failed else "bold"
    if isinstance(verdict, str):
        say(console, verdict, style, wrap=wrap)
        return
    for label, text, is_command in verdict.labelled():
        own = style if label == "Run" else ""
        say(console, text, own, wrap=False if is_command else wrap, label=f"{label:<10}")
