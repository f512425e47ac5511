"""Timing the real encoder over a grid of shapes, and fitting a cost model to the times.

The shapes go through the same workers that a replay uses. The fit is by non-negative least squares
on relative error.
"""

import dataclasses
import math
import random
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import accumulate, count, pairwise
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import msgspec
import numpy as np
import psutil
from msgspec.structs import replace

from harness.measuring.metrics.runs import InvalidReason, describe_invalid, disturbances
from harness.measuring.records.provenance import timestamp
from harness.measuring.trials.health import HealthMeter
from harness.measuring.trials.yardstick import Yardstick
from harness.measuring.workers.direct import Direct
from harness.measuring.workers.messages import CALL_TIMEOUT_MS, WorkerSetup
from harness.measuring.workers.pool import ProcessWorkers
from harness.measuring.workers.turns import UNDISTURBED_NS
from harness.model.cost import KNOTS, CostModel, Curve, cached_cost_model, cost_key
from harness.model.engines.engine import Engine
from harness.report.page import Block, GridColumns, Sentence, grid
from harness.report.text import number, percent
from harness.scheduling.batch import Job, Layout
from harness.scheduling.cost import batch_ns
from harness.scheduling.request import NS_PER_MS, NS_PER_S, Request
from harness.system.cpus import pin, quietest_cpus
from harness.system.engine_names import DEFAULT_ENGINE
from harness.system.errors import MachineError
from harness.system.messages import Observer, counted
from harness.system.outputs import write_atomically
from harness.system.percentiles import nearest_rank

Widths = tuple[int, ...]
"""A shape: the positions that each member occupies."""
_HELD_OUT = 4
"""Every fourth shape, in order of size, judges the fit and has no say in it."""
_MOST_SECONDS = 6
_LEAST_PASSES = 2
_SETTLED = 0.015
"""The fit's standard error at which more passes are not worth the wait."""
_CHECKED_POSITIONS = (16, 256)
_CHECKED_SHAPES = 8
_MOST_OFF = 1.1
"""A cached model is renewed if the encoder is this much faster or slower than it says."""
_SIZES = (1, 2, 4, 8, 16, 32)
_MOST_POSITIONS = 2048
_LARGE_POSITIONS = 256
_MOST_WORDS = 512
_IDLE_MS = (0.5, 3, 15, 100)
_STEPPED_SHAPES = 8
_NOISE_KEPT = 1000
_YARDSTICK_EVERY_NS = 100 * NS_PER_MS


def fit_curve(times_ns: Mapping[Widths, float]) -> Curve:
    from scipy.optimize import nnls  # Slow to import, and a cached model needs none of it.

    shapes = sorted(times_ns, key=lambda widths: (sum(widths), widths))
    held_out = shapes[2:-1:_HELD_OUT]
    fitted = [shape for shape in shapes if shape not in held_out]
    # Beyond the largest shape there is no evidence, so the last slope that has some goes on.
    knots = [knot for knot in KNOTS if knot <= sum(shapes[-1]) / 2]
    rows = np.array([np.array(_features(shape, knots)) / times_ns[shape] for shape in fitted])
    scale = rows.max(axis=0).clip(min=1e-30)
    solution = nnls(rows / scale, np.ones(len(fitted)))[0] / scale
    call_ns, request_ns, attention_ns, *slopes = solution.tolist()
    slopes += [slopes[-1]] * (len(KNOTS) - len(slopes))
    rises = (
        slope * (high - low) for slope, (low, high) in zip(slopes, pairwise(KNOTS), strict=False)
    )
    curve = Curve(
        call_ns=call_ns,
        request_ns=request_ns,
        attention_ns=attention_ns,
        position_ns=tuple(slopes),
        dense_ns=tuple(accumulate(rises, initial=0.0)),
        median_error=0,
        worst_error=0,
    )
    errors = [abs(predict_ns(curve, shape) / times_ns[shape] - 1) for shape in held_out or fitted]
    return replace(curve, median_error=median(errors), worst_error=max(errors))


def predict_ns(curve: Curve, widths: Widths) -> float:
    return curve.time_ns(len(widths), sum(widths), sum(width * width for width in widths))


def _features(widths: Widths, knots: Sequence[int]) -> list[float]:
    positions = sum(widths)
    spans = pairwise([*knots, max(positions, knots[-1])])
    dense = [min(max(positions - low, 0), high - low) for low, high in spans]
    return [1, len(widths), sum(width * width for width in widths), *dense]


