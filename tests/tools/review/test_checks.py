"""Each check of a review can fail, and none passes on nothing."""

import pytest
from msgspec.structs import replace

from harness.measuring.verdict.gates import PROBES
from harness.measuring.verdict.summary import summarise
from harness.measuring.verdict.warnings import caveats
from harness.scheduling.limits import read_limits
from harness.scheduling.request import QUEUE_FULL, WORKER_DIED, Outcome
from harness.scheduling.trial import Equality, Mismatch
from harness.tools.compare.changes import compare_results
from harness.tools.retrieval.report import SCORES, Retrieval, RetrievalScore
from harness.tools.review.report import DISRUPTED, DRAINED, KILLED
from tests.measuring.verdict.test_verdict import CALM, STREAM
from tests.support import ARTICLE, SHORT_FIRST, play, result, scenario, script

SERVED = Outcome.COMPLETED, None
LEFT = Outcome.UNFINISHED, "queued"
RIGHT = Equality(passed=True, compared=8, max_abs_diff=0, min_cosine=1, tolerance=1e-5)
SCORE = RetrievalScore(
    policy=0, manifest="m", changes_contract=False, recall={10: 0.9}, mrr=0.8, agreement=1,
    min_cosine=1, mean_cosine=1, refused=0, truncated=0,
)  # fmt: skip
ENDINGS = {
    DISRUPTED: {
        "cancellation-1": (Outcome.CANCELLED, None),
        "cancellation-2": SERVED,
        "deadlines-1": (Outcome.EXPIRED, None),
        "deadlines-2": SERVED,
        "deadlines-4": SERVED,
    },
    KILLED: {"worker_death-1": (Outcome.FAILED, WORKER_DIED), "worker_death-2": SERVED},
    DRAINED: {"drain-1": SERVED, "drain-2": SERVED, "drain-5": LEFT},
    PROBES: {"probe": SERVED, "overlong": (Outcome.REJECTED, "overlong")},
}


def add_check(stored, name, played, trial, **columns):
    for policy in range(len(stored.plan.policies)):
        stored.trials.append(replace(trial, scenario=len(stored.scenarios), policy=policy))
    stored.scenarios.append(replace(scenario(played, name, "check"), trace=name, **columns))


def review(**changed):
    """It passes every check, but for the endings that are changed."""
    limits = read_limits("short:p95=100")
    stored = result(["single", "single"], ARTICLE[:8], [[1], [1]], "review", limits=limits)
    for trial in stored.trials:
        trial.equality = RIGHT
    for name, endings in ENDINGS.items():
        lengths = [(0, 302 if request == "overlong" else 9) for request in endings]
        played = script(lengths, refusals={1: "overlong"} if name == PROBES else None)
        trial = play("single", played)
        ends = [changed.get(request, usual) for request, usual in endings.items()]
        trial.outcome, trial.reason = map(list, zip(*ends, strict=True))
        add_check(stored, name, played, trial, id=list(endings))
    SCORES.put(stored, Retrieval("set", 9, 9, [SCORE, replace(SCORE, policy=1)]))
    return stored


def checks(stored):
    summary = summarise(stored)
    return {each.name: each for each in (*summary.shared_checks, *summary.contenders[1].checks)}


def ending(request, outcome=LEFT):
    return lambda: review(**{request: outcome})


def spoilt(spoil):
    def make():
        spoil(stored := review())
        return stored

    return make


def wrong(problem, other=None):
    found = replace(RIGHT, passed=False, mismatches=[Mismatch("r1", problem, 0.2, other)])
    return spoilt(lambda stored: setattr(stored.trials[1], "equality", found))


def with_no_cpu(stored):
    stored.provenance = replace(stored.provenance, cpu="")


def with_a_strict_limit(stored):
    stored.plan = replace(stored.plan, limits=read_limits("short:p95=1"))


FAULTS = {
    "provenance": spoilt(with_no_cpu),
    "coverage": spoilt(lambda s: s.scenarios.append(replace(s.scenarios[0], name="bursts"))),
    "ID mapping": wrong("misplaced", "r2"),
    "tolerance": wrong("different"),
    "overlong input": ending("overlong", SERVED),
    "retrieval quality": spoilt(
        lambda s: SCORES.of(s).scores.insert(0, replace(SCORE, recall={10: 1}))
    ),
    "answered": ending("probe"),
    "cancellation": ending("cancellation-2"),
    "deadlines": ending("deadlines-2", (Outcome.EXPIRED, None)),
    "a worker's death": ending("worker_death-2"),
    "the drain": ending("drain-1"),
    "no starved class": spoilt(
        lambda s: add_check(s, "stream", script(STREAM), play(SHORT_FIRST, STREAM))
    ),
    "short p95": spoilt(with_a_strict_limit),
    "error budget": spoilt(lambda s: s.trials[1].outcome.__setitem__(1, Outcome.FAILED)),
}


def test_a_sound_review_passes_exactly_the_checks_that_are_made_to_fail_below():
    assert {name: each.passed for name, each in checks(review()).items()} == dict.fromkeys(
        FAULTS, True
    )


@pytest.mark.parametrize("name", FAULTS)
def test_each_check_can_fail_and_the_policy_is_then_not_the_answer(name):
    stored = FAULTS[name]()
    assert checks(stored)[name].passed is False
    summary = summarise(stored)
    assert summary.chosen != 1 and (summary.contenders[1].failures or summary.failed)


@pytest.mark.parametrize(
    ("name", "changed", "evidence"),
    [
        (
            "the drain",
            dict.fromkeys(["drain-1", "drain-2"], (Outcome.UNFINISHED, "running")),
            "0 completed",
        ),
        ("the drain", {"drain-5": SERVED}, "0 unfinished"),
        ("deadlines", {"deadlines-1": SERVED}, "1 too quick to be affected"),
        (
            "deadlines",
            dict.fromkeys(["deadlines-2", "deadlines-4"], (Outcome.REJECTED, QUEUE_FULL)),
            "2 rejected (queue full)",
        ),
        ("cancellation", {"cancellation-1": SERVED}, "0 cancelled"),
        ("a worker's death", {"worker_death-1": SERVED}, "0 failed"),
    ],
)
def test_a_disruption_shows_nothing_unless_some_were_struck_and_some_served(
    name, changed, evidence
):
    found = checks(review(**changed))[name]
    assert found.passed is None and evidence in found.evidence


def test_checks_that_ran_side_by_side_say_nothing_of_the_machines_speed():
    stored = review()
    for trial in stored.trials:
        trial.method, trial.clock = "interleaved", "cpu"
        trial.health = replace(CALM, waited_share=0.6)
    for trial in stored.timed_trials:
        trial.health, trial.pinned_cpus, trial.yardstick_ns = CALM, [0], 1e6
    assert "CPU" not in str(caveats(summarise(stored)))
    assert compare_results(stored, stored, 0.05, ()).drift == 1
