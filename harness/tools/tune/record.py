"""What `tune` stores: the settings that it tried, and what one replica of its choice holds."""

from typing import Literal

from msgspec import Struct

from harness.measuring.records.result import Part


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

    server_cpus: list[int] = []
    client_cpus: list[int] = []
    """The same as the server's, where none was left over."""
    own_rate_per_s: float
    held_own_rate: bool
    latency_ms: list[float | None]
    """At the trace's own rate, for each limit that applies."""
    edge_per_s: float | None
    """Where it held the limits about every second time."""
    offers: list[Offer]
    disturbed: bool = False
    """Other programs, the host or a quota took CPU time meanwhile."""


class Sizing(Struct, frozen=True, kw_only=True):
    """One replica of the contender that the verdict names."""

    policy: int
    rate_per_s: float | None
    """The highest at which one replica holds the limits. None if none does."""
    target_rate_per_s: float | None = None
    replicas: int | None = None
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


TUNING = Part("tuning", Tuning)
