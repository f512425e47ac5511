"""How often the verdict is clear and right, on an idle machine and beside three busy loops.

python -m benchmarks.verdicts [PART ...] [--runs 10] [--out results/verdicts.json]

Every figure but those of `synthetic` comes from real trials. The parts are: synthetic, equal,
gain, bias, gate and memory. The statistics were fixed before any was run.
"""

import argparse
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import fmean, median

import harness
from benchmarks.common import MANIFEST, busy_loops, publish, study
from harness.measuring.metrics.runs import assess
from harness.measuring.records.result import Plan
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.loads import capacity_per_s
from harness.measuring.trials.model_runner import ModelRunner
from harness.measuring.trials.workload import stage
from harness.measuring.verdict.comparison import standing_of
from harness.measuring.verdict.statistics import paired_interval
from harness.scheduling.request import Arrival
from harness.scheduling.trial import Conditions
from harness.tools.compare.changes import at_speed
from harness.tools.logs.reading import read_trace
from harness.traces.trace import Trace, write_trace

EXPERIMENTS = 5000
FOLDER = Path(tempfile.mkdtemp())
ONE_WIDTH = "fixed:max_batch=1,max_wait_ms=0,width={}"
MACHINES = ("idle", "busy")


def poisson(policy, count, long_share, load=0.6):
    """A trace file that keeps `policy` busy for this share of the time."""
    draw, at_s, arrivals = random.Random(1), 0.0, []
    for number in range(count):
        at_s += draw.expovariate(1)
        tokens = draw.randint(100, 256) if draw.random() < long_share else draw.randint(8, 24)
        arrivals.append((str(number), at_s, tokens))
    runner = ModelRunner(ContenderResolver(MANIFEST, 1))
    runner.interleave = True
    at_once = Trace("t", tuple(Arrival(name, 0, tokens=n) for name, _, n in arrivals))
    rate = load * capacity_per_s(
        runner, runner.admit(at_once), *runner.describe([policy]), Conditions()
    )
    scale_ns = 1e9 * count / rate / at_s
    trace = Trace(
        "t", tuple(Arrival(name, round(s * scale_ns), tokens=n) for name, s, n in arrivals)
    )
    write_trace(trace, path := FOLDER / f"poisson-{count}.jsonl")
    return path


def run(**keywords):
    return harness.run(out=FOLDER / "run", force=True, **keywords).to_dict()


def log_ratios(document):
    baseline, challenger = (
        [r["latency_ms"]["p95"] for r in p["runs"]] for p in document["policies"]
    )
    return [math.log(ours / theirs) for ours, theirs in zip(challenger, baseline, strict=True)]


def default_runs(trace, policies, runs):
    """`runs` gives the count for each machine."""
    rows = []
    for machine, count in zip(MACHINES, runs, strict=True):
        started_s = time.monotonic()
        with busy_loops(machine == "busy"):
            documents = [run(trace=trace, policies=policies, seed=seed) for seed in range(count)]
        decisions = Counter(document["verdict"]["decision"] for document in documents)
        ratios = [ratio for document in documents for ratio in log_ratios(document)]
        trials = [r for document in documents for p in document["policies"] for r in p["runs"]]
        rows.append(
            {
                "machine": machine,
                **{name: decisions[name] for name in ("adopt", "keep", "inconclusive")},
                "rounds": len(ratios),
                "p95_ratio": math.exp(fmean(ratios)),
                "root_mean_square": math.sqrt(fmean(ratio**2 for ratio in ratios)),
                "invalid_trials": sum(not trial["valid"] for trial in trials),
                "waited_share": fmean(trial["health"]["waited_share"] for trial in trials),
                "seconds_a_run": (time.monotonic() - started_s) / count,
            }
        )
    return rows


