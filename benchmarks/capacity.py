"""The measured capacity of every built-in policy and preset, on XQuAD's 80/20 mix.

python -m benchmarks.capacity xquad.en.json [--out results/capacity]

Arrivals are Poisson. The p95 limits are twice (questions) and four times (passages) the time of
one 256-token request on the stock graph, measured first.
"""

import argparse
from pathlib import Path

from benchmarks.common import MANIFEST, full_request_ms, study, xquad_mix
from harness.measuring.display.outline import page
from harness.measuring.options import Options
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.runner import Simulator
from harness.report.page import Place
from harness.report.terminal import show
from harness.report.text import make_console
from harness.scheduling.limits import ClassLimits, Limits
from harness.scheduling.specs import BUILT_IN
from harness.system.messages import Observer
from harness.tools.capacity.capacity import find_capacity
from harness.tools.predict.calibrate import find_cost_model
from harness.traces.making import Arrivals, make_trace

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("xquad")
    parser.add_argument("--policy", action="append", help="by default, all")
    parser.add_argument("--replay-s", type=float, default=12)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--predict-only", action="store_true")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()

    runner = Simulator(
        ContenderResolver(MANIFEST, 1, lambda engine: find_cost_model(engine, Observer()))
    )
    unit_ms = full_request_ms(ContenderResolver(MANIFEST, 1).engine())
    classes = {
        "question": ClassLimits(p95_ms=2 * unit_ms),
        "passage": ClassLimits(p95_ms=4 * unit_ms),
    }
    mix = xquad_mix(options.xquad, runner.model.tokenizer)
    trace = make_trace(Arrivals("poisson", 100), mix, requests=3000, name="XQuAD, 80/20")
    summary = find_capacity(
        study("capacity", options.out, limits=Limits(classes=classes), repeats=options.repeats),
        runner,
        options.policy or list(BUILT_IN),
        trace,
        Options(measure=not options.predict_only, replay_s=options.replay_s),
    )
    show(make_console(), page(summary).at(Place.FULL))
    print(f"\nOne 256-token request took {unit_ms:.1f} ms.\n{page(summary).verdict}")
