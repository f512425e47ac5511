"""Serving what a result's verdict names."""

import shutil

import msgspec
import pytest
from msgspec.structs import replace

import harness
from harness import Batcher
from harness.measuring.records.store import read_result, write_record
from harness.scheduling.limits import read_limits
from harness.serving.batcher import Replica
from harness.system.errors import InputError
from tests.conftest import ROOT
from tests.support import cost_model, write_rows

MINE = "from harness.scheduling.policies.packing import Adaptive\nclass Mine(Adaptive): pass\n"
SPEC = "mine.py:Mine:max_batch=5@workers=2"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "cost.json").write_bytes(msgspec.json.encode(cost_model()))
    shutil.copy(ROOT / "manifests/minilm.toml", "m.toml")
    write_rows(tmp_path / "t.jsonl", [{"arrival_ms": n, "tokens": 9} for n in range(8)])
    given = {"trace": "t.jsonl", "manifest": "m.toml", "cost_model": "cost.json"}
    harness.simulate(policies=[SPEC], max_queue=40, repeats=1, out="out", **given)
    return tmp_path


def test_it_serves_the_whole_configuration():
    with Batcher.from_result("out", deadline_ms=60_000) as batcher:
        assert batcher.embed_blocking(["a text"]).shape == (1, 384)
    conditions = batcher.conditions
    assert (conditions.workers, conditions.max_queue, conditions.deadline_ms) == (2, 40, 60_000)
    assert (batcher.contender.policy.max_batch, batcher.contender.policy.cost) == (
        5,
        cost_model(),
    )


def test_a_verdicts_spec_can_be_pasted():
    assert Batcher("single@workers=2,threads=3", workers=1).cpus == 6


def test_a_changed_policy_file_is_refused_before_it_runs(folder):
    (folder / "mine.py").write_text(MINE + "open('ran', 'w').close()\n")
    with pytest.raises(InputError, match="has changed since it was measured"):
        Batcher.from_result("out")
    assert not (folder / "ran").exists()


def test_a_changed_manifest_is_refused_and_a_missing_one_comes_from_the_result(folder):
    file = folder / "m.toml"
    file.write_text(file.read_text().replace('pooling = "mean"', 'pooling = "cls"'))
    with pytest.raises(InputError, match="differs in pooling"):
        Batcher.from_result("out")
    file.unlink()
    assert Batcher.from_result("out").contender.model.manifest.pooling == "mean"


def test_another_cpu_is_warned_of_and_no_winner_is_refused(folder):
    result, warnings = read_result(folder / "out"), []
    result.provenance = replace(result.provenance, cpu="Z80")
    write_record(folder / "out", result)
    Batcher.from_result("out", warn=warnings.append)
    assert "was made on Z80" in warnings[0]
    assert "predicted, not measured" in warnings[-1]
    result.verdict = replace(result.verdict, decision="none_passes", policy=None)
    write_record(folder / "out", result)
    Batcher.from_result("out", warn=warnings.append)
    assert warnings[-1].endswith(f"named no policy when it was stored. Today's rule serves {SPEC}.")
    result.plan = replace(result.plan, limits=read_limits("p95=0.001"))
    write_record(folder / "out", result)
    with pytest.raises(InputError, match="names nothing to serve"):
        Batcher.from_result("out")


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--workers", "does not go with --from"), ("--max-queue", "measured with --max-queue 40")],
)
def test_a_flag_cannot_change_what_was_measured(cli, flag, cause):
    ran = cli("serve", "--from", "out", "--port", 0, flag, 1)
    assert ran.status == 2
    assert cause in ran.err


def test_a_server_limits_a_queue_that_the_result_left_open():
    given = {"trace": "t.jsonl", "manifest": "m.toml", "cost_model": "cost.json"}
    harness.simulate(policies=["single"], repeats=1, out="open", **given)
    for result, limits in (("open", (256, 2048)), ("out", (40, None))):
        conditions = Replica.from_result(result).conditions
        assert (conditions.max_queue, conditions.max_bulk_queue) == limits


@pytest.mark.parametrize("name", ["adaptive", "continuous", "deadline"])
def test_a_built_in_is_served_with_its_stored_settings_and_limits(folder, name):
    given = {"trace": "t.jsonl", "manifest": "m.toml", "cost_model": "cost.json"}
    harness.simulate(policies=[name], slo="p95=900", repeats=1, out="old", **given)
    (file,) = (folder / "old").glob("result.json")
    stored = file.read_text().replace('"max_tokens":"none"', '"max_tokens":"512"')
    file.write_text(stored.replace('"max_batch":"256"', '"max_batch":"64"'))
    policy = Replica.from_result("old").contender.policy
    assert (policy.max_tokens, policy.max_batch) == (512, 64)
    assert name != "deadline" or policy.limits.p95_ms == 900


def test_limits_make_deadline_the_default_policy():
    with Replica(slo="short:p95=500") as batcher:
        assert batcher.embed_blocking(["a text"]).shape == (1, 384)
    assert batcher.contender.spec == "deadline"
    assert batcher.contender.policy.limits == batcher.limits == read_limits("short:p95=500")
