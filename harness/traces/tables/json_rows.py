"""Rows from JSON Lines, or from a JSON document that holds a list of them.

msgspec parses the clean lines, and the standard library the rest, since it also takes NaN, lone
surrogates and raw control characters.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec

from harness.system.bulk import in_groups
from harness.system.errors import InputError
from harness.traces.tables.table import ROWS_PER_STEP, Step, Table, column_key, shown

Records = tuple[Sequence[int], list[Any]]
"""Some rows' places, and an object for each."""
_PREAMBLE = re.compile(r"(?:[\s\ufeff]++|(?://|#|```)[^\r\n]*+)*+")
_CHARACTERS_PER_STEP = 4_000_000
"""A line may hold whole vectors, which take several times its size once they are parsed."""
_decode = msgspec.json.Decoder(dict).decode
_decode_leniently = json.JSONDecoder(strict=False).raw_decode


def skip(text: str, position: int = 0) -> int:
    """Return the position after any blank space, comments and code fences."""
    return found.end() if (found := _PREAMBLE.match(text, position)) else position


def line_records(table: Table, lines: Iterator[str], other_lines: bool) -> Iterator[Records]:
    """Read JSON Lines in steps. With `other_lines`, one with no record is noted and no fault."""
    first = 1
    for step in in_groups(lines, ROWS_PER_STEP, _CHARACTERS_PER_STEP):
        places = range(first, first := first + len(step))
        try:
            records: Records = places, list(map(_decode, step))
        except (ValueError, RecursionError):
            values = []
            for place, line in zip(places, step, strict=True):
                try:
                    values += _checked(table, _parse(table, line.strip().removesuffix(","), place))
                except InputError:
                    if not other_lines:
                        raise
                    table.unread.append(place)
            records = [place for place, _ in values], [row for _, row in values]
        yield records


def document_records(table: Table, text: str) -> Records:
    values = _parse(table, text, 1)
    if len(values) == 1 and (rows := _rows_within(values[0][1], table)) is not None:
        if len(unnamed := table.query.unnamed) == 1:
            rows = [row if isinstance(row, dict | list) else {unnamed[0]: row} for row in rows]
        table.unit, values = "record", list(enumerate(rows, 1))
    return [place for place, _ in _checked(table, values)], [row for _, row in values]


def object_steps(table: Table, records: Iterable[Records]) -> Iterator[Step]:
    query = table.query
    nested = dict.fromkeys(name for name in (*query.wanted, *query.also) if "." in name)
    for places, rows in records:
        names = dict.fromkeys(chain.from_iterable(rows))
        table.note(names)
        cells = [(name, [row.get(name) for row in rows]) for name in names if query.keeps(name)]
        found = dict.fromkeys(chain.from_iterable(map(_inner, rows[:100] if query.also else ())))
        nested |= dict.fromkeys(filter(query.keeps_too, found))
        for name in nested:
            outer, _, inner = name.partition(".")
            values = [_reach(row.get(outer), inner) for row in rows] if outer in names else []
            if any(value is not None for value in values):
                cells.append((name, values))
        yield places, cells


def _inner(row: dict[str, Any], outer: str = "") -> Iterator[str]:
    """The dotted names of the texts that lie within a row's objects."""
    for name, value in row.items():
        if isinstance(value, dict) and outer.count(".") < 5:
            yield from _inner(value, f"{outer}{name}.")
        elif outer and isinstance(value, str):
            yield outer + name


def _reach(value: Any, dotted: str) -> Any:
    """Look up a dotted name. A key may have dots of its own, as gen_ai.usage.input_tokens has."""
    while isinstance(value, dict) and dotted not in value:
        outer, _, dotted = dotted.partition(".")
        value = value.get(outer)
    return value[dotted] if isinstance(value, dict) else None


def _checked(table: Table, values: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
    for place, row in values:
        if not isinstance(row, dict):
            raise InputError(
                f"{table.path}, {table.unit} {place}: found {shown(row)} where an object belongs. "
                'Write each row as {"name": value, ...}.'
            )
    return values


def _parse(table: Table, text: str, line: int) -> list[tuple[int, Any]]:
    """Each JSON value in `text`, with the line on which it starts."""
    values, position, counted = [], 0, 0
    while (position := skip(text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = _decode_leniently(text, position)
        except json.JSONDecodeError as error:
            line += text.count("\n", counted, error.pos)
            raise InputError(
                f"{table.path}, line {line}: not valid JSON at column {error.colno} ({error.msg}). "
                "Look for a line that was cut short, a stray comma, or quotes that are not "
                "straight and double."
            ) from None
        except (RecursionError, ValueError):
            raise InputError(
                f"{table.path}, line {line}: the JSON nests many hundreds of levels deep, or has a "
                "number of thousands of digits. Correct it."
            ) from None
        values.append((line, value))
    return values


def _rows_within(document: Any, table: Table) -> list[Any] | None:
    """The rows of a list, of an object around one list, or of an object of columns."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    wanted = [cell for name, cell in document.items() if column_key(name) in table.query.keys]
    scalars = sum(not isinstance(cell, list | dict) for cell in wanted)
    lists = [cell for cell in document.values() if isinstance(cell, list)]
    of_objects = [cell for cell in lists if cell and isinstance(cell[0], dict)]
    if len(of_objects) == 1:
        # The object may itself be the only row, with a list in one of its cells.
        inner = table.query.keys.intersection(map(column_key, of_objects[0][0]))
        return of_objects[0] if not scalars or len(inner) > scalars else None
    if scalars or not wanted:
        return lists[0] if len(lists) == 1 and not scalars else None
    rows: dict[str, dict[str, Any]] = {}
    for name, column in document.items():
        if table.query.keeps(name) and isinstance(column, list | dict):
            for index, cell in column.items() if isinstance(column, dict) else enumerate(column):
                rows.setdefault(str(index), {})[name] = cell
    return list(rows.values())
