import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.scheduling.request import Arrival
from harness.system.errors import InputError
from harness.tools.logs.reading import read_trace
from harness.traces.options import LogOptions
from harness.traces.tables import table
from harness.traces.trace import Trace, write_trace

SAMPLES = Path(__file__).parent.parent / "samples"
MS = 1_000_000
ROWS = [{"arrival_ms": 0, "tokens": 7}, {"arrival_ms": 1200.5, "tokens": 1300}]
CLEAN = "arrival_ms,tokens\n0,7\n1200.5,1300\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="log", **columns):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(tmp_path / name, LogOptions(**columns))

    return read


def times_ns(trace):
    return [each.arrival_ns for each in trace.requests]


@pytest.mark.parametrize("name", ["trace-1.jsonl", "trace-1.csv"])
def test_format_1_still_opens(name):
    assert read_trace(SAMPLES / name).requests == (
        Arrival("q1", 0, text="Where is the pump, Jürgen?"),
        Arrival("d7", 1_500_000, None, 162, "document", 500 * MS, 200 * MS),
        Arrival("3", 1_200_250_000, tokens=1300, output_tokens=40),
    )


def test_format_1_keeps_its_origin_and_digest():
    trace = read_trace(SAMPLES / "trace-1.jsonl")
    assert (trace.origin, trace.utilisation) == ({"window": "limit=3"}, 0.5)
    assert trace.digest[:16] == "9b376b0c84b117e8"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(CLEAN.encode(), mtime=0),
        CLEAN.replace(",", "\t"),
        "arrival_ms;tokens\n0;7\n1200,5;1300\n",
        "sep=;\narrival_ms;tokens;\n0;7;\n1.200,5;1.300;\n;;\n",
        'arrival_ms,tokens\n0,7\n"1,200.5","1,300"\n',
        "arrival_ms;tokens\n0;7\n1\xa0200,5;1\xa0300\n",
        "Pump log\nDate,2024-01-31\n\n Arrival (ms) , TOKENS ,Host\n0, 7.0,a\n\n1.2005E3, 1300,b",
        "Tokens|arrival_s\n7|10\n1300|11.2005\n",
        "// export\n" + "\n \n".join(map(json.dumps, ROWS)),
        json.dumps(ROWS),
        json.dumps({"url": "/", "path": "/", "total_time": 3, "requests": ROWS}, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        '{"arrival_ms": {"0": 0, "1": 1200.5}, "tokens": {"0": 7, "1": 1300}}',
        '{"Arrival_MS": "0", "tokens": "7"}\n{"arrival_ms": 1200.5, "tokens": 1300.0}',
    ],
)
def test_an_ordinary_file_reads_like_the_clean_one(read, content):
    clean = read(CLEAN)
    assert clean.requests == (Arrival("1", 0, tokens=7), Arrival("2", 1_200_500_000, tokens=1300))
    assert read(content).digest == clean.digest


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("1706745599", "1706745600.5"),
        ("1706745599000", "1706745600500"),
        ("1706745599000000", "1706745600500000"),
        ("1706745599000000001", "1706745600500000001"),
        ("2024-01-31 23:59:59", "2024-02-01 00:00:00.5000000"),
        ("2024-01-31T23:59:59Z", "2024-02-01T01:00:00.5+01:00"),
        ("2024-01-31 23:59:59+00:00", "2024-02-01 00:00:00.500"),
        ("31/01/2024 23:59:59", "01/02/2024 00:00:00.5"),
        ("1/31/2024 11:59:59 PM", "2/1/2024 12:00:00.5 AM"),
        ("01.02.2024 23:59:59", "02.02.2024 00:00:00,5"),
        ("01/02/2024 10:00:00", "01/02/2024 10:00:01.5"),
        ("Wed, 31 Jan 2024 23:59:59 GMT", "Thu, 01 Feb 2024 00:00:00.5 GMT"),
        ("31/Jan/2024:23:59:59 -0500", "01/Feb/2024:00:00:00.5 -0500"),
        ("10:00:00", "10:00:01.5"),
    ],
)
def test_times_in_any_spelling_give_the_same_gap(read, first, second):
    assert times_ns(read(f"timestamp;tokens\n{second};7\n{first};7\n")) == [0, 1500 * MS]


@pytest.mark.parametrize("start", ["2023-11-16 18:15:46", "1700158546"])
def test_the_seventh_fractional_digit_survives(read, start):
    assert times_ns(read(f"time,tokens\n{start}.6805900,7\n{start}.6805901,7\n")) == [0, 100]


def test_the_date_order_holds_for_dates_with_dots_too(read):
    log = "time,tokens\n01.02.2024 10:00,7\n01.03.2024 10:00,7\n"
    assert read(log, date_order="month-first").duration_ns == 86_400_000 * MS
    assert read(log).duration_ns == 29 * 86_400_000 * MS


