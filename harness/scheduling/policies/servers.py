"""How real servers cut batches, under those servers' own parameter names.

A preset models the batching rule alone. docs/policies.md says what each leaves out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter
from typing import ClassVar

from harness.scheduling.batch import Batch
from harness.scheduling.policies.packing import first_come
from harness.scheduling.policy import BATCH_SIZES, WAITS_MS, Decision, Policy, Ranges, require_count
from harness.scheduling.waiting import Waiting


@dataclass(frozen=True)
class Preset(Policy):
    """`max_batch` and `max_wait_ms` follow from the server's own parameters."""

    max_batch: int = field(default=8, init=False)
    max_wait_ms: float = field(default=0, init=False)

    def flags(self) -> str:
        """These settings, as the real server takes them."""
        raise NotImplementedError

    def warning(self, max_length: int) -> str | None:
        """What else these settings do to the real server, with a model of this length limit."""
        return None

    def _derive(self, size_name: str, wait_name: str | None = None, ms_a_unit: float = 0) -> None:
        require_count(size_name, getattr(self, size_name))
        wait = getattr(self, wait_name) if wait_name else 0
        if not (math.isfinite(wait) and wait >= 0):
            raise ValueError(f"{wait_name} must be 0 or more, and finite, not {wait}")
        object.__setattr__(self, "max_batch", getattr(self, size_name))
        object.__setattr__(self, "max_wait_ms", wait * ms_a_unit)


@dataclass(frozen=True)
class Tei(Preset):
    """Text Embeddings Inference 1.9 on its ONNX back end: arrival order, no timer."""

    max_batch_tokens: int = 16384
    max_batch_requests: int = 8
    max_concurrent_requests: int = 512
    max_client_batch_size: int = 32

    prefetch: ClassVar[int] = 1

    def decide(self, waiting: Waiting, now_ns: int) -> Decision:
        return Batch(first_come(waiting, self.max_batch, self.max_batch_tokens, pack=False))

    @property
    def max_open(self) -> int:
        return self.max_concurrent_requests

    @property
    def max_call_texts(self) -> int:
        return self.max_client_batch_size

    def tuning_ranges(self, lengths: Sequence[int]) -> Ranges:
        # Its ONNX back end overrides --max-batch-requests, so that is not searched.
        # Below the longest text, it refuses to start or else cuts texts short.
        budgets = (256, 384, 512, 768, 1024, 2048, 4096, 16384)
        return {"max_batch_tokens": sorted({max(budget, *lengths, 1) for budget in budgets})}

    def flags(self) -> str:
        return (
            f"text-embeddings-router --max-batch-tokens {self.max_batch_tokens} "
            f"--max-batch-requests {self.max_batch_requests} "
            f"--max-concurrent-requests {self.max_concurrent_requests} "
            f"--max-client-batch-size {self.max_client_batch_size}"
        )

    def warning(self, max_length: int) -> str | None:
        if self.max_batch_tokens >= max_length:
            return None
        return (
            f"Text Embeddings Inference cuts texts at {self.max_batch_tokens} tokens under these "
            f"settings. Raise --max-batch-tokens to the model's limit, {max_length}."
        )

    def __post_init__(self) -> None:
        self._derive("max_batch_requests")
        for name in ("max_batch_tokens", "max_concurrent_requests", "max_client_batch_size"):
            require_count(name, getattr(self, name))


@dataclass(frozen=True)
class Infinity(Preset):
    """Infinity 0.0.78: the oldest eight batches' worth, sorted by characters if over one."""

    batch_size: int = 32

    prefetch: ClassVar[int] = 5
    """One waits to be tokenised, one has just been, and three queue for the model."""

    def decide(self, waiting: Waiting, now_ns: int) -> Decision:
        size = self.batch_size
        taken = waiting.first(8 * size)
        if len(taken) > size:
            taken.sort(key=attrgetter("characters"))
        return [Batch(taken[start : start + size]) for start in range(0, len(taken), size)]

    def tuning_ranges(self, lengths: Sequence[int]) -> Ranges:
        return {"batch_size": BATCH_SIZES}

    def flags(self) -> str:
        return f"infinity_emb v2 --batch-size {self.batch_size}"

    def __post_init__(self) -> None:
        self._derive("batch_size")


@dataclass(frozen=True)
class Triton(Preset):
    """Triton's dynamic batcher: arrival order, stopping at the first request of another shape."""

    max_batch_size: int = 8
    max_queue_delay_microseconds: int = 0
    preferred_batch_size: tuple[int, ...] = ()

    def decide(self, waiting: Waiting, now_ns: int) -> Decision:
        oldest = waiting.oldest()
        front = waiting.first(self.max_batch)
        alike = list(takewhile(lambda request: request.length == oldest.length, front))
        due_ns = self.due_ns(oldest)
        overdue = self.max_wait_ms > 0 and now_ns >= due_ns
        preferred = [size for size in self.preferred_batch_size if size <= len(alike)]
        if preferred and not overdue:
            return Batch(alike[: max(preferred)])
        can_grow = len(alike) == len(waiting) < self.max_batch
        return due_ns if can_grow and now_ns < due_ns else Batch(alike)

    def tuning_ranges(self, lengths: Sequence[int]) -> Ranges:
        delays = [round(1000 * ms) for ms in WAITS_MS]
        return {"max_batch_size": BATCH_SIZES, "max_queue_delay_microseconds": delays}

    def flags(self) -> str:
        sizes = list(self.preferred_batch_size)
        preferred = f"preferred_batch_size: {sizes} " if sizes else ""
        return (
            f"max_batch_size: {self.max_batch_size} dynamic_batching {{ {preferred}"
            f"max_queue_delay_microseconds: {self.max_queue_delay_microseconds} }}"
        )

    def __post_init__(self) -> None:
        self._derive("max_batch_size", "max_queue_delay_microseconds", 0.001)
        if not all(1 <= size <= self.max_batch_size for size in self.preferred_batch_size):
            raise ValueError("each preferred_batch_size must be from 1 to max_batch_size")


@dataclass(frozen=True)
class RayServe(Preset):
    """Ray Serve 2.61's @serve.batch: a full batch, or a timeout from the first request."""

    max_batch_size: int = 10
    batch_wait_timeout_s: float = 0.01
    max_ongoing_requests: int | None = None
    """None stands for enough to fill a batch while another runs. Ray's own default is 5."""

    def decide(self, waiting: Waiting, now_ns: int) -> Decision:
        members = waiting.first(min(self.max_batch, self._ongoing))
        due_ns = self.due_ns(members[0])
        return Batch(members) if len(members) == self.max_batch or now_ns >= due_ns else due_ns

    def tuning_ranges(self, lengths: Sequence[int]) -> Ranges:
        timeouts = [ms / 1000 for ms in WAITS_MS]
        return {"max_batch_size": BATCH_SIZES, "batch_wait_timeout_s": timeouts}

    def flags(self) -> str:
        return (
            f"@serve.deployment(max_ongoing_requests={self._ongoing}) "
            f"@serve.batch(max_batch_size={self.max_batch_size}, "
            f"batch_wait_timeout_s={self.batch_wait_timeout_s:g})"
        )

    @property
    def _ongoing(self) -> int:
        return self.max_ongoing_requests or 2 * self.max_batch_size

    def __post_init__(self) -> None:
        self._derive("max_batch_size", "batch_wait_timeout_s", 1000)
        if self.max_ongoing_requests is not None:
            require_count("max_ongoing_requests", self.max_ongoing_requests)
