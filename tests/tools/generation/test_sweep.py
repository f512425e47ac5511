from math import inf
from statistics import mean

import pytest

from harness.system.errors import InputError
from harness.tools.generation.engine import Decoder, capacity, simulate
from harness.tools.generation.records import ServerSettings
from harness.tools.generation.sweep import agrees, plan_servers, sweep
from harness.tools.generation.traffic import Offer, Prompt, plan_traffic


def swept(policy="continuous", slots=32, rate=1.5, requests=300, prompts=None, **settings):
    traffic = plan_traffic(rates=[rate], seeds=[101], requests=requests, prompts=prompts)
    return sweep(plan_servers(ServerSettings(**settings), [policy], [slots]), traffic).rows


@pytest.fixture(scope="module")
def studies():
    return [
        sweep(plan_servers(ServerSettings(as_published=on)), plan_traffic()) for on in (False, True)
    ]


def test_as_published_matches_every_published_figure(studies):
    causal, published = studies
    assert len(published.published) == 17
    assert [each.figure for each in published.published if not each.matches] == []
    assert causal.published == published.published


@pytest.mark.parametrize(
    ("ours", "printed", "expected"),
    [(102.9, "100", True), (103.1, "100", False), (0.4, "0", True), (1.9, "1.8", False)],
)
def test_a_figure_matches_within_three_percent_or_its_rounding(ours, printed, expected):
    assert agrees(ours, printed) is expected


def test_only_the_look_ahead_puts_first_tokens_before_their_requests(studies):
    causal, published = studies
    quiet = [r for r in published.rows if (r.policy, r.max_batch, r.rate) == ("static", 8, 0.2)]
    assert [round(row.ttft_ms.p95) for row in quiet] == [3789, 4182, 4527]
    assert sum(row.early_first_tokens for row in quiet) == 18
    assert not any(row.early_first_tokens for row in causal.rows)


def test_other_settings_are_not_set_beside_the_study():
    assert sweep(plan_servers(ServerSettings(step_ms=10)), plan_traffic()).published == []
    assert sweep(plan_servers(ServerSettings()), plan_traffic(requests=50)).published == []


def test_both_timelines_show_the_same_requests(studies):
    static, continuous = studies[0].timelines
    assert (static.policy, continuous.policy, len(static.seats)) == ("static", "continuous", 40)
    assert [seat.arrival for seat in static.seats] == [seat.arrival for seat in continuous.seats]


@pytest.mark.parametrize("utilisation", [0.3, 0.6])
def test_a_single_slot_waits_as_the_mg1_formula_says(utilisation):
    shares = {60: 0.25, 120: 0.30, 200: 0.25, 320: 0.15, 500: 0.05}
    first, second = (sum(p * (16.2 * n) ** k for n, p in shares.items()) for k in (1, 2))
    per_ms = utilisation / first
    [offer] = plan_traffic(seeds=[101], requests=60_000).offers(1000 * per_ms)
    row, attempts = simulate(Decoder("sequential", 1, settings=ServerSettings()), offer)
    waited_ms = mean(each.start_ns - each.sent_ns for each in attempts) / 1e6
    assert waited_ms == pytest.approx(per_ms * second / (2 * (1 - utilisation)), rel=0.05)
    assert row.idle_share == pytest.approx(1 - utilisation, abs=0.01)


def test_a_small_run_gives_the_figures_worked_out_by_hand():
    server = Decoder("static", 2, settings=ServerSettings(step_ms=8, sequence_ms=1))
    row, _ = simulate(server, Offer([Prompt(0, 0, 2), Prompt(60_000_000, 0, 4)]))
    assert (row.duration_ms, row.idle_share, row.padding_share) == (100, 0.6, 0.25)
    assert (row.useful_tokens_per_s, row.compute_tokens_per_s) == (60, 80)
    assert (row.ttft_ms.p50, row.ttft_ms.max, row.latency_ms.p50) == (10, 70, 40)
    assert (row.tpot_ms.p50, row.tpot_ms.max) == (10, 30)


@pytest.mark.parametrize("policy", ["sequential", "static", "continuous"])
def test_capacity_is_what_a_saturated_server_delivers(policy):
    cost = {"prompt_token_ms": 0.1, "long_above": 200}
    for row in swept(policy, 8, rate=1000, requests=6000, prompts="400", **cost):
        assert row.useful_tokens_per_s == pytest.approx(row.capacity_tokens_per_s, rel=0.03)


