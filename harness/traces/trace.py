"""A trace, and its file: JSON Lines with one request a line, so that `head` and `jq` work."""

import gzip
import hashlib
import json
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from functools import cached_property
from itertools import repeat
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Protocol, cast

import msgspec

from harness.scheduling.request import NS_PER_MS, Arrival, offered_per_s
from harness.system.bulk import without_collector
from harness.system.inputs import MAX_LINE_CHARACTERS, can_read_twice
from harness.system.outputs import atomic_writer, check_input
from harness.system.places import builtins, locate
from harness.tool_table import tool_module

FORMAT = 1
MAX_REQUESTS = 10_000_000
MAX_TIME_NS = 10 * 366 * 86_400 * 10**9
MAX_TOKENS = 100_000_000
_encode = msgspec.json.Encoder(decimal_format="number").encode
_Name = Annotated[str, msgspec.Meta(pattern=r"\A[!-~]+\Z")]
_Ms = Annotated[float, msgspec.Meta(ge=0, le=1e8)]
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_LARGEST_BYTES = 500_000_000


@dataclass(frozen=True)
class Trace:
    name: str
    """The built-in name, or the file's name without its folder."""
    requests: tuple[Arrival, ...]
    """Put in order of arrival on construction; equal times keep their order."""
    origin: dict[str, str] = field(default_factory=dict)
    """The rules that made it. Results store these, so they hold no text and no folder."""
    utilisation: float | None = None
    """If set, a run scales the times so that the baseline is this busy on the machine at hand."""

    def __post_init__(self) -> None:
        ordered = tuple(sorted(self.requests, key=attrgetter("arrival_ns")))
        object.__setattr__(self, "requests", ordered)

    def noting(self, rule: str, setting: str) -> "Trace":
        """Add a rule to the trace's origin. A rule that is applied again keeps its past."""
        before = self.origin.get(rule)
        setting = f"{before}; then {setting}" if before else setting
        return replace(self, origin=self.origin | {rule: setting})

    @property
    def arrival_ns(self) -> list[int]:
        return [request.arrival_ns for request in self.requests]

    @property
    def duration_ns(self) -> int:
        """From the first arrival to the last."""
        return self.requests[-1].arrival_ns - self.requests[0].arrival_ns if self.requests else 0

    @property
    def rate(self) -> float | None:
        """Requests a second. None if no time passes."""
        return offered_per_s(self.arrival_ns) if self.duration_ns else None

    @cached_property
    def digest(self) -> str:
        """SHA-256 of what is replayed, however the file spelled it."""
        digest = hashlib.sha256(repr(self.utilisation).encode())
        values = attrgetter(
            "id", "arrival_ns", "text", "tokens", "class_name", "deadline_ns", "cancel_ns",
            "output_tokens",
        )  # fmt: skip
        for request in self.requests:
            # Unlike repr, ascii does not depend on the interpreter's Unicode tables.
            digest.update(ascii(values(request)).encode())
            if request.call is not None:
                digest.update(ascii(request.call).encode())
        return digest.hexdigest()


def part(trace: Trace, start: int, stop: int) -> Trace:
    if (start, stop) == (0, len(trace.requests)):
        return trace
    before = trace.origin.get("part")
    told = f"requests {start + 1} to {stop}" + (f" of {before}" if before else "")
    return replace(trace, requests=trace.requests[start:stop], origin=trace.origin | {"part": told})


def busiest_stretch(trace: Trace, duration_ns: float) -> Trace:
    times = trace.arrival_ns
    spans = ((start, bisect_right(times, at + duration_ns)) for start, at in enumerate(times))
    return part(trace, *max(spans, key=lambda span: span[1] - span[0]))


def densest_requests(trace: Trace, count: int) -> Trace:
    times = trace.arrival_ns
    count = min(count, len(times))
    start = min(range(len(times) - count + 1), key=lambda n: times[n + count - 1] - times[n])
    return part(trace, start, start + count)


class TokenCounter(Protocol):
    def count(self, text: str) -> int:
        """Tokens in `text`, special tokens and prefix included, before any truncation."""


class TraceMeta(msgspec.Struct):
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
    meta: TraceMeta | None = None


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
    """Write a trace, gzipped if its name ends in .gz. The first line also carries `meta`."""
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
    """Escape an unprintable text: that keeps lone surrogates, and hides line separators."""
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
    logs = tool_module("logs.reading")
    return cast(Trace, logs.read_trace(path, logs.LogOptions(encoding=encoding)))


def trace_name(path: Path) -> str:
    return path.stem if path in builtins("trace").values() else path.name


def _as_written(path: Path) -> Trace | None:
    """Read a trace that is just as we write it. Any other gives None or an error."""
    if not can_read_twice(path) or path.stat().st_size > _LARGEST_BYTES:
        return None
    with path.open("rb") as file:
        lines = list(map(msgspec.json.Decoder(_Line).decode, file))
    meta, *others = [line.meta for line in lines if line.meta] or [TraceMeta()]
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


def arrivals(count: int, *columns: Iterable[object]) -> tuple[Arrival, ...]:
    """Build requests from a column for each field, in a third of the constructor's time."""
    made = tuple(map(object.__new__, repeat(Arrival, count)))
    for each, column in zip(fields(Arrival), columns, strict=True):
        deque(map(getattr(Arrival, each.name).__set__, made, column), 0)
    return made
