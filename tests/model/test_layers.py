"""Running a batch a layer at a time gives the whole graph's vectors, to the bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from harness.core.batch import Layout
from harness.model import sessions
from harness.model.load import load_manifest
from tests.model.tiny import engine_for

pytestmark = pytest.mark.usefixtures("shared_builds")


@pytest.fixture(
    scope="module",
    params=[{}, {"graph": "packed", "quantize": "int8-per-token"}, {"pooling": "cls"}],
    ids=["float32", "int8", "cls"],
)
def engine(request, miniature):
    return engine_for(replace(load_manifest(miniature), **request.param))


def rows_of(*lengths):
    draw = np.random.default_rng(lengths).integers
    return [draw(30_000, size=length, dtype=np.int32) for length in lengths]


def test_passes_that_take_turns_do_not_disturb_each_other(engine):
    batches = [rows_of(15), rows_of(40, 7, 7, 2), rows_of(9, 9)]
    passes = [engine.begin(rows) for rows in batches]
    for done in range(6):
        for each in passes:
            assert (each.done, each.layers) == (done, 6)
            each.step()
    for each, rows in zip(passes, batches, strict=True):
        assert np.array_equal(each.vectors(), engine.encode(rows, Layout.packed()))


@settings(max_examples=12)
@given(st.data())
def test_rows_can_be_dropped_and_reordered_between_any_layers(engine, data):
    rows = rows_of(20, 3, 9, 9, 2, 17)
    running, expected = engine.begin(rows), engine.encode(rows, Layout.packed())
    while True:
        order = data.draw(st.permutations(range(len(expected))))
        places = order[: max(1, len(order) - data.draw(st.integers(0, 1)))]
        running.keep(places)
        expected = expected[places]
        if running.done == running.layers:
            break
        running.step()
    assert np.array_equal(running.vectors(), expected)


def test_a_pass_gives_no_vectors_early_and_takes_no_step_too_many(engine):
    running = engine.begin(rows_of(4))
    for _ in range(running.layers):
        with pytest.raises(ValueError, match="layers left"):
            running.vectors()
        running.step()
    with pytest.raises(ValueError, match="no layer left"):
        running.step()


def test_steps_never_load_the_whole_graph_and_counting_them_loads_nothing(monkeypatch, miniature):
    opened, open_session = [], sessions.open_session

    def record(path, *args, **options):
        opened.append(path.name)
        return open_session(path, *args, **options)

    monkeypatch.setattr(sessions, "open_session", record)
    engine = engine_for(load_manifest(miniature))
    assert (engine.layers, opened) == (6, [])
    engine.load(Layout.packed(), in_layers=True)
    assert opened == [f"step-000{number}.onnx" for number in range(6)]
