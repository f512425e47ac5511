import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness import PositionCost
from harness.scheduling.loading import load_policy
from harness.scheduling.policies.article import optimal_bounds
from tests.support import ARTICLE, COST, MS


def play(policy, arrivals, cost=None):
    return harness.play(policy, arrivals, cost=cost or COST)


def members(played):
    return [[request.index for request in batch.requests] for batch in played.batches]


def starts_ms(played):
    return {request.index: b.start_ms for b in played.batches for request in b.requests}


def occupied(played):
    return sum(b.width or request.length for b in played.batches for request in b.requests)


@pytest.mark.parametrize(
    ("name", "positions", "batches"),
    [("single", 4208, 64), ("fixed", 16384, 8), ("longest", 10368, 8), ("buckets", 4288, 24)],
)
def test_the_articles_trace_gives_the_published_batches(name, positions, batches):
    played = play(name, ARTICLE)
    assert (occupied(played), len(played.batches)) == (positions, batches)


def test_the_articles_speed_gives_its_backlog():
    played = play("fixed", ARTICLE, PositionCost(0, 691.4 * MS / 2048))
    waits = [start - ARTICLE[n][0] for n, start in starts_ms(played).items()]
    assert max(waits) == pytest.approx(2047, abs=1)


def test_an_older_long_request_goes_before_eight_short_ones():
    played = play("buckets", [(0, 162)] + [(1, 7)] * 8)
    assert members(played) == [[0], list(range(1, 9))]


def test_a_bound_belongs_to_the_lane_below_it_and_a_batch_is_not_padded_to_it():
    played = play("buckets:bounds=32/128", [(0, n) for n in (20, 32, 33, 100, 129, 256)])
    assert members(played) == [[0, 1], [2, 3], [4, 5]]
    assert [batch.width for batch in played.batches] == [32, 100, 256]


def test_packed_takes_arrival_order_up_to_its_budget_without_waiting():
    played = play("packed:max_tokens=100", [(0, n) for n in (60, 40, 10, 200, 10)])
    assert members(played) == [[0, 1], [2], [3], [4]]
    assert (played.batches[0].start_ms, played.batches[0].layout) == (0, "packed")


def test_packed_waits_for_company_only_when_told_to():
    assert members(play("packed:max_wait_ms=5", [(0, 10), (4, 10)])) == [[0, 1]]


def test_adaptive_takes_short_work_first_and_keeps_a_long_request_out_of_its_batch():
    assert members(play("adaptive", [(0, 200), (0, 8), (0, 8)])) == [[1, 2], [0]]


def test_adaptive_lets_a_long_request_be_overtaken_for_a_bounded_time():
    arrivals = [(0, 12), (0.1, 256)] + [(n, 12) for n in range(1, 3000)]
    played = play("adaptive", arrivals)
    starts = starts_ms(played)
    overtakers = [arrivals[n][0] for n, start in starts.items() if start < starts[1]]
    assert 10 < max(overtakers) < 250


def test_adaptive_grows_its_batches_with_the_backlog():
    few, many = (play("adaptive", [(0, 16)] * count) for count in (6, 600))
    assert len(few.batches[0].requests) < 6
    assert len(many.batches[0].requests) == 512 // 16


@given(st.lists(st.integers(2, 256), min_size=1, max_size=8))
def test_token_budget_finds_the_cheapest_cuts(lengths):
    cost, ordered = PositionCost(), sorted(lengths)
    played = play("token-budget:max_tokens=4096", [(0, n) for n in lengths], cost)
    cheapest = min(
        sum(
            cost.padded_ns(b - a, ordered[b - 1])
            for a, b in itertools.pairwise((0, *cuts, len(ordered)))
        )
        for count in range(len(ordered))
        for cuts in itertools.combinations(range(1, len(ordered)), count)
    )
    assert sum(cost.padded_ns(len(b.requests), b.width) for b in played.batches) == cheapest


def test_token_budget_follows_the_cost_that_it_is_handed():
    arrivals = [(0, 10), (0, 200)]
    dear_calls = PositionCost(call_ns=1000 * MS)
    assert members(play("token-budget", arrivals)) == [[0], [1]]
    assert members(play("token-budget", arrivals, dear_calls)) == [[0, 1]]


def test_tei_has_no_timer_and_forms_one_batch_ahead():
    assert members(play("tei", [(0, 200), (1, 10), (2, 10), (3, 10)])) == [[0], [1], [2, 3]]


