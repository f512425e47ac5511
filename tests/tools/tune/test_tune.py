"""`tune`'s choices, with predictions standing in for its replays."""

import msgspec
import pytest
from msgspec.structs import replace

from harness.measuring.options import Options
from harness.measuring.records.result import Plan
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.runner import Simulator
from harness.measuring.trials.workload import stage
from harness.model.cost import cost_key
from harness.model.engines.registry import ENGINES
from harness.model.model import load_manifest
from harness.system.cpus import Cpus
from harness.system.errors import InputError
from harness.tools.logs.reading import read_trace
from harness.tools.predict import replica_cost
from harness.tools.tune import space
from harness.tools.tune import tune as tuning
from harness.tools.tune.record import Candidate
from harness.tools.tune.report import choice_blocks
from harness.tools.tune.search import finalists, may_lead_by_luck, plainest
from tests.support import cost_model

MINILM = load_manifest("minilm")


@pytest.fixture
def predicted(tmp_path, monkeypatch):
    """Two CPUs, and a cost model for each configuration that is tried."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCH_BUDGET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(space, "available_cpus", lambda: 2)
    monkeypatch.setattr(replica_cost, "measured_cpus", lambda: Cpus(2, 2, 2))
    (tmp_path / "cache/costs").mkdir(parents=True)
    for name in ("minilm", "minilm-int8-stable"):
        for threads in (1, 2):
            model = replace(cost_model(), key=cost_key(ContenderResolver(name, threads).engine()))
            model.key.path.write_bytes(msgspec.json.encode(model))


def test_workers_and_threads_fit_the_cpus_unless_they_are_fixed():
    assert space.shapes(2, None, None) == [(1, 1), (2, 1), (1, 2)]
    assert space.shapes(8, None, 4) == [(1, 4), (2, 4)]
    assert space.shapes(4, 2, None) == [(2, 1), (2, 2)]
    assert space.shapes(2, 3, None) == [(3, 1)]


def test_it_finds_what_holds_both_limits_during_an_ingestion(predicted, monkeypatch):
    monkeypatch.setattr(tuning, "measuring", lambda runner, plan: runner)
    slo = "query:p95=30,ingest:p95=9000"
    result = tuning.tune(
        trace="ingestion", slo=slo, candidates=8, repeats=3, target_rate=1000, quick=True
    )
    found = result.to_dict()
    assert result.verdict.decision == "adopt"
    assert result.verdict.policy.startswith("continuous")
    assert not found["tuning"]["held_out"]
    assert [each["class_name"] for each in found["choice"]["headroom"]] == ["query", "ingest"]
    assert all(each["share"] > 0 for each in found["choice"]["headroom"])
    sizing = found["tuning"]["sizing"]
    assert sizing["replicas"] - 1 < 1000 / sizing["rate_per_s"] <= sizing["replicas"]
    assert any("1,000 a second needs" in block.text for block in choice_blocks(result._summary))
    assert {c["spec"].partition("@")[2] for c in found["tuning"]["candidates"]} == {
        "",
        "workers=2,threads=1",
        "workers=1,threads=2",
    }


@pytest.mark.slow
def test_another_manifest_is_weighed_and_priced(predicted):
    manifests = ["minilm", "minilm-int8-stable"]
    quick = {
        "workers": 1,
        "threads": 1,
        "candidates": 1,
        "finalists": 1,
        "repeats": 1,
        "quick": True,
    }
    found = tuning.tune(trace="article", manifest=manifests, **quick).to_dict()["tuning"]
    assert "packed@manifest=minilm-int8-stable" in [c["spec"] for c in found["candidates"]]
    (change,) = found["contracts"]
    assert 0.9 < change["min_cosine"] <= change["mean_cosine"] < 0.999999


def test_finalists_cover_the_configurations_and_keep_clear_of_the_limits():
    def candidate(spec, objective, share=0.5):
        figures = {"objective": objective, "p95_ms": objective, "limit_share": share}
        return Candidate(spec=spec, family=spec[0], passed=share <= 1, busy_ms=1, **figures)

    tried = [
        candidate("single", 90),
        candidate("tight@workers=2", 5, share=0.97),
        candidate("a@workers=2", 10),
        candidate("b@workers=2", 11),
        candidate("a@threads=2", 20),
        candidate("a", 30),
    ]
    assert finalists(tried, None) == ["a@workers=2", "a@threads=2", "a"]
    assert finalists(tried, 1) == ["a@workers=2"]


def test_a_setting_that_may_lead_by_luck_gives_way_to_its_familys_defaults():
    runner, plan = Simulator(ContenderResolver(MINILM), cost_model()), Plan(policies=())
    setup = plan, stage(runner.admit(read_trace("low-load")), plan.conditions)
    specs = ["single", "buckets", "buckets:max_wait_ms=14", "fixed", "fixed:max_batch=1"]
    figures = {"passed": True, "objective": 9, "p95_ms": 9, "busy_ms": 1}
    tried = [Candidate(spec=spec, family=spec.partition(":")[0], **figures) for spec in specs]
    found = plainest(specs[2::2], tried, lambda *pair: may_lead_by_luck(runner, *setup, *pair))
    assert found == ["buckets", "fixed:max_batch=1"]


def test_it_weighs_the_listed_engines_and_no_other(monkeypatch):
    monkeypatch.setitem(ENGINES, "other", ENGINES["onnxruntime"])
    runner = Simulator(ContenderResolver(MINILM, find_cost=lambda engine: cost_model()))
    for listed, suffixes in (([], {""}), (["onnxruntime", "other"], {"", "engine=other"})):
        found = space.families(
            runner, Options(workers=1, threads=1, engine=listed), "single", [5], 1
        )
        assert {family.spec.partition("@")[2] for family in found} == suffixes


def test_a_model_that_cannot_be_packed_shares_in_whole_batches():
    runner = Simulator(ContenderResolver(MINILM), replace(cost_model(), packed=None))
    found = space.families(runner, Options(workers=1, threads=1), "single", [5, 50], 1)
    assert [family.spec for family in found] == [*space.PADDED, "continuous:pack=false"]


def test_what_a_family_fixes_narrows_its_other_choices(predicted):
    options = Options(policies=["single", "packed@threads=2"])
    found = space.families(
        Simulator(ContenderResolver(MINILM), cost_model()), options, "single", [5], 1
    )
    assert [family.spec for family in found] == ["packed@workers=1,threads=2"]


def test_teis_budget_is_never_below_the_models_limit():
    runner = Simulator(ContenderResolver(replace(MINILM, max_length=600)), cost_model())
    (family,) = space.families(runner, Options(), "tei", [5, 50], 150)
    assert min(family.ranges["max_batch_tokens"]) == 600
    assert family.spec.startswith("tei:max_client_batch_size=150")


def test_a_parameter_that_a_spec_fixes_is_not_searched_however_it_is_spaced():
    options = Options(
        policies=["single", "packed:max_wait_ms=0, max_batch =4"], workers=1, threads=1
    )
    (family,) = space.families(
        Simulator(ContenderResolver(MINILM), cost_model()), options, "single", [5], 1
    )
    assert list(family.ranges) == ["max_tokens"]


@pytest.mark.parametrize("trials_before", [3, 6])
def test_the_same_command_finishes_an_interrupted_tune(predicted, monkeypatch, trials_before):
    """It is interrupted in the rounds, or after them."""
    ran, stops = [], [trials_before]

    def stop_once():
        if len(ran) in stops:
            stops.clear()
            raise KeyboardInterrupt

    class Replays(Simulator):
        basis = "measured"

        def trial(self, *arguments):
            stop_once()
            ran.append(arguments[1].label)
            return super().trial(*arguments)

    sized = tuning.Sizer.predicted
    monkeypatch.setattr(tuning.Sizer, "predicted", lambda sizer: stop_once() or sized(sizer))
    monkeypatch.setattr(tuning, "measuring", lambda runner, plan: Replays(runner.lineup))
    quick = {"candidates": 1, "finalists": 1, "repeats": 3, "threads": 1, "workers": 1}
    keywords = {"trace": "bursts", "out": "choice", "quick": True, "interleave": False, **quick}
    with pytest.raises(KeyboardInterrupt):
        tuning.tune(**keywords)
    with pytest.raises(InputError, match="exists"):
        tuning.tune(**keywords, seed=1)
    monkeypatch.setattr(tuning, "search", None)
    assert tuning.tune(**keywords).to_dict()["tuning"]["sizing"]["rate_per_s"]
    assert len(ran) == 6
    with pytest.raises(InputError, match="exists"):
        tuning.tune(**keywords)
