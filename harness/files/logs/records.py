"""Logs that are nested JSON: OpenTelemetry's spans, OpenAI's batch files, and TEI's JSON log."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from harness.files.json_rows import Records
from harness.files.table import Table

Record = dict[str, Any]
OPERATION = "gen_ai.operation.name"
SPAN, PARENT = "otel.span", "otel.parent"


def flatten_records(table: Table, steps: Iterable[Records]) -> Iterator[Records]:
    """The rows that a known log's records hold. The first records decide; other JSON passes."""
    flatten, decided = None, False
    for places, records in steps:
        if records and not decided:
            found = next(filter(None, map(_format, records[:100])), None)
            table.layout, flatten = found or (table.layout, None)
            decided = True
        if flatten:
            numbered = list(zip(places, records, strict=True))
            if table.layout == "tei":
                table.unread.extend(at for at, each in numbered if each.get("level") == "ERROR")
            pairs = [(place, row) for place, record in numbered for row in flatten(record)]
            places, records = [place for place, _ in pairs], [row for _, row in pairs]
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
    """OTLP wraps each value in an object that names its type."""
    return {
        str(each.get("key")): next(iter(_object(each.get("value")).values()), None)
        for each in _objects(owner.get("attributes"))
    }


def _span_row(attributes: Record, own: Record) -> Record:
    """Only the attributes with a namespace: a bare `id` or `time` is not the request's."""
    row = {name: value for name, value in attributes.items() if "." in name}
    return row | own | {OPERATION: row.get(OPERATION) or _operation(row, own["name"])}


def _lineage(trace: object, span: object, parent: object) -> Record:
    """Name a span and its parent. An ID is unique only within its trace."""
    return {key: f"{trace}/{own}" for key, own in ((SPAN, span), (PARENT, parent)) if own}


def _operation(row: Record, span_name: object) -> str | None:
    """For instrumentation from before the operation's name was required.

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
                own |= _lineage(span.get("traceId"), span.get("spanId"), span.get("parentSpanId"))
                yield _span_row(shared | _attributes(span), own)


def _console_span(record: Record) -> Iterator[Record]:
    """As the Python SDK's console exporter prints one."""
    shared = _object(_object(record.get("resource")).get("attributes"))
    own = {"name": record.get("name"), "start_time": record.get("start_time")}
    context = _object(record.get("context"))
    own |= _lineage(context.get("trace_id"), context.get("span_id"), record.get("parent_id"))
    yield _span_row(shared | _object(record.get("attributes")), own)


def _batch_row(record: Record) -> Iterator[Record]:
    """A request has its inputs. An answer has only their number and their tokens in all."""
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
