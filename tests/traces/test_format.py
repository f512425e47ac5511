"""The core's reader of traces agrees with the reader of logs, wherever it answers at all."""

from hypothesis import given
from hypothesis import strategies as st

from harness.scheduling.request import Arrival
from harness.system.errors import InputError
from harness.system.places import builtins
from harness.tools.logs.reading import read_trace
from harness.traces.trace import Trace, _as_written, open_trace, write_trace

names = st.sampled_from(["a", "b", "A", " a", "a.", "7", "é", "-", ""]) | st.text(
    "abc1", min_size=3
)
times = st.integers(0, 10**7) | st.integers(0, 10**18)
arrivals = st.builds(
    Arrival,
    id=names,
    arrival_ns=times,
    text=st.none() | st.text(max_size=5),
    tokens=st.none() | st.integers(0, 300),
    class_name=st.none() | names,
    deadline_ns=st.none() | times,
    cancel_ns=st.none() | times,
    call=st.none() | names,
)


def outcome(read, path):
    try:
        return read(path)
    except InputError as error:
        return str(error)


@given(st.lists(arrivals, min_size=1, max_size=3), st.none() | st.just(0.5))
def test_both_readers_give_the_same_trace_or_the_same_error(tmp_path_factory, requests, share):
    path = tmp_path_factory.mktemp("trace") / "t.jsonl"
    write_trace(Trace("t", tuple(requests), {"made": "here"}, share), path)
    assert outcome(open_trace, path) == outcome(read_trace, path)


def test_a_built_in_trace_needs_no_reader_of_logs():
    for path in builtins("trace").values():
        assert _as_written(path) == read_trace(path)
