"""Opening a file of rows, whichever format it has."""

import re
from collections.abc import Collection, Sequence
from itertools import chain
from pathlib import Path

from harness.core.errors import InputError, missing_extra
from harness.files.decode import iter_chunks, split_lines
from harness.files.delimited import fill_from_delimited
from harness.files.json_rows import PREAMBLE, fill_from_json
from harness.files.table import ROWS_PER_STEP, Table, column_key

_OPENS_JSON = re.compile(r"""\{\s*["'}]|\{\s*\w+\s*:|\[\s*(?:[\[{\]"]|[-\d.e]+\s*[,\]])""")


def read_table(
    path: Path, wanted: Collection[str], unnamed: Sequence[str] = (), *, prose: bool = False
) -> Table:
    """The `wanted` columns that the file has. A dotted name reaches into nested JSON.

    `unnamed` names the columns of a file of bare values. With `prose`, a file that is neither
    JSON nor named as CSV or TSV holds one value on each line.
    """
    table = Table(path, frozenset(map(column_key, wanted)))
    if _is_parquet(path):
        _fill_from_parquet(table)
        return table
    chunks = iter_chunks(path)
    head = next(chunks, "")
    chunks = chain([head], chunks)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    start = PREAMBLE.match(head)
    opens_json = start and _OPENS_JSON.match(head, start.end())
    if suffix in (".json", ".jsonl", ".ndjson") and head.lstrip().startswith(("{", "[")):
        opens_json = start
    if opens_json and not (prose and suffix in (".txt", ".md")):
        fill_from_json(table, head, chunks, [name for name in wanted if "." in name], unnamed)
    elif prose and suffix not in (".csv", ".tsv", ".json", ".jsonl", ".ndjson"):
        lines = enumerate(split_lines(chunks, path), 1)
        kept = {number: text for number, line in lines if (text := line.strip())}
        table.extend(list(kept), [(unnamed[0], list(kept.values()))])
    else:
        fill_from_delimited(table, split_lines(chunks, path), unnamed)
    return table


def _is_parquet(path: Path) -> bool:
    try:
        # A look into a pipe would use up its first bytes.
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(5) == b"PAR1\x15"
    except OSError:
        return False  # The text reader meets the same fault, and explains it.


def _fill_from_parquet(table: Table) -> None:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra(f"Reading {table.path}, a Parquet file,", "parquet") from None

    def cells(column: pyarrow.Array) -> list[object]:
        # Python's datetime would drop the nanoseconds.
        exact = pyarrow.types.is_temporal(column.type) or pyarrow.types.is_decimal(column.type)
        return list((column.cast("string") if exact else column).to_pylist())

    table.unit = "row"
    try:
        file = pyarrow.parquet.ParquetFile(table.path)
        table.names.update({column_key(name): name for name in file.schema_arrow.names})
        names = [name for name in file.schema_arrow.names if column_key(name) in table.wanted]
        for batch in file.iter_batches(16 * ROWS_PER_STEP, columns=names):
            places = range(len(table) + 1, len(table) + 1 + batch.num_rows)
            table.extend(places, zip(batch.schema.names, map(cells, batch.columns), strict=True))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"cannot read {table.path} as Parquet: {error} Export it again.") from None
