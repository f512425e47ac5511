"""When a log's requests arrived: their stamps, less their durations, spread if they are coarse.

Among columns of times, a start wins over an end, and a finer clock over a coarser. Names decide
first, and then values.
"""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, time
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise, repeat
from operator import sub
from typing import Any

from harness.scheduling.request import NS_PER_MS, NS_PER_S
from harness.system.errors import InputError, warn
from harness.system.messages import counted
from harness.tools.logs.columns import (
    DURATION_ENDINGS,
    END_KEYS,
    NATIVE_TIME,
    STAMP_KEYS,
    START_KEYS,
    UNIT_NS,
    DateOrder,
    LogOptions,
    find_column,
    unit_in_name,
)
from harness.traces.making import random_stream
from harness.traces.tables.cells import exact_product, is_number, read_numbers
from harness.traces.tables.table import Table, Unsettled
from harness.traces.trace import MAX_TIME_NS

TICK_NS = {"minute": 60 * NS_PER_S, "second": NS_PER_S}
EXTRA_KEYS = tuple(f"extra{number}" for number in range(1, 7))
_EVIDENTLY_EPOCH_NS = 100_000_000 * NS_PER_S
_PART = re.compile(r"(\d{1,15}(?:\.\d{1,15})?) ?(s|ms|[uµμ]s|ns|m|h)")
_WITH_UNITS = re.compile(rf"\s*(?:{_PART.pattern}){{1,3}}\s*")
_PART_NS = UNIT_NS | {"µs": 1000, "μs": 1000, "m": 60 * NS_PER_S, "h": 3600 * NS_PER_S}
_NO_DURATION = (None, "", "-", "-1", -1)
# nginx and AWS give these in seconds.
_IN_SECONDS = ("requesttime", "upstreamresponsetime", "targetprocessingtime")
_ERASES = "Ends taken for arrivals hide the bursts."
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
_STAMP = re.compile(
    r"(?s)([^:]{0,60}+(?<=\d{4}):|[^:]{0,60})"  # In an access log, a colon follows the year.
    r"(?<!\d)(\d{1,2}:\d\d)(?::([0-5]\d|60)(?:[.,](\d+))?)?(?![\d.:])"
    r"(?:\s*([AaPp])\.?[Mm]\b\.?)?\s*((?:[A-Z]{1,5}\b)?(?:[-+]\d\d(?::?\d\d)?)?)(.*)"
)
_FILLER = re.compile(r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|\b(?:at|utc)\b|(?<=\d)[a-z]{1,2}\b")
_CLEAR = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
_ORDERS = {"day-first": ("%d %m %Y", "%d %m %y"), "month-first": ("%m %d %Y", "%m %d %y")}
_REMEDY = "Write it as 2024-01-31 18:15:46.5, or as a number."


def read_arrivals(
    table: Table, given: LogOptions, calls: list[str | None], seed: int
) -> tuple[list[int], dict[str, str]]:
    """The times, and the rules by which they were read if the file is not a plain trace."""
    clock, layout = find_clock(table, given), table.layout or public_layout(table)
    key, rules = clock.key, {"layout": layout} if layout else {}
    if key is None:
        if given.spread:
            raise InputError(f"--spread: {table.path} has no times to spread. Drop the flag.")
        return [0] * len(table), rules | {"arrivals": "all at once"}
    times_ns, unit = stamps_ns(table, key, given)
    native, tick = key == NATIVE_TIME and unit == "ms", _coarse_unit(times_ns)
    if unit and not native:
        rules["time_unit"] = unit
    if given.spread:
        if not tick:
            raise InputError(
                f"--spread: the times in {table.path} are finer than whole seconds. Drop the flag."
            )
        times_ns = _spread(times_ns, calls, TICK_NS[tick], seed)
        rules["spread"] = f"within each {tick}, seed {seed}"
    elif tick and not native and any(len(each) > 1 for each in _by_time(times_ns, calls).values()):
        warn(
            f"{table.path}: the times in {table.names[key]} are whole {tick}s, so each {tick}'s "
            f"requests seem to come in one burst. Spread them within their {tick}: "
            "trace import --spread."
        )
    if clock.duration:
        if unknown := [n for n, c in enumerate(table.columns[clock.duration]) if c in _NO_DURATION]:
            warn(
                f"{table.path}: {table.names[clock.duration]} is missing in "
                f"{counted(len(unknown), 'row')}, first {table.place(unknown[0])}. "
                "There, the end is taken for the arrival."
            )
        times_ns = list(map(sub, times_ns, _durations_ns(table, clock.duration, given)))
        rules["arrivals"] = f"{table.names[key]} less {table.names[clock.duration]}"
    elif not clock.is_start:
        _warn_if_ends(table, key, times_ns)
    elif not native:
        rules["arrivals"] = table.names[key]
    start_ns = min(times_ns)
    earliest = table.place(times_ns.index(start_ns))
    if not native or clock.duration or start_ns >= _EVIDENTLY_EPOCH_NS:
        times_ns = [time_ns - start_ns for time_ns in times_ns]
    check_span(table, key, times_ns, f"Compare it with the earliest, at {earliest}.")
    return times_ns, rules


def rough_arrivals_ns(table: Table, given: LogOptions) -> list[int]:
    """Read the arrivals from an arbitrary start, before any spreading, and with no warnings."""
    clock = find_clock(table, given)
    times_ns = stamps_ns(table, clock.key, given)[0] if clock.key else [0] * len(table)
    if clock.duration:
        return list(map(sub, times_ns, _durations_ns(table, clock.duration, given)))
    return times_ns


def check_span(table: Table, key: str, times_ns: list[Any], remedy: str) -> None:
    if (latest_ns := max(filter(None, times_ns), default=0)) > MAX_TIME_NS:
        cause = f"which makes a span of over ten years. {remedy} Check the unit too."
        raise table.bad_cell(times_ns.index(latest_ns), key, cause)


def _durations_ns(table: Table, key: str, given: LogOptions) -> list[int]:
    """Read durations. Cells such as 1m2s have their own units, and numbers the column's."""
    cells = [None if cell in _NO_DURATION else cell for cell in table.columns[key]]
    spelled = [isinstance(cell, str) and _WITH_UNITS.fullmatch(cell) for cell in cells]
    plain = [None if found else cell for cell, found in zip(cells, spelled, strict=True)]
    numbers = read_numbers(table.with_column(key, plain), key, given.decimal)
    unit = given.duration_unit or unit_in_name(table.names[key])
    if not unit and key not in _IN_SECONDS and any(numbers):
        raise InputError(
            f"{table.path}: the column {table.names[key]} does not show its unit. "
            "Say which: trace import --duration-unit s|ms|us|ns."
        )
    durations_ns = [
        sum(exact_product(Decimal(part), _PART_NS[own]) for part, own in _PART.findall(found[0]))
        if found
        else exact_product(number or 0, UNIT_NS[unit or "s"])
        for found, number in zip(spelled, numbers, strict=True)
    ]
    check_span(table, key, durations_ns, "It is the time that one request took.")
    return durations_ns


def _coarse_unit(times_ns: list[int]) -> str | None:
    """The coarse unit that the times are all whole numbers of, if there is one."""
    if any(time_ns % NS_PER_S for time_ns in times_ns):
        return None
    minutes = all((time_ns - times_ns[0]) % TICK_NS["minute"] == 0 for time_ns in times_ns)
    return "minute" if minutes and len(set(times_ns)) > 2 else "second"


def _by_time(times_ns: list[int], calls: list[str | None]) -> dict[int, dict[object, list[int]]]:
    """For each time, the rows of each call."""
    found: dict[int, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, (time_ns, call) in enumerate(zip(times_ns, calls, strict=True)):
        found[time_ns][call or row].append(row)
    return found


def _spread(times_ns: list[int], calls: list[str | None], tick_ns: int, seed: int) -> list[int]:
    """Spread times at random within their tick. Rows keep their order, and calls stay whole."""
    spread, first_ns = list(times_ns), min(times_ns)
    for time_ns, rows_by_call in _by_time(times_ns, calls).items():
        # A generator for each tick, so that a window's arrivals are those of the whole log.
        rng = random_stream(seed, f"spread {time_ns - first_ns}")
        offsets_ns = sorted(rng.randrange(0, tick_ns, 1000) for _ in rows_by_call)
        for offset_ns, rows in zip(offsets_ns, rows_by_call.values(), strict=True):
            for row in rows:
                spread[row] += offset_ns
    return spread


def _warn_if_ends(table: Table, key: str, times_ns: list[int]) -> None:
    """Warn if the times may mark the requests' ends, since no duration was subtracted."""
    # Lines are written as requests end, so times that often go back a little are starts.
    steps_back = sum(0 < one - then < 60 * NS_PER_S for one, then in pairwise(times_ns[:1000]))
    shuffled = steps_back >= 3 and 0.1 < steps_back / len(times_ns[:1000]) < 0.5
    if key not in END_KEYS and (shuffled or "httprequestlatency" in table.names):
        return  # So is the timestamp beside Google Cloud's httpRequest.latency.
    durations = [other for other in table.names if other.endswith(tuple(DURATION_ENDINGS))]
    # An access log's added fields have no names, but nginx writes durations with three decimals.
    extras = {other: str(table.columns[other][0]) for other in EXTRA_KEYS if other in table.columns}
    durations += [other for other, cell in extras.items() if re.fullmatch(r"\d+\.\d{3}", cell)]
    time = table.names[key]
    if duration := next((other for other in durations if other != key), None):
        name, unit = table.names[duration], " --duration-unit s" if duration in EXTRA_KEYS else ""
        warn(
            f"{table.path}: {name} looks like a duration, and most logs stamp the end of a "
            f"request. {_ERASES} If {time} marks the end, say: trace import "
            f"--duration-column {name}{unit}."
        )
    elif table.layout == "access-log":
        warn(
            f"{table.path}: Apache stamps the start of a request, but nginx its end. {_ERASES} "
            "For nginx, add rt=$request_time to its log_format."
        )
    elif key in END_KEYS:
        warn(
            f"{table.path}: {time} marks the end of a request. {_ERASES} Name a column of starts "
            "with trace import --time-column, or one of durations with --duration-column."
        )


@dataclass(frozen=True)
class Clock:
    key: str | None
    """A batch file has none: it is handed in at once."""
    duration: str | None
    is_start: bool


def find_clock(table: Table, given: LogOptions) -> Clock:
    """Choose the columns of times and durations. The choice holds until the columns change."""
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


def stamps_ns(table: Table, key: str, given: LogOptions) -> tuple[list[int], str | None]:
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
        fits = (
            u
            for u, ns in UNIT_NS.items()
            if all(exact_product(end, ns) in _EPOCH_NS for end in span)
        )
        unit = next(fits, _PUBLIC[public][1] if public and key == "timestamp" else None)
    if not unit:
        raise InputError(
            f"{table.path}: the column {table.names[key]} does not show its unit. Call it "
            "arrival_ms if it is in milliseconds, or say: trace import --time-unit s|ms|us|ns."
        )
    return list(map(exact_product, numbers, repeat(UNIT_NS[unit]))), unit


def _time_column(table: Table, given: LogOptions, samples: dict[str, _Sample]) -> str | None:
    """Choose the column of starts if there is one, or of ends if the user gives a duration."""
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


def _sample(table: Table, key: str, given: LogOptions) -> _Sample:
    """Read a column's first times. Empty unless they are dates or epochs, which can be compared."""
    rows = [row for row, cell in enumerate(table.columns[key][:1000]) if cell is not None]
    with suppress(InputError):
        found = (
            stamps_ns(table.select(rows), key, replace(given, time_unit=None))[0] if rows else []
        )
        if all(time_ns in _EPOCH_NS for time_ns in found):
            return dict(zip(rows, found, strict=True))
    return {}


def _beats(one: _Sample, other: _Sample, given: LogOptions) -> bool:
    early, late = (other, one) if given.duration_column else (one, other)
    finer = _tick_ns(one) <= _tick_ns(other)
    return _precedes(early, late) or (
        finer and bool(_gaps(one, other)) and not _precedes(late, early)
    )


def _precedes(one: _Sample, other: _Sample) -> bool:
    """Whether one column's times are earlier, by more than the rounding of either explains."""
    if not (gaps := _gaps(one, other)):
        return False
    return min(gaps) > -_tick_ns(other) and max(gaps) >= _tick_ns(one)


def _gaps(one: _Sample, other: _Sample) -> list[int]:
    """Subtract two columns' times. Empty if they cannot be times of the same calls."""
    gaps = [other[row] - one[row] for row in one.keys() & other.keys()]
    return gaps if all(abs(gap) < _LONGEST_CALL_NS for gap in gaps) else []


def _tick_ns(sample: _Sample) -> int:
    """The coarsest unit that the times are all whole numbers of."""
    return next(
        tick for tick in (NS_PER_S, NS_PER_MS, 1) if not any(t % tick for t in sample.values())
    )


def read_dates(table: Table, key: str, order: DateOrder | None = None) -> list[int]:
    """Read dates as nanoseconds since 1970 or since midnight, whatever the machine's zone.

    General date parsers keep microseconds only, and guess day against month afresh for each cell.
    So `strptime` reads each distinct day and minute once, and one order must fit the whole column.
    """
    day_rows: dict[str, int] = {}
    zone_rows: dict[str, int] = {}
    days, clock_ns = [], []
    last: object = None
    for row, cell in enumerate(table.columns[key]):
        if not (found := isinstance(cell, str) and _STAMP.fullmatch(cell)):
            raise table.bad_cell(row, key, f"not a date with a time of day. {_REMEDY}")
        before, minute, seconds, fraction, half, zone, after = found.groups("")
        if last != (last := (before, minute, half, zone, after)):
            try:
                minute_ns = _minute_s(minute, half, zone) * NS_PER_S
            except ValueError:
                raise table.bad_cell(row, key, f"which is no time of day. {_REMEDY}") from None
            zone_rows.setdefault(zone, row)
            day = day_rows.setdefault(f"{before} {after}", row)
        days.append(day)
        clock_ns.append(minute_ns + int(seconds + fraction[:9].ljust(9, "0")))
    offsets = {_offset_s(zone) for zone in zone_rows}
    if len(zone_rows) > 1 and (None in offsets or ("" in zone_rows and offsets != {0})):
        row = next(row for zone, row in zone_rows.items() if not zone or _offset_s(zone) is None)
        cause = "and other rows have another time zone. Give each an offset such as +01:00."
        raise table.bad_cell(row, key, cause)
    if "".join(day_rows).strip():
        midnights_ns = _midnights_ns(table, key, day_rows, order or table.settled.get(key))
        return [midnights_ns[day] + time_ns for day, time_ns in zip(days, clock_ns, strict=True)]
    if max(clock_ns) - min(clock_ns) > 12 * 3600 * NS_PER_S:
        row = clock_ns.index(min(clock_ns))
        raise table.bad_cell(row, key, "which may be before or after midnight. Add the dates.")
    return clock_ns


@lru_cache(8192)
def _minute_s(minute: str, half: str, zone: str) -> int:
    clock = datetime.strptime(minute, "%H:%M")
    if half and clock.hour > 12:
        raise ValueError(minute)
    hour = clock.hour % 12 + 12 * (half in "Pp") if half else clock.hour
    return hour * 3600 + clock.minute * 60 - (_offset_s(zone) or 0)


def _offset_s(zone: str) -> int | None:
    """Return a zone's offset. None for a name such as CST, which several zones share."""
    if (plain := re.sub("^(Z|UTC|GMT)", "", zone))[:1].isalpha():
        return None
    offset = time.fromisoformat(f"00:00{plain}").utcoffset()
    return int(offset.total_seconds()) if offset else 0


def _midnights_ns(
    table: Table, key: str, day_rows: dict[str, int], given: DateOrder | None
) -> dict[int, int]:
    """Date each day's first row, under the one order of day and month that suits them all."""
    readings = {
        order: {row: _midnight_ns(day, order, bool(given)) for day, row in day_rows.items()}
        for order in ([given] if given else _ORDERS)
    }
    faults = {order: [r for r, ns in each.items() if ns < 0] for order, each in readings.items()}
    if not (orders := [order for order in readings if not faults[order]]):
        cause = f"not a clear date, or not like the others. {_REMEDY} For 01.31.2024, say: "
        remedy = "trace import --date-order month-first."
        raise table.bad_cell(max(map(min, faults.values())), key, cause + remedy)
    if len(orders) == 1:
        table.settled[key] = orders[0]
    one, other = readings[orders[0]], readings[orders[-1]]
    for row in one:
        if one[row] - one[0] != other[row] - other[0]:
            cause = "which is ambiguous: the day or the month may come first. Say which: "
            remedy = "trace import --date-order day-first or month-first."
            raise Unsettled(table.bad_cell(row, key, cause + remedy))
    return one


def _midnight_ns(day: str, order: str, given: bool) -> int:
    """Parse a day; negative if it is unclear. With dots, the day is first unless `given`."""
    parts = re.findall(r"\d+|(?<![^\W\d])[^\W\d_]{1,3}", _FILLER.sub(" ", day.lower()))
    ordered = _ORDERS["day-first" if "." in day and not given else order]
    # In 24-01-31, the year may come first or last.
    for form in () if re.search(r"\b\d\d-\d\d-\d\d(?!\d)", day) else (*_CLEAR, *ordered):
        with suppress(ValueError):
            midnight = datetime.strptime(" ".join(parts), form).replace(tzinfo=UTC)
            return int(midnight.timestamp()) * NS_PER_S
    return -1
