"""Columns of numbers, with either decimal mark and with or without marks between thousands.

Libraries need to be told the locale. Here the column shows it, or the reading is refused.
"""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from harness.traces.tables.table import Table, Unsettled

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
CORRECT = "Correct it, or remove the row."


def is_number(cell: object) -> bool:
    return bool(_marks(_tidy(cell))) if isinstance(cell, str) else isinstance(cell, int | float)


def read_numbers(
    table: Table, key: str, decimal: str | None = None, *, whole: bool = False
) -> list[Any]:
    """A finite `Number` of zero or more for each row, or None where the cell is empty."""
    cells = table.columns[key]
    filled = [cell for cell in cells if cell is not None]
    kinds = set(map(type, filled))
    if kinds == {str} and all(map(_DIGITS.fullmatch, filled)):
        return [cell and int(cell) for cell in cells]
    if kinds <= {int, float} and all(0 <= cell < _LARGEST for cell in filled):
        return cells
    mark = decimal or _decimal_mark(table, key, filled, whole)
    if kinds == {str} and all(map(_UNGROUPED[mark].fullmatch, filled)):
        return [cell and float(cell.replace(",", ".")) for cell in cells]
    numbers: list[Number | None] = []
    try:
        for cell in cells:
            numbers.append(None if cell is None else _number(cell, mark))
    except ValueError as cause:
        raise table.bad_cell(len(numbers), key, str(cause)) from None
    return numbers


def read_counts(table: Table, key: str, most: int, decimal: str | None = None) -> list[int | None]:
    numbers = read_numbers(table, key, decimal, whole=True)
    for row, number in enumerate(numbers):
        if number and (number % 1 or number > most):
            cause = "not a whole number" if number % 1 else f"above the limit of {most:,}"
            raise table.bad_cell(row, key, f"{cause}. {CORRECT}")
    return [None if number is None else int(number) for number in numbers]


def times(number: Number, factor: int) -> int:
    """The nearest whole product, exact even for an epoch time in nanoseconds."""
    product = number * factor
    if isinstance(number, float) and product > 1e14:
        product = Decimal(repr(number)) * factor
    return round(product)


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
        raise ValueError(f"not a number. {CORRECT}")
    number: Number = cell
    if not 0 <= number < _LARGEST:
        raise ValueError(f"which is {'negative' if number < 0 else 'too large'}. {CORRECT}")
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


def _decimal_mark(table: Table, key: str, filled: list[Any], whole: bool) -> str:
    if mark := table.settled.get(key) or _evident_mark(filled):
        return str(table.settled.setdefault(key, mark))
    texts = [cell for cell in filled if isinstance(cell, str)]
    if not (doubtful := [cell for cell in texts if _EITHER_WAY.fullmatch(_tidy(cell))]):
        return "."
    seen, plain = _tidy(doubtful[0])[-4], list(filter(str.isdigit, texts))
    if (seen == "." and table.separator in (",", None)) or any(len(cell) > 3 for cell in plain):
        return seen
    # A count is 12.000 for twelve only where all counts are written so.
    if whole and (plain or any(not _tidy(cell).endswith("000") for cell in doubtful)):
        return _OTHER[seen]
    for cells in table.columns.values():
        if all(is_number(cell) for cell in cells if cell) and (mark := _evident_mark(cells)):
            return mark
    cause = f"which is ambiguous: {seen!r} may be the decimal mark or may part thousands. Say "
    remedy = "which is the decimal mark: trace import --decimal point or --decimal comma."
    raise Unsettled(table.bad_cell(table.columns[key].index(doubtful[0]), key, cause + remedy))
