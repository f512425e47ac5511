"""The experiments and `embed` as Python functions."""

import inspect
import json

import numpy as np
import pytest

import harness
from harness import HarnessError, Policy


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    rows = [{"arrival_ms": n, "tokens": 6 + n % 2 * 9} for n in range(16)]
    (tmp_path / "t.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    monkeypatch.chdir(tmp_path)


def test_objects_that_no_spec_tells_apart_stay_apart_and_their_names_stay_text(cost_model):
    def cutting(cut):
        return type("<b>", (Policy,), {"lane": lambda self, request: request.length > cut})()

    result = harness.simulate(
        trace="t.jsonl", policy=[cutting(8), cutting(99)], cost_model=cost_model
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
    with pytest.raises(HarnessError, match=r"texts\[1\]: it is not text"):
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


@pytest.mark.parametrize(
    ("job", "keywords", "message"),
    [
        (harness.run, {"interleave": "no"}, "--interleave no: give True or False"),
        (harness.run, {"force": "false"}, "--force false: give True or False"),
        (harness.run, {"no_interleave": True}, "no_interleave is unknown. Did you mean interleave"),
        (harness.run, {"objective": 95}, "--objective 95: give a string"),
        (harness.run, {"manifest": ["a", "b"]}, "run takes one --manifest"),
        (harness.verify, {"urls": [len]}, "--url <built-in function len>: give a string"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(job, keywords, message):
    with pytest.raises(HarnessError, match=message):
        job(trace="article", **keywords)
