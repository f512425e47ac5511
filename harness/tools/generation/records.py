"""What the token-generation simulator stores. Every figure in it is a prediction."""

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter
from statistics import median
from typing import Literal

from msgspec import Struct

from harness.system.percentiles import Spread

PolicyName = Literal["sequential", "static", "continuous"]


class ServerSettings(Struct, frozen=True, kw_only=True):
    """The server and its clients. The defaults are the published study's."""

    step_ms: float = 15.0
    sequence_ms: float = 1.2
    """What each occupied slot adds to a step."""
    prompt_token_ms: float = 0.0
    window_ms: float = 150.0
    max_num_batched_tokens: int | None = None
    enable_chunked_prefill: bool = True
    long_above: int | None = None
    """Outputs of more tokens than this are long."""
    long_slots: int | None = None
    """The long pool's slots in continuous batching; half of them if not given."""
    timeout_ms: float | None = None
    retries: int = 0
    backoff_ms: float = 0.0
    abort_on_timeout: bool = False
    as_published: bool = False


class TrafficInfo(Struct, frozen=True, kw_only=True):
    """Either a trace's file name, or the distributions that lengths were drawn from."""

    requests: int
    trace: str | None = None
    outputs: str | None = None
    prompts: str | None = None
    digest: str | None = None
    """Of a trace's arrivals and lengths, as they were played."""


class Latencies(Struct, frozen=True):
    """The latencies of some of a row's requests."""

    ttft_ms: Spread
    latency_ms: Spread


class Row(Struct, frozen=True, kw_only=True):
    """One simulated run. A percentile is null if it lands on a request that never completed."""

    policy: PolicyName
    max_batch: int
    pools: bool
    """Whether long and short outputs were kept apart."""
    rate: float | None
    """Requests a second; null for a trace whose requests all come at once."""
    seed: int | None
    """Null for a trace, where nothing is drawn."""
    offered: int
    outcomes: dict[str, int]
    attempts: int
    """Offered requests and their retries."""
    steps: int
    duration_ms: float
    useful_tokens: int
    useful_tokens_per_s: float
    compute_tokens_per_s: float
    padding_share: float
    abandoned_share: float
    """Of the computed tokens, those made for a client that gave up."""
    idle_share: float
    capacity_tokens_per_s: float
    capacity_requests_per_s: float
    ttft_ms: Spread
    tpot_ms: Spread
    latency_ms: Spread
    longest_step_ms: float
    completed_only: Latencies
    classes: dict[str, Latencies]
    """`short` and `long`, when `long_above` is set."""
    early_first_tokens: int
    """First tokens that came before their request, which only the look-ahead can do."""


class Seat(Struct, frozen=True, kw_only=True):
    """One stay in a slot, in its timeline's unit. From `last_token` to `end` it is padding."""

    request: int
    """Its place in the order of arrival, from 0. A retry has the same number."""
    slot: int
    arrival: float
    start: float
    first_token: float | None
    last_token: float
    end: float


class Timeline(Struct, frozen=True, kw_only=True):
    policy: PolicyName
    max_batch: int
    unit: Literal["ms", "steps"]
    seats: list[Seat]
    rate: float | None = None
    seed: int | None = None
    pools: bool = False


class HighestRate(Struct, frozen=True, kw_only=True):
    """The highest rate found at which TTFT p95 holds the limit for every seed."""

    policy: PolicyName
    max_batch: int
    pools: bool
    ttft_limit_ms: float
    rate: float | None
    """Null if even a nearly idle server breaks the limit."""
    ttft_p95_ms: float | None
    """The worst seed's at `rate`, or at the lowest rate tried."""
    bound_by: Literal["ttft", "capacity"]


class PublishedFigure(Struct, frozen=True, kw_only=True):
    """A published figure beside ours, each as its lowest and highest value."""

    figure: str
    unit: str
    published: tuple[float, float]
    as_published: tuple[float, float]
    causal: tuple[float, float]
    matches: bool
    """Within 3% or the rounding: both ends of a range, or one seed for a lone figure."""


class GenerationResult(Struct, frozen=True, kw_only=True):
    """A stored simulation. `simulate` fills `rows`, and `steps` fills `outputs` and `steps`."""

    format: int = 1
    kind: str = "generation"
    basis: str = "predicted"
    command: list[str]
    settings: ServerSettings | None = None
    workload: TrafficInfo | None = None
    rows: list[Row] = []
    highest_rates: list[HighestRate] = []
    published: list[PublishedFigure] = []
    outputs: list[int] = []
    steps: dict[str, int] = {}
    timelines: list[Timeline] = []
    versions: dict[str, str] = {}
    """Of the software that simulated it. No figure depends on the machine or the date."""


Seeds = list[Row]
"""The runs of one server at one rate."""


def server_name(server: Row | HighestRate | Timeline) -> str:
    size = "" if server.policy == "sequential" else f" {server.max_batch}"
    return f"{server.policy}{size}{' pools' if server.pools else ''}"


def by_server_and_rate(rows: Iterable[Row]) -> list[Seeds]:
    groups: dict[tuple[float | None, str], Seeds] = {}
    for row in rows:
        groups.setdefault((row.rate, server_name(row)), []).append(row)
    return list(groups.values())


def ranked(rows: Sequence[Row]) -> list[Seeds]:
    """The servers at the highest rate: the best TTFT p95 first, and then the most useful tokens."""
    busiest = max(row.rate or 0 for row in rows)
    return sorted(
        by_server_and_rate(row for row in rows if (row.rate or 0) == busiest),
        key=lambda seeds: (middle(seeds, "ttft_ms.p95"), -middle(seeds, "useful_tokens_per_s")),
    )


def middle(runs: Sequence[object], path: str) -> float:
    """The median over seeds, in which a null counts as infinitely late; NaN without a sample."""
    times, _, rank = path.partition(".")
    sampled = [run for run in runs if not rank or getattr(run, times).n]
    values = [math.inf if value is None else value for value in map(attrgetter(path), sampled)]
    return float(median(values)) if values else math.nan
