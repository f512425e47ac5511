import json
import warnings
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.system.errors import InputError, InputWarning
from harness.tools.logs import reading
from harness.tools.logs.reading import cut, import_trace, read_trace
from harness.traces.options import LogOptions, Window
from harness.traces.tables import delimited
from harness.traces.tables import reading as tables
from harness.traces.tables.reading import read_steps
from harness.traces.tables.table import Query

pytestmark = pytest.mark.filterwarnings("error::harness.system.errors.InputWarning")
LOGS = Path(__file__).parent / "logs"
EPOCH_S = 1_772_532_000
EMBEDDINGS = ("path=/v1/embeddings",)


def times_ms(path, **columns):
    trace = read_trace(path, LogOptions(**columns), times_alone=True)
    return [time_ns / 1e6 for time_ns in trace.arrival_ns]


@pytest.fixture
def log(tmp_path):
    def write(*rows):
        lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
        (tmp_path / "log").write_text("\n".join(lines) + "\n")
        return tmp_path / "log"

    return write


@pytest.mark.parametrize(
    ("name", "where"),
    [
        *((name, EMBEDDINGS) for name in ("nginx.log", "apache.log", "alb.log", "elb.log")),
        *((name, ()) for name in ("tei.log", "tei.jsonl", "spans.jsonl")),
    ],
)
def test_each_format_gives_the_starts_of_its_requests(name, where):
    with warnings.catch_warnings(action="ignore"):
        assert times_ms(LOGS / name, where=where) == [0, 250, 2000]


def test_only_embedding_spans_are_requests_unless_others_are_asked_for():
    with pytest.warns(InputWarning, match="left out 2 spans"):
        trace = read_trace(LOGS / "spans.jsonl", LogOptions(where=("service.name=search",)))
    assert [each.tokens for each in trace.requests] == [7, 8, 9]
    chats = read_trace(LOGS / "spans.jsonl", LogOptions(where=("gen_ai.operation.name=chat",)))
    assert [each.tokens for each in chats.requests] == [900]


def test_the_console_exporters_spans_are_read(log):
    attributes = {"gen_ai.usage.input_tokens": 5}
    span = {"context": {}, "kind": "CLIENT", "attributes": attributes, "events": []}
    spans = (span | {"start_time": f"2026-03-03T10:00:00.{n}Z"} for n in (1, 3))
    trace = read_trace(log(*(json.dumps(each, indent=4) for each in spans)))
    assert [(each.arrival_ns, each.tokens) for each in trace.requests] == [(0, 5), (2e8, 5)]


def test_a_span_with_no_operation_is_a_request_only_if_it_shows_embedding(log):
    model = {"gen_ai.request.model": "m"}
    spans = [
        ("call", model | {"llm.request.type": "embedding"}),
        ("call", model | {"llm.request.type": "chat"}),
        ("Embed", model),
        ("tool", model),
        ("call", {"gen_ai.usage.prompt_tokens": 5}),
        ("call", {"gen_ai.usage.prompt_tokens": 5, "gen_ai.usage.completion_tokens": 9}),
    ]
    rows = (
        {"name": name, "context": {}, "kind": "CLIENT", "attributes": attributes}
        | {"start_time": f"2026-03-03T10:00:00.{n}Z"}
        for n, (name, attributes) in enumerate(spans)
    )
    with pytest.warns(InputWarning, match="left out 3 spans"):
        assert times_ms(log(*rows)) == [0, 200, 400]


def test_a_span_is_nested_at_any_depth_and_in_any_order_within_its_trace(log):
    def span(trace, own, parent, tenth, operation="embeddings", service="app"):
        attributes = {"gen_ai.operation.name": operation, "service.name": service}
        return {
            "context": {"trace_id": trace, "span_id": own},
            "parent_id": parent,
            "kind": "CLIENT",
            "attributes": attributes | {"gen_ai.usage.input_tokens": 5},
            "start_time": f"2026-03-03T10:00:00.{tenth}Z",
        }

    path = log(
        span("a", "3", "2", 2, service="server"),
        span("a", "2", "1", 1, "http"),
        span("a", "1", None, 0),
        span("b", "3", "2", 5, service="server"),
        span("c", "1", "1", 7),
    )
    with pytest.warns(InputWarning, match="left out 1 span"):
        assert times_ms(path) == [0, 500, 700]
        assert times_ms(path, where=("service.name=server",)) == [0, 300]