@dataclass(frozen=True)
class BatchShape:
    widths: Widths
    layout: Layout
    layers: int = 0
    """Above 0, it runs layer by layer."""


@dataclass(frozen=True)
class Timed:
    shape: BatchShape
    grid_pass: int
    idle_ms: float
    busy_ns: int
    wall_ns: int

    @property
    def is_plain(self) -> bool:
        """It ran whole, on a warm worker."""
        return not self.idle_ms and not self.shape.layers


class _Rows:
    """Makes a new text for each use, since an engine may have a cache that outlives a command."""

    def __init__(self, engine: Engine[Any]) -> None:
        self._engine, self._salts = engine, count(random.SystemRandom().getrandbits(48))
        self._numbers, self._waiting = count(), dict[int, bytes]()

    def make(self, widths: Sequence[int]) -> list[bytes]:
        tokenizer = self._engine.model.tokenizer
        texts = [tokenizer.text_of_length(width, next(self._salts)) for width in widths]
        return list(map(self._engine.row, tokenizer.encode(texts)))

    def job(self, shape: BatchShape) -> Job:
        requests = tuple(Request("", width, 0, index=next(self._numbers)) for width in shape.widths)
        indexes = (request.index for request in requests)
        self._waiting.update(zip(indexes, self.make(shape.widths), strict=True))
        job = Job(requests, shape.layout)
        job.layers = shape.layers
        return job

    def take(self, request: Request) -> bytes:
        return self._waiting.pop(request.index)


def find_cost_model(engine: Engine[Any], observer: Observer) -> CostModel:
    """This machine's stored model, if a brief check bears it out; or else a new one."""
    subject = (
        f"{engine.model.manifest.name} on {engine.name} with {counted(engine.threads, 'thread')}"
    )
    if (model := cached_cost_model(engine)) is None:
        cause = f"No cost model fits {subject} yet"
    elif fault := _fault_of(model, engine):
        cause = f"The cost model for {subject} {fault}"
    else:
        return model
    observer.note(f"{cause}: calibrating, for up to about {_MOST_SECONDS} s.")
    model = calibrate(engine, None, observer)
    write_cost_model(model, model.key.path)
    return model


