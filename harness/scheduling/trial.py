"""The record of one policy on one trace, once, and the conditions that it ran under.

Times are nanoseconds from the start of the replay.
"""

from typing import Literal

from msgspec import Struct

from harness.scheduling.batch import Layout, LayoutKind
from harness.scheduling.request import Outcome

Method = Literal["real-time", "interleaved", "alternated", "simulated"]
"""Whole; in short turns with the others; or, for servers, in short blocks."""
Clock = Literal["wall", "cpu", "virtual"]
Injection = Literal["swap", "stale", "nan", "drop", "truncate", "no-mask", "wrong-resume"]


class Pause(Struct, frozen=True, gc=False):
    start_ns: int
    end_ns: int
    layers_done: int


class BatchRecord(Struct, gc=False):
    worker: int
    members: list[int]
    """Places in the scenario's request columns."""
    layout: LayoutKind
    width: int | None
    """None where nothing is padded."""
    dispatch_ns: int
    end_ns: int | None = None
    """When it last left its worker. None if the drain ended first."""
    busy_ns: int = 0
    """In the encoder, pooling included."""
    failure: str | None = None
    pauses: tuple[Pause, ...] = ()
    """Those after which it resumed."""
    note: str | None = None
    """The policy's own, as it read when the batch started."""

    @property
    def real_pauses(self) -> list[Pause]:
        """Without those from which it resumed at once, with nothing run in between."""
        return [pause for pause in self.pauses if pause.end_ns > pause.start_ns]

    @property
    def shape(self) -> Layout:
        return Layout(self.layout, self.width)

    @property
    def graph(self) -> Literal["stock", "packed"]:
        return "packed" if self.layout == "packed" else "stock"


class Memory(Struct, frozen=True):
    """The workers' RSS, summed. A megabyte is 2**20 bytes."""

    resting_mb: float
    """With the model loaded, before any call."""
    peak_mb: float
    samples: int
    time_ms: list[float]
    rss_mb: list[float]
    """The largest sample up to each of `time_ms`, since the one before."""


class Mismatch(Struct, frozen=True):
    id: str
    problem: str
    """missing, wrong_size, not_finite, zero, misplaced or different; servers add their own."""
    max_abs_diff: float | None = None
    belongs_to: str | None = None
    """For a misplaced vector, the request whose vector it is."""


class Equality(Struct, frozen=True, kw_only=True):
    passed: bool
    compared: int
    max_abs_diff: float | None
    min_cosine: float | None
    tolerance: float
    failed: int = 0
    mismatches: list[Mismatch] = []
    """The first hundred."""
    hidden_swaps: int = 0
    """Pairs of compared requests with equal inputs, between which a swap would not show."""
    reference: str = "one by one, same graph"
    rounded: int = 0
    """Of the failed vectors of a server, those that are off by no more than rounding."""
    rounding_tolerance: float | None = None
    """The tolerance under which those would pass."""


class Health(Struct, frozen=True, kw_only=True):
    """What the trial's validity is judged by."""

    lateness_p50_ms: float
    """How long after their scheduled times the driver offered the requests."""
    lateness_p95_ms: float
    lateness_max_ms: float
    cpus: float
    """Really available: affinity and quota considered."""
    allowed_cpus: int | None = None
    """By affinity alone: the CPUs over which other programs' use is summed."""
    other_cpus: float | None = None
    """Mean use by other programs. None where it cannot be told from the subject's own."""
    stolen_share: float = 0.0
    throttled_share: float = 0.0
    waited_share: float | None = None
    """Of the time that the workers wanted a CPU, how much they waited for one."""


class Distance(Struct, frozen=True, kw_only=True):
    """Between two engines' vectors of the same texts."""

    texts: int
    min_cosine: float
    mean_cosine: float


class Trial(Struct, kw_only=True):
    """The columns `outcome` to `batch` have an entry for each of the scenario's requests."""

    scenario: int = 0
    policy: int = 0
    round: int = 0
    group: int = 0
    """Where memory cannot hold a whole round, each group of it has a trial of the baseline."""
    method: Method = "real-time"
    clock: Clock = "wall"
    pinned_cpus: list[int] = []
    yardstick_ns: float | None = None
    """The fixed workload's time while this trial ran: how slow the machine was."""
    outcome: list[Outcome]
    reason: list[str | None]
    dispatch_ns: list[int | None]
    end_ns: list[int]
    """When the request got its outcome."""
    batch: list[int | None]
    batches: list[BatchRecord] | None
    """None behind a URL, where a client sees no batches and no dispatch times."""
    length: list[int] | None = None
    """With `truncated`, in place of the scenario's: its own manifest read the texts otherwise."""
    truncated: int = 0
    restarts: int = 0
    wall_s: float = 0.0
    """All that the trial took, start-up and checks included."""
    memory: Memory | None = None
    equality: Equality | None = None
    health: Health | None = None
    engine_waits: bool = False
    """The engine sleeps, or waits for something outside it, so its time is the wall clock's."""
    engine_threads: int | None = None
    """The threads of one worker that did its work. Counted only for a user's engine."""
    from_float32: Distance | None = None
    """For another engine than ONNX Runtime: from that one's vectors, if it can run the model."""

    def batch_of(self, request: int) -> BatchRecord | None:
        """None if it never joined one, or none was seen."""
        place = self.batch[request]
        return None if place is None or self.batches is None else self.batches[place]


class Fault(Struct, frozen=True):
    """Strikes the first batch that starts at or after `at_ms`."""

    kind: Literal["raise", "die", "stall"]
    at_ms: float
    stall_ms: float | None = None
    """None stalls for ever."""


class Conditions(Struct, frozen=True, kw_only=True):
    workers: int = 1
    threads: int = 1
    max_queue: int | None = None
    max_bulk_queue: int | None = None
    """For calls of many texts. None is `max_queue`."""
    deadline_ms: float | None = None
    drain_ms: float = 30_000
    """After the last arrival. What has not ended by then is unfinished."""
    batch_timeout_ms: float = 20_000
    """A worker that holds one batch for longer is killed and replaced."""
    faults: tuple[Fault, ...] = ()
    inject: Injection | None = None
    pause_always: bool = False
    """For `verify`: every batch that can pause does so after every layer."""
