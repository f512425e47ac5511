import runpy
import statistics
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from harness.scheduling.cost import PositionCost
from harness.system.errors import InputError
from harness.system.places import builtins
from harness.tools.logs.reading import import_trace, read_trace
from harness.traces.lengths import parse_lengths, parse_rule
from harness.traces.making import load_texts, make_trace
from harness.traces.options import Recipe, Window
from harness.traces.summary import summarise

MS = 1_000_000
FIXED = parse_lengths("32")


class Words:
    def count(self, text):
        return len(text.split()) + 2


def draws(spec):
    lengths, rng = parse_lengths(spec), Random(0)
    return [lengths.draw(rng) for _ in range(4000)]


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log.csv").write_text("arrival_ms,tokens\n0,0\n1000,100\n2000,1000\n4000,50\n")
    return tmp_path / "log.csv"


@pytest.mark.parametrize(
    ("pattern", "burstiness"), [("constant", 0), ("poisson", 1), ("gamma", 2), ("burst", 2.51)]
)
def test_each_pattern_has_its_rate_and_burstiness(pattern, burstiness):
    summary = summarise(make_trace(Recipe(pattern, 50, requests=10_000), FIXED), None, 256)
    assert summary["rate"] == pytest.approx(50, rel=0.06)
    assert summary["burstiness"] == pytest.approx(burstiness, rel=0.06)


def test_a_seed_fixes_the_trace_and_lengths_leave_the_times_alone():
    def make(seed, spec):
        return make_trace(Recipe("poisson", 9, requests=20), parse_lengths(spec), seed=seed)

    assert make(1, "lognormal:40") == make(1, "lognormal:40")
    assert make(1, "32").duration_ns == make(1, "lognormal:40").duration_ns
    assert make(1, "32").duration_ns != make(2, "32").duration_ns


def test_a_duration_ends_the_trace():
    assert len(make_trace(Recipe("constant", 10, duration_s=2), FIXED).requests) == 20


