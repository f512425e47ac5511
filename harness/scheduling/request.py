"""A request as a trace holds it and as a policy sees it, and the ways in which one can end."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

NS_PER_MS = 1_000_000
NS_PER_S = 1_000_000_000
SMALL_CALL = 16
"""A call of more texts is bulk work."""
OVERLONG = "overlong"
NOT_TEXT = "not_text"
QUEUE_FULL = "queue_full"
TOO_MANY_INPUTS = "too_many_inputs"
WORKER_RAISED = "worker_raised"
WORKER_DIED = "worker_died"
WORKER_STALLED = "worker_stalled"
REFUSED_BY_MANIFEST = frozenset({OVERLONG, NOT_TEXT})
"""Reasons for a rejection that no policy can help."""


@dataclass(frozen=True, slots=True)
class Request:
    """One text to embed. It carries the text's measures, never the text."""

    id: str
    length: int
    """Tokens, special tokens and the manifest's prefix included."""
    arrival_ns: int
    class_name: str = ""
    deadline_ns: int | None = None
    """The time at which the request expires, on the same clock as `arrival_ns`."""
    characters: int = 0
    index: int = 0
    """Its place in the order of arrival."""
    call: str = ""
    """Equal for requests that came in one call. A lone request's is its own."""

    def __post_init__(self) -> None:
        if not self.call:
            object.__setattr__(self, "call", self.id)


class Outcome(StrEnum):
    """Each offered request gets exactly one."""

    COMPLETED = "completed"
    REJECTED = "rejected"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    FAILED = "failed"
    UNFINISHED = "unfinished"


BANDS = ("short", "medium", "long")


def length_band(length: int) -> str:
    """The class of a request that names none."""
    return BANDS[0 if length <= 32 else 1 if length <= 128 else 2]


def offered_per_s(arrival_ns: Sequence[int]) -> float:
    """One over the mean gap between arrivals."""
    return max(len(arrival_ns) - 1, 1) * NS_PER_S / max(arrival_ns[-1] - arrival_ns[0], 1)


def bulk_places(requests: Sequence[Request]) -> list[int]:
    sizes = Counter(request.call for request in requests)
    return [place for place, request in enumerate(requests) if sizes[request.call] > SMALL_CALL]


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
