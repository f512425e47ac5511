"""What the first screen and the short terminal output say, from results of the first release."""

import html
import re
from pathlib import Path

import pytest

from harness.measuring.display.charts import gallery
from harness.measuring.display.outline import page
from harness.measuring.display.tables import outcome_table
from harness.measuring.records.store import read_result
from harness.measuring.verdict.summary import summarise
from harness.report.chart import Look
from harness.report.page import Place
from harness.tools.capacity.record import CAPACITY
from harness.tools.predict.record import PREDICTIONS
from harness.tools.retrieval.report import SCORES, Retrieval, RetrievalScore
from harness.tools.tune.record import TUNING
from tests.measuring.display import made
from tests.support import ARTICLE, SAMPLES, result

RESULTS = sorted(SAMPLES.glob("result-1-*.json"))


def sample(kind):
    return summarise(read_result(SAMPLES / f"result-1-{kind}.json"))


def beside_verdict(summary):
    return " ".join(map(str, page(summary).at(Place.VERDICT)))


@pytest.mark.parametrize(
    "path", [*RESULTS, *sorted(SAMPLES.glob("generation-1*"))], ids=lambda p: p.stem
)
def test_a_result_of_the_first_release_makes_a_whole_report(command, path):
    Path("r.json").write_bytes(path.read_bytes())
    ran = command("report", "r.json")
    written = html.unescape(Path("r-report.html").read_text("utf-8").partition("<footer>")[0])
    sections = set(re.findall(r'<section id="(\w+)"', written))
    assert ran.status == 0 and {"verdict", "figures", "provenance"} <= sections
    timed = "verify-function" not in path.name  # That release stored no times for a failing case.
    assert ("charts" in sections) == timed
    assert "<dt>kind</dt>" in written
    assert ("data-request=" in written) == (
        timed and not re.search("capacity|sweep|generation", path.name)
    )
    wrapped = [line for line in ran.out.splitlines() if "batch-budget " not in line[:23]]
    assert "steps" in path.name or max(map(len, wrapped)) <= 80


def test_reproduce_fits_in_50_lines_and_sets_the_articles_figures_beside_ours(command):
    Path("r.json").write_bytes((SAMPLES / "result-1-reproduce.json").read_bytes())
    lines = command("report", "r.json").out.splitlines()
    assert len(lines) <= 50 and max(map(len, lines)) <= 80
    article = next(n for n, line in enumerate(lines) if line.startswith("fixed, article"))
    assert lines[article].split()[2:] == ["64", "4,208", "16,384", "74.32%", "8.00", "2,047"]
    assert lines[article + 1].split()[:6] == ["fixed,", "here", "64", "4,208", "16,384", "74.32%"]
    full = command("report", "r.json", "--full").out
    assert "The article's findings" in full
    assert "Slowest requests" in full and "Slowest" not in "".join(lines)


def test_a_review_that_nobody_passes_says_what_weakens_it_and_what_to_change():
    assert "Warning: 12 of 12 trials are invalid" in beside_verdict(sample("review"))
    told = page(sample("review")).verdict
    assert "medium requests are lost at 9.6 requests a second (low load)" in told.why
    assert told.next.startswith("Under buckets, its lost requests spend")


@pytest.mark.parametrize(("kind", "flag"), [("verify", "--inject swap"), ("run", "--fault")])
def test_an_injected_failure_is_said_first(kind, flag):
    first = page(sample(kind)).at(Place.VERDICT)[0].text
    assert "injected on purpose" in first and flag in first


def test_a_win_says_who_pays():
    won = summarise(result(["single", "adaptive"], ARTICLE, objective="p50"))
    assert won.answer.policy == "adaptive"
    assert "Under adaptive, the long p95 rises from 44.2 ms to 53.6 ms" in page(won).verdict.cost
    assert "rises" not in page(summarise(result(["single", "fixed"], ARTICLE))).verdict.cost


def test_capacity_leads_with_the_fastest_and_gives_the_figure_beside_its_limit():
    stored = made.capacity_result(40)
    stored.plan = made.make_result(("single", "buckets"), rounds=0, limits=made.LIMITS).plan
    slow = CAPACITY.of(stored).policies[0]
    missed = made.replace(slow.points[-1], passed=False, class_p95_ms={"short": 155.2})
    CAPACITY.of(stored).policies.append(
        made.replace(slow, policy=1, rate_per_s=50, points=[missed])
    )
    rows = page(summarise(stored)).at(Place.SUMMARY)[0].rows
    assert rows[0][:3] == ["buckets", "the short p95 is 155.2 ms, over the limit of 150 ms", "50.0"]


def test_no_two_policies_share_a_colour():
    assert len({Look("", number).colour for number in range(60)}) == 60