def _fault_of(model: CostModel, engine: Engine[Any]) -> str | None:
    """Say why a new model would be better. A busy machine would only make a worse one."""
    if model.yardstick_ns is None:  # No calibration made it, so it is not ours to replace.
        return None
    low, high = _CHECKED_POSITIONS
    grid = _grids(engine)[0]
    fitting = [shape for shape in grid if low <= sum(shape.widths) <= high] or grid[:1]
    shapes = fitting[:: len(fitting) // _CHECKED_SHAPES + 1]
    with _timing(engine, [shapes], Observer()) as timer:
        started_s, ratios = time.monotonic(), list[float]()

        def is_off() -> bool:
            return not 1 / _MOST_OFF <= median(ratios) <= _MOST_OFF

        # A doubt gets a longer look, which also shows what else the machine is doing.
        while not ratios or ((model.disturbed or is_off()) and time.monotonic() < started_s + 1):
            ratios += [
                batch_ns(model, shape.widths, shape.layout) / max(timer.time(shape).busy_ns, 1)
                for shape in shapes
            ]
        is_busy, ratio = bool(timer.disturbances()), median(ratios)
    if ratio > _MOST_OFF or (is_off() and not is_busy):
        return f"is {abs(ratio - 1):.0%} too {'high' if ratio > 1 else 'low'}"
    return "was made on a busy machine" if model.disturbed and not is_busy else None


def write_cost_model(model: CostModel, path: Path) -> None:
    write_atomically(path, msgspec.json.encode(model) + b"\n")


def calibrate(engine: Engine[Any], seconds: float | None, observer: Observer) -> CostModel:
    """Time the encoder for so many seconds, or with None until the fit has settled."""
    grids = _grids(engine)
    if engine.layers:
        stepped = grids[-1][:_STEPPED_SHAPES]
        grids.append([dataclasses.replace(each, layers=engine.layers) for each in stepped])
    with _timing(engine, grids, observer) as timer, Yardstick() as yardstick:
        timings, yardstick_ns = _time_passes(timer, yardstick, grids, seconds, observer)
        reasons = timer.disturbances()
    for reason in reasons:
        observer.note(f"Warning: this cost model is in doubt, as {describe_invalid(reason)}.")
    return replace(_fitted(engine, timings), disturbed=bool(reasons), yardstick_ns=yardstick_ns)


def _grids(engine: Engine[Any]) -> list[list[BatchShape]]:
    """The shapes of each layout that the engine has."""
    model = engine.model
    low, high = model.tokenizer.min_length, model.manifest.max_length
    high = _MOST_WORDS if model.manifest.counts_words else high
    grids = [] if model.always_packed else [_padded_grid(low, high)]
    if model.always_packed or not engine.why_not_packed:
        grids.append(_packed_grid(low, high))
    return list(map(_thinned, grids))


def _thinned(grid: list[BatchShape]) -> list[BatchShape]:
    """Leave out every other large batch, since those take most of the time and vary least."""
    large = [shape for shape in grid if shape.widths[1:] and sum(shape.widths) > _LARGE_POSITIONS]
    left_out = sorted(large, key=lambda shape: -sum(shape.widths))[1::2]
    return [shape for shape in grid if shape not in left_out]


class _Timer:
    """Times shapes on one worker, which it pins to the quietest CPUs."""

    def __init__(self, pool: ProcessWorkers, rows: _Rows, threads: int) -> None:
        self.pool, self.rows, self.cpus = pool, rows, quietest_cpus(threads)
        pin(pid := pool.pids()[0], self.cpus)
        self._machine = HealthMeter(psutil.Process(), [psutil.Process(pid)])
        self._threads = threads

    def time(
        self, shape: BatchShape, job: Job | None = None, grid_pass: int = 0, idle_ms: float = 0
    ) -> Timed:
        """A `job` that was made beforehand leaves the worker no time to go cold."""
        pool, job = self.pool, job or self.rows.job(shape)
        due_ns = pool.now_ns() + round(idle_ms * NS_PER_MS)
        if idle_ms:
            time.sleep(idle_ms / 1000)
        if pool.free:
            pool.start(job, pool.now_ns())
            now_ns, ended = pool.wait(None)
            if ended and ended[0].failure is None:
                busy_ns = ended[0].busy_ns
                wall_ns = min(now_ns - due_ns, busy_ns + UNDISTURBED_NS)
                return Timed(shape, grid_pass, idle_ms, busy_ns, wall_ns)
        raise MachineError(
            "the worker failed during calibration. Check the memory, and run it again."
        )

    def disturbances(self) -> list[InvalidReason]:
        return disturbances(self._machine.health(()), self._threads)


@contextmanager
def _timing(
    engine: Engine[Any], grids: list[list[BatchShape]], observer: Observer
) -> Iterator[_Timer]:
    rows, warmups = _Rows(engine), []
    for shapes in (shapes for shapes in grids if not shapes[0].layers):
        engine.prepare(shapes[0].layout)
        widest = max(max(shape.widths) for shape in shapes)
        warmups.append((rows.make([widest]), shapes[0].layout))
    by_cpu = not engine.foreign or _cpu_clock_holds(engine, rows, grids[0], observer)
    setup = WorkerSetup(engine, warmups, cpu_clock=by_cpu, strict=True)
    with ProcessWorkers(
        setup, 1, CALL_TIMEOUT_MS if engine.foreign else 600_000, rows.take
    ) as pool:
        yield _Timer(pool, rows, engine.threads)


def _cpu_clock_holds(
    engine: Engine[Any], rows: _Rows, grid: list[BatchShape], observer: Observer
) -> bool:
    with closing(Direct(engine)) as direct:
        for shape in grid[:: len(grid) // 5 + 1]:
            direct.encode(rows.make(shape.widths), shape.layout)
        conduct = direct.conduct
    if conduct.needs_wall(engine.threads):
        allowed = f"works on {conduct.threads} threads, with {engine.threads} allowed"
        cause = "sleeps or waits for something" if conduct.waits else allowed
        observer.note(f"Engine {engine.name} {cause}, so it is timed by the wall clock.")
    return not conduct.needs_wall(engine.threads)


def _widths(low: int, high: int) -> list[int]:
    """Few are round: kernels work in blocks, and some engines run whole blocks 3% faster."""
    usual = (4, 7, 10, 14, 19, 27, 38, 53, 77, 111, 154, 203, 256, 371, 512, 1021, 2048, 4096)
    return sorted({min(max(width, low), high) for width in usual})


def _padded_grid(low: int, high: int) -> list[BatchShape]:
    widths = _widths(low, high)
    return [
        BatchShape((width,) * size, Layout.longest())
        for row, size in enumerate(_SIZES)
        for column, width in enumerate(reversed(widths))
        if size == 1 or (size * width <= _MOST_POSITIONS and (row + column) % 2)
    ]


def _packed_grid(low: int, high: int) -> list[BatchShape]:
    widths, draw = _widths(low, high), random.Random(0)
    mixes = [
        tuple(draw.choices(widths[: draw.randint(1, len(widths))], k=size))
        for size in (2, 2, 3, 4, 6, 8, 16, 32)
        for _ in range(5)
    ]
    shapes = [(width,) for width in widths] + [
        mix for mix in mixes if sum(mix) <= _MOST_POSITIONS / 2
    ]
    return [BatchShape(shape, Layout.packed()) for shape in dict.fromkeys(shapes)]


def _time_passes(
    timer: _Timer,
    yardstick: Yardstick,
    grids: list[list[BatchShape]],
    wanted_s: float | None,
    observer: Observer,
) -> tuple[list[Timed], float]:
    """Whole passes in a random order, so that the machine's drift falls on every shape alike.

    It returns the timings, and the yardstick's mean time among them.
    """
    draw, timings, yardstick_ns = random.Random(0), list[Timed](), list[int]()
    pool, seconds = timer.pool, wanted_s or _MOST_SECONDS
    passes = due_ns = 0
    while passes < _LEAST_PASSES or (
        pool.now_ns() * (1 + 0.5 / passes) < seconds * NS_PER_S
        and (wanted_s or standard_error(timings) > _SETTLED)
    ):
        calls = [call for grid in grids for call in _shuffled_calls(grid, draw)]
        positions = list(accumulate(sum(shape.widths) for shape, _ in calls))
        jobs = [timer.rows.job(shape) for shape, _ in calls]
        for (shape, idle_ms), job, reached in zip(calls, jobs, positions, strict=True):
            timed = timer.time(shape, job, passes, idle_ms or 0)
            timings += [] if idle_ms is None else [timed]
            if pool.now_ns() >= due_ns:
                yardstick_ns += yardstick.times_ns(timer.cpus)
                due_ns = pool.now_ns() + _YARDSTICK_EVERY_NS
            done = passes + reached / positions[-1]
            planned = round(done * (wanted_s or 0) * NS_PER_S / pool.now_ns())
            planned = max(planned, _LEAST_PASSES, passes + 1)
            observer.advance(done, planned, f"pass {passes + 1} of {planned} over the shapes")
        passes += 1
        if passes == 1 and (least_s := _LEAST_PASSES * pool.now_ns() / NS_PER_S) > 1.25 * seconds:
            observer.note(
                f"This will take about {least_s:.0f} s, and not {seconds:g}: a cost model needs "
                f"{_LEAST_PASSES} passes over the shapes, and the first took half of that."
            )
    return timings, fmean(yardstick_ns)


def standard_error(timings: Sequence[Timed]) -> float:
    """Estimate the fit's error as a share: half the gap between the odd and even passes' fits.

    A gap that all shapes share is the machine's drift, which a few more seconds would not settle.
    """
    halves = [_usual_ns([t for t in timings if t.grid_pass % 2 == half]) for half in (0, 1)]
    odd, even = map(_curves, halves)
    ratios = [
        predict_ns(odd[shape.layout.kind], shape.widths)
        / predict_ns(even[shape.layout.kind], shape.widths)
        for shape in halves[0]
    ]
    drift = median(ratios)
    return median(abs(ratio / drift - 1) for ratio in ratios) / 2


def _shuffled_calls(
    grid: list[BatchShape], draw: random.Random
) -> list[tuple[BatchShape, float | None]]:
    """Each shape with the idle time before it. The first only fills the caches, and has None."""
    small = [shape for shape in grid if len(shape.widths) == 1 and not shape.layers][:6]
    calls = [(shape, 0.0) for shape in grid]
    calls += [(shape, ms) for ms in _IDLE_MS for shape in draw.sample(small, min(2, len(small)))]
    draw.shuffle(calls)
    return [(grid[0], None), *calls]


def _usual_ns(timings: Sequence[Timed]) -> dict[BatchShape, float]:
    samples: dict[BatchShape, list[int]] = defaultdict(list)
    for timed in timings:
        if timed.is_plain:
            samples[timed.shape].append(timed.busy_ns)
    return {shape: median(times) for shape, times in samples.items()}


def _curves(usual_ns: Mapping[BatchShape, float]) -> dict[str, Curve]:
    return {
        kind: fit_curve({s.widths: ns for s, ns in usual_ns.items() if s.layout.kind == kind})
        for kind in {shape.layout.kind for shape in usual_ns}
    }


def _fitted(engine: Engine[Any], timings: list[Timed]) -> CostModel:
    warm, usual_ns = [timed for timed in timings if timed.is_plain], _usual_ns(timings)
    curves = _curves(usual_ns)
    by_pass: dict[int, list[float]] = defaultdict(list)
    for timed in warm:
        by_pass[timed.grid_pass].append(timed.busy_ns / usual_ns[timed.shape])
    # A hiccup that doubles a tiny call would, as a ratio, overstate the noise of a large one.
    small_ns = sorted(usual_ns.values())[len(usual_ns) // 4]
    noise = [t.busy_ns / usual_ns[t.shape] for t in warm if usual_ns[t.shape] >= small_ns]
    # Few calls lie nearer to their own median than to the true one.
    widening = math.sqrt(len(by_pass) / (len(by_pass) - 1))
    handovers_ns = [timed.wall_ns - timed.busy_ns for timed in warm]
    handover_ns = median([ns for ns in handovers_ns if ns < UNDISTURBED_NS] or handovers_ns)
    cold_ns = [
        median(t.wall_ns - handover_ns - usual_ns[t.shape] for t in timings if t.idle_ms == idle_ms)
        for idle_ms in _IDLE_MS
    ]
    stepping_ns = [
        timed.busy_ns - usual_ns[dataclasses.replace(timed.shape, layers=0)]
        for timed in timings
        if timed.shape.layers
    ]
    return CostModel(
        created=timestamp(),
        key=cost_key(engine),
        padded=curves.get("longest") or curves["packed"],
        packed=curves.get("packed"),
        noise=tuple(round(ratio**widening, 3) for ratio in noise[:_NOISE_KEPT]),
        drift=stdev(map(fmean, by_pass.values())),
        handover_ns=handover_ns,
        stepping_ns=max(median(stepping_ns or [0]), 0),
        idle_ns=tuple(idle_ms * NS_PER_MS for idle_ms in _IDLE_MS),
        cold_ns=tuple(max(extra_ns, 0.0) for extra_ns in cold_ns),
    )


def calibration_blocks(model: Mapping[str, Any], paths: list[str]) -> list[Block]:
    """`model` is the cost model as it is stored."""
    curves = {name: model[name] for name in ("padded", "packed") if model[name]}
    if model["padded"] == model["packed"]:
        del curves["padded"]  # The manifest runs the packed graph alone.
    columns: GridColumns[str] = {
        "layout": str,
        "ms a call": lambda name: number(model[name]["call_ns"] / NS_PER_MS, 2),
        "µs a position": lambda name: "–".join(
            number(end(model[name]["position_ns"][3:]) / 1000, 0) for end in (min, max)
        ),
        "ns a squared position": lambda name: number(model[name]["attention_ns"], 0),
        "median error": lambda name: percent(model[name]["median_error"]),
        "worst error": lambda name: percent(model[name]["worst_error"]),
    }
    noise = sorted(model["noise"])
    engine = model["key"].get("engine") or DEFAULT_ENGINE
    error = max(curve["median_error"] for curve in curves.values())
    return [
        grid(f"Cost model for {engine.split()[0]} on {model['key']['cpu']}", curves, columns),
        Sentence(
            f"Nine calls in ten took {nearest_rank(noise, 5):.2f} to {nearest_rank(noise, 95):.2f} "
            f"of their shape's usual time, and the machine's speed drifted by {model['drift']:.1%}."
        ),
        Sentence(f"Stored in {' and '.join(paths)}."),
        Sentence(f"On shapes that it did not fit, the model is off by {error:.1%} in the median."),
    ]
