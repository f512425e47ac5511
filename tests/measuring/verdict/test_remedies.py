"""The next step for a policy that fails names the cause."""

import pytest
from msgspec.structs import replace

from harness.measuring.verdict.advice import next_steps
from harness.measuring.verdict.summary import summarise
from harness.scheduling.limits import read_limits
from harness.scheduling.trial import Conditions, Fault
from tests.support import ARTICLE, result, script

SPARSE = [(100 * n, 10) for n in range(8)]
LET_PASS = "let short requests pass long ones, as continuous does"


def first_step(spec, arrivals, limit, **conditions):
    limits = read_limits(f"short:p95={limit}")
    stored = result([spec], arrivals, [[1]], conditions=conditions, limits=limits)
    step = next_steps(summarise(stored))[0]
    assert step.policy == spec
    return step


def test_expired_requests_get_the_remedy_for_where_their_time_went():
    step = first_step("single", script(ARTICLE, dict.fromkeys(range(64), 20)), 999, deadline_ms=20)
    assert step.mechanism.startswith("its lost requests spend")
    assert step.mechanism.endswith("waiting for a worker") and step.change == LET_PASS


@pytest.mark.parametrize(
    ("spec", "max_queue", "setting"),
    [
        ("single", 2, "--max-queue"),
        ("tei", 2, "--max-queue"),
        ("tei:max_concurrent_requests=2", None, "max_concurrent_requests"),
    ],
)
def test_a_full_queue_names_the_limit_that_was_met(spec, max_queue, setting):
    step = first_step(spec, ARTICLE, 999, max_queue=max_queue)
    assert step.mechanism.endswith("rejected (queue full)") and step.change == f"raise {setting}"


def test_padding_is_blamed_for_what_never_finished():
    step = first_step("fixed", ARTICLE[:8], 999, drain_ms=5)
    assert "did not complete" in step.symptom and step.change.startswith("cut the padding")


def test_an_injected_fault_is_blamed_for_what_failed():
    step = first_step("single", SPARSE, 99, faults=(Fault("raise", 0),))
    assert step.change == "run without --fault"


@pytest.mark.parametrize(
    ("spec", "arrivals", "limit", "cause", "change"),
    [
        ("longest:max_wait_ms=50", SPARSE, 9, "waiting for company", "lower max_wait_ms"),
        ("single", ARTICLE, 9, "waiting for a worker", LET_PASS),
        ("fixed", ARTICLE, 50, "are padding", "cut the padding"),
        ("single", SPARSE, 1, "100% of their time running", "raise --threads"),
    ],
)
def test_late_requests_get_the_remedy_for_where_their_time_went(
    spec, arrivals, limit, cause, change
):
    step = first_step(spec, arrivals, limit)
    assert step.mechanism.endswith(cause) and step.change.startswith(change)


def test_a_limit_on_all_requests_is_explained_by_the_late_ones_of_every_class():
    (step,) = next_steps(summarise(result(["single"], SPARSE, [[1]], limits=read_limits("p95=1"))))
    assert step.change.startswith("raise --threads")


def test_a_policy_that_passes_gets_none():
    stored = result(["fixed", "single"], ARTICLE, limits=read_limits("short:p95=100"))
    assert [step.policy for step in next_steps(summarise(stored))] == ["fixed"]


def test_no_step_points_to_a_policy_that_fails_in_the_same_result():
    def change(*others):
        stored = result(["fixed", *others], ARTICLE, limits=read_limits("short:p95=1"))
        return next_steps(summarise(stored))[0].change

    assert change() == "cut the padding, as packed does"
    assert change("packed") == "cut the padding, as buckets does"
    assert change("packed", "buckets:max_batch=2") == "cut the padding"


def test_a_full_queue_names_the_limit_for_bulk_calls_or_the_servers_own():
    limits = read_limits("short:p95=999")
    stored = result(["single"], ARTICLE, [[1]], conditions={"max_queue": 2}, limits=limits)
    stored.plan = replace(stored.plan, conditions=Conditions(max_queue=99, max_bulk_queue=2))
    stored.scenarios[0] = replace(stored.scenarios[0], bulk=list(range(64)))
    assert next_steps(summarise(stored))[0].change == "raise --max-bulk-queue"
    stored.plan = replace(stored.plan, conditions=Conditions())
    stored.trials[0].batches = None
    assert next_steps(summarise(stored))[0].change == "raise its own limit on the queue"
