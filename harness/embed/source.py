"""The texts of a corpus, read as they are needed: lines, or the cells of a column."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from harness.core.errors import InputError
from harness.core.words import counted
from harness.files.decode import iter_lines
from harness.files.doubts import warn
from harness.files.headers import NO_HEADER
from harness.files.table import Query, Table, Unsettled
from harness.files.tabular import JSON_SUFFIXES, read_steps, suffix_of
from harness.workloads.cells import read_strings

_MOST_WAITING = 1_000_000


class Entry(NamedTuple):
    place: str
    """Where it stands in the file, such as `line 3`."""
    text: str
    id: str | None = None


@dataclass(frozen=True)
class Source:
    path: Path
    text_column: str | None = None
    id_column: str | None = None
    encoding: str | None = None
    no_header: bool = False
    quoting: Literal["csv", "none"] | None = None

    def __post_init__(self) -> None:
        flags = {"id-column": self.id_column, "no-header": self.no_header, "quoting": self.quoting}
        for flag, given in flags.items():
            if given and not self.text_column:
                raise InputError(f"--{flag} needs a table. Name its texts too, with --text-column.")
        if self.no_header and suffix_of(self.path) in (*JSON_SUFFIXES, ".parquet"):
            raise InputError(f"--no-header is for CSV and TSV. {self.path} names its columns.")
        for flag, name in (("text", self.text_column), ("id", self.id_column)):
            if self.no_header and name and not name.isdecimal():
                raise InputError(
                    f"--{flag}-column {name}: with --no-header, give a position from 1."
                )

    @property
    def noun(self) -> str:
        return "text" if self.text_column else "line"

    def __iter__(self) -> Iterator[Entry]:
        if self.text_column:
            return self._cells(self.text_column)
        lines = enumerate(iter_lines(self.path, self.encoding), 1)
        return (Entry(f"line {number}", line) for number, line in lines)

    def _cells(self, column: str) -> Iterator[Entry]:
        """An empty cell keeps its row, so that the vectors line up with the table."""
        empty, first_empty = 0, ""
        for step in self._steps(column):
            texts = read_strings(step, step.find(column, "--text-column"))
            for row, (text, name) in enumerate(zip(texts, self._ids(step), strict=True)):
                if text is None:
                    empty, first_empty = empty + 1, first_empty or step.place(row)
                yield Entry(step.place(row), text or "", name)
        if empty:
            warn(
                f"{self.path}: {column} is missing in {counted(empty, 'row')}, first "
                f"{first_empty}. Each gets the vector of the empty text."
            )

    def _steps(self, column: str) -> Iterator[Table]:
        """In JSON, the first rows may lack the key, so they wait until a row shows it."""
        wanted = list(filter(None, [column, self.id_column]))
        query = Query(
            wanted, "corpus", self.encoding, header=not self.no_header, quoting=self.quoting
        )
        waiting = Table(self.path, query)
        for step in read_steps(self.path, query):
            rows = waiting.extended(step)
            try:
                if rows.names:
                    rows.find(column, "--text-column")
                    yield rows
                waiting = Table(self.path, query)
            except Unsettled:
                if not step or len(waiting := rows) > _MOST_WAITING:
                    raise
            except InputError as error:
                raise InputError(str(error) if self.no_header else f"{error} {NO_HEADER}") from None

    def _ids(self, step: Table) -> list[str | None]:
        """To the letter, since they are keys in somebody's database."""
        if not self.id_column:
            return [None] * len(step)
        key = step.find(self.id_column, "--id-column")
        step.require(key)
        # pandas writes whole numbers with a point. Large ones have lost digits by then.
        cells = [
            int(cell) if isinstance(cell, float) and cell.is_integer() and cell < 2**53 else cell
            for cell in step.columns[key]
        ]
        for row, cell in enumerate(cells):
            if type(cell) not in (str, int) or str(cell).splitlines() != [str(cell)]:
                cause = "not an ID. Give a whole number, or a string of one line."
                raise step.bad_cell(row, key, cause)
        return list(map(str, cells))
