"""Fairness between calls, on the virtual clock: 1 ms a call and 0.1 ms a token."""

import pytest
from msgspec.structs import replace

import harness
from harness import Request
from harness.measuring.metrics.delays import worst_starvation
from harness.measuring.verdict.advice import advice, next_steps
from harness.measuring.verdict.summary import summarise
from harness.scheduling.loading import load_policy
from harness.scheduling.replay import Timetable
from harness.scheduling.request import length_band
from harness.system.errors import InputError
from tests.support import COST, MS, play, result, scenario


def calls(*given):
    """Each call is (ms, texts, tokens), and may add a class."""
    requests = []
    for number, (at, texts, tokens, *named) in enumerate(sorted(given, key=lambda call: call[0])):
        for _ in range(texts):
            name, n = named[0] if named else length_band(tokens), len(requests)
            requests.append(Request(str(n), tokens, round(at * MS), name, None, 0, n, f"c{number}"))
    return Timetable(requests, 256, layers=6)


def latencies(spec, timetable):
    rows = [
        {"arrival_ms": r.arrival_ns / MS, "tokens": r.length, "class": r.class_name, "call": r.call}
        for r in timetable.requests
    ]
    played = harness.play(spec, rows, cost=COST)
    assert set(played.outcomes.values()) == {"completed"}
    return list(played.latency_ms.values())


QUERIES = [(300 + 97 * n, 1, 15) for n in range(20)]


@pytest.mark.parametrize(
    "bulk", [[(0, 200, 150)], [(0, 2000, 15)], [(0, 2000, 8)] * 2, [(0, 30, 150)] * 8]
)
def test_a_small_call_waits_for_one_layer_and_not_for_a_bulk_call(bulk):
    played = calls(*bulk, *QUERIES)
    first, *rest = latencies("continuous", played)[-20:]
    assert first < 12 and max(rest) < 8  # Only the first meets a batch of full size.
    assert max(latencies("continuous:pack=false", played)[-19:]) < 60
    assert max(latencies("adaptive", played)[-20:]) > 1000


@pytest.mark.parametrize("crowd", [[(0, 250, 150)] * 8, [(0, 50, 150)] * 40, [(0, 1, 150)] * 100])
def test_a_query_waits_for_two_batches_at_most_when_many_calls_have_just_arrived(crowd):
    played = calls(*crowd, *[(1 + 97 * n, 1, 15) for n in range(10)])
    assert max(latencies("continuous", played)[-10:]) < 100


def test_a_paused_batch_of_a_lower_priority_gets_its_share_before_new_work_does():
    flood = [(3 + n, 1, 15, "query") for n in range(1500)]
    played = calls((0, 1, 250, "ingest"), *[(1, 1, 20, "ingest")] * 200, *flood)
    assert latencies("continuous:priority=query", played)[0] < 500


def test_bulk_work_runs_in_full_batches_which_are_halved_while_short_calls_arrive():
    trial = play("continuous", calls((0, 1, 9), (1, 320, 64)))
    sizes = [len(batch.members) for batch in trial.batches]
    assert (sizes[1:10], sizes[-5:-1]) == ([4] * 9, [8] * 4)


def test_large_calls_share_by_tokens_and_by_weight():
    def first_ends(spec):
        took = latencies(spec, calls((0, 100, 128, "a"), (0, 400, 32, "b")))
        return max(took[:100]) / max(took)

    assert first_ends("continuous") > 0.97
    assert first_ends("continuous:weights=a=3/b=1") == pytest.approx(2 / 3, abs=0.03)


def test_a_priority_beats_length():
    played = calls((0, 2000, 10, "ingest"), (100, 4, 250, "query"))
    assert max(latencies("continuous:priority=query", played)[-4:]) < 150
    assert max(latencies("continuous", played)[-4:]) > 170


