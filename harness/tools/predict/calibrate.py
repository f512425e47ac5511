"""Timing the real encoder over a grid of shapes, and fitting a cost model to the times.

The shapes go through the same workers that a replay uses. The fit is by non-negative least squares
on relative error.
"""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate, chain, count, pairwise
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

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
from harness.scheduling.loop import Done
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
"""Every fourth shape, in order of size, judges a fit that is made without it."""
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
_NOISE_KEPT = 1000
_YARDSTICK_EVERY_NS = 100 * NS_PER_MS


def fit_curve(times_ns: Mapping[Widths, float]) -> Curve:
    shapes = sorted(times_ns, key=lambda widths: (sum(widths), widths))
    held_out = shapes[2:-1:_HELD_OUT]
    blind = _least_squares([shape for shape in shapes if shape not in held_out], times_ns)
    errors = [abs(predict_ns(blind, shape) / times_ns[shape] - 1) for shape in held_out or shapes]
    curve = _least_squares(shapes, times_ns)
    return replace(curve, median_error=median(errors), worst_error=max(errors))


def _least_squares(shapes: list[Widths], times_ns: Mapping[Widths, float]) -> Curve:
    from scipy.optimize import nnls  # Slow to import, and a cached model needs none of it.

    # Beyond the largest shape there is no evidence, so the last slope that has some goes on.
    knots = [knot for knot in KNOTS if knot <= sum(shapes[-1]) / 2]
    rows = np.array([np.array(_features(shape, knots)) / times_ns[shape] for shape in shapes])
    scale = rows.max(axis=0).clip(min=1e-30)
    solution = nnls(rows / scale, np.ones(len(shapes)))[0] / scale
    call_ns, request_ns, attention_ns, *slopes = solution.tolist()
    slopes += [slopes[-1]] * (len(KNOTS) - len(slopes))
    rises = (
        slope * (high - low) for slope, (low, high) in zip(slopes, pairwise(KNOTS), strict=False)
    )
    return Curve(
        call_ns=call_ns,
        request_ns=request_ns,
        attention_ns=attention_ns,
        position_ns=tuple(slopes),
        dense_ns=tuple(accumulate(rises, initial=0.0)),
        median_error=0,
        worst_error=0,
    )


def predict_ns(curve: Curve, widths: Widths) -> float:
    return curve.time_ns(len(widths), sum(widths), sum(width * width for width in widths))


def _features(widths: Widths, knots: Sequence[int]) -> list[float]:
    positions = sum(widths)
    spans = pairwise([*knots, max(positions, knots[-1])])
    dense = [min(max(positions - low, 0), high - low) for low, high in spans]
    return [1, len(widths), sum(width * width for width in widths), *dense]


class Call(NamedTuple):
    widths: Widths
    layout: Layout
    layers: int = 0
    """Above 0, it runs layer by layer."""
    idle_ms: float = 0
    """How long its worker rests before it."""

    @property
    def plain(self) -> "Call":
        """The same batch, run whole on a warm worker."""
        return Call(self.widths, self.layout)


class Timed(NamedTuple):
    call: Call
    busy_ns: int
    wall_ns: int