def test_a_search_with_no_finite_p95_still_draws_every_setting():
    summary = sample("tune")
    search = gallery(summary).overall[0].panels[0]
    assert sum(len(trace["x"]) for trace in search.traces if "meta" in trace) == len(
        TUNING.of(summary.result).candidates
    )


def test_retrieval_is_on_the_first_screen_and_in_the_verdict():
    stored = made.make_result(("single",), rounds=1, kind="verify")
    same = {
        "policy": 0,
        "mrr": 1,
        "agreement": 1,
        "min_cosine": 1,
        "mean_cosine": 1,
        "refused": 0,
        "truncated": 0,
    }
    scores = [
        RetrievalScore(manifest=name, changes_contract=name != "own", recall={10: recall}, **same)
        for name, recall in (("own", 0.9), ("int8", 0.8))
    ]
    SCORES.put(stored, Retrieval("qa.json", 10, 10, scores))
    shown = page(summarise(stored))
    assert shown.at(Place.SUMMARY)[-1].title.startswith("Retrieval on qa.json")
    assert shown.verdict.cost == "On qa.json, recall@10 is 90.0% under single and 80.0% with int8."


def test_a_policy_that_is_bound_by_tokens_has_no_slots_to_fill():
    summary = summarise(made.make_result(("buckets", "adaptive", "continuous"), rounds=1))
    grid = next(
        b for b in page(summary).at(Place.FIGURES) if "slots filled" in getattr(b, "headers", ())
    )
    assert [row[4] for row in grid.rows] == ["33%", "no slots", "no slots"]
    assert len(gallery(summary).tabs[0].charts[-1].panels[1].traces) == 1


def test_compare_writes_a_page_or_markdown_and_replaces_nothing_unasked(command):
    for name, slowdown in (("a", 1), ("b", 1.4)):
        made.store(made.make_result(("single",), slowdown=slowdown), Path(name))
    for name in ("c.html", "c.md"):
        assert command("compare", "a", "b", "--out", name).status == 1
        assert "Regression: under single" in Path(name).read_text("utf-8")
    assert '<span class="status bad">REGRESSION</span>' in Path("c.html").read_text("utf-8")
    assert "--force" in command("compare", "a", "b", "--out", "c.md").err
    assert "ends in .html or .md" in command("compare", "a", "b", "--out", "c.csv").err


def test_nothing_passes_or_is_correct_without_evidence():
    shown = page(summarise(made.refused_result(limits=made.LIMITS)))
    assert shown.at(Place.SUMMARY)[0].rows[0][1] == "not judged"
    assert "vectors" not in shown.at(Place.SUMMARY)[0].headers
    latency = next(b for b in shown.at(Place.FIGURES) if getattr(b, "title", "") == "Latency, ms")
    assert (latency.headers, latency.rows[0][-1]) == (["class", "policy", "n"], "0")
    verified = page(summarise(made.refused_result(kind="verify")))
    assert verified.at(Place.SUMMARY)[0].rows[0][:2] == ["single", "not applicable"]


@pytest.mark.parametrize("basis", ["measured", "predicted"])
def test_only_checked_vectors_are_called_right(basis):
    shown = page(summarise(made.make_result(("single",), rounds=1, basis=basis)))
    assert ("32 of 32 right" in shown.at(Place.SUMMARY)[0].rows[0]) == (basis == "measured")


def test_outcomes_head_somebody_elses_batcher_as_a_target():
    stored = made.overloaded_result()
    assert outcome_table(summarise(stored).contenders).headers[0] == "policy"
    outside = tuple(made.replace(each, max_batch=None) for each in stored.plan.policies)
    stored.plan = made.replace(stored.plan, policies=outside)
    assert outcome_table(summarise(stored).contenders).headers[0] == "target"


def test_a_win_on_more_cpus_says_so():
    stored = made.make_result(("fixed", "single"), size=8)
    assert "CPU" not in page(summarise(stored)).verdict.cost
    baseline, winner = stored.plan.policies
    stored.plan = made.replace(stored.plan, policies=(baseline, made.replace(winner, workers=2)))
    assert (
        "Under single, a replica takes 2 CPUs instead of 1." in page(summarise(stored)).verdict.cost
    )


def test_no_p95_is_predicted_where_no_request_is_counted():
    stored = made.refused_result(kind="simulate")
    none = made.Prediction(policy=0, utilisation=0.9, p50_ms=None, p95_ms=None, p95_range_ms=(0, 0))
    PREDICTIONS.put(stored, [none])
    told = repr(page(summarise(stored)).at(Place.FULL))
    assert "Predicted p95" not in told and "near saturation" not in told
