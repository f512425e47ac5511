"""Predicted p50 and p95 against the median of real replays, after the yardstick's correction.

python -m benchmarks.prediction xquad.en.json AzureLLMInferenceTrace_conv.csv [--out FILE]

Each seed draws other traces, and gets a calibration of its own. With --engine, it is a shorter
study of that engine at up to 70% load, which needs no second file.
"""

import argparse
from functools import partial
from statistics import median

from benchmarks.common import MANIFEST, publish, study, xquad_mix
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.loads import capacity_per_s
from harness.measuring.trials.runner import Simulator
from harness.scheduling.request import offered_per_s
from harness.scheduling.trial import Conditions
from harness.system.messages import Observer
from harness.tools.logs.reading import import_trace, read_trace
from harness.tools.predict.calibrate import calibrate
from harness.tools.predict.record import PREDICTIONS
from harness.tools.predict.simulate import simulate_on
from harness.traces.making import make_trace
from harness.traces.options import Recipe, Window

POLICIES = ("single", "longest", "buckets", "adaptive", "continuous")
SHARES = {"XQuAD": (0.3, 0.7), "Azure": (0.5,), "article": (0.5,)}
ENGINE_CASES = (("single", 0.3), ("single", 0.7), ("token-budget", 0.5), ("continuous", 0.7))


def engine_cases(options, runner, seed):
    mix = xquad_mix(options.xquad, runner.model.tokenizer)
    trace = make_trace(Recipe("poisson", 1, requests=options.requests), mix, seed)
    inputs, own_per_s = runner.admit(trace), offered_per_s(trace.arrival_ns)
    for spec, share in ENGINE_CASES:
        (info,) = runner.describe([spec])
        load = capacity_per_s(runner, inputs, info, Conditions()) / own_per_s
        yield "XQuAD", trace, spec, share * load, share


def cases(options, runner, seed):
    """Each policy at shares of its own capacity; and, apart, `longest` overloaded."""
    mix = xquad_mix(options.xquad, runner.model.tokenizer)
    shapes = {
        "XQuAD": make_trace(Recipe("poisson", 1, requests=options.requests), mix, seed),
        "Azure": import_trace(options.azure, window=Window(limit=options.requests), contents=mix),
        "article": read_trace("article"),
    }
    for name, trace in shapes.items():
        inputs, own_per_s = runner.admit(trace), offered_per_s(trace.arrival_ns)
        loads = {
            info.spec: capacity_per_s(runner, inputs, info, Conditions()) / own_per_s
            for info in runner.describe(POLICIES)
        }
        for spec, load in loads.items():
            for share in SHARES[name]:
                yield name, trace, spec, share * load, share
        if name != "article":
            yield (
                name,
                trace,
                "longest",
                0.7 * loads["single"],
                0.7 * loads["single"] / loads["longest"],
            )


def cells(summary):
    (found,) = PREDICTIONS.of(summary.result)
    for figure in ("p50", "p95"):
        predicted = getattr(found, f"{figure}_ms")
        corrected = getattr(found.replayed, f"corrected_{figure}_ms")
        measured = getattr(found.replayed, f"{figure}_ms")
        yield {
            "figure": figure,
            "measured_ms": measured,
            "error_percent": 100 * (corrected / measured - 1),
            "uncorrected_percent": 100 * (predicted / measured - 1),
            "drift": found.replayed.drift,
            "cost_ratio": found.replayed.cost_ratio,
        }


def overall(name, rows):
    errors = [abs(row["error_percent"]) for row in rows]
    return {
        "cases": name,
        "count": len(rows),
        "median_percent": median(errors),
        "worst_percent": max(errors),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("xquad")
    parser.add_argument("azure", nargs="?")
    parser.add_argument("--engine")
    parser.add_argument("--requests", type=int, default=150)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--out")
    options = parser.parse_args()
    if not (options.azure or options.engine):
        parser.error("give the Azure trace, or --engine")
    find_cost, rows = partial(calibrate, seconds=None, observer=Observer()), []
    plan = study("simulate", repeats=options.repeats, interleave=True)
    for seed in options.seeds:
        lineup = ContenderResolver(MANIFEST, 1, find_cost, options.engine or "onnxruntime")
        runner, chosen = Simulator(lineup), engine_cases if options.engine else cases
        for name, trace, spec, load, share in chosen(options, runner, seed):
            case = {"seed": seed, "trace": name, "policy": spec, "share": share}
            summary = simulate_on(plan, runner, [spec], trace, load, True)
            rows += [case | cell for cell in cells(summary)]
    summaries = [overall("up to 70%", [row for row in rows if row["share"] <= 0.7])]
    if overloaded := [row for row in rows if row["share"] > 0.7]:
        summaries.append(overall("overloaded", overloaded))
    publish(options.out, cases=rows, overall=summaries)
