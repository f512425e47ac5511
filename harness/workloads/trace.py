"""A workload: which requests arrive, and when."""

import hashlib
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import repeat
from operator import attrgetter

from harness.core.request import NS_PER_S
from harness.files.table import MAX_ROWS

FORMAT = 1
MAX_REQUESTS = MAX_ROWS
MAX_TIME_NS = 10 * 366 * 86_400 * 10**9
MAX_TOKENS = 100_000_000


@dataclass(frozen=True, slots=True)
class Arrival:
    """One request of a trace. It has `text`, or else `tokens`."""

    id: str
    arrival_ns: int
    text: str | None = None
    tokens: int | None = None
    """The length, special tokens included. For token generation, the prompt's."""
    class_name: str | None = None
    deadline_ns: int | None = None
    """Counted from the arrival, as is `cancel_ns`."""
    cancel_ns: int | None = None
    output_tokens: int | None = None
    call: str | None = None
    """Requests with the same value came in one call. None is a call of its own."""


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
