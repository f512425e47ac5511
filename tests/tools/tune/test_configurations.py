"""Contenders that differ in workers, threads or manifest; and limits that are given inline."""

import msgspec
import pytest
from msgspec.structs import replace

import harness
from harness.measuring.metrics.runs import assess
from harness.measuring.records.result import Plan
from harness.measuring.records.store import read_result, write_record
from harness.measuring.trials import model_runner
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.model_runner import ModelRunner
from harness.model.cost import cost_key
from harness.scheduling.limits import ClassLimits, Limits, read_limits
from harness.scheduling.loading import load_policy
from harness.scheduling.specs import Overrides, split_contender, with_settings
from harness.scheduling.trial import Health
from harness.system.errors import InputError
from tests.support import cost_model, write_rows


@pytest.fixture
def folder(tmp_path, quick_model):
    """With a trace, and a manifest that cuts its longer texts short."""
    write_rows(tmp_path / "t.jsonl", [{"arrival_ms": 0, "text": "word " * n} for n in range(1, 25)])
    text = (tmp_path / "minilm").read_text()
    cut = text.replace("max_length = 256", "max_length = 16").replace('"reject"', '"truncate"')
    (tmp_path / "cut.toml").write_text(cut)
    return tmp_path


@pytest.mark.parametrize(
    ("spec", "policy", "own"),
    [
        ("buckets:bounds=16/64@workers=2,threads=3", "buckets:bounds=16/64", Overrides(2, 3)),
        ("me@host/p.py:P:a=1", "me@host/p.py:P:a=1", Overrides()),
        (
            "a@b/p.py:P@manifest=/x@y/a,b.toml,workers=2",
            "a@b/p.py:P",
            Overrides(2, None, "/x@y/a,b.toml"),
        ),
    ],
)
def test_a_suffix_is_told_from_a_path(spec, policy, own):
    assert split_contender(spec) == (policy, own)
    assert split_contender(with_settings(spec, {"k": 1}))[1] == own


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("single@worker=2", "Did you mean workers"),
        ("single@workers=0", "from 1 to 256"),
        ("single@threads=", "from 1 to 1024"),
        ("single@threads=1,threads=2", "given twice"),
        ("single@2", "key=value after the @"),
        ("single@workers=2", "takes the policy alone"),
    ],
)
def test_a_wrong_or_misplaced_suffix_is_refused(spec, cause):
    with pytest.raises(InputError, match=cause):
        load_policy(spec)


def test_each_is_simulated_with_its_own_workers_and_cost_model(folder, monkeypatch):
    monkeypatch.setenv("BATCH_BUDGET_CACHE", str(folder / "cache"))
    usual = cost_model()
    slow = replace(usual, key=cost_key(ContenderResolver("minilm", 2).engine()), handover_ns=1e8)
    (folder / "cache/costs").mkdir(parents=True)
    for each in (usual, slow):
        each.key.path.write_bytes(msgspec.json.encode(each))
    specs = ["single", "single@workers=3", "single@threads=2"]
    found = harness.simulate(trace="t.jsonl", policies=specs)
    one, three, slower = (policy["runs"][0] for policy in found.to_dict()["policies"])
    assert found.verdict.policy == "single@workers=3"
    assert three["elapsed_ms"] < one["elapsed_ms"] / 2 < 2400 < slower["elapsed_ms"]
    assert 0.6 < three["utilisation"] <= 1


def test_each_is_measured_against_its_own_reference_and_resumes(folder):
    specs = ["single", "packed@workers=2,manifest=cut.toml"]
    found = harness.run(trace="t.jsonl", policies=specs, repeats=1, out="out").to_dict()
    whole, cut = (policy["runs"][0] for policy in found["policies"])
    assert whole["equality"]["passed"] and cut["equality"]["passed"]
    assert (whole["truncated"], cut["truncated"], cut["equality"]["compared"]) == (0, 10, 24)
    assert cut["used_positions"] == whole["used_positions"] - sum(range(1, 11))

    stored = read_result(folder / "out")
    trial = next(trial for trial in stored.trials if trial.policy == 1)
    trial.health = Health(lateness_p50_ms=0, lateness_p95_ms=0, lateness_max_ms=0, cpus=1)
    assert assess(stored.plan, stored.scenarios[0], trial).invalid_because[0].kind == "too_few_cpus"

    stored.finished = False
    write_record(folder / "out", stored)
    assert harness.run(resume=True, out="out").to_dict()["finished"]
    (folder / "cut.toml").write_text((folder / "cut.toml").read_text().replace("= 16", "= 17"))
    with pytest.raises(InputError, match="begun with other policies"):
        harness.run(resume=True, out="out")


def test_the_room_for_turns_counts_each_contenders_workers(monkeypatch):
    runner = ModelRunner(ContenderResolver("minilm", 1))
    monkeypatch.setattr(
        model_runner, "free_memory_bytes", lambda: 6 * runner.model.most_worker_bytes
    )
    runner.interleave = True
    assert runner.room(Plan(policies=runner.describe(["single"] * 4))) == 4
    assert runner.room(Plan(policies=runner.describe(["single"] * 3 + ["single@workers=2"]))) == 3


def test_limits_can_be_given_inline():
    assert read_limits("query:p95=50, a:b:max=5e3,query:p50=9ms,error_budget=0.01") == Limits(
        error_budget=0.01,
        classes={"query": ClassLimits(p95_ms=50, p50_ms=9), "a:b": ClassLimits(max_ms=5000)},
    )
    assert len(read_limits(",".join(f"class{n}:p95=1" for n in range(99))).classes) == 99


@pytest.mark.parametrize(
    "text",
    [
        "p90=50",
        "q:p90=50",
        "q:p95",
        "q:p95=5s",
        "q:p95=0",
        "q:p95=nan",
        "q:p95=1,q:p95=2",
        "error_budget=5",
    ],
)
def test_a_wrong_inline_limit_is_refused(text):
    with pytest.raises(InputError, match=f"--slo {text}: "):
        read_limits(text)
