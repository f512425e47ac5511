"""What no policy could do better than, on one scenario and one cost model."""

from typing import Literal

from msgspec import Struct

Weakness = Literal["cancellations", "backlog", "no_request", "falling_cost"]
"""Why a bound is weaker than it might be, or why there is none."""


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
