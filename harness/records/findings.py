"""What a command finds besides its trials."""

import math
from typing import Literal

from msgspec import Struct

Basis = Literal["measured", "predicted"]
Decision = Literal["adopt", "keep", "inconclusive", "none_passes"]
Range = tuple[float | None, float | None]


def finite(value: float | None) -> float | None:
    """JSON has no infinity: a latency that lands on a request that never completed is None."""
    return None if value == math.inf else value


class Verdict(Struct, frozen=True):
    decision: Decision
    policy: str | None
    """The spec to run now: the winner's, or else the baseline's. None if no policy passes."""
    sentence: str


class RetrievalScore(Struct, frozen=True, kw_only=True):
    """One policy under one manifest. The first score of a result is the baseline's."""

    policy: int
    manifest: str
    changes_contract: bool
    """True where the manifest is not the baseline's: a price, and no gate."""
    recall: dict[int, float]
    """By k: the mean share of a question's relevant passages among its top k."""
    mrr: float
    agreement: float
    """The mean overlap of a question's top k with the baseline's, at the largest k."""
    min_cosine: float | None
    """Against the baseline's vector of the same text."""
    mean_cosine: float | None
    refused: int
    """Texts with no vector. Such a passage cannot be found; such a question is a miss."""
    truncated: int


class Retrieval(Struct, frozen=True):
    name: str
    questions: int
    passages: int
    scores: list[RetrievalScore]


class Reproduction(Struct, frozen=True, kw_only=True):
    burst_gap_ms: float
    matched_load: bool


class LoadPoint(Struct, frozen=True, kw_only=True):
    basis: Basis
    load: float
    rate_per_s: float
    passed: bool
    p50_ms: float | None
    """None where the percentile lands on a request that never completed."""
    p95_ms: float | None
    class_p95_ms: dict[str, float | None]
    error_share: float
    valid: bool = True
    vectors_equal: bool = True
    broke: str | None = None
    """Where it did not pass: the first limit that broke, with its figure."""
    waited_share: float | None = None


class PolicyCapacity(Struct, frozen=True, kw_only=True):
    policy: int
    basis: Basis
    load: float | None
    """The highest load that held the limits. None if none did."""
    rate_per_s: float | None
    range_per_s: tuple[float, float] | None = None
    """Predicted: with costs off by the model's error. Measured: the last pass and first miss."""
    open_ended: bool = False
    """The limits held up to the policy's saturated throughput, above which no load can last."""
    predicted_rate_per_s: float | None = None
    """Beside a measured rate."""
    replica_rate_per_s: float | None = None
    """Beside a measured rate: what is predicted to be left of it with the front process."""
    workers_needed: int | None = None
    points: list[LoadPoint]


class Capacity(Struct, frozen=True, kw_only=True):
    target_rate_per_s: float | None
    policies: list[PolicyCapacity]
    replica_cpus: float | None = None
    """The CPUs that the front process and the workers share. None if the front is left out."""


class Candidate(Struct, frozen=True, kw_only=True):
    """A setting that `tune` tried, with its predicted figures on the search part of the trace."""

    spec: str
    family: str
    passed: bool
    objective: float | None
    p95_ms: float | None
    busy_ms: float
    limit_share: float | None = None
    """The latency that comes nearest to its limit, or goes furthest beyond it, over that limit."""
    on_front: bool = False
    """No other candidate that passed is better in both p95 latency and encoder time."""
    finalist: bool = False


class ContractChange(Struct, frozen=True, kw_only=True):
    """Another manifest's vectors against the first's, on a sample of the trace."""

    manifest: str
    texts: int
    min_cosine: float | None
    """None where the vectors have another size."""
    mean_cosine: float | None


class Offer(Struct, frozen=True):
    """One run of the held-out traffic against the real server."""

    rate_per_s: float
    held: bool


class Served(Struct, frozen=True, kw_only=True):
    """What an open-loop client saw of the real server, over HTTP on loopback."""

    server_cpus: list[int]
    client_cpus: list[int]
    """The same as the server's, where none was left over."""
    own_rate_per_s: float
    held_own_rate: bool
    latency_ms: list[float | None]
    """At the trace's own rate, for each limit that applies."""
    edge_per_s: float | None
    """Where it held the limits about every second time."""
    offers: list[Offer]
    disturbed: bool
    """Other programs, the host or a quota took CPU time meanwhile."""


class Sizing(Struct, frozen=True, kw_only=True):
    """One replica of the contender that the verdict names."""

    policy: int
    rate_per_s: float | None
    """The highest at which one replica holds the limits. None if none does."""
    target_rate_per_s: float | None
    replicas: int | None
    basis: Literal["served", "predicted"] = "predicted"
    predicted_rate_per_s: float | None = None
    predicted_ms: list[float | None] = []
    """At the trace's own rate, for each limit that applies."""
    front_rss_mb: float | None = None
    """None where these figures leave the front process out."""
    served: Served | None = None
    not_served: str | None = None
    """Why the rate is only predicted."""


class Tuning(Struct, frozen=True, kw_only=True):
    searched_requests: int
    candidates: list[Candidate]
    """The first is the baseline."""
    server_flags: dict[str, str] = {}
    """For each replayed spec that is a real server's preset, that server's own settings."""
    held_out: bool = True
    """The replays ran on requests that the search never saw."""
    contracts: list[ContractChange] = []
    sizing: Sizing | None = None
    chosen_bounds: list[str] = []
    """The plan's queue bounds that `tune` chose, and which a server may therefore change."""


class Replayed(Struct, frozen=True, kw_only=True):
    """The median of real replays, with their lowest and highest."""

    p50_ms: float | None
    p95_ms: float | None
    p50_range_ms: Range
    p95_range_ms: Range
    valid_runs: int
    vectors_equal: bool
    cost_ratio: float | None = None
    """The replays' encoder time over the model's for the same batches."""
    drift: float | None = None
    """The yardstick's time in the replays over its time in the calibration."""
    corrected_p50_ms: float | None = None
    """The prediction again, with every cost scaled by `drift`."""
    corrected_p95_ms: float | None = None


class Prediction(Struct, frozen=True, kw_only=True):
    """A policy's predicted latency: the median of the simulated runs, and its range."""

    policy: int
    utilisation: float
    p50_ms: float | None
    p95_ms: float | None
    p95_range_ms: Range
    """With every cost lower, and higher, by the cost model's error."""
    replayed: Replayed | None = None
