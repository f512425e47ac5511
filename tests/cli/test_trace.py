import json

import pytest

from harness.cli.trace import LazyCounter
from harness.tools.logs.reading import read_trace


@pytest.fixture
def invoke(cli):
    return lambda line, *more: cli("trace", *line.split(), *more)


@pytest.fixture
def trace(invoke, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        ran = invoke(*words)
        assert ran.status == 0, ran.err
        return ran.out

    return run


def test_show_counts_the_articles_tokens(trace):
    shown = json.loads(trace("show article --json"))
    assert (shown["requests"], shown["duration_ms"], shown["total_tokens"]) == (64, 2807, 4208)
    assert shown["classes"] == {"short": 32, "medium": 16, "long": 16}
    assert sum(each["requests"] for each in shown["histogram"]) == 64


def test_show_needs_no_model_for_lengths(invoke, tmp_path, monkeypatch):
    (tmp_path / "t.csv").write_text("arrival_ms,tokens,class\n5,256,\x1b[31m\n1005,257,[b]\n")
    monkeypatch.delattr(LazyCounter, "_count")
    ran = invoke("show t.csv --json")
    shown = json.loads(ran.out)
    assert (shown["duration_ms"], shown["overlong_share"]) == (1000, 0.5)
    assert r"\x1b[31m 1, [b] 1" in ran.err
    assert ran.err.endswith("2 requests over 1.0 s, 1.0 a second, with 513 tokens in all.\n")


def test_doubts_are_warned_of_on_standard_error(invoke, tmp_path):
    (tmp_path / "l.csv").write_text("ts,tokens,\x1b[31mlatency\n1772532000.5,7,1\n")
    flags = "--where tokens=7 --where tokens=8 --force --force"
    ran = invoke(f"import l.csv --out t.jsonl {flags}")
    (doubt,) = ran.err.splitlines()
    assert doubt.startswith(r"Warning: l.csv: \x1b[31mlatency looks like a duration")
    assert ran.out.startswith("Wrote t.jsonl: 1 request")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seed=1 --seed 2", "--seed takes one value"),
        ("--texts-encoding cp1250", "Add --texts"),
        ("--length-column n --lengths 16", "would replace"),
        ("--id-column n --renumber", "--renumber drops"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(cli, flags, message):
    ran = cli("trace", "import", "article", "--out", "t.jsonl", *flags.split())
    assert ran.status == 2 and message in ran.err


def test_a_pattern_reads_any_log(trace, tmp_path):
    (tmp_path / "l").write_text("at 10:00:00.5 got 7\nat 10:00:02 got 9\n")
    pattern = r"at (?P<time>\S+) got (?P<tokens>\d+)"
    made = json.loads(trace("import l --out t.jsonl --json --pattern", pattern))
    assert (made["duration_ms"], made["total_tokens"]) == (1500, 16)


def test_make_overwrites_only_when_forced(trace, invoke):
    trace("make --requests 5 --out t.jsonl")
    refused = invoke("make --out t.jsonl")
    assert refused.status == 2 and "--force" in refused.err
    trace("make --arrivals burst --burst-size 3 --rate 3 --requests 4 --out t.jsonl --force")
    assert [each.arrival_ns // 10**6 for each in read_trace("t.jsonl").requests] == [0, 1, 2, 1000]


@pytest.mark.parametrize(
    "flags", ["--rate 0", "--rate nan", "--requests 0", "--cv 3", "--mix a=1", "--duration-s 1e8"]
)
def test_make_names_the_wrong_flag(invoke, tmp_path, flags):
    refused = invoke(f"make --out t.jsonl {flags}")
    assert refused.status == 2 and flags.split()[0] in refused.err
    assert not list(tmp_path.iterdir())


def test_a_histogram_and_bare_arrivals_make_a_trace(trace, tmp_path):
    (tmp_path / "times.txt").write_text("1706745599\n1706745600.5\n")
    (tmp_path / "h.csv").write_text("tokens,count\n16,9\n")
    made = json.loads(trace("import times.txt --lengths histogram:h.csv --out t.jsonl --json"))
    assert (made["duration_ms"], made["total_tokens"]) == (1500, 32)


def test_a_stripped_trace_has_the_same_lengths_and_no_text(trace, tmp_path):
    trace("import article --strip-texts --out t.jsonl")
    assert "bearing" not in (tmp_path / "t.jsonl").read_text()
    assert [each.tokens for each in read_trace("t.jsonl").requests] == [7, 162, 12, 82] * 16


@pytest.mark.parametrize(
    "log", ["AzureLLMInferenceTrace_conv.csv", "mooncake_conversation_2000.jsonl"]
)
def test_real_texts_go_on_real_arrivals(trace, shared, log):
    line = "import --limit 101 --rate 50 --skip-overlong --out t.jsonl --json --texts"
    made = json.loads(trace(line, shared("data/xquad.en.json"), shared(f"data/{log}")))
    assert (made["with_text"], made["overlong"]) == (101, 0)
    assert made["duration_ms"] == pytest.approx(2000)
    assert set(made["classes"]) == {"question", "passage"}
