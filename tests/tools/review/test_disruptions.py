"""A review's checks of cancellation, deadlines, a worker's death and the drain."""

from types import SimpleNamespace

from harness.scheduling.request import WORKER_DIED, Outcome
from harness.tools.review.report import DISRUPTED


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
