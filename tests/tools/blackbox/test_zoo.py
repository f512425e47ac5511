"""The quick pass gives each fault its own topic. benchmarks/batchers/ runs all, on many seeds."""

import pytest

import harness
from harness.tools.blackbox.record import STOPPED, rank
from tests.tools.blackbox import batchers, zoo
from tests.tools.blackbox.quick import run_script


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(batchers, "BATCH_S", 0.001)
    monkeypatch.setattr(batchers, "WINDOW_S", 0.001)


@pytest.mark.parametrize(
    ("name", "topic", "problem", "triggers"),
    [
        ("DropsLeaversButNotTheirRows", "cancellation", "misplaced", "leaving"),
        ("SharesAFutureBetweenEqualTexts", "cancellation", "raised", "leaving"),
        ("SharesAnError", "unusual_texts", "refused_for_a_neighbour", "refused_text"),
        ("DoesNotSortBack", "concurrent_calls", "misplaced", "unequal_lengths"),
        ("DoesNotSortBack", "similar_texts", "misplaced", "unequal_lengths"),
        ("LosesTheEndOfALargeCall", "call_sizes", "missing_result", "large_call"),
        ("ReusesItsBuffer", "lone_calls", "changed_after_return", "other_call"),
        ("ForgetsItsLock", "concurrent_calls", "misplaced", "company"),
        ("PrefixDedup", "similar_texts", "misplaced", "similar_texts"),
        ("poisoned", "unusual_texts", "refused_for_a_neighbour", "refused_text"),
        ("joined_key", "similar_texts", "misplaced", "several_texts similar_texts"),
        ("sorted_key", "similar_texts", "misplaced", "repeated_text"),
        ("shared_vector", "reused_buffers", "shared_vector", "overwriting"),
    ],
)
def test_a_fault_is_named_shrunk_and_shown_by_its_script(
    only,
    hurried,
    name,
    topic,
    problem,
    triggers,
):
    only(topic, cases=100)
    result = harness.verify(function=getattr(zoo, name))
    case = result.to_dict()["reproducer"]
    assert result.failed
    assert case["problem"] == problem
    assert case["trigger"] in triggers.split()
    assert len(case["calls"]) <= 2
    assert case["repeats"] >= 1
    status, said = run_script(case["path"], f"{zoo.__file__}:{name}")
    assert (status, said[:6]) == (1, "FAULT:")


@pytest.mark.parametrize(
    ("name", "topics"),
    [
        ("Sound", ("cancellation",)),
        ("RoundsInBatches", ("similar_texts",)),
        ("ShedsLoad", ("call_sizes",)),
        ("CutsLongTexts", ("text_lengths",)),
        ("Cached", ("similar_texts", "reused_buffers")),
        ("iterator", ("reused_buffers",)),
    ],
)
def test_a_correct_batcher_passes(only, hurried, name, topics):
    only(*topics)
    result = harness.verify(function=getattr(zoo, name), refusal=batchers.Overloaded)
    document = result.to_dict()
    (found,) = document["verifications"]
    assert not result.failed, result
    assert "reproducer" not in document
    assert (found["accepted_rounding"] is not None) == (name == "RoundsInBatches")
    assert found["cuts_below_words"] == (150 if name == "CutsLongTexts" else None)
    gaps = {gap["because"]: gap.get("most_texts") for gap in found["not_tested"]}
    assert gaps.get("large_calls_refused") == (32 if name == "ShedsLoad" else None)


def test_a_batcher_that_a_leaver_kills_is_left_alone_with_the_small_case_that_did_it(only, hurried):
    only("cancellation", "similar_texts", hangs=True)
    document = harness.verify(function=zoo.DiesWhenACallerLeaves).to_dict()
    case = document["reproducer"]
    assert (case["problem"], case["trigger"], case["tries"]) == ("timeout", "leaving", 0)
    assert len(case["calls"]) <= 3
    assert "--timeout-ms" in document["verdict"]["sentence"]
    assert "stopped at a fault" in document["why_not_tested"]["similar_texts"]


def test_int8_that_takes_its_scale_from_the_batch_is_no_rounding(only, hurried):
    only("similar_texts")
    case = harness.verify(function=zoo.ScalesByTheBatch).to_dict()["reproducer"]
    assert case["problem"] == "depends_on_its_batch"


@pytest.mark.slow
@pytest.mark.parametrize("name", [*zoo.CORRECT, *zoo.FAULTY])
def test_the_whole_zoo_with_default_flags(cli, tmp_path, name):
    flags = [f"--refusal={refusal}" for refusal in zoo.REFUSALS.get(name, ())]
    flags += ["--timeout-ms=5000"] if name == "HasNoTimer" else []
    ran = cli("verify", "--function", f"{zoo.__file__}:{name}", *flags, "--json")
    assert ran.status == (name in zoo.FAULTY), ran.err
    if name in zoo.FAULTY:
        # A batcher that stops may hang in one try and refuse in the next: those share a rank.
        worst = ran.json["verifications"][0]["defects"][0]["problem"]
        shown = ran.json["reproducer"]["problem"]
        assert shown == worst or rank(shown) == rank(worst) == rank(STOPPED)
        assert (
            run_script(tmp_path / ran.json["reproducer"]["path"], f"{zoo.__file__}:{name}")[0] == 1
        )