def test_chunked_prefill_bounds_the_stall_between_tokens():
    load = {"rate": 1, "prompts": "2000", "prompt_token_ms": 0.1}
    [whole], [chunked] = swept(**load), swept(**load, max_num_batched_tokens=256)
    assert whole.longest_step_ms > 215
    assert chunked.longest_step_ms <= 15 + 1.2 * 32 + 25.6


@pytest.mark.parametrize("policy", ["static", "continuous"])
def test_a_prompt_that_can_never_fit_is_a_counted_rejection(policy):
    [row] = swept(policy, prompts="65", max_num_batched_tokens=64, enable_chunked_prefill=False)
    assert (row.outcomes["rejected"], row.ttft_ms.n, row.ttft_ms.p50) == (300, 300, inf)
    assert row.completed_only.ttft_ms.n == row.useful_tokens == 0


def test_pools_cut_static_padding():
    mixed, pooled = swept("static", 8, long_above=150)
    assert (mixed.pools, pooled.pools) == (False, True)
    assert pooled.padding_share < 0.7 * mixed.padding_share
    assert sum(each.ttft_ms.n for each in pooled.classes.values()) == 300


def test_retries_make_a_storm_that_is_counted_over_all_offered_requests():
    load = {"policy": "static", "slots": 8, "rate": 1.2, "timeout_ms": 30_000}
    [calm], [storm] = swept(**load), swept(**load, retries=3)
    [aborting] = swept(**load, retries=3, abort_on_timeout=True)
    assert calm.attempts == 300 and storm.attempts > 900
    assert storm.useful_tokens_per_s < calm.useful_tokens_per_s / 2
    assert storm.outcomes["completed"] + storm.outcomes["expired"] == storm.ttft_ms.n == 300
    assert storm.ttft_ms.p95 == inf and storm.completed_only.ttft_ms.p95 < 30_000
    assert aborting.abandoned_share < storm.abandoned_share


def test_the_highest_rate_holds_the_limit_and_a_higher_one_does_not():
    traffic = plan_traffic(rates=[1])
    servers = plan_servers(ServerSettings(), ["static", "continuous"], [32])
    static, continuous = sweep(servers, traffic, 100).highest_rates

    def worst_p95(rate):
        return max(simulate(servers[1], offer)[0].ttft_ms.p95 for offer in traffic.offers(rate))

    assert static.rate is None and static.ttft_p95_ms > 150
    assert worst_p95(continuous.rate) == continuous.ttft_p95_ms <= 100
    assert worst_p95(continuous.rate * 1.03) > 100


def test_the_highest_rate_is_never_above_capacity():
    traffic, servers = plan_traffic(rates=[1]), plan_servers(ServerSettings(), ["continuous"])
    [found] = sweep(servers, traffic, 1e8).highest_rates
    ceiling = capacity(servers[0], traffic.offers(1)[0])[0]
    assert (found.rate, found.bound_by) == (ceiling, "capacity")


def test_a_sweep_reports_progress_after_each_run():
    calls = []
    traffic = plan_traffic(rates=[1, 2], seeds=[1], requests=5)
    sweep(plan_servers(ServerSettings()), traffic, progress=lambda *call: calls.append(call))
    assert calls == [(done, 8) for done in range(1, 9)]


@pytest.mark.parametrize(
    ("flag", "arguments"),
    [
        ("--max-batch", {"slots": 0}),
        ("--max-batch", {"slots": 1, "long_above": 100}),
        ("--long-slots", {"long_above": 100, "long_slots": 32}),
        ("--long-above", {"long_slots": 4}),
        ("--policy", {"policy": "statik"}),
        *(("--rate", {"rate": rate}) for rate in (0, -1, float("nan"), float("inf"), 1e-300)),
        ("--requests", {"requests": 0}),
        ("--prompts", {"prompts": "many"}),
        ("--step-ms", {"step_ms": 0, "sequence_ms": 0}),
        ("--window-ms", {"window_ms": float("inf")}),
        ("--max-num-batched-tokens", {"max_num_batched_tokens": 0}),
        ("--timeout-ms", {"timeout_ms": 0}),
        ("--timeout-ms", {"retries": 1}),
        ("--retries", {"timeout_ms": 1, "retries": 10**6}),
        ("--as-published", {"timeout_ms": 1, "as_published": True}),
    ],
)
def test_an_impossible_setting_is_refused_by_name(flag, arguments):
    with pytest.raises(InputError, match=flag):
        swept(**arguments)
