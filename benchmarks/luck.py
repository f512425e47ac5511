"""How often the interval for other traffic covers the ratio of a very long simulation.

python -m benchmarks.luck [--seeds 200] [--out results/luck.json]

Arrivals are Poisson, and a fifth of the texts are long. Trials are simulated at a fixed cost, so
the figures do not depend on the machine. A trace with no interval counts as not covered.
"""

import argparse
import random
from statistics import median

from benchmarks.common import publish
from harness.measuring.metrics.objective import Objective
from harness.measuring.metrics.runs import assess
from harness.measuring.records.result import Plan, PolicyInfo, Scenario
from harness.measuring.verdict.comparison import compare
from harness.scheduling.cost import PositionCost
from harness.scheduling.loading import load_policy
from harness.scheduling.replay import Timetable
from harness.scheduling.request import Request, length_band
from harness.scheduling.virtual import exact_timing, play_virtual

POLICIES = ("single", "buckets", "adaptive")
PAIRS = ((1, 0), (2, 0), (2, 1))
LOADS = (0.3, 0.5, 0.7)
SIZES, VERY_LONG = (150, 1000), 100_000
FIGURES = ("p95", "p50", "short:p95")
COST = PositionCost()
PLAN = Plan(policies=tuple(PolicyInfo(spec=spec, label=spec) for spec in POLICIES))


def runs(size, load, seed):
    """One for each policy. `load` is a share of what `single` can serve."""
    draw, at_ns, requests = random.Random(f"{size} {load} {seed}"), 0.0, []
    for index in range(size):
        at_ns += draw.expovariate(load / COST.padded_ns(1, 0.8 * 16 + 0.2 * 178))
        length = draw.randint(100, 256) if draw.random() < 0.2 else draw.randint(8, 24)
        requests.append(Request(str(index), length, round(at_ns), length_band(length), index=index))
    keys = ("id", "class_name", "length", "arrival_ns")
    columns = {key: [getattr(request, key) for request in requests] for key in keys}
    scenario = Scenario(name="", trace="", trace_digest="", inputs_digest="", **columns)
    timetable, timing = Timetable(requests, 256), exact_timing(COST)
    trials = (play_virtual(timetable, load_policy(p), p, PLAN.conditions, timing) for p in POLICIES)
    return [assess(PLAN, scenario, trial) for trial in trials]


def comparisons(played):
    return {
        (name, a, b): compare(PLAN, [played[a]], [played[b]], figure=Objective.parse(name))
        for name in FIGURES
        for a, b in PAIRS
    }


def coverage(load, seeds):
    long = comparisons(runs(VERY_LONG, load, 0))
    for size in SIZES:
        traces = [
            {key: each.traffic_interval for key, each in comparisons(runs(size, load, n)).items()}
            for n in range(seeds)
        ]
        for (name, a, b), whole in long.items():
            ratio = whole.interval.ratio
            known = [found for trace in traces if (found := trace[name, a, b])]
            yield {
                "figure": name,
                "pair": f"{POLICIES[a]} / {POLICIES[b]}",
                "load": load,
                "requests": size,
                "long_ratio": ratio,
                "covered": sum(each.low <= ratio <= each.high for each in known) / seeds,
                "no_interval": seeds - len(known),
                "median_high_over_low": median(each.high / each.low for each in known),
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--out")
    options = parser.parse_args()
    publish(options.out, coverage=[row for load in LOADS for row in coverage(load, options.seeds)])
