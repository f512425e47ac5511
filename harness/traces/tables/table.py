"""Named columns from a file of rows, and reading their cells as texts, names or numbers.

Cells stay as the file spelled them: what `1,234` or `01/02/2024` means shows only in the whole
column. Libraries need to be told the locale. Here the column shows it, or the reading is refused.
"""

import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

from harness.system.errors import InputError, suggest, warn
from harness.system.inputs import MAX_LINE_CHARACTERS
from harness.traces.trace import MAX_REQUESTS, MAX_TOKENS

MAX_ROWS = MAX_REQUESTS
ROWS_PER_STEP = 4096
TEXT_KEYS = ("text", "input", "prompt", "query", "inputtext", "content", "sentence")
NESTED_TEXTS = ("inputs", "body.input", "body.inputs", "request.input")
Step = tuple[Sequence[int], list[tuple[str, list[Any]]]]
"""Some rows of a file: their places, and the cells under each of the file's names."""
Number = int | float | Decimal
_LARGEST = 10**20
_DIGITS = re.compile(r"[0-9]{1,20}")
_UNGROUPED = {mark: re.compile(rf"(?=.{{1,15}}$)[0-9]+(?:\{mark}[0-9]*)?") for mark in ".,"}
_NEVER_DECIMAL = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_OTHER = {".": ",", ",": "."}
_SPELLINGS = {
    decimal: re.compile(
        rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:\{group}\d{{3}})+|\d+)(?:\{decimal}\d*)?|\{decimal}\d+)"
        r"(?:[eE][-+]?\d{1,3})?"
    )
    for decimal, group in _OTHER.items()
}
_CORRECT = "Correct it, or remove the row."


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
    decimal: str | None = None
    """The decimal mark, if the user has named it."""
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

    def cells(self, key: str | None) -> list[Any]:
        """A column's cells. If there is no such column, they are all absent."""
        return self.columns[key] if key in self.columns else [None] * len(self)

    def lacks(self, what: str, remedy: str) -> InputError:
        """Make the error for a missing column. In JSON it is `Unsettled`: the key may yet come."""
        kind = InputError if self.separator or self.layout else Unsettled
        listing = ", ".join(self._spellings()) or "none"
        return kind(f"{self.path} has no {what}; its columns are: {listing}. {remedy}")

    def find(self, name: str, flag: str) -> str:
        """The key of the column that the user named with `flag`."""
        if (key := name if name in self.columns else column_key(name)) not in self.columns:
            kind = InputError if self.separator else Unsettled
            remedy = suggest(name, self._spellings() or ["none"])
            raise kind(f"{flag}: {self.path} has no column {name}. {remedy}")
        return key

    def _spellings(self) -> list[str]:
        return [name[:40] for name in dict.fromkeys(self.names.values())][:30]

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

    def read_texts(self, key: str) -> list[str | None]:
        """Read a column of texts to the letter: the model is to see what the server saw."""
        for row, cell in enumerate(cells := self.cells(key)):
            if cell is not None and not isinstance(cell, str):
                raise self.bad_cell(row, key, "not a text. Give each row one string in quotes.")
            if cell and len(cell) > MAX_LINE_CHARACTERS:
                cause = f"a text has over {MAX_LINE_CHARACTERS:,} characters. Split it."
                raise self.fault(row, cause)
        return cells

    def read_names(self, key: str) -> list[str | None]:
        """Read a column of IDs or classes, which a file may give as numbers."""
        cells = self.cells(key)
        if set(map(type, cells)) == {str} and all(map(str.isascii, cells)):
            return [cell.strip() or None for cell in cells]
        return self.parsed(key, _name)

    def read_classes(self, key: str) -> list[str | None]:
        """Read a column of classes, and catch two spellings of one, which would dodge its limit.

        In a typed table that is a slip. JSON says what a server's clients sent, so it is kept.
        """
        names = self.read_names(key)
        distinct = {name: name for name in names}
        spellings: dict[str, str] = {}
        for name in filter(None, distinct):
            plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
            if (other := spellings.setdefault(plain, name)) != name:
                cause = f"but {self.place(names.index(other))} spells it {other!r}"
                fault = self.bad_cell(names.index(name), key, f"{cause}. Use one spelling")
                if self.separator:
                    raise InputError(f"{fault}.")
                warn(f"{fault}, or they count as two classes.")
                break
        return [distinct[name] for name in names]

    def read_numbers(self, key: str, *, whole: bool = False) -> list[Any]:
        """Read a finite `Number` of zero or more for each row, or None where the cell is empty."""
        cells = self.columns[key]
        filled = [cell for cell in cells if cell is not None]
        kinds = set(map(type, filled))
        if kinds == {str} and all(map(_DIGITS.fullmatch, filled)):
            return [cell and int(cell) for cell in cells]
        if kinds <= {int, float} and all(0 <= cell < _LARGEST for cell in filled):
            return cells
        mark = self.query.decimal or self._decimal_mark(key, filled, whole)
        if kinds == {str} and all(map(_UNGROUPED[mark].fullmatch, filled)):
            return [cell and float(cell.replace(",", ".")) for cell in cells]
        return self.parsed(key, lambda cell: _number(cell, mark))

    def read_tokens(self, key: str) -> list[int | None]:
        """Read a column of lengths in tokens."""
        numbers = self.read_numbers(key, whole=True)
        for row, number in enumerate(numbers):
            if number and (number % 1 or number > MAX_TOKENS):
                cause = "not a whole number" if number % 1 else f"above the limit of {MAX_TOKENS:,}"
                raise self.bad_cell(row, key, f"{cause}. {_CORRECT}")
        return [None if number is None else int(number) for number in numbers]

    def parsed(self, key: str, parse: Callable[[Any], Any]) -> list[Any]:
        """Parse each cell that is not absent. A ValueError gives the cause and the remedy."""
        values: list[Any] = []
        try:
            for cell in self.cells(key):
                values.append(None if cell is None else parse(cell))
        except ValueError as cause:
            raise self.bad_cell(len(values), key, str(cause)) from None
        return values

    def _decimal_mark(self, key: str, filled: list[Any], whole: bool) -> str:
        if mark := self.settled.get(key) or _evident_mark(filled):
            return str(self.settled.setdefault(key, mark))
        texts = [cell for cell in filled if isinstance(cell, str)]
        if not (doubtful := [cell for cell in texts if _EITHER_WAY.fullmatch(_tidy(cell))]):
            return "."
        seen, plain = _tidy(doubtful[0])[-4], list(filter(str.isdigit, texts))
        if (seen == "." and self.separator in (",", None)) or any(len(cell) > 3 for cell in plain):
            return seen
        # A count is 12.000 for twelve only where all counts are written so.
        if whole and (plain or any(not _tidy(cell).endswith("000") for cell in doubtful)):
            return _OTHER[seen]
        for cells in self.columns.values():
            if all(is_number(cell) for cell in cells if cell) and (mark := _evident_mark(cells)):
                return mark
        cause = f"which is ambiguous: {seen!r} may be the decimal mark or may part thousands. Say "
        remedy = "which is the decimal mark: trace import --decimal point or --decimal comma."
        raise Unsettled(self.bad_cell(self.columns[key].index(doubtful[0]), key, cause + remedy))


