"""Reading columns of texts, of names and of lists of inputs."""

import unicodedata
from contextlib import suppress
from itertools import repeat
from typing import Any

import msgspec

from harness.system.errors import InputError, warn
from harness.system.inputs import MAX_LINE_CHARACTERS
from harness.traces.tables.table import MAX_ROWS, Table

CallMember = tuple[int, int | None, Any, Any]
"""Its row, its number in the row's call if it has company, and its text and length as spelled."""
TEXT_KEYS = ("text", "input", "prompt", "query", "inputtext", "content", "sentence")
NESTED_TEXTS = ("inputs", "body.input", "body.inputs", "request.input")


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


def with_lists(table: Table) -> Table:
    """CSV has no lists, so an export from a database spells a call's inputs as JSON in a cell."""
    for key in {"input", "inputs"}.intersection(table.columns if table.separator else ()):
        table = table.with_column(key, list(map(_as_list, table.columns[key])))
    return table


def _as_list(cell: str | None) -> object:
    if cell and cell.startswith('["'):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(cell, type=list[str])
    return cell


def unpack_calls(table: Table, *keys: str | None) -> list[CallMember]:
    """From the columns of texts and of lengths. Empty if no row holds a list."""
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
    """OpenAI's API takes a list of token IDs in place of a text."""
    return isinstance(value, list) and set(map(type, value)) == {int}
