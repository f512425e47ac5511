import dataclasses
import math

import msgspec
import numpy as np
import pytest

from harness import Batch, Layout, Policy, Request
from harness.scheduling import watchdog
from harness.scheduling.cost import PositionCost
from harness.scheduling.replay import Timetable
from harness.scheduling.trial import Conditions
from harness.scheduling.virtual import exact_timing, play_virtual
from harness.system.errors import PolicyError
from tests.support import MS, members, play

TWO = [(0, 10), (0, 20)]


def deciding(decide):
    return type("Mine", (Policy,), {"decide": lambda self, w, now: decide(w, now)})()


@pytest.mark.parametrize(
    ("decide", "cause"),
    [
        (lambda w, now: Batch([]), "empty batch"),
        (lambda w, now: [], "no batch"),
        (lambda w, now: Batch([w.oldest()] * 2), "repeated request 'r0'"),
        (lambda w, now: [Batch(w), Batch(w)], "repeated request"),
        (lambda w, now: Batch([Request("ghost", 5, 0)]), "'ghost', an unknown request"),
        (lambda w, now: Batch([dataclasses.replace(w.oldest(), length=1)]), "unknown request"),
        (lambda w, now: Batch(["r0"]), "unknown request"),
        (lambda w, now: now, "in the past"),
        (lambda w, now: None, "wait for ever"),
        (lambda w, now: math.inf, "wait for ever"),
        (lambda w, now: math.nan, "wait for ever"),
        (lambda w, now: 10**30, "wait for ever"),
        (lambda w, now: now + 1, "wait for ever"),
        (lambda w, now: "soon", "returned 'soon'"),
        (lambda w, now: True, "returned True"),
        (lambda w, now: list(w), r"Return Batch\(requests\)"),
        (lambda w, now: 1 / 0, r"raised ZeroDivisionError.*test_policy.py, line"),
    ],
)
def test_a_bad_decision_is_an_error_that_names_the_policy(decide, cause):
    with pytest.raises(PolicyError, match=f"policy under-test: .*{cause}"):
        play(deciding(decide), TWO)


@pytest.mark.parametrize(
    ("method", "answer", "cause"),
    [
        ("layout", Layout.fixed(15), "width of 15 for a member of 20"),
        ("layout", Layout.fixed(512), "to the manifest's 256"),
        ("layout", "packed", r"layout\(\) returned 'packed'"),
        ("lane", [1], "cannot be a key"),
    ],
)
def test_a_bad_layout_or_lane_is_an_error(method, answer, cause):
    with pytest.raises(PolicyError, match=cause):
        play(type("Mine", (Policy,), {method: lambda self, _: answer})(), TWO)


def test_a_batch_above_max_batch_is_an_error():
    with pytest.raises(PolicyError, match="batch of 9, and max_batch is 8"):
        play(deciding(lambda w, now: Batch(w)), [(0, 10)] * 9)


def test_a_policy_that_never_returns_is_stopped(monkeypatch):
    monkeypatch.setattr(watchdog, "PATIENCE_S", 0.05)

    def spin(waiting, now_ns):
        while True:
            pass

    with pytest.raises(PolicyError, match=r"no answer in .*test_policy.py, line"):
        play(deciding(spin), TWO)


def test_a_policy_sees_only_requests_that_have_arrived():
    seen = []
    policy = deciding(lambda w, now: seen.append((now, [r.id for r in w])) or Batch(w))
    play(policy, [(0, 10), (50, 10)])
    assert seen == [(0, ["r0"]), (50 * MS, ["r1"])]


def test_several_batches_of_one_decision_run_in_order():
    policy = deciding(lambda w, now: [Batch([request]) for request in reversed(list(w))])
    assert members(play(policy, TWO)) == [[1], [0]]


def test_subclasses_need_no_decorator_and_may_have_one():
    class Plain(Policy):
        max_batch = 4
        cut: int = 3

    @dataclasses.dataclass(frozen=True)
    class Decorated(Policy):
        cut: int = 5

    assert (Plain().max_batch, Plain(cut=9).cut, Decorated(max_batch=2).cut) == (4, 9, 5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        Plain().cut = 1


@pytest.mark.parametrize("integer", [np.int64, np.int32, np.uint32])
def test_numpys_integers_and_booleans_count_as_pythons(integer):
    def played(whole, truth):
        class Mine(Policy):
            prefetch = whole(0)
            max_paused, max_open, max_call_texts = (property(lambda _: whole(3)),) * 3

            def lane(self, request):
                return truth(request.length > 50)

            def layout(self, requests):
                return Layout.packed() if requests[0].length > 50 else Layout.fixed(whole(32))

            def decide(self, waiting, now_ns):
                return Batch(waiting.first(1)) if now_ns else whole(MS)

            def should_pause(self, batch, waiting, now_ns):
                return truth(len(waiting) > 0)

        requests = [Request("long", 200, 0), Request("short", 9, 5 * MS, index=1)]
        timetable = Timetable(requests, 256, layers=6)
        policy, timing = Mine(max_batch=whole(2)), exact_timing(PositionCost())
        return play_virtual(timetable, policy, "Mine", Conditions(), timing)

    expected = played(int, bool)
    assert expected.batches[0].pauses and expected.batches[1].width == 32
    assert msgspec.json.encode(played(integer, np.bool_)) == msgspec.json.encode(expected)
