"""A trace from a built-in name, a trace file or a request log."""

from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import repeat
from pathlib import Path
from typing import Annotated, Any

import msgspec

from harness.core.collector import without_collector
from harness.core.errors import InputError
from harness.files.decode import can_read_twice
from harness.files.logs.records import OPERATION, PARENT, SPAN
from harness.files.numbers import read_counts, read_numbers, times
from harness.files.places import builtins, locate
from harness.files.table import MAX_ROWS, Query, Table, Unsettled
from harness.files.tabular import read_steps
from harness.workloads.calls import unpack_calls, with_lists
from harness.workloads.cells import read_classes, read_names, read_strings
from harness.workloads.clocks import KNOWN_DURATIONS, TIME_NAMES, find_clock
from harness.workloads.filters import METRIC_KEYS, ROUTE_ENDINGS, RowFilter
from harness.workloads.layouts import (
    CONTENT_NAMES,
    NATIVE_TIME,
    UNIT_NS,
    Columns,
    content_columns,
    find_column,
    unit_in_name,
)
from harness.workloads.sieve import ROWS_PER_SIFT, Sieve, Window
from harness.workloads.times import (
    EXTRA_KEYS,
    TICK_NS,
    check_span,
    read_arrivals,
    rough_arrivals_ns,
)
from harness.workloads.trace import FORMAT, MAX_TOKENS, Arrival, Trace, arrivals

_SIDE_NAMES = (
    *(*KNOWN_DURATIONS.values(), *ROUTE_ENDINGS, *METRIC_KEYS, *EXTRA_KEYS),
    *(OPERATION, SPAN, PARENT),
)
"""Columns that bear on how the others are read."""


class _Meta(msgspec.Struct):
    origin: dict[str, str] = {}
    utilisation: Annotated[float, msgspec.Meta(gt=0, le=100)] | None = None


def read_trace(
    name_or_path: str | Path,
    columns: Columns | None = None,
    *,
    times_alone: bool = False,
    around: Window | None = None,
    seed: int = 0,
) -> Trace:
    """With `times_alone`, the caller has its own lengths or texts, and the file's are not read.

    With `around`, requests that this window does not need may be missing. `seed` is for spreading.
    """
    path, given = locate("trace", name_or_path), columns or Columns()
    margin_ns = 2 * max(TICK_NS.values()) if given.spread else 0
    with without_collector():
        sieve = Sieve(around or Window(), margin_ns, can_read_twice(path))
        table, meta, rules = _read_rows(path, given, sieve, times_alone)
        calls = _calls(table, given)
        arrivals_ns, time_rules = read_arrivals(table, given, calls, seed)
        requests = _requests(table, given, arrivals_ns, calls, times_alone)
        name = path.stem if path in builtins("trace").values() else path.name
        return Trace(name, requests, meta.origin | time_rules | rules, meta.utilisation)


def _read_rows(
    path: Path, given: Columns, sieve: Sieve, times_alone: bool
) -> tuple[Table, _Meta, dict[str, str]]:
    """The rows that are requests, what the file says of itself, and the rules that chose them."""
    rows = RowFilter(given, times_alone)
    named = [value for flag, value in vars(given).items() if flag.endswith("_column") and value]
    query = Query(
        [*named, *TIME_NAMES, *CONTENT_NAMES, "meta"],
        "log",
        given.encoding,
        unnamed=[given.time_column or "time"],
        also=[*_SIDE_NAMES, *(each.name for each in rows.conditions.values())],
        pattern=given.pattern,
    )
    table, due = Table(path, query), ROWS_PER_SIFT
    metas: list[_Meta] = []
    with closing(read_steps(path, query)) as steps:
        for step in steps:
            # Only the end of the file shows which spans are nested, and so count for nothing.
            sifts = sieve.window != Window() and step.layout != "opentelemetry"
            if step and sifts and len(table) >= due:
                try:
                    table = rows.requests(table)
                    if table:
                        table = table.select(sieve.sift(rough_arrivals_ns(table, given)))
                except Unsettled:
                    if len(table) > MAX_ROWS // 4:
                        raise
                due = 2 * len(table) + ROWS_PER_SIFT
            metas = [*metas, *_metas(step)][:2]
            table = table.extended(with_lists(rows.matching(step)))
    if table.layout == "tei" and not table.rows_read:
        raise InputError(
            f"{path} is a log of TEI in which no call has a total_time. Log at the level info and "
            "without --disable-spans."
        )
    if given.pattern and not table.rows_read:
        raise InputError(f"--pattern fits no line of {path}. Try a shorter one first.")
    if table or (table.names and not table.columns):
        table = rows.outermost(rows.requests(table))
    rows.check(table)
    if sieve.window.start_s and sieve.lost_rows(rough_arrivals_ns(table, given)):
        again = Sieve(sieve.window, sieve.margin_ns, True, sieve.lead_ns)
        return _read_rows(path, given, again, times_alone)
    rules = rows.conclude(table)
    # Where traces were joined, no one's rules describe the whole.
    return table, metas[0] if len(metas) == 1 else _Meta(), rules


