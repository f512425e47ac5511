import random
from itertools import accumulate
from statistics import fmean

import msgspec
import pytest
from msgspec.structs import replace

from harness.measuring.commands.experiment import Experiment
from harness.measuring.metrics.metrics import latencies_ms
from harness.measuring.records.result import Plan
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.runner import Simulator
from harness.measuring.verdict.answer import verdict
from harness.model.cost import predicted_timing, read_cost_model
from harness.scheduling.batch import Job, Layout
from harness.scheduling.cost import PositionCost
from harness.scheduling.request import Arrival, Request
from harness.system.errors import InputError
from harness.tools.capacity.capacity import capacity as find_capacity
from harness.tools.capacity.record import CAPACITY
from harness.tools.logs.reading import read_trace
from harness.tools.predict import simulate as simulating
from harness.tools.predict.calibrate import fit_curve, predict_ns
from harness.tools.predict.record import PREDICTIONS
from harness.tools.predict.simulate import simulate_on as simulate
from harness.traces.trace import Trace, busiest_stretch, densest_requests
from tests.support import MS, cost_model, play, scenario, script, write_rows


def experiment(kind, **plan):
    return Experiment(kind, ["batch-budget"], Plan(policies=(), **plan))


@pytest.fixture(scope="module")
def runner():
    return Simulator(ContenderResolver("minilm"), cost_model())


@pytest.mark.parametrize("load", [0.3, 0.7])
def test_single_agrees_with_the_m_d_1_formula(load):
    draw, now, arrivals = random.Random(3), 0.0, []
    for _ in range(40_000):
        now += draw.expovariate(load / 10)
        arrivals.append((now, 10))
    played = script(arrivals)
    trial = play("single", played, PositionCost(10 * MS, 0))
    mean_wait_ms = fmean(latencies_ms(scenario(played), trial)) - 10
    assert mean_wait_ms == pytest.approx(load * 10 / (2 * (1 - load)), rel=0.05)


def test_the_fit_recovers_attentions_square_and_judges_itself_on_other_shapes():
    def truth(shape):
        return 1e6 + 1e5 * sum(shape) + 200 * sum(width**2 for width in shape)

    shapes = [(width,) * size for size in (1, 2, 4, 8) for width in (4, 10, 20, 40, 90, 160, 256)]
    curve = fit_curve({shape: truth(shape) for shape in shapes})
    assert curve.attention_ns == pytest.approx(200, rel=0.05)
    assert predict_ns(curve, (200,) * 32) == pytest.approx(truth((200,) * 32), rel=0.02)
    odd = sorted(shapes, key=lambda shape: (sum(shape), shape))[6]
    spoiled = fit_curve({shape: truth(shape) * (2 if shape == odd else 1) for shape in shapes})
    assert predict_ns(spoiled, odd) > 1.01 * truth(odd)  # Every shape has a say in the end.
    assert spoiled.worst_error == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    "change", [{"threads": 4}, {"cpu": "another"}, {"manifest_digest": "0"}, {"onnxruntime": "0.1"}]
)
def test_a_cost_model_made_for_something_else_is_refused(tmp_path, change):
    model, path = cost_model(), tmp_path / "cost.json"
    path.write_bytes(msgspec.json.encode(replace(model, key=replace(model.key, **change))))
    name = next(iter(change)).replace("_", " ")
    with pytest.raises(InputError, match=f"its {name} is .*Run `batch-budget calibrate"):
        read_cost_model(path, ContenderResolver("minilm").engine())


def test_a_prediction_is_labelled_and_its_range_widens_near_saturation(runner):
    def width(load):
        summary = simulate(
            experiment("simulate"), runner, ["single"], read_trace("near-capacity"), load, False
        )
        assert verdict(summary).sentence.startswith("Predicted")
        (found,) = PREDICTIONS.of(summary.result)
        low, high = found.p95_range_ms
        assert low <= found.p95_ms <= high
        return high / low

    assert width(1.1) > width(0.1)


