"""The texts of a corpus, read as they are needed: lines, or the cells of a column."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.serving.embedding.texts import Entry
from harness.system.errors import InputError
from harness.system.inputs import iter_lines
from harness.traces.tables.delimited import NO_HEADER
from harness.traces.tables.reading import JSON_SUFFIXES, TABLE_SUFFIXES, read_steps, suffix_of
from harness.traces.tables.table import Query, Table, Unsettled

_MOST_WAITING = 1_000_000


@dataclass(frozen=True)
class Source:
    path: Path
    text_column: str | tuple[str, ...] | None = None
    """The cells of several are joined with a space."""
    id_column: str | None = None
    encoding: str | None = None
    no_header: bool = False
    quoting: Literal["csv", "none"] | None = None
    missing_as_empty: bool = False

    def __post_init__(self) -> None:
        suffix = suffix_of(self.path)
        if suffix in (*TABLE_SUFFIXES, ".parquet") and not self.text_column:
            raise InputError(
                f"{self.path} is a table. Name its column of texts with --text-column. To embed "
                "each whole line instead, give - as the file, and feed it to standard input."
            )
        of_cells = {"--no-header": self.no_header, "--quoting": self.quoting}
        of_tables = {"--id-column": self.id_column, "--missing-as-empty": self.missing_as_empty}
        for flag, given in (of_cells | of_tables).items():
            if given and not self.text_column:
                raise InputError(f"{flag} needs a table. Name its texts too, with --text-column.")
            if given and flag in of_cells and suffix in (*JSON_SUFFIXES, ".parquet"):
                raise InputError(f"{flag} is for CSV and TSV, and {self.path} is neither. Drop it.")

    @property
    def _columns(self) -> tuple[str, ...]:
        named = self.text_column or ()
        return (named,) if isinstance(named, str) else named

    @property
    def noun(self) -> str:
        return "text" if self.text_column else "line"

    def __iter__(self) -> Iterator[Entry]:
        if self.text_column:
            return self._cells()
        lines = enumerate(iter_lines(self.path, self.encoding), 1)
        return (Entry(f"{self.path}, line {number}", line) for number, line in lines)

    def _cells(self) -> Iterator[Entry]:
        """Give each row an entry, even an empty one, so that the vectors line up with the table."""
        for step in self._steps():
            keys = [step.find(column, "--text-column") for column in self._columns]
            rows = zip(*(step.read_texts(key) for key in keys), strict=True)
            for row, (cells, name) in enumerate(zip(rows, self._ids(step), strict=True)):
                if None in cells and not self.missing_as_empty:
                    raise step.fault(
                        row,
                        f"{self._columns[cells.index(None)]} is missing. Fill it in or remove the "
                        "row, or say --missing-as-empty to take it for the empty text.",
                    )
                yield Entry(f"{self.path}, {step.place(row)}", " ".join(filter(None, cells)), name)

    def _steps(self) -> Iterator[Table]:
        """In JSON, the first rows may lack a key, so they wait until a row shows it."""
        wanted = list(filter(None, [*self._columns, self.id_column]))
        query = Query(
            wanted, "corpus", self.encoding, header=not self.no_header, quoting=self.quoting
        )
        waiting = Table(self.path, query)
        for step in read_steps(self.path, query):
            rows = waiting.extended(step)
            try:
                if rows or rows.names:
                    for column in self._columns:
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
