import json

import pytest

import harness
from harness.measuring.display.story import stories, story_document
from harness.measuring.verdict.summary import summarise
from harness.scheduling.referee import LONGEST_NOTE, note_text
from tests.support import result

NOTE = "=1+1 </script><b>\x1b[31m"


class Noting(harness.Policy):
    def decide(self, waiting, now_ns):
        return harness.Batch(waiting.first(2), note=NOTE)


def told(spec, arrivals, request):
    return story_document(stories(summarise(result([spec], arrivals, [[1]])), request))["stories"][
        0
    ]


def test_a_story_says_what_ran_and_who_went_ahead():
    story = told("adaptive", [(0, 100), (1, 200), (2, 8)], "r1")
    assert (story["batches_running"], story["overtaken_by"], story["batch"]) == ([0], ["r2"], 2)
    assert "while batch #0 (request r0: medium, 100 tokens) ran" in story["sentences"][0]


@pytest.mark.parametrize(
    ("spec", "release"),
    [("longest", "wait_limit"), ("longest:max_batch=2", "full"), ("single", None)],
)
def test_a_story_says_what_the_policy_waited_for(spec, release):
    assert told(spec, [(0, 8), (5, 8)], "r0")["released_by"] == release


def test_a_story_says_for_whom_a_batch_paused():
    sentences = told("continuous", [(0, 230), (1, 10)], "r0")["sentences"]
    assert (
        "After layer 1, batch #0 (request r0: long, 230 tokens) paused for 2.0 ms, while batch #1 "
        "(request r1: short, 10 tokens) ran."
    ) in sentences


def test_a_story_says_that_the_company_is_requests():
    sentences = told("longest", [(0, 8), (5, 8)], "r0")["sentences"]
    assert "in batch #0, with request r1, padded to 8 tokens" in " ".join(sentences)


def test_a_note_is_short_text_whatever_it_was():
    class Rude:
        def __str__(self):
            raise ValueError

    assert len(note_text("x" * 10**6)) == LONGEST_NOTE > len(note_text(list(range(10**5))))
    assert [note_text(n) for n in ({"a": 1}, Rude(), "\ud800")] == ["{'a': 1}", "<Rude>", "?"]


def test_a_note_reaches_every_export_as_text(calibrated, cli, tmp_path):
    found = harness.simulate(trace="t.jsonl", policy=Noting(), repeats=2, out="r")
    assert {row["note"] for row in found.requests() + found.batches()} == {NOTE}
    assert (len(found.requests()), sum(row["size"] for row in found.batches())) == (48, 48)
    assert [row["completed"] for row in found.runs()] == [24, 24]
    for name in ("r.csv", "r.json", "r.html"):
        assert cli("report", "r", "--out", name).status == 0
    assert '"\'=1+1 </script><b>\\x1b[31m"' in (tmp_path / "r.csv").read_text()
    events = json.loads((tmp_path / "r.json").read_text())["traceEvents"]
    assert {event["args"]["note"] for event in events if event["ph"] == "X"} == {NOTE}
    assert "Note: =1+1 &#60;/script&#62;" in (tmp_path / "r.html").read_text()
    assert "note: =1+1 </script><b>\\x1b[31m" in cli("report", "r", "--request", "r5").out
    unknown = cli("report", "r", "--request", "nobody")
    assert unknown.status == 2 and "no request with this ID" in " ".join(unknown.err.split())