@pytest.mark.parametrize("name", ["t.jsonl", "t"])
@pytest.mark.parametrize("rest", ["", '{"arrival_ms": 1, "text": "b"}\n'])
def test_the_first_line_of_json_has_the_line_limit_too(read, name, rest):
    with pytest.raises(InputError, match=r"line 1: .*16,000,000 characters"):
        read('{"arrival_ms": 0, "text": "%s"}\n' % ("a" * 17_000_000) + rest, name)


def test_date_and_time_may_have_a_column_each(read):
    trace = read("Date,Time,tokens\n2024-01-31,23:59:59,7\n2024-02-01,00:00:01,7\n")
    assert times_ns(trace) == [0, 2000 * MS]


def test_native_times_keep_their_start_unless_they_are_epoch_times(read):
    assert times_ns(read("arrival_ms,tokens\n250,7\n")) == [250 * MS]
    assert times_ns(read("arrival_ms,tokens\n1706745599000,7\n")) == [0]


def test_rows_are_sorted_and_equal_times_keep_their_order(read):
    trace = read("id,arrival_ms,tokens\nz,5,7\nb,1,7\na,1,7\n")
    assert [each.id for each in trace.requests] == ["b", "a", "z"]


def test_odd_texts_are_kept_to_the_letter(read):
    lines = ['{"arrival_ms": 0, "text": "%s"}' % text for text in ("a\u2028b", "", r"\ud800")]  # noqa: UP031
    assert [each.text for each in read("\n".join(lines)).requests] == ["a\u2028b", "", "\ud800"]


def test_quotes_and_line_breaks_in_cells_are_kept(read):
    assert read('arrival_ms,text\n0,"a,\r\n""b"""\n').requests[0].text == 'a,\n"b"'
    assert read('arrival_ms\ttext\n0\t"Hi," she said\n').requests[0].text == '"Hi," she said'


def test_burstgpt_is_in_seconds(read):
    trace = read(
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,ChatGPT,472,18,490,Conversation log\n45,GPT-4,0,0,0,API log\n"
    )
    assert trace.requests == (
        Arrival("1", 0, tokens=472, output_tokens=18),
        Arrival("2", 40_000 * MS, tokens=0, output_tokens=0),
    )


@pytest.mark.parametrize(
    ("name", "requests", "duration_ns", "first_tokens"),
    [
        ("AzureLLMInferenceTrace_conv.csv", 19_366, 3_501_721_937_000, 374),
        ("mooncake_conversation_2000.jsonl", 2000, 669_000 * MS, 6758),
    ],
)
def test_public_traces_load_unedited(shared, name, requests, duration_ns, first_tokens):
    trace = read_trace(shared(f"data/{name}"))
    assert (len(trace.requests), trace.duration_ns) == (requests, duration_ns)
    assert trace.requests[0].tokens == first_tokens


