from collections import Counter

import pytest
from hypothesis import given, note
from hypothesis import strategies as st

from harness.measuring.metrics.metrics import running_spans
from harness.scheduling.loading import load_policy
from harness.scheduling.replay import play as play_loop
from harness.scheduling.request import Outcome
from harness.scheduling.specs import BUILT_IN
from harness.scheduling.trial import Conditions, Fault
from harness.scheduling.virtual import VirtualWorkers, exact_timing
from tests.support import COST, MS, members, play, script


def test_a_part_full_batch_waits_like_any_other_at_the_end_of_a_trace():
    trial = play("longest", [(0, 10), (1, 10)])
    assert members(trial) == [[0, 1]]
    assert trial.dispatch_ns == [15 * MS, 15 * MS]


def test_a_full_batch_leaves_when_its_last_member_arrives():
    assert play("longest", [(n, 10) for n in range(8)]).batches[0].dispatch_ns == 7 * MS


def test_a_batch_is_formed_only_when_a_worker_is_free():
    trial = play("longest:max_wait_ms=0", [(0, 200), (1, 10), (20, 10)])
    assert members(trial) == [[0], [1, 2]]


def test_an_arrival_at_the_instant_of_a_completion_joins_the_next_batch():
    trial = play("longest:max_wait_ms=0", [(0, 10), (1, 10), (2, 10)])
    assert trial.batches[0].end_ns == 2 * MS
    assert members(trial) == [[0], [1, 2]]


def test_at_one_instant_completion_beats_cancellation_which_beats_expiry():
    played = script([(0, 10), (0, 10)], deadlines={0: 2, 1: 2}, cancels={0: 2, 1: 2})
    trial = play("single", played)
    assert trial.outcome == [Outcome.COMPLETED, Outcome.CANCELLED]
    assert members(trial) == [[0]]


def test_cancellation_and_expiry_say_whether_the_request_waited_or_ran():
    played = script([(0, 200)] * 4, deadlines={1: 25, 3: 5}, cancels={0: 5, 2: 5})
    trial = play("single", played)
    assert list(zip(trial.outcome, trial.reason, strict=True)) == [
        ("cancelled", "running"),
        ("expired", "running"),
        ("cancelled", "waiting"),
        ("expired", "waiting"),
    ]


def test_the_queue_limit_counts_waiting_requests_and_not_running_ones():
    trial = play("single", [(0, 200), (1, 10), (2, 10), (3, 10)], max_queue=2)
    assert trial.outcome == ["completed"] * 3 + ["rejected"]
    assert trial.reason[3] == "queue_full"


def test_the_drain_is_bounded_and_counts_what_is_left():
    trial = play("single", [(0, 200)] * 3, drain_ms=30)
    assert trial.outcome == ["completed", "unfinished", "unfinished"]
    assert trial.end_ns[1:] == [30 * MS] * 2


def test_a_request_that_the_manifest_refuses_reaches_no_batch():
    trial = play("longest", script([(0, 10), (0, 302), (0, 10)], refusals={1: "overlong"}))
    assert members(trial) == [[0, 2]]
    assert (trial.outcome[1], trial.reason[1]) == ("rejected", "overlong")


def test_a_prefetched_request_can_still_be_cancelled():
    trial = play("tei", script([(0, 200), (1, 10), (1, 10)], cancels={1: 5}))
    assert members(trial) == [[0], [2]]


def test_workers_run_side_by_side():
    trial = play("single", [(0, 90)] * 4, workers=2)
    assert trial.end_ns == [10 * MS, 10 * MS, 20 * MS, 20 * MS]


@pytest.mark.parametrize(
    ("kind", "reason", "restarts"),
    [("raise", "worker_raised", 0), ("die", "worker_died", 1), ("stall", "worker_stalled", 1)],
)
def test_a_fault_fails_one_batch_and_the_rest_go_on(kind, reason, restarts):
    trial = play("single", [(0, 10), (5, 10), (9, 10)], faults=(Fault(kind, 4),))
    assert trial.outcome == ["completed", "failed", "completed"]
    assert (trial.reason[1], trial.restarts) == (reason, restarts)


