import math
import random

import pytest
from msgspec.structs import replace

from harness.measuring.metrics.objective import Objective
from harness.measuring.records.result import Verdict
from harness.measuring.verdict import warnings
from harness.measuring.verdict.summary import summarise
from harness.scheduling.limits import ClassLimits, Limits
from harness.scheduling.trial import Equality, Fault, Health, Mismatch
from harness.system.errors import InputError
from harness.tools.retrieval.report import Retrieval, RetrievalScore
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
    ruling = summarise(result(TWINS, ARTICLE, [EVEN, FASTER])).ruling
    assert ruling.decision == "adopt"
    assert (ruling.chosen.label, round(ruling.reason.comparison.interval.ratio, 2)) == (
        "single #2",
        0.77,
    )


def test_less_padding_alone_wins_nothing():
    sparse = [(100 * n, 100 + 28 * (n % 2)) for n in range(20)]
    ruling = summarise(result(["fixed:max_batch=1,width=128", "buckets"], sparse)).ruling
    assert (ruling.decision, ruling.policy) == ("keep", "fixed:max_batch=1,width=128")
    assert (ruling.reason.saves, round(ruling.reason.comparison.interval.ratio, 2)) == (
        "padding",
        2.09,
    )


@pytest.mark.parametrize("speeds", [[EVEN, [0.6, 1.4, 0.7, 1.3, 0.8]], [[1], [0.5]]])
def test_noise_or_a_single_round_is_inconclusive(speeds):
    summary = summarise(result(TWINS, ARTICLE, speeds))
    assert (summary.ruling.decision, summary.failed) == ("inconclusive", False)


def test_the_objective_decides():
    def decision(objective):
        return summarise(
            result(["single", "buckets"], ARTICLE, objective=objective)
        ).ruling.decision

    assert [decision(name) for name in ("p95", "short:p95", "encoder-time")] == [
        "keep",
        "adopt",
        "adopt",
    ]
    with pytest.raises(InputError, match="--objective speed is unknown"):
        Objective.parse("speed")


def test_a_challenger_wins_when_only_it_passes_the_gates():
    ruling = summarise(result(["single", "buckets"], ARTICLE, limits=limits(short=30))).ruling
    assert (ruling.decision, ruling.policy) == ("adopt", "buckets")
    assert (ruling.reason.baseline.label, ruling.reason.baseline.check.name) == (
        "single",
        "short p95",
    )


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
    assert (summary.ruling.decision, summary.failed) == ("keep", True)
    assert summary.ruling.reason.check.evidence.first_astray.belongs_to == "r2"


def test_none_passes_is_a_failure():
    summary = summarise(result(["single", "buckets"], ARTICLE, limits=limits(long=1)))
    assert (summary.ruling.decision, summary.ruling.policy, summary.failed) == (
        "none_passes",
        None,
        True,
    )


def test_the_error_budget_counts_queue_full_rejections():
    stored = result(["single"], ARTICLE, conditions={"max_queue": 4}, limits=limits(0.01))
    assert check(summarise(stored), 0, "error budget").status == "fail"


def test_dropping_requests_is_no_way_to_save_encoder_time():
    stored = result(["longest", "tei:max_concurrent_requests=2"], ARTICLE, objective="encoder-time")
    ruling = summarise(stored).ruling
    assert ruling.decision == "keep"
    assert isinstance(ruling.reason.comparison.note, Dropped)


def test_a_baseline_that_never_finishes_loses_to_one_that_does():
    stored = result(["fixed", "single"], ARTICLE, conditions={"drain_ms": 100})
    assert summarise(stored).ruling.decision == "adopt"


def test_a_gate_without_evidence_says_so():
    summary = summarise(result(["single"], ARTICLE, limits=limits(query=5)))
    for name in ("query p95", "overlong input", "retrieval quality", "tolerance"):
        assert check(summary, 0, name).status == "not_applicable"


def test_an_overlong_request_that_ran_fails_its_gate():
    stored = result(["single"], [(0, 10)])
    stored.scenarios[0].length[0] = 302
    assert check(summarise(stored), 0, "overlong input").status == "fail"
    refused = result(["single"], script([(0, 10), (0, 302)], refusals={1: "overlong"}))
    assert check(summarise(refused), 0, "overlong input").status == "pass"


def test_lost_recall_fails_gate_three():
    stored = result(TWINS, ARTICLE)
    score = RetrievalScore(
        policy=0, manifest="m", changes_contract=False, recall={10: 0.9}, mrr=0.8, agreement=1,
        min_cosine=1, mean_cosine=1, refused=0, truncated=0,
    )  # fmt: skip
    stored.retrieval = Retrieval("set", 9, 9, [score, replace(score, policy=1, recall={10: 0.88})])
    assert [check(summarise(stored), n, "retrieval quality").status for n in (0, 1)] == [
        "pass",
        "fail",
    ]


def test_a_starving_policy_fails_with_its_class_and_oldest_age():
    summary = summarise(result(["adaptive", SHORT_FIRST], STREAM, [[1], [1]]))
    found = check(summary, 1, "no starved class")
    assert (check(summary, 0, "no starved class").status, found.status) == ("pass", "fail")
    (starving,) = [each.symptom for each in summary.advice if isinstance(each.symptom, Starving)]
    assert found.evidence.worst.class_name == starving.class_name == "long"
    assert 3000 <= starving.oldest_age_ms < 3100