class Timer:
    """Times calls like those of `grids`, with a worker pinned to each entry of `cpus`."""

    def __init__(
        self,
        engine: Engine[Any],
        grids: list[list[Call]],
        cpus: list[list[int]],
        observer: Observer,
    ) -> None:
        self._engine, self._salts = engine, count(random.SystemRandom().getrandbits(48))
        self._rows, warmups = list[bytes](), []
        for calls in (calls for calls in grids if not calls[0].layers):
            engine.prepare(layout := calls[0].layout)
            # With so few passes, no call may be one that compiles, or touches new memory.
            shapes = [call.widths for call in calls]
            shapes = shapes if engine.compiles else [max(shapes, key=sum)]
            warmups += [(self._new_rows(widths), layout) for widths in shapes]
        by_cpu = not engine.foreign or self._cpu_clock_holds(grids[0], observer)
        setup = WorkerSetup(engine, warmups, cpu_clock=by_cpu, strict=True)
        timeout_ms = CALL_TIMEOUT_MS if engine.foreign else 600_000
        self.pool = ProcessWorkers(setup, len(cpus), timeout_ms, lambda r: self._rows[r.index])
        self.pin(cpus)
        self._machine = HealthMeter(psutil.Process(), [psutil.Process(self.pool.pids()[0])])

    def close(self) -> None:
        self.pool.close()

    def pin(self, cpus: list[list[int]]) -> None:
        for worker, own in enumerate(cpus):
            pin(self.pool.pids()[worker], own)

    def disturbances(self) -> list[InvalidReason]:
        return disturbances(self._machine.health(()), self._engine.threads)

    def time(self, calls: Sequence[Call], workers: int = 1) -> Iterator[Timed]:
        """Time each call on the first worker, while so many run one like it."""
        pool, self._rows = self.pool, []
        # Jobs that are made beforehand leave a worker no time to go cold.
        for call, jobs in [(c, [self._job(c, n) for n in range(workers)]) for c in calls]:
            due_ns, done = pool.now_ns() + round(call.idle_ms * NS_PER_MS), list[Done]()
            if call.idle_ms:
                time.sleep(call.idle_ms / 1000)
            for job in jobs:
                pool.start(job, pool.now_ns())
            while len(done) < workers:
                now_ns, ended = pool.wait(None)
                done += ended
            if pool.restarts or any(each.failure for each in done):
                raise MachineError(
                    "a worker failed during calibration. Check the memory, and run it again."
                )
            busy_ns = next(each.busy_ns for each in done if not each.job.worker)
            yield Timed(call, busy_ns, min(now_ns - due_ns, busy_ns + UNDISTURBED_NS))

    def _job(self, call: Call, worker: int) -> Job:
        numbered = enumerate(call.widths, len(self._rows))
        self._rows += self._new_rows(call.widths)
        requests = tuple(Request("", width, 0, index=index) for index, width in numbered)
        return Job(requests, call.layout, layers=call.layers, worker=worker)

    def _new_rows(self, widths: Sequence[int]) -> list[bytes]:
        """No text is used twice, since an engine may have a cache that outlives a command."""
        tokenizer = self._engine.model.tokenizer
        texts = [tokenizer.text_of_length(width, next(self._salts)) for width in widths]
        return list(map(self._engine.row, tokenizer.encode(texts)))

    def _cpu_clock_holds(self, grid: list[Call], observer: Observer) -> bool:
        with closing(Direct(engine := self._engine)) as direct:
            for call in grid[:: len(grid) // 5 + 1]:
                direct.encode(self._new_rows(call.widths), call.layout)
            conduct = direct.conduct
        if conduct.needs_wall(engine.threads):
            allowed = f"works on {conduct.threads} threads, with {engine.threads} allowed"
            cause = "sleeps or waits for something" if conduct.waits else allowed
            observer.note(f"Engine {engine.name} {cause}, so it is timed by the wall clock.")
        return not conduct.needs_wall(engine.threads)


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
    fitting = [call for call in grid if low <= sum(call.widths) <= high] or grid[:1]
    calls = fitting[:: len(fitting) // _CHECKED_SHAPES + 1]
    with closing(Timer(engine, [calls], [quietest_cpus(engine.threads)], Observer())) as timer:
        started_s, ratios = time.monotonic(), list[float]()

        def is_off() -> bool:
            return not 1 / _MOST_OFF <= median(ratios) <= _MOST_OFF

        # A doubt gets a longer look, which also shows what else the machine is doing.
        while not ratios or ((model.disturbed or is_off()) and time.monotonic() < started_s + 1):
            for call, busy_ns, _ in timer.time(calls):
                ratios.append(batch_ns(model, call.widths, call.layout) / max(busy_ns, 1))
        is_busy, ratio = bool(timer.disturbances()), median(ratios)
    if ratio > _MOST_OFF or (is_off() and not is_busy):
        return f"is {abs(ratio - 1):.0%} too {'high' if ratio > 1 else 'low'}"
    return "was made on a busy machine" if model.disturbed and not is_busy else None


def write_cost_model(model: CostModel, path: Path) -> None:
    write_atomically(path, msgspec.json.encode(model) + b"\n")


def calibrate(engine: Engine[Any], seconds: float | None, observer: Observer) -> CostModel:
    """Time the encoder for so many seconds, or with None until the fit has settled."""
    grids, cpus = _grids(engine), quietest_cpus(engine.threads)
    if engine.layers:
        lone = [c for c in grids[-1] if sum(c.widths) == c.widths[0] <= _LARGE_POSITIONS]
        grids.append([call._replace(layers=engine.layers) for call in lone[::-2]])
    with closing(Timer(engine, grids, [cpus], observer)) as timer, Yardstick() as yardstick:
        gauge = partial(yardstick.times_ns, cpus)
        passes, yardstick_ns = _time_passes(timer, gauge, grids, seconds, observer)
        reasons = timer.disturbances()
    for reason in reasons:
        observer.note(f"Warning: this cost model is in doubt, as {describe_invalid(reason)}.")
    return replace(_fitted(engine, passes), disturbed=bool(reasons), yardstick_ns=yardstick_ns)


def _grids(engine: Engine[Any]) -> list[list[Call]]:
    """The shapes of each layout that the engine has."""
    model = engine.model
    high = _MOST_WORDS if model.manifest.counts_words else model.manifest.max_length
    widths = _widths(model.tokenizer.min_length, high)
    grids = [] if model.always_packed else [_thinned(_padded_shapes(widths), Layout.longest())]
    if model.always_packed or not engine.why_not_packed:
        grids.append(_thinned(_packed_shapes(widths), Layout.packed()))
    return grids


def _thinned(shapes: list[Widths], layout: Layout) -> list[Call]:
    """Leave out every other large batch, since those take most of the time and vary least."""
    large = [shape for shape in shapes if shape[1:] and sum(shape) > _LARGE_POSITIONS]
    left_out = sorted(large, key=sum, reverse=True)[1::2]
    return [Call(shape, layout) for shape in shapes if shape not in left_out]


def _widths(low: int, high: int) -> list[int]:
    """Few are round: kernels work in blocks, and some engines run whole blocks 3% faster."""
    usual = (4, 7, 10, 14, 19, 27, 38, 53, 77, 111, 154, 203, 256, 371, 512, 1021, 2048, 4096)
    return sorted({min(max(width, low), high) for width in usual})


def _padded_shapes(widths: list[int]) -> list[Widths]:
    return [
        (width,) * size
        for row, size in enumerate(_SIZES)
        for column, width in enumerate(reversed(widths))
        if size == 1 or (size * width <= _MOST_POSITIONS and (row + column) % 2)
    ]


def _packed_shapes(widths: list[int]) -> list[Widths]:
    draw = random.Random(0)
    mixes = dict.fromkeys(
        tuple(draw.choices(widths[: draw.randint(1, len(widths))], k=size))
        for size in (2, 2, 3, 4, 6, 8, 16, 32)
        for _ in range(5)
    )
    return [(width,) for width in widths] + [m for m in mixes if sum(m) <= _MOST_POSITIONS / 2]


def _time_passes(
    timer: Timer,
    gauge: Callable[[], Iterable[int]],
    grids: list[list[Call]],
    wanted_s: float | None,
    observer: Observer,
) -> tuple[list[list[Timed]], float]:
    """Time whole passes in a random order, so that the machine's drift falls on all shapes alike.

    It also returns the mean of the yardstick's times, which `gauge` takes among the calls.
    """
    draw, passes, yardstick_ns = random.Random(0), list[list[Timed]](), list[int]()
    now_ns, seconds, due_ns = timer.pool.now_ns, wanted_s or _MOST_SECONDS, 0
    while (past := len(passes)) < _LEAST_PASSES or (
        now_ns() * (1 + 0.5 / past) < seconds * NS_PER_S
        and (wanted_s or standard_error(passes) > _SETTLED)
    ):
        # A grid's first call only fills the caches, and is not kept.
        calls = [(c, n > 0) for g in grids for n, c in enumerate([g[0], *_shuffled(g, draw)])]
        positions, kept = list(accumulate(sum(call.widths) for call, _ in calls)), []
        for n, timed in enumerate(timer.time([call for call, _ in calls])):
            kept += [timed] if calls[n][1] else []
            if now_ns() >= due_ns:
                yardstick_ns += gauge()
                due_ns = now_ns() + _YARDSTICK_EVERY_NS
            done = past + positions[n] / positions[-1]
            planned = round(done * (wanted_s or 0) * NS_PER_S / now_ns())
            planned = max(planned, _LEAST_PASSES, past + 1)
            observer.advance(done, planned, f"pass {past + 1} of {planned} over the shapes")
        passes.append(kept)
        if not past and (least_s := _LEAST_PASSES * now_ns() / NS_PER_S) > 1.25 * seconds:
            observer.note(
                f"This will take about {least_s:.0f} s, and not {seconds:g}: each batch shape "
                f"must be timed {_LEAST_PASSES} times, and that is slow here."
            )
    return passes, fmean(yardstick_ns)


def standard_error(passes: list[list[Timed]]) -> float:
    """Estimate the fit's error as a share: half the gap between the odd and even passes' fits.

    A gap that all shapes share is the machine's drift, which a few more seconds would not settle.
    """
    odd, even = _curves(usual_ns := _usual_ns(passes[::2])), _curves(_usual_ns(passes[1::2]))
    ratios = [
        predict_ns(odd[layout.kind], widths) / predict_ns(even[layout.kind], widths)
        for widths, layout, *_ in usual_ns
    ]
    drift = median(ratios)
    return median(abs(ratio / drift - 1) for ratio in ratios) / 2


def _shuffled(grid: list[Call], draw: random.Random) -> list[Call]:
    """The grid in a random order. Small calls vary most, so they come again, warm and cold."""
    small = sorted(call for call in grid if len(call.widths) == 1 and not call.layers)[:6]
    calls = grid + 2 * small
    for idle_ms in _IDLE_MS:
        calls += [call._replace(idle_ms=idle_ms) for call in draw.sample(small, min(2, len(small)))]
    draw.shuffle(calls)
    return calls


def _usual_ns(passes: list[list[Timed]]) -> dict[Call, float]:
    """The median time of each plain call."""
    samples: dict[Call, list[int]] = defaultdict(list)
    for call, busy_ns, _ in chain(*passes):
        samples[call].append(busy_ns)
    return {call: median(times) for call, times in samples.items() if call == call.plain}


def _curves(usual_ns: Mapping[Call, float]) -> dict[str, Curve]:
    return {
        kind: fit_curve({c.widths: ns for c, ns in usual_ns.items() if c.layout.kind == kind})
        for kind in {call.layout.kind for call in usual_ns}
    }


def _fitted(engine: Engine[Any], passes: list[list[Timed]]) -> CostModel:
    timings, curves = list(chain(*passes)), _curves(usual_ns := _usual_ns(passes))
    warm = [timed for timed in timings if timed.call in usual_ns]
    speeds = [fmean(ns / usual_ns[c] for c, ns, _ in each if c in usual_ns) for each in passes]
    # A hiccup that doubles a tiny call would, as a ratio, overstate the noise of a large one.
    small_ns = sorted(usual_ns.values())[len(usual_ns) // 4]
    noise = [t.busy_ns / usual_ns[t.call] for t in warm if usual_ns[t.call] >= small_ns]
    # Few calls lie nearer to their own median than to the true one.
    widening = math.sqrt(len(passes) / (len(passes) - 1))
    handovers_ns = [timed.wall_ns - timed.busy_ns for timed in warm]
    handover_ns = median([ns for ns in handovers_ns if ns < UNDISTURBED_NS] or handovers_ns)
    cold_ns = [
        median(ns - handover_ns - usual_ns[c.plain] for c, _, ns in timings if c.idle_ms == idle_ms)
        for idle_ms in _IDLE_MS
    ]
    stepped = sorted((usual_ns[t.call.plain], t.busy_ns) for t in timings if t.call.layers)
    slower = max(median([ns / whole_ns for whole_ns, ns in stepped[len(stepped) // 2 :]] or [1]), 1)
    return CostModel(
        created=timestamp(),
        key=cost_key(engine),
        padded=curves.get("longest") or curves["packed"],
        packed=curves.get("packed"),
        noise=tuple(round(ratio**widening, 3) for ratio in noise[:_NOISE_KEPT]),
        drift=stdev(speeds),
        handover_ns=handover_ns,
        stepping_ns=max(median([ns - slower * whole_ns for whole_ns, ns in stepped] or [0]), 0),
        stepping_share=slower - 1,
        idle_ns=tuple(idle_ms * NS_PER_MS for idle_ms in _IDLE_MS),
        cold_ns=tuple(max(extra_ns, 0.0) for extra_ns in cold_ns),
    )


def calibration_blocks(model: CostModel, paths: list[str]) -> list[Block]:
    columns: GridColumns[Curve] = {
        "layout": lambda curve: "packed" if curve == model.packed else "padded",
        "ms a call": lambda curve: number(curve.call_ns / NS_PER_MS, 2),
        "µs a token": lambda curve: "–".join(
            number(end(curve.position_ns[3:]) / 1000, 0) for end in (min, max)
        ),
        "attention, ns a pair of tokens": lambda curve: number(curve.attention_ns, 0),
        "median error": lambda curve: percent(curve.median_error),
        "worst error": lambda curve: percent(curve.worst_error),
    }
    noise, engine = sorted(model.noise), (model.key.engine or DEFAULT_ENGINE).split()[0]
    error = max(curve.median_error for curve in model.curves)
    return [
        grid(f"Cost model for {engine} on {model.key.cpu}", model.curves, columns),
        Sentence(
            f"Nine calls in ten took {nearest_rank(noise, 5):.2f} to {nearest_rank(noise, 95):.2f} "
            f"of their shape's usual time, and the machine's speed drifted by {model.drift:.1%}."
        ),
        Sentence(f"Stored in {' and '.join(paths)}."),
        Sentence(f"On shapes that it did not fit, the model is off by {error:.1%} in the median."),
    ]
