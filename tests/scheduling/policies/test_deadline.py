"""What `deadline` promises, and what it shares with `adaptive` and `continuous`."""

import random
from collections import Counter

import pytest

import harness
from harness import Limits, Policy, PositionCost, Request
from harness.measuring.metrics.delays import worst_starvation
from harness.scheduling import replay
from harness.scheduling.batch import Layout
from harness.scheduling.cost import CorrectedCost, prices
from harness.scheduling.limits import read_limits
from harness.scheduling.loading import load_policy
from harness.scheduling.scheduler import Scheduler
from harness.scheduling.trial import Conditions
from harness.scheduling.virtual import VirtualWorkers, exact_timing
from harness.system.errors import InputError, PolicyError
from harness.system.percentiles import spread
from tests.support import COST, MS, play, scenario, script

OURS = ["adaptive", "continuous", "deadline"]
SEEDS = range(8)


def mix(seed, load, count=800, passages=0.2, **keys):
    """Poisson arrivals. At load 1, their tokens alone keep the worker busy."""
    draw, rows, at_ms = random.Random(seed), [], 0
    for _ in range(count):
        name, low, high = ("passage", 70, 250) if draw.random() < passages else ("query", 6, 24)
        rows.append({"arrival_ms": at_ms, "tokens": draw.randint(low, high), "class": name, **keys})
        at_ms += draw.expovariate(1)
    scale = sum(row["tokens"] for row in rows) * COST.position_ns / MS / load / at_ms
    return [row | {"arrival_ms": row["arrival_ms"] * scale} for row in rows]


def any_calls(seed, deadlines=False):
    """Lengths from 1 to 32,768, in calls of 1 to 150 texts."""
    draw, rows = random.Random(seed), []
    for call in range(draw.randint(1, 20)):
        row = {"arrival_ms": draw.uniform(0, 3000), "class": draw.choice("abc"), "call": call}
        if deadlines and draw.random() < 0.6:
            row["deadline_ms"] = 2 ** draw.uniform(0, 13)
        octaves = draw.uniform(0, 15)
        texts = draw.choice([1, 1, 1, 2, 9, 33, 150] if octaves < 10 else [1, 2])
        rows += [row | {"tokens": round(2 ** draw.uniform(0, octaves))} for _ in range(texts)]
    return rows


def any_limits(seed):
    draw = random.Random(seed)
    keys = [
        f"{name}{unit}{statistic}"
        for name in ("", "a:", "b:")
        for unit in ("", "call_")
        for statistic in ("p50", "p95", "p99", "max")
    ]
    return ",".join(f"{key}={2 ** draw.uniform(0, 13):.1f}" for key in draw.sample(keys, 3))


def latencies(rows, slo, policy="deadline", **keywords):
    played = harness.play(policy, rows, cost=COST, slo=slo, **keywords)
    by_class = {}
    for place, row in enumerate(rows):
        by_class.setdefault(row.get("class"), []).append(played.latency_ms[str(place)])
    return {name: spread(values) for name, values in by_class.items()}


