"""The parts of a request's latency."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.measuring.metrics.runs import runs_of
from harness.measuring.records.store import read_result
from harness.scheduling.trial import Fault
from tests.support import MS, SAMPLES, result, script


def run_of(spec, arrivals, **conditions):
    stored = result([spec], arrivals, [[1]], conditions=conditions)
    return runs_of(stored, stored.trials)[0]


def assert_the_parts_add_up(run):
    took = np.array(run.trial.end_ns) - np.array(run.scenario.arrival_ns)
    assert run.delays_ns.min() >= 0
    assert run.delays_ns.sum(axis=1).tolist() == took.tolist()


early_ends = st.dictionaries(st.integers(0, 23), st.integers(1, 60), max_size=6)


@given(
    spec=st.sampled_from(["single", "fixed", "buckets", "adaptive", "continuous"]),
    arrivals=st.lists(st.tuples(st.integers(0, 150), st.integers(2, 256)), min_size=1, max_size=24),
    deadlines=early_ends,
    cancels=early_ends,
    workers=st.integers(1, 3),
    max_queue=st.none() | st.integers(1, 8),
    drain_ms=st.sampled_from([0, 20, 30_000]),
    faults=st.lists(
        st.builds(Fault, st.sampled_from(["raise", "die", "stall"]), st.integers(0, 100)),
        max_size=1,
    ).map(tuple),
)
def test_the_parts_of_each_requests_latency_add_up_to_it(
    spec, arrivals, deadlines, cancels, **conditions
):
    cancels = {index: ms for index, ms in cancels.items() if index < len(arrivals)}
    assert_the_parts_add_up(
        run_of(spec, script(sorted(arrivals), deadlines, cancels), **conditions)
    )


@pytest.mark.parametrize("kind", ["run", "review", "reproduce"])
def test_they_add_up_in_real_replays_too(kind):
    stored = read_result(SAMPLES / f"result-1-{kind}.json")
    for run in runs_of(stored, stored.trials):
        assert_the_parts_add_up(run)


@pytest.mark.parametrize(
    ("spec", "arrivals", "workers", "parts_ms"),
    [
        # A batch takes 1 ms, and 0.1 ms a position. The second waits 8 ms for the worker, and then
        # 2 ms more until its wait limit.
        ("longest:max_wait_ms=10", [(0, 90), (12, 10)], 1, [[10, 0, 0, 10], [2, 8, 0, 2]]),
        ("longest:max_wait_ms=10", [(0, 90), (12, 10)], 2, [[10, 0, 0, 10], [10, 0, 0, 2]]),
        ("single", [(0, 90), (1, 10)], 1, [[0, 0, 0, 10], [0, 9, 0, 2]]),
        ("continuous", [(0, 230), (5, 10)], 1, [[0, 0, 2, 24], [0, 3, 0, 2]]),
    ],
)
def test_each_part_is_what_its_name_says(spec, arrivals, workers, parts_ms):
    assert (run_of(spec, arrivals, workers=workers).delays_ns / MS).tolist() == parts_ms


def test_a_request_that_never_completed_is_slowest_and_a_cancelled_one_is_left_out():
    played = script([(0, 200), (1, 10), (2, 10), (3, 10)], deadlines={1: 1}, cancels={2: 15})
    assert run_of("single", played).slowest == [1, 0, 3]
