import json

import pytest

from tests.support import write_rows


def equalities(ran):
    return {p["policy"]: p["runs"][0]["equality"] for p in ran.json["policies"]}


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_policy_passes_on_both_sides_of_each_bound(cli, tmp_path, is_real, request):
    if not is_real:
        request.getfixturevalue("quick_model")
    ran = cli("verify", "--json", "--out", "out")
    assert (ran.status, len(equalities(ran))) == (0, 9)
    assert all(
        e["passed"] and e["compared"] > 25 and not e["hidden_swaps"]
        for e in equalities(ran).values()
    )
    stored = json.loads((tmp_path / "out/result.json").read_text())
    assert {2, 5, 32, 33, 128, 129, 256, 257} <= set(stored["scenarios"][0]["length"])
    assert ran.json["policies"][0]["runs"][0]["reasons"] == {
        "rejected": {"overlong": 1, "not_text": 1}
    }


@pytest.mark.parametrize(
    ("fault", "policy", "problem"),
    [
        ("swap", "single", "misplaced"),
        ("stale", "buckets", "misplaced"),
        ("nan", "buckets", "not_finite"),
        ("drop", "buckets", "missing"),
        ("truncate", "packed", "different"),
        ("no-mask", "buckets", "different"),
    ],
)
def test_each_injected_fault_is_caught(cli, quick_model, fault, policy, problem):
    ran = cli("verify", "--policy", policy, "--inject", fault, "--json")
    found = equalities(ran)[policy]
    assert ran.status == 1
    assert found["mismatches"][0]["problem"] == problem
    assert 0 < found["failed"] < found["compared"]
    assert found["mismatches"][0]["id"] in ran.err


def test_a_fault_that_would_change_nothing_is_refused(cli, quick_model):
    ran = cli("verify", "--policy", "single", "--inject", "no-mask")
    assert (ran.status, "no batch is padded" in ran.err) == (2, True)


def test_stock_int8_depends_on_its_neighbours_and_stable_int8_does_not(cli, tmp_path):
    write_rows(tmp_path / "t.jsonl", [{"arrival_ms": 0, "tokens": n} for n in (5, 9, 33, 60)])
    both = ("verify", "--json", "--trace", "t.jsonl", "--policy", "single", "--policy", "longest")
    both += ("--manifest",)
    stock, stable = cli(*both, "minilm-int8"), cli(*both, "minilm-int8-stable")
    assert (stock.status, stable.status) == (1, 0)
    assert [found["passed"] for found in equalities(stock).values()] == [True, False]
    assert stable.json["policies"][1]["runs"][0]["padding_share"] == 0
    assert stable.json["policies"][1]["runs"][0]["graphs"] == ["packed"]


def test_equal_texts_are_said_to_hide_swaps(cli, quick_model, tmp_path):
    write_rows(tmp_path / "t.jsonl", [{"arrival_ms": 0, "text": text} for text in "aaab"])
    assert (
        "hide 3 of the 6 possible swaps"
        in cli("verify", "--trace", "t.jsonl", "--policy", "longest", "--full").out
    )


def test_retrieval_prices_a_change_of_contract(cli, tmp_path):
    filler = "This note was filed with the other notes of that week. "
    facts = {
        "Which animal purrs?": "Cats purr when they are content.",
        "What erupts lava?": "A volcano erupts molten lava.",
        "What is bread baked from?": "Bakers make bread from flour and yeast.",
    }
    paragraphs = [
        {"context": filler + fact, "qas": [{"id": str(n), "question": question}]}
        for n, (question, fact) in enumerate(facts.items())
    ]
    (tmp_path / "set.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    ran = cli(
        "verify", "--retrieval", "set.json", "--policy", "longest", "--truncate-at", 12, "--json"
    )
    whole, cut = ran.json["retrieval"]["scores"]
    assert (ran.status, whole["recall"]["1"], whole["mrr"]) == (0, 1, 1)
    assert (cut["changes_contract"], cut["truncated"], cut["recall"]["1"]) == (True, 3, 1 / 3)


@pytest.mark.parametrize("manifest", ["minilm", "minilm-int8-stable"])
def test_a_pause_at_every_layer_changes_no_bit(cli, tmp_path, manifest):
    write_rows(tmp_path / "t.jsonl", [{"arrival_ms": 0, "tokens": n} for n in (2, 9, 9, 70, 256)])
    ran = cli(
        "verify", "--trace", "t.jsonl", "--policy", "continuous", "--manifest", manifest, "--json"
    )
    _, forced = ran.json["policies"][0]["runs"]
    assert (ran.status, forced["pauses"]) == (0, 5 * forced["batches"])
    assert forced["equality"]["max_abs_diff"] <= (0 if "int8" in manifest else 1e-6)


def test_resuming_the_wrong_state_is_caught(cli, quick_model):
    assert cli("verify", "--policy", "continuous", "--inject", "wrong-resume").status == 1
    assert cli("verify", "--policy", "packed", "--inject", "wrong-resume").status == 2


@pytest.mark.parametrize(("flags", "status"), [((), 0), (("--inject", "swap"), 1)])
def test_the_idle_hours_of_a_trace_are_skipped(cli, quick_model, tmp_path, flags, status):
    rows = [{"arrival_ms": 3_600_000 * (n // 3), "tokens": 9 + 7 * n} for n in range(12)]
    write_rows(tmp_path / "t.jsonl", rows)
    ran = cli("verify", "--trace", "t.jsonl", "--policy", "continuous", *flags, "--json")
    assert (ran.status, equalities(ran)["continuous"]["compared"]) == (status, 12)
    assert "pin a process" not in ran.err + ran.out
