"""Choosing the rows of a log that are requests: by `--where`, by content, and by time."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.system.errors import InputError, warn
from harness.system.messages import counted
from harness.tools.logs.columns import content_columns
from harness.tools.logs.formats import OPERATION, PARENT, SPAN
from harness.tools.logs.times import NATIVE_TIME, find_clock
from harness.traces.options import LogOptions, Window
from harness.traces.tables.table import Table, column_key

METRIC_KEYS = ("metricname", "metric")
_KIND_ENDINGS = ("path", "route", "url", "uri", "endpoint", "httptarget", "request", *METRIC_KEYS)
_HOUSEKEEPING = re.compile(r"/(?:health|ready|live|metrics|ping|status|info|models)\w*/?(?:$|[ ?])")
_OPERATION, _SPAN, _PARENT = map(column_key, (OPERATION, SPAN, PARENT))
_MOST_VALUES = 1000
_DRAW = "To keep every arrival, draw the contents: trace import --lengths or --texts."


@dataclass
class _Condition:
    """A `--where` on one column. Any of its values will do, and none of its exceptions."""

    name: str
    values: set[str] = field(default_factory=set)
    exceptions: set[str] = field(default_factory=set)
    seen: Counter[str] = field(default_factory=Counter)

    def admits(self, cell: object) -> bool:
        value = _spelled(cell)
        if value in self.seen or len(self.seen) < _MOST_VALUES:
            self.seen[value] += 1
        return value not in self.exceptions and (not self.values or value in self.values)

    @property
    def chooses(self) -> bool:
        """False if it only leaves out values that no row has, as a mistyped one does."""
        return bool(self.values or self.exceptions & {"", *self.seen})


class RowFilter:
    """Picks a log's requests step by step, and keeps count of what it leaves out."""

    def __init__(self, given: LogOptions, times_alone: bool) -> None:
        self.conditions: dict[str, _Condition] = {}
        self._given, self._times_alone = given, times_alone
        self._only_embeddings = False
        self._unmatched = self._empty = 0
        self._first_empty = ("", "")
        self._parents: dict[str, str | None] = {}
        self.names = [*_KIND_ENDINGS, OPERATION, SPAN, PARENT]
        """The columns that it looks at."""
        for text in given.where or ():
            found = re.fullmatch(r"([^=]*?[^=<>~^$*\s])\s*(!?)==?(.*)", text, re.DOTALL)
            if not (found and (key := column_key(found[1]))):
                raise InputError(
                    f"--where {text}: only = and != compare. Write COLUMN=VALUE, as in "
                    "path=/v1/embeddings, and repeat the flag for each value."
                )
            condition = self.conditions.setdefault(key, _Condition(found[1].strip()))
            (condition.exceptions if found[2] else condition.values).add(found[3].strip())
            self.names.append(condition.name)

    def matching(self, step: Table) -> Table:
        if step.layout == "opentelemetry":
            if not {_OPERATION, "name"} & set(self.conditions):
                self.conditions[_OPERATION] = _Condition(OPERATION, {"embeddings"})
                self._only_embeddings = True
            self._parents.update(zip(step.cells(_SPAN), step.cells(_PARENT), strict=True))
        for key, condition in self.conditions.items():
            cells = step.cells(key)
            step = step.select([row for row, cell in enumerate(cells) if condition.admits(cell)])
            self._unmatched += len(cells) - len(step)
        return step

    def requests(self, table: Table) -> Table:
        """Keep the rows with a time and contents. A log may have others; a trace may not."""
        time = find_clock(table, self._given).key
        if time and time != NATIVE_TIME and not table.separator and None in table.columns[time]:
            timed = [cell is not None for cell in table.columns[time]]
            table.unread.extend(at for at, has in zip(table.places, timed, strict=True) if not has)
            table = table.select([row for row, has in enumerate(timed) if has])
        if self._times_alone:
            return table
        text, length = content_columns(table, self._given)
        if not (text or length):
            raise table.lacks(
                "column of texts or lengths",
                "Call one text or tokens, or use trace import with --text-column, "
                "--length-column, --texts FILE or --lengths histogram:FILE.",
            )
        empty: Sequence[int] = range(len(table))
        for key in filter(None, (length, text)):
            cells, blank = table.columns[key], ("", "-") if key == length else ()
            empty = [
                row
                for row in empty
                if type(cell := cells[row]) is not int
                and (cell.strip() in blank if type(cell) is str else cell in (None, []))
            ]
        if not empty:
            return table
        names = " or ".join(table.names[key] for key in (text, length) if key)
        if time == NATIVE_TIME or (column := self._given.text_column):
            remedy = "remove the row" if time == NATIVE_TIME else f"say --where '{column}!='"
            raise table.fault(empty[0], f"{names} is missing. Fill it in, or {remedy}.")
        self._first_empty = self._first_empty if self._empty else (names, table.place(empty[0]))
        self._empty += len(empty)
        return table.select(sorted(set(range(len(table))).difference(empty)))

    def outermost(self, table: Table) -> Table:
        """Leave out each span that lies within another of the table: it is the same request."""
        if not self._parents:
            return table
        spans = table.cells(_SPAN)
        requests = set(spans)

        def is_nested(span: str) -> bool:
            passed = {span}
            while (parent := self._parents.get(span)) and parent not in passed:
                if parent in requests:
                    return True
                passed.add(span := parent)
            return False

        return table.select(
            [row for row, span in enumerate(spans) if not span or not is_nested(span)]
        )

    def check(self, table: Table) -> None:
        """Check, after the last row, that each condition's column exists and some row is left."""
        for condition in self.conditions.values():
            table.find(condition.name, "--where")
        if self._empty and not table:
            names, place = self._first_empty
            raise InputError(f"{table.path}, {place}: {names} is missing, as in every row. {_DRAW}")
        if self._unmatched and not table:
            seen = [f"{c.name} is {_commonest(c.seen)}" for c in self.conditions.values() if c.seen]
            raise InputError(
                f"no row of {table.path} is left: {'; '.join(seen)}. Choose rows with trace "
                "import --where COLUMN=VALUE."
            )
        if not table:
            raise InputError(f"{table.path} holds no requests. Give a file with one on each row.")

    def conclude(self, table: Table) -> dict[str, str]:
        """Warn of what the user did not ask for. The rules hold no values: those may be private."""
        rules = {}
        if table.unread:
            warn(
                f"{table.path}: left out {counted(len(table.unread), table.unit)} of other output, "
                f"first {table.unit} {min(table.unread)}. Any request there is missing."
            )
        if self.conditions:
            names = ", ".join(each.name for each in self.conditions.values())
            rules["where"] = f"{names}; left out {counted(self._unmatched, 'row')}"
        chosen = [key for key, condition in self.conditions.items() if condition.chooses]
        if table.layout != "opentelemetry" and not any(k.endswith(_KIND_ENDINGS) for k in chosen):
            _check_routes(table, self._given)
        seen = self.conditions[_OPERATION].seen if self._only_embeddings else Counter()
        if others := seen.total() - seen["embeddings"]:
            warn(
                f"{table.path}: left out {counted(others, 'span')} of other work than "
                f"embeddings. For those, say: trace import --where {OPERATION}=VALUE."
            )
        if self._empty:
            rules["without_length"] = left_out = f"left out {counted(self._empty, 'row')}"
            names, place = self._first_empty
            warn(f"{table.path}: {left_out} with no {names}, first {place}. {_DRAW}")
        return rules


