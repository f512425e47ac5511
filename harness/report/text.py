"""Terminal output in which users' text stays text, and numbers look alike everywhere."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, JustifyMethod, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

NOTHING = "–"
_SHORT_CELL = 16
_GAP = 2
BRIEF_WIDTH = 80
_JOINTS = re.compile(r"(?<=[,:])(?=[^\W\d])|(?=@)")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Good(str):
    """A cell that a page colours as passed."""

    mark = "status good"


class Bad(str):
    """A cell that a page colours as failed."""

    mark = "status bad"


class Moot(str):
    """A cell that a page marks as neither passed nor failed."""

    mark = "status"


NEVER = Bad("never")


def make_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 120
    return console


def printable(text: str) -> str:
    """Spell out control characters, so that an ID cannot move the cursor or set a colour."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def shorten(text: str, most: int) -> str:
    """Cut in the middle, since specs and URLs tend to differ at their ends."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def joined(parts: Sequence[str]) -> str:
    """Join words as in `a, b and c`."""
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else "".join(parts)


def say(
    console: Console,
    sentence: str,
    style: str = "",
    *,
    wrap: bool | None = None,
    indent: str = "",
    label: str = "",
) -> None:
    """Print a sentence. Unless told, it stays on one line in a pipe, to be searched for."""
    text = printable(sentence)
    if console.is_terminal if wrap is None else wrap:
        text = _wrap(text, console.width - len(label), indent)
    text = text.replace("\n", "\n" + " " * len(label))
    console.print(Text.assemble((label, "bold"), (text, style)), soft_wrap=True)


def joints(spec: str) -> list[str]:
    """The pieces into which a spec may be broken: between settings, and never within a figure."""
    return _JOINTS.split(spec)


def _wrap(text: str, width: int, indent: str = "") -> str:
    """Wrap text at spaces, and a spec that is longer than a line at its joints."""
    lines: list[str] = []
    for word in text.split(" "):
        for place, piece in enumerate(joints(word) if cell_len(indent + word) > width else [word]):
            if lines and cell_len(longer := lines[-1] + ("" if place else " ") + piece) <= width:
                lines[-1] = longer
            else:
                lines.append(indent + piece if lines else piece)
    return "\n".join(lines)


@dataclass(frozen=True)
class _Table:
    """A table that breaks no word or figure. Columns that do not fit go on below."""

    columns: list[tuple[str, ...]]
    """Each with its header first."""
    left: int

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns, room = self.columns, options.max_width
        least = [min(self._unbreakable(n), room // 2) for n in range(len(columns))]
        keys = list(range(self.left))
        parts = [keys.copy()]
        for number in range(self.left, len(columns)):
            needed = sum(least[n] + _GAP for n in (*parts[-1], number)) - _GAP
            if needed > room and parts[-1] != keys:
                parts.append(keys.copy())
            parts[-1].append(number)
        for part in parts:
            if part is not parts[0]:
                yield Text()
            own = [columns[n] for n in part]
            widths = _fit(own, [least[n] for n in part], room)
            headers, *rows = zip(*own, strict=True)
            grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
            for number, header, width in zip(part, headers, widths, strict=True):
                side: JustifyMethod = "left" if number < self.left else "right"
                grid.add_column(Text(header), justify=side, overflow="fold", max_width=width)
            for row in rows:
                grid.add_row(*map(Text, map(_wrap, row, widths)))
            yield grid

    def _unbreakable(self, number: int) -> int:
        """Measure a column's widest figure, short cell, word, or piece of a spec."""
        column = self.columns[number]
        whole = [cell for cell in column[1:] if number >= self.left or len(cell) <= _SHORT_CELL]
        words = [word for cell in column for word in cell.split()]
        pieces = [[word] if len(word) <= _SHORT_CELL else joints(word) for word in words]
        return max(map(cell_len, [" ", *whole, *(piece for each in pieces for piece in each)]))


def _fit(columns: list[tuple[str, ...]], least: list[int], room: int) -> list[int]:
    """Narrow the columns until they fit: headers wrap first, and then the longest cells."""
    widths = [max(1, *map(cell_len, column)) for column in columns]
    cells = [max([n, *map(cell_len, column[1:])]) for n, column in zip(least, columns, strict=True)]
    for floors in (cells, least):
        for _ in range(sum(widths) + _GAP * (len(widths) - 1) - room):
            spare = [width - floor for width, floor in zip(widths, floors, strict=True)]
            if max(spare) > 0:
                widths[spare.index(max(spare))] -= 1
    return widths


def table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], *, left: int = 1
) -> RenderableType:
    """Make a table whose first `left` columns hold words, and the rest figures."""
    return _Table(list(zip(*(map(printable, row) for row in (headers, *rows)), strict=True)), left)


def number(value: float | None, digits: int = 1) -> str:
    return NOTHING if value is None else f"{value:,.{digits}f}"


def percent(share: float | None, digits: int = 1) -> str:
    return NOTHING if share is None else f"{share:.{digits}%}"


def milliseconds(value: float | None) -> str:
    return NEVER if value == math.inf else number(value, 0 if (value or 0) >= 1000 else 1)


def difference(value: float | None) -> str:
    return NOTHING if value is None else f"{value:.2g}"


def per_second(rate: float | None) -> str:
    return f"{rate:.2g}" if rate and rate < 1 else number(rate)


def never_or(value: float | None) -> str:
    """A stored latency, in which None stands for a request that never completed."""
    return NEVER if value is None else number(value)


def from_to(ends: tuple[float | None, float | None]) -> str:
    low, high = map(never_or, ends)
    return low if ends[0] is None else f"{low}–{high}"
