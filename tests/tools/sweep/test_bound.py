"""The bound is a theorem about the simulator, so each test tries to beat it."""

import itertools
import math
import random
from dataclasses import replace as changed

import pytest
from msgspec.structs import replace

from harness import Batch, Layout, Policy
from harness.model.cost import KNOTS, open_cost_model, predicted_timing
from harness.scheduling.cost import batch_ns
from harness.scheduling.loading import load_policy
from harness.scheduling.specs import BUILT_IN
from harness.scheduling.trial import Conditions
from harness.scheduling.virtual import play_virtual
from harness.system.percentiles import spread
from harness.tools.predict import bound as bounds
from harness.tools.predict.bound import fewest_late, latency_bound, least_padding
from tests.support import MS, SAMPLES, script

NOISY = open_cost_model(SAMPLES / "cost-model-1.json")
STEADY = replace(NOISY, noise=(1.0,), cold_ns=(0.0,) * len(NOISY.cold_ns), stepping_ns=0)
LAYOUTS = Layout.own(), Layout.longest(), Layout.packed()


class Dice(Policy):
    """Any members, in any layout, after any wait, with pauses at any time."""

    seed: int = 0

    def new_state(self):
        return random.Random(self.seed)

    def layout(self, requests):
        return self.state.choice([*LAYOUTS, Layout.packed()])

    def decide(self, waiting, now_ns):
        if self.state.random() < 0.1:
            return now_ns + self.state.randrange(1, 2 * MS)
        order = sorted(waiting, key=lambda r: r.length * self.state.random() ** (self.seed % 2))
        return Batch(order[: self.state.randint(1, self.max_batch)])

    def should_pause(self, batch, waiting, now_ns):
        return self.state.random() < 0.5


def any_costs(dice):
    def curve(like):
        slopes = [dice.uniform(0, 300_000) for _ in KNOTS]
        spans = (s * (b - a) for s, (a, b) in zip(slopes, itertools.pairwise(KNOTS), strict=False))
        dense = tuple(itertools.accumulate(spans, initial=0.0))
        call_ns = dice.choice([0, 2 * MS, 30 * MS])
        return replace(like, call_ns=call_ns, position_ns=tuple(slopes), dense_ns=dense)

    odd = replace(STEADY, padded=curve(STEADY.padded), packed=curve(STEADY.packed))
    return dice.choice([NOISY, STEADY, odd, replace(odd, handover_ns=5 * MS)])


def any_arrivals(dice, count):
    gap = dice.choice([0.01, 2, 10, 40])
    times = itertools.accumulate(dice.expovariate(1 / gap) for _ in range(count))
    return [(at, dice.choice([dice.randint(2, 24), dice.randint(2, 256)])) for at in times]


@pytest.mark.parametrize("seed", range(60))
def test_no_policy_beats_the_bound(seed):
    dice = random.Random(seed)
    cost, arrivals = any_costs(dice), any_arrivals(dice, dice.choice([1, 3, 8, 21, 45]))

    def some():
        share = dice.choice([0, 0, 0.3])
        return {n: dice.uniform(1, 80) for n in range(len(arrivals)) if dice.random() < share}

    played = script(arrivals, some(), some(), dict.fromkeys(some(), "overlong"))
    conditions = Conditions(workers=dice.choice([1, 1, 2, 3]), max_queue=dice.choice([None, 4]))
    bound = latency_bound(played, cost, conditions.workers)
    policies = [load_policy(name, cost) for name in BUILT_IN] + [Dice(seed=n) for n in range(4)]
    for policy in policies:
        trial = play_virtual(played, policy, "any", conditions, predicted_timing(cost, seed))
        reached = spread(
            (end_ns - request.arrival_ns) / MS if outcome == "completed" else math.inf
            for request, end_ns, outcome in zip(
                played.requests, trial.end_ns, trial.outcome, strict=True
            )
            if outcome != "cancelled" and request.index not in played.refusals
        )
        if reached.n:
            assert (bound.p50_ms or 0) <= reached.p50 and (bound.p95_ms or 0) <= reached.p95


