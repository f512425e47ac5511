"""When a log's requests arrived: their stamps, less their durations, spread if they are coarse.

Among columns of times, a start wins over an end, and a finer clock over a coarser. Names decide
first, and then values.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, time
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise, repeat
from operator import sub
from typing import Any, NamedTuple

from harness.scheduling.request import NS_PER_MS, NS_PER_S
from harness.system.errors import InputError, warn
from harness.system.messages import counted
from harness.tools.logs.columns import UNIT_WORDS, find_column, with_units
from harness.traces.making import random_stream
from harness.traces.options import LogOptions
from harness.traces.tables.table import Number, Table, Unsettled, column_key, is_number
from harness.traces.trace import MAX_TIME_NS

NATIVE_TIME = "arrivalms"
START_KEYS = with_units(
    *("arrival", "arrivaltime", "arrivedat", "receivedat", "starttime", "startedat"),
    *("requestcreationtime", "requeststarttime", "starttimestamp"),
)
STAMP_KEYS = with_units("timestamp", "time", "ts", "datetime", "createdat")
"""These may mark either end of a request."""
END_KEYS = with_units("endtime", "endedat", "finishedat", "completedat")
DURATION_ENDINGS = with_units(
    *("duration", "latency", "elapsed", "took", "timetaken", "totaltime", "requesttime"),
    *("responsetime", "processingtime"),
)
_STEMS = {*START_KEYS, *STAMP_KEYS, *END_KEYS, *DURATION_ENDINGS, "deadline", "cancel"}
UNIT_NS = {"s": NS_PER_S, "ms": NS_PER_MS, "us": 1_000, "ns": 1}
TICK_NS = {"minute": 60 * NS_PER_S, "second": NS_PER_S}
EXTRA_KEYS = tuple(f"extra{number}" for number in range(1, 7))
_EVIDENTLY_EPOCH_NS = 100_000_000 * NS_PER_S
_PART = re.compile(r"(\d{1,15}(?:\.\d{1,15})?) ?(s|ms|[uµμ]s|ns|m|h)")
_WITH_UNITS = re.compile(rf"\s*(?:{_PART.pattern}){{1,3}}\s*")
_PART_NS = UNIT_NS | {"µs": 1000, "μs": 1000, "m": 60 * NS_PER_S, "h": 3600 * NS_PER_S}
_ROUNDED = re.compile(r"\d(?:[.,]\d{1,5})?E\+(?:09|1\d)")
_NO_DURATION = (None, "", "-", "-1", -1)
# nginx and AWS give these in seconds.
_IN_SECONDS = ("requesttime", "upstreamresponsetime", "targetprocessingtime")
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
    key, duration, is_start = find_clock(table, given)
    rules = {"layout": layout} if (layout := table.layout or _public_layout(table)) else {}
    if key is None:
        if given.spread:
            raise InputError(f"--spread: {table.path} has no times to spread. Drop the flag.")
        return [0] * len(table), rules | {"arrivals": "all at once"}
    times_ns, unit = _stamps_ns(table, key, given)
    name, tick = table.names[key], _coarse_unit(times_ns)
    native = (key, unit) == (NATIVE_TIME, "ms")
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
            f"{table.path}: the times in {name} are whole {tick}s, so each {tick}'s requests seem "
            f"to come in one burst. Spread them within their {tick}: trace import --spread."
        )
    if duration:
        if unknown := [n for n, cell in enumerate(table.columns[duration]) if cell in _NO_DURATION]:
            warn(
                f"{table.path}: {table.names[duration]} is missing in "
                f"{counted(len(unknown), 'row')}, first {table.place(unknown[0])}. "
                "There, the end is taken for the arrival."
            )
        times_ns = list(map(sub, times_ns, _durations_ns(table, duration, given)))
        rules["arrivals"] = f"{name} less {table.names[duration]}"
    elif is_start and not native:
        rules["arrivals"] = name
    elif not is_start and (doubt := _sign_of_ends(table, key, times_ns)):
        warn(f"{table.path}: {doubt} Ends taken for arrivals hide the bursts.")
    start_ns = min(times_ns)
    earliest = table.place(times_ns.index(start_ns))
    if not native or duration or start_ns >= _EVIDENTLY_EPOCH_NS:
        times_ns = [time_ns - start_ns for time_ns in times_ns]
    _check_span(table, key, times_ns, f"Compare it with the earliest, at {earliest}.")
    return times_ns, rules


def rough_arrivals_ns(table: Table, given: LogOptions) -> list[int]:
    """Read the arrivals from an arbitrary start, before any spreading, and with no warnings."""
    key, duration, _ = find_clock(table, given)
    times_ns = _stamps_ns(table, key, given)[0] if key else [0] * len(table)
    return list(map(sub, times_ns, _durations_ns(table, duration, given))) if duration else times_ns


def delays_ns(table: Table, given: LogOptions, role: str) -> Iterable[int | None]:
    """Read the deadlines or the cancellations, which count from each request's arrival."""
    bare = role if find_clock(table, given).key == NATIVE_TIME else ""
    for name in filter(None, map(table.names.get, (bare, f"{role}s"))):
        if not _unit_in_name(name):
            raise InputError(f"{table.path}: the column {name} has no unit. Call it {role}_ms.")
    if not (key := find_column(table, given, role)):
        return repeat(None)
    unit_ns = UNIT_NS[_unit_in_name(table.names[key]) or "ms"]
    delays = [None if n is None else _in_ns(n, unit_ns) for n in table.read_numbers(key)]
    _check_span(table, key, delays, "It counts from the request's arrival.")
    return delays


