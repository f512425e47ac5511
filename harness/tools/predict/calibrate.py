"""Timing the real encoder over a grid of shapes, and fitting a cost model to the times.

The shapes go through the same workers that a replay uses. The fit is by non-negative least squares
on relative error.
"""

import dataclasses
import random
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, count, pairwise
from pathlib import Path
from statistics import fmean, median, pstdev
from typing import Any

import msgspec
import numpy as np
import psutil
from msgspec.structs import replace
from scipy.optimize import nnls

from harness.measuring.metrics.runs import describe_invalid, disturbances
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
SECONDS = 45.0
_LEAST_PASSES = 2
_SIZES = (1, 2, 4, 8, 16, 32)
_MOST_POSITIONS = 2048
_MOST_WORDS = 512
_IDLE_MS = (0.5, 3, 15, 100)
_STEPPED_SHAPES = 8
_NOISE_KEPT = 1000
_YARDSTICK_EVERY_NS = 100 * NS_PER_MS


def fit_curve(times_ns: Mapping[Widths, float]) -> Curve:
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
class Shape:
    widths: Widths
    layout: Layout
    layers: int = 0
    """Above 0, it runs layer by layer."""


@dataclass(frozen=True)
class Timed:
    shape: Shape
    grid_pass: int
    idle_ms: float
    busy_ns: int
    wall_ns: int


class _Rows:
    """Makes a new text for each use, since an engine may have a cache that outlives a command."""

    def __init__(self, engine: Engine[Any]) -> None:
        self._engine, self._salts = engine, count(random.SystemRandom().getrandbits(48))
        self._numbers, self._waiting = count(), dict[int, bytes]()

    def make(self, widths: Sequence[int]) -> list[bytes]:
        tokenizer = self._engine.model.tokenizer
        texts = [tokenizer.text_of_length(width, next(self._salts)) for width in widths]
        return list(map(self._engine.row, tokenizer.encode(texts)))

    def job(self, shape: Shape) -> Job:
        requests = tuple(Request("", width, 0, index=next(self._numbers)) for width in shape.widths)
        indexes = (request.index for request in requests)
        self._waiting.update(zip(indexes, self.make(shape.widths), strict=True))
        job = Job(requests, shape.layout)
        job.layers = shape.layers
        return job

    def take(self, request: Request) -> bytes:
        return self._waiting.pop(request.index)


def find_cost_model(engine: Engine[Any], observer: Observer, seconds: float = SECONDS) -> CostModel:
    """This machine's stored model, or else a new one."""
    if (model := cached_cost_model(engine)) is None:
        observer.note(
            f"No cost model fits {engine.model.manifest.name} on {engine.name} with "
            f"{counted(engine.threads, 'thread')} yet: calibrating once, for about {seconds:.0f} s."
        )
        model = calibrate(engine, seconds, observer)
        write_cost_model(model, model.key.path)
    return model


def write_cost_model(model: CostModel, path: Path) -> None:
    write_atomically(path, msgspec.json.encode(model) + b"\n")


def calibrate(engine: Engine[Any], seconds: float, observer: Observer) -> CostModel:
    model, tokenizer, threads = engine.model, engine.model.tokenizer, engine.threads
    low, high = tokenizer.min_length, model.manifest.max_length
    high = _MOST_WORDS if model.manifest.counts_words else high
    grids = [] if model.always_packed else [_padded_grid(low, high)]
    if model.always_packed or not engine.why_not_packed:
        grids.append(_packed_grid(low, high))
    for shapes in grids:
        engine.prepare(shapes[0].layout)
    rows = _Rows(engine)
    warmups = [(rows.make([high]), grid[0].layout) for grid in grids]
    if engine.layers:
        grids.append(
            [
                dataclasses.replace(each, layers=engine.layers)
                for each in grids[-1][:_STEPPED_SHAPES]
            ]
        )
    by_cpu = not engine.foreign or _cpu_clock_holds(engine, rows, grids[0], observer)
    setup = WorkerSetup(engine, warmups, cpu_clock=by_cpu, strict=True)
    timeout_ms = CALL_TIMEOUT_MS if engine.foreign else 600_000
    with (
        Yardstick() as yardstick,
        ProcessWorkers(setup, 1, timeout_ms, rows.take) as pool,
    ):
        cpus, pid, yardstick_ns = quietest_cpus(threads), pool.pids()[0], list[int]()
        pin(pid, cpus)
        machine = HealthMeter(psutil.Process(), [psutil.Process(pid)])
        timings = _time_passes(
            pool,
            rows,
            grids,
            seconds,
            observer,
            lambda: yardstick_ns.extend(yardstick.times_ns(cpus)),
        )
        reasons = disturbances(machine.health(()), threads)
    for reason in reasons:
        observer.note(f"Warning: this cost model is in doubt, as {describe_invalid(reason)}.")
    return msgspec.structs.replace(
        _fitted(engine, timings),
        disturbed=bool(reasons),
        yardstick_ns=fmean(yardstick_ns),
    )


