"""The experiments as Python functions."""

import inspect
import json
import subprocess
import sys

import msgspec
import numpy as np
import pytest

import harness
from harness import HarnessError, Policy
from harness.core.progress import Observer
from harness.execution.contender import Lineup
from harness.execution.workload import stage
from harness.experiments.loads import capacity_per_s
from harness.experiments.runners.simulator import Simulator
from harness.experiments.tune import tune
from harness.policies.load import load_policy, ranges_of
from harness.records.plan import Conditions
from harness.records.trial import Health
from harness.workloads.trace import Arrival, Trace
from tests.support import cost_model, write_rows

MAIN = """
import json, harness
CUT = 8

class Mine(harness.Policy):
    def lane(self, request):
        return request.length > CUT

result = harness.run(trace="t.jsonl", policies=["single", Mine(max_batch=4)], repeats=1, out="out")
print(json.dumps(result.to_dict()))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, quick_model):
    write_rows(
        tmp_path / "t.jsonl", [{"arrival_ms": n, "tokens": 6 + n % 2 * 9} for n in range(16)]
    )
    (tmp_path / "cost.json").write_bytes(msgspec.json.encode(cost_model()))


def test_a_policy_from_main_runs_and_the_document_is_that_of_the_command(cli):
    document = json.loads(subprocess.check_output([sys.executable, "-c", MAIN]))
    mine = document["policies"][1]
    assert mine["policy"] == "Mine:max_batch=4"
    assert (mine["runs"][0]["padding_share"], mine["runs"][0]["equality"]["compared"]) == (0, 16)
    assert document == harness.load_result("out").to_dict() == cli("report", "out", "--json").json


def test_objects_that_no_spec_tells_apart_stay_apart_and_their_names_stay_text():
    def cutting(cut):
        return type("<b>", (Policy,), {"lane": lambda self, request: request.length > cut})()

    result = harness.simulate(
        trace="t.jsonl", policy=[cutting(8), cutting(99)], cost_model="cost.json"
    )
    padding = [p["runs"][0]["padding_share"] for p in result.to_dict()["policies"]]
    assert padding[0] == 0 < padding[1]
    assert "<table>" in result._repr_html_() and "<b>" not in result._repr_html_()
    assert result.verdict.sentence in repr(result)


def test_verify_reports_a_failure_and_does_not_raise():
    result = harness.verify(trace="t.jsonl", policies=["longest"], inject="swap")
    assert (result.failed, result.verdict.decision) == (True, "none_passes")


def test_embed_gives_a_row_for_each_text():
    vectors = harness.embed(["a text", "another", "a text"], manifest="minilm")
    assert (vectors.dtype, vectors.shape, harness.embed([]).shape) == (
        "float32",
        (3, 384),
        (0, 384),
    )
    assert np.array_equal(vectors[0], vectors[2]) and not np.allclose(vectors[0], vectors[1])
    with pytest.raises(HarnessError, match="text 2: it is not text"):
        harness.embed(["a", 7])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"repeat": 3}, "Did you mean repeats"),
        ({"workers": 1.5}, "--workers 1.5"),
        ({"load": float("nan")}, "--load"),
        ({"min_gain": 5}, "Write 0.05"),
        ({"policies": [Policy]}, "an instance of a Policy"),
        ({"trace": None}, "--trace is missing"),
        ({"tolerance": 0.1}, "no effect by itself. Add --url"),
    ],
)
def test_a_bad_keyword_is_a_clear_error(keywords, message):
    with pytest.raises(HarnessError, match=message):
        harness.run(**{"trace": "t.jsonl"} | keywords)


def test_the_signature_shows_the_flags_with_their_defaults():
    assert inspect.signature(harness.run).parameters["drain_ms"].default == 30_000


def test_resuming_takes_the_limits_from_the_plan_and_not_from_their_file(tmp_path):
    (slo := tmp_path / "slo.toml").write_text("[classes.short]\np95_ms = 1e6\n")
    first = harness.run(trace="t.jsonl", policy="single", slo=slo, repeats=1, max_queue=99, out="o")
    slo.unlink()
    assert harness.run(resume=True, out="o").to_dict()["plan"] == first.to_dict()["plan"]
    with pytest.raises(HarnessError, match="begun with other seed"):
        harness.run(resume=True, out="o", seed=5)


def test_tune_searches_the_ranges_that_a_policy_declares(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from harness import Policy\n"
        "class Mine(Policy):\n"
        "    cut: int = 99\n"
        "    def lane(self, request): return request.length > self.cut\n"
        "    def tuning_ranges(self, lengths): return {'cut': [min(lengths), 50]}\n"
    )
    quick = {"cost_model": "cost.json", "candidates": 8, "finalists": 1, "repeats": 1}
    policies = ["longest", "mine.py:Mine"]
    found = tune(trace="t.jsonl", policies=policies, quick=True, **quick).to_dict()["tuning"]
    specs = {candidate["spec"] for candidate in found["candidates"]}
    assert specs == {"longest", "mine.py:Mine", "mine.py:Mine:cut=6", "mine.py:Mine:cut=50"}


def test_a_range_for_no_parameter_is_the_policys_error():
    policy = type("Mine", (Policy,), {"tuning_ranges": lambda self, _: {"max_btach": [1]}})()
    with pytest.raises(HarnessError, match="Did you mean max_batch"):
        ranges_of(policy, "mine", [5])
    assert ranges_of(load_policy("single"), "single", [5]) == {}


def test_capacity_is_measured_with_the_classes_and_says_when_it_is_in_doubt():
    class Busy(Simulator):
        def trial(self, workload, *rest):
            classes.update(workload.scenario.class_name)
            trial = super().trial(workload, *rest)
            trial.health = Health(
                lateness_p50_ms=0, lateness_p95_ms=0, lateness_max_ms=0, cpus=2, other_cpus=2
            )
            return trial

    classes, notes, runner = set(), [], Busy(Lineup("minilm"), cost_model())
    trace = Trace("t", tuple(Arrival(name, 0, tokens=9, class_name=name) for name in "ab"))
    inputs = stage(runner.admit(trace), Conditions()).tokenised
    capacity_per_s(
        runner, inputs, runner.describe(["single"])[0], Conditions(), Observer(notes.append)
    )
    assert classes == {"a", "b"}
    assert "in doubt: the machine was busy" in notes[0]