def _metas(step: Table) -> Iterable[_Meta]:
    """It may ride on any row, so that a trace survives being sorted by other tools."""
    for row, cell in enumerate(step.columns.get("meta", ())):
        if isinstance(cell, dict) and isinstance(cell.get("format"), int):
            if cell["format"] > FORMAT:
                raise InputError(
                    f"{step.path} has format {cell['format']}, from a newer release; this one "
                    f"reads format {FORMAT}. Upgrade batch-budget."
                )
            try:
                # By way of JSON, since it must be fit to be written again.
                yield msgspec.json.decode(msgspec.json.encode(cell), type=_Meta)
            except ValueError as error:
                raise step.fault(row, f"meta is damaged ({error}). Correct or remove it.") from None


def _calls(table: Table, given: Columns) -> list[str | None]:
    key = find_column(table, given, "call")
    calls: list[str | None] = read_names(table, key) if key else [None] * len(table)
    if not given.renumber:
        return calls
    numbers: dict[str, str] = {}
    return [call and numbers.setdefault(call, f"c{len(numbers) + 1}") for call in calls]


def _requests(
    table: Table, given: Columns, arrivals_ns: list[int], calls: list[str | None], times_alone: bool
) -> tuple[Arrival, ...]:
    id_key = None if given.renumber else find_column(table, given, "id")
    names = read_names(table, id_key) if id_key else repeat(None)
    ids = [name or str(number) for name, number in zip(names, table.numbers, strict=False)]
    text, length = content_columns(table, given)
    if unpacked := unpack_calls(table, text, length):
        rows, _, texts, lengths = map(list, zip(*unpacked, strict=True))
        ids = [f"{ids[row]}.{member}" if member else ids[row] for row, member, *_ in unpacked]
        calls = [
            calls[row] or (n and f"row{table.numbers[row]}") or None for row, n, *_ in unpacked
        ]
        arrivals_ns = [arrivals_ns[row] for row in rows]
        # Token IDs give lengths, so a column for them is needed even where the file has none.
        text, length = text or "text", length or "tokens"
        table = table.select(rows).with_column(length, lengths).with_column(text, texts)
        for row, pair in enumerate(zip(texts, lengths, strict=True)):
            if pair in ((None, None), (None, "")) and not times_alone:
                raise table.fault(row, "a list of inputs has a gap. Fill it in, or remove it.")
    if id_key and len(set(ids)) < len(ids):
        first_rows: dict[str, int] = {}
        row = next(row for row, name in enumerate(ids) if first_rows.setdefault(name, row) != row)
        raise table.fault(
            row,
            f"the id {ids[row][:60]!r} is also that of {table.place(first_rows[ids[row]])}. Give "
            "each request its own, or number them afresh: trace import --renumber.",
        )

    def optional(key: str | None, read: Callable[[Table, str], list[Any]]) -> Iterable[Any]:
        return read(table, key) if key else repeat(None)

    def counts(table: Table, key: str) -> list[int | None]:
        return read_counts(table, key, MAX_TOKENS, given.decimal)

    return arrivals(
        len(ids),
        ids,
        arrivals_ns,
        optional(None if times_alone else text, read_strings),
        optional(None if times_alone else length, counts),
        optional(find_column(table, given, "class"), read_classes),
        _delays_ns(table, given, "deadline"),
        _delays_ns(table, given, "cancel"),
        optional(find_column(table, given, "output"), counts),
        calls,
    )


def _delays_ns(table: Table, given: Columns, role: str) -> Iterable[int | None]:
    bare = role if find_clock(table, given).key == NATIVE_TIME else ""
    for name in filter(None, map(table.names.get, (bare, f"{role}s"))):
        if not unit_in_name(name):
            raise InputError(f"{table.path}: the column {name} has no unit. Call it {role}_ms.")
    if not (key := find_column(table, given, role)):
        return repeat(None)
    unit_ns = UNIT_NS[unit_in_name(table.names[key]) or "ms"]
    numbers = read_numbers(table, key, given.decimal)
    delays = [None if number is None else times(number, unit_ns) for number in numbers]
    check_span(table, key, delays, "It counts from the request's arrival.")
    return delays
