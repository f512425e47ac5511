"""Opening a file of rows: JSON Lines, JSON, CSV, TSV or Parquet. The content decides.

msgspec parses the clean lines of JSON, and the standard library the rest, since it also takes NaN,
lone surrogates and raw control characters.
"""

import json
import re
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from harness.system.bulk import in_groups
from harness.system.errors import InputError, missing_extra
from harness.system.inputs import MAX_LINE_CHARACTERS, iter_pieces, join_within_limit, whole_lines
from harness.system.outputs import check_input
from harness.traces.tables import delimited
from harness.traces.tables.table import ROWS_PER_STEP, Query, Step, Table, column_key, shown

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
_LINES_TO_SNIFF = 1000
_OPENS_JSON = re.compile(r"""\{\s*["'}]|\{\s*\w+\s*:|\[\s*(?:[\[{\]"]|[-\d.e]+\s*[,\]])""")
OBJECT = re.compile(r"[\s\ufeff]*+\{\s*+(\"|\}).*(?<=\})[\s,]*+$", re.DOTALL)
Records = tuple[Sequence[int], list[Any]]
"""Some rows' places, and an object for each."""
_PREAMBLE = re.compile(r"(?:[\s\ufeff]++|(?://|#|```)[^\r\n]*+)*+")
_CHARACTERS_PER_STEP = 4_000_000
"""A line may hold whole vectors, which take several times its size once they are parsed."""
_decode = msgspec.json.Decoder(dict).decode
_decode_leniently = json.JSONDecoder(strict=False).raw_decode
Recogniser = Callable[[Table, list[str], Iterator[str]], Iterator[Records] | None]
"""Given a file's first lines and all of its text, reads its records. None if it has a header."""


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_table(path: Path, query: Query) -> Table:
    return reduce(Table.extended, read_steps(path, query), Table(path, query))


def read_steps(
    path: Path, query: Query, recognise: Recogniser | None = None
) -> Generator[Table, None, None]:
    """Read a table some thousand rows at a time, and end with a table of no rows."""
    table = Table(path, query)
    for places, cells in chain(_steps(table, recognise or _json_records), [((), [])]):
        numbers = array("q", range(table.rows_read + 1, table.rows_read + 1 + len(places)))
        table.rows_read += len(places)
        step = replace(table, places=array("q", places), numbers=numbers, columns={})
        (_fill_exactly if query.kind == "corpus" else _fill)(step, cells)
        table.columns = {key: [] for key in table.columns | step.columns}
        step.columns = {key: step.cells(key) for key in table.columns}
        yield step


def _fill(step: Table, cells: list[tuple[str, list[Any]]]) -> None:
    """Fill a step's columns, and merge those whose names differ only in spelling."""
    for name, values in cells:
        step.names.setdefault(key := column_key(name), name.strip())
        column = step.columns.setdefault(key, values)
        for row, value in enumerate(values if column is not values else ()):
            if column[row] is None:
                column[row] = value
            elif value not in (None, column[row]):
                raise step.fault(row, f"two columns are named {name}. Rename or remove one.")


def _fill_exactly(step: Table, cells: list[tuple[str, list[Any]]]) -> None:
    """Fill a column for each wanted name: the one spelled so, or else the only one like it."""
    for wanted in dict.fromkeys(step.query.wanted):
        key = column_key(wanted)
        alike = [(name.strip(), each) for name, each in cells if column_key(name) == key]
        for name, values in sorted(alike, key=lambda pair: pair[0] != wanted):
            chosen = step.names[wanted] = step.settled.setdefault(("name", wanted), name)
            if name == chosen and wanted not in step.columns:
                step.columns[wanted] = values
                continue
            column = step.cells(wanted)
            for row, value in enumerate(values):
                beside = chosen == wanted != name and (step.separator or column[row] is not None)
                if value is not None and not beside:
                    cause = f"the columns {name} and {chosen} may both be {wanted}. Rename one."
                    raise step.fault(row, cause)


