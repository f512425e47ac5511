"""Trials that take turns, with real workers. Nothing here depends on how fast the machine is."""

import json
import os
import shutil
import time
from itertools import pairwise

import psutil
import pytest

import harness
from harness import Policy
from harness.measuring.records.store import read_result
from harness.measuring.trials import model_runner, watching
from tests.support import SAMPLES, write_rows


@pytest.fixture(autouse=True)
def folder(tmp_path, quick_model):
    write_rows(tmp_path / "t.jsonl", [{"arrival_ms": 30 * n, "tokens": 60 + n} for n in range(8)])


def run(**keywords):
    document = harness.run(**{"trace": "t.jsonl", "repeats": 1, "out": "out"} | keywords).to_dict()
    return document, read_result(harness.load_result("out")._paths["result"])


def test_only_the_contender_whose_turn_it_is_runs_and_all_share_the_same_cpus(monkeypatch):
    processes, seen, go = [], [], watching._TrialProcess.go

    def watched(self, message):
        if isinstance(message, int):
            for worker in (w for p in processes if p is not self for w in p._memory.workers):
                while worker.status() != psutil.STATUS_STOPPED:  # A signal takes a moment.
                    assert time.monotonic() < limit
                seen.append((self, tuple(worker.cpu_affinity())))
        else:
            processes.append(self)
        go(self, message)

    limit = time.monotonic() + 60
    monkeypatch.setattr(watching._TrialProcess, "go", watched)
    document, stored = run(policies=["single", "continuous"])
    turns = [process for process, _ in seen]
    assert sum(a is not b for a, b in pairwise(turns)) >= 4
    assert {cpus for _, cpus in seen} == {tuple(stored.trials[0].pinned_cpus)}
    assert (document["method"], document["clock"]) == ("interleaved", "cpu")
    for policy in document["policies"]:
        (each,) = policy["runs"]
        assert each["equality"]["compared"] == 8 and each["yardstick_ns"] > 0 and each["valid"]


def test_an_hour_of_idle_time_is_skipped_and_a_policys_own_time_is_not(tmp_path):
    class Slow(Policy):
        def decide(self, waiting, now_ns):
            time.sleep(0.2)
            return harness.Batch([waiting.oldest()])

    write_rows(tmp_path / "t.jsonl", [{"arrival_ms": 1_800_000 * n, "tokens": 9} for n in range(3)])
    (each,) = run(policy=Slow())[0]["policies"][0]["runs"]
    assert each["elapsed_ms"] > 3_600_000
    assert each["latency_ms"]["p50"] > 200


def test_a_clock_stands_still_during_the_others_turns(monkeypatch):
    times_ns = watching.Yardstick.times_ns
    monkeypatch.setattr(watching.Yardstick, "times_ns", lambda *a: time.sleep(0.5) or times_ns(*a))
    monkeypatch.setattr(watching, "LEAD_NS", 40_000_000)
    document, _ = run(policies=["single", "single"], deadline_ms=450, batch_timeout_ms=450)
    assert [p["runs"][0]["outcomes"]["completed"] for p in document["policies"]] == [8, 8]


def test_several_workers_overlap_on_the_clock(tmp_path):
    write_rows(tmp_path / "t.jsonl", [{"arrival_ms": 0, "tokens": 200}] * 6)
    _, stored = run(policy="single", workers=2)
    first, second = stored.trials[0].batches[:2]
    assert first.worker != second.worker and second.dispatch_ns < first.end_ns
    assert stored.trials[0].equality.compared == 6


def test_where_memory_is_short_each_group_has_its_own_baseline_and_no_pinning_is_said(monkeypatch):
    monkeypatch.setattr(model_runner, "free_memory_bytes", lambda: 0)
    monkeypatch.delattr(os, "sched_setaffinity")
    document, stored = run(policies=["single", "longest", "packed"])
    assert sorted((each.group, each.policy > 0) for each in stored.trials) == [
        (group, is_challenger) for group in (0, 1) for is_challenger in (False, True)
    ]
    assert [p["comparison"]["interval"]["pairs"] for p in document["policies"][1:]] == [1, 1]
    assert any("cannot pin" in warning for warning in document["warnings"])


def test_no_interleave_is_real_time_with_a_yardstick():
    document, stored = run(policy="single", interleave=False)
    assert (document["method"], document["clock"]) == ("real-time", "wall")
    assert stored.trials[0].yardstick_ns > 0 and "--no-interleave" in document["command"]


def test_a_worker_that_really_dies_takes_its_paused_batch_and_is_replaced(tmp_path):
    (tmp_path / "minilm").unlink()  # The long batch must still be running at 7 ms.
    rows = [{"arrival_ms": at, "tokens": n} for at, n in ((0, 256), (7, 9), (60_000, 9))]
    write_rows(tmp_path / "t.jsonl", rows)
    (each,) = run(policy="continuous", fault="die@7")[0]["policies"][0]["runs"]
    assert (each["reasons"], each["restarts"]) == ({"failed": {"worker_died": 2}}, 1)
    assert each["equality"]["compared"] == 1


def test_an_unfinished_result_from_before_interleaving_resumes_without_it(tmp_path):
    _, fresh = run(policy="single", interleave=False, out="out")
    old = json.loads((SAMPLES / "result-1-run.json").read_text())
    now = json.loads((tmp_path / "out/result.json").read_text())
    # The released keys and policies, with this machine's provenance and this trace.
    old |= {key: now[key] for key in ("provenance", "scenarios")}
    old |= {
        "finished": False,
        "trials": [],
        "command": ["batch-budget", "run", "--trace", "t.jsonl"],
    }
    old["plan"] |= {"repeats": 1, "limits": None, "policies": old["plan"]["policies"][:1]}
    assert old["plan"]["policies"][0]["source_sha256"] != fresh.plan.policies[0].source_sha256
    shutil.rmtree(tmp_path / "out")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/result.json").write_text(json.dumps(old))
    document = harness.run(resume=True, out="out").to_dict()
    assert (document["finished"], document["method"]) == (True, "real-time")


def test_a_stall_lasts_as_long_as_asked_whatever_the_others_do_meanwhile():
    document, _ = run(policies=["single"] * 3, fault="stall@0+300")
    assert all(p["runs"][0]["latency_ms"]["max"] > 300 for p in document["policies"])


def test_a_batch_that_ends_just_after_its_timeout_has_stalled(tmp_path):
    write_rows(tmp_path / "t.jsonl", [{"arrival_ms": 0, "tokens": 9}])
    (each,) = run(policy="single", batch_timeout_ms=0.2)[0]["policies"][0]["runs"]
    assert each["reasons"] == {"failed": {"worker_stalled": 1}}


@pytest.mark.parametrize("interleave", [True, False])
def test_the_clock_starts_once_the_loop_is_set_up(tmp_path, interleave):
    class SlowToStart(Policy):
        def new_state(self):
            time.sleep(1)

    write_rows(tmp_path / "t.jsonl", [{"arrival_ms": at, "tokens": 9} for at in (0, 900)])
    _, stored = run(policy=SlowToStart(max_wait_ms=0), interleave=interleave)
    assert stored.trials[0].batch == [0, 1]
