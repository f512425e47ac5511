"""What was asked for: fixed before the first trial, and stored with the result."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from harness.core.engine import DEFAULT_ENGINE

Milliseconds = Annotated[float, Meta(gt=0)]
Injection = Literal["swap", "stale", "nan", "drop", "truncate", "no-mask", "wrong-resume"]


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


class ClassLimits(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    p50_ms: Milliseconds | None = None
    p95_ms: Milliseconds | None = None
    p99_ms: Milliseconds | None = None
    max_ms: Milliseconds | None = None
    call_p50_ms: Milliseconds | None = None
    call_p95_ms: Milliseconds | None = None
    call_p99_ms: Milliseconds | None = None
    call_max_ms: Milliseconds | None = None

    def given(self) -> dict[str, float]:
        """The limits that are set, keyed by statistic: `{"p95": 50.0}`."""
        return {key[:-3]: ms for key, ms in asdict(self).items() if key.endswith("_ms") and ms}


class Limits(ClassLimits, frozen=True, kw_only=True, omit_defaults=False):
    """The `--slo` file. A limit outside `classes` is on all requests together."""

    format: int = 1
    error_budget: Annotated[float, Meta(ge=0, le=1)] = 0.0
    classes: dict[str, ClassLimits] = {}

    def every_ms(self) -> list[float]:
        """Each limit on a latency, whatever its class and statistic."""
        return [ms for each in (self, *self.classes.values()) for ms in each.given().values()]


class Variant(Struct, frozen=True, kw_only=True):
    """For a contender whose threads, manifest or engine are not those of the whole result."""

    threads: int
    manifest: dict[str, Any]
    manifest_digest: str
    cost_model: dict[str, Any] | None = None
    versions: dict[str, str] = {}
    """Its engine's."""


class PolicyInfo(Struct, frozen=True, kw_only=True):
    """A policy, or with `--url` a server, which has no settings that a client can see."""

    spec: str
    """As typed."""
    label: str
    """The spec, numbered if it was given twice."""
    settings: dict[str, str] = {}
    max_batch: int | None = None
    max_wait_ms: float | None = None
    source_sha256: str | None = None
    cost: str | None = None
    """The cost function that the policy was handed, if it takes one."""
    workers: int | None = None
    """Where its spec gives it a number of its own."""
    variant: Variant | None = None
    engine: str = DEFAULT_ENGINE
    """It means nothing for a server: see `Result.engine_of`."""
    padding_assumed: bool = False
    """Its engine takes texts, and is taken to pad each batch to its longest. Nobody saw it."""

    def conditions(self, shared: Conditions) -> Conditions:
        """`shared`, with this contender's own workers and threads."""
        threads = self.variant.threads if self.variant else shared.threads
        return replace(shared, workers=self.workers or shared.workers, threads=threads)


class Plan(Struct, frozen=True, kw_only=True):
    policies: tuple[PolicyInfo, ...]
    """The first is the baseline."""
    conditions: Conditions = Conditions()
    repeats: int | None = 5
    """None goes on until the verdict is clear, or `budget_s` is spent."""
    budget_s: float = 600
    least_rounds: int = 1
    """So many may run even beyond `budget_s`."""
    interleave: bool = False
    seed: int = 0
    objective: str = "p95"
    min_gain: float = 0.05
    limits: Limits | None = None

    def conditions_of(self, policy: int) -> Conditions:
        return self.policies[policy].conditions(self.conditions)
