"""The workbench's speed, and the map of which built-in policy wins at which load.

python -m benchmarks.workbench speed [--before FOLDER]   # about two minutes
python -m benchmarks.workbench map                       # a prediction, in seconds
python -m benchmarks.workbench confirm                   # real trials, about three minutes

Each takes --out results/workbench.json. FOLDER is a checkout of commit 981151d. The two simulators
take turns on one CPU, and the figure is the median of the turns' ratios of CPU time.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from math import inf
from pathlib import Path
from statistics import fmean, median

import msgspec

import harness
from benchmarks.common import MANIFEST, publish
from harness.measuring.records.store import read_result
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.runner import Simulator
from harness.measuring.trials.workload import stage
from harness.scheduling.trial import Conditions
from harness.system.messages import Observer
from harness.tools.logs.reading import read_trace
from harness.tools.predict.bound import add_bounds
from harness.tools.predict.calibrate import find_cost_model

POLICIES = ["single", "buckets", "token-budget", "packed", "adaptive", "continuous"]
LOADS, CONFIRMED = [0.1, 0.3, 0.5, 0.7, 0.9, 1.1], [0.3, 0.7, 0.9]
TURNS = 7
ONE_TURN_A_LINE = """
import sys, time
from pathlib import Path
import msgspec
from harness.model.cost import CostModel
if Path("harness/measuring").is_dir():
    from harness.measuring.records.result import Plan
    from harness.measuring.trials.contender import ContenderResolver
    from harness.measuring.trials.runner import Simulator
    from harness.measuring.trials.workload import stage
    from harness.scheduling.trial import Conditions
    from harness.tools.logs.reading import read_trace
    subject = ContenderResolver("minilm")
else:
    from harness.experiments.simulate import Simulator
    from harness.experiments.workload import stage
    from harness.records.plan import Conditions, Plan
    from harness.workloads.reading import read_trace
    from harness.model.manifest import load_manifest
    subject = load_manifest("minilm")
runner = Simulator(subject, msgspec.json.decode(Path(sys.argv[2]).read_bytes(), type=CostModel))
inputs = runner.admit(read_trace(sys.argv[1]))
for spec in sys.stdin:
    plan = Plan(policies=runner.describe([spec.strip()]), conditions=Conditions(drain_ms=1e9))
    started = time.process_time()
    runner.run(plan, stage(inputs, plan.conditions), 0, 0)
    print(time.process_time() - started, flush=True)
