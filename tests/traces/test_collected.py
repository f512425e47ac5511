"""Logs as they are collected: in envelopes, among other lines, or in no known format."""

import json
import warnings
from pathlib import Path
from random import Random

import pytest

from harness.serving.server.recorder import LogEntry, Recorder
from harness.system.errors import InputError, InputWarning
from harness.tools.logs.reading import read_trace
from harness.traces.options import LogOptions

pytestmark = pytest.mark.filterwarnings("error::harness.system.errors.InputWarning")
TESTS = Path(__file__).parent.parent
AT = "2026-03-03T10:00:09.123456789Z"


def docker(text):
    return json.dumps({"log": text, "stream": "stdout", "time": AT}, separators=(",", ":"))


ENVELOPES = {
    "none": lambda line: line,
    "docker logs -t": lambda line: f"{AT} {line}",
    "docker's file": lambda line: docker(f"{line}\n"),
    "docker's file, cut": lambda line: docker(line[:30]) + "\n" + docker(f"{line[30:]}\n"),
    "compose": lambda line: f"\x1b[36membed-1  | \x1b[0m{line}",
    "compose -t": lambda line: f"app_embed_1 | {AT} {line}",
    "compose -t, tight": lambda line: f"embed-1  | {AT}{line}",
    "swarm": lambda line: f"embed.1.x7k2@node-3    | {line}",
    "kubectl": lambda line: f"[pod/embed-7d9c-x2/server] {AT[:-1]}+01:00 {line}",
    "journalctl": lambda line: f"Mar 03 10:00:09 box embed[812]: {line}",
    "cri": lambda line: f"{AT[:23]}Z stdout F {line}",
    "cri, cut": lambda line: (
        f"{AT} stdout P {line[:30]}\n{AT} stderr F \n{AT} stdout F {line[30:]}"
    ),
}


@pytest.fixture
def read(tmp_path):
    def read(*lines, **columns):
        (tmp_path / "log").write_text("".join(f"{line}\n" for line in lines))
        return read_trace(tmp_path / "log", LogOptions(**columns), times_alone=True)

    return read


def times_ms(trace):
    return [time_ns / 1e6 for time_ns in trace.arrival_ns]


@pytest.mark.parametrize("envelope", ENVELOPES)
def test_each_format_is_read_in_each_envelope(read, envelope):
    logs = [f"traces/logs/{name}" for name in ("nginx.log", "alb.log", "elb.log", "tei.jsonl")]
    for name in [*logs, "cases/tei.log", "cases/envoy.log", "cases/ollama.log"]:
        lines = ["Starting, on port 80", *(TESTS / name).read_text().splitlines(), "Bye"]
        with warnings.catch_warnings(action="ignore"):
            where = () if "tei" in name else ("path!=",)
            expected = read_trace(TESTS / name, LogOptions(where=where), times_alone=True)
            found = read(*map(ENVELOPES[envelope], lines), where=where)
        assert (found.requests, found.origin) == (expected.requests, expected.origin)


def calls(rng):
    classes = [None, "query", "Query", "query.", 'a"b\\n} 1', "<b>é日本", "=1+1", "7", "stream"]
    for _ in range(rng.randint(1, 6)):
        lengths = rng.choices([0, 1, 7, 256, 32_768], k=rng.choice([1, 1, 2, 40]))
        yield lengths, rng.choice(classes), rng.choice([None, 1e-9, 0.5, 250, 1e9])


def contents(trace):
    return [(each.tokens, each.class_name, each.deadline_ns) for each in trace.requests]


def offered(sent):
    return [(n, name, ms and round(ms * 1e6)) for lengths, name, ms in sent for n in lengths]


def test_whatever_serve_logs_is_read(tmp_path):
    warnings.filterwarnings("ignore", ".*(left out|two classes)")
    rng, path = Random(0), tmp_path / "log"
    for _ in range(60):
        sent, lines = list(calls(rng)), []
        for number, (lengths, name, deadline_ms) in enumerate(sent):
            route, status = rng.choice(["/embed", "/v1/embeddings"]), rng.choice([200, 429, 499])
            entry = LogEntry(rng.choice([None, "::1"]), route, status, "ok", name, deadline_ms)
            entry.lengths, entry._started_s = lengths, entry._started_s - 9 + number
            refused = LogEntry("::1", rng.choice([None, "/info"]), 404).line().decode().strip()
            others = [refused, refused[:40], "Serving minilm at http://127.0.0.1:80", "[x] {y}"]
            lines += [entry.line().decode().strip(), *rng.sample(others, rng.randint(0, 2))]
        lines = rng.choice([[], ["Policy continuous uses the default cost model."]]) + lines
        path.write_text("\n".join(map(rng.choice(list(ENVELOPES.values())), lines)) + "\n")
        trace = read_trace(path)
        assert contents(trace) == offered(sent)
        assert len({each.call or each.id for each in trace.requests}) == len(sent)


