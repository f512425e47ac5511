"""Which built-in policy wins at which load, and how far it is from the floor.

python -m benchmarks.workbench map       # a prediction, in seconds
python -m benchmarks.workbench confirm   # real trials, about three minutes

Each takes --out results/workbench.json.
"""

import argparse
import random
import tempfile
from itertools import accumulate
from math import inf
from pathlib import Path
from statistics import fmean, median

import msgspec

import harness
from benchmarks.common import MANIFEST, publish
from harness.measuring.trials.contender import ContenderResolver
from harness.system.messages import Observer
from harness.tools.predict.calibrate import find_cost_model

POLICIES = ["single", "buckets", "token-budget", "packed", "adaptive", "continuous"]
LOADS, CONFIRMED = [0.1, 0.3, 0.5, 0.7, 0.9, 1.1], [0.3, 0.7, 0.9]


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


def p95_by_load(command, trace, policies, loads, repeats):
    """For each load: each policy's median p95, the floor, and the share of runs that are valid."""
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
        yield {"load": load, **p95, "best": best, "floor": bound, "distance": p95[best] / bound}


def confirmed(folder, cost):
    """The map's two leaders and the baseline, on a trace of the same kind that is short enough."""
    trace, policies = write_trace(folder, cost, 250), ["single", "adaptive", "continuous"]
    sweeps = [
        p95_by_load(c, trace, policies, CONFIRMED, 3) for c in (harness.simulate, harness.run)
    ]
    for (load, said, bound, _), (_, seen, _, valid) in zip(*sweeps, strict=True):
        for policy in policies:
            figures = {"floor": bound, "predicted": said[policy], "measured": seen[policy]}
            yield {"load": load, "policy": policy, **figures, "valid_share": valid}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["map", "confirm"])
    parser.add_argument("--out")
    options = parser.parse_args()
    cost = find_cost_model(ContenderResolver(MANIFEST).engine(), Observer())
    with tempfile.TemporaryDirectory() as name:
        given = Path(name), cost
        if options.job == "map":
            publish(options.out, predicted_p95_ms=list(predicted_map(*given)))
        else:
            publish(options.out, confirmed_p95_ms=list(confirmed(*given)))