def _durations_ns(table: Table, key: str, given: LogOptions) -> list[int]:
    """Read durations. Cells such as 1m2s have their own units, and numbers the column's."""
    cells = [None if cell in _NO_DURATION else cell for cell in table.columns[key]]
    spelled = [isinstance(cell, str) and _WITH_UNITS.fullmatch(cell) for cell in cells]
    plain = [None if found else cell for cell, found in zip(cells, spelled, strict=True)]
    numbers = table.with_column(key, plain).read_numbers(key)
    unit = given.duration_unit or _unit_in_name(table.names[key])
    if not unit and key not in _IN_SECONDS and any(numbers):
        raise _no_unit(table, key, "--duration-unit s|ms|us|ns")
    durations_ns = [
        sum(_in_ns(Decimal(part), _PART_NS[own]) for part, own in _PART.findall(found[0]))
        if found
        else _in_ns(number or 0, UNIT_NS[unit or "s"])
        for found, number in zip(spelled, numbers, strict=True)
    ]
    _check_span(table, key, durations_ns, "It is the time that one request took.")
    return durations_ns


def _stamps_ns(table: Table, key: str, given: LogOptions) -> tuple[list[int], str | None]:
    """A column of times, and its unit if it holds numbers."""
    table.require(key)
    cells = table.columns[key]
    if isinstance(cells[0], str) and ":" in cells[0] and not is_number(cells[0]):
        if "date" in table.columns and key != "date" and ":" in cells[0][:3]:
            table.require("date")
            pairs = zip(table.columns["date"], cells, strict=True)
            table = table.with_column(key, [f"{day} {time}" for day, time in pairs])
        return _dates_ns(table, key, given.date_order), None
    numbers = table.read_numbers(key)
    table.with_column(key, numbers).require(key)
    if not (unit := given.time_unit or _unit_in_name(table.names[key])):
        span, public = (min(numbers), max(numbers)), _public_layout(table)
        fits = (u for u, ns in UNIT_NS.items() if all(_in_ns(n, ns) in _EPOCH_NS for n in span))
        unit = next(fits, _PUBLIC[public][1] if public and key == "timestamp" else None)
    if not unit:
        raise _no_unit(table, key, "--time-unit s|ms|us|ns, or days for a spreadsheet's dates")
    if all(isinstance(cell, str) and _ROUNDED.fullmatch(cell) for cell in cells):
        cause = "which a spreadsheet has rounded. Save the column with all its digits."
        raise table.bad_cell(0, key, cause)
    if unit == "days":  # A spreadsheet keeps milliseconds.
        return [_in_ns(days, 86_400_000) * NS_PER_MS for days in numbers], unit
    return list(map(_in_ns, numbers, repeat(UNIT_NS[unit]))), unit


def _in_ns(number: Number, unit_ns: int) -> int:
    """Convert to the nearest nanosecond, exactly even for an epoch time."""
    product = number * unit_ns
    if isinstance(number, float) and product > 1e14:
        product = Decimal(repr(number)) * unit_ns
    return round(product)


def _unit_in_name(name: str) -> str | None:
    """The unit that a column's name ends with, as in `sent_ms` or `Sent (ms)`."""
    key, tail = column_key(name), name.lower().rstrip(")] ")
    for word, unit in UNIT_WORDS.items():
        # A bare s makes a plural as often as a unit: `timestamps` says nothing.
        joined = word != "s" and key.endswith(word) and key.removesuffix(word) in _STEMS
        if joined or tail.endswith(tuple(mark + word for mark in "_ ([-/.")):
            return unit
    return None


def _no_unit(table: Table, key: str, flag: str) -> InputError:
    return InputError(
        f"{table.path}: the column {table.names[key]} does not show its unit. End its name with "
        f"the unit, as in arrival_ms, or say which: trace import {flag}."
    )