def _spelled(cell: object) -> str:
    """Spell a cell as a user would type it: 200, true, or nothing for an empty one."""
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return "" if cell is None else str(cell).lower() if type(cell) is bool else str(cell).strip()


def _commonest(seen: Counter[str]) -> str:
    listed = [f"{value[:60] or 'empty'} ({count:,})" for value, count in seen.most_common(4)]
    return ", ".join([*listed, "..."] if len(seen) > len(listed) else listed)


def _check_routes(table: Table, given: LogOptions) -> None:
    """Refuse a log whose rows are of several kinds, until the user says which are requests.

    A server logs its health checks too, and a load tool writes a row for each metric.
    """
    for key in (key for end in _KIND_ENDINGS for key in table.columns if key.endswith(end)):
        seen = Counter(cell.strip() for cell in table.columns[key] if isinstance(cell, str))
        if (table.layout and key in ("path", "route")) or key in METRIC_KEYS:
            mixed = len(seen) > 1 and not all("embed" in value for value in seen)
        else:
            embeds = {"embed" in value for value in seen if "/" in value[:-1]}
            mixed = len(embeds) > 1 or (len(seen) > 1 and any(map(_HOUSEKEEPING.search, seen)))
        if mixed:
            name = table.names[key]
            doubt = (
                f"{table.path}: not every row may be a request, since {name} is "
                f"{_commonest(seen)}. Choose rows with trace import --where {name}=VALUE, or keep "
                f"every row that has one with --where '{name}!='."
            )
            if find_clock(table, given).key != NATIVE_TIME:
                raise InputError(doubt)
            warn(doubt)  # In a trace, each row is a request by definition.
            return


@dataclass
class WindowFilter:
    """Lets go of the rows outside a window while a log is read, to bound the memory."""

    window: Window
    margin_ns: int
    """How far a time may still move after this filter has seen it."""
    can_read_again: bool
    lead_ns: int = 0
    """By how much the earliest arrival that is known precedes that of the first row."""
    assumed_lead_ns: int | None = None
    """The same when rows before the window were first let go."""

    def lost_rows(self, times_ns: list[int]) -> bool:
        """Whether an earlier arrival has moved the window, so that the log must be read again."""
        self.lead_ns = max(self.lead_ns, times_ns[0] - min(times_ns))
        return self.assumed_lead_ns not in (None, self.lead_ns)

    def sift(self, times_ns: list[int]) -> list[int]:
        """Choose the rows to keep."""
        self.lost_rows(times_ns)
        times = [time - times_ns[0] + self.lead_ns for time in times_ns]
        margin, start, end = self.margin_ns, self.window.start_ns, self.window.end_ns
        within = sorted(time for time in times if time >= start + (margin if start else 0))
        if self.window.limit and len(within) >= self.window.limit:
            end = min(end, within[self.window.limit - 1])
        start = start if self.can_read_again else 0
        if self.assumed_lead_ns is None and any(margin < time < start - margin for time in times):
            self.assumed_lead_ns = self.lead_ns
        # The first row and the first and last arrivals stay, since times count from them.
        ends = (0, times.index(max(times)))
        return [
            row
            for row, time in enumerate(times)
            if time <= margin or start - margin <= time <= end + margin or row in ends
        ]
