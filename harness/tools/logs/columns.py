"""Which column of a log means what. A guess is made only where one answer is possible."""

from collections.abc import Sequence

from harness.system.errors import InputError
from harness.traces.options import LogOptions
from harness.traces.tables.table import NESTED_TEXTS, TEXT_KEYS, Table, column_key

UNIT_WORDS = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), "s"),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), "ms"),
    **dict.fromkeys(("us", "usec", "micros", "microseconds"), "us"),
    **dict.fromkeys(("ns", "nanos", "nanoseconds"), "ns"),
}
_LENGTH_KEYS = (
    *("tokens", "contexttokens", "inputlength", "requesttokens", "prompttokens", "inputtokens"),
    *("numtokens", "ntokens", "tokencount", "numprefilltokens"),
)
_NESTED_LENGTHS = (
    *("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "usage.prompt_tokens"),
    *("usage.input_tokens", "attributes.gen_ai.usage.input_tokens"),
)
_OUTPUT_KEYS = ("generatedtokens", "outputlength", "responsetokens", "completiontokens")


def with_units(*stems: str) -> list[str]:
    """List these column names with and without each unit."""
    return [stem + word for stem in stems for word in ("", *UNIT_WORDS)]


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
    "deadline": [["deadlinems"], with_units("deadline")[1:]],
    "cancel": [["cancelms"], with_units("cancel")[1:]],
}
CONTENT_NAMES = (
    *(name for ranks in _RANKS.values() for rank in ranks for name in rank),
    *(*TEXT_KEYS, *NESTED_TEXTS, *_NESTED_LENGTHS),
)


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


def is_input_list(cell: object) -> bool:
    """Whether a cell lists texts, lengths or token IDs, and not the messages of a chat."""
    return isinstance(cell, list) and not (cell and isinstance(cell[0], dict))
