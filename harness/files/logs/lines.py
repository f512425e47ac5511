"""Logs that are lines of text. A format is a pattern, whose named groups are the columns.

A group named `fields` is split further, into `name=value` and nameless values.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice

from harness.core.errors import InputError
from harness.files.json_rows import Records
from harness.files.table import ROWS_PER_STEP, Table, shown

_ISO = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)?"
_COMMON_TIME = r"\d\d?/\w{3}/\d{4}:\d\d:\d\d:\d\d(?:[.,]\d+)?(?: [-+]\d{4})?"
_IN_QUOTES = r'(?:[^"\\]++|\\.)*+'
_FIELD = re.compile(rf'(?:([A-Za-z_][\w.]*+)=)?(?:"({_IN_QUOTES})"|(\S++))')
# A load balancer gives the whole URL.
_PATH = r'(?:\w++://[^/ "]*+)?(?P<path>[^ ?"\\]++)?'
_REQUEST = rf'"(?P<request>(?P<method>[^ "\\]++)? ?{_PATH}{_IN_QUOTES})"'
_MOST_CHARACTERS = 100_000


def _words(names: str) -> str:
    """A pattern for values in a row, in quotes or not. A dash is none."""
    value = r'\s++(?:"?-"?(?!\S)|"?(?P<{}>(?<=")[^"]*+|[^\s"]++)"?)'
    return "".join(map(value.format, names.split()))


_ACCESS = (
    rf"^(?:(?:\S++\s++){{0,20}}?(?P<client>\S++)\s++\S++\s++\S++\s*|.{{0,500}}?)"
    rf'\[(?P<time>{_COMMON_TIME}|{_ISO})\][^"]*+{_REQUEST}\s++"?(?P<status>\d{{3}}|-)"?\s++'
    r"(?P<bytes>\d++|-)(?!\S)(?P<fields>.*)"
)
_BALANCER = (
    r"\s++(?P<elb>\S++)\s++(?P<client>\S+:\d++)"
    + _words("target request_processing_time target_processing_time response_processing_time")
    + _words("status target_status received_bytes sent_bytes")
    + rf"\s++{_REQUEST}"
)
# AWS adds new fields at the end only.
_APPLICATION = (
    rf"^\s*+(?P<type>[a-z][a-z0-9]{{1,5}})\s++(?P<time>{_ISO}){_BALANCER}"
    + _words("user_agent ssl_cipher ssl_protocol target_group_arn trace_id domain_name")
    + _words("chosen_cert_arn matched_rule_priority request_creation_time")
)
# Istio puts three more fields after the flags.
_ENVOY = (
    rf"^\[(?P<start_time>{_ISO})\] {_REQUEST} (?P<status>\d++) (?P<flags>-|[A-Z][A-Za-z,]*+)"
    rf'(?:(?: \S++ \S++ "[^"]*+")?(?= \d++ \d++ \d++ \S++ ")'
    + _words("received_bytes sent_bytes duration_ms upstream_ms client user_agent request_id")
    + _words("authority upstream_host")
    + r")?"
)


@dataclass(frozen=True)
class LineFormat:
    name: str
    pattern: str
    may_be_lost: str = r"\S"
    """Another line that has this may stand for a request, and is counted."""
    mark: str | None = None
    """What shows the format, even where no request is among the first lines."""


FORMATS = (
    LineFormat("aws-elb", _APPLICATION),
    # A Classic Load Balancer stamps the start, and so does Traefik.
    LineFormat(
        "aws-elb",
        rf"^\s*+(?P<received_at>(?P<timestamp>{_ISO})){_BALANCER}(?:{_words('user_agent')})?",
    ),
    LineFormat("envoy", _ENVOY),
    LineFormat(
        "traefik", rf'^(?=[^[]*+\[(?P<start_time>[^]]++)\].* \d++ "[^"]*+" \S++ \d++ms$){_ACCESS}'
    ),
    LineFormat("access-log", _ACCESS),
    LineFormat(
        "ollama",  # And any other server that is built on Gin.
        r"^\[GIN\] (?P<time>[\d/]++ - [\d:]++) \| *+(?P<status>\d++) *+\| *+(?P<latency>\S++) *+\|"
        rf' *+(?P<client>\S*+) *+\| *+(?P<method>\w++) ++"?{_PATH}',
        mark=r"^time=\S++ level=\w++ source=routes\.go",
    ),
    LineFormat(
        "tei",
        rf"(?P<time>{_ISO})\s++INFO\s[^ ]*?(?P<route>\w++)"
        r"\{(?=[^{}]*total_time=)(?P<fields>[^{}]*+)\}.*Success",
        may_be_lost=r"\sERROR\s",
        mark=r"text_embeddings_(?:router|core|backend)",
    ),
)
# A request that another server has logged, which nginx's pattern reads only if it went well.
_FOREIGN = re.compile(r'\] "[A-Z]++ [^"]*+" \d++ [A-Z]')


def users_format(pattern: str) -> LineFormat:
    try:
        cause = None if re.compile(pattern).groupindex else "it has no named group"
    except (re.error, OverflowError, RecursionError) as error:
        cause = str(error)
    if cause:
        raise InputError(rf"--pattern: {cause}. Write it like '^(?P<time>\S+) (?P<tokens>\d+)'.")
    return LineFormat("pattern", pattern)


def matches(line_format: LineFormat, top: Sequence[str]) -> int:
    """How many of a log's first lines have the format."""
    patterns = [line_format.pattern, *filter(None, [line_format.mark])]
    return sum(any(re.search(each, line[:5000].rstrip()) for each in patterns) for line in top)


def unknown_log(table: Table, number: int, line: str) -> InputError:
    return InputError(
        f"{table.path}, line {number}: {shown(line.strip())} is neither a table's header nor in a "
        r"known log format. Describe the lines, as in trace import --pattern '^(?P<time>\S+) "
        r"(?P<path>\S+)', or give the table a header."
    )


def pattern_records(table: Table, chosen: LineFormat, lines: Iterator[str]) -> Iterator[Records]:
    table.layout, numbered = chosen.name, enumerate(lines, 1)
    search, may_be_lost = re.compile(chosen.pattern).search, re.compile(chosen.may_be_lost).search
    while step := list(islice(numbered, ROWS_PER_STEP)):
        rows = {}
        for number, line in step:
            if found := search(line[:_MOST_CHARACTERS].rstrip("\r\n")):
                row = found.groupdict()
                rows[number] = _fields(row["fields"]) | row if row.get("fields") else row
            elif chosen.name == "access-log" and _FOREIGN.search(line):
                raise unknown_log(table, number, line)
            elif may_be_lost(line):
                table.unread.append(number)
        yield list(rows), list(rows.values())


def _fields(text: str) -> dict[str, str | None]:
    """The first two nameless values in quotes are those of the combined format."""
    extras = (f"extra{number}" for number in count(1))
    in_quotes = chain(["referer", "user_agent"], extras)
    row = {}
    for name, quoted, bare in _FIELD.findall(text):
        name = "request_time" if name == "rt" else name or next(extras if bare else in_quotes)
        row[name] = None if (value := quoted or bare) in ("", "-") else value
    return row
