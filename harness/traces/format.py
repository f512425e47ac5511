"""Writing and opening traces: JSON Lines with one request a line, so that `head` and `jq` work."""

import gzip
import json
from contextlib import nullcontext, suppress
from decimal import Decimal
from operator import attrgetter
from pathlib import Path
from typing import Annotated, cast

import msgspec

from harness.scheduling.request import NS_PER_MS, Arrival
from harness.system.bulk import without_collector
from harness.system.inputs import MAX_LINE_CHARACTERS, can_read_twice
from harness.system.outputs import atomic_writer, check_input
from harness.system.places import builtins, locate
from harness.tool_table import tool_module
from harness.traces.trace import FORMAT, MAX_REQUESTS, MAX_TOKENS, Trace, arrivals

_encode = msgspec.json.Encoder(decimal_format="number").encode
_Name = Annotated[str, msgspec.Meta(pattern=r"\A[!-~]+\Z")]
_Ms = Annotated[float, msgspec.Meta(ge=0, le=1e8)]
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_LARGEST_BYTES = 500_000_000


class Description(msgspec.Struct):
    """What a trace says of itself, under the key `meta`."""

    format: int = 0
    origin: dict[str, str] = {}
    utilisation: Annotated[float, msgspec.Meta(gt=0, le=100)] | None = None


class _Line(msgspec.Struct, forbid_unknown_fields=True, gc=False, rename={"class_name": "class"}):
    id: _Name
    arrival_ms: _Ms
    text: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_LINE_CHARACTERS // 8)] | None = (
        None
    )
    tokens: _Tokens | None = None
    class_name: Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9_-]+\Z")] | None = None
    deadline_ms: _Ms | None = None
    cancel_ms: _Ms | None = None
    output_tokens: _Tokens | None = None
    call: _Name | None = None
    meta: Description | None = None


def trace_line(arrival: Arrival, meta: dict[str, object] | None = None) -> bytes:
    """The request's line, with its ending."""
    fields = {
        "id": _string(arrival.id),
        "arrival_ms": _milliseconds(arrival.arrival_ns),
        "text": _string(arrival.text),
        "tokens": arrival.tokens,
        "class": _string(arrival.class_name),
        "deadline_ms": _milliseconds(arrival.deadline_ns),
        "cancel_ms": _milliseconds(arrival.cancel_ns),
        "output_tokens": arrival.output_tokens,
        "call": _string(arrival.call),
        "meta": meta,
    }
    return _encode({key: value for key, value in fields.items() if value is not None}) + b"\n"


def write_trace(trace: Trace, path: Path) -> None:
    """A name that ends in .gz is gzipped. The first line also carries what describes the whole."""
    meta: dict[str, object] = {"format": FORMAT}
    if trace.origin:
        meta["origin"] = trace.origin
    if trace.utilisation is not None:
        meta["utilisation"] = trace.utilisation
    with atomic_writer(path) as raw:
        zipped = path.suffix == ".gz"
        with gzip.GzipFile("", "wb", 6, raw, mtime=0) if zipped else nullcontext(raw) as file:
            for index, arrival in enumerate(trace.requests):
                file.write(trace_line(arrival, None if index else meta))


def _string(text: str | None) -> str | msgspec.Raw | None:
    """Escapes keep lone surrogates, and spare other tools the separators that they cut lines at."""
    return text if text is None or text.isprintable() else msgspec.Raw(json.dumps(text).encode())


def _milliseconds(time_ns: int | None) -> int | Decimal | None:
    if time_ns is None:
        return None
    return Decimal(time_ns) / NS_PER_MS if time_ns % NS_PER_MS else time_ns // NS_PER_MS


def open_trace(name_or_path: str | Path, encoding: str | None = None) -> Trace:
    """Read a built-in trace or a file. One that is not just as we write it is read as a log."""
    path = locate("trace", name_or_path)
    check_input(path)
    with suppress(OSError, ValueError, RecursionError), without_collector():
        if not encoding and (trace := _as_written(path)):
            return trace
    columns = tool_module("logs.columns").Columns(encoding=encoding)
    return cast(Trace, tool_module("logs.reading").read_trace(path, columns))


def trace_name(path: Path) -> str:
    return path.stem if path in builtins("trace").values() else path.name


def _as_written(path: Path) -> Trace | None:
    """None, or an error, for anything that the reader of logs has to tidy up or to explain."""
    if not can_read_twice(path) or path.stat().st_size > _LARGEST_BYTES:
        return None
    with path.open("rb") as file:
        lines = list(map(msgspec.json.Decoder(_Line).decode, file))
    meta, *others = [line.meta for line in lines if line.meta] or [Description()]
    is_whole = all(line.text or line.tokens is not None for line in lines)
    is_distinct = len({line.id for line in lines}) == len(lines) <= MAX_REQUESTS
    if others or meta.format != FORMAT or not (is_whole and is_distinct):
        return None
    columns = [
        [None if ms is None else round(ms * NS_PER_MS) for ms in column]
        if name.endswith("_ms")
        else column
        for name in _Line.__struct_fields__[:-1]
        for column in [map(attrgetter(name), lines)]
    ]
    return Trace(trace_name(path), arrivals(len(lines), *columns), meta.origin, meta.utilisation)
