"""A verdict says what is known, and no check passes beside evidence against it."""

import math
import random

import pytest
from msgspec.structs import replace

from harness.measuring.display.outline import page
from harness.measuring.metrics.runs import runs_of
from harness.measuring.records.result import Plan
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.runner import Simulator
from harness.measuring.verdict.answer import fields, verdict
from harness.measuring.verdict.comparison import standing_of
from harness.measuring.verdict.summary import summarise
from harness.measuring.verdict.warnings import caveats
from harness.scheduling.trial import Equality, Fault, Mismatch
from harness.tools.capacity.capacity import MeasuredSearch, _step
from harness.tools.capacity.record import CAPACITY, PolicyCapacity
from harness.tools.compare.changes import at_speed
from harness.tools.logs.reading import read_trace
from tests.measuring.commands.test_rounds import Runner, run
from tests.measuring.display import made
from tests.measuring.verdict.test_verdict import CALM, TWINS, check, limits
from tests.support import ARTICLE, cost_model, result


def test_a_gross_factor_in_two_rounds_is_called_worse_and_settles_it():
    summary = summarise(result(TWINS, [(0, 20)], [[1, 1], [1.6, 9]]))
    assert (summary.answer.decision, summary.contenders[1].comparison.worse) == ("keep", True)
    assert "higher under single #2 than under single in 2 of 2 rounds" in fields(summary).how_sure
    for speeds in ([[1], [9]], [[1, 1], [1.4, 9]]):
        found = summarise(result(TWINS, [(0, 20)], speeds)).contenders[1].comparison
        assert (found.standing, found.worse) == ("open", False)


def test_a_settled_challenger_is_measured_no_more_unless_the_rounds_were_given():
    specs = ["single", "fixed", "single"]
    run(runner := Runner(noise=0.2), specs, repeats=None)
    assert runner.ran.count("fixed") == 1 < runner.ran.count("single #2")
    run(runner := Runner(noise=0.2), specs, repeats=4)
    assert runner.ran.count("fixed") == 4


def test_the_default_runs_three_rounds_even_beyond_its_budget():
    summary = run(Runner(noise=0.3), TWINS, repeats=None, budget_s=1e-9, least_rounds=3)
    assert len(summary.result.trials) == 6


@pytest.mark.parametrize("spread", [0.03, 0.1])
def test_at_most_one_equal_challenger_in_a_hundred_wins(spread, float_variance):
    draw, plan = random.Random(0), Plan(policies=(), repeats=None)

    def wins():
        ratios = [draw.gauss(0, spread) for _ in range(30)]
        found = (standing_of(ratios[:rounds], 1, plan)[0] for rounds in range(3, 31))
        return next((each for each in found if each != "open"), None) == "wins"

    assert sum(wins() for _ in range(1000)) <= 10


def test_a_busy_machine_gives_a_remark_and_a_job_on_another_cpu_spoils_nothing():
    stored = result(TWINS, ARTICLE, limits=limits(short=1000))
    for trial in stored.trials:
        trial.health = replace(CALM, other_cpus=1.0, waited_share=0.001)
    assert all(each.valid for each in runs_of(stored, stored.trials))
    for trial in stored.trials:
        trial.method, trial.clock, trial.pinned_cpus = "interleaved", "cpu", [0]
        trial.health = replace(CALM, other_cpus=2.0, waited_share=0.5, stolen_share=0.3)
    summary = summarise(stored)
    assert summary.answer.decision == "keep"
    assert "waited for a CPU 50% of their time, which the CPU clock" in str(caveats(summary))
    assert page(summary).subtitle.endswith("interleaved, cpu clock")


def test_a_swap_fails_the_tolerance_too():
    stored = result(["single"], ARTICLE)
    wrong = [Mismatch("r1", "misplaced", 0.28, "r2")]
    stored.trials[0].equality = Equality(
        passed=False,
        compared=64,
        max_abs_diff=0.28,
        min_cosine=0.1,
        tolerance=1e-5,
        mismatches=wrong,
    )
    assert check(summarise(stored), 0, "tolerance").passed is False


def test_coverage_and_limits_need_a_valid_trial():
    stored = result(["single"], ARTICLE, kind="review", limits=limits(short=1000))
    for trial in stored.trials:
        trial.health = replace(CALM, other_cpus=2.0)
    summary = summarise(stored)
    assert (summary.shared_checks[1].passed, summary.answer.decision) == (
        None,
        "inconclusive",
    )


def test_failed_calls_are_not_said_to_pass_the_gates():
    faults = tuple(Fault("raise", 400 * n) for n in range(3))
    told = verdict(summarise(result(["longest"], ARTICLE, conditions={"faults": faults}))).sentence
    assert "pass" not in told and "37.5% of the requests are lost" in told


