"""The `compare` command."""

import math
from pathlib import Path

import pytest
from msgspec.structs import replace
from scipy.stats import ttest_ind

from harness.measuring.metrics.runs import runs_of
from harness.scheduling.trial import Health
from tests.conftest import ROOT
from tests.measuring.display import made


@pytest.fixture
def compare(command):
    return lambda a, b, *flags: command(
        "compare", made.store(a, Path("a")), made.store(b, Path("b")), *flags
    )


def single(**options):
    return made.make_result(("single",), **({"rounds": 5} | options))


def change(ran, figure):
    return next(each for each in ran.json["changes"] if each["figure"] == figure)


@pytest.mark.parametrize(
    ("options", "flags", "status", "opening"),
    [
        ({"slowdown": 1.3}, [], 1, "Regression: under single on load 1, p95 went from"),
        ({"slowdown": 1.3}, ["--threshold", "0.5"], 0, "No regression beyond 50%."),
        ({"slowdown": 1.3}, ["--threshold", "10%"], 1, "Regression"),
        ({"slowdown": 1.3}, ["--objective", "peak-rss"], 0, "No regression"),
        ({"slowdown": 1.3}, ["--objective", "short:p50"], 1, "Regression"),
        ({"slowdown": 0.7}, [], 0, "No regression beyond 5%, and a gain"),
        ({"slowdown": 1.3, "rounds": 1}, [], 0, "Inconclusive"),
    ],
)
def test_only_a_shown_regression_beyond_the_threshold_exits_1(
    compare, options, flags, status, opening
):
    ran = compare(single(), single(**options), *flags)
    assert ran.status == status
    assert ran.out.splitlines()[-1].startswith(opening)


def test_a_worse_estimate_within_the_noise_is_no_regression(compare):
    ran = compare(single(), single(slowdown=1.2, noise=0.6, rounds=3), "--json")
    found = change(ran, "p95")
    assert found["interval"][0] < 1 < 1.05 < found["ratio"]
    assert (ran.status, ran.json["verdict"]["decision"]) == (0, "inconclusive")


def test_the_interval_is_welchs_on_the_runs_logarithms(compare):
    a, b = single(), single(slowdown=1.1, noise=0.05, rounds=4)
    logs = [[math.log(run.metrics.latency_ms.p95) for run in runs_of(r, r.trials)] for r in (b, a)]
    wanted = map(math.exp, ttest_ind(*logs, equal_var=False).confidence_interval())
    found = change(compare(a, b, "--json"), "p95")
    assert found["interval"] == pytest.approx(list(wanted))
    assert found["ratio"] == pytest.approx(found["b"] / found["a"])


def test_dropping_requests_cannot_pass_for_speed(compare):
    ran = compare(single(), single(max_queue=2), "--objective", "encoder-time", "--json")
    assert change(ran, "encoder-time")["standing"] == "better"
    assert (change(ran, "p95")["b"], change(ran, "p95")["standing"]) == (None, "worse")
    assert (ran.status, change(ran, "not completed")["standing"]) == (1, "worse")


def test_a_wrong_vector_is_a_regression_at_any_threshold(compare):
    b = single()
    b.trials[0].equality = replace(b.trials[0].equality, passed=False, failed=2)
    ran = compare(single(), b, "--threshold", "900%")
    assert ran.status == 1 and "wrong vectors went from 0 to 2" in ran.out


def test_invalid_trials_are_no_evidence(compare):
    b = single(slowdown=2)
    for trial in b.trials:
        trial.health = Health(
            lateness_p50_ms=0, lateness_p95_ms=0, lateness_max_ms=0, cpus=2, other_cpus=1.5
        )
    ran = compare(single(), b)
    assert ran.status == 0 and "no valid trial" in ran.out.splitlines()[-1]


def test_what_differs_in_provenance_is_listed_and_nothing_else(compare):
    b = made.make_result(("buckets", "single"), threads=2)
    b.provenance = replace(b.provenance, versions={"onnxruntime": "1.23.0"}, cpu="Other CPU")
    ran = compare(single(rounds=3), b, "--json")
    assert [tuple(each.values()) for each in ran.json["differences"]] == [
        ("machine", "cpu", "Test CPU", "Other CPU"),
        ("versions", "onnxruntime", "1.22.0", "1.23.0"),
        ("conditions", "threads", "1", "2"),
    ]
    assert {each["policy"] for each in ran.json["changes"]} == {"single"}
    assert "Only B has buckets" in ran.err and "The CPU differs" in ran.err


