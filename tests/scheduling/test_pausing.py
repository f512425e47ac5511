"""Batches that pause between layers, on the virtual clock: 1 ms a call and 0.1 ms a token."""

import dataclasses
from collections import Counter

import msgspec
import pytest
from hypothesis import given, note
from hypothesis import strategies as st

from harness import Batch, Layout, Policy
from harness.measuring.metrics.metrics import paused_ns, running_spans
from harness.scheduling.cost import PositionCost
from harness.scheduling.loading import load_policy
from harness.scheduling.replay import play as play_loop
from harness.scheduling.trial import Fault
from harness.scheduling.virtual import exact_timing
from harness.system.errors import PolicyError
from tests.conftest import ROOT
from tests.scheduling.test_scheduler import Echo, conditions, scripts
from tests.support import COST, MS, play, script

QUERIES_FIRST = f"{ROOT}/examples/queries_first.py:QueriesFirst"
TIME_SLICES = f"{ROOT}/examples/time_slices.py:TimeSlices"
LONG = 230  # 24 ms, or 4 ms a layer


class NearestDeadline(Policy):
    def layout(self, requests):
        return Layout.packed()

    def due_ns(self, request):
        return request.deadline_ns or request.arrival_ns + 1000 * MS

    def decide(self, waiting, now_ns):
        request = min(waiting.first(64), key=self.due_ns)
        return Batch([request], note=self.due_ns(request))

    def should_pause(self, batch, waiting, now_ns):
        return any(self.due_ns(request) < batch.note for request in waiting.first(64))


def test_a_long_batch_stops_at_its_next_layer_and_goes_on_from_there():
    trial = play("continuous", [(0, LONG), (5, 10)])
    long, short = trial.batches
    assert (short.dispatch_ns, short.end_ns) == (8 * MS, 10 * MS)
    assert [(p.start_ns, p.end_ns, p.layers_done) for p in long.pauses] == [(8 * MS, 10 * MS, 2)]
    assert (long.end_ns, long.busy_ns) == (26 * MS, 24 * MS)
    assert (trial.dispatch_ns[0], paused_ns(trial)) == (0, [2 * MS, 0])


def test_with_nothing_new_a_batch_runs_through_and_a_free_worker_spares_the_pause():
    assert not play("continuous", [(0, LONG)]).batches[0].pauses
    assert not any(b.pauses for b in play("continuous", [(0, LONG), (5, 10)], workers=2).batches)


def test_one_urgent_request_pauses_one_worker():
    trial = play("continuous:max_batch=1", [(0, LONG), (0, LONG), (5, 10)], workers=2)
    assert sum(len(batch.pauses) for batch in trial.batches) == 1


@pytest.mark.parametrize("how", ["deadlines", "cancels"])
def test_a_withdrawn_request_stops_at_the_next_layer(how):
    played = script([(0, LONG), (1, LONG)], **{how: {0: 5}})
    hopeful = load_policy("continuous", PositionCost(0, 1000))  # It expects to be in time.
    assert play(hopeful, played).dispatch_ns[1] == 8 * MS
    assert play("packed:max_batch=1", played).dispatch_ns[1] == 24 * MS


def test_the_rest_of_a_batch_goes_on_without_a_cancelled_member():
    trial = play(QUERIES_FIRST, script([(0, 60), (0, 170)], cancels={1: 5}))
    assert trial.outcome == ["completed", "cancelled"]
    assert trial.end_ns[0] == pytest.approx((8 + 7 * 4 / 6) * MS, abs=10)


def test_a_worker_that_dies_takes_its_paused_batches_with_it():
    trial = play("continuous", [(0, LONG), (5, 10), (9, 10)], faults=(Fault("die", 6),))
    assert list(zip(trial.outcome, trial.reason, strict=True)) == [
        *[("failed", "worker_died")] * 2,
        ("completed", None),
    ]


def test_a_raised_error_fails_its_own_batch_alone():
    trial = play("continuous", [(0, LONG), (5, 10)], faults=(Fault("raise", 6),))
    assert trial.outcome == ["completed", "failed"]


def test_the_batch_timeout_leaves_pauses_out():
    arrivals = [(0, LONG)] + [(5 + 2 * n, 10) for n in range(10)]
    assert set(play("continuous", arrivals, batch_timeout_ms=25).outcome) == {"completed"}
    assert play("continuous", arrivals, batch_timeout_ms=23).reason[0] == "worker_stalled"