def test_a_counted_figure_is_an_objective_even_at_zero():
    answer = summarise(result(["longest", "packed"], ARTICLE, objective="padding")).answer
    assert (answer.decision, answer.policy) == ("adopt", "packed")
    assert summarise(result(TWINS, ARTICLE, objective="outcomes")).answer.decision == "keep"


def capacity_with(change):
    stored = made.capacity_result(40)
    for row in CAPACITY.of(stored).policies:
        row.points[:] = [change(point, place) for place, point in enumerate(row.points)]
    return summarise(stored)


def test_an_invalid_capacity_says_inconclusive_in_its_sentence_too():
    told = verdict(summary := capacity_with(lambda point, _: replace(point, valid=False)))
    assert "A replay that sets a rate was invalid" in str(caveats(summary))
    assert told.decision == "inconclusive" and told.sentence.startswith("Inconclusive: ")


def test_a_miss_at_a_lower_load_is_said_with_the_limit_that_broke():
    summary = capacity_with(
        lambda point, place: replace(point, basis="measured", passed=place > 0, broke="short p95")
    )
    assert "but not at the lower rate of 20.00." in str(caveats(summary))
    assert fields(summary).cost.startswith("Just above its highest rate, under single, short p95.")


@pytest.mark.parametrize("predicted", [0.05, 0.3, 5.0])
def test_the_measured_search_steps_from_a_wrong_prediction_and_bisects(predicted):
    runner, trace = (
        Simulator(ContenderResolver("minilm"), cost_model()),
        read_trace("near-capacity"),
    )
    plan = Plan(policies=runner.describe(["single"]), repeats=1, limits=limits(short=150))
    guess = PolicyCapacity(policy=0, basis="predicted", load=predicted, rate_per_s=1, points=[])
    search = MeasuredSearch(plan, runner, trace, guess, 1e6)
    while search.next_load():
        _step(plan, runner, [search], lambda *_: None)
    low, high = search.row().range_per_s
    assert 1 < high / low <= 1.08 and 3 <= len(search.points) <= 12
    assert all(point.passed == (point.rate_per_s <= low) for point in search.points)
    assert min((p for p in search.points if not p.passed), key=lambda p: p.load).broke.endswith(
        "over the limit of 150 ms"
    )


@pytest.mark.parametrize(
    ("spec", "share"), [("single", 0.01), ("adaptive", 0.3), ("continuous", 0.3)]
)
def test_correcting_for_speed_follows_the_queue_and_does_not_just_divide(spec, share):
    draw, at, arrivals = random.Random(2), 0.0, []
    for _ in range(600):
        arrivals.append((at := at + draw.expovariate(1 / 9), draw.choice([12, 12, 12, 150])))
    stored = result([spec], arrivals, [[1, 1.2]])
    stored.trials[1].yardstick_ns = 1.2
    usual, slow = runs_of(stored, stored.trials)
    p95 = [each.metrics.latency_ms.p95 for each in (usual, slow, at_speed(stored.plan, slow, 1.0))]
    assert abs(math.log(p95[2] / p95[0])) < share * math.log(p95[1] / 1.2 / p95[0])


def test_no_padding_at_all_ranks_first_where_the_baseline_fails():
    specs = ["fixed", "buckets", "single"]
    stored = result(specs, ARTICLE, objective="padding", limits=limits(short=100))
    assert summarise(stored).answer.policy == "single"


def test_a_figure_of_zero_gives_no_ratio():
    kept, won = (
        summarise(result(specs, ARTICLE, [[1, 1, 1]] * 2, objective="padding")).answer.lead
        for specs in (["single", "buckets"], ["buckets", "single"])
    )
    assert (kept.interval, kept.note) == (None, "the other's figure is already zero")
    assert (won.interval, won.note) == (None, "only its padding share is zero")
    assert kept.worse and won.standing == "wins"


def test_an_open_verdict_names_what_could_settle_it():
    def remedy(stored):
        return fields(summarise(stored)).next

    noisy = result(TWINS, ARTICLE[:8], [[1, 1, 1], [0.7, 1.0, 0.8]], repeats=3)
    assert remedy(noisy).startswith("batch-budget run --repeats ")
    assert remedy(replace(noisy, basis="predicted")) == "batch-budget run"
    noisy.trials[0].health = replace(CALM, cpus=0.5)
    assert remedy(noisy).startswith("Remove the cause of the invalid trials")
    overloaded = result(TWINS, ARTICLE[:8], conditions={"max_queue": 2})
    assert remedy(overloaded).endswith("For single, raise --max-queue.")


def test_a_rate_is_not_said_both_to_hold_and_to_miss():
    def change(point, place):
        rate = (40, 40.02, 80, 90)[place]
        return replace(point, basis="measured", load=rate / 20, rate_per_s=rate, passed=place != 1)

    assert "but not at the lower rate of 40.02." in str(caveats(capacity_with(change)))