def test_a_review_with_a_gap_in_its_provenance_or_coverage_passes_nobody():
    stored = result(["single"], ARTICLE, kind="review", limits=limits(short=1000))
    assert summarise(stored).ruling.decision == "keep"
    stored.scenarios.append(replace(stored.scenarios[0], name="bursts"))
    assert summarise(stored).ruling.reason.evidence == evidence.NotRun([("single", "bursts")], True)
    stored.provenance = replace(stored.provenance, versions={})
    assert summarise(stored).ruling.reason.evidence == evidence.Unrecorded(["versions"])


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
    assert (summary.ruling.decision, summary.failed) == ("inconclusive", False)
    found = summary.caveats[0]
    assert (found.invalid, found.trials, found.doubts[0].kind) == (5, 10, cause)
    assert [doubt.figure for doubt in found.doubts] == list(symptom.values())


def test_a_thin_class_is_told_how_many_it_needs():
    (few,) = summarise(result(["single"], ARTICLE)).caveats
    counted = {figure.class_name: count for figure, count in few.counted.items()}
    assert (few.needed, counted) == ({"p95": 90}, {None: 64, "short": 32, "long": 16, "medium": 16})


@pytest.mark.parametrize(
    ("spec", "arrivals", "change"),
    [
        ("fixed", ARTICLE, Remedy("pad_to_longest")),
        ("longest", ARTICLE, Remedy("separate_lengths")),
        ("buckets", [(100 * n, 10) for n in range(20)], Remedy("lower", "max_wait_ms")),
        ("single", [(n, 50) for n in range(90)], Remedy("raise", "--workers")),
        ("single", ARTICLE, None),
    ],
)
def test_advice_names_the_one_thing_to_change(spec, arrivals, change):
    advice = summarise(result([spec], arrivals)).advice
    assert [found.remedy for found in advice] == ([change] if change else [])


def test_a_limit_at_the_common_value_rarely_lets_a_policy_beat_itself():
    draw, stored = random.Random(0), result(TWINS, [(0, 20)], [[1] * 5] * 2, limits=limits(short=3))

    def decision():
        for trial in stored.trials:
            trial.end_ns = [round(3e6 * math.exp(draw.gauss(0, 0.1 / math.sqrt(2))))]
        return summarise(stored).ruling.decision

    decisions = [decision() for _ in range(100)]
    assert "inconclusive" in decisions
    assert decisions.count("adopt") <= 5


@pytest.mark.parametrize(("rounds", "decision"), [(1, "inconclusive"), (3, "adopt")])
def test_even_a_gross_miss_is_not_adopted_on_one_round(rounds, decision):
    stored = result(["fixed", "single"], ARTICLE, [[1] * rounds] * 2, limits=limits(short=100))
    assert summarise(stored).ruling.decision == decision


@pytest.mark.parametrize("given", [None, limits(short=2.5)])
def test_no_policy_is_adopted_beside_an_interval_that_includes_a_loss(given):
    stored = result(TWINS, [(0, 20)], [[1] * 3, [0.1, 0.6, 0.65]], repeats=3, limits=given)
    ruling = summarise(stored).ruling
    assert (ruling.decision, ruling.lead.interval.high > 1) == ("inconclusive", True)
    assert ruling.lead.rounds_to_settle(anytime=False) == 7


def test_a_baseline_cannot_win_by_dropping_its_traffic():
    ruling = summarise(result(["tei:max_concurrent_requests=8", "single"], [(0, 20)] * 64)).ruling
    assert (ruling.decision, ruling.policy) == ("adopt", "single")
    assert ruling.reason.comparison.note == "baseline_unbounded"


@pytest.mark.parametrize("specs", [["fixed", "single"], ["single", "fixed"]])
def test_invalid_timings_decide_no_gate(specs):
    stored = result(specs, ARTICLE, limits=limits(short=100))
    for trial in stored.trials:
        trial.health = replace(CALM, other_cpus=trial.policy)
    assert summarise(stored).ruling.decision == "inconclusive"


def test_other_work_on_a_large_host_spoils_no_trial_under_a_small_quota():
    stored = result(["single"], ARTICLE)
    stored.trials[0].health = replace(CALM, allowed_cpus=64, other_cpus=10)
    assert summarise(stored).contenders[0].runs[0].valid


def test_a_mistyped_class_is_warned_of():
    found = summarise(result(["single"], ARTICLE, limits=limits(shrot=1))).caveats[0]
    assert found == warnings.UnknownClass("shrot", ["short", "long", "medium"])


def test_lost_requests_are_remarked_on_even_without_limits():
    ruling = summarise(result(["fixed"], script(ARTICLE, dict.fromkeys(range(64), 1)))).ruling
    assert ruling.decision == "inconclusive"
    assert ruling.remarks == [Incomplete(1)]


def test_verification_fails_when_a_request_gets_no_vector():
    stored = result(["longest"], ARTICLE, [[1]], "verify", {"faults": (Fault("raise", 0),)})
    summary = summarise(stored)
    assert summary.failed
    assert len(summary.ruling.reason.first.evidence.lost_ids) == 8


def test_a_stored_verdict_that_todays_rules_overturn_is_shown():
    stored = result(["single"], ARTICLE)
    stored.verdict = Verdict("none_passes", None, "No policy passed.")
    assert summarise(stored).caveats[-1] == warnings.Overturned(stored.verdict)
