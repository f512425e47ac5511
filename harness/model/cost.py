"""Cost models and their files: the encoder's time on one machine, by a batch's shape."""

import hashlib
import random
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import asdict

from harness.model.engines.engine import Engine
from harness.scheduling.batch import Job
from harness.scheduling.cost import Cost, PositionCost, batch_ns
from harness.scheduling.virtual import Timing
from harness.system.cpus import cpu_name
from harness.system.engine_names import DEFAULT_ENGINE
from harness.system.errors import InputError
from harness.system.places import cache_folder
from harness.system.typed_files import read_versioned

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
    stepping_share: Annotated[float, Meta(ge=0)] = 0
    """Layer by layer, a packed batch takes so much longer than whole, and this share more."""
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
    def curves(self) -> list[Curve]:
        """A manifest that runs the packed graph alone has one curve for both layouts."""
        return list(dict.fromkeys([self.padded, self.packed or self.padded]))

    @property
    def error(self) -> float:
        """How far off a whole run's costs may be, as a share: the fit's error and the drift."""
        return max(curve.median_error for curve in self.curves) + self.drift


def cost_key(engine: Engine[Any]) -> CostKey:
    return CostKey(
        manifest_digest=engine.model.manifest.digest,
        threads=engine.threads,
        cpu=cpu_name(),
        onnxruntime=version("onnxruntime"),
        engine="" if engine.name == DEFAULT_ENGINE else f"{engine.name} {engine.versions}",
    )


def open_cost_model(path: Path) -> CostModel:
    model = read_versioned(path, "cost model", {"cost_model": CostModel}, FORMAT)
    if not (model.noise and len(model.idle_ns) == len(model.cold_ns) > 0) or any(
        not len(curve.position_ns) == len(curve.dense_ns) == len(KNOTS) for curve in model.curves
    ):
        raise InputError(f"{path} is damaged. Make it again with `batch-budget calibrate`.")
    return model


def read_cost_model(path: Path, engine: Engine[Any]) -> CostModel:
    """Refuses one that was made for another manifest, thread count, CPU or engine."""
    model = open_cost_model(path)
    made_for = asdict(model.key)
    for name, wanted in asdict(cost_key(engine)).items():
        if made_for[name] != wanted:
            raise InputError(
                f"{path} does not fit: its {name.replace('_', ' ')} is {made_for[name]}, and this "
                f"run's is {wanted}. Run `batch-budget calibrate --threads {engine.threads}` with "
                "this manifest on this machine, or leave out --cost-model."
            )
    return model


def cached_cost_model(engine: Engine[Any]) -> CostModel | None:
    with suppress(InputError):
        return read_cost_model(cost_key(engine).path, engine)
    return None


def cost_in_words(cost: Cost) -> str:
    if isinstance(cost, CostModel):
        return f"the cost model calibrated on {cost.created}, from {cost.key.path}"
    if cost == PositionCost():
        return "the default cost model, as none is calibrated for this machine and manifest"
    return "the cost model that it was given"


def predicted_timing(model: CostModel, seed: int, scale: float = 1.0) -> Timing:
    """`scale` makes every call dearer or cheaper, to show what the model's error could do."""
    # In the recorded order, from a random start: slow calls come in spells, and queues feel that.
    noise = islice(cycle(model.noise), random.Random(seed).randrange(len(model.noise)), None)
    idle, cold = (0.0, *model.idle_ns), (0.0, *model.cold_ns)
    handover_ns = round(model.handover_ns)

    def timing(job: Job, idle_ns: int) -> tuple[int, int]:
        if model.packed is None and job.layout.kind == "packed":
            raise InputError(
                "this manifest's model cannot be packed, and a policy asked for the packed layout. "
                "Use token-budget or buckets with it."
            )
        busy_ns = batch_ns(model, job.lengths, job.layout)
        if job.layers:
            busy_ns += busy_ns * model.stepping_share + model.stepping_ns
        busy_ns *= next(noise) * scale
        if idle_ns >= idle[-1]:
            busy_ns += cold[-1]
        elif idle_ns:
            n = bisect_left(idle, idle_ns)
            share = (idle_ns - idle[n - 1]) / (idle[n] - idle[n - 1])
            busy_ns += cold[n - 1] + share * (cold[n] - cold[n - 1])
        return round(busy_ns), handover_ns

    return timing
