import math
import random

import pytest
from msgspec.structs import replace

from harness.measuring.metrics.objective import Objective
from harness.measuring.metrics.runs import describe_invalid
from harness.measuring.records.result import Verdict
from harness.measuring.verdict.advice import advice, next_steps
from harness.measuring.verdict.answer import fields
from harness.measuring.verdict.summary import summarise
from harness.measuring.verdict.warnings import caveats
from harness.report.page import Place
from harness.scheduling.limits import ClassLimits, Limits
from harness.scheduling.trial import Equality, Fault, Health, Mismatch
from harness.system.errors import InputError
from harness.tools.retrieval.report import SCORES, Retrieval, RetrievalScore
from tests.support import ARTICLE, SHORT_FIRST, result, script

TWINS = ["single", "single"]
EVEN, FASTER = [1, 1.1, 0.9, 1.2, 1], [0.8, 0.87, 0.73, 0.97, 0.79]
CALM = Health(lateness_p50_ms=0.1, lateness_p95_ms=0.2, lateness_max_ms=1, cpus=2, other_cpus=0)
STREAM = [(0, 20), (0.5, 200)] + [(2.5 * n, 20) for n in range(1, 1200)]


def limits(error_budget=0.0, **p95_ms):
    classes = {name: ClassLimits(p95_ms=limit) for name, limit in p95_ms.items()}
    return Limits(error_budget=error_budget, classes=classes)


def check(summary, policy, name):
    return next(found for found in summary.contenders[policy].checks if found.name == name)


def test_a_repeatable_gain_is_adopted_despite_drift():
    answer = summarise(result(TWINS, ARTICLE, [EVEN, FASTER])).answer
    assert answer.decision == "adopt"
    assert (answer.chosen.label, round(answer.lead.interval.ratio, 2)) == (
        "single #2",
        0.77,
    )


def test_less_padding_alone_wins_nothing():
    sparse = [(100 * n, 100 + 28 * (n % 2)) for n in range(20)]
    answer = summarise(result(["fixed:max_batch=1,width=128", "buckets"], sparse)).answer
    assert (answer.decision, answer.policy) == ("keep", "fixed:max_batch=1,width=128")
    assert round(answer.lead.interval.ratio, 2) == 2.09


@pytest.mark.parametrize("speeds", [[EVEN, [0.6, 1.4, 0.7, 1.3, 0.8]], [[1], [0.5]]])
def test_noise_or_a_single_round_is_inconclusive(speeds):
    summary = summarise(result(TWINS, ARTICLE, speeds))
    assert (summary.answer.decision, summary.failed) == ("inconclusive", False)


def test_the_objective_decides():
    def decision(objective):
        return summarise(
            result(["single", "buckets"], ARTICLE, objective=objective)
        ).answer.decision

    assert [decision(name) for name in ("p95", "short:p95", "encoder-time")] == [
        "keep",
        "adopt",
        "adopt",
    ]
    with pytest.raises(InputError, match="--objective speed is unknown"):
        Objective.parse("speed")


def test_a_challenger_wins_when_only_it_passes_the_gates():
    answer = summarise(result(["single", "buckets"], ARTICLE, limits=limits(short=30))).answer
    assert (answer.decision, answer.policy) == ("adopt", "buckets")
    assert (answer.lead.figure.name, answer.lead.standing) == ("short p95", "wins")


def test_a_faster_policy_that_fails_a_gate_does_not_win():
    stored = result(TWINS, ARTICLE, [EVEN, FASTER])
    stored.trials[-1].equality = Equality(
        passed=False,
        compared=64,
        max_abs_diff=0.2,
        min_cosine=0.1,
        tolerance=1e-5,
        failed=1,
        mismatches=[Mismatch("r1", "misplaced", 0.2, "r2")],
    )
    summary = summarise(stored)
    assert (summary.answer.decision, summary.failed) == ("keep", True)
    assert "Under single #2, r1 holds the vector of r2." in fields(summary).why
    assert "once is enough" in fields(summary).how_sure


def test_none_passes_is_a_failure():
    summary = summarise(result(["single", "buckets"], ARTICLE, limits=limits(long=1)))
    assert (summary.answer.decision, summary.answer.policy, summary.failed) == (
        "none_passes",
        None,
        True,
    )


def test_the_error_budget_counts_queue_full_rejections():
    stored = result(["single"], ARTICLE, conditions={"max_queue": 4}, limits=limits(0.01))
    assert check(summarise(stored), 0, "error budget").passed is False