def schedules(requests, cost, free_ns):
    """The latencies of every order of every way to batch, each batch in its cheapest layout."""
    if not requests:
        yield []
    worker = free_ns.index(min(free_ns))
    for size in range(1, len(requests) + 1):
        for batch in itertools.combinations(requests, size):
            took_ns = min(batch_ns(cost, [r.length for r in batch], each) for each in LAYOUTS)
            end_ns = max(free_ns[worker], batch[-1].arrival_ns) + took_ns + cost.handover_ns
            later = [end_ns if n == worker else ns for n, ns in enumerate(free_ns)]
            for rest in schedules([r for r in requests if r not in batch], cost, later):
                yield [(end_ns - r.arrival_ns) / MS for r in batch] + rest


def test_the_bound_is_below_an_exhaustive_search_and_near_it():
    ratios = []
    for seed in range(30):
        dice = random.Random(seed)
        played, workers = script(any_arrivals(dice, 5)), 1 + seed % 3 // 2
        cost = STEADY if seed % 2 else replace(any_costs(dice), noise=(1.0,))
        every = list(map(spread, schedules(played.requests, cost, [0] * workers)))
        bound = latency_bound(played, cost, workers)
        best = min(each.p50 for each in every), min(each.p95 for each in every)
        assert bound.p50_ms <= best[0] and bound.p95_ms <= best[1]
        ratios += [bound.p50_ms / best[0], bound.p95_ms / best[1]] * (seed % 2)
    assert min(ratios) > 0.7 and sorted(ratios)[len(ratios) // 2] > 0.97


@pytest.mark.parametrize("seed", range(40))
def test_the_fewest_late_are_those_of_a_search_of_every_subset(seed):
    dice = random.Random(seed)
    gaps, work = [dice.randint(0, 6) for _ in range(8)], [dice.randint(1, 12) for _ in range(8)]
    jobs, window = list(zip(itertools.accumulate(gaps), work, strict=True)), dice.randint(5, 20)

    def on_time(subset, end=0):
        return all((end := max(end, at) + size) <= at + window for at, size in subset)

    most = max(n for n in range(9) if any(map(on_time, itertools.combinations(jobs, n))))
    assert fewest_late(gaps, work, window) == (8 - most, False)


def test_a_weaker_bound_or_none_comes_with_its_reason(monkeypatch):
    played = script([(0, 100)] * 60)
    whole = latency_bound(played, STEADY, 1)
    leaving = [(MS, f"r{n}") for n in range(60)]
    half = latency_bound(changed(played, cancellations=leaving[:20]), STEADY, 1)
    none = latency_bound(changed(played, cancellations=leaving), STEADY, 1)
    refused = latency_bound(script([(0, 300)], refusals={0: "overlong"}), STEADY, 1)
    monkeypatch.setattr(bounds, "BACKLOG", 10)
    eased = latency_bound(played, STEADY, 1)
    assert eased.p95_ms < half.p95_ms < whole.p95_ms and none.p95_ms is refused.p95_ms is None
    reasons = [each.weakness for each in (whole, half, none, refused, eased)]
    assert reasons == [None, "cancellations", "cancellations", "no_request", "backlog"]


@pytest.mark.parametrize("seed", range(3))
def test_the_least_padding_is_that_of_a_full_search(seed):
    lengths = random.Random(seed).choices(range(2, 200, 19), k=40)

    def share(edges):
        return 1 - sum(lengths) / sum(min(e for e in edges if e >= n) for n in lengths)

    found = least_padding(lengths)
    assert [len(each.bounds) for each in found] == [1, 2, 3, 4, 6, 8]
    for each in found:
        inner = itertools.combinations(sorted(set(lengths)), len(each.bounds) - 1)
        least = min(share((*edges, max(lengths))) for edges in inner)
        assert each.padding_share == share(each.bounds) == least
