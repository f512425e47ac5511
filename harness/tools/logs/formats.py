"""Recognising a log's format: envelopes around lines, patterns of lines, and nested JSON."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import msgspec

from harness.system.errors import InputError
from harness.system.inputs import whole_lines
from harness.traces.tables import reading
from harness.traces.tables.delimited import find_header
from harness.traces.tables.reading import Records
from harness.traces.tables.table import ROWS_PER_STEP, Table, shown

_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_SECOND, _ZONE = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", r"(?:Z|[-+]\d\d:\d\d)"
_JOURNAL = rf"""
    (?: [^\W\d]{{3,5}}\.? \ ++ \d\d? \ \d\d:\d\d:\d\d (?:\.\d++)?  # short, short-precise
      | {_SECOND} (?:[.,]\d++)? [-+]\d\d:?\d\d  # short-iso, short-iso-precise
      | \w{{3}} \ \d{{4}}-\d\d-\d\d \ \d\d:\d\d:\d\d \ \S++  # short-full, with-unit
      | \d{{10}}\.\d{{6}} | \[ \ *+ \d++\.\d{{6}} [^]]{{0,30}}+ \]  # short-unix, short-monotonic
    )
    (?: \ [\w.-]++ )? \ [\w.@/-]++ (?:\[\d++\])? : (?:\ |$)  # The host and the program.
    | --\ (?:Logs\ begin|Journal\ begins|Boot|Reboot) .*
