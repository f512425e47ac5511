"""Inputs that were once refused or misread, each with its right value."""

import json
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.serving.embedding.source import Source
from harness.system.errors import InputError, InputWarning
from harness.system.inputs import iter_lines
from harness.tools.logs.reading import import_trace
from harness.tools.retrieval.scoring import rank
from harness.traces.corpus import read_retrieval
from harness.traces.lengths import parse_lengths
from harness.traces.options import LogOptions

pytestmark = pytest.mark.filterwarnings("error::harness.system.errors.InputWarning")
CASES = Path(__file__).parent
FIXED = parse_lengths("16")


def imported(name, contents=None, **columns):
    return import_trace(CASES / name, LogOptions(**columns), contents=contents)


def times_ms(trace):
    return [time_ns / 1e6 for time_ns in trace.arrival_ns]


def test_a_balancers_start_is_taken_and_not_its_end():
    assert imported("alb-end-time.csv", FIXED).rate == 100


def test_a_duration_is_pointed_out_and_can_be_subtracted():
    with pytest.warns(InputWarning, match="--duration-column request_time"):
        assert times_ms(imported("end-time.jsonl")) == [0, 1000, 2000]
    trace = imported("end-time.jsonl", duration_column="request_time")
    assert times_ms(trace) == [0, 0, 0]
    assert trace.origin == {"arrivals": "timestamp less request_time"}


def test_whole_seconds_are_pointed_out_and_can_be_spread():
    with pytest.warns(InputWarning, match="whole seconds.*--spread"):
        assert imported("whole-seconds.csv").rate == 24.75
    trace = imported("whole-seconds.csv", spread=True)
    assert trace.rate == pytest.approx(20, rel=0.03)
    assert len(set(trace.arrival_ns)) == 100
    assert [each.id for each in trace.requests] == list(map(str, range(1, 101)))


def test_a_list_of_inputs_is_one_call():
    trace = imported("multi-input.jsonl")
    assert times_ms(trace) == [0, 0, 0, 1000]
    assert [(each.text, each.call) for each in trace.requests] == [
        *((text, "row1") for text in ("red valve", "blue pipe", "green tank")),
        ("one query", None),
    ]
    assert len(imported("multi-input.jsonl", FIXED).requests) == 4


def test_a_failed_call_without_a_length_is_left_out_with_a_note():
    with pytest.warns(InputWarning, match="1 row with no gen_ai.usage.input_tokens, first line 2"):
        assert [each.tokens for each in imported("envoy-null.jsonl").requests] == [12, 30]
    assert len(imported("envoy-null.jsonl", FIXED).requests) == 3


def test_servers_own_formats_are_read():
    with pytest.warns(InputWarning, match="nginx its end"):
        assert times_ms(imported("nginx-combined.log", FIXED)) == [0, 1000, 3000]
    assert times_ms(imported("tei.log", FIXED)) == [0, 0, 0]
    spans = imported("otlp.json")
    assert (times_ms(spans), {each.tokens for each in spans.requests}) == ([0, 100, 200], {12})


def test_a_missing_document_is_a_miss_and_a_missing_query_is_skipped():
    with pytest.warns(InputWarning) as caught:
        found = read_retrieval(CASES / "beir-dangling")
    query, document = (str(each.message) for each in caught)
    assert "line 7. Such a query is skipped" in query
    assert "line 5. Such a document counts as a miss" in document
    vectors = np.ones((4, 2), np.float32)
    assert (len(found.questions), len(found.passages)) == (4, 4)
    assert rank(vectors, vectors, found.relevant).recall[10] == 0.75


def test_a_query_does_not_find_the_document_with_its_own_id():
    found = read_retrieval(CASES / "beir-self")
    questions = np.eye(4, dtype=np.float32)
    passages = np.repeat(questions, 2, axis=0) + np.float32([[0], [0.1]] * 4)
    assert found.own == {0: 0, 1: 2, 2: 4, 3: 6}
    assert rank(questions, passages, found.relevant).recall[1] == 0
    assert rank(questions, passages, found.relevant, found.own).recall[1] == 1


@pytest.mark.slow
def test_verify_ranks_as_beir_does(cli):
    ran = cli("verify", "--policy", "single", "--retrieval", CASES / "beir-self", "--json")
    assert ran.json["retrieval"]["scores"][0]["recall"]["1"] == 1


def test_text_from_a_pdf_keeps_its_nuls():
    assert [line[:8] for line in iter_lines(CASES / "pdf-nul.txt")] == [
        "Item A\x001",
        "Item B\x002",
        "Item C\x003",
    ]


@pytest.mark.parametrize("name", ["polish-cp1250.txt", "hungarian-cp1250.txt"])
def test_central_european_text_is_read_in_its_own_encoding(name):
    with pytest.raises(InputError, match="--encoding"):
        texts(name)
    assert texts(name, encoding="cp1250") == (CASES / name).read_text("cp1250").splitlines()


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("stray-byte.txt", (), ("line 3", "--encoding")),
        ("missing-key.jsonl", ("--text-column", "text"), ("line 2", "--missing-as-empty")),
    ],
)
def test_what_would_change_a_vector_is_not_guessed(cli, tmp_path, name, flags, words):
    ran = cli("embed", CASES / name, *flags, "--out", tmp_path / "v.npy")
    assert ran.status == 2 and all(word in ran.err for word in words)
    assert not (tmp_path / "v.npy").exists()


