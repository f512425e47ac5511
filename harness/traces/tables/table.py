"""Named columns from a file of rows.

Cells stay as the file spelled them: what `1,234` or `01/02/2024` means shows only in the whole
column. Columns that nobody asked for are not kept.
"""

import re
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

from harness.system.errors import InputError, suggest
from harness.traces.trace import MAX_REQUESTS

MAX_ROWS = MAX_REQUESTS
ROWS_PER_STEP = 4096

Step = tuple[Sequence[int], list[tuple[str, list[Any]]]]
"""Some rows of a file: their places, and the cells under each of the file's names."""


class Unsettled(InputError):
    """A column is missing, or can be read in two ways. More rows might settle it."""


@lru_cache(4096)
def column_key(name: str) -> str:
    """One key for `arrival_ms`, `Arrival (ms)` and `arrivalMs`."""
    plain = unicodedata.normalize("NFKC", name).casefold().replace("\u03bc", "u")
    return re.sub(r"[\W_]+", "", plain)


def shown(cell: object) -> str:
    """Spell a cell briefly, for a message."""
    text = {"list": "a list", "dict": "an object"}.get(type(cell).__name__) or repr(cell)
    return text if len(text) <= 60 else f"{text[:57]}..."


@dataclass(frozen=True)
class Query:
    """What to take from a file, and how to read it."""

    wanted: Sequence[str]
    """The columns to keep, which also tell rows from titles. A dotted name reaches into JSON."""
    kind: Literal["table", "log", "corpus"] = "table"
    """A log may have envelopes and other lines. A corpus is read to the letter, or refused."""
    encoding: str | None = None
    unnamed: Sequence[str] = ()
    """The columns of a file of bare values, or of a corpus of plain lines."""
    also: Sequence[str] = ()
    """More columns to keep, at any depth, by how their names end."""
    pattern: str | None = None
    header: bool = True
    quoting: Literal["csv", "none", "likelier", None] = "likelier"
    """What a quotation mark in TSV is. With None, a file that fits both readings is refused."""

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(map(column_key, self.wanted))

    def keeps(self, name: str) -> bool:
        return column_key(name) in self.keys or self.keeps_too(name)

    def keeps_too(self, name: str) -> bool:
        return column_key(name).endswith(tuple(map(column_key, self.also)))


@dataclass
class Table:
    path: Path
    query: Query
    unit: str = "line"
    """What `places` counts."""
    places: "array[int]" = field(default_factory=lambda: array("q"))
    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    """Each row's number among all of the file's, from 1."""
    columns: dict[str, list[Any]] = field(default_factory=dict)
    """By key, or in a corpus by the wanted name. An absent cell is None.

    So is an empty cell of CSV or TSV, except in a corpus, where it is the empty text.
    """
    names: dict[str, str] = field(default_factory=dict)
    """The file's spelling of each key, for unwanted columns too."""
    separator: str | None = None
    """None unless the file is CSV or TSV."""
    layout: str | None = None
    """The log format, if the file has one that is known."""
    settled: dict[Any, Any] = field(default_factory=dict)
    """What cells have shown, such as a column's decimal mark, even if they are since left out."""
    unread: "array[int]" = field(default_factory=lambda: array("q"))
    """The places in a log that hold no record."""
    rows_read: int = 0

    def __len__(self) -> int:
        return len(self.places)

    def place(self, row: int) -> str:
        return f"{self.unit} {self.places[row]}"

    def fault(self, row: int, message: str) -> InputError:
        return InputError(f"{self.path}, {self.place(row)}: {message}")

    def bad_cell(self, row: int, key: str, cause: str) -> InputError:
        return self.fault(row, f"{self.names[key]} is {shown(self.columns[key][row])}, {cause}")

    def listing(self) -> str:
        names = list(dict.fromkeys(self.names.values()))
        return ", ".join(name[:40] for name in names[:30]) or "none"

    def lacks(self, what: str, remedy: str) -> InputError:
        """Make the error for a missing column. In JSON it is `Unsettled`: the key may yet come."""
        kind = InputError if self.separator or self.layout else Unsettled
        return kind(f"{self.path} has no {what}; its columns are: {self.listing()}. {remedy}")

    def find(self, name: str, flag: str) -> str:
        """The key of the column that the user named with `flag`."""
        if (key := name if name in self.columns else column_key(name)) not in self.columns:
            kind = InputError if self.separator else Unsettled
            remedy = suggest(name, self.listing().split(", "))
            raise kind(f"{flag}: {self.path} has no column {name}. {remedy}")
        return key

    def require(self, key: str) -> None:
        cells = self.columns[key]
        if self.separator:
            cells = [None if cell == "" else cell for cell in cells]
        if None in cells:
            row = cells.index(None)
            raise self.fault(row, f"{self.names[key]} is missing. Fill it in, or remove the row.")

    def extended(self, other: "Table") -> "Table":
        """Append later rows, which have these columns and perhaps more. It uses this table up."""
        for key, cells in other.columns.items():
            if key not in self.columns:
                self.columns[key] = [None] * len(self)
            self.columns[key] += cells
        self.places += other.places
        self.numbers += other.numbers
        if len(self) > MAX_ROWS:
            raise InputError(
                f"{self.path} has more than {MAX_ROWS:,} rows. Use a part of it: trace import "
                "takes --limit, --duration-s and --where."
            )
        return replace(other, places=self.places, numbers=self.numbers, columns=self.columns)

    def select(self, rows: Sequence[int]) -> "Table":
        return replace(
            self,
            places=array("q", map(self.places.__getitem__, rows)),
            numbers=array("q", map(self.numbers.__getitem__, rows)),
            columns={key: [cells[row] for row in rows] for key, cells in self.columns.items()},
        )

    def with_column(self, key: str, cells: list[Any]) -> "Table":
        return replace(self, columns=self.columns | {key: cells})

    def note(self, names: Iterable[str]) -> None:
        """Remember a file's names for messages, but not without end."""
        for name in names:
            if name.strip() and len(self.names) < 1000:
                self.names.setdefault(column_key(name), name.strip())
