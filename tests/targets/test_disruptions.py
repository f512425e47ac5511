"""A review's checks of cancellation, deadlines, a worker's death and the drain."""

from types import SimpleNamespace

import harness
from harness.analysis.disruptions import DISRUPTED, disruptions
from harness.core.request import WORKER_DIED, Outcome
from tests.conftest import ROOT


def judged(*requests):
    ids, outcomes, reasons = zip(*requests, strict=True)
    scenario = SimpleNamespace(role="check", trace=DISRUPTED, id=ids)
    run = SimpleNamespace(
        scenario=scenario, trial=SimpleNamespace(outcome=outcomes, reason=reasons)
    )
    return {name: passed for name, passed, _ in disruptions([run])}


def test_a_check_fails_if_a_bystander_is_lost_and_shows_nothing_if_nobody_was_struck():
    assert judged(
        ("cancellation-1", Outcome.CANCELLED, None),
        ("cancellation-2", Outcome.UNFINISHED, None),
        ("deadlines-1", Outcome.COMPLETED, None),
        ("worker_death-1", Outcome.FAILED, WORKER_DIED),
        ("worker_death-2", Outcome.COMPLETED, None),
    ) == {"cancellation": False, "deadlines": None, "a worker's death": True}


def test_a_review_that_was_stored_without_them_says_that_they_were_not_tested():
    document = harness.load_result(ROOT / "tests/samples/result-1-review.json").to_dict()
    assert {"cancellation", "deadlines", "worker_death", "drain"} <= set(document["not_tested"])