def test_a_title_is_joined_to_its_text(cli, tmp_path):
    columns = "--text-column", "title", "--text-column", "text"
    ran = cli("embed", CASES / "title-and-text.jsonl", *columns, "--out", tmp_path / "v.npy")
    joined = ["Pump P7 Inspect the bearing every week.", "Tank T2 Drain it before winter."]
    assert ran.status == 0
    assert np.allclose(np.load(tmp_path / "v.npy"), harness.embed(joined), atol=1e-5)


def test_a_span_within_another_is_the_same_request():
    spans = imported("nested-spans.json")
    assert (times_ms(spans), {each.tokens for each in spans.requests}) == ([0, 1000, 2000], {12})


def as_journal_json(said):
    return json.dumps({"__REALTIME_TIMESTAMP": "1772532000000000", "MESSAGE": said})


@pytest.mark.parametrize(
    "wrap",
    [
        *(
            f"{prefix}: {{}}".format
            for prefix in (
                "Mar 03 10:00:00 box ollama[812]",
                "Mär 03 10:00:00.123456 ollama[812]",
                "2026-03-03T10:00:00+0100 box.example ollama[812]",
                "2026-03-03T10:00:00.123456+01:00 box ollama",
                "Tue 2026-03-03 10:00:00 CET box ollama.service[812]",
                "[  812.123456] box ollama[812]",
                "1772532000.123456 box ollama[812]",
            )
        ),
        as_journal_json,
        lambda said: as_journal_json(list(f"\x1b[0m{said}".encode())),
    ],
)
def test_journalctls_envelope_is_taken_off(tmp_path, wrap):
    given = (CASES / "ollama-journal.log").read_text().splitlines()
    lines = ["-- Boot 1f2e --", *(wrap(line.partition("]: ")[2]) for line in given)]
    (tmp_path / "log").write_text("\n".join(lines))
    with pytest.warns(InputWarning, match="left out 1 line"):
        wrapped, case = imported(tmp_path / "log", FIXED), imported("ollama-journal.log", FIXED)
    assert times_ms(wrapped) == times_ms(case) == pytest.approx([0, 2900, 4912.345678])


def texts(name, *columns, **flags):
    return [entry.text for entry in Source(CASES / name, *columns, **flags)]


PUMP, VALVE = "The pump is in the hall.", "Close the valve first."


def test_stray_quotation_marks_merge_no_documents():
    with pytest.raises(InputError, match=r"line 3: .*quotation mark.*--quoting none"):
        texts("quote-merge.tsv", "text", "id")
    found = texts("quote-merge.tsv", "text", "id", quoting="none")
    assert (len(found), found[1][:6], found[3]) == (5, '"Close', 'The pipe is 12"')


@pytest.mark.parametrize("column", ["0", "1", "2", "text"])
def test_a_row_is_not_taken_for_a_header(column):
    with pytest.raises(InputError, match="--no-header"):
        texts("collection.tsv", column)
    found = texts("collection.tsv", "2", no_header=True)
    assert found == [PUMP, VALVE, "Drain the tank before winter."]


def test_a_fence_and_a_total_are_documents():
    assert texts("fence.csv", "text") == [PUMP, "```", VALVE]
    assert texts("total.csv", "text") == [PUMP, VALVE, "Total"]


@pytest.mark.parametrize(("column", "ids"), [("_id", ["a", "b"]), ("id", ["7", "8"])])
def test_two_keys_that_look_alike_stay_apart(column, ids):
    assert [entry.id for entry in Source(CASES / "two-ids.jsonl", "text", column)] == ids


def test_serves_log_is_read_after_kubectl_logs():
    with pytest.warns(InputWarning, match="left out 3 lines.*first line 1"):
        trace = imported("kubectl-logs.log")
    assert (len(trace.requests), len({each.call for each in trace.requests})) == (8, 4)


def test_a_recording_with_two_spellings_of_a_class_is_read_whole():
    with pytest.warns(InputWarning, match="line 5: class is 'query', but line 4 spells it 'Query'"):
        trace = imported("two-spellings.jsonl")
    assert [each.class_name for each in trace.requests][2:] == ["=1+1", "Query", "query"]


def test_envoys_overloaded_calls_are_requests_too():
    assert times_ms(imported("envoy.log", FIXED)) == [0, 10, 20, 590]
    assert times_ms(imported("envoy.log", FIXED, where=("flags!=-",))) == [0, 10]


def test_nginxs_finer_clock_wins():
    assert times_ms(imported("nginx-msec.jsonl", FIXED)) == [0, 1, 2]


CALLS_MS = [second + n for second in (0, 2000, 4000) for n in (0, 2, 4, 6)]


def test_composes_prefix_is_taken_off():
    assert times_ms(imported("compose.log")) == sorted(2 * CALLS_MS)


@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("traefik.jsonl", "RequestPath=/v1/embeddings"),
        ("cloudrun.json", "httpRequest.requestUrl=https://embed.example/v1/embeddings"),
    ],
)
def test_mixed_paths_are_refused_wherever_they_are(name, where):
    column = where.partition("=")[0]
    with pytest.raises(InputError, match=f"--where {column}=VALUE"):
        imported(name, FIXED)
    assert len(imported(name, FIXED, where=(f"{column}!=",)).requests) == 17
    assert times_ms(imported(name, FIXED, where=(where,))) == CALLS_MS


def test_ollamas_log_is_read_once_its_paths_are_chosen():
    with pytest.raises(InputError, match="--where path="):
        imported("ollama.log", FIXED)
    with pytest.warns(InputWarning, match="whole seconds"):
        trace = imported("ollama.log", FIXED, where=("path!=",))
    assert (len(trace.requests), trace.origin["arrivals"]) == (17, "time less latency")
