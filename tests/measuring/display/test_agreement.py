"""One answer, whose figures are those of its table."""

import random
import re

import pytest
from msgspec.structs import replace

from harness.measuring.display import first_screen, slowest
from harness.measuring.display.outline import page
from harness.measuring.records.store import read_result
from harness.measuring.verdict.summary import summarise
from harness.report.markdown import markdown
from harness.report.page import Grid, Place
from harness.scheduling.trial import Distance
from harness.tools.review.report import rollback
from harness.tools.tune.report import choice_blocks
from tests.conftest import ROOT
from tests.measuring.display import made
from tests.measuring.verdict.test_verdict import STREAM, limits
from tests.support import ARTICLE, SAMPLES, SHORT_FIRST, result

FIGURE = r"([\d,]+\.\d+)"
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
def test_a_verdicts_figures_stand_in_its_table_and_divide_to_its_ratio(source):
    summary = summarise(drawn(source) if isinstance(source, int) else read_result(source))
    shown = page(summary)
    table = next(block for block in shown.at(Place.SUMMARY) if isinstance(block, Grid))
    cells = set(re.findall(FIGURE, str(table.rows)))
    pair = re.search(rf"is {FIGURE} ms, against {FIGURE} ms", shown.verdict)
    ratio = re.search(
        rf"ratio (?:is )?{FIGURE}(?:, 95% interval {FIGURE}–{FIGURE})?", shown.verdict
    )
    assert {*(pair.groups() if pair else ()), *(ratio.groups() if ratio else ())} <= {None, *cells}
    if pair and ratio:
        ours, theirs, said = (float(x.replace(",", "")) for x in (*pair.groups(), ratio[1]))
        assert said == pytest.approx(ours / theirs, rel=0.05)
    if summary.ruling.decision == "adopt":
        assert ratio and float(ratio[3] or 0) < 1 and len(summary.ruling.lead.rounds) > 1
        assert "Next, for" not in str(shown.at(Place.BRIEF))
    assert shown.verdict.endswith("Engine: onnxruntime.")


def test_starvation_is_called_that_and_the_verdict_leads_with_the_starved_class():
    shown = page(summarise(result([SHORT_FIRST, "adaptive"], STREAM, [[1], [1]])))
    assert shown.at(Place.SUMMARY)[0].rows[0][1] == "FAIL starvation"
    assert shown.verdict.startswith("Adopt adaptive: its long p95 is ")


def test_a_review_shows_its_gates_and_never_rolls_back_on_what_the_baseline_misses():
    given = limits(short=30, long=900)
    summary = summarise(result(["single", "buckets"], ARTICLE, kind="review", limits=given))
    criterion, _, useless = rollback(summary).partition("no remedy")
    assert "long's p95" in criterion and "short" not in criterion and "short p95" in useless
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
    assert shown.verdict.endswith("Engine: svc.py:f, compared with onnxruntime.")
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
    about_policies = (first_screen.next_steps, slowest.worst_requests, choice_blocks)
    timed = shown.subject.result.trials and not (
        shown.subject.verifies or shown.subject.result.sweep
    )
    told = [str(each) for make in about_policies if timed for each in make(shown.subject)]
    for said in numbers(r"(\d[\d,]*(?:\.\d+)?) ms", " ".join([shown.verdict, *told])):
        rounding = 0.5 * 10 ** -len(said.partition(".")[2]) + 0.051 * ("." not in said)
        assert any(abs(cell - float(said)) <= rounding for cell in cells), (said, told)