"""


def write_trace(folder, cost, requests, load=1.0):
    """Poisson arrivals, 80% of them short. At load 1, `single` is expected to be always busy."""
    dice, path = random.Random(0), folder / f"poisson-{requests}.jsonl"
    spans = dice.choices([(8, 22), (70, 225)], [0.8, 0.2], k=requests)
    lengths = [dice.randint(*span) for span in spans]
    each_ns = fmean(cost.padded_ns(1, n) for n in lengths) * fmean(cost.noise) + cost.handover_ns
    times_ns = list(accumulate(dice.expovariate(1) for _ in lengths))
    to_ms = each_ns * requests / times_ns[-1] / load / 1e6
    rows = [
        {"arrival_ms": round(at * to_ms, 3), "tokens": length}
        for at, length in zip(times_ns, lengths, strict=True)
    ]
    path.write_bytes(msgspec.json.Encoder().encode_lines(rows))
    return path


def against(before, folder, cost):
    trace, model = write_trace(folder, cost, 10_000, 0.7), folder / "cost.json"
    model.write_bytes(msgspec.json.encode(cost))
    words = [sys.executable, "-c", ONE_TURN_A_LINE, trace, model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    sides = [subprocess.Popen(words, cwd=c, **pipes) for c in (Path(__file__).parents[1], before)]
    for side in sides:
        os.sched_setaffinity(side.pid, [max(os.sched_getaffinity(0))])

    def turn(side, spec):
        side.stdin.write(spec + "\n")
        return float(side.stdout.readline())

    for spec in ("single", "longest", "buckets", "adaptive"):
        turns = [[turn(side, spec) for side in sides] for _ in range(TURNS)]
        now, then = (median(each) * 100 for each in zip(*turns, strict=True))
        ratio = median(ours / theirs for ours, theirs in turns)
        yield {"policy": spec, "us_a_request": now, "before": then, "time_ratio": ratio}
    for side in sides:
        side.communicate()


def bound_share(folder, cost):
    """Against the shortest `simulate` there is: the quickest policy alone, in one round."""
    trace, out = write_trace(folder, cost, 100_000, 0.7), folder / "long"
    started = time.process_time()
    harness.simulate(trace=trace, policies=["single"], repeats=1, out=out)
    whole_s = time.process_time() - started
    runner, result = Simulator(ContenderResolver(MANIFEST), cost), read_result(out)
    workload = stage(runner.admit(read_trace(trace)), Conditions())
    started = time.process_time()
    add_bounds(result, runner, [workload])
    bound_s = time.process_time() - started
    return {
        "simulate_cpu_s": whole_s,
        "bound_cpu_s": bound_s,
        "adds": bound_s / (whole_s - bound_s),
    }


def hundred_points(folder, cost):
    words = [sys.executable, "-m", "harness", "simulate", "--out", folder / "sweep"]
    words += ["--trace", write_trace(folder, cost, 1000, 0.7), "--policy", "buckets"]
    words += ["--vary", "max_batch=1/2/3/4/6/8/12/16/24/32"]
    words += ["--vary", "max_wait_ms=0/1/2/3/5/8/12/20/30/50"]
    before, started = os.times(), time.perf_counter()
    subprocess.run(words, check=True, capture_output=True)
    cpu_s = sum(os.times()[2:4]) - sum(before[2:4])
    return {"points": 100, "wall_s": time.perf_counter() - started, "cpu_s": cpu_s}


def p95_by_load(command, trace, policies, loads, repeats):
    """For each load: each policy's median p95, the bound, and the share of runs that are valid."""
    out = trace.with_name(command.__name__)
    found = command(trace=trace, policies=policies, vary={"load": loads}, repeats=repeats, out=out)
    points = found.to_dict()["sweep"]
    for load in loads:
        here = [point for point in points if point["values"]["load"] == load]
        p95 = {
            point["policy"]: median(run["latency_ms"]["p95"] or inf for run in point["runs"])
            for point in here
        }
        valid = fmean(run["valid"] for point in here for run in point["runs"])
        yield load, p95, (here[0]["bound"] or {}).get("p95_ms"), valid


def predicted_map(folder, cost):
    trace = write_trace(folder, cost, 2000)
    for load, p95, bound, _ in p95_by_load(harness.simulate, trace, POLICIES, LOADS, 3):
        best = min(p95, key=p95.get)
        yield {"load": load, **p95, "best": best, "bound": bound, "distance": p95[best] / bound}


def confirmed(folder, cost):
    """The map's two leaders and the baseline, on a trace of the same kind that is short enough."""
    trace, policies = write_trace(folder, cost, 250), ["single", "adaptive", "continuous"]
    sweeps = [
        p95_by_load(c, trace, policies, CONFIRMED, 3) for c in (harness.simulate, harness.run)
    ]
    for (load, said, bound, _), (_, seen, _, valid) in zip(*sweeps, strict=True):
        for policy in policies:
            figures = {"bound": bound, "predicted": said[policy], "measured": seen[policy]}
            yield {"load": load, "policy": policy, **figures, "valid_share": valid}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["speed", "map", "confirm"])
    parser.add_argument("--before", type=Path)
    parser.add_argument("--out")
    options = parser.parse_args()
    cost = find_cost_model(ContenderResolver(MANIFEST).engine(), Observer())
    with tempfile.TemporaryDirectory() as name:
        given = Path(name), cost
        if options.job == "map":
            publish(options.out, predicted_p95_ms=list(predicted_map(*given)))
        elif options.job == "confirm":
            publish(options.out, confirmed_p95_ms=list(confirmed(*given)))
        else:
            if options.before:
                publish(options.out, simulator=list(against(options.before, *given)))
            publish(options.out, bound=[bound_share(*given)], sweep=[hundred_points(*given)])
