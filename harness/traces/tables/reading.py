"""Opening a file of rows: JSON Lines, JSON, CSV, TSV, Parquet or a log. The content decides."""

import re
from array import array
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

from harness.system.bulk import in_groups
from harness.system.errors import InputError, missing_extra
from harness.system.inputs import MAX_LINE_CHARACTERS, iter_pieces, join_within_limit, whole_lines
from harness.system.outputs import check_input
from harness.tool_table import tool_module
from harness.traces.tables.delimited import (
    check_header,
    delimited_steps,
    find_header,
    numbered_header,
)
from harness.traces.tables.json_rows import (
    Records,
    document_records,
    line_records,
    object_steps,
    skip,
)
from harness.traces.tables.table import ROWS_PER_STEP, Query, Step, Table, column_key

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
_LINES_TO_SNIFF = 1000
_OPENS_JSON = re.compile(r"""\{\s*["'}]|\{\s*\w+\s*:|\[\s*(?:[\[{\]"]|[-\d.e]+\s*[,\]])""")
OBJECT = re.compile(r"[\s\ufeff]*+\{\s*+(\"|\}).*(?<=\})[\s,]*+$", re.DOTALL)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_table(path: Path, query: Query) -> Table:
    return reduce(Table.extended, read_steps(path, query), Table(path, query))


def read_steps(path: Path, query: Query) -> Generator[Table, None, None]:
    """Read a table some thousand rows at a time, and end with a table of no rows."""
    table = Table(path, query)
    for places, cells in chain(_steps(table), [((), [])]):
        numbers = array("q", range(table.rows_read + 1, table.rows_read + 1 + len(places)))
        table.rows_read += len(places)
        step = replace(table, places=array("q", places), numbers=numbers, columns={})
        (_fill_exactly if query.kind == "corpus" else _fill)(step, cells)
        table.columns = {key: [] for key in table.columns | step.columns}
        step.columns = {key: step.columns.get(key) or [None] * len(step) for key in table.columns}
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
            column = step.columns.get(wanted) or [None] * len(step)
            for row, value in enumerate(values):
                beside = chosen == wanted != name and (step.separator or column[row] is not None)
                if value is not None and not beside:
                    cause = f"{name} and {chosen} may both be {wanted}. Rename or remove one."
                    raise step.fault(row, cause)


def _steps(table: Table) -> Iterator[Step]:
    path, query, suffix = table.path, table.query, suffix_of(table.path)
    if _is_parquet(path):
        return _parquet_steps(table)
    pieces = iter_pieces(path, query.encoding)
    top = next(in_groups(pieces, _LINES_TO_SNIFF, MAX_LINE_CHARACTERS), [])
    pieces = chain(top, pieces)
    lines = whole_lines(pieces, path)
    if not query.header:
        return delimited_steps(table, lines, numbered_header(table, top, suffix == ".tsv"), suffix)
    prose = query.kind == "corpus" and query.unnamed
    if query.kind == "log":
        return cast(Iterator[Step], tool_module("logs.formats").log_steps(table, top, pieces))
    if opens_json(top, suffix) and not (prose and suffix in (".txt", ".md")):
        whole = json_document(table, top, pieces)
        return object_steps(table, whole or line_records(table, lines, False))
    if prose and suffix not in TABLE_SUFFIXES:
        texts = list(lines)
        return iter([(range(1, len(texts) + 1), [(query.unnamed[0], texts)])])
    header = find_header(top, query)
    assert header is not None  # Only a log can lack one.
    if query.kind == "corpus":
        check_header(table, header, top)
    return delimited_steps(table, islice(lines, header.end, None), header, suffix)


def filled(lines: list[str]) -> list[str]:
    return [line for line in lines if skip(line) < len(line)]


def opening(lines: list[str]) -> str:
    return "".join(filled(lines)[:3])[:1000].lstrip("\ufeff \t")


def opens_json(top: list[str], suffix: str) -> bool:
    start = opening(top)
    return bool(_OPENS_JSON.match(start)) or (suffix in JSON_SUFFIXES and start[:1] in ("{", "["))


def json_document(table: Table, top: list[str], pieces: Iterator[str]) -> Iterator[Records] | None:
    """Read a file of JSON as one document. None if it has an object on each line instead."""
    first, *others = filled(top)
    if others and OBJECT.match(first):
        return None
    if suffix_of(table.path) in JSON_SUFFIXES[1:] and opening(top)[:1] == "{":
        pieces = whole_lines(pieces, table.path)
    return iter([document_records(table, join_within_limit(pieces, table.path))])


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
