"""Reading CSV and TSV: finding the header and the separator. Python's `csv` splits the rows."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, repeat, tee
from typing import NamedTuple

from harness.system.errors import InputError, warn
from harness.system.inputs import MAX_LINE_CHARACTERS
from harness.system.messages import counted
from harness.traces.tables.table import ROWS_PER_STEP, Query, Step, Table, column_key, shown

MAX_LINES_ABOVE_HEADER = 50
_SEPARATORS = "\t,;|"  # A tab first, so that commas are plain text in a file of one column.
_STAMP = re.compile(r"\d\d:\d\d|\d{9}")
_BARE = re.compile(r"(?!.* /)\d[^=]{0,40}")
NO_HEADER = "If the file has no header, say embed --no-header, and give the columns' positions."
Rows = Iterator[tuple[int, list[str]]]
"""Each row's cells, with the line on which it starts."""
_NO_SEPARATOR = "\ud800"  # No decoded text has it.
_ROWS_AHEAD = 1000
_TOTAL = re.compile(r"(grand )?totals?:?|sum(me)?:?|gesamt:?", re.IGNORECASE)


class Header(NamedTuple):
    end: int
    """The number of lines before the data."""
    separator: str
    names: list[str]
    known: int = 0
    """How many of the names are wanted."""
    quoted: bool = False
    doubtful: bool = False
    """No name is known, and it looks like a line of a log."""


def find_header(top: Sequence[str], query: Query) -> Header:
    """Find the header among the first lines: the one with the most names that are wanted."""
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
    widest = max(splits[: 5 * len(_SEPARATORS)], key=_width)
    last = next(each for each in reversed(splits) if each.separator == widest.separator)
    is_prose = len(last.names) != len(widest.names) or any(n.count(" ") > 2 for n in widest.names)
    return widest._replace(doubtful=is_prose or widest not in named)


def check_header(table: Table, header: Header, top: Sequence[str]) -> None:
    """Refuse a corpus in which a row may pass for the header, or rows above it for a title."""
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
    """Number a headless table's columns. Its separator is the one that parts its rows alike."""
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


def _width(header: Header) -> tuple[bool, int]:
    """A spreadsheet pads a title to its table's width, with empty cells."""
    return sum(map(bool, header.names)) > 1, len(header.names)


def _has_digits(header: Header) -> bool:
    return any(name[:1].isdigit() for name in header.names)


class _Misquoted(InputError):
    pass


def steps(table: Table, lines: Iterator[str], header: Header, suffix: str) -> Iterator[Step]:
    """Read the rows in steps. `lines` are those after the header, with their endings."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    exact, width = table.query.kind == "corpus", len(header.names)
    table.separator = separator = header.separator
    table.note(header.names)
    kept = [(index, name) for index, name in enumerate(header.names) if table.query.keeps(name)]
    yield [], [(name, []) for _, name in kept]
    if exact and width == 1 and suffix != ".tsv":
        separator = _NO_SEPARATOR
    if not exact:
        lines = map(str.replace, lines, repeat("\r\n"), repeat("\n"))
    # Most programs write TSV without quoting, so there a cell may well open with a quote.
    in_doubt = separator == "\t" or (separator == _NO_SEPARATOR and suffix != ".csv")
    if table.query.quoting == "none":
        rows = _plain(table, lines, separator, header.end + 1)
    elif table.query.quoting == "csv" or header.quoted or not in_doubt:
        rows = _quoted(table, lines, separator, header.end + 1)
    else:
        rows = _either(table, lines, separator, header.end + 1, width)
    rows = _full(table, rows, header.names)
    last: list[str] = []
    empty = "" if exact else None
    while kept and (step := list(islice(rows, ROWS_PER_STEP))):
        cells = [
            (name, [(row[index] or empty) if row else None for _, row in step])
            for index, name in kept
        ]
        yield [place for place, _ in step], cells
        place, last = step[-1]
    filled = [cell.strip() for cell in last if cell.strip()]
    if not exact and len(filled) > 1 and _TOTAL.fullmatch(filled[0]) and filled[1][0].isdigit():
        raise InputError(f"{table.path}, line {place}: this looks like a row of totals. Remove it.")


def _plain(table: Table, lines: Iterator[str], separator: str, start: int) -> Rows:
    texts = (line.rstrip("\r\n") for line in lines)
    return enumerate((text.split(separator) if text else [] for text in texts), start)


def _quoted(table: Table, lines: Iterator[str], separator: str, start: int) -> Rows:
    loose = table.query.kind != "corpus"
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=loose, strict=True)
    place = start
    try:
        for cells in reader:
            yield place, cells
            place = start + reader.line_num
    except csv.Error as error:
        raise _Misquoted(
            f"{table.path}, line {place}: a quote or a line break is out of place ({error}). Put "
            "the whole cell in quotes, and double each quote within it. If quotation marks are "
            "part of the texts, say embed --quoting none."
        ) from None


def _either(table: Table, lines: Iterator[str], separator: str, start: int, width: int) -> Rows:
    """Read rows with no quoting until a cell opens with a quote, and then in the likelier way."""
    for place, line in enumerate(lines, start):
        cells = text.split(separator) if (text := line.rstrip("\r\n")) else []
        if '"' in line and any(cell.startswith('"') for cell in cells):
            yield from _likelier(table, chain([line], lines), separator, place, width)
            return
        yield place, cells


def _likelier(table: Table, lines: Iterator[str], separator: str, start: int, width: int) -> Rows:
    """The reading under which the next rows fit the header."""

    def misfits(rows: list[tuple[int, list[str]]]) -> int:
        return sum(0 < len(row) < width or any(row[width:]) for _, row in rows)

    lines, one, other = tee(lines, 3)
    plain = list(islice(_plain(table, one, separator, start), _ROWS_AHEAD))
    try:
        quoted = list(islice(_quoted(table, other, separator, start), _ROWS_AHEAD))
    except _Misquoted:
        return _plain(table, lines, separator, start)
    lead = misfits(plain) - misfits(quoted)
    joins_lines = [place for place, _ in plain] != [place for place, _ in quoted]
    if not lead and (joins_lines or (separator == "\t" and not table.query.quoting)):
        raise two_quotings(table, start)
    return (_plain if lead < 0 else _quoted)(table, lines, separator, start)


def _full(table: Table, rows: Rows, names: list[str]) -> Rows:
    """Give each row that is not blank a cell for each name.

    In a corpus of one column, a blank line between rows may be a row too. It comes with no cell.
    """
    exact, width, blank_lines = table.query.kind == "corpus", len(names), list[int]()
    # In a corpus, a short row may be half of a text with a line break.
    least = max((n for n, name in enumerate(names, 1) if name), default=0) if exact else 0
    for place, cells in rows:
        if len(cells) != width or not cells[0][:1].isalnum():
            text = "".join(cells)
            if exact:
                blank = not text or (text.isspace() and len(cells) < width)
            else:
                blank = text.strip() in ("", "```")
            # Quotes alone are how a table of one column tells an empty cell from a blank line.
            if blank and (width > 1 or cells != [""]):
                if exact and width == 1:
                    blank_lines.append(place)
                continue
            if len(cells) < least or "".join(cells[width:]).strip("" if exact else None):
                raise InputError(
                    f"{table.path}, line {place}: the row has {counted(len(cells), 'cell')}, and "
                    f"the table {width}. Put quotes around each cell that holds "
                    f"{table.separator!r} or a line break."
                )
            cells += [""] * (width - len(cells))
        if blank_lines:
            yield from ((line, []) for line in blank_lines)
            blank_lines = []
        yield place, cells
