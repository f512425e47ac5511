"""The stored result. It explains itself, and every report is a pure function of it.

It holds IDs, classes, lengths and digests: never a text, a token ID or a vector.
"""

import math
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from harness.scheduling.limits import Limits
from harness.scheduling.request import offered_per_s
from harness.scheduling.trial import Conditions, Trial
from harness.system.engine_names import DEFAULT_ENGINE

Basis = Literal["measured", "predicted"]
Decision = Literal["adopt", "keep", "inconclusive", "none_passes"]
FORMAT = 1
T = TypeVar("T")
Role = Literal["load", "check", "virtual"]
"""A load runs every round, and meets the limits and the objective. A check runs once. A virtual
scenario runs on the virtual clock alone."""


def finite(value: float | None) -> float | None:
    """JSON has no infinity: a latency that lands on a request that never completed is None."""
    return None if value == math.inf else value


class Verdict(Struct, frozen=True):
    decision: Decision
    policy: str | None
    """The spec to run now. None if no policy passes."""
    sentence: str


class Reproduction(Struct, frozen=True, kw_only=True):
    burst_gap_ms: float
    matched_load: bool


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


class Provenance(Struct, frozen=True, kw_only=True):
    created: str
    manifest: dict[str, Any] | None
    """The whole contract, with the model's and tokenizer's digests. None if a server has none."""
    manifest_digest: str | None
    engine: str = DEFAULT_ENGINE
    """For the contenders that name none of their own."""
    versions: dict[str, str]
    cpu: str
    cpu_features: list[str]
    cpus: float
    system: str
    cost_model: dict[str, Any] | None = None
    """What a prediction rests on, and what a policy that takes a cost was handed."""

    @property
    def fit_error(self) -> float:
        """The cost model's median error on shapes that it did not fit, as a share."""
        curves = [(self.cost_model or {}).get(name) or {} for name in ("padded", "packed")]
        return max(float(curve.get("median_error", 0)) for curve in curves)


class Scenario(Struct, frozen=True, kw_only=True):
    """A trace at a load. The columns from `id` on have an entry for each request."""

    name: str
    role: Role = "load"
    trace: str
    trace_digest: str
    inputs_digest: str
    origin: dict[str, str] = {}
    load: float = 1.0
    utilisation: float | None = None
    """The share of measured capacity that `load` was set to reach."""
    truncated: int = 0
    doubt: str | None = None
    """A warning about its texts, which holds none of them."""
    policies: list[int] | None = None
    """Those that run it, if not all do."""
    bulk: list[int] = []
    """The requests that belong to bulk calls, by their place."""
    calls: dict[str, list[int]] | None = None
    """The places of each named call's requests. None in older results, which cannot tell."""
    id: list[str]
    class_name: list[str]
    length: list[int]
    arrival_ns: list[int]

    @property
    def duration_ns(self) -> int:
        return self.arrival_ns[-1] - self.arrival_ns[0]

    @property
    def rate_per_s(self) -> float | None:
        """Offered requests a second. None if they all come at once."""
        return offered_per_s(self.arrival_ns) if self.duration_ns else None


class Result(Struct, kw_only=True):
    format: int = FORMAT
    kind: str
    """The command that made it."""
    basis: Basis
    finished: bool = False
    command: list[str]
    options: dict[str, Any] | None = None
    """As they were given. Read them with `given_in`, since the first releases had none."""
    provenance: Provenance
    plan: Plan
    scenarios: list[Scenario]
    trials: list[Trial] = []
    """In the order in which they ran."""
    virtual_trials: list[Trial] = []
    """For `reproduce`: the same policies on the virtual clock, for the exact figures."""
    real_time_trials: list[Trial] = []
    """For an interleaved `reproduce`: one plain round, as the article ran it."""
    reproduction: Reproduction | None = None
    parts: dict[str, Any] = {}
    """What tools have added, by key. A stored result has those keys beside the others."""
    verdict: Verdict | None = None
    """As it was given. Reports work it out afresh, and say so if a later release's rules differ."""

    @property
    def timed_trials(self) -> list[Trial]:
        """Those of the loads. A check, like all of `verify`, is for its outcomes and vectors."""
        trials = [] if self.kind == "verify" else self.trials
        return [each for each in trials if self.scenarios[each.scenario].role == "load"]

    def engine_of(self, policy: int) -> str | None:
        """None for somebody else's batcher, which has no settings and whose engine is not seen."""
        info = self.plan.policies[policy]
        return None if info.max_batch is None else info.engine

    def provenance_of(self, policy: int) -> Provenance:
        """With that contender's own manifest, engine and cost model."""
        if (own := self.plan.policies[policy].variant) is None:
            return self.provenance
        return replace(
            self.provenance,
            manifest=own.manifest,
            manifest_digest=own.manifest_digest,
            cost_model=own.cost_model,
            engine=self.plan.policies[policy].engine,
            versions=self.provenance.versions | own.versions,
        )


@dataclass(frozen=True)
class Part(Generic[T]):
    """A key of a stored result that a tool owns."""

    key: str
    schema: type[T]

    def of(self, result: Result) -> T | None:
        return result.parts.get(self.key)

    def put(self, result: Result, value: T) -> None:
        result.parts[self.key] = value
