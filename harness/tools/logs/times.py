"""When a log's requests arrived: their stamps, less their durations, spread if they are coarse."""

import re
from collections import defaultdict
from decimal import Decimal
from itertools import pairwise
from operator import sub
from typing import Any

from harness.scheduling.request import NS_PER_S
from harness.system.errors import InputError, warn
from harness.system.messages import counted
from harness.tools.logs.clocks import find_clock, public_layout, stamps_ns
from harness.tools.logs.columns import (
    DURATION_ENDINGS,
    END_KEYS,
    NATIVE_TIME,
    UNIT_NS,
    Columns,
    unit_in_name,
)
from harness.traces.generate import stream
from harness.traces.tables.numbers import read_numbers, times
from harness.traces.tables.table import Table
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


def read_arrivals(
    table: Table, given: Columns, calls: list[str | None], seed: int
) -> tuple[list[int], dict[str, str]]:
    """The times, and the rules by which they were read if the file is not a plain trace."""
    clock, layout = find_clock(table, given), table.layout or public_layout(table)
    key, rules = clock.key, {"layout": layout} if layout else {}
    if key is None:
        if given.spread:
            raise InputError(f"--spread: {table.path} has no times to spread. Drop the flag.")
        return [0] * len(table), rules | {"arrivals": "all at once"}
    times_ns, unit = stamps_ns(table, key, given)
    native, tick = key == NATIVE_TIME and unit == "ms", _tick(times_ns)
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
        _doubt_ends(table, key, times_ns)
    elif not native:
        rules["arrivals"] = table.names[key]
    start_ns = min(times_ns)
    earliest = table.place(times_ns.index(start_ns))
    if not native or clock.duration or start_ns >= _EVIDENTLY_EPOCH_NS:
        times_ns = [time_ns - start_ns for time_ns in times_ns]
    check_span(table, key, times_ns, f"Compare it with the earliest, at {earliest}.")
    return times_ns, rules


def rough_arrivals_ns(table: Table, given: Columns) -> list[int]:
    """From an arbitrary start, before any spreading, and with no warnings."""
    clock = find_clock(table, given)
    times_ns = stamps_ns(table, clock.key, given)[0] if clock.key else [0] * len(table)
    if clock.duration:
        return list(map(sub, times_ns, _durations_ns(table, clock.duration, given)))
    return times_ns


def check_span(table: Table, key: str, times_ns: list[Any], remedy: str) -> None:
    if (latest_ns := max(filter(None, times_ns), default=0)) > MAX_TIME_NS:
        cause = f"which makes a span of over ten years. {remedy} Check the unit too."
        raise table.bad_cell(times_ns.index(latest_ns), key, cause)


def _durations_ns(table: Table, key: str, given: Columns) -> list[int]:
    """Cells such as 1.5ms or 1m2s have units of their own. Plain numbers have the column's."""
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
        sum(times(Decimal(part), _PART_NS[own]) for part, own in _PART.findall(found[0]))
        if found
        else times(number or 0, UNIT_NS[unit or "s"])
        for found, number in zip(spelled, numbers, strict=True)
    ]
    check_span(table, key, durations_ns, "It is the time that one request took.")
    return durations_ns


def _tick(times_ns: list[int]) -> str | None:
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
    """Evenly at random, as Poisson arrivals are. Rows keep their order, and calls stay whole."""
    spread, first_ns = list(times_ns), min(times_ns)
    for time_ns, rows_by_call in _by_time(times_ns, calls).items():
        # A generator for each tick, so that a window's arrivals are those of the whole log.
        rng = stream(seed, f"spread {time_ns - first_ns}")
        offsets_ns = sorted(rng.randrange(0, tick_ns, 1000) for _ in rows_by_call)
        for offset_ns, rows in zip(offsets_ns, rows_by_call.values(), strict=True):
            for row in rows:
                spread[row] += offset_ns
    return spread


def _doubt_ends(table: Table, key: str, times_ns: list[int]) -> None:
    """The time column is not known to mark the start, and no duration was subtracted."""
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
        name, unit = table.names[duration], " --duration-unit s" * (duration in EXTRA_KEYS)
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