@pytest.mark.parametrize("spec", ["continuous", "continuous:priority=query/ingest"])
@pytest.mark.parametrize("texts", [1, 2])
def test_an_ingestion_goes_on_under_a_flood_of_queries(spec, texts):
    flood = [(1 + n * texts, texts, 15, "query") for n in range(4000 // texts)]
    played = calls((0, 100, 200, "ingest"), *flood)
    trial = play(spec, played, max_queue=256)
    assert worst_starvation(scenario(played), trial).unserved_ms < 700
    assert sum(end_ns < 4000 * MS for end_ns in trial.end_ns[:100]) >= 10


def test_a_bulk_call_cannot_lock_small_ones_out_and_each_kind_stays_bounded():
    played = calls((0, 400, 150), (1, 100, 150), *[(2, 1, 15)] * 12)
    outcome = play("single", played, max_queue=10).outcome
    assert (
        outcome == ["completed"] * 400 + ["rejected"] * 100 + ["completed"] * 10 + ["rejected"] * 2
    )
    assert play("single", played, max_queue=10, max_bulk_queue=400).outcome.count("rejected") == 2


def test_being_overtaken_is_no_starvation_but_waiting_for_a_bulk_call_is():
    played = calls((0, 300, 150, "ingest"), *[(50 + 100 * n, 1, 15, "query") for n in range(45)])
    summary = summarise(result(["adaptive", "continuous:priority=query"], played, [[1], [1]]))
    assert [len(each.failures) for each in summary.contenders] == [1, 0]
    assert "class query starved" in summary.contenders[0].failures[0].evidence
    (step,) = next_steps(summary)
    assert (step.policy, step.change) == (
        "adaptive",
        "give each call a share of the encoder, as continuous does",
    )


def test_waiting_ones_turn_in_an_overloaded_queue_is_no_starvation():
    played = calls(*[(n, 1, 200 if n == 2000 else 20) for n in range(2100)])
    found = worst_starvation(scenario(played), play("single", played))
    assert (found.class_name, found.unserved_ms > 3000, found.starved) == ("long", True, False)


def test_lone_calls_that_arrive_at_one_instant_are_no_bulk_call():
    played = calls(*[(0, 1, 150, "first")] * 300, (1, 1, 15, "second"))
    assert not worst_starvation(scenario(played), play("single", played)).starved


def test_cancelled_requests_leave_nothing_behind():
    from harness.scheduling.scheduler import Scheduler

    scheduler = Scheduler(load_policy("continuous"), lambda *_: None, max_length=256, layers=6)
    for n in range(2000):
        scheduler.arrive(
            [Request(f"{n}{kind}", size, n, index=n) for kind, size in (("a", 5), ("b", 200))], n
        )
        scheduler.cancel(f"{n}b", n)
        (job,) = scheduler.dispatch(n, [0])
        scheduler.finish(job, n)
    (queue,) = scheduler._referee._policy.state.levels.values()
    assert len(queue.short) + len(queue.other) + len(queue.calls) < 100


@pytest.mark.parametrize("setting", ["weights=query", "weights=query=0", "patience=0"])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(InputError, match=setting.partition("=")[0]):
        load_policy(f"continuous:{setting}")


@pytest.mark.parametrize("leaving", ["cancel_ms", "deadline_ms"])
def test_a_long_text_does_not_queue_behind_those_that_have_left(leaving):
    bulk = [{"arrival_ms": 0, "tokens": 150, "call": "bulk"}] * 600
    left = [{"arrival_ms": 1, "tokens": 500, leaving: 10}] * 100
    rows = [*bulk, *left, {"arrival_ms": 200, "tokens": 500, "id": "last"}]
    assert harness.play("continuous", rows, cost=COST).latency_ms["last"] < 300


def test_long_texts_keep_their_share_when_more_arrive_than_meet_their_deadline():
    bulk = [{"arrival_ms": 0, "tokens": 150, "call": "bulk"}] * 600
    long = [{"arrival_ms": 25 * n, "tokens": 500, "deadline_ms": 500} for n in range(200)]
    batches = harness.play("continuous", bulk + long, cost=COST).batches
    assert sum(each.requests[0].length == 500 for each in batches if each.start_ms > 2500) >= 20


def test_a_call_above_teis_client_batch_size_brings_advice():
    played = calls((0, 150, 20), (1, 32, 20))
    stored = result(["tei", "tei:max_client_batch_size=150"], played, [[1], [1]])
    calls_by_name = {"c0": [*range(150)], "c1": [*range(150, 182)]}
    stored.scenarios = [replace(stored.scenarios[0], calls=calls_by_name)]
    (step,) = advice(summarise(stored))
    assert (step.policy, step.change) == ("tei", "raise max_client_batch_size")