def test_time_slices_take_turns_and_deadlines_overtake():
    sliced = play(TIME_SLICES, [(0, LONG), (0, LONG)])
    assert [start for start, _ in running_spans(sliced, sliced.batches[1])] == [
        8 * MS,
        24 * MS,
        40 * MS,
    ]
    urgent = play(NearestDeadline(), script([(0, LONG), (1, LONG)], deadlines={1: 30}))
    assert urgent.end_ns == [48 * MS, 28 * MS]


def test_queries_first_needs_only_should_pause():
    played = script([(0, LONG), (5, LONG)])
    played.requests[1] = dataclasses.replace(played.requests[1], class_name="query")
    assert play(QUERIES_FIRST, played).end_ns == [48 * MS, 32 * MS]


@pytest.mark.parametrize(
    ("method", "answer", "cause"),
    [
        ("should_pause", None, r"should_pause\(\) returned None"),
        ("should_pause", 0, "a time after"),
        ("resume", "mine", "one of waiting.paused"),
    ],
)
def test_a_bad_answer_is_an_error_that_names_the_policy(method, answer, cause):
    policy = type("Mine", (NearestDeadline,), {method: lambda *_: answer})()
    with pytest.raises(PolicyError, match=f"policy under-test: .*{cause}"):
        play(policy, script([(0, LONG), (1, 10)], deadlines={1: 30}))


def test_max_paused_is_bounded():
    with pytest.raises(PolicyError, match="max_paused is 1000"):
        play(type("Mine", (NearestDeadline,), {"max_paused": 1000})(), [(0, 5)])


@given(played=scripts(), conditions=conditions, always=st.booleans())
def test_each_request_gets_one_outcome_and_paused_batches_stay_bounded(played, conditions, always):
    for spec in ("continuous", "continuous:priority=short", TIME_SLICES, NearestDeadline()):
        note(repr(spec))
        check_pauses(spec, played, msgspec.structs.replace(conditions, pause_always=always))


def check_pauses(spec, played, conditions):
    policy, delivered, held = load_policy(spec), [], []

    class Watching(Echo):
        def start(self, job, now_ns, fault):
            held.append(len(job.beside))
            super().start(job, now_ns, fault)

    workers = Watching(conditions, exact_timing(COST))
    trial = play_loop(
        played, policy, "mine", conditions, workers, deliver=lambda *p: delivered.append(p)
    )
    assert None not in trial.outcome  # A second outcome would have raised.
    completed = [r for r in played.requests if trial.outcome[r.index] == "completed"]
    assert sorted(delivered) == [(r.index, r.id.encode()) for r in completed]
    assert set(Counter(i for batch in trial.batches for i in batch.members).values()) <= {1}
    assert max(held, default=0) <= policy.max_paused
    for batch in trial.batches:
        layers = [pause.layers_done for pause in batch.pauses]
        assert layers == sorted(set(layers)) and set(layers) <= {1, 2, 3, 4, 5}
    for request in completed:
        batch = trial.batches[trial.batch[request.index]]
        ran_ns = sum(end - start for start, end in running_spans(trial, batch))
        waited_ns = trial.dispatch_ns[request.index] - request.arrival_ns
        total_ns = waited_ns + ran_ns + paused_ns(trial)[request.index]
        assert total_ns == trial.end_ns[request.index] - request.arrival_ns


def test_verify_forces_a_pause_after_every_layer():
    trial = play("continuous:max_batch=1", [(0, 10)] * 3, pause_always=True)
    assert [[pause.layers_done for pause in b.pauses] for b in trial.batches] == [
        [1, 2, 3, 4, 5]
    ] * 3


@pytest.mark.parametrize("spec", ["single", "continuous"])
def test_a_long_text_that_makes_progress_has_not_stalled(spec):
    arrivals = [(0, 8002), (100, 7)]
    assert play(spec, arrivals, batch_timeout_ms=50).outcome == ["completed"] * 2
    stuck = play(spec, arrivals, batch_timeout_ms=50, faults=(Fault("stall", 0),))
    assert stuck.reason[0] == "worker_stalled"
