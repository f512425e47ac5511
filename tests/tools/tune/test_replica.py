"""The whole replica on the virtual clock, and the promise against servers of known capacity."""

import math
import random
from dataclasses import replace as changed

import pytest
from msgspec.structs import replace

from harness.measuring.metrics.metrics import latencies_ms
from harness.measuring.records.result import Plan
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.loads import capacity_per_s
from harness.measuring.trials.runner import Simulator
from harness.measuring.trials.workload import stage
from harness.measuring.verdict.gates import first_failure
from harness.scheduling.limits import read_limits
from harness.scheduling.request import Arrival, offered_per_s
from harness.scheduling.trial import Conditions
from harness.system.cpus import Cpus
from harness.system.messages import unheard
from harness.tools.capacity.capacity import predict_capacity
from harness.tools.predict.replica import NO_FRONT, ReplicaSimulator
from harness.tools.tune.promise import find_edge, promise
from harness.tools.tune.sizing import Sizer
from harness.tools.tune.tune import queue_bounds
from harness.traces.trace import Trace, part
from tests.support import MS, cost_model

ONE, TWO, ONE_CORE = Cpus(1, 1, 1), Cpus(2, 2, 2), Cpus(2, 1, 2)


@pytest.fixture(scope="module")
def replica():
    """Each batch of `single` takes 4 ms."""
    lineup, model = ContenderResolver("minilm"), cost_model()
    nothing = (0.0,) * len(model.padded.dense_ns)
    flat = {"request_ns": 0, "attention_ns": 0, "position_ns": nothing, "dense_ns": nothing}
    model = replace(model, padded=replace(model.padded, call_ns=4 * MS, **flat), noise=(1.0,))
    model = replace(model, handover_ns=0, cold_ns=(0.0,) * len(model.cold_ns))
    lineup.set_cost(lineup.engine(), model)

    def make(cpus, **costs):
        runner = ReplicaSimulator(lineup, cpus)
        runner.replica = replace(NO_FRONT, **costs)
        return runner

    return make


def trace_of(times_ms, **fields):
    arrivals = (
        Arrival(str(n), round(ms * MS), tokens=10, **fields) for n, ms in enumerate(times_ms)
    )
    return Trace("t", tuple(arrivals))


def poisson(size, rate=50, seed=0):
    draw, now = random.Random(seed), 0
    return trace_of([now := now + draw.expovariate(rate / 1000) for _ in range(size)])


def plan_of(runner, slo=None, spec="single", **conditions):
    limits = slo and read_limits(slo)
    return Plan(
        policies=runner.describe([spec]), limits=limits, conditions=Conditions(**conditions)
    )


def latencies(runner, trace, spec="single", **conditions):
    plan = plan_of(runner, spec=spec, **conditions)
    run = runner.run(plan, stage(runner.admit(trace), plan.conditions), 0, 0)
    return pytest.approx(latencies_ms(run.scenario, run.trial), abs=1e-3)


@pytest.mark.parametrize("spec", ["buckets", "continuous"])
def test_a_free_front_on_enough_cpus_changes_nothing(spec):
    alone = Simulator(ContenderResolver("minilm"), replace(cost_model(), replica=None))
    mixed = [
        changed(each, tokens=(9, 9, 200)[n % 3]) for n, each in enumerate(poisson(90).requests)
    ]
    trace = Trace("t", tuple(mixed))
    whole = latencies(ReplicaSimulator(alone.lineup, TWO), trace, spec, workers=2)
    assert whole.expected == latencies(alone, trace, spec, workers=2)


def test_the_front_charges_each_call_text_and_token(replica):
    runner = replica(TWO, call_ns=MS, text_ns=MS / 2, token_ns=MS / 100)
    assert latencies(runner, trace_of([0])) == [1.6 + 4]
    assert latencies(runner, trace_of([0, 0], call="a")) == [2.2 + 4, 2.2 + 8]


def test_on_one_cpu_the_front_holds_up_a_running_batch(replica):
    assert latencies(replica(TWO, call_ns=MS), trace_of([0, 2])) == [5, 7]
    assert latencies(replica(ONE, call_ns=MS), trace_of([0, 2])) == [6, 8]


@pytest.mark.parametrize(
    ("cpus", "ms"), [(TWO, 4.4), (ONE_CORE, 6.4), (ONE, 9.6), (Cpus(2, 2, 1), 8.8)]
)
def test_workers_slow_each_other_by_what_they_share(replica, cpus, ms):
    runner = replica(cpus, other_core=1.1, same_core=1.6, same_cpu=1.2)
    assert latencies(runner, trace_of([0, 0, 100]), workers=2) == [ms, ms, 4]


