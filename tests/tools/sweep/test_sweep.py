import psutil
import pytest

import harness
from harness.tools.sweep import run

pytestmark = pytest.mark.usefixtures("calibrated")


class Cut(harness.Policy):
    cut: int = 32

    def lane(self, request):
        return request.length > 320 // self.cut


def points(**keywords):
    return harness.simulate(trace="t.jsonl", **keywords).to_dict()["sweep"]


def test_a_point_is_what_simulate_gives_alone_and_the_pick_is_no_winner(cli, tmp_path):
    flags = "--trace t.jsonl --policy single --policy buckets --out s --json"
    ran = cli("simulate", *flags.split(), "--vary", "bounds=16+64/256", "--vary", "load=2/0.5")
    found = ran.json["sweep"]
    assert [(point["policy"], point["values"]) for point in found[1:4]] == [
        ("single", {"load": 2}),
        ("buckets", {"bounds": "16/64", "load": 0.5}),
        ("buckets", {"bounds": "16/64", "load": 2}),
    ]
    alone = harness.simulate(trace="t.jsonl", policy="buckets:bounds=16/64", load=2).to_dict()
    assert found[3]["runs"][0]["latency_ms"] == alone["policies"][0]["runs"][0]["latency_ms"]
    assert 0 < found[3]["bound"]["p95_ms"] == alone["bound"]["p95_ms"]
    verdict = ran.json["verdict"]
    assert (ran.status, verdict["decision"]) == (0, "inconclusive")
    assert "A sweep proves no winner" in verdict["sentence"]
    assert "The best policy at each" in (tmp_path / "s" / "report.html").read_text()
    assert harness.load_result("s").to_dict()["sweep"] == found


def test_processes_give_the_same_points_even_of_an_object(monkeypatch):
    keywords = {"policy": Cut(), "vary": {"cut": [1, 32], "workers": range(1, 3)}}
    here = points(**keywords)
    monkeypatch.setattr(run, "_WORTH_PROCESSES_S", 0)
    monkeypatch.setattr(run, "available_cpus", lambda: 2)
    assert points(**keywords) == here
    assert len({point["runs"][0]["latency_ms"]["p95"] for point in here}) == 4
    assert here[1]["bound"]["p95_ms"] <= here[0]["bound"]["p95_ms"]


def test_a_policy_that_ends_its_process_is_named(monkeypatch, tmp_path):
    code = "class Ends(harness.Policy):\n    def decide(self, waiting, now_ns): os._exit(0)"
    (tmp_path / "ends.py").write_text(f"import os, harness\n{code}")
    monkeypatch.setattr(run, "_WORTH_PROCESSES_S", 0)
    monkeypatch.setattr(run, "available_cpus", lambda: 2)
    with pytest.raises(harness.HarnessError, match=r"Ends:max_batch=\d ended the process"):
        points(policy="ends.py:Ends", vary="max_batch=1/2")


@pytest.mark.slow
def test_a_policy_that_holds_the_gil_in_a_sweep_is_named(monkeypatch, tmp_path):
    code = "class Holds(harness.Policy):\n    def decide(self, waiting, now_ns): sum(range(10**13))"
    (tmp_path / "holds.py").write_text(f"import harness\n{code}")
    monkeypatch.setenv("BATCH_BUDGET_POLICY_TIMEOUT_S", "1")
    monkeypatch.setattr(run, "_WORTH_PROCESSES_S", 0)
    monkeypatch.setattr(run, "available_cpus", lambda: 2)
    before = psutil.Process().children()
    with pytest.raises(harness.HarnessError, match=r"Holds.*no answer in 1 s .*holds.py, line 3"):
        points(policy="holds.py:Holds", vary="max_batch=1/2")
    assert psutil.Process().children() == before


def test_batching_passes_one_by_one_as_the_load_rises(tmp_path):
    rows = "".join(f'{{"arrival_ms": {10 * n}, "tokens": 8}}\n' for n in range(40))
    (tmp_path / "even.jsonl").write_text(rows)
    result = harness.simulate(trace="even.jsonl", policy=["single", "longest"], vary="load=0.2/1/4")
    (crossed,) = result.to_dict()["crossovers"]
    assert (crossed["ahead_below"], crossed["ahead_above"]) == ("single", "longest")
    assert 1 < crossed["load"] < 4
    assert [row["load"] for row in result.runs()] == [0.2, 1, 4] * 2


@pytest.mark.parametrize(
    ("vary", "said"),
    [
        (["max_bach=1/2"], "Did you mean max_batch"),
        (["max_batch=1,2"], "slashes"),
        (["max_batch=0/1"], "--vary gives buckets:.*max_batch=0"),
        (["load=0/1"], "--vary load 0"),
        (["load=1", "load=2"], "twice"),
        (["max_wait_ms=1/2"], "fixes it"),
        (
            {"max_batch": range(1, 2001), "load": range(1, 2001)},
            r"4,000,000 points.*about [\d,.]+ h",
        ),
    ],
)
def test_a_mistake_is_named(vary, said):
    with pytest.raises(harness.HarnessError, match=said):
        points(policy="buckets:max_wait_ms=3", vary=vary)


@pytest.mark.slow
def test_a_measured_sweep_takes_turns_and_resumes():
    vary = "max_batch=2/4"
    found = harness.run(trace="t.jsonl", policy="longest", vary=vary, repeats=1, out="m").to_dict()
    assert found["method"] == "interleaved"
    assert [point["runs"][0]["equality"]["passed"] for point in found["sweep"]] == [True] * 2
    assert harness.run(resume=True, out="m").to_dict()["sweep"] == found["sweep"]
