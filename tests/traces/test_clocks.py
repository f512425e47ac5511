import json

import pytest

from harness.system.errors import InputError, InputWarning
from harness.tools.logs.reading import read_trace
from harness.traces.options import LogOptions

pytestmark = pytest.mark.filterwarnings("error::harness.system.errors.InputWarning")
EPOCH_S = 1_772_532_000
STARTS = [EPOCH_S + 0.125, EPOCH_S + 0.25, EPOCH_S + 2.5]
ENDS = [EPOCH_S + 1.5, EPOCH_S + 3.5, EPOCH_S + 4.5]
SECONDS = [f"2026-03-03T10:00:0{n}Z" for n in (0, 0, 2)]
RIGHT_MS = [0, 125, 2375]


@pytest.fixture
def times_ms(tmp_path):
    def read(columns, **flags):
        rows = (dict(zip(columns, r, strict=True)) for r in zip(*columns.values(), strict=True))
        (tmp_path / "log").write_text("\n".join(map(json.dumps, rows)))
        trace = read_trace(tmp_path / "log", LogOptions(**flags), times_alone=True)
        return [time_ns / 1e6 for time_ns in trace.arrival_ns]

    return read


@pytest.mark.parametrize(
    "columns",
    [
        {"time": SECONDS, "ts": STARTS},
        {"timestamp": ENDS, "created_at": STARTS},
        {"time": STARTS, "@timestamp": ENDS, "timestamp": ENDS},
        {"start_time": ENDS, "received_at": STARTS},
        {"time": ENDS, "start": STARTS, "latency_ms": [1, 2, 3]},
        {"time": STARTS, "start": [5, 80, 200]},
        {"time": STARTS, "end_time": ENDS, "latency_ms": [1375, 3250, 2000]},
        {"timestamp": STARTS, "httpRequest.latency": ["1s"] * 3},
    ],
)
def test_the_best_clock_wins_and_a_start_brings_no_advice(times_ms, columns):
    assert times_ms(columns) == RIGHT_MS


def test_a_named_start_brings_no_advice(times_ms):
    assert times_ms({"call_began": STARTS, "took": [1] * 3}, time_column="call_began") == RIGHT_MS


def test_a_duration_is_taken_from_the_later_clock(times_ms):
    columns = {"ts": STARTS, "time": ENDS, "took_ms": [1375, 3250, 2000]}
    assert times_ms(columns, duration_column="took_ms") == RIGHT_MS


def test_times_out_of_the_order_of_writing_are_starts(times_ms):
    ends = [EPOCH_S + n + 0.5 for n in range(20)]
    took = [3 * (n % 3 == 0) for n in range(20)]
    starts = [end - seconds for end, seconds in zip(ends, took, strict=True)]
    assert len(times_ms({"time": starts, "took_s": took})) == 20
    with pytest.warns(InputWarning, match="--duration-column took_s"):
        times_ms({"time": ends, "took_s": took})


def test_clocks_of_different_events_are_asked_about(times_ms):
    with pytest.raises(InputError, match=r"may mean the same.*--time-column"):
        times_ms({"timestamp": STARTS, "created_at": [at - 86_400 for at in STARTS]})
