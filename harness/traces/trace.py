"""A workload: which requests arrive, and when."""

import hashlib
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import repeat
from operator import attrgetter
from typing import Protocol

from harness.scheduling.request import NS_PER_S, Arrival

FORMAT = 1
MAX_REQUESTS = 10_000_000
MAX_TIME_NS = 10 * 366 * 86_400 * 10**9
MAX_TOKENS = 100_000_000


def arrivals(count: int, *columns: Iterable[object]) -> tuple[Arrival, ...]:
    """From a column for each field. A frozen class's constructor takes three times as long."""
    made = tuple(map(object.__new__, repeat(Arrival, count)))
    for each, column in zip(fields(Arrival), columns, strict=True):
        deque(map(getattr(Arrival, each.name).__set__, made, column), 0)
    return made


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
        """With one more rule in its origin. A rule that is applied again keeps its past."""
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
        """Requests a second: one over the mean gap. None if no time passes."""
        return (len(self.requests) - 1) * NS_PER_S / self.duration_ns if self.duration_ns else None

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