"""
_PREFIX = re.compile(
    rf"""
    (?: {_JOURNAL} )?
    (?: [\w.@-]++ \ ++ \| \ ? | \[pod/[^]]++\] \  )?  # Compose or Swarm; kubectl logs --prefix
    (?: {_SECOND} (?:\.\d++)? {_ZONE} \ (?P<stream>std(?:out|err)) \ (?P<tag>[FP]) \ ?  # CRI's file
      # --timestamps. Nine digits tell it from a server's own time, but old kubelets drop zeros.
      | {_SECOND} (?: \.\d{{9}} {_ZONE} \ ? | (?:\.\d++)? {_ZONE} \ (?=[{{\[]|{_SECOND}) )
    )?
    """,
    re.VERBOSE,
)
_ISO = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)?"
_COMMON_TIME = r"\d\d?/\w{3}/\d{4}:\d\d:\d\d:\d\d(?:[.,]\d+)?(?: [-+]\d{4})?"
_IN_QUOTES = r'(?:[^"\\]++|\\.)*+'
_FIELD = re.compile(rf'(?:([A-Za-z_][\w.]*+)=)?(?:"({_IN_QUOTES})"|(\S++))')
# A load balancer gives the whole URL.
_PATH = r'(?:\w++://[^/ "]*+)?(?P<path>[^ ?"\\]++)?'
_REQUEST = rf'"(?P<request>(?P<method>[^ "\\]++)? ?{_PATH}{_IN_QUOTES})"'
_MOST_CHARACTERS = 100_000
_ACCESS = (
    rf"^(?:(?:\S++\s++){{0,20}}?(?P<client>\S++)\s++\S++\s++\S++\s*|.{{0,500}}?)"
    rf'\[(?P<time>{_COMMON_TIME}|{_ISO})\][^"]*+{_REQUEST}\s++"?(?P<status>\d{{3}}|-)"?\s++'
    r"(?P<bytes>\d++|-)(?!\S)(?P<fields>.*)"
)
# A request that another server has logged, which nginx's pattern reads only if it went well.
_FOREIGN = re.compile(r'\] "[A-Z]++ [^"]*+" \d++ [A-Z]')
Record = dict[str, Any]
OPERATION = "gen_ai.operation.name"
SPAN, PARENT = "otel.span", "otel.parent"


def log_records(
    pattern: str | None, table: Table, top: list[str], pieces: Iterator[str]
) -> Iterator[Records] | None:
    """Read a log, of which `top` is the first lines. None if it is a table with a header."""
    lines, inner = whole_lines(pieces, table.path), list(_unwrap(top))
    if pattern:
        chosen = _users_format(pattern)
        # The pattern may be after an envelope's time.
        wrapped = chosen.matches(top) and not chosen.matches(inner)
        return _pattern_records(table, chosen, lines if wrapped else _unwrap(lines))
    is_json = reading.opens_json(table, inner)
    if is_json and inner == top and (whole := reading.json_document(table, top, pieces)):
        return _flattened(table, whole)
    if not is_json and (header := find_header(top, table.query)).known > 1 and not header.doubtful:
        return None
    filled = reading.filled(inner)
    objects = sum(bool(reading.OBJECT.match(line)) for line in filled)
    if not (is_json and objects > len(filled) / 2):
        chosen = max(_FORMATS, key=lambda each: each.matches(inner))
        if chosen.matches(inner) > objects:
            return _pattern_records(table, chosen, _unwrap(lines))
    if objects:
        # A log has other lines between its records, and a trace has none.
        is_log = "arrival_ms" not in reading.opening(inner)
        lines = lines if inner == top else _unwrap(lines)
        return _flattened(table, reading.line_records(table, lines, is_log))
    if find_header(top, table.query).doubtful:
        raise _unknown_log(table, *next(pair for pair in enumerate(top, 1) if pair[1].strip()))
    return None


class _DockerLine(msgspec.Struct):
    log: str
    stream: str
    time: str


class _JournalLine(msgspec.Struct):
    message: str | list[int] = msgspec.field(name="MESSAGE")
    """A list of bytes if it has control codes, such as colours."""


def _unwrap(lines: Iterable[str]) -> Iterator[str]:
    """Strip the envelopes of Docker, Kubernetes and journald, and keep the lines' numbers.

    Runtimes cut a long line into parts. It comes whole at the last one, and the others are blank.
    """
    parts: dict[str, list[str]] = defaultdict(list)
    for line in lines:
        text, stream, goes_on = _opened(line)
        if goes_on:
            parts[stream].append(text)
            text = ""
        elif stream in parts:
            text = "".join([*parts.pop(stream), text])
        yield _COLOUR.sub("", text) if "\x1b" in text else text
    yield from map("".join, parts.values())


def _opened(line: str) -> tuple[str, str, bool]:
    """Open one line's envelope: its text, its stream, and whether the text goes on."""
    if '"__REALTIME_TIMESTAMP"' in line:
        with suppress(ValueError, RecursionError):
            said = msgspec.json.decode(line.lstrip("\x1e"), type=_JournalLine).message
            line = (said if isinstance(said, str) else bytes(said).decode()) + "\n"
    if line.startswith("{") and '"stream"' in line:
        with suppress(ValueError, RecursionError):
            docker = msgspec.json.decode(line, type=_DockerLine)
            return docker.log, docker.stream, not docker.log.endswith("\n")
    prefix = _PREFIX.match(line := _COLOUR.sub("", line) if "\x1b" in line else line)
    assert prefix  # All of it is optional.
    text, goes_on = line[prefix.end() :], prefix["tag"] == "P"
    return text.rstrip("\r\n") if goes_on else text, prefix["stream"], goes_on


def _words(names: str) -> str:
    """A pattern for values in a row, in quotes or not. A dash is none."""
    value = r'\s++(?:"?-"?(?!\S)|"?(?P<{}>(?<=")[^"]*+|[^\s"]++)"?)'
    return "".join(map(value.format, names.split()))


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

    def matches(self, top: Sequence[str]) -> int:
        """Count the lines that have this format."""
        patterns = [self.pattern, *filter(None, [self.mark])]
        return sum(any(re.search(each, line[:5000].rstrip()) for each in patterns) for line in top)


_FORMATS = (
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


def _users_format(pattern: str) -> LineFormat:
    try:
        cause = None if re.compile(pattern).groupindex else "it has no named group"
    except (re.error, OverflowError, RecursionError) as error:
        cause = str(error)
    if cause:
        raise InputError(rf"--pattern: {cause}. Write it like '^(?P<time>\S+) (?P<tokens>\d+)'.")
    return LineFormat("pattern", pattern)


def _unknown_log(table: Table, number: int, line: str) -> InputError:
    return InputError(
        f"{table.path}, line {number}: {shown(line.strip())} is neither a table's header nor in a "
        r"known log format. Describe the lines, as in trace import --pattern '^(?P<time>\S+) "
        r"(?P<path>\S+)', or give the table a header."
    )


def _pattern_records(table: Table, chosen: LineFormat, lines: Iterator[str]) -> Iterator[Records]:
    table.layout, numbered = chosen.name, enumerate(lines, 1)
    search, may_be_lost = re.compile(chosen.pattern).search, re.compile(chosen.may_be_lost).search
    while step := list(islice(numbered, ROWS_PER_STEP)):
        rows = {}
        for number, line in step:
            if found := search(line[:_MOST_CHARACTERS].rstrip("\r\n")):
                row = found.groupdict()
                rows[number] = _fields(row["fields"]) | row if row.get("fields") else row
            elif chosen.name == "access-log" and _FOREIGN.search(line):
                raise _unknown_log(table, number, line)
            elif may_be_lost(line):
                table.unread.append(number)
        yield list(rows), list(rows.values())


def _fields(text: str) -> dict[str, str | None]:
    """Parse an access log's added fields. The first two in quotes are the combined format's."""
    extras = (f"extra{number}" for number in count(1))
    in_quotes = chain(["referer", "user_agent"], extras)
    row = {}
    for name, quoted, bare in _FIELD.findall(text):
        name = "request_time" if name == "rt" else name or next(extras if bare else in_quotes)
        row[name] = None if (value := quoted or bare) in ("", "-") else value
    return row


def _flattened(table: Table, steps: Iterable[Records]) -> Iterator[Records]:
    """The rows that a known log's records hold. The first records decide; other JSON passes."""
    flatten = None
    for places, records in steps:
        if not (flatten or table.rows_read):
            table.layout, flatten = next(filter(None, map(_format, records[:100])), (None, None))
        if flatten:
            placed = list(zip(places, records, strict=True))
            if table.layout == "tei":
                table.unread.extend(at for at, each in placed if each.get("level") == "ERROR")
            yield reading.as_records([(at, row) for at, each in placed for row in flatten(each)])
        else:
            yield places, records


def _format(record: Record) -> tuple[str, Callable[[Record], Iterable[Record]]] | None:
    if "resourceSpans" in record or "scopeSpans" in record:
        return "opentelemetry", _otlp_spans
    if {"context", "start_time", "attributes", "kind"} <= record.keys():
        return "opentelemetry", _console_span
    if "custom_id" in record and ("body" in record or "response" in record):
        return "openai-batch", _batch_row
    return ("tei", _tei_event) if str(record.get("target")).startswith("text_embeddings_") else None


def _object(value: object) -> Record:
    return value if isinstance(value, dict) else {}


def _objects(value: object) -> list[Record]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _attributes(owner: Record) -> Record:
    """Unwrap OTLP's attributes, each of which is in an object that names its type."""
    return {
        str(each.get("key")): next(iter(_object(each.get("value")).values()), None)
        for each in _objects(owner.get("attributes"))
    }


def _span(attributes: Record, own: Record, trace: object, span: object, parent: object) -> Record:
    """Make a span's row, of the attributes with a namespace: a bare `id` is not the request's."""
    row = {name: value for name, value in attributes.items() if "." in name}
    # An ID is unique only within its trace.
    own |= {key: f"{trace}/{each}" for key, each in ((SPAN, span), (PARENT, parent)) if each}
    return row | own | {OPERATION: row.get(OPERATION) or _operation(row, own["name"])}


def _operation(row: Record, span_name: object) -> str | None:
    """Infer a span's operation, for instrumentation from before its name was required.

    A chat that failed or was streamed has no usage at all, so a lack of output shows nothing.
    """
    if kind := row.get("llm.request.type"):  # OpenLLMetry's name for it.
        return "embeddings" if "embed" in str(kind) else str(kind)
    if row.get("gen_ai.usage.output_tokens") or row.get("gen_ai.usage.completion_tokens"):
        return "chat"
    has_input = "gen_ai.usage.input_tokens" in row or "gen_ai.usage.prompt_tokens" in row
    named = "embed" in str(span_name).lower() and any(key.startswith("gen_ai.") for key in row)
    return "embeddings" if has_input or named else None


def _otlp_spans(record: Record) -> Iterator[Record]:
    for resource in _objects(record.get("resourceSpans", [record])):
        shared = _attributes(_object(resource.get("resource")))
        for scope in _objects(resource.get("scopeSpans")):
            for span in _objects(scope.get("spans")):
                own = {"name": span.get("name"), "start_time_ns": span.get("startTimeUnixNano")}
                lineage = map(span.get, ("traceId", "spanId", "parentSpanId"))
                yield _span(shared | _attributes(span), own, *lineage)


def _console_span(record: Record) -> Iterator[Record]:
    """Read a span as the Python SDK's console exporter prints it."""
    shared = _object(_object(record.get("resource")).get("attributes"))
    own = {"name": record.get("name"), "start_time": record.get("start_time")}
    context = _object(record.get("context"))
    lineage = context.get("trace_id"), context.get("span_id"), record.get("parent_id")
    yield _span(shared | _object(record.get("attributes")), own, *lineage)


def _batch_row(record: Record) -> Iterator[Record]:
    """Read a line of an OpenAI batch. An answer has only its inputs' number and total tokens."""
    row = record | {"id": record.get("custom_id")}
    if "body" in record:
        yield row | {"input": _object(record["body"]).get("input")}
        return
    body = _object(_object(record.get("response")).get("body"))
    tokens = _object(body.get("usage")).get("prompt_tokens")
    count = len(_objects(body.get("data")))
    if count > 1 and isinstance(tokens, int):
        tokens = [(tokens + place) // count for place in range(count)]
    yield row | {"tokens": tokens}


def _tei_event(record: Record) -> Iterator[Record]:
    span = _object(record.get("span"))
    if record.get("message") == "Success" and "total_time" in span:
        yield span | {"time": record.get("timestamp"), "route": span.get("name")}
