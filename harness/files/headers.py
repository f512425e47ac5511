"""Where a CSV or TSV table begins, what parts its cells, and what its columns are called.

`csv.Sniffer` fails on titles and on one column. Here the names that are wanted show the header.
"""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from harness.core.errors import InputError
from harness.core.words import counted
from harness.files.doubts import warn
from harness.files.table import Query, Table, column_key, shown

MAX_LINES_ABOVE_HEADER = 50
_SEPARATORS = "\t,;|"  # A tab first, so that commas are plain text in a file of one column.
_STAMP = re.compile(r"\d\d:\d\d|\d{9}")
_BARE = re.compile(r"(?!.* /)\d[^=]{0,40}")
NO_HEADER = "If the file has no header, say embed --no-header, and give the columns' positions."


class Header(NamedTuple):
    end: int
    """The number of lines before the data."""
    separator: str
    names: list[str]
    known: int = 0
    """How many of the names are wanted."""
    quoted: bool = False


def find_header(top: Sequence[str], query: Query) -> Header | None:
    """None if no line could be one, as in a log whose lines all have a time."""
    splits = [
        Header(number, separator, cells, _known(cells, query), line.startswith('"'))
        for number, line in enumerate(top[: MAX_LINES_ABOVE_HEADER + 1], 1)
        if line.strip()
        for separator in _SEPARATORS
        if (cells := _rows([line[:100_000]], separator)[0])
    ]
    if not splits:
        return Header(0, ",", [])
    named = [each for each in splits if query.kind != "log" or not _STAMP.search(top[each.end - 1])]
    # A line such as `Date,2024-01-31` above the table has one known name, and a value.
    best = max(named, key=lambda each: (each.known, not _has_digits(each)), default=splits[0])
    if best.known and named:
        return best
    first = max(splits[: len(_SEPARATORS)], key=lambda each: len(each.names))
    if len(first.names) == len(query.unnamed) and all(map(_BARE.fullmatch, first.names)):
        return Header(first.end - 1, first.separator, list(query.unnamed))
    widest = max(splits[: 5 * len(_SEPARATORS)], key=lambda each: len(each.names))
    last = next(each for each in reversed(splits) if each.separator == widest.separator)
    is_prose = len(last.names) != len(widest.names) or any(n.count(" ") > 2 for n in widest.names)
    return None if query.kind == "log" and (is_prose or widest not in named) else widest


def check_header(table: Table, header: Header, top: Sequence[str]) -> None:
    """In a corpus, a row must not pass for the header, nor the rows above it for a title."""
    width, wanted = len(header.names), table.query.wanted
    above = [_rows([line], header.separator)[0] for line in top[: header.end - 1]]
    titles = [cells for cells in above if "".join(cells).strip() and cells[0][:4] != "sep="]
    follows_row = titles if width == 1 else above and sum(map(bool, above[-1])) == width
    # pandas names columns 0 and 1 if they have no names.
    by_position = any(name.isdecimal() and int(name[:9]) <= width for name in wanted)
    if header.known and (
        (follows_row and (by_position or header.known == 1))
        or (by_position and not all(name.isdecimal() for name in header.names if name))
    ):
        raise InputError(
            f"{table.path}, line {header.end}: {shown(top[header.end - 1].strip())} may be the "
            f"header, or a row. {NO_HEADER} If it is the header, remove the lines above it."
        )
    if titles and header.known:
        warn(
            f"{table.path}: line {header.end} is taken for the header, so the "
            f"{counted(len(titles), 'line')} above it gave no text. {NO_HEADER}"
        )


def numbered_header(table: Table, top: Sequence[str], is_tsv: bool) -> Header:
    """For a table that has none: the separator is the one that parts its first rows alike."""
    lines = [line for line in top[:20] if line.strip()]
    rows = {each: _rows(lines, each, table.query.quoting != "none") for each in _SEPARATORS}
    widths = {each: [len(row) for row in rows[each] if any(row)] for each in _SEPARATORS}
    parting = [each for each in _SEPARATORS if widths[each] and widths[each][0] > 1]
    even = [each for each in parting if len(set(widths[each][:10])) == 1]
    if len(even) > 1 and not is_tsv:
        raise InputError(
            f"{table.path}: both {even[0]!r} and {even[1]!r} part its first rows alike. Add a "
            "header, or name the file .tsv if tabs part its cells."
        )
    separator = "\t" if is_tsv else next(iter(even or parting), "\t")
    width = next(iter(widths[separator]), 1)
    plain_width = lines[0].count("\t") + 1 if lines else width
    if separator == "\t" and not table.query.quoting and plain_width != width:
        raise two_quotings(table, top.index(lines[0]) + 1)
    return Header(0, separator, [str(position + 1) for position in range(width)])


def two_quotings(table: Table, line: int) -> InputError:
    return InputError(
        f"{table.path}, line {line}: a cell opens with a quotation mark, and the file can be read "
        "in two ways. Say embed --quoting none if such marks are part of the texts, or --quoting "
        "csv if they enclose cells. For other commands, save the file as JSON Lines."
    )


def _rows(lines: Sequence[str], separator: str, quoted: bool = True) -> list[list[str]]:
    if quoted:
        with suppress(csv.Error):
            return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    return [line.rstrip("\r\n").split(separator) for line in lines]


def _known(cells: list[str], query: Query) -> int:
    # `,text` is a nameless index and a column, though its key is that of the name alone.
    names = [cell for cell in cells if cell.strip() == cell.strip().strip(_SEPARATORS)]
    return len(query.keys.intersection(map(column_key, names)))


def _has_digits(header: Header) -> bool:
    return any(name[:1].isdigit() for name in header.names)