@pytest.mark.parametrize(("cpus", "workers", "rate"), [(ONE, 1, 200), (Cpus(16, 16, 16), 8, 1000)])
def test_the_front_bounds_the_throughput(replica, cpus, workers, rate):
    runner = replica(cpus, call_ns=MS)
    plan = plan_of(runner, workers=workers)
    found = capacity_per_s(runner, runner.admit(poisson(300)), plan.policies[0], plan.conditions)
    assert found == pytest.approx(rate, rel=0.03)


@pytest.mark.parametrize("wrong_by", [0.5, 0.8, 1, 1.3, 2])
def test_a_promise_holds_and_is_not_timid_on_a_machine_that_drifts(wrong_by):
    """The edge is 100, and wanders by 10% either way. One run in twenty is spoiled."""
    good = 0
    for seed in range(100):
        draw = random.Random(seed)
        phase, clock = draw.uniform(0, 7), iter(range(999))

        def edge_now(_rate, draw=draw, phase=phase, clock=clock):
            edge = 100 * (1 + 0.1 * math.sin(phase + next(clock) / 3)) * draw.gauss(1, 0.03)
            return edge * (1 if draw.random() > 0.05 else 0.6)

        def holds(rate, edge_now=edge_now):
            return rate < edge_now(rate)

        rate = promise(holds, find_edge(edge_now, 100 * wrong_by))
        kept, beyond = (sum(holds(each) for _ in range(5)) for each in (rate, 1.4 * rate))
        good += kept >= 4 > beyond
    assert good >= 70


def test_a_rate_is_not_run_again_if_a_clearly_higher_one_has_held():
    tried = []
    assert promise(tried.append, 100, held=95) == 84 and not tried
    assert promise(tried.append, 100, held=90) is None and tried[0] == 84


def test_the_promise_is_lowered_until_it_holds_or_else_withheld():
    assert 40 < promise(lambda rate: rate < 60, 100) < 60
    assert promise(lambda rate: False, find_edge(lambda rate: rate / 2, 100)) is None


@pytest.mark.parametrize(
    ("seen", "edge"), [([104, 106], 105), ([104, 90, 103], 103), ([150, 160, 158], 159)]
)
def test_the_search_stops_once_runs_near_the_edge_agree(seen, edge):
    left = iter(seen)
    assert find_edge(lambda rate: next(left), 100) == edge
    assert not list(left)


@pytest.mark.parametrize(
    ("slo", "front_ms", "size"),
    [("short:p95=30", 3, 200), ("p95=30", 0, 600), ("call_p95=5000", 2, 60), (None, 4, 200)],
)
def test_the_served_rate_follows_the_server_and_not_the_prediction(replica, slo, front_ms, size):
    runner, server = replica(ONE, call_ns=MS), replica(ONE, call_ns=front_ms * MS)
    trace = poisson(size)
    plan, sample, second = plan_of(runner, slo), runner.admit(trace), part(trace, size // 2, size)
    own = stage(runner.admit(part(second, 0, 30)), plan.conditions)
    truth = predict_capacity(replace(plan, repeats=1), server, sample, 0, ranged=False).rate_per_s
    rate, served = Sizer(plan, 0, runner, sample, second, own, 4).confirm(
        170, lambda workload: server.trial(workload, plan.policies[0], 0, unheard), lambda: 0
    )
    assert truth / 1.3 < rate < 0.925 * truth
    held = [offer.rate_per_s for offer in served.offers if offer.held]
    assert rate in held or max(held) >= 1.1 * rate
    if slo:
        assert served.latency_ms == [server.run(plan, own, 0, 0).metrics.latency_ms.p95]


def test_the_queue_bound_refuses_nothing_that_holds_and_keeps_overload_short(replica):
    runner, trace = replica(ONE, call_ns=MS), poisson(1000)
    plan, tokenised = plan_of(runner, "short:p95=200"), runner.admit(trace)
    bounds = queue_bounds(plan, runner, tokenised, 1)
    assert list(bounds) == ["max_queue"]

    def at(rate):
        load = rate / offered_per_s(trace.arrival_ns)
        return runner.run(plan, stage(tokenised, Conditions(**bounds), load=load), 0, 0)

    assert first_failure(plan.limits, [at(175)]) is None
    assert 150 < at(300).metrics.completed_only_latency_ms.max < 400
    assert queue_bounds(plan_of(runner, "p95=9", max_queue=7), runner, tokenised, 1) == {}


def test_bulk_calls_get_a_bound_of_their_own(replica):
    runner = replica(ONE, call_ns=MS)
    bulk = [
        Arrival(f"b{n}", n // 100 * 5000 * MS, tokens=10, class_name="ingest", call=f"c{n // 100}")
        for n in range(200)
    ]
    tokenised = runner.admit(Trace("t", (*poisson(400).requests, *bulk)))
    plan = plan_of(runner, "short:p95=50,ingest:p95=5000")
    bounds = queue_bounds(plan, runner, tokenised, 1)
    assert bounds["max_queue"] < 250
    assert bounds["max_bulk_queue"] == pytest.approx(5 * 220, rel=0.1)