def _steps(table: Table, recognise: Recogniser) -> Iterator[Step]:
    path, query, suffix = table.path, table.query, suffix_of(table.path)
    if _is_parquet(path):
        return _parquet_steps(table)
    pieces = iter_pieces(path, query.encoding)
    top = next(in_groups(pieces, _LINES_TO_SNIFF, MAX_LINE_CHARACTERS), [])
    pieces = chain(top, pieces)
    lines = whole_lines(pieces, path)
    prose = query.kind == "corpus" and query.unnamed
    if not query.header:
        header = delimited.numbered_header(table, top, suffix == ".tsv")
    elif not (prose and suffix in (".txt", ".md")) and (records := recognise(table, top, pieces)):
        return _object_steps(table, records)
    elif prose and suffix not in TABLE_SUFFIXES:
        texts = list(lines)
        return iter([(range(1, len(texts) + 1), [(query.unnamed[0], texts)])])
    else:
        header = delimited.find_header(top, query)
        if query.kind == "corpus":
            delimited.check_header(table, header, top)
    return delimited.steps(table, islice(lines, header.end, None), header, suffix)


def _is_parquet(path: Path) -> bool:
    # A look into a pipe would use up its first bytes. The text reader explains any fault.
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(5) == b"PAR1\x15"
    return False


def _parquet_steps(table: Table) -> Iterator[Step]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra(f"Reading {table.path}, a Parquet file,", "parquet") from None

    def cells(column: pyarrow.Array) -> list[object]:
        # Python's datetime would drop the nanoseconds.
        exact = pyarrow.types.is_temporal(column.type) or pyarrow.types.is_decimal(column.type)
        return list((column.cast("string") if exact else column).to_pylist())

    check_input(table.path)
    table.unit = "row"
    try:
        file = pyarrow.parquet.ParquetFile(table.path)
        table.note(file.schema_arrow.names)
        names = list(filter(table.query.keeps, file.schema_arrow.names))
        yield [], [(name, []) for name in names]
        for batch in file.iter_batches(ROWS_PER_STEP, columns=names):
            places = range(table.rows_read + 1, table.rows_read + 1 + batch.num_rows)
            yield places, list(zip(batch.schema.names, map(cells, batch.columns), strict=True))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"cannot read {table.path} as Parquet: {error} Export it again.") from None


def _json_records(table: Table, top: list[str], pieces: Iterator[str]) -> Iterator[Records] | None:
    if not opens_json(table, top):
        return None
    return json_document(table, top, pieces) or line_records(table, whole_lines(pieces, table.path))


def filled(lines: list[str]) -> list[str]:
    return [line for line in lines if _skip(line) < len(line)]


def opening(lines: list[str]) -> str:
    return "".join(filled(lines)[:3])[:1000].lstrip("\ufeff \t")


def opens_json(table: Table, top: list[str]) -> bool:
    start, is_named = opening(top), suffix_of(table.path) in JSON_SUFFIXES
    return bool(_OPENS_JSON.match(start)) or (is_named and start[:1] in ("{", "["))


def json_document(table: Table, top: list[str], pieces: Iterator[str]) -> Iterator[Records] | None:
    """Read a file of JSON as one document. None if it has an object on each line instead."""
    first, *others = filled(top)
    if others and OBJECT.match(first):
        return None
    if suffix_of(table.path) in JSON_SUFFIXES[1:] and opening(top)[:1] == "{":
        pieces = whole_lines(pieces, table.path)
    values = _parse(table, join_within_limit(pieces, table.path), 1)
    if len(values) == 1 and (rows := _rows_within(values[0][1], table)) is not None:
        if len(unnamed := table.query.unnamed) == 1:
            rows = [row if isinstance(row, dict | list) else {unnamed[0]: row} for row in rows]
        table.unit, values = "record", list(enumerate(rows, 1))
    return iter([as_records(_checked(table, values))])


def as_records(placed: list[tuple[int, Any]]) -> Records:
    return [place for place, _ in placed], [row for _, row in placed]


def _skip(text: str, position: int = 0) -> int:
    """Return the position after any blank space, comments and code fences."""
    return found.end() if (found := _PREAMBLE.match(text, position)) else position


def line_records(
    table: Table, lines: Iterator[str], other_lines: bool = False
) -> Iterator[Records]:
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
            records = as_records(values)
        yield records


def _object_steps(table: Table, records: Iterable[Records]) -> Iterator[Step]:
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
    while (position := _skip(text, position)) < len(text):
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
