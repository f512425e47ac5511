"""One answer, whose figures are those of its table."""

import random
import re

import pytest
from msgspec.structs import replace

from harness.measuring.display.outline import page
from harness.measuring.records.store import read_result
from harness.measuring.verdict.summary import summarise
from harness.report.markdown import markdown
from harness.report.page import Grid, Place
from harness.scheduling.trial import Distance
from harness.tools.review.report import rollback
from tests.conftest import ROOT
from tests.measuring.display import made
from tests.measuring.verdict.test_verdict import STREAM, limits
from tests.support import ARTICLE, SAMPLES, SHORT_FIRST, result

STORED = [*sorted(SAMPLES.glob("result-1-*.json")), ROOT / "results/reproduce"]


def drawn(seed):
    draw = random.Random(seed)
    return made.make_result(
        draw.sample(["single", "fixed", "buckets", "adaptive"], 3),
        rounds=draw.choice([1, 3, 4]),
        noise=draw.choice([0.01, 0.2]),
        limits=draw.choice([None, made.LIMITS, limits(short=40)]),
        loads=draw.choice([(1.0,), (1.0,), (1.0, 2.0)]),
    )


@pytest.mark.parametrize("source", [*range(24), *sorted(SAMPLES.glob("result-1-r*.json"))], ids=str)
def test_a_verdicts_figures_stand_in_its_first_table_and_an_adoption_has_a_gain(source):
    summary = summarise(drawn(source) if isinstance(source, int) else read_result(source))
    shown, answer = page(summary), summary.answer
    table = next(block for block in shown.at(Place.SUMMARY) if isinstance(block, Grid))
    rows = {row[0]: row for row in table.rows}
    said = re.findall(r"Under (\S+), the [\w ]+ is ([\d,.]+) ms", shown.verdict.why)
    assert all(ms in rows[label] for label, ms in said if len(summary.loads) == 1)
    assert said or answer.chosen is None or len(summary.loads) > 1
    if answer.decision == "adopt":
        assert len(answer.lead.rounds) > 1 and answer.lead.interval.ratio < 1
        assert shown.verdict.how_sure.startswith(f"The {answer.lead.figure.words} was lower under")
    named = f"{answer.policy}, on onnxruntime{', for now' * (answer.decision == 'inconclusive')}"
    assert shown.verdict.run == (named if answer.chosen else "Nothing")


def test_starvation_is_called_that_and_the_verdict_leads_with_the_starved_class():
    shown = page(summarise(result([SHORT_FIRST, "adaptive"], STREAM, [[1], [1]])))
    table, failure, *_ = shown.at(Place.SUMMARY)
    assert table.rows[1][1] == "FAIL" and "class long starved" in failure.text
    assert shown.verdict.why.startswith("Under adaptive, the long p95 is ")


@pytest.mark.parametrize(
    ("specs", "told"),
    [
        (["single", "buckets"], "No other policy passes, so none is fit to roll back to."),
        (["single", "buckets", "buckets:max_batch=9"], "Fall back to buckets:max_batch=9 "),
    ],
)
def test_a_review_shows_its_gates_and_never_rolls_back_to_a_policy_that_fails(specs, told):
    summary = summarise(result(specs, ARTICLE, kind="review", limits=limits(short=30, long=900)))
    assert rollback(summary).startswith(told) and "long p95 exceeds 900 ms" in rollback(summary)
    brief = " ".join(map(str, page(summary).at(Place.BRIEF)))
    assert "Gates for buckets: provenance pass, coverage pass" in brief
    assert rollback(summary) in brief


def test_what_is_known_of_another_engine_is_said():
    stored = made.make_result(("fixed", "single"), size=8)
    baseline, own = stored.plan.policies
    own = replace(own, engine="svc.py:f", padding_assumed=True)
    stored.plan = replace(stored.plan, policies=(baseline, own))
    last = stored.trials[-1]
    last.engine_waits, last.engine_threads = True, 3
    last.from_float32 = Distance(texts=8, min_cosine=0.99998, mean_cosine=0.99999)
    shown = page(summarise(stored))
    assert shown.verdict.run == "single, on svc.py:f"
    for words in ("assumed, not seen", "by the wall clock", "on 3 threads", "0.999980"):
        assert words in str(shown.at(Place.BRIEF))


def test_markdown_keeps_a_spec_in_one_piece():
    spec = "mine.py:Mine:bounds=16/64,max_batch=4@workers=2,threads=1"
    assert f"| `{spec}` |" in markdown(page(summarise(made.relabelled(spec))))


def numbers(pattern, text):
    return [found.replace(",", "") for found in re.findall(pattern, text)]


@pytest.mark.parametrize("source", [*range(24, 36), *STORED], ids=lambda s: getattr(s, "stem", s))
def test_every_latency_in_a_sentence_stands_in_a_table_of_its_page(source):
    shown = page(summarise(drawn(source) if isinstance(source, int) else read_result(source)))
    tables = [block.rows for block in shown.at(Place.FULL) if isinstance(block, Grid)]
    cells = [float(cell) for cell in numbers(r"\d[\d,]*(?:\.\d+)?", str(tables))]
    for said in numbers(r"(?<!limit of )(?<![\d,.])(\d[\d,]*(?:\.\d+)?) ms", shown.verdict.why):
        if " loads is " in shown.verdict.why:  # A mean over loads, whose figures are in the tables.
            assert min(cells) <= float(said) <= max(cells)
            continue
        rounding = 0.5 * 10 ** -len(said.partition(".")[2]) + 0.051 * ("." not in said)
        assert any(abs(cell - float(said)) <= rounding for cell in cells), shown.verdict
