"""An option is declared once, so the command line, Python and `--resume` agree about it."""

import inspect
from dataclasses import fields

import numpy as np
import pytest

import harness
from harness import HarnessError
from harness.cli.app import build_app
from harness.measuring.given_options import checked, complete, given_in, taken_by
from harness.measuring.options import OPTIONS, Options
from harness.measuring.records.store import read_result
from tests.support import SAMPLES, write_rows

MEANINGLESS = [
    *(("workers", value) for value in (0, 1000, 1.5, True, "two")),
    *(("batch_timeout_ms", value) for value in (0, -1, float("nan"), float("inf"), True, "soon")),
    ("deadline_ms", 0),
    ("max_queue", 0),
    ("threads", 2000),
    ("policy", 7),
]


@pytest.mark.parametrize(("keyword", "value"), MEANINGLESS)
def test_a_meaningless_value_is_refused_everywhere(keyword, value):
    with pytest.raises(HarnessError, match=f"--{keyword.replace('_', '-')} "):
        harness.run(trace="article", **{keyword: value})
    with pytest.raises(HarnessError, match=keyword):
        harness.Batcher(**{keyword: value})


def test_values_that_worked_keep_working():
    keywords = {"trace": "t", "workers": "2", "seed": np.int64(3), "force": 1, "resume": "true"}
    keywords |= {"interleave": np.False_, "policy": "single", "min_gain": "5%", "load": None}
    options = complete("run", checked("run", keywords))
    assert (options.workers, options.seed, options.policies) == (2, 3, ("single",))
    assert (options.force, options.resume, options.interleave) == (True, True, False)
    assert (options.min_gain, options.load) == (0.05, 1)


def test_each_declared_option_is_a_flag_and_a_keyword():
    commands = build_app().commands
    assert [field.name for field in fields(Options)] == list(OPTIONS)
    for taker in {taker for each in OPTIONS.values() for taker in each.takers.split()}:
        declared = taken_by(taker).values()
        if taker in commands:
            flags = {flag for parameter in commands[taker].params for flag in parameter.opts}
            assert {each.flag for each in declared} <= flags
        if taker in harness.__all__:
            keywords = inspect.signature(getattr(harness, taker)).parameters
            assert all(each.name in keywords or each.spelt in keywords for each in declared)


def test_a_released_result_gives_its_options_back():
    result = read_result(SAMPLES / "result-1-run.json")
    words = "run --trace=t --load 2 --load 3 --url a --url b --json --allow-truncation --out o"
    result.command = words.split()
    options = complete("run", given_in(result))
    assert (options.trace, options.load, options.urls, options.out) == ("t", 3, ("a", "b"), None)
    assert (options.allow_truncation, options.interleave) == (True, False)


def test_a_result_holds_its_options_and_needs_no_command(quick_model, tmp_path):
    write_rows(tmp_path / "t.jsonl", [{"arrival_ms": 0, "tokens": 9}])
    harness.run(trace=tmp_path / "t.jsonl", policy="single", load=2, seed=4, repeats=1, out="out")
    result = read_result(tmp_path / "out")
    result.command = []
    options = complete("run", given_in(result))
    assert (options.trace, options.load, options.seed) == (str(tmp_path / "t.jsonl"), 2, 4)
