"""Columns of dates and times of day, to the nanosecond, whatever the machine's zone.

General date parsers keep microseconds only, and guess day against month afresh for each cell. So
`strptime` reads each distinct day and minute once, and one order must fit the whole column.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime, time
from functools import lru_cache
from typing import Literal

from harness.scheduling.request import NS_PER_S
from harness.traces.tables.table import Table, Unsettled

DateOrder = Literal["day-first", "month-first"]

_STAMP = re.compile(
    r"(?s)([^:]{0,60}+(?<=\d{4}):|[^:]{0,60})"  # In an access log, a colon follows the year.
    r"(?<!\d)(\d{1,2}:\d\d)(?::([0-5]\d|60)(?:[.,](\d+))?)?(?![\d.:])"
    r"(?:\s*([AaPp])\.?[Mm]\b\.?)?\s*((?:[A-Z]{1,5}\b)?(?:[-+]\d\d(?::?\d\d)?)?)(.*)"
)
_FILLER = re.compile(r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|\b(?:at|utc)\b|(?<=\d)[a-z]{1,2}\b")
_CLEAR = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
_ORDERS = {"day-first": ("%d %m %Y", "%d %m %y"), "month-first": ("%m %d %Y", "%m %d %y")}
_REMEDY = "Write it as 2024-01-31 18:15:46.5, or as a number."


def read_dates(table: Table, key: str, order: DateOrder | None = None) -> list[int]:
    """Nanoseconds since 1970, or since midnight. A time with no zone is taken as written."""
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
    """None for a name such as CST, which several zones share."""
    if (plain := re.sub("^(Z|UTC|GMT)", "", zone))[:1].isalpha():
        return None
    offset = time.fromisoformat(f"00:00{plain}").utcoffset()
    return int(offset.total_seconds()) if offset else 0


def _midnights_ns(
    table: Table, key: str, day_rows: dict[str, int], given: DateOrder | None
) -> dict[int, int]:
    """By the first row of each day, under the one order of day and month that suits them all."""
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
    """Negative if it is no clear date. With dots, the day is first unless the user says not."""
    parts = re.findall(r"\d+|(?<![^\W\d])[^\W\d_]{1,3}", _FILLER.sub(" ", day.lower()))
    ordered = _ORDERS["day-first" if "." in day and not given else order]
    # In 24-01-31, the year may come first or last.
    for form in () if re.search(r"\b\d\d-\d\d-\d\d(?!\d)", day) else (*_CLEAR, *ordered):
        with suppress(ValueError):
            midnight = datetime.strptime(" ".join(parts), form).replace(tzinfo=UTC)
            return int(midnight.timestamp()) * NS_PER_S
    return -1
