"""What the token-generation simulator stores. Every figure in it is a prediction."""

import math
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Annotated, Any, Literal

from msgspec import Struct

from harness.system.percentiles import Spread

PolicyName = Literal["sequential", "static", "continuous"]


class ServerSettings(Struct, frozen=True, kw_only=True):
    """The server and its clients. Each field is a flag, with the published study's default."""

    step_ms: Annotated[float, "The fixed cost of a step."] = 15.0
    sequence_ms: Annotated[float, "What each occupied slot adds to a step."] = 1.2
    prompt_token_ms: Annotated[float, "What each prompt token adds to a step."] = 0.0
    window_ms: Annotated[float, "How long a static batch waits to fill."] = 150.0
    max_num_batched_tokens: Annotated[int | None, "The token budget of a step, if any."] = None
    enable_chunked_prefill: Annotated[
        bool, "Read a prompt in pieces. Without it, one over the budget is rejected."
    ] = True
    long_above: Annotated[
        int | None, "Also try separate pools, the long one for outputs above this."
    ] = None
    long_slots: Annotated[
        int | None, "The long pool's slots in continuous batching. Half by default."
    ] = None
    timeout_ms: Annotated[float | None, "Give up on an output that is not whole by then."] = None
    retries: Annotated[int, "How often to ask again after a timeout."] = 0
    backoff_ms: Annotated[float, "The pause before a retry; it doubles each time."] = 0.0
    abort_on_timeout: Annotated[bool, "The server drops work whose client has gone."] = False
    as_published: Annotated[bool, "Let static batches look ahead, as the study's do."] = False

    def is_long(self, output_tokens: int) -> bool:
        return self.long_above is not None and output_tokens > self.long_above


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


class Server(Struct, frozen=True):
    """The server that a record is about."""

    policy: PolicyName
    max_batch: int
    pools: bool = False
    """Whether long and short outputs are kept apart."""

    @property
    def identity(self) -> tuple[PolicyName, int, bool]:
        return self.policy, self.max_batch, self.pools

    @property
    def name(self) -> str:
        size = "" if self.policy == "sequential" else f" {self.max_batch}"
        return f"{self.policy}{size}{' pools' if self.pools else ''}"


class Row(Server, frozen=True, kw_only=True):
    """One simulated run. A percentile is null if it lands on a request that never completed."""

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

    def figure(self, path: str) -> float:
        """Read a figure such as `ttft_ms.p95`. A null is infinite, or NaN without a sample."""
        value: Any = self
        for key in path.split("."):
            owner, value = value, value[key] if isinstance(value, dict) else getattr(value, key)
        return float(value) if value is not None else math.inf if owner.n else math.nan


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


class Timeline(Server, frozen=True, kw_only=True):
    unit: Literal["ms", "steps"]
    seats: list[Seat]
    rate: float | None = None
    seed: int | None = None


class HighestRate(Server, frozen=True, kw_only=True):
    """The highest rate found at which TTFT p95 holds the limit for every seed."""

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


def by_server_and_rate(rows: Iterable[Row]) -> list[Seeds]:
    groups: dict[tuple[float | None, str], Seeds] = {}
    for row in rows:
        groups.setdefault((row.rate, row.name), []).append(row)
    return list(groups.values())


def ranked(rows: Sequence[Row]) -> list[Seeds]:
    """The servers at the highest rate: the best TTFT p95 first, and then the most useful tokens."""
    busiest = max(row.rate or 0 for row in rows)
    return sorted(
        by_server_and_rate(row for row in rows if (row.rate or 0) == busiest),
        key=lambda seeds: (middle(seeds, "ttft_ms.p95"), -middle(seeds, "useful_tokens_per_s")),
    )


def middle(seeds: Seeds, path: str) -> float:
    """Return a figure's median over the seeds that have a sample of it, or else NaN."""
    values = [value for row in seeds if not math.isnan(value := row.figure(path))]
    return median(values or [math.nan])
