"""How much faster than real time the simulator runs, and how it scales with a trace.

python -m benchmarks.simulation [--out results/simulation.json]

Each case runs in a fresh process. Its time covers staging the trace, the simulation and its
figures; its memory is the growth of the process's peak RSS over those and the trace itself.
"""

import argparse
import multiprocessing
import resource
import time

from benchmarks.common import MANIFEST, publish
from harness.measuring.records.result import Plan
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.loads import capacity_per_s
from harness.measuring.trials.runner import Simulator
from harness.measuring.trials.workload import stage
from harness.scheduling.request import NS_PER_S
from harness.scheduling.trial import Conditions
from harness.system.messages import Observer
from harness.tools.predict.calibrate import find_cost_model
from harness.traces.lengths import parse_lengths
from harness.traces.making import Arrivals, make_trace

LIKE_XQUAD = parse_lengths("mixed:8-22=0.8,70-225=0.2")


def case(model, spec, requests, utilisation):
    runner = Simulator(ContenderResolver(MANIFEST), model)
    sample = runner.admit(make_trace(Arrivals("poisson", 1), LIKE_XQUAD, requests=1000))
    rate = utilisation * capacity_per_s(
        runner, sample, runner.describe(["single"])[0], Conditions()
    )
    # With a drain this long, an overloaded run works off its whole backlog.
    plan = Plan(policies=runner.describe([spec]), conditions=Conditions(drain_ms=1e9))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    inputs = runner.admit(make_trace(Arrivals("poisson", rate), LIKE_XQUAD, requests=requests))
    started = time.perf_counter()
    run = runner.run(plan, stage(inputs, plan.conditions), 0, 0)
    seconds = time.perf_counter() - started
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return seconds, grown, run.scenario.duration_ns / NS_PER_S


def fresh(*arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(case, arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out")
    options = parser.parse_args()
    model = find_cost_model(ContenderResolver(MANIFEST, 1).engine(), Observer())
    speed, scale = [], []
    for spec in ("single", "longest", "buckets", "adaptive"):
        seconds, _, replay_s = fresh(model, spec, 100_000, 0.7)
        speed.append(
            {"policy": spec, "us_a_request": seconds * 10, "times_as_fast": replay_s / seconds}
        )
    for spec in ("buckets", "adaptive"):
        for utilisation in (0.7, 3.0):
            # A run of a second or two is at the mercy of the machine, so it is the median of three.
            small = sorted(fresh(model, spec, 100_000, utilisation) for _ in range(3))[1]
            large = fresh(model, spec, 1_000_000, utilisation)
            scale.append(
                {
                    "policy": spec,
                    "load": utilisation,
                    "seconds_for_a_million": large[0],
                    "time_ratio": large[0] / small[0],
                    "memory_ratio": large[1] / small[1],
                }
            )
    publish(options.out, speed=speed, scale=scale)
