"""Measures what serving adds to a cost model: the front process, and crowding on the CPUs."""

import time
from contextlib import closing
from functools import partial
from importlib import import_module
from statistics import median

import numpy as np
from msgspec.structs import replace
from scipy.optimize import nnls

from harness.measuring.options import Options
from harness.measuring.trials.contender import Contender, ContenderResolver
from harness.measuring.trials.runner import Simulator
from harness.measuring.trials.workload import admit, stage
from harness.measuring.workers.pool import USABLE_MEMORY
from harness.model.cost import CostModel, ReplicaCost
from harness.scheduling.batch import Layout
from harness.scheduling.request import NS_PER_MS, SMALL_CALL, Arrival, Outcome
from harness.scheduling.specs import Overrides
from harness.scheduling.trial import Conditions
from harness.serving.batcher import Replica
from harness.system.cpus import (
    allowed_cpus,
    cores_of,
    cpu_time_ns,
    free_memory_bytes,
    measured_cpus,
)
from harness.system.errors import HarnessError, MachineError
from harness.system.messages import Observer, Tick
from harness.tools.predict.calibrate import Call, Timer, write_cost_model
from harness.tools.predict.replica import NO_FRONT, ReplicaSimulator
from harness.traces.trace import Trace

_SHORT, _LONG = 14, 160
_SHAPES = ((1, _SHORT), (SMALL_CALL, _SHORT), (1, _LONG))
"""The texts of a call, and the tokens of each."""
_SHAPE_NS = 600 * NS_PER_MS
_LEAST_CALLS = 5
_PLACEMENT_S = 0.4


def has_http() -> bool:
    try:
        import_module("harness.tools.predict.loopback")
    except (ModuleNotFoundError, MachineError):
        return False
    return True


def whole_replica(runner: Simulator, options: Options, observer: Observer) -> ReplicaSimulator:
    """A cached cost model gains the replica's costs here. A named file is used as it is."""
    lineup = runner.lineup
    model = lineup.cost(runner.engine)
    can_serve = isinstance(options.first_engine, str)  # An object stays in its caller's process.
    if model and not model.replica and options.cost_model is None and can_serve:
        model = with_replica(model, lineup, observer)
        write_cost_model(model, model.key.path)
        lineup.set_cost(runner.engine, model)
    return ReplicaSimulator(lineup, measured_cpus())


def with_replica(model: CostModel, lineup: ContenderResolver, observer: Observer) -> CostModel:
    """As it was, where there can be no server."""
    if not has_http():
        return model
    tick = observer.during("timing the server's HTTP process")
    try:
        found = _with_crowding(_front(lineup.contender("single"), model, tick), lineup)
    except HarnessError as error:
        observer.note(f"Warning: HTTP and tokenising are left out, as timing them failed: {error}")
        return model
    return replace(model, replica=found)


def _front(own: Contender, cost: CostModel, tick: Tick) -> ReplicaCost:
    """Its CPU time for a call, a text and a token, with the worker about 70% busy; its memory."""
    from harness.tools.predict.loopback import serving

    manifest, tokenizer = own.model.manifest, own.model.tokenizer
    make = partial(Replica, manifest=manifest, threads=own.engine.threads, engine=own.engine.name)
    rows = list[list[float]]()
    # A stall of the machine must not refuse a call.
    with serving(partial(make, max_queue=1_000_000), own.model, [], [], tick) as server:
        for size, wanted in (_SHAPES[0], *_SHAPES):
            length = min(max(wanted, tokenizer.min_length), manifest.max_length)
            gap_ns = round(1.2 * size * cost.padded_ns(1, length)) + 2 * NS_PER_MS
            calls = max(_SHAPE_NS // gap_ns // (1 if rows else 4), _LEAST_CALLS)
            arrivals = tuple(
                Arrival(str(n), n // size * gap_ns, tokens=length, call=f"call {n // size}")
                for n in range(calls * size)
            )
            tokenised = admit(Trace("calls", arrivals), manifest, tokenizer, make_texts=False)
            before_ns = cpu_time_ns(server.front.pid)
            trial = server.offer(stage(tokenised, Conditions()))
            if set(trial.outcome) != {Outcome.COMPLETED}:
                raise MachineError("the server did not answer every call. Check the free memory.")
            each_ns = max(cpu_time_ns(server.front.pid) - before_ns, 1) / calls
            rows.append([count / each_ns for count in (1, size, size * length)])
        # The first shape only warmed it up.
        call_ns, text_ns, token_ns = nnls(np.array(rows[1:]), np.ones(len(_SHAPES)))[0].tolist()
        times = {"call_ns": call_ns, "text_ns": text_ns, "token_ns": token_ns}
        return replace(NO_FRONT, **times, front_rss_mb=server.front_rss_mb)


def _with_crowding(cost: ReplicaCost, lineup: ContenderResolver) -> ReplicaCost:
    """Add what a second worker costs the first: on another core, the same core and the same CPU."""
    engine, cores = lineup.engine(Overrides(threads=1)), cores_of(allowed_cpus())
    model = engine.model
    # A foreign engine may sleep, and its CPU time then says nothing.
    if engine.foreign or 2 * engine.most_worker_bytes > USABLE_MEMORY * free_memory_bytes():
        return cost
    length = min(max(4 * _SHORT, model.tokenizer.min_length), model.manifest.max_length)
    calls = [Call((length,), Layout.packed() if model.always_packed else Layout.own())]

    def slowdown(pair: list[int]) -> float:
        if len(pair) < 2:
            return 1
        timer.pin([[cpu] for cpu in pair[:2]])
        ratios, end_s = list[float](), time.monotonic() + _PLACEMENT_S
        while len(ratios) < _LEAST_CALLS or time.monotonic() < end_s:
            crowded, alone = next(timer.time(calls, workers=2)), next(timer.time(calls))
            ratios.append(crowded.busy_ns / max(alone.busy_ns, 1))
        return max(median(ratios), 1)

    with closing(Timer(engine, [calls], [[], []], Observer())) as timer:
        other_core = slowdown([core[0] for core in cores])
        same_core, same_cpu = max(slowdown(cores[0]), other_core), slowdown([cores[0][0]] * 2)
    return replace(cost, other_core=other_core, same_core=same_core, same_cpu=same_cpu)
