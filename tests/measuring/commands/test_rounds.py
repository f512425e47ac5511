"""Rounds, saving and resuming, on a runner whose trials are virtual."""

import random

import pytest

from harness.measuring.commands.experiment import Experiment
from harness.measuring.commands.run import run_on
from harness.measuring.records.result import Plan
from harness.measuring.records.store import read_result
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.runner import Simulator
from harness.scheduling.limits import ClassLimits, Limits
from harness.system.errors import InputError
from harness.tools.logs.reading import read_trace
from tests.support import cost_model


class Runner(Simulator):
    basis = "measured"

    def __init__(self, stop_after=None, noise=0.0):
        super().__init__(ContenderResolver("minilm"), cost_model())
        self.ran, self.stop_after, self.noise = [], stop_after, noise

    def trial(self, workload, policy, seed, tick):
        if len(self.ran) == self.stop_after:
            raise KeyboardInterrupt
        self.ran.append(policy.label)
        scale = 1 + self.noise * random.Random(len(self.ran)).random()
        return super().trial(workload, policy, seed, tick, scale)


def run(
    runner,
    specs=("single", "fixed", "buckets"),
    folder=None,
    resumed=None,
    trace="article",
    flags=(),
    **plan,
):
    words = ["batch-budget", *flags]
    experiment = Experiment("run", words, Plan(policies=(), **plan), folder, resumed=resumed)
    return run_on(experiment, runner, specs, read_trace(trace), 1.0)


def order(**plan):
    run(runner := Runner(), **plan)
    return runner.ran


def test_each_round_runs_every_policy_in_a_seeded_order():
    rounds = [tuple(order()[start : start + 3]) for start in range(0, 15, 3)]
    assert {frozenset(each) for each in rounds} == {frozenset({"single", "fixed", "buckets"})}
    assert len(set(rounds)) > 1
    assert order() == order() != order(seed=1)


def test_an_interrupted_run_keeps_its_trials_and_resumes_with_the_rest(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(first := Runner(stop_after=4), folder=tmp_path)
    stored = read_result(tmp_path)
    assert (len(stored.trials), stored.finished) == (4, False)
    run(second := Runner(), folder=tmp_path, resumed=stored)
    assert first.ran + second.ran == order()
    assert read_result(tmp_path).finished


def test_resuming_something_else_is_refused(tmp_path):
    stored = run(Runner(), repeats=1).result
    with pytest.raises(InputError, match="other policies"):
        run(Runner(), ["single"], tmp_path, stored, repeats=1)
    with pytest.raises(InputError, match="other trace or load"):
        run(Runner(), folder=tmp_path, resumed=stored, trace="bursts", repeats=1)


def test_auto_stops_once_the_verdict_is_clear_and_takes_longer_in_noise():
    def rounds(specs, noise):
        summary = run(Runner(noise=noise), specs, repeats=None)
        assert summary.answer.decision != "inconclusive"
        return len(summary.result.trials) // 2

    assert rounds(["single", "fixed"], 0) <= 5 < rounds(["single", "single"], 0.3)


def test_auto_stops_when_its_budget_is_spent():
    summary = run(Runner(noise=0.3), ["single", "single"], repeats=None, budget_s=1e-9)
    assert (len(summary.result.trials), summary.answer.decision) == (2, "inconclusive")


def test_the_default_budget_yields_to_a_leader_that_a_few_more_rounds_settle():
    def outcome(least_rounds, flags=()):
        runner, specs = Runner(noise=0.05), [f"fixed:width={n}" for n in (256, 200, 240)]
        plan = {"repeats": None, "budget_s": 1e-9, "least_rounds": least_rounds}
        summary = run(runner, specs, objective="encoder-time", flags=flags, **plan)
        return summary.answer.decision, sorted(len(each.runs) for each in summary.contenders)

    decision, (other, leader, baseline) = outcome(3)
    assert (decision, other) == ("adopt", 3) and 3 < leader == baseline <= 6
    assert outcome(1) == ("inconclusive", [1, 1, 1])
    assert outcome(3, ["--budget-s", "1e-9"]) == ("inconclusive", [3, 3, 3])


def test_near_capacity_is_set_from_the_baselines_own_capacity():
    for baseline in ("single", "single:max_wait_ms=0"), ("packed",):
        summary = run(Runner(), baseline, trace="near-capacity", repeats=1)
        assert 0.8 < summary.contenders[0].runs[0].metrics.utilisation <= 1
    slow, fast = (
        run(Runner(), [name], trace="near-capacity", repeats=1) for name in ("fixed", "single")
    )
    assert slow.result.scenarios[0].load < fast.result.scenarios[0].load / 2


def test_an_objective_for_a_class_that_is_not_there_is_refused():
    with pytest.raises(InputError, match=r"no such class\. Did you mean short"):
        run(Runner(), objective="shrot:p95")


def test_a_resumed_policy_keeps_the_cost_model_that_it_began_with(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(Runner(stop_after=1), ["adaptive"], tmp_path)
    (later := Runner()).lineup.set_cost(later.engine, None)
    assert run(later, ["adaptive"], tmp_path, read_result(tmp_path)).result.finished
    assert later.lineup.contender("adaptive").cost == cost_model()


def test_some_limit_must_apply_but_an_absent_class_is_allowed_beside_one_that_does():
    def limits(name, **overall):
        return Limits(classes={name: ClassLimits(p95_ms=1)}, **overall)

    with pytest.raises(InputError, match=r"no class shrot.*Did you mean short"):
        run(Runner(), limits=limits("shrot"))
    with pytest.raises(InputError, match="no class query, so its limit would check nothing"):
        run(Runner(), limits=limits("query"))
    assert not run(Runner(), limits=limits("query", p95_ms=9000), repeats=1).failed


def test_a_challenger_that_is_far_worse_leaves_after_one_round():
    ran = order(repeats=None)
    assert ran.count("fixed") == 1 < ran.count("buckets") == ran.count("single")


def test_rounds_go_to_the_baseline_the_best_and_the_next_best():
    specs = ["fixed", "single", *(f"fixed:width={n}" for n in (170, 200, 230))]
    run(runner := Runner(), specs, repeats=None, objective="encoder-time")
    baseline, best, second, *beaten = map(runner.ran.count, specs)
    assert baseline == best == second >= 3 > max(beaten)


def test_a_third_challenger_leaves_after_one_round_only_if_it_is_far_behind_the_leader():
    def rounds(width):
        specs = [f"fixed:width={n}" for n in (256, 170, 175, width)]
        run(runner := Runner(), specs, repeats=None, objective="encoder-time")
        return runner.ran.count(specs[-1])

    assert rounds(230) == 1 < rounds(190)
