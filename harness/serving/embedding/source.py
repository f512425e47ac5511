"""The texts of a corpus, read as they are needed: lines, or the cells of a column."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from harness.model.pooling import Floats
from harness.serving.embedding.texts import Offline, RecentTexts, RefusedText, Tally, windows
from harness.system.errors import InputError
from harness.system.inputs import iter_lines
from harness.traces.tables.cells import read_strings
from harness.traces.tables.delimited import NO_HEADER
from harness.traces.tables.reading import JSON_SUFFIXES, TABLE_SUFFIXES, read_steps, suffix_of
from harness.traces.tables.table import Query, Table, Unsettled

_MOST_WAITING = 1_000_000


class Entry(NamedTuple):
    place: str
    """Where it stands in the file, such as `line 3`."""
    text: str
    id: str | None = None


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
        for flag, name in (*(("text", name) for name in self._columns), ("id", self.id_column)):
            if self.no_header and name and not name.isdecimal():
                raise InputError(
                    f"--{flag}-column {name}: with --no-header, give a position from 1."
                )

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
        return (Entry(f"line {number}", line) for number, line in lines)

    def _cells(self) -> Iterator[Entry]:
        """Give each row an entry, even an empty one, so that the vectors line up with the table."""
        for step in self._steps():
            keys = [step.find(column, "--text-column") for column in self._columns]
            rows = zip(*(read_strings(step, key) for key in keys), strict=True)
            for row, (cells, name) in enumerate(zip(rows, self._ids(step), strict=True)):
                if None in cells and not self.missing_as_empty:
                    raise step.fault(
                        row,
                        f"{self._columns[cells.index(None)]} is missing. Fill it in or remove the "
                        "row, or say --missing-as-empty to take it for the empty text.",
                    )
                yield Entry(step.place(row), " ".join(filter(None, cells)), name)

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


class Feed:
    """Work is done and kept in whole windows, so a resumed run forms an unbroken run's batches."""

    def __init__(self, source: Source, fault_of: Callable[[Entry], str | None]) -> None:
        self._path, self._entries, self._fault_of = source.path, iter(source), fault_of
        self._digest = hashlib.sha256()
        self._recent = RecentTexts()

    @property
    def digest(self) -> str:
        """Of the texts that have been skipped or embedded."""
        return self._digest.hexdigest()

    def skip(self, finished: Floats) -> Iterator[list[Entry]]:
        """Pass over the texts of these rows, and remember them as an unbroken run would."""
        rows = zip(finished, self._entries, strict=False)
        while step := list(islice(rows, 1024)):
            for row, entry in step:
                vector, _ = self._recent.recall(entry.text)
                vector[:] = row.tobytes()
            yield self._done([entry for _, entry in step])

    def embed(
        self, offline: Offline, on_progress: Callable[[float], None]
    ) -> Iterator[tuple[list[Entry], Floats, Tally]]:
        """Each window with its vectors, and the tally up to its end.

        A fault in the source is raised only once the windows before it are done.
        """
        pending: deque[Entry] = deque()
        faults: list[InputError] = []
        # The encoder starts a window before it hands back the last, so its own tally runs ahead.
        tallies: dict[int, Tally] = {}

        def checked() -> Iterator[str]:
            for entry in self._entries:
                if fault := self._fault_of(entry):
                    raise InputError(fault)
                pending.append(entry)
                yield entry.text

        def texts() -> Iterator[str]:
            try:
                for window in windows(checked()):
                    yield from window
                    tallies[offline.tally.texts] = replace(offline.tally)
            except InputError as error:
                faults.append(error)

        done = 0
        try:
            for block in offline.vectors(texts(), on_progress, self._recent):
                done += len(block)
                entries = self._done([pending.popleft() for _ in block])
                yield entries, block, tallies.pop(done, replace(offline.tally))
        except RefusedText as error:
            place = pending[error.index - done].place
            raise InputError(f"{self._path}, {place}: {error.cause}") from None
        if faults:
            raise faults[0]

    def _done(self, entries: list[Entry]) -> list[Entry]:
        for entry in entries:
            data = entry.text.encode(errors="surrogatepass")
            self._digest.update(b"%d:%b" % (len(data), data))
        return entries
