"""A trial's own process: the driver, the scheduler and a fresh copy of the policy."""

import gc
import math
import os
import pickle
import signal
import struct
import sys
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from harness.measuring.trials.watching import TrialSetup
from harness.measuring.workers.messages import FRAME
from harness.measuring.workers.pool import ProcessWorkers
from harness.measuring.workers.turns import TurnWorkers
from harness.scheduling.loading import load_policy, source_digest
from harness.scheduling.pulse import beating
from harness.scheduling.replay import Deliver, play
from harness.scheduling.request import NS_PER_MS
from harness.scheduling.specs import BUILT_IN, split_spec
from harness.scheduling.trial import Injection
from harness.scheduling.watchdog import watched_call
from harness.system.cpus import pin
from harness.system.errors import InputError, MachineError
from harness.system.processes import serve_parent

_NEVER_MS = 10**11


def run(parent: Connection) -> None:
    setup: TrialSetup = parent.recv()
    timetable, conditions = setup.timetable, setup.conditions
    source = setup.source
    spec = source if isinstance(source, str) else setup.policy.spec
    if isinstance(source, bytes):
        source = watched_call(spec, "loading", partial(pickle.loads, source))
    policy = load_policy(source, setup.cost, setup.limits)
    from_file = isinstance(source, str) and split_spec(spec)[0] not in BUILT_IN
    if from_file and source_digest(policy) != setup.policy.source_sha256:
        raise InputError(f"policy {spec}: its file changed during the run. Start the run again.")
    cpu_clock, timeout_ms = setup.workers.cpu_clock, conditions.batch_timeout_ms
    lateness_ns: list[int] = []
    cpus: list[int] = []

    def on_spawn(pid: int) -> None:
        pin(pid, cpus)
        parent.send(("worker", pid))

    def wait_to_go(clock_ns: int) -> Any:
        parent.send(("waiting", clock_ns))
        return parent.recv()

    with (
        os.fdopen(setup.vectors_fd, "wb", buffering=1 << 16) as vectors,
        ProcessWorkers(
            setup.workers,
            conditions.workers,
            _NEVER_MS if cpu_clock else timeout_ms,
            lambda request: setup.rows[request.index],
            on_spawn,
        ) as pool,
    ):

        def keep(index: int, vector: bytes) -> None:
            vectors.write(FRAME.pack(index, len(vector)) + vector)

        deliver = sabotage(conditions.inject, keep, setup.rows)
        resting_bytes = pool.resting_bytes * conditions.workers
        gc.freeze()  # A full collection of a long trace would stall the driver.
        turns_on: list[int] | None = wait_to_go(0)
        cpus += turns_on or []
        for pid in pool.pids().values():
            pin(pid, cpus)
        take_turn = wait_to_go if turns_on is not None else lambda _ns: _NEVER_MS * NS_PER_MS
        workers = TurnWorkers(pool, timeout_ms, take_turn) if cpu_clock else pool
        trial = play(
            timetable,
            policy,
            spec,
            conditions,
            workers,
            deliver=deliver,
            lateness_ns=lateness_ns,
            on_start=workers.reset_clock,
            corrects_cost=True,
        )
        for pid in pool.pids().values():
            os.kill(pid, signal.SIGSTOP)  # The drain may have left one busy, and others still run.
        if cpu_clock:
            trial.method, trial.clock = "interleaved", "cpu"
        vectors.flush()
        parent.send(("done", trial, lateness_ns, resting_bytes))
        parent.recv()  # The parent reads the workers' CPU time, and then stops us.


_EVERY = 8
"""Most deliveries are left alone, so that the check must point at the right ones."""


def sabotage(fault: Injection | None, deliver: Deliver, rows: Sequence[bytes]) -> Deliver:
    """`deliver` with the fault in it. A later delivery for a request replaces an earlier one.

    The other faults break the encoder instead, through the worker's setup.
    """
    spared = _EVERY
    previous: tuple[int, bytes] | None = None

    def broken(index: int, vector: bytes) -> None:
        nonlocal spared, previous
        spared += 1
        before, previous = previous, (index, vector)
        if spared < _EVERY:
            deliver(index, vector)
        elif fault in ("nan", "drop"):
            spared = 0
            if fault == "nan":
                deliver(index, struct.pack("=f", math.nan) + vector[4:])
        elif before is None or rows[before[0]] == rows[index]:
            deliver(index, vector)  # Between equal texts it would change nothing: strike the next.
        else:
            spared = 0
            deliver(index, before[1])
            if fault == "swap":
                deliver(before[0], vector)

    return broken if fault in ("swap", "stale", "nan", "drop") else deliver


def _serve(parent: Connection) -> None:
    try:
        with beating(parent.recv()):
            run(parent)
    except ConnectionError:
        raise
    except OSError as error:
        remedy = "Check the temporary folder's space."
        raise MachineError(f"a trial failed: {error}. {remedy}") from None


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that the workers are buried
    serve_parent(_serve)
