"""Rows from CSV and TSV. Python's `csv` splits them.

A pasted table may have spaces, fences and short rows. In a corpus these are texts, or faults.
"""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice, repeat, tee

from harness.core.errors import InputError
from harness.core.words import counted
from harness.files.decode import MAX_LINE_CHARACTERS
from harness.files.headers import Header, two_quotings
from harness.files.table import ROWS_PER_STEP, Step, Table

Rows = Iterator[tuple[int, list[str]]]
"""Each row's cells, with the line on which it starts."""
_NO_SEPARATOR = "\ud800"  # No decoded text has it.
_ROWS_AHEAD = 1000
_TOTAL = re.compile(r"(grand )?totals?:?|sum(me)?:?|gesamt:?", re.IGNORECASE)


class _Misquoted(InputError):
    pass


def delimited_steps(
    table: Table, lines: Iterator[str], header: Header, suffix: str
) -> Iterator[Step]:
    """`lines` are those after the header, with their endings."""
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
    """The two readings agree until a cell opens with a quote."""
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
    least = exact * max((number for number, name in enumerate(names, 1) if name), default=0)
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