def _check_span(table: Table, key: str, times_ns: list[Any], remedy: str) -> None:
    if (latest_ns := max(filter(None, times_ns), default=0)) > MAX_TIME_NS:
        cause = f"which makes a span of over ten years. {remedy} Check the unit too."
        raise table.bad_cell(times_ns.index(latest_ns), key, cause)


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


def _sign_of_ends(table: Table, key: str, times_ns: list[int]) -> str | None:
    """Say why the times may mark the requests' ends, and what to do then."""
    # Lines are written as requests end, so times that often go back a little are starts.
    steps_back = sum(0 < one - then < 60 * NS_PER_S for one, then in pairwise(times_ns[:1000]))
    shuffled = steps_back >= 3 and 0.1 < steps_back / len(times_ns[:1000]) < 0.5
    if key not in END_KEYS and (shuffled or "httprequestlatency" in table.names):
        return None  # So is the timestamp beside Google Cloud's httpRequest.latency.
    for other, name in table.names.items():
        # An access log's added fields have no names, but nginx writes three decimals.
        bare = other in EXTRA_KEYS and re.fullmatch(r"\d+\.\d{3}", str(table.cells(other)[0]))
        if other != key and (bare or other.endswith(tuple(DURATION_ENDINGS))):
            return (
                f"{name} looks like a duration, and most logs stamp the end of a request. If "
                f"{table.names[key]} marks the end, say: trace import --duration-column {name}"
                f"{' --duration-unit s' if bare else ''}."
            )
    if table.layout == "access-log":
        remedy = "For nginx, add rt=$request_time to its log_format."
        return f"Apache stamps the start of a request, but nginx its end. {remedy}"
    remedy = "Name the starts with trace import --time-column, or durations with --duration-column."
    return f"{table.names[key]} marks the end of a request. {remedy}" if key in END_KEYS else None


class Clock(NamedTuple):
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


def _public_layout(table: Table) -> str | None:
    return next((name for name, (keys, _) in _PUBLIC.items() if keys <= set(table.columns)), None)


def _time_column(table: Table, given: LogOptions, samples: dict[str, _Sample]) -> str | None:
    """Choose the column of starts if there is one, or of ends if the user gives a duration."""

    def beats(one: _Sample, other: _Sample) -> bool:
        early, late = (other, one) if given.duration_column else (one, other)
        finer = _gaps(one, other) and _tick_ns(one) <= _tick_ns(other)
        return _precedes(early, late) or bool(finer and not _precedes(late, early))

    starts = [([NATIVE_TIME], ()), (START_KEYS, _MAYBE_STARTS)]
    stamps = [(STAMP_KEYS, _NGINX_TIMES), *(([key], ()) for key in (*_NGINX_TIMES, "date"))]
    ends = [(END_KEYS, ())]
    for sure, possible in [*ends, *stamps] if given.duration_column else [*starts, *stamps, *ends]:
        rivals = {key: samples[key] for key in (*sure, *possible) if key in samples}
        if not given.time_column and all(key in rivals for key in sure if key in table.columns):
            for key, sample in rivals.items():
                if all(beats(sample, other) for other in rivals.values()):
                    return key
        if found := find_column(table, given, "time", sure):
            return found
    return None


def _sample(table: Table, key: str, given: LogOptions) -> _Sample:
    """Read a column's first times. Empty unless they are dates or epochs, which can be compared."""
    if rows := [row for row, cell in enumerate(table.columns[key][:1000]) if cell is not None]:
        with suppress(InputError):
            found, _ = _stamps_ns(table.select(rows), key, replace(given, time_unit=None))
            if all(time_ns in _EPOCH_NS for time_ns in found):
                return dict(zip(rows, found, strict=True))
    return {}


def _precedes(one: _Sample, other: _Sample) -> bool:
    """Whether one column's times are earlier, by more than the rounding of either explains."""
    gaps = _gaps(one, other)
    return bool(gaps) and min(gaps) > -_tick_ns(other) and max(gaps) >= _tick_ns(one)


def _gaps(one: _Sample, other: _Sample) -> list[int]:
    """Subtract two columns' times. Empty if they cannot be times of the same calls."""
    gaps = [other[row] - one[row] for row in one.keys() & other.keys()]
    return gaps if all(abs(gap) < _LONGEST_CALL_NS for gap in gaps) else []


def _tick_ns(sample: _Sample) -> int:
    """The coarsest unit that the times are all whole numbers of."""
    return next(tick for tick in UNIT_NS.values() if not any(t % tick for t in sample.values()))


def _dates_ns(table: Table, key: str, order: str | None) -> list[int]:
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
    table: Table, key: str, day_rows: dict[str, int], given: str | None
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
