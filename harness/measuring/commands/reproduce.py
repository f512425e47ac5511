"""The published experiment, on the real model and on the virtual clock."""

import time
from statistics import median

import numpy as np

from harness.measuring.commands.command import Command
from harness.measuring.commands.experiment import Experiment
from harness.measuring.display.article import BURST_GAP_MS, FULL_BATCH_MS, LOAD, POLICIES
from harness.measuring.options import Options
from harness.measuring.records.result import Reproduction
from harness.measuring.trials.model_runner import ModelRunner
from harness.measuring.trials.workload import TokenisedTrace, stage
from harness.measuring.verdict.summary import Summary
from harness.model.model import load_manifest
from harness.scheduling.batch import Layout
from harness.scheduling.cost import PositionCost
from harness.scheduling.request import NS_PER_MS, Arrival
from harness.scheduling.virtual import exact_timing
from harness.system.places import builtins
from harness.traces.trace import Trace, open_trace

_BURST, _WIDTH = 8, 256
_OVERLONG_REPEATS = 60
_ARTICLE_SPEED = PositionCost(0, FULL_BATCH_MS * NS_PER_MS / (_BURST * _WIDTH))


@Command
def reproduce(experiment: Experiment, options: Options) -> Summary:
    """Run the published experiment, and show it beside the published figures."""
    match_load = options.match_load
    runner = ModelRunner(experiment.lineup(load_manifest(builtins("manifest")["minilm"])))
    experiment = experiment.with_policies(runner, POLICIES)
    trace, conditions = open_trace(builtins("trace")["article"]), experiment.plan.conditions
    tokenised = runner.admit(trace)
    published = stage(tokenised, conditions)
    gap_ms = _full_batch_ms(runner, tokenised) / LOAD if match_load else BURST_GAP_MS
    # Only the gap between bursts changes: within one, requests stay a millisecond apart.
    bursts = [
        divmod(at_ns, round(BURST_GAP_MS * NS_PER_MS)) for at_ns in published.scenario.arrival_ns
    ]
    times = [round(burst * gap_ms * NS_PER_MS) + offset_ns for burst, offset_ns in bursts]
    # The manifest, and not a policy, refuses the overlong input, so one policy shows that.
    workloads = [
        stage(tokenised, conditions, arrival_ns=times),
        stage(runner.admit(_overlong_among_others(trace)), conditions, role="check", policies=[0]),
    ]
    result = experiment.begin(runner, workloads)
    result.reproduction = Reproduction(burst_gap_ms=gap_ms, matched_load=match_load)
    # The virtual clock keeps the article's gap and speed, so that it is the same everywhere.
    result.scenarios.append(stage(tokenised, conditions, name="virtual", role="virtual").scenario)
    for number, info in enumerate(experiment.plan.policies):
        own = runner.lineup.contender(info.spec)
        trial = own.play(published.timetable, conditions, exact_timing(_ARTICLE_SPEED))
        trial.scenario, trial.policy = len(workloads), number
        result.virtual_trials.append(trial)
    return experiment.finish(runner, workloads, result)


def _full_batch_ms(runner: ModelRunner, tokenised: TokenisedTrace) -> float:
    rows = [np.frombuffer(row, np.int32) for row in tokenised.rows[:_BURST]]
    times_ms = []
    for _ in range(7):
        started_s = time.perf_counter()
        runner.engine.encode(rows, Layout.fixed(_WIDTH))
        times_ms.append((time.perf_counter() - started_s) * 1000)
    return median(times_ms[2:])  # The first calls load the model and grow its arena.


def _overlong_among_others(article: Trace) -> Trace:
    sentence = article.requests[0].text or ""
    texts = {
        "before": sentence,
        "overlong": " ".join([sentence] * _OVERLONG_REPEATS),
        "after": sentence,
    }
    return Trace("overlong", tuple(Arrival(name, 0, text) for name, text in texts.items()))
