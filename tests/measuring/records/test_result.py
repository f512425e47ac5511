import json

import msgspec
import pytest

from harness.measuring.records.store import read_record, read_result, result_folder, write_record
from harness.model.cost import open_cost_model
from harness.scheduling.limits import read_limits
from harness.system.errors import InputError
from harness.tools.generation.records import GenerationResult
from tests.conftest import ROOT
from tests.support import ARTICLE, SAMPLES, result

KINDS = ("reproduce", "run", "review", "verify", "simulate", "capacity", "tune")


def holds_all_of(now, stored):
    if isinstance(stored, dict):
        return all(key in now and holds_all_of(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(now) == len(stored) and all(map(holds_all_of, now, stored))
    return now == stored


@pytest.mark.parametrize("kind", KINDS)
def test_results_of_format_1_open_whole(kind, tmp_path):
    path = SAMPLES / f"result-1-{kind}.json"
    write_record(tmp_path, read_result(path))
    again = json.loads((tmp_path / "result.json").read_text())
    assert holds_all_of(again, json.loads(path.read_text()))


def test_a_cost_model_and_limits_of_format_1_open_whole():
    path = SAMPLES / "cost-model-1.json"
    model = open_cost_model(path)
    assert holds_all_of(json.loads(msgspec.json.encode(model)), json.loads(path.read_text()))
    limits = read_limits(SAMPLES / "limits-1.toml")
    assert (limits.error_budget, limits.classes["long"].given()) == (
        0.01,
        {"p95": 400, "max": 2000},
    )


def test_the_reference_results_open():
    paths = sorted((ROOT / "results").glob("*/result.json"))
    assert paths
    assert all(read_record(path, GenerationResult).format == 1 for path in paths)


def test_a_result_survives_a_round_trip(tmp_path):
    stored = result(["single", "buckets"], ARTICLE)
    write_record(tmp_path, stored)
    assert read_result(tmp_path) == stored
    assert [path.name for path in tmp_path.iterdir()] == ["result.json"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:500], "truncated or damaged"),
        (lambda data: b"", "not a batch-budget result"),
        (lambda data: b'{"name": "left-pad"}', "not a batch-budget result"),
        (lambda data: b"\x89PNG\r\n", "not a batch-budget result"),
        (lambda data: data.replace(b'"format":1', b'"format":2', 1), "newer release"),
        (lambda data: data.replace(b'"members":[0]', b'"members":[64]', 1), "do not fit"),
        (lambda data: data.replace(b'"plan"', b'"plot"', 1), "not a whole result"),
    ],
)
def test_a_file_that_is_no_whole_result_says_why(tmp_path, spoil, message):
    (tmp_path / "result.json").write_bytes(spoil(msgspec.json.encode(result(["single"], ARTICLE))))
    with pytest.raises(InputError, match=message):
        read_result(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "sets no limit"),
        ("[classes.short]", r"\[classes.short\] sets no limit"),
        ("[classes.short]\np95_ms = -1", "line 2"),
        ("[classes.short]\np95 = 50", "Did you mean p95_ms"),
        ("error_budget = 5", "at most 1"),
    ],
)
def test_bad_limits_are_refused(tmp_path, text, message):
    (tmp_path / "slo.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_limits(tmp_path / "slo.toml")


def test_two_runs_that_start_together_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with result_folder(None, "run", False) as one, result_folder(None, "run", False) as other:
        assert one != other
    assert not list(tmp_path.iterdir())
