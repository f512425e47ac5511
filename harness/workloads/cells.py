"""Columns of texts and of names, for traces, corpora and histograms."""

import unicodedata

from harness.core.errors import InputError
from harness.files.decode import MAX_LINE_CHARACTERS
from harness.files.doubts import warn
from harness.files.table import Table


def is_input_list(cell: object) -> bool:
    """Texts, lengths or token IDs, and not the messages of a chat."""
    return isinstance(cell, list) and not (cell and isinstance(cell[0], dict))


def read_strings(table: Table, key: str) -> list[str | None]:
    """Texts are kept to the letter: the model is to see what the server saw."""
    cells = table.columns[key]
    for row, cell in enumerate(cells):
        if cell is not None and not isinstance(cell, str):
            raise table.bad_cell(row, key, "not a text. Give each row one string in quotes.")
        if cell and len(cell) > MAX_LINE_CHARACTERS:
            raise table.fault(row, f"a text has over {MAX_LINE_CHARACTERS:,} characters. Split it.")
    return cells


def read_names(table: Table, key: str) -> list[str | None]:
    """IDs or classes, which a file may give as numbers."""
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
    """Two spellings of one class would let some of its requests slip past its latency limit.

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
