"""Reading a column's cells as texts, names, lists of inputs or numbers.

A number may have either decimal mark, and marks between thousands. Libraries need to be told the
locale. Here the column shows it, or the reading is refused.
"""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from itertools import repeat
from typing import Any

import msgspec

from harness.system.errors import InputError, warn
from harness.system.inputs import MAX_LINE_CHARACTERS
from harness.traces.tables.table import MAX_ROWS, Table, Unsettled

CallMember = tuple[int, int | None, Any, Any]
"""Its row, its number in the row's call if it has company, and its text and length as spelled."""
TEXT_KEYS = ("text", "input", "prompt", "query", "inputtext", "content", "sentence")
NESTED_TEXTS = ("inputs", "body.input", "body.inputs", "request.input")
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


def is_input_list(cell: object) -> bool:
    """Whether a cell lists texts, lengths or token IDs, and not the messages of a chat."""
    return isinstance(cell, list) and not (cell and isinstance(cell[0], dict))


def read_strings(table: Table, key: str) -> list[str | None]:
    """Read a column of texts to the letter: the model is to see what the server saw."""
    cells = table.columns[key]
    for row, cell in enumerate(cells):
        if cell is not None and not isinstance(cell, str):
            raise table.bad_cell(row, key, "not a text. Give each row one string in quotes.")
        if cell and len(cell) > MAX_LINE_CHARACTERS:
            raise table.fault(row, f"a text has over {MAX_LINE_CHARACTERS:,} characters. Split it.")
    return cells


def read_names(table: Table, key: str) -> list[str | None]:
    """Read a column of IDs or classes, which a file may give as numbers."""
    cells = table.columns[key]
    if set(map(type, cells)) == {str} and all(map(str.isascii, cells)):
        return [cell.strip() or None for cell in cells]
    names: list[str | None] = []
    for row, cell in enumerate(cells):
        if type(cell) is int or (type(cell) is float and cell.is_integer()):
            cell = str(int(cell))
        elif cell is not None and not isinstance(cell, str):
            raise table.bad_cell(row, key, "not a name. Give a string or a whole number.")
        elif cell and not cell.isascii():
            if any("\ud800" <= character <= "\udfff" for character in cell):
                raise table.bad_cell(row, key, "which holds half a character. Correct it.")
            cell = unicodedata.normalize("NFC", cell)
        names.append((cell and cell.strip()) or None)
    return names


def read_classes(table: Table, key: str) -> list[str | None]:
    """Read a column of classes, and catch two spellings of one, which would dodge its limit.

    In a typed table that is a slip. JSON says what a server's clients sent, so it is kept.
    """
    names = read_names(table, key)
    distinct = {name: name for name in names}
    spellings: dict[str, str] = {}
    for name in filter(None, distinct):
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (other := spellings.setdefault(plain, name)) != name:
            cause = f"but {table.place(names.index(other))} spells it {other!r}. Use one spelling"
            fault = table.bad_cell(names.index(name), key, cause)
            if table.separator:
                raise InputError(f"{fault}.")
            warn(f"{fault}, or they count as two classes.")
            break
    return [distinct[name] for name in names]


def with_lists(table: Table) -> Table:
    """Parse the lists of inputs that an export from a database spells as JSON in CSV's cells."""
    for key in {"input", "inputs"}.intersection(table.columns if table.separator else ()):
        table = table.with_column(key, list(map(_as_list, table.columns[key])))
    return table


def _as_list(cell: str | None) -> object:
    if cell and cell.startswith('["'):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(cell, type=list[str])
    return cell


def unpack_calls(table: Table, *keys: str | None) -> list[CallMember]:
    """Split rows that list texts or lengths into requests. Empty if no row holds a list."""
    requests: list[CallMember] = []
    if not any(any(map(is_input_list, table.columns[key])) for key in keys if key):
        return requests
    texts, lengths = (table.columns[key] if key else [None] * len(table) for key in keys)
    for row, (text, length) in enumerate(zip(texts, lengths, strict=True)):
        if text is None and isinstance(length, list) and length:  # As in serve's log.
            members = range(1, len(length) + 1) if len(length) > 1 else [None]
            requests += zip(repeat(row), members, repeat(None), length)
            continue
        inputs: list[Any]
        inputs = (text or [None]) if is_input_list(text) and not is_token_ids(text) else [text]
        if not (isinstance(length, list) and length):
            # Beside several inputs, the one length is that of the whole call.
            length = [None if len(inputs) > 1 or length == [] else length] * len(inputs)
        if len(inputs) != len(length):
            raise table.fault(row, "the texts and the lengths differ in number. Give one for each.")
        for member, (each, size) in enumerate(zip(inputs, length, strict=True), 1):
            each, size = (None, len(each)) if is_token_ids(each) else (each, size)
            requests.append((row, member if len(inputs) > 1 else None, each, size))
    if len(requests) > MAX_ROWS:
        row = requests[MAX_ROWS][0]
        raise table.fault(row, f"the calls hold over {MAX_ROWS:,} requests. Use a part of them.")
    return requests


def is_token_ids(value: Any) -> bool:
    """Whether it is a list of token IDs, which OpenAI's API takes in place of a text."""
    return isinstance(value, list) and set(map(type, value)) == {int}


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


def exact_product(number: Number, factor: int) -> int:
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