def test_dropping_requests_is_no_way_to_save_encoder_time():
    stored = result(["longest", "tei:max_concurrent_requests=2"], ARTICLE, objective="encoder-time")
    answer = summarise(stored).answer
    assert answer.decision == "keep"
    assert answer.ranking[1].comparison.note == "it lost 62% of the requests, against 0%"


def test_a_baseline_that_never_finishes_loses_to_one_that_does():
    stored = result(["fixed", "single"], ARTICLE, conditions={"drain_ms": 100})
    assert summarise(stored).answer.decision == "adopt"


def test_a_gate_without_evidence_says_so():
    summary = summarise(result(["single"], ARTICLE, limits=limits(query=5)))
    for name in ("query p95", "overlong input", "retrieval quality", "tolerance"):
        assert check(summary, 0, name).passed is None


def test_an_overlong_request_that_ran_fails_its_gate():
    stored = result(["single"], [(0, 10)])
    stored.scenarios[0].length[0] = 302
    assert check(summarise(stored), 0, "overlong input").passed is False
    refused = result(["single"], script([(0, 10), (0, 302)], refusals={1: "overlong"}))
    assert check(summarise(refused), 0, "overlong input").passed is True


def test_lost_recall_fails_gate_three():
    stored = result(TWINS, ARTICLE)
    score = RetrievalScore(
        policy=0, manifest="m", changes_contract=False, recall={10: 0.9}, mrr=0.8, agreement=1,
        min_cosine=1, mean_cosine=1, refused=0, truncated=0,
    )  # fmt: skip
    worse = replace(score, policy=1, recall={10: 0.88})
    SCORES.put(stored, Retrieval("set", 9, 9, [score, worse]))
    found = [check(summarise(stored), n, "retrieval quality").passed for n in (0, 1)]
    assert found == [True, False]


def test_a_starving_policy_fails_with_its_class_and_its_wait():
    summary = summarise(result(["adaptive", SHORT_FIRST], STREAM, [[1], [1]]))
    found = check(summary, 1, "no starved class")
    assert (check(summary, 0, "no starved class").passed, found.passed) == (True, False)
    (step,) = next_steps(summary)
    assert step.symptom == found.finding and found.finding.startswith("class long starved")
    assert 3000 <= summary.contenders[1].runs[0].metrics.queue_age_max_ms < 3100


def test_a_review_with_a_gap_in_its_provenance_or_coverage_passes_nobody():
    stored = result(["single"], ARTICLE, kind="review", limits=limits(short=1000))
    assert summarise(stored).answer.decision == "keep"
    stored.scenarios.append(replace(stored.scenarios[0], name="bursts"))
    assert fields(summarise(stored)).why.endswith("these have not run: single at bursts.")
    stored.provenance = replace(stored.provenance, versions={})
    assert fields(summarise(stored)).why.endswith("the result lacks dependency versions.")
    assert summarise(stored).answer.decision == "none_passes"


@pytest.mark.parametrize(
    ("symptom", "cause"),
    [
        ({"lateness_p95_ms": 40}, "late_ms"),
        ({"other_cpus": 1.0}, "other_cpus"),
        ({"stolen_share": 0.3}, "stolen_share"),
        ({"throttled_share": 0.2}, "throttled_share"),
        ({"cpus": 0.5}, "too_few_cpus"),
    ],
)
def test_invalid_trials_say_why_and_win_nothing(symptom, cause):
    stored = result(TWINS, ARTICLE, [EVEN, FASTER])
    for trial in stored.trials:
        trial.health = replace(CALM, **symptom) if trial.policy else CALM
    summary = summarise(stored)
    assert (summary.answer.decision, summary.failed) == ("inconclusive", False)
    (reason,) = summary.contenders[1].runs[0].invalid_because
    assert (reason.kind, reason.figure) == (cause, *symptom.values())
    told = caveats(summary)[0].text
    assert told.startswith("5 of 10 trials are invalid") and describe_invalid(reason) in told


@pytest.mark.parametrize(("limit_ms", "in_brief"), [(1000, False), (50, True)])
def test_too_few_requests_are_warned_of_in_brief_only_near_a_limit(limit_ms, in_brief):
    (few,) = caveats(summarise(result(["single"], ARTICLE, limits=limits(short=limit_ms))))
    assert "a p95 needs 90 short requests, and a run has 32" in few.text
    assert (Place.BRIEF in few.place, Place.FULL in few.place) == (in_brief, True)