def test_a_named_column_may_be_missing_only_in_rows_that_are_left_out(log):
    path = log({"ts": EPOCH_S, "q": "a"}, {"ts": EPOCH_S + 0.5, "Query": "b"})
    with pytest.raises(InputError, match=r"line 2: q is missing.*--where 'q!='"):
        read_trace(path, LogOptions(text_column="q"))
    assert len(read_trace(path, LogOptions(text_column="q", where=("q!=",))).requests) == 1


def test_a_batch_file_arrives_at_once_with_texts_or_token_ids():
    trace = read_trace(LOGS / "batch.jsonl")
    assert [(each.id, each.text or each.tokens, each.call) for each in trace.requests] == [
        ("a", "one", None),
        ("b.1", "two", "row2"),
        ("b.2", "three", "row2"),
        ("c", 3, None),
        ("d.1", 1, "row4"),
        ("d.2", 2, "row4"),
    ]
    assert set(trace.arrival_ns) == {0}


def test_a_batchs_answer_shares_its_tokens_among_its_inputs(log):
    body = {"data": [{"index": n} for n in range(3)], "usage": {"prompt_tokens": 31}}
    trace = read_trace(log({"id": "x", "custom_id": "a", "response": {"body": body}}))
    assert [each.tokens for each in trace.requests] == [10, 10, 11]


def test_long_lines_are_parsed_a_few_at_a_time(log):
    path = log(*({"tokens": n, "vector": "0" * 2_000_000} for n in range(3)))
    assert [step.columns["tokens"] for step in read_steps(path, Query(["tokens"]))] == [
        [0, 1],
        [2],
        [],
    ]


def test_a_calls_total_is_not_taken_for_each_inputs_length(log):
    trace = read_trace(log({"ts": EPOCH_S, "input": ["a", "b"], "prompt_tokens": 6}))
    assert [(each.text, each.tokens) for each in trace.requests] == [("a", None), ("b", None)]
    chat = read_trace(log({"ts": EPOCH_S, "input": [{"role": "user"}] * 2, "prompt_tokens": 6}))
    assert [each.tokens for each in chat.requests] == [6]


def test_a_list_of_inputs_may_stand_in_a_csv_cell(log):
    trace = read_trace(log("time_s,input", '0.5,"[""a"", ""b""]"', '1,"[""c"" said"'))
    assert [each.text for each in trace.requests] == ["a", "b", '["c" said']


def test_lines_that_are_no_requests_are_counted(log):
    first = (LOGS / "alb.log").read_text().splitlines()[0]
    with pytest.warns(InputWarning, match="left out 2 lines.*first line 1"):
        assert times_ms(log("starting", first, "", first[:200])) == [0]


def test_teis_json_log_counts_its_errors_and_says_why_it_has_no_calls(log):
    ready, success, *_ = map(json.loads, (LOGS / "tei.jsonl").read_text().splitlines())
    with pytest.warns(InputWarning, match="left out 1 line .*first line 3"):
        assert times_ms(log(ready, success, ready | {"level": "ERROR"})) == [0]
    with pytest.raises(InputError, match="without --disable-spans"):
        times_ms(log(ready, ready | {"message": "Success"}))


def test_nginxs_json_log_has_its_duration_subtracted(log):
    rows = [{"msec": f"{EPOCH_S + n}.500", "request_time": f"{n}.{n}00"} for n in (1, 2)]
    assert times_ms(log(*({"time_local": "-"} | row for row in rows))) == [0, 100]


def test_a_nameless_duration_is_pointed_out(log):
    line = '::1 - - [03/Mar/2026:10:00:0%d +0000] "POST / HTTP/1.1" 200 9 "-" "c" 310 %s'
    path = log(line % (1, "1.000"), line % (2, "1.900"))
    with pytest.warns(InputWarning, match="--duration-column extra2 --duration-unit s"):
        times_ms(path)
    assert times_ms(path, duration_column="extra2", duration_unit="s") == [0, 100]


@pytest.mark.parametrize(
    ("name", "cells", "unit"),
    [("took", "250,1000", "ms"), ("latencyMs", "250,1000", None), ("took", "250ms,1 s", None)],
)
def test_a_durations_unit_comes_from_the_flag_the_name_or_the_cell(log, name, cells, unit):
    first, second = cells.split(",")
    path = log(f"end_time,{name}", f"{EPOCH_S}.5,{first}", f"{EPOCH_S + 1},{second}")
    assert times_ms(path, duration_column=name, duration_unit=unit) == [0, 250]


