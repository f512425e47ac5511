"""A cost model: the encoder's time on one machine, as a function of a batch's shape."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from harness.files.places import cache_folder

FORMAT = 1
KNOTS = (0, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
"""The cost of a position may change at these totals: small products are bound by reading the
weights, and large ones outgrow the cache."""


class Curve(Struct, frozen=True, kw_only=True):
    """call + dense(positions) + request × members + attention × the sum of squared widths."""

    call_ns: float
    request_ns: float
    attention_ns: float
    position_ns: tuple[float, ...]
    """The slope of dense() from each of `KNOTS` on."""
    dense_ns: tuple[float, ...]
    """dense() at each of `KNOTS`."""
    median_error: float
    worst_error: float
    """Both relative, on shapes that were timed but not fitted."""

    def time_ns(self, members: int, positions: int, squares: int) -> float:
        knot = bisect_right(KNOTS, positions) - 1
        dense_ns = self.dense_ns[knot] + self.position_ns[knot] * (positions - KNOTS[knot])
        return self.call_ns + dense_ns + self.request_ns * members + self.attention_ns * squares


class CostKey(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a cost model is valid for."""

    manifest_digest: str
    threads: int
    cpu: str
    onnxruntime: str
    engine: str = ""
    """Any other than ONNX Runtime, with its versions."""

    @property
    def path(self) -> Path:
        """Its place in the cache."""
        name = hashlib.sha256(repr(self).encode()).hexdigest()[:16]
        return cache_folder() / "costs" / f"{name}.json"


class ReplicaCost(Struct, frozen=True, kw_only=True):
    """What serving adds: the front process's CPU time, and what processes cost each other."""

    call_ns: float
    text_ns: float
    token_ns: float
    front_rss_mb: float
    other_core: float
    """A batch's CPU time while another runs on another core, over its time alone."""
    same_core: float
    same_cpu: float


class CostModel(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: str = "cost_model"
    created: str
    key: CostKey
    padded: Curve
    packed: Curve | None
    """None for a model that cannot be packed."""
    noise: tuple[float, ...]
    """Each call's time over its shape's median, in the order in which the calls ran."""
    drift: float
    """How far the machine's speed wandered between passes over the grid, as a share."""
    disturbed: bool = False
    """Other programs, the host or a quota took CPU time while it was made."""
    handover_ns: float
    """What the harness adds to a batch: the way to the worker and back."""
    stepping_ns: float = 0
    """How much longer a packed batch takes layer by layer than whole."""
    idle_ns: tuple[float, ...]
    cold_ns: tuple[float, ...]
    """How much longer a call takes after its worker was idle for each of `idle_ns`."""
    yardstick_ns: float | None = None
    """The fixed workload's time during the calibration."""
    replica: ReplicaCost | None = None
    """None until a command needs it, and without the `http` extra."""

    def padded_ns(self, size: int, width: int) -> float:
        return self.padded.time_ns(size, size * width, size * width * width)

    def packed_ns(self, lengths: Sequence[int]) -> float:
        squares = sum([length * length for length in lengths])
        return (self.packed or self.padded).time_ns(len(lengths), sum(lengths), squares)

    @property
    def error(self) -> float:
        """How far off a whole run's costs may be, as a share: the fit's error and the drift."""
        curves = [curve for curve in (self.padded, self.packed) if curve is not None]
        return max(curve.median_error for curve in curves) + self.drift
