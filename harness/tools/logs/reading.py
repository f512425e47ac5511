"""Reading a request log as a trace, and changing it as `trace import` asks.

Each change records its rule in the trace's origin, which results then carry.
"""

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import msgspec

from harness.scheduling.request import NS_PER_S, Arrival
from harness.system.bulk import without_collector
from harness.system.checks import check_range
from harness.system.errors import InputError
from harness.system.inputs import can_read_twice
from harness.system.places import locate
from harness.system.typed_files import check_format
from harness.tools.logs import times
from harness.tools.logs.columns import CONTENT_NAMES, content_columns, find_column, is_input_list
from harness.tools.logs.filters import RowFilter, WindowFilter
from harness.tools.logs.formats import log_records
from harness.traces.lengths import Lengths, Rescale
from harness.traces.making import Texts, fill
from harness.traces.options import LogOptions, Window
from harness.traces.tables.reading import read_steps
from harness.traces.tables.table import (
    MAX_ROWS,
    ROWS_PER_STEP,
    Query,
    Table,
    Unsettled,
    is_token_ids,
)
from harness.traces.trace import (
    FORMAT,
    MAX_TIME_NS,
    TokenCounter,
    Trace,
    TraceMeta,
    arrivals,
    trace_name,
)

ROWS_PER_SIFT = 2 * ROWS_PER_STEP


@without_collector()
def read_trace(
    name_or_path: str | Path,
    given: LogOptions | None = None,
    *,
    times_alone: bool = False,
    around: Window | None = None,
    seed: int = 0,
) -> Trace:
    """Read a log as a trace. With `times_alone`, its texts and lengths are not read.

    With `around`, requests that this window does not need may be missing. `seed` is for spreading.
    """
    path, given = locate("trace", name_or_path), given or LogOptions()
    margin_ns = 2 * max(times.TICK_NS.values()) if given.spread else 0
    in_window = WindowFilter(around or Window(), margin_ns, can_read_twice(path))
    table, meta, rules = _read_rows(path, given, in_window, times_alone)
    calls = _calls(table, given)
    arrivals_ns, time_rules = times.read_arrivals(table, given, calls, seed)
    requests = _requests(table, given, arrivals_ns, calls, times_alone)
    return Trace(trace_name(path), requests, meta.origin | time_rules | rules, meta.utilisation)


def _read_rows(
    path: Path, given: LogOptions, in_window: WindowFilter, times_alone: bool
) -> tuple[Table, TraceMeta, dict[str, str]]:
    """The rows that are requests, what the file says of itself, and the rules that chose them."""
    rows = RowFilter(given, times_alone)
    named = [value for flag, value in vars(given).items() if flag.endswith("_column") and value]
    query = Query(
        [*named, *times.TIME_NAMES, *CONTENT_NAMES, "meta"],
        "log",
        given.encoding,
        unnamed=[given.time_column or "time"],
        also=[*times.KNOWN_DURATIONS.values(), *times.EXTRA_KEYS, *rows.names],
        decimal={"point": ".", "comma": ",", None: None}[given.decimal],
    )
    table, due = Table(path, query), ROWS_PER_SIFT
    metas: list[TraceMeta] = []
    with closing(read_steps(path, query, partial(log_records, given.pattern))) as steps:
        for step in steps:
            # Only the end of the file shows which spans are nested, and so count for nothing.
            sifts = in_window.window != Window() and step.layout != "opentelemetry"
            if step and sifts and len(table) >= due:
                try:
                    table = rows.requests(table)
                    if table:
                        table = table.select(in_window.sift(times.rough_arrivals_ns(table, given)))
                except Unsettled:
                    if len(table) > MAX_ROWS // 4:
                        raise
                due = 2 * len(table) + ROWS_PER_SIFT
            metas = [*metas, *_metas(step)][:2]
            table = table.extended(_with_lists(rows.matching(step)))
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
    if in_window.window.start_s and in_window.lost_rows(times.rough_arrivals_ns(table, given)):
        return _read_rows(path, given, replace(in_window, assumed_lead_ns=None), times_alone)
    rules = rows.conclude(table)
    # Where traces were joined, no one's rules describe the whole.
    return table, metas[0] if len(metas) == 1 else TraceMeta(), rules