def test_whatever_serve_records_is_read(tmp_path):
    warnings.filterwarnings("ignore", ".*two classes")
    rng, path = Random(0), tmp_path / "t.jsonl"
    for _ in range(60):
        sent, recorder = list(calls(rng)), Recorder(path, pytest.fail)
        for call in sent:
            recorder.add(*call)
        recorder.close()
        trace = read_trace(path)
        assert contents(trace) == offered(sent) and trace.origin == {"recorded": "serve"}
        assert len({each.call or each.id for each in trace.requests}) == len(sent)


def test_a_servers_other_events_are_no_requests(read):
    rows = [{"time": "2026-03-03T10:00:00Z", "msg": "Starting provider"}]
    rows += [rows[0] | {"StartUTC": f"2026-03-03T10:00:00.{n}Z"} for n in (1, 3)]
    with pytest.warns(InputWarning, match="left out 1 line .*first line 1"):
        assert times_ms(read(*map(json.dumps, rows))) == [0, 200]


def test_a_table_with_bars_is_not_taken_for_compose(read):
    assert times_ms(read("time_s | tokens", "0.5 | 7", "1 | 7")) == [0, 500]


def test_istio_and_traefik_stamp_the_start(read):
    istio = (
        '[2026-03-03T10:00:00.%sZ] "POST /embed HTTP/1.1" 503 UF,URX upstream_reset{a_b} - '
        '"delayed connect error: 111" 154 91 7 - "-" "app 1.0" "id" "emb:80" "10.0.2.1:80" x - -'
    )
    assert times_ms(read(istio % 100, istio % 350, where=("user_agent=app 1.0",))) == [0, 250]
    traefik = '::1 - - [03/Mar/2026:10:00:0%d +0000] "POST / HTTP/1.1" 200 9 "-" "-" 1 "r" "u" 9ms'
    assert times_ms(read(traefik % 1, traefik % 3)) == [0, 2000]


def test_ollamas_durations_have_gos_units(read):
    line = '[GIN] 2026/03/03 - 10:0%s |\x1b[97;42m 200 \x1b[0m| %13s | ::1 | POST     "/api/embed"'
    lines = [line % pair for pair in [("0:01", "250µs"), ("1:05", "1m2s")]]
    assert times_ms(read(*lines)) == [0, 2000.25]


@pytest.mark.parametrize(
    "lines",
    [
        ["2026-03-03 10:00:00,123 INFO call, id, tokens=7"] * 2,
        ["time,tokens,at 10:00:00"] * 2,
        ["2026-03-03T10:00:00.123Z POST /embed 200"] * 2,
        ["Listening on port 80", 'INFO: 10.0.0.1:5 - "POST /embed HTTP/1.1" 200 OK'],
        ["Starting, on port 80", "Ready"],
        [docker("Ready for your calls\n")] * 2,
        [f'gw [{AT}] "POST /embed HTTP/1.1" {end} 154' for end in ("200 -", "503 UO")],
    ],
)
def test_an_unknown_log_says_so(read, lines):
    with pytest.raises(InputError, match=r"line \d: .*known log format.*--pattern"):
        read(*lines)


def test_a_patterns_groups_are_the_columns(read):
    lines = ["Ready", "web | 10:00:00.5 took=0.5s user=a", "web | 10:00:02 took=1s user=b"]
    with pytest.warns(InputWarning, match="left out 1 line"):
        trace = read(
            *lines,
            pattern=r"^(?P<time>[\d:.]+) (?P<fields>.*)",
            duration_column="took",
            class_column="user",
        )
    assert [(each.arrival_ns, each.class_name) for each in trace.requests] == [(0, "a"), (1e9, "b")]


def test_a_pattern_may_take_the_envelopes_time(read):
    lines = [f"2026-03-03T10:00:00.{n}00000000Z INFO: POST /embed" for n in (1, 4)]
    assert times_ms(read(*lines, pattern=r"^(?P<time>\d\S+) INFO")) == [0, 300]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(?P<time", "--pattern: missing >"),
        ("(a)", "no named group"),
        ("(?P<ts>z)", "fits no line"),
    ],
)
def test_a_pattern_that_cannot_work_is_refused(read, pattern, message):
    with pytest.raises(InputError, match=message):
        read("a line", pattern=pattern)
