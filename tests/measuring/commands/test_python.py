"""The experiments as Python functions."""

import json
import subprocess
import sys

import msgspec
import pytest

import harness
from harness import HarnessError, Policy
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.loads import capacity_per_s
from harness.measuring.trials.runner import Simulator
from harness.measuring.trials.workload import stage
from harness.scheduling.loading import load_policy, ranges_of
from harness.scheduling.request import Arrival
from harness.scheduling.trial import Conditions, Health
from harness.system.messages import Observer
from harness.tools.tune.tune import tune
from harness.traces.trace import Trace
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

    classes, notes, runner = set(), [], Busy(ContenderResolver("minilm"), cost_model())
    trace = Trace("t", tuple(Arrival(name, 0, tokens=9, class_name=name) for name in "ab"))
    inputs = stage(runner.admit(trace), Conditions()).tokenised
    capacity_per_s(
        runner, inputs, runner.describe(["single"])[0], Conditions(), Observer(notes.append)
    )
    assert classes == {"a", "b"}
    assert "in doubt: the machine was busy" in notes[0]
