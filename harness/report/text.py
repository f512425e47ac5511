"""Terminal output in which users' text stays text, and numbers look alike everywhere."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

NOTHING = "–"
_SHORT_CELL = 16
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def make_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 120
    return console


def printable(text: str) -> str:
    """Control characters spelled out, so that an ID cannot move the cursor or set a colour."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def say(console: Console, sentence: str, style: str = "") -> None:
    """A sentence. In a pipe it stays on one line, so that it can be searched for."""
    console.print(Text(printable(sentence), style), soft_wrap=not console.is_terminal)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, left: int = 1) -> Table:
    """The first `left` columns hold words, and the rest figures."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    rows = list(rows)
    for column, header in enumerate(headers):
        # On a narrow terminal the headers and long texts give way, so that short cells stay whole.
        widest = max((len(row[column]) for row in rows), default=0)
        grid.add_column(
            Text(printable(header)),
            justify="left" if column < left else "right",
            overflow="fold",
            no_wrap=len(header) <= widest <= _SHORT_CELL,
        )
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    return grid


def number(value: float | None, digits: int = 1) -> str:
    return NOTHING if value is None else f"{value:,.{digits}f}"


def percent(share: float | None, digits: int = 1) -> str:
    return NOTHING if share is None else f"{share:.{digits}%}"