def _metas(step: Table) -> Iterable[TraceMeta]:
    """Find what a trace says of itself. It may be on any row, since other tools sort traces."""
    for row, cell in enumerate(step.columns.get("meta", ())):
        if isinstance(cell, dict) and isinstance(cell.get("format"), int):
            check_format(step.path, cell["format"], FORMAT)
            try:
                # By way of JSON, since it must be fit to be written again.
                yield msgspec.json.decode(msgspec.json.encode(cell), type=TraceMeta)
            except ValueError as error:
                raise step.fault(row, f"meta is damaged ({error}). Correct or remove it.") from None


def _with_lists(table: Table) -> Table:
    """Parse the lists of inputs that an export from a database spells as JSON in CSV's cells."""
    for key in {"input", "inputs"}.intersection(table.columns if table.separator else ()):
        for row, cell in enumerate(cells := table.columns[key]):
            if cell and cell.startswith('["'):
                with suppress(msgspec.DecodeError):
                    cells[row] = msgspec.json.decode(cell, type=list[str])
    return table


def _calls(table: Table, given: LogOptions) -> list[str | None]:
    key, numbers = find_column(table, given, "call"), dict[str, str]()
    calls = table.read_names(key) if key else table.cells(None)
    if not given.renumber:
        return calls
    return [call and numbers.setdefault(call, f"c{len(numbers) + 1}") for call in calls]


def _requests(
    table: Table, given: LogOptions, times_ns: list[int], calls: list[str | None], times_alone: bool
) -> tuple[Arrival, ...]:
    def column(key: str | None, read: Callable[[Table, str], list[Any]]) -> Iterable[Any]:
        return read(table, key) if key else repeat(None)

    id_key = None if given.renumber else find_column(table, given, "id")
    names = column(id_key, Table.read_names)
    ids = [name or str(number) for name, number in zip(names, table.numbers, strict=False)]
    text, length = content_columns(table, given)
    if any(any(map(is_input_list, table.columns[key])) for key in (text, length) if key):
        rows, members, texts, lengths = map(list, zip(*_unpacked(table, text, length), strict=True))
        placed = list(zip(rows, members, strict=True))
        ids = [f"{ids[row]}.{member}" if member else ids[row] for row, member in placed]
        calls = [calls[row] or (n and f"row{table.numbers[row]}") or None for row, n in placed]
        times_ns = [times_ns[row] for row in rows]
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
    return arrivals(
        len(ids),
        ids,
        times_ns,
        column(None if times_alone else text, Table.read_texts),
        column(None if times_alone else length, Table.read_tokens),
        column(find_column(table, given, "class"), Table.read_classes),
        times.delays_ns(table, given, "deadline"),
        times.delays_ns(table, given, "cancel"),
        column(find_column(table, given, "output"), Table.read_tokens),
        calls,
    )


def _unpacked(table: Table, *keys: str | None) -> list[tuple[int, int | None, Any, Any]]:
    """Split rows that list texts or lengths into requests.

    Each has its row, its number in the call if it has company, and its text and length as spelled.
    """
    requests: list[tuple[int, int | None, Any, Any]] = []
    for row, (text, length) in enumerate(zip(*map(table.cells, keys), strict=True)):
        if text is None and isinstance(length, list) and length:  # As in serve's log.
            members = range(1, len(length) + 1) if len(length) > 1 else [None]
            requests += zip(repeat(row), members, repeat(None), length)
            continue
        inputs: list[Any]
        inputs = (text or [None]) if is_input_list(text) and not is_token_ids(text) else [text]
        if not (isinstance(length, list) and length):
            # Beside several inputs, the one length is that of the whole call.
            length = [None if len(inputs) > 1 or length == [] else length] * len(inputs)
        if len(inputs) != len(length):
            raise table.fault(row, "the texts and the lengths differ in number. Give one for each.")
        for member, (each, size) in enumerate(zip(inputs, length, strict=True), 1):
            each, size = (None, len(each)) if is_token_ids(each) else (each, size)
            requests.append((row, member if len(inputs) > 1 else None, each, size))
    if len(requests) > MAX_ROWS:
        row = requests[MAX_ROWS][0]
        raise table.fault(row, f"the calls hold over {MAX_ROWS:,} requests. Use a part of them.")
    return requests