class Echo(VirtualWorkers):
    """Each request's "vector" is its ID."""

    def wait(self, until_ns):
        now_ns, ended = super().wait(until_ns)
        for done in ended:
            whole = not (done.failure or done.paused_at)
            done.vectors = [r.id.encode() for r in done.job.requests if whole]
        return now_ns, ended


def test_a_late_driver_does_not_let_a_result_beat_its_deadline():
    class Late(Echo):
        def wait(self, until_ns):
            return super().wait(until_ns if self.free else 10**12)

    conditions = Conditions()
    played, workers = script([(0, 200)], deadlines={0: 5}), Late(conditions, exact_timing(COST))
    trial = play_loop(played, load_policy("single"), "single", conditions, workers)
    assert trial.outcome == ["expired"]


@st.composite
def scripts(draw):
    rows = draw(
        st.lists(st.tuples(st.integers(0, 150), st.integers(2, 256)), min_size=1, max_size=50)
    )
    some = st.dictionaries(st.integers(0, len(rows) - 1), st.integers(0, 60), max_size=12)
    return script(sorted(rows, key=lambda row: row[0]), draw(some), draw(some))


faults = st.builds(
    Fault, st.sampled_from(["raise", "die", "stall"]), st.integers(0, 200), st.none() | st.just(30)
)
conditions = st.builds(
    Conditions,
    workers=st.integers(1, 3),
    max_queue=st.none() | st.integers(1, 10),
    drain_ms=st.sampled_from([0, 40, 30_000]),
    batch_timeout_ms=st.sampled_from([500, 20_000]),
    faults=st.lists(faults, max_size=3).map(tuple),
)


@given(played=scripts(), conditions=conditions)
def test_invariants_hold_under_cancellations_deadlines_limits_and_faults(played, conditions):
    for name in BUILT_IN:  # Drawing an example takes longer than playing it.
        note(name)
        check_invariants(name, played, conditions)


def check_invariants(name, played, conditions):
    policy, delivered = load_policy(name), []
    workers = Echo(conditions, exact_timing(COST))
    trial = play_loop(
        played, policy, name, conditions, workers, deliver=lambda *pair: delivered.append(pair)
    )

    # The journal raises on a second outcome, so this is "exactly one".
    assert all(isinstance(outcome, Outcome) for outcome in trial.outcome)
    completed = [r for r in played.requests if trial.outcome[r.index] == "completed"]
    assert sorted(delivered) == [(r.index, r.id.encode()) for r in completed]
    cancelled_ns = {request_id: at_ns for at_ns, request_id in played.cancellations}
    for request in completed:
        end_ns = trial.end_ns[request.index]
        assert end_ns <= cancelled_ns.get(request.id, end_ns)
        assert request.deadline_ns is None or end_ns <= request.deadline_ns

    assert set(Counter(i for batch in trial.batches for i in batch.members).values()) <= {1}
    free_at = {}
    for batch in trial.batches:
        requests = [played.requests[index] for index in batch.members]
        assert 1 <= len(requests) <= policy.max_batch
        assert batch.dispatch_ns >= max(r.arrival_ns for r in requests)
        assert batch.width is None or batch.width >= max(r.length for r in requests)
    for start_ns, end_ns, worker in sorted(
        (*span, b.worker) for b in trial.batches for span in running_spans(trial, b)
    ):
        assert start_ns >= free_at.get(worker, 0)
        free_at[worker] = end_ns
    assert len(free_at) <= conditions.workers


@given(played=scripts())
def test_left_alone_every_policy_completes_everything(played):
    arrivals = [(r.arrival_ns / MS, r.length) for r in played.requests]
    for name in BUILT_IN:
        assert set(play(name, arrivals).outcome) == {"completed"}, name
