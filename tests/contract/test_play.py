import math
import subprocess
import sys
import threading
import traceback

import numpy as np
import pytest

import harness
from harness import Batch, Layout, Policy, PositionCost, play

COST = PositionCost(call_ns=1_000_000, position_ns=100_000)


class Halves(Policy):
    def lane(self, request):
        return request.length > 32


class Noting(Policy):
    def decide(self, waiting, now_ns):
        return Batch(waiting.first(2), note={"waiting": len(waiting)})


def lengths(played):
    return [[request.length for request in batch.requests] for batch in played.batches]


def test_arrivals_go_in_and_batches_come_out():
    played = play(Halves(), [(100, 8), (101, 200), (102, 9)], cost=COST)
    assert lengths(played) == [[8, 9], [200]]
    assert [(b.start_ms, b.end_ms) for b in played.batches] == [(115, 117.8), (117.8, 138.8)]
    assert played.latency_ms == {"0": 17.8, "1": 37.8, "2": 15.8}


def test_a_note_is_the_policys_own_object():
    notes = [batch.note for batch in play(Noting(), [(0, 8)] * 3).batches]
    assert notes == [{"waiting": 3}, {"waiting": 1}]


def test_rows_give_classes_calls_deadlines_and_cancellations():
    rows = [
        {"id": "late", "arrival_ms": 2, "tokens": 5, "deadline_ms": 3},
        {"id": "long", "arrival_ms": 0, "tokens": 250, "class": "ingest", "call": 7},
        {"id": "gone", "arrival_ms": 1, "text": "two words", "cancel_ms": 1},
    ]
    played = play("single", rows, cost=COST)
    assert played.outcomes == {"long": "completed", "gone": "cancelled", "late": "expired"}
    assert played.latency_ms["late"] == math.inf
    assert [(r.class_name, r.call) for r in played.batches[0].requests] == [("ingest", "7")]


def test_pauses_and_workers():
    long, short = play("continuous", [(0, 230), (1, 10)], cost=COST).batches
    assert (long.pauses, short.start_ms, long.end_ms) == (((4, 6),), 4, 26)
    two = play("single", [(0, 10), (0, 10)], workers=2).batches
    assert {(batch.worker, batch.start_ms) for batch in two} == {(0, 0), (1, 0)}


def test_any_length_and_any_width_is_allowed():
    class Wide(Policy):
        def layout(self, requests):
            return Layout.fixed(1024)

    assert play(Wide(), [(0, 8)]).batches[0].width == 1024
    assert [play("fixed", [(0, n)]).batches[0].width for n in (8, 9000)] == [256, 9000]
    assert play("single", [(0, 1_000_000)]).outcomes == {"0": "completed"}
    assert lengths(play("single", np.array([[0.5, 8]]))) == [[8]]
    assert play("single", []).batches == []


def test_an_exception_comes_through_with_its_traceback_and_no_watchdog():
    class Broken(Policy):
        def lane(self, request):
            return {}["policy-watchdog" in [thread.name for thread in threading.enumerate()]]

    with pytest.raises(KeyError, match="False") as raised:
        play(Broken(), [(0, 8)])
    assert traceback.extract_tb(raised.tb)[-1].name == "lane"
    assert raised.value.__context__ is None


def test_a_decision_is_still_checked():
    with pytest.raises(harness.HarnessError, match=r"Noting.*max_batch is 1"):
        play(Noting(max_batch=1), [(0, 8)] * 2)


@pytest.mark.parametrize(
    "bad",
    [(0,), (0, 0), (-1, 8), (math.nan, 8), 7, {"arrival_ms": 0}, {"arrival_ms": 0, "size": 8}],
)
def test_a_bad_arrival_is_named(bad):
    with pytest.raises(harness.HarnessError, match=r"arrivals\[1\]"):
        play("single", [(0, 8), bad])


def test_it_loads_no_model_library():
    code = "import harness, sys; harness.play('continuous', [(0, 8)]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"onnxruntime", "tokenizers", "huggingface_hub", "scipy"} & set(loaded)