def test_parquet_keeps_nanoseconds(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    times = arrow.array([10**18, 10**18 + 5], arrow.timestamp("ns", "UTC"))
    parquet.write_table(arrow.table({"Timestamp": times, "tokens": [7, 9]}), tmp_path / "t")
    assert read_trace(tmp_path / "t").requests[1] == Arrival("2", 5, tokens=9)


def test_named_columns_reach_into_nested_json(read):
    log = '{"at": 4, "usage": {"n": 7}, "text": "x"}\n{"at": 6, "usage": {"n": 9}}'
    trace = read(log, time_column="at", time_unit="us", length_column="usage.n")
    assert trace.requests == (Arrival("1", 0, tokens=7), Arrival("2", 2000, tokens=9))


@pytest.mark.parametrize(
    ("content", "flags", "gap_ms"),
    [
        ("arrival_ms;tokens\n0;7\n1,250;7\n", {"decimal": "point"}, 1250),
        ("time,tokens\n01/02/2024 1:00,7\n02/02/2024 1:00,7", {"date_order": "day-first"}, 864e5),
        ("time,tokens\n0,7\n3,7\n", {"time_unit": "s"}, 3000),
        ("timestamps,tokens\n0,7\n3,7\n", {"time_unit": "ms"}, 3),
        ("time_ms,ts,tokens\n0,5,7\n3,5,7\n", {"time_column": "time_ms"}, 3),
        ("id,arrival_ms,tokens\na,0,7\na,3,7\n", {"renumber": True}, 3),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(read, content, flags, gap_ms):
    with pytest.raises(InputError, match="--" + next(iter(flags)).replace("_", "-")):
        read(content)
    assert read(content, **flags).duration_ns == gap_ms * MS


FIRST = '{"arrival_ms": 0, "tokens": 7}\n\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "-1,7", "line 4: arrival_ms is '-1', which is negative"),
        (CLEAN + "NaN,7", "line 4: arrival_ms is 'NaN'"),
        (CLEAN + ",7", "line 4: arrival_ms is missing"),
        (CLEAN + "3", "line 4: tokens is missing"),
        (CLEAN + "3,7.5", "line 4.*not a whole number"),
        (CLEAN + "3,5,7", "line 4: the row has 3 cells"),
        (CLEAN + '"3,5",7', "line 4.*decimal mark is '.'"),
        (CLEAN + '3,"7\n4,7', "line 4: a quote"),
        (CLEAN + "1706745599000,7", "line 4.*ten years"),
        ("id,arrival_ms,tokens\na,1,7\nTotal,1,7", "line 3.*row of totals"),
        ("arrival_ms,tokens,Tokens\n0,7,8", "line 2: two columns"),
        ("arrival_ms,tokens,class\n0,7,doc\n0,7,Doc", "line 3.*one spelling"),
        ("arrival_ms,tokens,deadline\n0,7,5", "Call it deadline_ms"),
        ("time,tokens\n2024-01-31 10:00+01:00,7\n2024-01-31 10:01,7", "line 3.*time zone"),
        ("time,tokens\n23:59:59,7\n00:00:01,7", "midnight"),
        ("time,tokens\n2024-02-30 10:00,7", "line 2.*date"),
        ("when,size\n0,7", "its columns are: when, size"),
        ("arrival_ms\n0", "no column of texts or lengths"),
        ("arrival_ms,tokens\n", "no requests"),
        ("", "no requests"),
        (FIRST + '{"arrival_ms": NaN, "tokens": 7}', "line 3: arrival_ms is nan"),
        (FIRST + '{"arrival_ms": 1, "tokens": true}', "line 3: tokens is True"),
        (FIRST + '{"arrival_ms": 1, "text": {"a": 1}}', "line 3: text is an object"),
        (FIRST + '{"arrival_ms": 1, "tokens": " "}', "line 3: tokens is missing"),
        (FIRST + '{"arrival_ms": 1, "tok', "line 3: not valid JSON"),
        (FIRST + "[1, 7]", "line 3: found a list"),
        (FIRST + r'{"meta": {"format": 1, "origin": {"a": "\ud800"}}}', "line 3: meta is damaged"),
        (FIRST + '{"meta": {"format": 2}}', "format 2, from a newer release"),
        pytest.param(FIRST + "[" * 100_000, "line 3: the JSON nests", id="nesting"),
    ],
)
def test_a_fault_names_its_line_and_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_too_many_rows_are_refused(read, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 1)
    with pytest.raises(InputError, match="more than 1 rows"):
        read(CLEAN)


delays = st.none() | st.integers(0, 10**16)
texts = st.text(st.characters() | st.sampled_from("\u2028\r\n\ud800"))


@given(st.lists(st.tuples(st.integers(0, 10**15), texts, delays), min_size=1), st.booleans())
def test_a_written_trace_reads_back_the_same(tmp_path_factory, rows, zipped):
    requests = tuple(
        Arrival(f"r{index}", time_ns, text, deadline_ns=delay_ns and delay_ns // 10)
        for index, (time_ns, text, delay_ns) in enumerate(rows)
    )
    path = tmp_path_factory.getbasetemp() / ("t.jsonl.gz" if zipped else "t.jsonl")
    trace = Trace(path.name, requests, {"seed": "1"}, 0.9)
    write_trace(trace, path)
    assert read_trace(path) == trace
    assert zipped or len(path.read_text().splitlines()) == len(requests)


PIECES = ["arrival_ms", "time", "tokens", "text", "id", "meta", "2024-01-31 ", "1:00", "1e999"]
PIECES += [*'0159,,;\t\n\n\r."{}[]:- ', "٣", "²", CLEAN, FIRST, "time,tokens\n"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=14), min_size=5, max_size=5))
def test_any_file_gives_a_trace_or_a_clear_error(tmp_path_factory, files):
    path = tmp_path_factory.getbasetemp() / "odd"
    for pieces in files:
        path.write_text("".join(pieces))
        try:
            assert read_trace(path).requests[0].arrival_ns >= 0
        except InputError as error:
            assert str(path) in str(error)


def test_rows_name_their_call_and_keep_it_when_written(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("arrival_ms,tokens,call\n0,5,7\n0,6,7\n1,5,\n")
    trace = read_trace(path)
    assert [request.call for request in trace.requests] == ["7", "7", None]
    write_trace(trace, tmp_path / "t.jsonl")
    assert read_trace(tmp_path / "t.jsonl").requests == trace.requests
    path.write_text("arrival_ms,tokens\n0,5\n0,6\n1,5\n")
    assert read_trace(path).digest != trace.digest