def test_a_packing_policy_is_refused_for_a_model_that_cannot_be_packed():
    runner = Simulator(ContenderResolver("minilm"), replace(cost_model(), packed=None))
    with pytest.raises(InputError, match="cannot be packed"):
        simulate(experiment("simulate"), runner, ["adaptive"], read_trace("article"), 1, False)


@pytest.fixture
def capacity(tmp_path):
    (cost := tmp_path / "cost.json").write_bytes(
        msgspec.json.encode(replace(cost_model(), replica=None))
    )

    def capacity(specs, **p95_ms):
        slo = ",".join(f"{name}:p95={limit}" for name, limit in p95_ms.items())
        given = {"trace": "near-capacity", "cost_model": cost, "repeats": 1, "target_rate": 1000}
        return find_capacity(policies=specs, slo=slo, **given)._summary

    return capacity


def test_capacity_is_the_edge_between_loads_that_hold_and_loads_that_miss(capacity):
    summary = capacity(["single", "fixed", "adaptive"], short=60)
    single, fixed, adaptive = CAPACITY.of(summary.result).policies
    above = [point for point in single.points if point.load > single.load]
    assert not any(point.passed for point in above)
    assert above[0].load <= 1.01 * single.load
    assert above[0].class_p95_ms["short"] > 60
    assert (
        (single.workers_needed - 1) * single.rate_per_s
        < 1000
        <= single.workers_needed * single.rate_per_s
    )
    assert adaptive.rate_per_s > single.rate_per_s > 5 * (fixed.rate_per_s or 0)
    assert (summary.answer.decision, summary.answer.policy) == ("adopt", "adaptive")


def test_capacity_stops_at_saturation_and_fails_where_no_load_holds(capacity):
    assert CAPACITY.of(capacity(["single"], short=1e6).result).policies[0].open_ended
    assert capacity(["single"], short=0.01).failed
    with pytest.raises(InputError, match="no class query, so its limit would check nothing"):
        capacity(["single"], query=50)


def test_windows_find_the_busy_part_and_record_the_cut():
    trace = Trace("t", tuple(Arrival(str(t), t, tokens=5) for t in (0, 50, 100, 101, 102, 200)))
    for window in (busiest_stretch(trace, 10), densest_requests(trace, 3)):
        assert [request.arrival_ns for request in window.requests] == [100, 101, 102]
        assert window.origin == {"part": "requests 3 to 5"}


def test_running_layer_by_layer_is_charged_to_batches_that_can_pause():
    model = replace(cost_model(), noise=(1.0,))
    plain = predicted_timing(model, 0)
    dearer = predicted_timing(replace(model, stepping_ns=400_000, stepping_share=0.5), 0)
    whole, stepped = (Job((Request("a", 15, 0),), Layout.packed(), layers=n) for n in (0, 6))
    assert dearer(whole, 0) == plain(whole, 0) == plain(stepped, 0)
    assert dearer(stepped, 0)[0] == pytest.approx(1.5 * plain(whole, 0)[0] + 400_000, abs=1)


def test_a_long_trace_gets_fewer_rounds_and_its_range_from_a_part(tmp_path, monkeypatch):
    def predicted(**keywords):
        found = simulating.simulate(trace=trace, policy=["single"], cost_model=cost, **keywords)
        return len(found.runs()), found.to_dict()["predictions"][0]["p95_range_ms"]

    monkeypatch.chdir(tmp_path)
    draw, cost = random.Random(0), tmp_path / "cost.json"
    cost.write_bytes(msgspec.json.encode(cost_model()))
    times = accumulate(draw.expovariate(1 / 20) for _ in range(2000))
    trace = write_rows(tmp_path / "t.jsonl", [{"arrival_ms": ms, "tokens": 20} for ms in times])
    whole = predicted(repeats=1)
    monkeypatch.setattr(simulating, "_ENOUGH_REQUESTS", 2000)
    monkeypatch.setattr(simulating, "_RANGED_REQUESTS", 600)
    rounds, (low, high) = predicted()
    assert rounds == 1 and low < high and [low, high] == pytest.approx(whole[1], rel=0.05)
    assert predicted(repeats=2)[0] == 2
