"""`reproduce`, `review` and the predicting commands, each once through."""

import json
import re

import msgspec
import pytest

from harness.system.places import builtins
from tests.support import SHORT_FIRST, cost_model, write_rows


@pytest.fixture
def inputs(tmp_path, quick_model):
    (tmp_path / "cost.json").write_bytes(msgspec.json.encode(cost_model()))
    (tmp_path / "slo.toml").write_text("[classes.short]\np95_ms = 20000\n")
    rows = [{"arrival_ms": 100 * (n // 8), "tokens": (6, 9, 12, 70)[n % 4]} for n in range(16)]
    write_rows(tmp_path / "t.jsonl", rows)
    return ("--trace", "t.jsonl", "--json")


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_reproduce_computes_the_published_figures(cli, is_real, miniature, monkeypatch):
    if not is_real:
        shipped = {"minilm": miniature, **builtins("trace")}
        monkeypatch.setattr("harness.measuring.commands.reproduce.builtins", lambda kind: shipped)
    ran = cli("reproduce", "--repeats", "1", "--json", "--full")
    found = ran.json["reproduction"]
    exact = {figure["name"]: figure for figure in found["exact"]}
    assert ran.status == 0
    assert exact["occupied_positions"]["virtual"] == [4208, 16384, 10368, 4288]
    assert exact["mean_batch_size"]["virtual"] == pytest.approx([1, 8, 8, 8 / 3])
    assert exact["completed"]["measured"] == [64] * 4
    assert exact["occupied_positions"]["measured"][:2] == [4208, 16384]
    assert all(figure["matches"] for figure in exact.values())
    assert (
        "the 302-token input was rejected and joined 0 batches" in found["findings"][-1]["evidence"]
    )
    assert "█████·····" in ran.err
    assert "against the article's 1.73" in ran.err


def test_review_takes_a_challenger_through_the_loads_and_the_gates(cli, inputs, monkeypatch):
    monkeypatch.setattr("harness.tools.review.review.REQUIRED", ("longest",))
    ran = cli("review", *inputs, "--slo", "slo.toml", "--repeats", 1, "--out", "out")
    single, longest = ran.json["policies"]
    assert (ran.status, single["passed"], longest["passed"]) == (0, True, True)
    loads = ["low load", "bursts", "near capacity", "own rate"]
    assert [run["scenario"] for run in longest["runs"]] == loads
    assert {"cancellation", "deadlines", "worker_death", "drain"} <= set(ran.json["tested"])
    assert ran.json["not_tested"] == ["task_quality"]
    assert all(run["equality"]["compared"] == 16 for run in longest["runs"])
    assert {gate["gate"] for gate in ran.json["gates"] + longest["gates"]} == {1, 2, 3, 4}
    assert cli("report", "out", "--json").json["verdict"] == ran.json["verdict"]


@pytest.mark.slow
def test_review_runs_three_loads_and_catches_a_starving_policy(cli, inputs, tmp_path):
    (tmp_path / "minilm").unlink()
    ran = cli(
        "review",
        *inputs,
        "--slo",
        "slo.toml",
        "--repeats",
        1,
        "--policy",
        "single",
        "--policy",
        SHORT_FIRST,
    )
    policies = {policy["policy"]: policy for policy in ran.json["policies"]}
    assert list(policies) == ["single", "longest", "fixed", "buckets", SHORT_FIRST]
    assert [run["scenario"] for run in policies["fixed"]["runs"]] == [
        "low load",
        "bursts",
        "near capacity",
        "own rate",
    ]
    assert [gate["status"] for gate in ran.json["gates"]] == ["pass", "pass"]
    assert [policy["passed"] for policy in policies.values()] == [True] * 4 + [False]
    (failed,) = (gate for gate in policies[SHORT_FIRST]["gates"] if gate["status"] == "fail")
    told = re.match(
        r"class long starved .* for (\S+) ms, with (\S+) ms allowed", failed["evidence"]
    )
    passed_over_ms, allowed_ms = (int(figure.replace(",", "")) for figure in told.groups())
    assert passed_over_ms > allowed_ms
    is_kept = ran.json["verdict"]["policy"] == "single"
    way_back = f"Fall back to {next(spec for spec in ran.json['ranking'] if spec != 'single')} ("
    assert ran.json["rollback"].startswith(
        way_back if is_kept else "Roll back to single (max_batch=1"
    )
    assert ran.status == 0


def test_simulate_predicts_nothing_that_it_cannot_know_and_validates_for_real(cli, inputs):
    ran = cli(
        "simulate",
        *inputs,
        "--cost-model",
        "cost.json",
        "--policy",
        "buckets",
        "--repeats",
        1,
        "--validate",
    )
    run = ran.json["policies"][0]["runs"][0]
    assert (ran.status, ran.json["basis"], run["used_positions"]) == (0, "predicted", 388)
    assert (run["equality"], run["peak_rss_mb"]) == (None, None)
    assert ran.json["predictions"][0]["replayed"]["p95_ms"] > 0
    assert "times what the cost model says" in ran.err
    assert "The prediction against real replays" in ran.err


def test_calibrate_stores_a_model_that_simulate_then_finds(cli, inputs, tmp_path):
    text = (tmp_path / "minilm").read_text()
    (tmp_path / "m.toml").write_text(re.sub(r"max_length = \d+", "max_length = 14", text))
    env = {"BATCH_BUDGET_CACHE": str(tmp_path / "cache")}
    model = cli("calibrate", "--manifest", "m.toml", "--duration-s", 0.1, "--json", env=env).json
    assert all(
        model[name]["dense_ns"][-1] > 0 and model[name]["median_error"] > 0
        for name in ("padded", "packed")
    )
    (stored,) = (tmp_path / "cache" / "costs").glob("*.json")
    assert json.loads(stored.read_text()) == model
    model["yardstick_ns"] = None  # Or a change in the machine's speed would have it renewed.
    stored.write_text(json.dumps(model))
    ran = cli("simulate", *inputs, "--manifest", "m.toml", env=env)
    assert ran.json["provenance"]["cost_model"] == model


def test_capacity_can_be_measured(cli, inputs, tmp_path):
    # Faster than any machine, so the search starts at the measured saturation and ends there.
    hasty = msgspec.structs.replace(cost_model(), noise=(0.001,), handover_ns=1000)
    (tmp_path / "cost.json").write_bytes(msgspec.json.encode(hasty))
    ran = cli(
        "capacity",
        *inputs,
        "--cost-model",
        "cost.json",
        "--slo",
        "slo.toml",
        "--policy",
        "single",
        "--measure",
        "--repeats",
        1,
    )
    (row,) = ran.json["capacity"]["policies"]
    assert (ran.status, ran.json["basis"], row["basis"]) == (0, "measured", "measured")
    assert [point["passed"] for point in row["points"] if point["basis"] == "measured"] == [True]


def test_tune_searches_one_half_and_replays_the_other(cli, inputs, tmp_path):
    quick = ("--cost-model", "cost.json", "--candidates", 24, "--finalists", 1, "--repeats", 1)
    ran = cli("tune", *inputs, *quick, "--quick", "--policy", "longest", "--out", "out")
    baseline, *others = ran.json["tuning"]["candidates"]
    (finalist,) = (candidate for candidate in others if candidate["finalist"])
    assert finalist["objective"] == min(c["objective"] for c in others) < baseline["objective"]
    assert any(candidate["on_front"] for candidate in others)
    assert [policy["policy"] for policy in ran.json["policies"]] == ["longest", finalist["spec"]]
    stored = json.loads((tmp_path / "out/result.json").read_text())
    assert stored["scenarios"][0]["id"] == [str(n) for n in range(9, 17)]
    assert "To paste: --policy" in ran.err


def test_tuning_a_preset_stays_within_it_and_prints_the_servers_flags(cli, inputs):
    quick = ("--cost-model", "cost.json", "--candidates", 8, "--finalists", 1, "--repeats", 1)
    ran = cli("tune", *inputs, *quick, "--quick", "--policy", "infinity")
    assert {candidate["family"] for candidate in ran.json["tuning"]["candidates"]} == {"infinity"}
    assert "For the real server: infinity_emb v2 --batch-size" in ran.err


@pytest.mark.slow
def test_tune_warns_of_a_tei_budget_that_would_cut_texts(cli, inputs):
    quick = ("--cost-model", "cost.json", "--candidates", 4, "--finalists", 1, "--repeats", 1)
    ran = cli("tune", *inputs, *quick, "--quick", "--policy", "tei:max_batch_tokens=200")
    assert "cuts texts at 200 tokens" in " ".join(ran.err.split())
