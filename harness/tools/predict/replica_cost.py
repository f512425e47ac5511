"""Measures what serving adds to a cost model: the front process, and crowding on the CPUs."""

import dataclasses
import time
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
from harness.measuring.workers.messages import WorkerSetup
from harness.measuring.workers.pool import USABLE_MEMORY, ProcessWorkers
from harness.model.cost import CostModel, ReplicaCost
from harness.scheduling.batch import Job, Layout
from harness.scheduling.loop import Done
from harness.scheduling.request import NS_PER_MS, SMALL_CALL, Arrival, Outcome, Request
from harness.scheduling.specs import Overrides
from harness.scheduling.trial import Conditions
from harness.serving.batcher import Replica
from harness.system.cpus import (
    allowed_cpus,
    cores_of,
    cpu_time_ns,
    free_memory_bytes,
    measured_cpus,
    pin,
)
from harness.system.errors import HarnessError, MachineError
from harness.system.messages import Observer, Tick
from harness.tools.predict.calibrate import write_cost_model
from harness.tools.predict.replica import ReplicaSimulator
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
        own = lineup.contender("single")
        call_ns, text_ns, token_ns, rss_mb = _front(own, model, tick)
        other_core, same_core, same_cpu = _crowding(lineup)
    except HarnessError as error:
        observer.note(f"Warning: HTTP and tokenising are left out, as timing them failed: {error}")
        return model
    found = ReplicaCost(
        call_ns=call_ns,
        text_ns=text_ns,
        token_ns=token_ns,
        front_rss_mb=rss_mb,
        other_core=other_core,
        same_core=same_core,
        same_cpu=same_cpu,
    )
    return replace(model, replica=found)


def _front(own: Contender, cost: CostModel, tick: Tick) -> tuple[float, float, float, float]:
    """Its CPU time for a call, a text and a token, with the worker about 70% busy; its memory."""
    from harness.tools.predict.loopback import Client, measured_prompt, serving

    manifest, tokenizer = own.model.manifest, own.model.tokenizer
    engine, threads = own.engine.name, own.engine.threads
    make = partial(
        Replica,
        manifest=manifest,
        threads=threads,
        engine=engine,
        prompt_name=measured_prompt(manifest),
        max_queue=1_000_000,  # A stall of the machine must not refuse a call.
    )
    rows, times_ns = list[list[float]](), list[float]()
    with serving(make, [], tick) as server:
        client = Client(server, own.model, [], tick)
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
            trial = client.offer(stage(tokenised, Conditions()))
            if set(trial.outcome) != {Outcome.COMPLETED}:
                raise MachineError("the server did not answer every call. Check the free memory.")
            times_ns.append(max(cpu_time_ns(server.front.pid) - before_ns, 1) / calls)
            rows.append([count / times_ns[-1] for count in (1, size, size * length)])
        # The first shape only warmed it up.
        call_ns, text_ns, token_ns = nnls(np.array(rows[1:]), np.ones(len(_SHAPES)))[0].tolist()
        return call_ns, text_ns, token_ns, server.front_rss_mb


def _crowding(lineup: ContenderResolver) -> tuple[float, float, float]:
    """What a second worker costs the first: on another core, on the same core, on the same CPU."""
    engine, cores = lineup.engine(Overrides(threads=1)), cores_of(allowed_cpus())
    model = engine.model
    # A foreign engine may sleep, and its CPU time then says nothing.
    if engine.foreign or 2 * engine.most_worker_bytes > USABLE_MEMORY * free_memory_bytes():
        return 1, 1, 1
    length = min(max(4 * _SHORT, model.tokenizer.min_length), model.manifest.max_length)
    row = engine.row(*model.tokenizer.encode([model.tokenizer.text_of_length(length, 0)]))
    job = Job((Request("", length, 0),), Layout.packed() if model.always_packed else Layout.own())
    engine.prepare(job.layout)
    setup = WorkerSetup(engine, [([row], job.layout)] * 2, cpu_clock=True)
    with ProcessWorkers(setup, 2, 600_000, lambda _request: row) as pool:

        def busy_ns(count: int) -> int:
            """Of the first worker, while so many run."""
            for worker in range(count):
                pool.start(dataclasses.replace(job, worker=worker), pool.now_ns())
            done = list[Done]()
            while len(done) < count:
                done += pool.wait(None)[1]
            if any(each.failure for each in done):
                raise MachineError("a worker failed. Check the free memory.")
            return next(each.busy_ns for each in done if not each.job.worker)

        def slowdown(pair: list[int]) -> float:
            if len(pair) < 2:
                return 1
            for worker, cpu in enumerate(pair[:2]):
                pin(pool.pids()[worker], [cpu])
            ratios, end_s = list[float](), time.monotonic() + _PLACEMENT_S
            while len(ratios) < _LEAST_CALLS or time.monotonic() < end_s:
                ratios.append(busy_ns(2) / max(busy_ns(1), 1))
            return max(median(ratios), 1)

        other_core = slowdown([core[0] for core in cores])
        return other_core, max(slowdown(cores[0]), other_core), slowdown([cores[0][0]] * 2)