def test_a_calls_texts_arrive_together_and_the_rate_counts_requests():
    trace = make_trace(Recipe("constant", 10, requests=7, call_size="3"), FIXED)
    assert [(each.call, each.arrival_ns // MS) for each in trace.requests] == [
        *[("c1", 0)] * 3,
        *[("c2", 300)] * 3,
        ("c3", 600),
    ]
    sizes = "mixed:1=0.8,16=0.2"
    mixed = make_trace(Recipe("poisson", 50, requests=10_000, call_size=sizes), FIXED)
    assert mixed.rate == pytest.approx(50, rel=0.08)


def test_the_ingestion_is_one_call_among_single_queries_and_stays_so_when_imported():
    trace = import_trace("ingestion", contents=FIXED, load=2)
    summary = summarise(trace, None, 256)
    assert (summary["calls"], summary["largest_call"]) == (121, 150)
    assert summary["classes"] == {"ingest": 150, "query": 120}
    assert {each.arrival_ns for each in trace.requests if each.call} == {100 * MS}


def test_lengths_follow_their_distribution():
    lognormal = draws("lognormal:median=40,sigma=1,min=8,max=256")
    assert statistics.median(lognormal) == pytest.approx(40, abs=2)
    assert (min(lognormal), max(lognormal)) == (8, 256)
    mixed = Counter(draws("mixed:8-10=4,160=1"))
    assert set(mixed) == {8, 9, 10, 160}
    assert mixed[160] == pytest.approx(800, rel=0.1)


@pytest.mark.parametrize("spec", ["fixed:32", "mixed:8-24=0.8,160=0.2", "lognormal:40,max=99"])
def test_a_recorded_distribution_can_be_typed_again(spec):
    assert parse_lengths(str(parse_lengths(spec))) == parse_lengths(spec)


@pytest.mark.parametrize(
    "content",
    [
        "tokens,count\n8-16,1200\n64,300\n99,0\n",
        "Min tokens;Max tokens;Requests\n8;16;1.200\n64;64;300\n",
        "8-16,1200\n64,300\n",
        '{"requests": 1500, "histogram": [{"min_tokens": 8, "max_tokens": 16, "requests": 1200},'
        '{"min_tokens": 64, "max_tokens": 64, "requests": 300}]}',
    ],
)
def test_a_histogram_may_be_spelled_in_several_ways(tmp_path, content):
    (tmp_path / "h").write_text(content)
    assert str(parse_lengths(f"histogram:{tmp_path / 'h'}")) == "mixed:8-16=1200,64=300"


@pytest.mark.parametrize(
    "spec", ["fixed:0", "fixed", "mixed:9-8=1", "mixed:8=0", "lognormal:nan", "clip", "skale:2"]
)
def test_a_wrong_rule_is_refused_with_a_remedy(spec):
    with pytest.raises(InputError, match=r"--lengths.*(Write it like|Did you mean)"):
        parse_rule(spec)


@pytest.mark.parametrize(
    ("rule", "lengths"),
    [
        ("keep", [0, 100, 1000, 50]),
        ("clip:256", [4, 100, 256, 50]),
        ("scale:0.1,min=2,max=64", [2, 10, 64, 5]),
        ("fixed:9", [9] * 4),
    ],
)
def test_a_rule_maps_the_lengths_and_is_recorded(log, rule, lengths):
    trace = import_trace(log, contents=parse_rule(rule))
    assert [each.tokens for each in trace.requests] == lengths
    assert trace.origin.get("lengths", "keep").startswith(rule)


def test_a_window_is_cut_before_the_rate_is_set(log):
    trace = import_trace(log, window=Window(start_s=1, duration_s=3), rate=10)
    assert [(each.id, each.arrival_ns) for each in trace.requests] == [("2", 0), ("3", 100 * MS)]
    assert trace.origin == {"window": "start_s=1,duration_s=3", "load": "10", "rate": "10"}
    with pytest.raises(InputError, match=r"lasts 4\.0 s"):
        import_trace(log, window=Window(start_s=5))


def test_stripping_leaves_lengths_and_no_text():
    trace = import_trace("article", window=Window(limit=2), strip_with=Words())
    assert [(each.text, each.tokens) for each in trace.requests] == [(None, 6), (None, 130)]


def test_a_mix_draws_each_class_without_repeats_or_overlong_texts(shared):
    def fits(text):
        return len(text) < 900

    texts = load_texts(shared("data/xquad.en.json"), "question=0.8,passage=0.2", fits)
    trace = make_trace(Recipe("poisson", 20, requests=600), texts)
    passages = [each.text for each in trace.requests if each.class_name == "passage"]
    assert len(set(passages)) == len(passages) == pytest.approx(120, rel=0.2)
    assert all(map(fits, passages))
    assert "xquad" not in str(trace.origin)


def test_the_built_in_traces_are_what_their_script_makes():
    script = runpy.run_path(Path(__file__).parents[2] / "scripts" / "make_traces.py")
    made = {trace.name: trace for trace in script["traces"]()}
    assert made == {name: read_trace(name) for name in builtins("trace")}


def test_the_article_has_eight_bursts_of_eight():
    requests = read_trace("article").requests
    assert [each.arrival_ns for each in requests] == [
        (400 * burst + member) * MS for burst in range(8) for member in range(8)
    ]
    assert [each.text.count("Inspect") for each in requests] == [1, 32, 2, 16] * 16


def test_short_requests_leave_the_long_class_no_pause_for_most_of_sparse_long():
    trace, cost = read_trace("sparse-long"), PositionCost()
    busy_ns = sum(cost.padded_ns(1, each.tokens) for each in trace.requests)
    speed = trace.utilisation * trace.duration_ns / busy_ns
    free_ns = 0
    for each in (each for each in trace.requests if each.class_name == "short"):
        if each.arrival_ns > free_ns:
            break
        free_ns += speed * cost.padded_ns(1, each.tokens)
    assert free_ns > 0.6 * trace.duration_ns