@pytest.mark.parametrize("seed", range(40))
def test_under_any_limits_each_request_runs_once_and_no_worker_idles(seed):
    rows, policy = any_calls(seed), "deadline" if seed % 4 else "deadline:pack=false"
    played = harness.play(policy, rows, cost=COST, slo=any_limits(seed), workers=1 + seed % 3 // 2)
    assert set(played.outcomes.values()) == {"completed"}
    ran = Counter(request.id for batch in played.batches for request in batch.requests)
    assert ran == dict.fromkeys(played.outcomes, 1)
    free_ms = 0
    for place, batch in enumerate(played.batches):
        first_ns = min(r.arrival_ns for later in played.batches[place:] for r in later.requests)
        assert batch.start_ms <= max(free_ms, first_ns / MS) + 1e-5
        free_ms = max(free_ms, batch.end_ms)


@pytest.mark.parametrize("seed", SEEDS)
def test_it_can_be_made_to_pause_at_every_layer(seed):
    draw = random.Random(seed)
    arrivals = sorted((draw.uniform(0, 300), draw.choice([8, 60, 250])) for _ in range(40))
    policy = load_policy("deadline", COST, read_limits("short:p95=20,long:p95=90"))
    assert set(play(policy, arrivals, pause_always=True).outcome) == {"completed"}


@pytest.mark.parametrize("seed", SEEDS)
def test_with_no_limits_or_deadlines_it_is_continuous(seed):
    ours, theirs = (harness.play(name, any_calls(seed), cost=COST) for name in OURS[1:])
    assert ours.latency_ms == theirs.latency_ms


@pytest.mark.parametrize("workers, load", [(1, 0.64), (2, 1.53)])
def test_it_holds_limits_that_continuous_misses_and_what_it_puts_off_still_ends(workers, load):
    slo, missed = "query:p95=25,passage:p95=80", 0
    for rows in (mix(seed, load, 1500) for seed in range(3)):
        ours = latencies(rows, slo, workers=workers)
        assert ours["query"].p95 <= 25 and ours["passage"].p95 <= 80
        assert ours["query"].max <= 12 * 25 and ours["passage"].max <= 12 * 80
        theirs = latencies(rows, slo, "continuous", workers=workers)
        missed += theirs["passage"].p95 > 80 or theirs["query"].p95 > 25
    assert missed >= 2


def test_it_puts_off_the_one_costliest_text_to_save_the_others():
    rows = [(0, 250), *[(0, 100)] * 4]
    took = harness.play("deadline", rows, cost=COST, slo="p50=45").latency_ms
    assert [ms > 45 for ms in took.values()] == [True, False, False, False, False]


def test_lateness_goes_to_the_class_whose_limit_allows_it():
    rows = mix(1, 0.85, 1500)
    strict_queries = latencies(rows, "query:p99=40,passage:p50=40")
    assert strict_queries["query"].p99 <= 40 and strict_queries["passage"].p50 <= 40


@pytest.mark.parametrize("seed", SEEDS)
def test_a_max_limit_holds_where_arrival_order_would_hold_it(seed):
    rows = mix(seed, 0.75, 400)
    most_ms = max(each.max for each in latencies(rows, None, "single").values())
    for slo in (f"max={most_ms}", f"p50=10,max={most_ms}"):
        assert max(each.max for each in latencies(rows, slo).values()) <= most_ms


def test_under_a_limit_on_calls_it_puts_off_one_whole_call():
    rows = [{"arrival_ms": 0, "tokens": 100, "call": "large"}] * 8
    rows += [{"arrival_ms": 1, "tokens": 100, "call": name} for name in "aabbcc"]
    took = list(harness.play("deadline", rows, cost=COST, slo="call_p50=90").latency_ms.values())
    assert max(took[8:]) <= 90 < max(took[:8])


def test_it_serves_the_earliest_deadline_first_and_pauses_for_it():
    rows = [
        {"arrival_ms": 0, "tokens": 250, "deadline_ms": 1000},
        {"arrival_ms": 1, "tokens": 250, "deadline_ms": 35},
    ]
    assert set(harness.play("deadline", rows, cost=COST).outcomes.values()) == {"completed"}


@pytest.mark.parametrize("slo", ["short:p95=30", "short:max=30,long:p95=60000"])
def test_no_class_starves_under_a_flood_of_urgent_requests(slo):
    played = script([(0, 200)] * 30 + [(1 + n * 1.2, 15) for n in range(2500)])
    trial = play(load_policy("deadline", COST, read_limits(slo)), played)
    assert not worst_starvation(scenario(played), trial).starved


@pytest.mark.parametrize("passages", [0, 0.2, 1])
@pytest.mark.parametrize("name", OURS)
def test_twice_the_capacity_with_deadlines_delivers_most_of_the_capacity(name, passages):
    rows = mix(0, 2, {0: 3000, 0.2: 1500, 1: 400}[passages], passages, deadline_ms=200)
    took, last_ms = harness.play(name, rows, cost=COST).latency_ms.values(), rows[-1]["arrival_ms"]
    done = [row for row, ms in zip(rows, took, strict=True) if row["arrival_ms"] + ms <= last_ms]
    assert sum(row["tokens"] for row in done) * COST.position_ns / MS > 0.85 * last_ms


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("name", OURS)
def test_nothing_starts_that_cannot_end_in_time(name, seed):
    played = harness.play(name, any_calls(seed, deadlines=True), cost=COST, slo=any_limits(seed))
    for batch in played.batches:
        end_ns = batch.start_ms * MS + COST.packed_ns([r.length for r in batch.requests])
        assert all(end_ns <= r.deadline_ns + 1 for r in batch.requests if r.deadline_ns)


@pytest.mark.parametrize("name", OURS)
def test_a_text_that_can_only_just_be_in_time_is_served(name):
    rows = [{"arrival_ms": 0, "tokens": 100, "deadline_ms": 11.1}]
    assert harness.play(name, rows, cost=COST).outcomes == {"0": "completed"}


@pytest.mark.parametrize("name", ["continuous", "deadline"])
def test_long_texts_that_fill_the_queue_do_not_lock_queries_out(name):
    arrivals = [(5 * n, 130 + n % 120) for n in range(600)] + [(9 * n, 15) for n in range(330)]
    played = script(sorted(arrivals))
    policy = load_policy(name, COST, read_limits("short:p95=30,long:p95=100"))
    trial = play(policy, played, max_queue=32)
    ends = Counter(
        (r.class_name, how) for r, how in zip(played.requests, trial.outcome, strict=True)
    )
    assert ends["short", "completed"] == 330 and ends["long", "rejected"] > 300


@pytest.mark.parametrize("seed", range(2))
def test_a_class_that_overloads_the_encoder_does_not_take_anothers_limit_with_it(seed):
    rows = mix(seed, load=2.2, count=3000, passages=0.85)
    found = latencies(rows, "query:p95=100,passage:p95=900")
    assert found["query"].p95 <= 100 and found["passage"].p95 > 12 * 900


def test_a_class_that_cannot_hold_its_max_limit_does_not_starve_another():
    rows = mix(0, load=2.2, count=1000, passages=0.85)
    found = latencies(rows, "query:p95=100,passage:max=900")
    assert found["query"].max <= 12 * 100 and found["passage"].p50 > 900


@pytest.mark.parametrize("name", OURS)
def test_where_a_call_is_dear_batches_grow(name):
    dear, rows = PositionCost(20 * MS, 1000), mix(0, 4, 1500)
    ours, plain = (
        spread(harness.play(spec, rows, cost=dear).latency_ms.values()).p95
        for spec in (name, "longest:max_batch=64,max_wait_ms=0")
    )
    assert ours < 1.5 * plain


@pytest.mark.parametrize("call_ms, token_us", [(20, 1), (0.1, 250), (0.1, 1), (1.5, 125)])
def test_a_cost_model_is_corrected_by_noisy_batches_and_follows_a_change(call_ms, token_us):
    draw, real, cost = (
        random.Random(0),
        PositionCost(call_ms * MS, token_us * 1000),
        CorrectedCost(COST),
    )
    for slowness in (1, 2):
        for n in range(300):
            lengths = [draw.choice([15, 15, 150]) for _ in range(draw.randint(1, 6))]
            noise = 30 if n % 50 == 49 else draw.uniform(0.95, 1.05)
            cost.observe(lengths, Layout.packed(), real.packed_ns(lengths) * slowness * noise)
        for lengths in ([15], [150] * 3):
            assert cost.packed_ns(lengths) == pytest.approx(
                slowness * real.packed_ns(lengths), 0.15
            )
        assert prices(cost).full_batch >= min(prices(real).full_batch, 4096) / 2


def corrected(policy, played, real):
    workers = VirtualWorkers(Conditions(), exact_timing(real))
    return replay.play(played, policy, "x", Conditions(), workers, corrects_cost=True)


def test_an_uncalibrated_policy_learns_that_calls_are_dear():
    played = script([(row["arrival_ms"], row["tokens"]) for row in mix(0, 3, 1500)])
    trial = corrected(load_policy("continuous"), played, PositionCost(20 * MS, 1000))
    took = [end - r.arrival_ns for r, end in zip(played.requests, trial.end_ns, strict=True)]
    assert spread(took).p95 < 70 * MS


@pytest.mark.parametrize("guess, lost", [(None, 0), (COST, 1)])
def test_too_high_a_guess_of_the_cost_does_not_keep_every_text_from_starting(guess, lost):
    played = script([(20 * n, 200) for n in range(20)], deadlines=dict.fromkeys(range(20), 5))
    trial = corrected(load_policy("continuous", guess), played, PositionCost(MS, 1000))
    assert trial.outcome == ["expired"] * lost + ["completed"] * (20 - lost)


def test_a_decision_asks_as_much_of_the_cost_model_however_many_wait():
    class Counted(list):
        def packed_ns(self, lengths):
            self.append(1)
            return COST.packed_ns(lengths)

    def questions(size):
        cost = Counted([1])
        policy = load_policy("deadline", cost, read_limits("p95=100000"))
        scheduler = Scheduler(policy, lambda *_: None, max_length=256, layers=6)
        for n in range(size):
            scheduler.arrive([Request(str(n), 100, 0, index=n)], 0)
        cost.clear()
        scheduler.dispatch(1, [0])
        return len(cost)

    assert questions(500) == questions(5000) > 0


def test_a_policy_of_ones_own_is_handed_the_limits():
    class Reader(Policy):
        limits: Limits = Limits()

        def decide(self, waiting, now_ns):
            return harness.Batch(waiting, self.limits.on(waiting.oldest().class_name))

    (batch,) = harness.play(Reader(), [(0, 8)], slo="call_max=90,short:p95=5,long:p50=1").batches
    assert batch.note == [(5, 0.05, False, "short"), (90, 0, True, None)]
    with pytest.raises(InputError, match="slo"):
        harness.play(Reader(), [(0, 8)], slo=50)


def test_a_bad_rank_or_answer_on_giving_up_is_the_policys_mistake():
    class Wrong(Policy):
        def rank(self, request):
            return "first"

        def gives_up(self, request, now_ns):
            return "never"

    with pytest.raises(PolicyError, match=r"rank\(\) returned 'first'"):
        play(Wrong(), [(0, 8)], max_queue=4)
    with pytest.raises(PolicyError, match=r"gives_up\(\) returned 'never'"):
        play(Wrong(), script([(0, 8)], deadlines={0: 50}))


@pytest.mark.parametrize("seed", range(20))
def test_noise_in_small_batches_does_not_make_the_budget_leap(seed):
    draw, cost = random.Random(seed), CorrectedCost(COST)
    for _ in range(200):
        lengths = [draw.randint(8, 22)]
        cost.observe(lengths, Layout.packed(), COST.packed_ns(lengths) * draw.uniform(0.8, 1.5))
        assert prices(cost).full_batch <= 2048