def test_tei_caps_the_batch_and_its_padded_tokens():
    assert [len(m) for m in members(play("tei", [(0, 10)] * 10))] == [8, 2]
    assert members(play("tei:max_batch_tokens=400", [(0, 10), (0, 200), (0, 10)])) == [[0, 1], [2]]


def test_tei_refuses_beyond_its_concurrent_requests():
    assert [*play("tei", [(0, 10)] * 520).outcomes.values()].count("rejected") == 8


def test_infinity_sorts_only_when_more_than_a_batch_waits():
    lengths = (50, 10, 40, 20)
    assert members(play("infinity:batch_size=4", [(0, n) for n in lengths])) == [[0, 1, 2, 3]]
    assert members(play("infinity:batch_size=2", [(0, n) for n in lengths])) == [[1, 3], [2, 0]]


def test_infinity_sorts_no_more_than_eight_batches_at_a_time():
    played = play("infinity:batch_size=1", [(0, 100 - n) for n in range(10)])
    assert [m[0] for m in members(played)] == [7, 6, 5, 4, 3, 2, 1, 0, 9, 8]


def test_infinity_forms_five_batches_ahead_so_that_close_arrivals_stay_apart():
    played = play("infinity", [(0, 200), *((n, 10) for n in range(1, 9))])
    assert members(played) == [[0], [1], [2], [3], [4], [5], [6, 7, 8]]


def test_triton_stops_at_the_first_request_of_another_shape():
    assert members(play("triton", [(0, n) for n in (10, 10, 11, 10)])) == [[0, 1], [2], [3]]


def test_triton_sends_a_preferred_size_at_once_and_the_rest_after_its_delay():
    played = play(
        "triton:preferred_batch_size=2/4,max_queue_delay_microseconds=30000", [(0, 10)] * 5
    )
    assert members(played) == [[0, 1, 2, 3], [4]]
    assert [batch.start_ms for batch in played.batches] == [0, 30]


def test_ray_serve_sends_ten_or_waits_ten_milliseconds():
    played = play("ray-serve", [(0, 2)] * 11)
    assert [(len(b.requests), b.start_ms) for b in played.batches] == [(10, 0), (1, 10)]


def test_ray_serves_ongoing_requests_cap_a_batch_which_then_always_waits():
    played = play("ray-serve:max_ongoing_requests=5", [(0, 2)] * 11)
    assert [len(m) for m in members(played)] == [5, 5, 1]
    assert played.batches[0].start_ms == 10
    assert "max_ongoing_requests=5)" in load_policy("ray-serve:max_ongoing_requests=5").flags()
    assert "max_ongoing_requests=32)" in load_policy("ray-serve:max_batch_size=16").flags()


def test_tei_warns_of_a_budget_below_the_models_limit():
    assert "cuts texts at 255 tokens" in load_policy("tei:max_batch_tokens=255").warning(256)
    assert load_policy("tei:max_batch_tokens=256").warning(256) is None


def test_presets_print_their_servers_own_flags():
    assert "--max-batch-tokens 512" in load_policy("tei:max_batch_tokens=512").flags()
    assert load_policy("infinity:batch_size=4").flags().endswith("--batch-size 4")
    assert "preferred_batch_size: [2, 4]" in load_policy("triton:preferred_batch_size=2/4").flags()
    assert (
        "batch_wait_timeout_s=0.002" in load_policy("ray-serve:batch_wait_timeout_s=0.002").flags()
    )


@pytest.mark.parametrize("seed", range(5))
def test_optimal_bounds_match_a_full_search(seed):
    lengths = random.Random(seed).choices(range(2, 200, 13), k=60)

    def padded(bounds):
        return sum(min(bound for bound in bounds if bound >= n) for n in lengths)

    inner = itertools.combinations(sorted(set(lengths)), 2)
    assert padded(optimal_bounds(lengths, 3)) == min(padded((*two, max(lengths))) for two in inner)


def test_tei_refuses_a_call_of_more_texts_than_its_client_batch_size():
    call = [{"arrival_ms": 0, "tokens": 9, "call": "bulk"}] * 33
    assert set(play("tei", call).outcomes.values()) == {"rejected"}
    assert set(play("tei", call[1:]).outcomes.values()) == {"completed"}
    assert set(play("tei:max_client_batch_size=33", call).outcomes.values()) == {"completed"}
    assert load_policy("tei").flags().endswith("--max-client-batch-size 32")
