"""The `report` command, and the files that it writes."""

import csv
import json
from collections import Counter
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from harness.measuring.display.document import document
from harness.measuring.verdict.answer import fields
from harness.measuring.verdict.summary import summarise
from harness.report.markdown import markdown
from harness.report.page import Grid, Page, Place, Section, Sentence
from harness.report.text import printable
from tests.conftest import ROOT
from tests.measuring.display import made

STORED = Path("stored")


def texts_of(source):
    """Each run of text in GitHub's Markdown, which may hold no markup but bold and code."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(source)
    assert all("details>" in token.content for token in tokens if token.type == "html_block")
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for parts in inline for part in parts} <= {
        "text",
        "code_inline",
        "strong_open",
        "strong_close",
    }
    return ["".join(part.content for part in parts) for parts in inline]


def read_rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_report_shows_the_summary_and_writes_the_page_beside_the_result(command):
    summary = summarise(result := made.make_result(), folder=STORED)
    ran = command("report", made.store(result, STORED), "--full")
    assert ran.status == 0
    lines = ran.out.splitlines()
    assert lines[-7] == "Report: stored/report.html"
    assert [line[10:] for line in lines[-5:]] == list(fields(summary))
    repeat = "<pre>batch-budget run --trace &#39;my bursts.jsonl&#39;</pre>"
    assert repeat in (STORED / "report.html").read_text("utf-8")

    original = json.loads(msgspec.json.encode(document(summary)))
    paths = {"result": "stored", "report": "stored/report.html"}
    assert command("report", STORED, "--json").json == original | paths


def test_only_its_own_page_is_replaced_unasked(command):
    made.store(made.make_result(), STORED)
    for name, flags in [("stored/report.html", []), ("mine.md", ["--out", "mine.md"])]:
        Path(name).write_text("mine")
        assert command("report", STORED, *flags).status == 2
        assert Path(name).read_text() == "mine"
        assert command("report", STORED, *flags, "--force").status == 0
    refused = command("report", STORED, "--out", "stored/result.json", "--force")
    assert refused.status == 2 and "is an input of this command" in refused.err


def test_the_format_comes_from_the_flag_or_else_the_suffix(command):
    made.store(made.make_result(), STORED)
    unknown = command("report", STORED, "--out", "page.pdf")
    assert unknown.status == 2 and "--format" in unknown.err
    command("report", STORED, "--out", "page.txt", "--format", "markdown")
    assert Path("page.txt").read_text("utf-8").startswith("## Run: bursts\n\n**Run:** single")
    command("report", STORED, "--format", "csv")
    assert len(read_rows(STORED / "requests.csv")) == 32 * 3 * 3


@pytest.mark.parametrize("words", [["report"], ["compare", "good"]])
@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b'{"name": "another tool"}', "not a batch-budget result"),
        (lambda data: b"\x89PNG\r\n\x00\xff", "not a batch-budget result"),
        (lambda data: data.replace(b'"format":1', b'"format":2', 1), "newer release"),
    ],
)
def test_a_truncated_foreign_or_newer_result_is_refused(command, words, spoil, told):
    made.store(made.make_result(rounds=1), Path("good"))
    Path("bad.json").write_bytes(spoil(Path("good/result.json").read_bytes()))
    ran = command(*words, "bad.json")
    assert ran.status == 2 and "bad.json" in ran.err and told in ran.err
    assert not list(Path().glob("**/*.html"))


@pytest.mark.parametrize("sample", ["generation-1.json", "generation-1-steps.json"])
def test_a_generation_result_has_a_page_and_markdown_but_no_requests(command, sample):
    source = ROOT / "tests/samples" / sample
    assert command("report", source, "--out", "g.html", "--json").json["kind"] == "generation"
    answer = command("report", source, "--out", "g.md", "--full").out.splitlines()[-5:]
    written = Path("g.md").read_text("utf-8")
    assert texts_of(written)[1:5] == [f"{line[:10].strip()}: {line[10:]}" for line in answer[:4]]
    assert answer[4][10:] in written
    refused = command("report", source, "--out", "g.csv")
    assert refused.status == 2 and "no record of each request" in refused.err


def test_the_csv_has_every_request_and_no_latency_for_one_that_never_completed(command):
    result = made.overloaded_result()
    command("report", made.store(result, STORED), "--out", "r.csv")
    rows = [row for row in read_rows("r.csv") if (row["policy"], row["round"]) == ("fixed", "0")]
    metrics = summarise(result).contenders[1].runs[0].metrics
    assert Counter(row["outcome"] for row in rows) == +Counter(metrics.outcomes)
    assert all((row["latency_ms"] == "") == (row["outcome"] != "completed") for row in rows)
    assert (
        max(float(row["latency_ms"] or 0) for row in rows) == metrics.completed_only_latency_ms.max
    )
    assert sum(int(row["occupied_positions"] or 0) for row in rows) == metrics.occupied_positions


@pytest.mark.parametrize("make", [made.overloaded_result, made.server_result])
def test_the_chrome_trace_has_each_batch_and_closes_each_request(command, make):
    result = make()
    command("report", made.store(result, STORED), "--out", "t.json")
    events = json.loads(Path("t.json").read_text("utf-8"))["traceEvents"]
    opened = {(e["id"], e["name"]): e["ts"] for e in events if e["ph"] == "b"}
    closed = {(e["id"], e["name"]): e["ts"] for e in events if e["ph"] == "e"}
    assert opened.keys() == closed.keys() and all(opened[key] <= closed[key] for key in opened)
    assert len({id_ for id_, _ in opened}) == len(result.scenarios[0].id) * len(
        result.plan.policies
    )
    dispatched = [
        e for e in events if e["ph"] == "b" and e.get("args", {}).get("batch") is not None
    ]
    assert sum(len(e["args"]["members"]) for e in events if e["ph"] == "X") == len(dispatched)
    assert [e["args"]["depth"] for e in events if e["name"] == "queue"][-1] == 0


def test_users_text_stays_text_in_markdown_csv_and_the_terminal(command):
    made.store(made.hostile_result(), STORED)
    shown = command("report", STORED, "--out", "r.md", "--full").out
    shown += command("report", STORED).out + command("compare", STORED, STORED).out
    cells = texts_of(Path("r.md").read_text("utf-8"))
    assert "\x1b" not in shown and "\u202e" not in shown
    for name in map(printable, made.HOSTILE):
        assert name in cells and name in shown
    assert "`@team` `#12`" in Path("r.md").read_text("utf-8")

    command("report", STORED, "--out", "r.csv")
    rows = read_rows("r.csv")[: len(made.HOSTILE)]
    wanted = ["'=1+1" if name == "=1+1" else printable(name) for name in made.HOSTILE]
    assert [row["id"] for row in rows] == [row["class"] for row in rows] == wanted


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\uff1d1", "'quoted"])
def test_a_cell_that_starts_like_a_formula_gets_an_apostrophe(command, name):
    command("report", made.store(made.make_result(size=1, names=[name]), STORED), "--out", "r.csv")
    assert read_rows("r.csv")[0]["id"] == f"'{name}"


PIECES = [*"a1 \\`*_[]()<>&|~$#!-+.:@=\n", "://", "www.", "&amp;", "<b>", "@a", ":a:"]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map("".join).filter(str.strip))
def test_any_text_reads_back_from_markdown_as_it_was(text):
    blocks = [Sentence(text), Grid("", ["h"], [[text]])]
    page = Page(
        title=text,
        subtitle="s",
        basis="measured",
        verdict=text,
        mood="open",
        subject=blocks,
        sections=[Section(list, Place.FIGURES)],
        charts=None,
        facts={},
        words=[text],
    )
    assert texts_of(markdown(page)).count(printable(text).strip()) == 4
