import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.measuring.metrics.delays import queue_series, worst_starvation
from harness.measuring.metrics.runs import runs_of
from harness.scheduling.trial import Fault
from harness.system.percentiles import nearest_rank, samples_needed
from tests.support import ARTICLE, MS, SHORT_FIRST, play, result, scenario, script


def metrics(spec, arrivals, **conditions):
    stored = result([spec], arrivals, [[1]], conditions=conditions)
    return runs_of(stored, stored.trials)[0].metrics


def test_percentiles_are_by_nearest_rank():
    assert [nearest_rank(range(1, 65), p) for p in (50, 95, 99)] == [32, 61, 64]
    assert nearest_rank(range(1, 61), 95) == 57


def test_a_percentile_needs_enough_requests_to_confirm_a_limit():
    assert (samples_needed(95), samples_needed(99)) == (90, 459)


def test_padding_share_and_slot_occupancy_are_different_things():
    fixed, buckets = metrics("fixed", ARTICLE), metrics("buckets", ARTICLE)
    assert (round(fixed.padding_share, 4), fixed.slot_occupancy) == (0.7432, 1)
    assert (round(buckets.padding_share, 4), buckets.slot_occupancy) == (
        0.0187,
        pytest.approx(1 / 3),
    )
    assert (fixed.reordered, buckets.reordered) == (False, True)


def test_latency_counts_from_arrival_and_queue_age_stops_at_dispatch():
    found = metrics("single", [(0, 90), (4, 90)])
    assert (found.latency_ms.max, found.queue_age_ms.max, found.busy_ms) == (16, 6, 20)


def test_overload_cannot_look_fast():
    found = metrics("single", [(0, 90)] * 10, max_queue=4)
    assert (found.latency_ms.n, found.latency_ms.p50, found.error_share) == (10, math.inf, 0.6)
    assert found.completed_only_latency_ms.max == 40
    assert found.reasons == {"rejected": {"queue_full": 6}}


def test_cancelled_and_refused_requests_are_shown_apart():
    found = metrics("single", script([(0, 90), (0, 90), (0, 300)], {}, {1: 1}, {2: "overlong"}))
    assert found.not_counted == {"cancelled": 1, "refused": 1}
    assert (found.offered, found.counted, found.latency_ms.max, found.error_share) == (3, 1, 10, 0)


def test_depth_and_oldest_age_show_when_nothing_completes():
    played = script([(10 * n, 10) for n in range(11)])
    trial = play("single", played, faults=(Fault("stall", 0),), drain_ms=100)
    series = queue_series(scenario(played), trial, 4)
    assert "completed" not in trial.outcome
    assert series.depth == [5, 10, 10, 10]
    assert series.oldest_age_ms == pytest.approx([40, 90, 140, 190], abs=0.01)


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(2, 256)), min_size=1, max_size=40))
def test_the_series_keeps_the_true_peak_age(rows):
    played = script(sorted(rows))
    trial = play("adaptive", played)
    longest = max(
        ns - r.arrival_ns for ns, r in zip(trial.dispatch_ns, played.requests, strict=True)
    )
    series = queue_series(scenario(played), trial, 7)
    assert max(series.oldest_age_ms) == pytest.approx(longest / MS, abs=0.01)


@pytest.mark.parametrize(
    ("spec", "starved"),
    [(SHORT_FIRST, True), ("single", False), ("buckets", False), ("adaptive", False)],
)
def test_starvation_is_told_from_mere_overload(spec, starved):
    played = script([(0, 20), (0.5, 200)] + [(n, 20) for n in range(1, 3000)])
    found = worst_starvation(scenario(played), play(spec, played))
    assert found.starved == starved