def test_a_missing_duration_is_counted(log):
    path = log("time,took_s", f"{EPOCH_S}.5,0.5", f"{EPOCH_S + 1},-1")
    with pytest.warns(InputWarning, match="took_s is missing in 1 row, first line 3"):
        assert times_ms(path, duration_column="took_s") == [0, 1000]


ROWS = [
    {"arrival_ms": 0, "metric": "vus", "data": {"ok": True}},
    {"arrival_ms": 1, "metric": "http_reqs", "status": 200, "data": {"ok": True}},
    {"arrival_ms": 2, "metric": "http_reqs", "status": "429", "data": {"ok": False}},
    {"arrival_ms": 3, "metric": "http_reqs", "status": 500.0},
]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("metric=http_reqs", [1, 2, 3]),
        ("status=200 Status=500", [1, 3]),
        ("metric=http_reqs status!=429", [1, 3]),
        ("data.ok=true metric!=", [0, 1]),
        ("status=", [0]),
    ],
)
def test_where_keeps_the_rows_that_match(log, where, kept):
    assert times_ms(log(*ROWS), where=tuple(where.split())) == kept


def test_mixed_rows_are_pointed_out_and_a_rule_records_no_value(log):
    with pytest.warns(InputWarning, match=r"metric is http_reqs \(3\), vus \(1\).*--where metric="):
        times_ms(log(*ROWS))
    trace = read_trace(log(*ROWS), LogOptions(where=("metric=vus",)), times_alone=True)
    assert trace.origin == {"where": "metric; left out 3 rows"}


