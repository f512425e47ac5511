"""What `simulate` stores: predictions, and the latency and padding that no policy could beat."""

from typing import Literal

from msgspec import Struct

from harness.measuring.records.result import Part

Range = tuple[float | None, float | None]
Weakness = Literal["cancellations", "backlog", "no_request", "falling_cost"]
"""Why a bound is weaker than it might be, or why there is none."""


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


class Bound(Struct, frozen=True, kw_only=True):
    scenario: int
    policies: list[int]
    """Those that have the workers, the costs and the lengths that it was found for."""
    p50_ms: float | None
    p95_ms: float | None
    speed: float
    """The least factor by which the simulator's noise scales a batch's time."""
    weakness: Weakness | None = None


class LeastPadding(Struct, frozen=True):
    """The best bucket bounds of their number, were each request padded to its bucket's bound."""

    bounds: list[int]
    padding_share: float


PREDICTIONS = Part("predictions", list[Prediction])
BOUNDS = Part("bounds", list[Bound])
LEAST_PADDING = Part("least_padding", list[LeastPadding])