def equal(options):
    runs = (options.runs, max(options.runs // 3, 1))
    return default_runs(poisson("single", 150, 0.2), ["single", "single"], runs)


def gain(options):
    policies = [ONE_WIDTH.format(width) for width in options.widths]
    return default_runs(poisson(policies[0], 60, 0), policies, (options.runs, options.runs))


def bias(options):
    """Each interleaved trial over the real-time one beside it, both at one yardstick speed."""
    runner, pairs = ModelRunner(ContenderResolver(MANIFEST, 1)), []
    plan = Plan(policies=runner.describe(["single", "buckets", "adaptive", "continuous"]))
    runner.interleave = True
    for trace in ("article", poisson("single", 150, 0.2, load=0.5)):
        workload = stage(runner.admit(read_trace(trace)), plan.conditions)
        for seed in range(options.runs // 2):
            turns = runner.together(
                [(workload, info) for info in plan.policies], seed, lambda *_: None
            )
            for number, trial in enumerate(turns):
                plain = runner.in_real_time((workload, plan.policies[number]), lambda *_: None)
                trial.policy = plain.policy = number
                ours, theirs = (assess(plan, workload.scenario, each) for each in (trial, plain))
                corrected = at_speed(plan, ours, plain.yardstick_ns)
                pairs.append(
                    (f"{Path(trace).stem}, {plan.policies[number].label}", corrected, ours, theirs)
                )
    rows = []
    for case in ["all", *dict.fromkeys(pair[0] for pair in pairs)]:
        for figure in ("p50", "p95"):
            chosen = [
                [getattr(r.metrics.latency_ms, figure) for r in p[1:]]
                for p in pairs
                if case in ("all", p[0])
            ]
            found = paired_interval(
                [math.log(each[0] / each[2]) for each in chosen], 1, anytime=False
            )
            raw = math.exp(fmean(math.log(each[1] / each[2]) for each in chosen))
            rows.append({"case": case, "figure": figure, **vars(found), "uncorrected": raw})
    return rows


def gate(options):
    """`compare --strict`, from a result made idle to one made busy, with the manual's flags."""
    trace, rows = poisson(ONE_WIDTH.format(80), 60, 0, load=0.4), []
    for seed in range(max(options.runs // 3, 1)):
        for name, width in (("a", 80), ("same", 80), ("slower", 97)):
            with busy_loops(name != "a"):
                keywords = {"repeats": 6, "seed": seed, "out": FOLDER / name, "force": True}
                harness.run(trace=trace, policy=ONE_WIDTH.format(width), **keywords)
        for name in ("same", "slower"):
            words = [sys.executable, "-m", "harness", "compare", FOLDER / "a", FOLDER / name]
            flags = ["--strict", "--objective", "encoder-time", "--threshold", "10%", "--json"]
            done = subprocess.run([*words, *flags], capture_output=True)
            document = json.loads(done.stdout)
            found = {change["figure"]: change for change in document["changes"]}
            rows.append(
                {
                    "change": name,
                    "status": done.returncode,
                    "decision": document["verdict"]["decision"],
                    "drift": document["drift"],
                    "encoder_ratio": found["encoder-time"]["ratio"],
                    "encoder_high": found["encoder-time"]["interval"][1],
                    "p95_ratio": found["p95"]["ratio"],
                    "p95_standing": found["p95"]["standing"],
                }
            )
    return rows


def memory(_options):
    """A hungry neighbour must not show in a policy's RSS."""
    rows = []
    for policies in (["single"], ["single", "fixed"]):
        found = run(trace="article", policies=policies, repeats=1)["policies"]
        peaks = [policy["runs"][0]["peak_rss_mb"] for policy in found]
        rows.append({"policies": " ".join(policies), "single_mb": peaks[0], "last_mb": peaks[-1]})
    return rows


def synthetic(_options):
    """Normal log ratios, judged as a default run judges them, for up to 60 rounds."""
    draw, plan = random.Random(0), study(repeats=None).plan

    def outcome(ratio, spread):
        ratios = []
        while len(ratios) < 60:
            ratios.append(draw.gauss(math.log(ratio), spread))
            if len(ratios) >= 3 and (found := standing_of(ratios, 1, plan)[0]) != "open":
                return found, len(ratios)
        return "open", len(ratios)

    rows = []
    for ratio in (1.0, 0.9):
        for spread in (0.03, 0.06, 0.1, 0.2):
            outcomes = [outcome(ratio, spread) for _ in range(EXPERIMENTS)]
            wins = 100 * sum(found == "wins" for found, _ in outcomes) / EXPERIMENTS
            rounds = median(count for _, count in outcomes)
            rows.append(
                {"true_ratio": ratio, "spread": spread, "wins_percent": wins, "rounds": rounds}
            )
    return rows


if __name__ == "__main__":
    parts = {each.__name__: each for each in (synthetic, equal, gain, bias, gate, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--widths", type=int, nargs=2, default=(80, 76), help="for the gain")
    parser.add_argument("--out")
    options = parser.parse_args()
    for name in options.parts:
        publish(options.out, **{name: parts[name](options)})