def _cpu_clock_holds(
    engine: Engine[Any], rows: _Rows, grid: list[Shape], observer: Observer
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


def _padded_grid(low: int, high: int) -> list[Shape]:
    widths = _widths(low, high)
    return [
        Shape((width,) * size, Layout.longest())
        for row, size in enumerate(_SIZES)
        for column, width in enumerate(reversed(widths))
        if size == 1 or (size * width <= _MOST_POSITIONS and (row + column) % 2)
    ]


def _packed_grid(low: int, high: int) -> list[Shape]:
    widths, draw = _widths(low, high), random.Random(0)
    mixes = [
        tuple(draw.choices(widths[: draw.randint(1, len(widths))], k=size))
        for size in (2, 2, 3, 4, 6, 8, 16, 32)
        for _ in range(5)
    ]
    shapes = [(width,) for width in widths] + [
        mix for mix in mixes if sum(mix) <= _MOST_POSITIONS / 2
    ]
    return [Shape(shape, Layout.packed()) for shape in dict.fromkeys(shapes)]


def _time_passes(
    pool: ProcessWorkers,
    rows: _Rows,
    grids: list[list[Shape]],
    seconds: float,
    observer: Observer,
    measure_speed: Callable[[], None],
) -> list[Timed]:
    """Whole passes in a random order, so that the machine's drift falls on every shape alike."""
    draw, timings = random.Random(0), list[Timed]()
    passes = due_ns = 0
    while passes < _LEAST_PASSES or pool.now_ns() * (1 + 0.5 / passes) < seconds * NS_PER_S:
        calls = [call for grid in grids for call in _shuffled_calls(grid, draw)]
        positions = list(accumulate(sum(shape.widths) for shape, _ in calls))
        jobs = [rows.job(shape) for shape, _ in calls]
        for (shape, idle_ms), job, reached in zip(calls, jobs, positions, strict=True):
            timed = _time(pool, shape, job, passes, idle_ms or 0)
            timings += [timed] * (idle_ms is not None)
            if pool.now_ns() >= due_ns:
                measure_speed()
                due_ns = pool.now_ns() + _YARDSTICK_EVERY_NS
            done = passes + reached / positions[-1]
            planned = round(done * seconds * NS_PER_S / pool.now_ns())
            planned = max(planned, _LEAST_PASSES, passes + 1)
            observer.advance(done, planned, f"pass {passes + 1} of {planned} over the shapes")
        passes += 1
        if passes == 1 and (least_s := _LEAST_PASSES * pool.now_ns() / NS_PER_S) > 1.25 * seconds:
            observer.note(
                f"This will take about {least_s:.0f} s, and not {seconds:g}: a cost model needs "
                f"{_LEAST_PASSES} passes over the shapes, and the first took half of that."
            )
    return timings


def _shuffled_calls(grid: list[Shape], draw: random.Random) -> list[tuple[Shape, float | None]]:
    """Each shape with the idle time before it. The first only fills the caches, and has None."""
    small = [shape for shape in grid if len(shape.widths) == 1 and not shape.layers][:6]
    calls = [(shape, 0.0) for shape in grid]
    calls += [(shape, ms) for ms in _IDLE_MS for shape in draw.sample(small, min(3, len(small)))]
    draw.shuffle(calls)
    return [(grid[0], None), *calls]


def _time(pool: ProcessWorkers, shape: Shape, job: Job, grid_pass: int, idle_ms: float) -> Timed:
    due_ns = pool.now_ns() + round(idle_ms * NS_PER_MS)
    if idle_ms:
        time.sleep(idle_ms / 1000)
    if pool.free:
        pool.start(job, pool.now_ns())
        now_ns, ended = pool.wait(None)
        if ended and ended[0].failure is None:
            busy_ns = ended[0].busy_ns
            return Timed(
                shape, grid_pass, idle_ms, busy_ns, min(now_ns - due_ns, busy_ns + UNDISTURBED_NS)
            )
    raise MachineError("the worker failed during calibration. Check the memory, and run it again.")


def _fitted(engine: Engine[Any], timings: list[Timed]) -> CostModel:
    warm = [timed for timed in timings if not timed.idle_ms and not timed.shape.layers]
    samples: dict[Shape, list[int]] = defaultdict(list)
    for timed in warm:
        samples[timed.shape].append(timed.busy_ns)
    usual_ns = {shape: median(times) for shape, times in samples.items()}
    curves = {
        kind: fit_curve({s.widths: ns for s, ns in usual_ns.items() if s.layout.kind == kind})
        for kind in {shape.layout.kind for shape in usual_ns}
    }
    by_pass: dict[int, list[float]] = defaultdict(list)
    for timed in warm:
        by_pass[timed.grid_pass].append(timed.busy_ns / usual_ns[timed.shape])
    # A hiccup that doubles a tiny call would, as a ratio, overstate the noise of a large one.
    small_ns = sorted(usual_ns.values())[len(usual_ns) // 4]
    noise = [t.busy_ns / usual_ns[t.shape] for t in warm if usual_ns[t.shape] >= small_ns]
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
        noise=tuple(round(ratio, 3) for ratio in noise[:_NOISE_KEPT]),
        drift=pstdev(map(fmean, by_pass.values())),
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
