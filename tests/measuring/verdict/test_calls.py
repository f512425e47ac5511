import csv
import math

import pytest
from msgspec.structs import replace

from harness.measuring.metrics.objective import Objective, latency_limits
from harness.measuring.records.store import read_result, write_record
from harness.measuring.verdict.summary import summarise
from harness.measuring.verdict.warnings import caveats
from harness.scheduling.limits import read_limits
from harness.scheduling.request import Outcome
from harness.system.errors import InputError
from tests.support import MS, SAMPLES, result

AT_ONCE = [(0, 10), (0, 10), (0, 200), (100, 10)]
"""One by one, they end after 2, 4, 25 and 2 ms."""


def with_a_call(specs=("single",), **plan):
    made = result(list(specs), AT_ONCE, **plan)
    made.scenarios = [replace(made.scenarios[0], calls={"=c": [0, 1, 2]})]
    return made


def test_a_call_ends_when_its_last_text_does_whatever_that_texts_class():
    metrics = summarise(with_a_call()).contenders[0].runs[0].metrics
    assert (metrics.latency_ms.n, metrics.call_latency_ms.n) == (4, 2)
    assert (metrics.call_latency_ms.p50, metrics.call_latency_ms.max) == (2, 25)
    assert Objective.parse("short:max").of(metrics) == 4
    assert Objective.parse("short:call_max").of(metrics) == 25


@pytest.mark.parametrize(("outcome", "ms"), [(Outcome.FAILED, math.inf), (Outcome.CANCELLED, 4)])
def test_a_lost_text_loses_its_call_and_a_cancelled_one_does_not(outcome, ms):
    made = with_a_call()
    made.trials[0].outcome[2] = outcome
    assert summarise(made).contenders[0].runs[0].metrics.call_latency_ms.max == ms


def test_a_limit_on_calls_fails_where_the_same_limit_on_texts_holds():
    for limits, decision in (("short:max=10", "keep"), ("short:call_max=10", "none_passes")):
        assert summarise(with_a_call(limits=read_limits(limits))).answer.decision == decision


def test_a_limit_with_no_class_is_on_all_requests_inline_and_in_a_file(tmp_path):
    path = tmp_path / "limits.toml"
    path.write_text("max_ms = 20\n[classes.short]\ncall_p99_ms = 90\n")
    limits = read_limits("max=20ms, short:call_p99=90")
    assert read_limits(path) == limits
    assert latency_limits(limits) == {Objective("max"): 20, Objective("call_p99", "short"): 90}
    (failed,) = summarise(with_a_call(limits=limits)).contenders[0].failures
    assert (failed.name, failed.finding) == ("max", "the max is 25.0 ms, over the limit of 20 ms")
    path.write_text("p96_ms = 20\n")
    with pytest.raises(InputError, match="line 1"):
        read_limits(path)


def test_a_warning_says_when_texts_and_calls_rank_policies_differently():
    made = with_a_call(("single", "longest"), objective="short:p95")
    for trial in made.trials[3:]:
        trial.end_ns = [10 * MS, 10 * MS, 10 * MS, 102 * MS]
    told = str(caveats(summarise(made)))
    assert "single has the lower short p95 (4.0 ms against 10.0)" in told
    assert "longest the lower short call_p95 (10.0 ms against 25.0)" in told
    made.scenarios = [replace(made.scenarios[0], calls={})]
    assert "rank" not in str(caveats(summarise(made)))


def test_the_export_names_each_requests_call(cli, tmp_path):
    write_record(tmp_path / "r", with_a_call())
    cli("report", tmp_path / "r", "--out", tmp_path / "r.csv")
    with (tmp_path / "r.csv").open() as file:
        assert [row["call"] for row in csv.DictReader(file)][:4] == ["'=c"] * 3 + [""]


def test_an_older_result_does_not_pass_its_texts_off_as_calls():
    old = summarise(read_result(SAMPLES / "result-1-run.json"))
    assert old.contenders[0].runs[0].metrics.call_latency_ms is None