@pytest.mark.parametrize(
    ("spec", "arrivals", "change"),
    [
        ("fixed", ARTICLE, "cut the padding, as packed does"),
        ("longest", ARTICLE, "cut the padding, as packed does"),
        ("buckets", [(100 * n, 10) for n in range(20)], "lower max_wait_ms"),
        ("single", [(n, 50) for n in range(90)], "raise --workers, or lower the rate"),
    ],
)
def test_advice_names_the_one_thing_to_change_and_none_for_the_answer(spec, arrivals, change):
    (found,) = advice(summarise(result(["single", spec], arrivals, [[0.1] * 3, [1] * 3])))
    assert (found.policy.removesuffix(" #2"), found.change) == (spec, change)


def test_a_limit_at_the_common_value_rarely_lets_a_policy_beat_itself():
    draw, stored = random.Random(0), result(TWINS, [(0, 20)], [[1] * 5] * 2, limits=limits(short=3))

    def decision():
        for trial in stored.trials:
            trial.end_ns = [round(3e6 * math.exp(draw.gauss(0, 0.1 / math.sqrt(2))))]
        return summarise(stored).answer.decision

    decisions = [decision() for _ in range(100)]
    assert "inconclusive" in decisions
    assert decisions.count("adopt") <= 5


@pytest.mark.parametrize(("rounds", "decision"), [(1, "inconclusive"), (3, "adopt")])
def test_even_a_gross_miss_is_not_adopted_on_one_round(rounds, decision):
    stored = result(["fixed", "single"], ARTICLE, [[1] * rounds] * 2, limits=limits(short=100))
    assert summarise(stored).answer.decision == decision


@pytest.mark.parametrize("given", [None, limits(short=2.5)])
def test_no_policy_is_adopted_beside_an_interval_that_includes_a_loss(given):
    stored = result(TWINS, [(0, 20)], [[1] * 3, [0.1, 0.6, 0.65]], repeats=3, limits=given)
    answer = summarise(stored).answer
    assert (answer.decision, answer.lead.interval.high > 1) == ("inconclusive", True)
    assert answer.lead.rounds_to_settle(anytime=False) == 7


def test_a_baseline_cannot_win_by_dropping_its_traffic():
    answer = summarise(result(["tei:max_concurrent_requests=8", "single"], [(0, 20)] * 64)).answer
    assert (answer.decision, answer.policy) == ("adopt", "single")
    assert (answer.lead.figure.name, answer.lead.standing) == ("outcomes", "wins")


@pytest.mark.parametrize("specs", [["fixed", "single"], ["single", "fixed"]])
def test_invalid_timings_decide_no_gate(specs):
    stored = result(specs, ARTICLE, limits=limits(short=100))
    for trial in stored.trials:
        trial.health = replace(CALM, other_cpus=trial.policy)
    assert summarise(stored).answer.decision == "inconclusive"


def test_other_work_on_a_large_host_spoils_no_trial_under_a_small_quota():
    stored = result(["single"], ARTICLE)
    stored.trials[0].health = replace(CALM, allowed_cpus=64, other_cpus=10)
    assert summarise(stored).contenders[0].runs[0].valid


def test_a_mistyped_class_is_warned_of():
    found = caveats(summarise(result(["single"], ARTICLE, limits=limits(shrot=1))))[0]
    assert "shrot check nothing" in found.text and "Did you mean short" in found.text


def test_lost_requests_are_remarked_on_even_without_limits():
    summary = summarise(result(["fixed"], script(ARTICLE, dict.fromkeys(range(64), 1))))
    assert summary.answer.decision == "inconclusive"
    assert "Under fixed, 100.0% of the requests are lost." in fields(summary).cost
    assert fields(summary).next.endswith("For fixed, lower max_wait_ms.")


def test_an_unfinished_result_stays_with_a_sound_baseline():
    stored = result(["longest", "single", "buckets"], ARTICLE, [[1], [1], []])
    answer = summarise(stored).answer
    assert (answer.decision, answer.policy) == ("inconclusive", "longest")


def test_verification_fails_when_a_request_gets_no_vector():
    stored = result(["longest"], ARTICLE, [[1]], "verify", {"faults": (Fault("raise", 0),)})
    summary = summarise(stored)
    assert summary.failed
    assert (
        "failed for longest: 8 requests failed or never finished, first r0" in fields(summary).why
    )


def test_a_stored_verdict_that_todays_rules_overturn_is_shown():
    stored = result(["single"], ARTICLE)
    stored.verdict = Verdict("none_passes", None, "No policy passed.")
    assert caveats(summarise(stored))[-1].text.endswith("judged it otherwise: No policy passed.")
