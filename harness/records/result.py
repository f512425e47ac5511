"""The stored result. It explains itself, and every report is a pure function of it.

It holds IDs, classes, lengths and digests: never a text, a token ID or a vector.
"""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from harness.core.engine import DEFAULT_ENGINE
from harness.records.bound import Bound, LeastPadding
from harness.records.findings import (
    Basis,
    Capacity,
    Prediction,
    Reproduction,
    Retrieval,
    Tuning,
    Verdict,
)
from harness.records.plan import Plan
from harness.records.sweep import Sweep
from harness.records.trial import Trial
from harness.records.verification import Verification

FORMAT = 1

Kind = Literal["reproduce", "run", "review", "verify", "simulate", "capacity", "tune"]
Role = Literal["load", "check", "virtual"]
"""A load runs every round, and meets the limits and the objective. A check runs once. A virtual
scenario runs on the virtual clock alone."""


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


class Result(Struct, kw_only=True):
    format: int = FORMAT
    kind: Kind
    basis: Basis
    finished: bool = False
    command: list[str]
    options: dict[str, Any] | None = None
    """As they were given. None in older results."""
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
    retrieval: Retrieval | None = None
    predictions: list[Prediction] = []
    bounds: list[Bound] = []
    least_padding: list[LeastPadding] = []
    sweep: Sweep | None = None
    capacity: Capacity | None = None
    tuning: Tuning | None = None
    verifications: list[Verification] = []
    """One for each function or server that `verify` examined."""
    verdict: Verdict | None = None
    """As it was given. Reports work it out afresh, and say so if a later release's rules differ."""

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
