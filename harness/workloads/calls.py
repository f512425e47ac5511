"""A row with a list of inputs is one call of several requests."""

from contextlib import suppress
from itertools import repeat
from typing import Any

import msgspec

from harness.files.table import MAX_ROWS, Table
from harness.workloads.cells import is_input_list

Request = tuple[int, int | None, Any, Any]
"""Its row, its number in the row's call if it has company, and its text and length as spelled."""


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


def unpack_calls(table: Table, *keys: str | None) -> list[Request]:
    """From the columns of texts and of lengths. Empty if no row holds a list."""
    requests: list[Request] = []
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