def _name(cell: object) -> str | None:
    if type(cell) is int or (type(cell) is float and cell.is_integer()):
        return str(int(cell))
    if not isinstance(cell, str):
        raise ValueError("not a name. Give a string or a whole number.")
    if not cell.isascii() and re.search("[\ud800-\udfff]", cell):
        raise ValueError("which holds half a character. Correct it.")
    return unicodedata.normalize("NFC", cell).strip() or None


def is_token_ids(value: Any) -> bool:
    """Whether it is a list of token IDs, which OpenAI's API takes in place of a text."""
    return isinstance(value, list) and set(map(type, value)) == {int}


def is_number(cell: object) -> bool:
    return bool(_marks(_tidy(cell))) if isinstance(cell, str) else isinstance(cell, int | float)


def _number(cell: Any, mark: str) -> Number | None:
    if isinstance(cell, str):
        if _SPELLINGS[mark].fullmatch(text := cell) or mark in _marks(text := _tidy(cell)):
            cell = Decimal(text.replace(_OTHER[mark], "").replace(mark, "."))
        elif not text:
            return None
        elif _marks(text):
            raise ValueError(f"but the column's decimal mark is {mark!r}. Write them all one way.")
        elif re.fullmatch(r"[\d.,]+ ?[^\W\d]+", text):
            raise ValueError("not a plain number. Leave the unit out of the cells.")
    if type(cell) not in (int, float, Decimal) or cell != cell:
        raise ValueError(f"not a number. {_CORRECT}")
    number: Number = cell
    if not 0 <= number < _LARGEST:
        raise ValueError(f"which is {'negative' if number < 0 else 'too large'}. {_CORRECT}")
    return number


def _tidy(cell: str) -> str:
    plain = unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-")
    return _NEVER_DECIMAL.sub("", plain)


def _marks(text: str) -> list[str]:
    """The decimal marks under which `text` is a number."""
    return [mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(text)]


def _evident_mark(cells: Iterable[object]) -> str | None:
    marked = (cell for cell in cells if isinstance(cell, str) and ("." in cell or "," in cell))
    return next((marks[0] for marks in map(_marks, map(_tidy, marked)) if len(marks) == 1), None)
