"""The next step for a policy that fails names the cause."""

import pytest
from msgspec.structs import replace

from harness.measuring.verdict.summary import summarise
from harness.scheduling.limits import read_limits
from harness.scheduling.trial import Conditions, Fault
from tests.support import ARTICLE, result, script

SPARSE = [(100 * n, 10) for n in range(8)]
WORKERS = Remedy("raise", "--workers")


def first_step(spec, arrivals, limit, **conditions):
    limits = read_limits(f"short:p95={limit}")
    stored = result([spec], arrivals, [[1]], conditions=conditions, limits=limits)
    step = summarise(stored).next_steps[0]
    assert step.policy == spec
    return step


def test_a_lone_expired_request_is_named():
    step = first_step("single", script([(0, 200), (1, 10)], {1: 2}), 99)
    assert (step.cause.outcome, step.cause.first_id) == ("expired", "r1")
    assert step.remedy == Remedy("trace_deadline")


def test_many_expired_requests_get_a_second_way_out():
    step = first_step("single", script(ARTICLE, dict.fromkeys(range(64), 20)), 999, deadline_ms=20)
    assert step.cause.outcome == "expired"
    assert step.remedy == Remedy("raise", "--deadline-ms", Remedy("let_short_pass"))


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
    assert (step.cause.reason, step.remedy.setting) == ("queue_full", setting)


def test_padding_is_blamed_for_what_never_finished():
    step = first_step("fixed", ARTICLE[:8], 999, drain_ms=5)
    assert (step.cause.outcome, step.remedy) == ("unfinished", Remedy("pad_less"))


def test_an_injected_fault_is_blamed_for_what_failed():
    step = first_step("single", SPARSE, 99, faults=(Fault("raise", 0),))
    assert isinstance(step.cause, Lost) and step.cause.fault_injected
    assert step.remedy == Remedy("without", "--fault")


@pytest.mark.parametrize(
    ("spec", "arrivals", "limit", "part", "remedy"),
    [
        (
            "longest:max_wait_ms=50",
            SPARSE,
            9,
            "waiting for company",
            Remedy("lower", "max_wait_ms"),
        ),
        ("single", ARTICLE, 9, "waiting for a worker", Remedy("let_short_pass")),
        ("fixed", ARTICLE, 50, "running", Remedy("cut_padding")),
    ],
)
def test_late_requests_get_the_remedy_for_where_their_time_went(
    spec, arrivals, limit, part, remedy
):
    step = first_step(spec, arrivals, limit)
    assert (step.cause.part, step.remedy) == (part, remedy)


def test_a_request_that_is_late_even_alone_needs_threads():
    step = first_step("single", SPARSE, 1)
    assert (step.cause, step.remedy) == (Late("running", 1, False), Remedy("threads"))


def test_a_limit_on_all_requests_is_explained_by_the_late_ones_of_every_class():
    step = summarise(result(["single"], SPARSE, [[1]], limits=read_limits("p95=1"))).next_steps[0]
    assert (step.cause, step.remedy) == (Late("running", 1, False), Remedy("threads"))


def test_a_policy_that_passes_gets_none():
    stored = result(["fixed", "single"], ARTICLE, limits=read_limits("short:p95=100"))
    assert [step.policy for step in summarise(stored).next_steps] == ["fixed"]


def test_a_full_queue_names_the_limit_for_bulk_calls_or_the_servers_own():
    limits = read_limits("short:p95=999")
    stored = result(["single"], ARTICLE, [[1]], conditions={"max_queue": 2}, limits=limits)
    stored.plan = replace(stored.plan, conditions=Conditions(max_queue=99, max_bulk_queue=2))
    stored.scenarios[0] = replace(stored.scenarios[0], bulk=list(range(64)))
    assert summarise(stored).next_steps[0].remedy == Remedy("raise", "--max-bulk-queue", WORKERS)
    stored.trials[0].batches = None
    assert summarise(stored).next_steps[0].remedy.action == "server_queue"
