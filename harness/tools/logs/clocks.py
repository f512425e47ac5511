"""Which column of a log tells the time best, and what it says.

A start wins over an end, and a finer clock over a coarser. Names decide first, and then values.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import repeat

from harness.scheduling.request import NS_PER_MS, NS_PER_S
from harness.system.errors import InputError
from harness.tools.logs.columns import (
    END_KEYS,
    NATIVE_TIME,
    STAMP_KEYS,
    START_KEYS,
    UNIT_NS,
    Columns,
    find_column,
    unit_in_name,
)
from harness.tools.logs.dates import read_dates
from harness.traces.tables.numbers import is_number, read_numbers, times
from harness.traces.tables.table import Table

# These are starts only if they hold dates or epoch times. The first two are Traefik's.
_MAYBE_STARTS = ("startutc", "startlocal", "start", "started", "begin", "requeststart")
_NGINX_TIMES = ("msec", "timeiso8601", "timelocal")
TIME_NAMES = (*START_KEYS, *_MAYBE_STARTS, *STAMP_KEYS, *_NGINX_TIMES, *END_KEYS, "date")
KNOWN_DURATIONS = {"tei": "totaltime", "access-log": "requesttime", "ollama": "latency"}
"""The log formats that stamp a request's end, and the column that says how long it took."""
# The columns that identify a public trace, and the unit of its times if they are numbers.
_PUBLIC = {
    "azure": ({"timestamp", "contexttokens", "generatedtokens"}, None),
    "mooncake": ({"timestamp", "inputlength", "outputlength"}, "ms"),
    "burstgpt": ({"timestamp", "requesttokens", "responsetokens"}, "s"),
}
# The years 2010 to 2040: a span so narrow that a number fits it in one unit at most.
_EPOCH_NS = range(1_262_304_000 * NS_PER_S, 2_240_611_200 * NS_PER_S)
_LONGEST_CALL_NS = 600 * NS_PER_S
_Sample = dict[int, int]
"""Some rows' times."""


@dataclass(frozen=True)
class Clock:
    key: str | None
    """A batch file has none: it is handed in at once."""
    duration: str | None
    is_start: bool


def find_clock(table: Table, given: Columns) -> Clock:
    """The choice holds while the file has the same columns, whichever rows are at hand."""
    if (columns := tuple(table.columns)) in table.settled:
        clock: Clock = table.settled[columns]
        return clock
    keys = [key for key in TIME_NAMES if key in table.columns]
    samples = {key: each for key in keys if len(keys) > 1 and (each := _sample(table, key, given))}
    key = _time_column(table, given, samples)
    if not key and (table.layout != "openai-batch" or given.duration_column):
        what = "end times, for --duration-column" if given.duration_column else "arrival times"
        raise table.lacks(
            f"column of {what}",
            "Name it with trace import --time-column NAME. For a log of lines, give --pattern.",
        )
    known = KNOWN_DURATIONS.get(table.layout or "", "") if key == "time" else ""
    duration = find_column(
        table, given, "duration", ["requesttime" if key in _NGINX_TIMES else known]
    )
    if given.duration_unit and not duration:
        raise InputError("--duration-unit has no column to apply to. Add --duration-column NAME.")
    ends = [samples[other] for other in END_KEYS if other in samples]
    is_start = bool(re.search("start|beg[ia]n|arriv|receivedat|requestcreation", key or "")) or any(
        _precedes(samples.get(key or "", {}), end) for end in ends
    )
    table.settled[columns] = clock = Clock(key, duration, is_start)
    return clock


def public_layout(table: Table) -> str | None:
    return next((name for name, (keys, _) in _PUBLIC.items() if keys <= set(table.columns)), None)


def stamps_ns(table: Table, key: str, given: Columns) -> tuple[list[int], str | None]:
    """A column of times, and its unit if it holds numbers."""
    table.require(key)
    cells = table.columns[key]
    if isinstance(cells[0], str) and ":" in cells[0] and not is_number(cells[0]):
        if "date" in table.columns and key != "date" and ":" in cells[0][:3]:
            table.require("date")
            pairs = zip(table.columns["date"], cells, strict=True)
            table = table.with_column(key, [f"{day} {time}" for day, time in pairs])
        return read_dates(table, key, given.date_order), None
    numbers = read_numbers(table, key, given.decimal)
    table.with_column(key, numbers).require(key)
    unit = given.time_unit or unit_in_name(table.names[key])
    if not unit:
        span, public = (min(numbers), max(numbers)), public_layout(table)
        fits = (u for u, ns in UNIT_NS.items() if all(times(end, ns) in _EPOCH_NS for end in span))
        unit = next(fits, _PUBLIC[public][1] if public and key == "timestamp" else None)
    if not unit:
        raise InputError(
            f"{table.path}: the column {table.names[key]} does not show its unit. Call it "
            "arrival_ms if it is in milliseconds, or say: trace import --time-unit s|ms|us|ns."
        )
    return list(map(times, numbers, repeat(UNIT_NS[unit]))), unit


def _time_column(table: Table, given: Columns, samples: dict[str, _Sample]) -> str | None:
    """A request's start if the log has it, or its end if the user gives a duration."""
    starts = [([NATIVE_TIME], ()), (START_KEYS, _MAYBE_STARTS)]
    stamps = [(STAMP_KEYS, _NGINX_TIMES), *(([key], ()) for key in (*_NGINX_TIMES, "date"))]
    ends = [(END_KEYS, ())]
    for sure, possible in [*ends, *stamps] if given.duration_column else [*starts, *stamps, *ends]:
        rivals = {key: samples[key] for key in (*sure, *possible) if key in samples}
        if not given.time_column and all(key in rivals for key in sure if key in table.columns):
            for key, sample in rivals.items():
                if all(_beats(sample, other, given) for other in rivals.values()):
                    return key
        if found := find_column(table, given, "time", sure):
            return found
    return None


def _sample(table: Table, key: str, given: Columns) -> _Sample:
    """Empty unless the column holds dates or epoch times, which alone can be compared."""
    rows = [row for row, cell in enumerate(table.columns[key][:1000]) if cell is not None]
    with suppress(InputError):
        found = (
            stamps_ns(table.select(rows), key, replace(given, time_unit=None))[0] if rows else []
        )
        if all(time_ns in _EPOCH_NS for time_ns in found):
            return dict(zip(rows, found, strict=True))
    return {}


def _beats(one: _Sample, other: _Sample, given: Columns) -> bool:
    early, late = (other, one) if given.duration_column else (one, other)
    finer = _tick_ns(one) <= _tick_ns(other)
    return _precedes(early, late) or (
        finer and bool(_gaps(one, other)) and not _precedes(late, early)
    )


def _precedes(one: _Sample, other: _Sample) -> bool:
    """By more than the rounding of either explains."""
    if not (gaps := _gaps(one, other)):
        return False
    return min(gaps) > -_tick_ns(other) and max(gaps) >= _tick_ns(one)


def _gaps(one: _Sample, other: _Sample) -> list[int]:
    """Empty if the two cannot be times of the same calls."""
    gaps = [other[row] - one[row] for row in one.keys() & other.keys()]
    return gaps if all(abs(gap) < _LONGEST_CALL_NS for gap in gaps) else []


def _tick_ns(sample: _Sample) -> int:
    """The coarsest unit that the times are all whole numbers of."""
    return next(
        tick for tick in (NS_PER_S, NS_PER_MS, 1) if not any(t % tick for t in sample.values())
    )
