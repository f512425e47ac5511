"""Running a batch a layer at a time gives the whole graph's vectors, to the bit."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from harness import Batcher
from harness.model import sessions
from harness.model.batches import PackedBatch
from harness.model.engines.registry import open_engine
from harness.model.model import Model, load_manifest
from harness.scheduling.batch import Layout
from harness.tools.pin.init import pin
from tests.model.tiny import SAVED, engine_for, finished

pytestmark = pytest.mark.usefixtures("shared_builds")


@pytest.fixture(
    scope="module",
    params=[{}, {"graph": "packed", "quantize": "int8-per-token"}, {"pooling": "cls"}],
    ids=["float32", "int8", "cls"],
)
def engine(request, miniature):
    return engine_for(replace(load_manifest(miniature), **request.param))


def same(found, expected):
    """The oldest ONNX Runtime rounds a row differently when the rows around it change."""
    rounding = 3e-7 if onnxruntime.__version__.startswith("1.23.") else 0
    return found.shape == expected.shape and np.abs(found - expected).max() <= rounding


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


def test_states_that_pass_through_a_stage_keep_their_memory_alive(engine):
    """On ONNX Runtime 1.23 they come as a view that does not, and the vectors are then wrong."""
    piece = PackedBatch(rows_of(7), engine.model.manifest).whole
    embed, project, *_ = engine._steps
    (states,) = embed.run(piece)
    assert project.run(piece, [states])[0].base is states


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
    assert same(running.vectors(), expected)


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
    assert opened == [f"step-000{number}.onnx" for number in range(8)]


@pytest.mark.parametrize("engine_name", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("name", ["modernbert", "qwen3"])
def test_a_long_text_can_pause_after_each_block_and_lose_its_neighbours(
    name, engine_name, tmp_path
):
    given = {"max_length": 1100}
    manifest = pin(str(SAVED / name), out=tmp_path / "m.toml", given=given).manifest
    engine = open_engine(Model(manifest), 1, engine_name)
    rows = [row % 15 for row in rows_of(1100, 7, 513, 512)]
    expected = engine.encode(rows, Layout.packed())
    np.testing.assert_allclose(engine.encode(rows, Layout.longest()), expected, atol=1e-5, rtol=0)
    running, steps = engine.begin(rows), []
    while running.done < running.layers:
        running.step()
        steps.append(running.done)
    assert same(running.vectors(), expected)
    assert steps == sorted(set(steps))
    assert len(steps) > (1 + 5 + 9) * (running.layers - 1)
    running = engine.begin(rows)
    for _ in range(20):
        running.step()
    running.keep([1, 0])
    assert same(finished(running), expected[[1, 0]])


@pytest.mark.parametrize("policy", ["single", "continuous"])
def test_a_worker_that_is_busy_with_a_long_text_has_not_stalled(policy, tmp_path):
    pinned = pin(str(SAVED / "qwen3"), out=tmp_path / "m.toml", given={"max_length": 8192})
    text = Model(pinned.manifest).tokenizer.text_of_length(8002, 0)
    with Batcher(policy, manifest=pinned.path, batch_timeout_ms=20, prompt_name="none") as batcher:
        assert np.isfinite(batcher.embed_blocking([text])).all()
        assert batcher.stats().restarts == 0
