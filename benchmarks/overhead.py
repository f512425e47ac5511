"""What the harness adds to the encoder's time, and what a decision costs as the queue grows.

python -m benchmarks.overhead [--out results/overhead.json]
"""

import argparse
import gc
import os
import random
import time
from statistics import median

import numpy as np

from benchmarks.common import MANIFEST, publish, study
from harness.measuring.commands.run import run_on
from harness.measuring.metrics.runs import trusted
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.model_runner import ModelRunner
from harness.scheduling.batch import Layout
from harness.scheduling.loading import load_policy
from harness.scheduling.request import NS_PER_MS, Request
from harness.scheduling.scheduler import Scheduler
from harness.scheduling.specs import BUILT_IN
from harness.tools.logs.reading import read_trace

DECIDED = 4000
TURN = 4


def added_share(run, policy):
    """From the moment that a batch could run to its vectors' return, less the encoder's time.

    That takes in the driver's wake-up, the decision, both hand-overs and the bookkeeping.
    """
    arrival_ns, wait_ns = run.scenario.arrival_ns, policy.max_wait_ms * NS_PER_MS
    spans = []
    for batch in run.trial.batches:
        arrivals = [arrival_ns[index] for index in batch.members]
        due_ns = max(ns for ns in (*arrivals, min(arrivals) + wait_ns) if ns <= batch.dispatch_ns)
        edges = [due_ns, *(ns for p in batch.pauses for ns in (p.start_ns, p.end_ns)), batch.end_ns]
        spans += zip(edges[::2], edges[1::2], strict=True)
    held_ns = free_ns = 0
    for due_ns, end_ns in sorted(spans, key=lambda span: span[1]):
        held_ns, free_ns = held_ns + end_ns - max(free_ns, due_ns), end_ns
    return held_ns / sum(batch.busy_ns for batch in run.trial.batches) - 1


def stepping_ratio(run, rows, encoder):
    """The run's own batches, layer by layer over whole: in turns, in this process, on one CPU."""

    def in_layers(batch):
        begun = encoder.begin(batch)
        while begun.done < begun.layers:
            begun.step()
        begun.vectors()

    ways = [in_layers, lambda batch: encoder.encode(batch, Layout.packed())]
    batches = [[np.frombuffer(rows[n], np.int32) for n in b.members] for b in run.trial.batches]
    spent_ns = dict.fromkeys(ways, 0)
    for start in range(0, len(batches), TURN):
        ways.reverse()
        for way in ways:
            way(batches[0])  # The other way's weights are in the cache.
            started_ns = time.thread_time_ns()
            for batch in batches[start : start + TURN]:
                way(batch)
            spent_ns[way] += time.thread_time_ns() - started_ns
    return spent_ns.pop(in_layers) / spent_ns.popitem()[1]


def overhead(policies, repeats):
    """In real time. A figure is the median of the valid rounds, beside the least and the most."""
    runner, trace = ModelRunner(ContenderResolver(MANIFEST, 1)), read_trace("article")
    summary = run_on(study(repeats=repeats, interleave=False), runner, policies, trace, 1)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    rows, tokens = [], runner.admit(trace).rows
    for contender in summary.contenders:
        info, runs = contender.info, trusted(contender.runs)
        pauses = load_policy(info.spec).max_paused
        steps = [stepping_ratio(r, tokens, runner.engine) if pauses else 1 for r in runs]
        added = [(1 + added_share(r, info)) * s - 1 for r, s in zip(runs, steps, strict=True)]
        rows.append(
            {
                "policy": info.label,
                "added_percent": 100 * median(added),
                "least": 100 * min(added),
                "most": 100 * max(added),
                "of_it_layer_steps": 100 * (median(steps) - 1),
                "valid_runs": sum(run.valid for run in contender.runs),
            }
        )
    return rows


def decision_us(name, waiting):
    """For one batch, in a steady state: each request that leaves is replaced."""
    spec = "tei:max_concurrent_requests=1000000" if name == "tei" else name
    scheduler = Scheduler(load_policy(spec), lambda *_: None, max_length=256)
    draw = random.Random(0)
    requests = (
        Request(str(n), length := draw.randint(2, 256), n * NS_PER_MS, "", None, length, n)
        for n in range(10**9)
    )
    for _ in range(waiting):
        scheduler.arrive([next(requests)], 0)
    spent_ns = decided = batches = 0
    gc.collect()
    while decided < DECIDED:
        started_ns = time.perf_counter_ns()
        (job,) = scheduler.dispatch(10**15, [0])
        scheduler.finish(job, 10**15)
        spent_ns += time.perf_counter_ns() - started_ns
        decided, batches = decided + len(job.requests), batches + 1
        for _ in job.requests:
            scheduler.arrive([next(requests)], 0)
    return spent_ns / batches / 1000


def decisions():
    rows = []
    for name in BUILT_IN:
        pairs = [[decision_us(name, waiting) for waiting in (1000, 100_000)] for _ in range(3)]
        few, many = map(min, zip(*pairs, strict=True))
        rows.append({"policy": name, "us_at_1000": few, "us_at_100000": many, "ratio": many / few})
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", action="append", help="by default, all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--out")
    options = parser.parse_args()
    publish(options.out, overhead=overhead(options.policy or list(BUILT_IN), options.repeats))
    if not options.policy:
        publish(options.out, decisions=decisions())
