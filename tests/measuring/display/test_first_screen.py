"""A phone's first screen, and the terminal's last lines, give the whole answer."""

import io
import re
from functools import cache
from pathlib import Path

import pytest
from rich.console import Console

from harness.measuring.commands.result import ExperimentResult, show_result
from harness.measuring.records.store import read_result
from harness.measuring.verdict.summary import summarise
from tests.conftest import ROOT
from tests.measuring.display import made
from tests.measuring.display.conftest import PHONE
from tests.support import ARTICLE, SAMPLES, result

VISIBLE_PX = 664
"""What a browser's bars leave of such a phone's height."""
SURE = r"in \d of \d rounds, .*[\d.]+%? to [\d.]+.* \(95% interval\)"
LABELS = "Run Why How sure Cost Next"
LONG_SPEC = "continuous:max_tokens=256,patience=24,priority=query/ingest@workers=2,threads=1"
CASES = {
    "reproduce": (lambda: read_result(ROOT / "results/reproduce"), ["^single,", SURE]),
    "a baseline that fails": (
        lambda: made.make_result(("fixed", "single"), limits=made.LIMITS),
        ["^single,", SURE, "Under fixed, .* over the limit"],
    ),
    "a tie": (
        lambda: made.make_result(("single", "single"), noise=0.1),
        ["^single,", "inconclusive", SURE],
    ),
    "too few rounds": (
        lambda: made.make_result(("longest", "buckets"), rounds=1),
        ["^longest,", "too few for an interval", "--repeats 3"],
    ),
    "a long spec": (lambda: made.relabelled(LONG_SPEC), ["^continuous:", SURE]),
    "tune": (made.tuning_result, ["^(single|buckets),", SURE]),
    "review": (
        lambda: result(
            ["fixed", "longest", "buckets", "single"],
            ARTICLE,
            [[1, 1.02, 0.99], *[[1.01, 0.98, 1]] * 3],
            kind="review",
            limits=made.LIMITS,
        ),
        ["^(single|buckets),", SURE],
    ),
    "a sweep": (
        lambda: read_result(SAMPLES / "result-1-sweep.json"),
        ["^adaptive", "proves no winner"],
    ),
}
each_case = pytest.mark.parametrize("case", CASES)


@cache
def stored(case):
    return CASES[case][0]()


def assert_answers(case, text):
    for wanted in (*CASES[case][1], "on onnxruntime"):
        assert re.search(wanted, " ".join(text.split())), text


@each_case
def test_in_the_terminal(case):
    console, paths = Console(width=80, file=io.StringIO()), {"result": Path("runs/today")}
    show_result(console, ExperimentResult(summarise(stored(case)), paths), full=False, logged=False)
    lines = console.file.getvalue().splitlines()
    last = lines[max(n for n, line in enumerate(lines) if not line) + 1 :]
    assert " ".join(line[:10] for line in last).split() == LABELS.split()
    assert_answers(case, "\n".join(line[10:] for line in last))
    assert len(last) <= 16 and all(len(line) <= 80 or "batch-budget" in line for line in lines)
    assert "in the report" not in "".join(lines)


@each_case
def test_on_a_phone(case, open_report):
    fields = open_report(stored(case), PHONE, java_script_enabled=False).locator(".fields")
    assert_answers(case, " ".join(fields.locator("dd").all_text_contents()))
    box = fields.bounding_box()
    assert box["y"] + box["height"] < VISIBLE_PX and box["x"] + box["width"] < PHONE
