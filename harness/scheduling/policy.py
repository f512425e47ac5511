"""The one interface that built-in policies, real servers' rules and users' policies share."""

import copy
import inspect
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, Self

from harness.scheduling.batch import Batch, Layout, Started
from harness.scheduling.request import NS_PER_MS, Request
from harness.scheduling.waiting import Waiting

Decision = Batch | Sequence[Batch] | int
"""One or more batches to run, or the time in nanoseconds at which to be asked again."""
Ranges = Mapping[str, Sequence[Any]]

BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
WAITS_MS = (0, 0.5, 1, 2, 3, 5, 8, 15, 30, 60)
TOKEN_BUDGETS = (32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)


@dataclass(frozen=True)
class Policy:
    """Override `lane`, `layout` or `decide`. Annotated class attributes become parameters."""

    max_batch: int = 8
    max_wait_ms: float = 15

    prefetch: ClassVar[int] = 0
    """How many batches may be formed ahead of a free worker."""

    def lane(self, request: Request) -> Hashable:
        """Requests with equal lanes may share a batch."""
        return None

    def layout(self, requests: Sequence[Request]) -> Layout:
        """How a batch of these requests is shaped."""
        return Layout.longest()

    def decide(self, waiting: Waiting, now_ns: int) -> Decision:
        """Asked when a worker is free and a request waits.

        The oldest request's lane goes first: once it is full, or that request has waited enough.
        """
        oldest = waiting.oldest()
        lane = waiting.lane_of(oldest)
        due_ns = self.due_ns(oldest)
        if len(lane) >= self.max_batch or now_ns >= due_ns:
            return Batch(islice(lane, self.max_batch))
        return due_ns

    def should_pause(self, batch: Started, waiting: Waiting, now_ns: int) -> bool | int:
        """Whether a packed batch should stop at its next layer; or else when to be asked again.

        Asked at each event while others want its worker. Override it to work between layers.
        """
        return False

    def resume(self, waiting: Waiting, now_ns: int) -> Started | None:
        """Which of `waiting.paused` a free worker goes on with. None leaves it to `decide`."""
        for batch in reversed(waiting.paused):
            if plain(self.should_pause(batch, waiting, now_ns)) is not True:
                return batch
        return None

    @property
    def max_paused(self) -> int:
        """How many batches one worker may hold paused."""
        return 0 if type(self).should_pause is Policy.should_pause else 4

    def gives_up(self, request: Request, now_ns: int) -> bool | int:
        """Whether a waiting request is left to expire unstarted; or else when to be asked again.

        Asked when a request with a deadline arrives. After True, it is not in `waiting`.
        """
        return False

    def rank(self, request: Request) -> float:
        """Its place in a full queue: only texts of this rank or a lower one count against it."""
        return 0

    def due_ns(self, request: Request) -> int:
        """The time at which `request` has waited `max_wait_ms`."""
        return request.arrival_ns + round(self.max_wait_ms * NS_PER_MS)

    @property
    def max_open(self) -> int | None:
        """Arrivals are rejected while this many requests wait or run. None: no limit."""
        return None

    @property
    def max_call_texts(self) -> int | None:
        """A call of more texts is rejected whole. None: no limit."""
        return None

    def new_state(self) -> Any:
        """Something to change while deciding. Each trial, and each server, gets a new one."""
        return None

    @cached_property
    def state(self) -> Any:
        """What `new_state` returned."""
        return self.new_state()

    def tuning_ranges(self, lengths: Sequence[int]) -> Ranges:
        """For each parameter, the values that `tune` may try, in order. It has these lengths."""
        return {"max_batch": BATCH_SIZES, "max_wait_ms": WAITS_MS}

    def __post_init__(self) -> None:
        require_count("max_batch", self.max_batch)
        if not (math.isfinite(self.max_wait_ms) and self.max_wait_ms >= 0):
            raise ValueError(f"max_wait_ms must be 0 or more, and finite, not {self.max_wait_ms}")

    def __init_subclass__(cls) -> None:
        # Without its annotation, `max_batch = 4` in a subclass would silently lose to the default.
        inherited = {field.name: field.type for field in fields(cls) if field.name in vars(cls)}
        cls.__annotations__ = inherited | inspect.get_annotations(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        declare(cls)
        return super().__new__(cls)


def afresh(policy: Policy) -> Policy:
    """A policy that keeps state is copied, so that its maker's instance never holds any."""
    if type(policy).new_state is Policy.new_state:
        return policy
    twin = copy.copy(policy)
    vars(twin)["state"] = policy.new_state()
    return twin


def declare(kind: type[Policy]) -> None:
    """Make dataclasses of `kind` and its bases, where their authors left out the decorator.

    This waits until first use, because a class cannot be made a frozen dataclass twice.
    """
    for base in reversed(kind.__mro__):
        if issubclass(base, Policy) and "__dataclass_fields__" not in vars(base):
            dataclass(frozen=True)(base)


def plain(value: Any) -> Any:
    """Turn a NumPy scalar into Python's own number or boolean. Anything else stays as it is."""
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    return value.item() if is_scalar else value


def require_count(name: str, value: int) -> None:
    if not isinstance(plain(value), int) or value < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value}")