@pytest.mark.parametrize("route", ["/info", "/v1/models"])
def test_a_servers_questions_about_its_model_are_pointed_out(log, route):
    with pytest.warns(InputWarning, match="--where route="):
        times_ms(log({"arrival_ms": 0, "route": "/embed"}, {"arrival_ms": 1, "route": route}))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"where": ("kind",)}, "COLUMN=VALUE"),
        ({"where": ("took>=3",)}, "only = and != compare"),
        ({"where": ("knd!=a",)}, "--where.*Did you mean kind"),
        ({"where": ("kind=b",)}, r"no row .* is left: kind is a \(1\)"),
        ({"duration_column": "took"}, "--duration-unit"),
        ({"duration_unit": "s"}, "Add --duration-column"),
        ({"spread": True}, "finer than whole seconds"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(log, flags, message):
    with pytest.raises(InputError, match=message):
        times_ms(log("time,kind,took", f"{EPOCH_S}.5,a,3"), **flags)


def test_spreading_keeps_calls_whole_and_follows_the_seed_and_the_tick(log):
    path = log("time,tokens,call", *(f"10:0{n // 4},7,x{n // 2}" for n in range(12)))
    first, again, other = (import_trace(path, LogOptions(spread=True), seed=n) for n in (1, 1, 2))
    assert first == again and first.arrival_ns != other.arrival_ns
    assert first.arrival_ns[::2] == first.arrival_ns[1::2]
    assert first.origin["spread"] == "within each minute, seed 1"
    assert read_trace(path, LogOptions(spread=True, renumber=True)).requests[2].call == "c2"


def test_a_window_takes_from_each_of_several_joined_logs(log):
    rows = ["time_s,tokens", *(f"{n}.5,7" for n in range(20_000))]
    trace = import_trace(log(*rows, "1.0,9"), window=Window(limit=3))
    assert [each.tokens for each in trace.requests] == [7, 9, 7]
    rows[9], rows[8] = rows[8], rows[9]
    trace = import_trace(log(*rows, "0.1,9"), window=Window(limit=2))
    assert [(each.id, each.tokens) for each in trace.requests] == [("20001", 9), ("1", 7)]


def test_a_window_needs_no_room_for_the_rest_of_the_log(log, monkeypatch):
    monkeypatch.setattr("harness.traces.tables.table.MAX_ROWS", 15_000)
    path = log("time_s,tokens", *(f"{n ^ 1}.5,7" for n in range(40_000)))
    trace = import_trace(path, window=Window(start_s=30_000, duration_s=2))
    assert [each.id for each in trace.requests] == ["30002", "30001"]


def test_a_window_waits_for_the_first_row_with_a_length(log):
    empty = [f"{n}.5," for n in range(30)]
    path = log("time_s,tokens", *empty, "30.5,7", "31.5,8", "32.5,9")
    streamed, whole = windowed(path, LogOptions(), Window(limit=2))
    assert streamed == whole and [each.tokens for each in whole] == [7, 8]
    with pytest.raises(InputError, match="line 2: tokens is missing"):
        windowed(log("time_s,tokens", *empty), LogOptions(), Window(limit=2))


@pytest.mark.parametrize("named", [None, "n"])
def test_a_window_waits_for_a_length_key_that_appears_late(log, named):
    rows = [{"time_s": n + 0.5} for n in range(30)] + [{"time_s": 30.5, named or "tokens": 7}]
    streamed, whole = windowed(log(*rows), LogOptions(length_column=named), Window(limit=2))
    assert streamed == whole and [each.tokens for each in whole] == [7]


def windowed(path, columns, window):
    """Read in small steps, so that the sieve has work to do."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(delimited, "ROWS_PER_STEP", 4)
        patch.setattr(tables, "ROWS_PER_STEP", 4)
        patch.setattr(reading, "ROWS_PER_SIFT", 8)
        whole = cut(read_trace(path, columns), window)
        return import_trace(path, columns, window).requests, whole.requests


@settings(max_examples=40)
@given(
    st.integers(0, 999),
    st.sampled_from([0, 5, 200]),
    st.builds(
        Window,
        st.none() | st.integers(0, 600),
        st.none() | st.integers(60, 300),
        st.none() | st.integers(1, 40),
    ),
    st.booleans(),
)
def test_a_window_while_reading_equals_one_cut_afterwards(
    tmp_path_factory, seed, disorder, window, spread
):
    rng = Random(seed)
    seconds = sorted(range(0, 1000, 5), key=lambda at: at + rng.uniform(0, 10 * disorder))
    if disorder:
        seconds[:2] = sorted(seconds[:2], reverse=True)
    rows = [f"{at},7\n" * rng.randint(1, 2) for at in seconds]
    path = tmp_path_factory.getbasetemp() / "window.csv"
    path.write_text("time_s,tokens\n" + "".join(rows))
    streamed, whole = windowed(path, LogOptions(spread=spread), window)
    assert streamed == whole


def test_a_date_order_that_skipped_rows_have_shown_still_holds(log):
    days = [f"{day:02}/{month:02}/2024 10:00:00.5,7" for month in (1, 2, 3) for day in range(1, 29)]
    window = Window(start_s=32 * 86_400, limit=3)
    streamed, whole = windowed(log("time,tokens", *days), LogOptions(), window)
    assert streamed == whole and whole[0].id == "30"


@pytest.mark.parametrize(
    ("where", "kept"),
    [("path!=/helth", None), ("status=200", None), ("path!=/health", 2), ("path!=", 3)],
)
def test_health_checks_are_refused_until_a_filter_chooses_among_the_routes(log, where, kept):
    routes = enumerate(("/embed", "/health", "/embed"))
    path = log(*({"start_time": EPOCH_S + n, "path": to, "status": 200} for n, to in routes))
    if kept:
        assert len(times_ms(path, where=[where])) == kept
    else:
        with pytest.raises(InputError, match=r"path is /embed \(2\), /health \(1\)"):
            times_ms(path, where=[where])


def test_a_spreadsheets_dates_are_days(log):
    path = log("timestamp,tokens", "45670.5,8", "45670.500011574,8", "45670.500028935,8")
    with pytest.raises(InputError, match="days for a spreadsheet's dates"):
        times_ms(path)
    assert times_ms(path, time_unit="days") == [0, 1000, 2500]


def test_epoch_times_that_a_spreadsheet_has_rounded_are_refused(log):
    with pytest.raises(InputError, match=r"line 2.*rounded"):
        times_ms(log("timestamp,tokens", "1.73676E+12,8", "1.73676E+12,8", "1.73677E+12,8"))
    assert times_ms(log("arrival_ms,tokens", "0E+00,8", "1.5E+03,8")) == [0, 1500]


def test_unknown_columns_are_listed_from_the_header_and_not_from_a_padded_title(log):
    with pytest.raises(InputError, match="its columns are: Zeit, Frage, Dauer"):
        times_ms(log("Export;;", "", "Zeit;Frage;Dauer", "03.02.2025 10:00:01;Wo;12"))
