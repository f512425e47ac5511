"""`tune` and `capacity` from end to end, with and without the real server."""

import asyncio
import json

import msgspec
import pytest
from msgspec.structs import replace

from harness import Batcher
from harness.model.cost import open_cost_model
from harness.system.errors import InputError
from harness.tools.capacity.capacity import capacity
from harness.tools.capacity.report import highest_rates
from harness.tools.predict import replica_cost
from harness.tools.tune import sizing
from harness.tools.tune import tune as tuning
from harness.tools.tune.record import TUNING, Served
from harness.tools.tune.report import choice_blocks
from tests.support import cost_model, write_rows

BRIEF = {"trace": "t.jsonl", "workers": 1, "threads": 1, "candidates": 1, "finalists": 1}


@pytest.fixture
def stored(quick_model, tmp_path, monkeypatch):
    """Puts a cost model in the cache, and returns its path. Predictions stand in for replays."""
    monkeypatch.setenv("BATCH_BUDGET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "measuring", lambda runner, plan: runner)
    monkeypatch.setattr(tuning, "_candidates", in_this_process)
    (tmp_path / "cache/costs").mkdir(parents=True)
    write_rows(tmp_path / "t.jsonl", [{"arrival_ms": 20 * n, "tokens": 12} for n in range(32)])

    def store(**changes):
        model = replace(cost_model(), **changes)
        model.key.path.write_bytes(msgspec.json.encode(model))
        return model.key.path

    return store


def in_this_process(experiment, runner, options, workload, whole):
    with tuning.judges(runner, experiment.plan, workload, False) as judge:
        return judge([("single", "single"), ("longest", "longest")])


def said(blocks):
    return " ".join(getattr(block, "text", "") for block in blocks)


def test_without_the_http_extra_the_rate_is_only_predicted_and_has_no_front(stored, monkeypatch):
    stored(replica=None)
    for module in (replica_cost, sizing):
        monkeypatch.setattr(module, "has_http", lambda: False)
    result = tuning.tune(slo="call_p95=400", repeats=1, **BRIEF)
    found, text = result.to_dict(), said(choice_blocks(result._summary))
    assert found["tuning"]["sizing"]["basis"] == "predicted"
    assert [each["served_ms"] for each in found["choice"]["headroom"]] == [None]
    assert "a prediction, with no safety margin and without HTTP and tokenising" in text
    assert "'http' extra" in text
    assert "None" not in text


def test_a_server_gets_the_chosen_bound_and_may_change_only_that(stored):
    stored()
    result = tuning.tune(slo="p95=400", repeats=1, quick=True, out="chosen", **BRIEF)
    assert "a prediction, with no safety margin:" in said(choice_blocks(result._summary))
    bound = result.to_dict()["plan"]["conditions"]["max_queue"]
    assert 16 <= bound == Batcher.from_result("chosen").conditions.max_queue
    assert Batcher.from_result("chosen", max_queue=3).conditions.max_queue == 3
    tuning.tune(slo="p95=400", repeats=1, quick=True, max_queue=50, out="given", **BRIEF)
    with pytest.raises(InputError, match="measured with --max-queue 50"):
        Batcher.from_result("given", max_queue=3)


def test_capacity_counts_the_front_and_says_so(stored, monkeypatch):
    monkeypatch.setattr(replica_cost, "has_http", lambda: False)
    rates = []
    for changes, words in (({}, "include the HTTP"), ({"replica": None}, "time for HTTP")):
        stored(**changes)
        result = capacity(trace="t.jsonl", slo="p95=12", policies=["single"], repeats=1)
        assert words in said(highest_rates(result._summary))
        rates.append(result.to_dict()["capacity"]["policies"][0]["rate_per_s"])
    assert rates[0] < rates[1]


@pytest.mark.slow
def test_tune_times_the_front_and_confirms_on_the_real_server_even_in_a_notebook(stored, tmp_path):
    path = stored(replica=None)

    async def cell():
        return tuning.tune(slo="call_p95=2000", repeats=1, replay_s=1, out="choice", **BRIEF)

    result = asyncio.run(cell())
    found, front = result.to_dict(), open_cost_model(path).replica
    assert front.call_ns > 0 < front.front_rss_mb
    sized = json.loads((tmp_path / "choice/result.json").read_text())["tuning"]["sizing"]
    assert sized["basis"] == "served", sized["not_served"]
    held = [offer["rate_per_s"] for offer in sized["served"]["offers"] if offer["held"]]
    assert sized["rate_per_s"] in held or max(held) >= 1.1 * sized["rate_per_s"]
    assert 0 < found["choice"]["headroom"][0]["served_ms"] < 2000
    assert "and the client on" in said(choice_blocks(result._summary))
    print(said(choice_blocks(result._summary)), sized, front)


@pytest.mark.parametrize(("promised", "told"), [(17, True), (40, False)])
def test_a_promise_below_the_rate_that_was_served_is_explained(stored, promised, told):
    stored()
    summary = tuning.tune(slo="p95=400", repeats=1, quick=True, **BRIEF)._summary
    served = Served(
        server_cpus=[0],
        client_cpus=[1],
        own_rate_per_s=28,
        held_own_rate=True,
        latency_ms=[9],
        edge_per_s=promised / 0.81,
        offers=[],
        disturbed=False,
    )
    found = TUNING.of(summary.result)
    sized = replace(found.sizing, basis="served", rate_per_s=promised, served=served)
    TUNING.put(summary.result, replace(found, sizing=sized))
    assert ("more than one replica" in said(choice_blocks(summary))) == told