def import_trace(
    source: str | Path,
    given: LogOptions | None = None,
    window: Window | None = None,
    contents: Lengths | Texts | Rescale | None = None,
    rate: float | None = None,
    load: float | None = None,
    strip_with: TokenCounter | None = None,
    seed: int = 0,
) -> Trace:
    """Read, cut, change the pace, change the contents, and strip the texts, in that order."""
    check_range("--rate", rate, 1e-6, 1e9)
    check_range("--load", load, 1e-6, 1e9)
    if rate and load:
        raise InputError("--rate and --load both set the pace. Give one of them.")
    drawn = isinstance(contents, Lengths | Texts)
    if given and drawn and (given.text_column or given.length_column):
        raise InputError(
            "--text-column and --length-column read the log's own contents, which --texts or "
            "--lengths would replace. Give one or the other; for --texts, say --texts-column."
        )
    trace = read_trace(source, given, times_alone=drawn, around=window, seed=seed)
    if window:
        trace = cut(trace, window)
    if rate:
        if not trace.rate:
            raise InputError("--rate: all the requests arrive at one instant. Use a wider window.")
        trace = speed_up(trace, rate / trace.rate).noting("rate", f"{rate:g}")
    if load:
        trace = speed_up(trace, load)
    if isinstance(contents, Lengths | Texts):
        trace = fill(trace, contents, seed)
    if strip_with:
        trace = strip_texts(trace, strip_with)
    return rescale_lengths(trace, contents) if isinstance(contents, Rescale) else trace


def cut(trace: Trace, window: Window) -> Trace:
    """Keep the requests in a window. One that starts later than the trace is moved to time zero."""
    settings = [f"{key}={value:.10g}" for key, value in vars(window).items() if value is not None]
    if not settings:
        return trace
    first_ns = trace.requests[0].arrival_ns
    start_ns, end_ns = first_ns + window.start_ns, first_ns + window.end_ns
    kept = [each for each in trace.requests if start_ns <= each.arrival_ns < end_ns][: window.limit]
    if not kept:
        raise InputError(
            f"no request of {trace.name} arrives in the window; the trace lasts "
            f"{trace.duration_ns / NS_PER_S:,.1f} s. Lower --start-s, or raise --duration-s."
        )
    if window.start_s:
        kept = [replace(each, arrival_ns=each.arrival_ns - kept[0].arrival_ns) for each in kept]
    return replace(trace, requests=tuple(kept)).noting("window", ",".join(settings))


def speed_up(trace: Trace, load: float) -> Trace:
    """Scale the arrival times. Deadlines stay: a caller is no less patient in a busy hour."""
    if trace.requests[-1].arrival_ns / load > MAX_TIME_NS:
        raise InputError("the trace would last over ten years. Raise --rate or --load.")
    requests = tuple(
        replace(each, arrival_ns=round(each.arrival_ns / load)) for each in trace.requests
    )
    # The user has now set the pace, so a run must not set it again.
    return replace(trace, requests=requests, utilisation=None).noting("load", f"{load:.6g}")


def strip_texts(trace: Trace, counter: TokenCounter) -> Trace:
    """Replace texts with their lengths. A corpus's digest goes too, as it could identify one."""
    if all(each.text is None for each in trace.requests):
        return trace
    requests = []
    for each in trace.requests:
        tokens = each.tokens if each.text is None else counter.count(each.text)
        if each.text and not tokens:
            raise InputError(
                f"--strip-texts: request {each.id} has no length, because its text is not valid "
                "Unicode. Correct it, or remove the row."
            )
        requests.append(replace(each, text=None, tokens=tokens))
    origin = trace.origin | {"texts": "stripped to lengths"}
    return replace(trace, requests=tuple(requests), origin=origin)


def rescale_lengths(trace: Trace, rule: Rescale) -> Trace:
    if any(each.text is not None for each in trace.requests):
        raise InputError(
            f"--lengths {rule} changes lengths, but {trace.name} has texts. Add --strip-texts, "
            'or set overlong = "truncate" in the manifest.'
        )
    requests = tuple(replace(each, tokens=rule.apply(each.tokens or 0)) for each in trace.requests)
    return replace(trace, requests=requests).noting("lengths", str(rule))
