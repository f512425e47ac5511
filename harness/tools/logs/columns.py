"""Which column of a log means what. A guess is made only where one answer is possible."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from harness.scheduling.request import NS_PER_MS, NS_PER_S
from harness.system.errors import InputError
from harness.traces.tables.cells import NESTED_TEXTS, TEXT_KEYS, is_input_list
from harness.traces.tables.table import Table, column_key

DateOrder = Literal["day-first", "month-first"]
UNIT_NS = {"s": NS_PER_S, "ms": NS_PER_MS, "us": 1_000, "ns": 1}
_UNIT_WORDS = {
    "s": "s sec secs seconds",
    "ms": "ms msec millis milliseconds",
    "us": "us usec micros microseconds",
    "ns": "ns nanos nanoseconds",
}
_UNIT_OF_WORD = {word: unit for unit, words in _UNIT_WORDS.items() for word in words.split()}
NATIVE_TIME = "arrivalms"
_LENGTH_KEYS = (
    *("tokens", "contexttokens", "inputlength", "requesttokens", "prompttokens", "inputtokens"),
    *("numtokens", "ntokens", "tokencount", "numprefilltokens"),
)
_NESTED_LENGTHS = (
    *("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "usage.prompt_tokens"),
    *("usage.input_tokens", "attributes.gen_ai.usage.input_tokens"),
)
_OUTPUT_KEYS = ("generatedtokens", "outputlength", "responsetokens", "completiontokens")


def _timed(*stems: str) -> list[str]:
    """List these column names with and without each unit."""
    return [stem + word for stem in stems for word in ("", *_UNIT_OF_WORD)]


START_KEYS = _timed(
    *("arrival", "arrivaltime", "arrivedat", "receivedat", "starttime", "startedat"),
    *("requestcreationtime", "requeststarttime", "starttimestamp"),
)
STAMP_KEYS = _timed("timestamp", "time", "ts", "datetime", "createdat")
"""These may mark either end of a request."""
END_KEYS = _timed("endtime", "endedat", "finishedat", "completedat")
DURATION_ENDINGS = _timed(
    *("duration", "latency", "elapsed", "took", "timetaken", "totaltime", "requesttime"),
    *("responsetime", "processingtime"),
)
_STEMS = {*START_KEYS, *STAMP_KEYS, *END_KEYS, *DURATION_ENDINGS, "deadline", "cancel"}
# For each role, its names in ranks. The first rank that has a column decides.
_RANKS: dict[str, Sequence[Sequence[str]]] = {
    "id": [["id"]],
    "class": [["class"], ["classname"]],
    "call": [["call"]],
    "length": [["tokens"], _LENGTH_KEYS],
    "output": [
        ["outputtokens"],
        [*_OUTPUT_KEYS, "numdecodetokens"],
        ["gen_ai.usage.output_tokens"],
        ["gen_ai.usage.completion_tokens"],
    ],
    "deadline": [["deadlinems"], _timed("deadline")[1:]],
    "cancel": [["cancelms"], _timed("cancel")[1:]],
}
CONTENT_NAMES = (
    *(name for ranks in _RANKS.values() for rank in ranks for name in rank),
    *(*TEXT_KEYS, *NESTED_TEXTS, *_NESTED_LENGTHS),
)


@dataclass(frozen=True)
class LogOptions:
    """What the user says about a log. Each field is a flag of `trace import`."""

    time_column: str | None = None
    time_unit: str | None = None
    length_column: str | None = None
    text_column: str | None = None
    id_column: str | None = None
    class_column: str | None = None
    output_column: str | None = None
    decimal: str | None = None
    """The decimal mark itself."""
    date_order: DateOrder | None = None
    renumber: bool = False
    call_column: str | None = None
    duration_column: str | None = None
    """With it, the time column marks each request's end."""
    duration_unit: str | None = None
    where: tuple[str, ...] = ()
    """Each is COLUMN=VALUE or COLUMN!=VALUE."""
    spread: bool = False
    encoding: str | None = None
    pattern: str | None = None


def unit_in_name(name: str) -> str | None:
    """The unit that a column's name ends with, as in `sent_ms` or `Sent (ms)`."""
    key, tail = column_key(name), name.lower().rstrip(")] ")
    for word, unit in _UNIT_OF_WORD.items():
        # A bare s makes a plural as often as a unit: `timestamps` says nothing.
        joined = word != "s" and key.endswith(word) and key.removesuffix(word) in _STEMS
        if joined or tail.endswith(tuple(mark + word for mark in "_ ([-/.")):
            return unit
    return None


def find_column(table: Table, given: LogOptions, role: str, *ranks: Sequence[str]) -> str | None:
    """The key of the column that the user named, or else the only one of the first rank."""
    flag = f"--{role}-column"
    if name := getattr(given, f"{role}_column", None):
        return table.find(name, flag)
    for rank in ranks or _RANKS[role]:
        found = [key for key in dict.fromkeys(map(column_key, rank)) if key in table.columns]
        if len(found) > 1:
            names = " and ".join(table.names[key] for key in found)
            has_flag = hasattr(given, f"{role}_column")
            remedy = f"Choose one: trace import {flag} NAME." if has_flag else "Remove one."
            raise InputError(f"{table.path}: the columns {names} may mean the same. {remedy}")
        if found:
            return found[0]
    return None


def content_columns(table: Table, given: LogOptions) -> tuple[str | None, str | None]:
    """Find the columns of texts and lengths. If the user names one, the other is not guessed."""
    if given.length_column or given.text_column:
        return find_column(table, given, "text", []), find_column(table, given, "length", [])
    length = find_column(table, given, "length")
    # Beside a list of inputs, a length is the whole call's, so the inputs are needed as well.
    lists = [
        key
        for key in ("input", *map(column_key, NESTED_TEXTS))
        if any(map(is_input_list, table.columns.get(key, ())))
    ]
    others = [lists] if length else [TEXT_KEYS, NESTED_TEXTS]
    text = find_column(table, given, "text", ["text"], *others)
    if not (length or text):
        length = find_column(table, given, "length", *([name] for name in _NESTED_LENGTHS))
    return text, length