def test_long_values_are_not_cut_to_look_alike(compare):
    a, b = single(), single()
    for result, middle in ((a, "OLD"), (b, "NEW")):
        result.provenance = replace(result.provenance, system=f"{'x ' * 20}{middle}{' x' * 20}")
    assert {"OLD", "NEW"} <= set(compare(a, b).out.split())


def test_two_lone_policies_are_compared_whatever_their_names(compare):
    ran = compare(single(), made.make_result(("fixed",)))
    assert ran.status == 1 and "single → fixed" in ran.out


@pytest.mark.parametrize(("rate", "status"), [(30, 1), (39.5, 0), (50, 0)])
def test_a_lower_capacity_is_a_regression(compare, rate, status):
    assert compare(made.capacity_result(40), made.capacity_result(rate)).status == status


@pytest.mark.parametrize(
    ("make", "flags", "told"),
    [
        (single, ["--threshold", "5"], "Write 0.05"),
        (single, ["--threshold", "nan"], "Write 0.05"),
        (single, ["--objective", "speed"], "--objective speed is unknown"),
        (single, ["--objective", "absent:p95"], "do not both hold absent p95"),
        (lambda: made.make_result(("fixed", "buckets")), [], "share no policy"),
        (made.capacity_result, [], "no like runs"),
    ],
)
def test_what_cannot_be_compared_is_a_usage_error(compare, make, flags, told):
    ran = compare(single(), make(), *flags)
    assert ran.status == 2 and told in ran.err


def test_a_generation_result_is_refused(command):
    ran = command("compare", ROOT / "results/generation", ROOT / "results/generation")
    assert ran.status == 2 and "token-generation" in ran.err


def with_yardstick(result, slowdown, method="real-time"):
    for trial in result.trials:
        trial.yardstick_ns, trial.method = 2e6 * slowdown, method
    return result


@pytest.mark.parametrize(("machine", "status"), [(1.3, 0), (1.0, 1)])
def test_the_yardstick_tells_a_slower_machine_from_a_slower_change(compare, machine, status):
    a, b = with_yardstick(single(), 1), with_yardstick(single(slowdown=1.3), machine)
    ran = compare(a, b, "--strict", "--objective", "encoder-time", "--json")
    assert (ran.status, ran.json["drift"]) == (status, pytest.approx(machine))


def test_results_of_different_methods_are_compared_uncorrected_with_a_remark(compare):
    b = with_yardstick(single(slowdown=1.3), 1.3, "interleaved")
    ran = compare(with_yardstick(single(), 1), b)
    assert ran.status == 1 and "B's is interleaved, so no time is corrected" in ran.out


def test_strict_passes_only_what_is_shown_to_be_no_worse(compare):
    assert compare(single(), single(), "--strict").status == 0
    assert compare(single(), single(rounds=1), "--strict").status == 1


def test_a_changed_manifest_comes_first_and_fails_strict(compare):
    b = single()
    b.provenance = replace(b.provenance, manifest_digest="another")
    ran = compare(single(), b, "--strict")
    assert ran.status == 1 and ran.out.splitlines()[-1].startswith("The manifest changed")
    assert ran.out.index("The manifest changed") < ran.out.index("What differs")


def test_a_gross_regression_and_a_counted_figure_need_no_second_round(compare):
    assert compare(single(rounds=1), single(rounds=1, slowdown=5)).status == 1
    a, b = (made.make_result((name,), rounds=1) for name in ("single", "fixed"))
    assert compare(a, a, "--strict", "--objective", "padding").status == 0
    assert compare(a, b, "--objective", "occupied-positions").status == 1


def test_a_rise_from_zero_is_a_regression_with_no_ratio(compare):
    a, b = (made.make_result((name,), rounds=1) for name in ("single", "longest"))
    ran = compare(a, b, "--objective", "padding", "--json")
    assert ran.status == 1 and change(ran, "padding")["ratio"] is None
    assert ran.json["verdict"]["sentence"].endswith("padding went from 0.0% to 60.8%.")


def test_results_that_do_not_hold_the_objective_do_not_pass(compare):
    ran = compare(made.refused_result(), made.refused_result(), "--strict")
    assert ran.status == 2 and "do not both hold p95" in ran.err


def test_verifications_that_compared_no_vector_do_not_pass(compare):
    ran = compare(made.refused_result(kind="verify"), made.refused_result(kind="verify"))
    assert ran.status == 2 and "no like runs" in ran.err
