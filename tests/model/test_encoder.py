import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from harness.measuring.workers.messages import WorkerSetup
from harness.measuring.workers.process import Worker
from harness.model.batches import pad
from harness.model.download import fetch
from harness.model.engines.registry import open_engine
from harness.model.model import Model, load_manifest
from harness.model.sessions import PaddedSession, open_session
from harness.model.tokenizer import Tokenizer
from harness.scheduling.batch import Layout
from harness.system.errors import InputError
from harness.tools.pin.init import pin
from tests.model.tiny import engine_for, expected_states, golden, rows_of, write_graph, write_model

MINILM = load_manifest("minilm")
TRUNCATING = replace(MINILM, overlong="truncate")
OWN, LONGEST = Layout.own(), Layout.longest()
ROWS = [np.array(ids, np.int32) for ids in ([2, 4, 0, 5, 3], [2, 3], [2, 6, 7, 8, 9, 10, 3])]


@pytest.fixture(scope="module")
def encoder():
    return engine_for(MINILM)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(TRUNCATING)


@pytest.fixture
def tiny(tmp_path):
    def make(**options):
        folder = write_model(tmp_path / "tiny", **options)
        return pin(str(folder), out=tmp_path / "tiny.toml", given={"normalize": False}).manifest

    return make


def unmasked(engine, rows, layout):
    worker = Worker(WorkerSetup(engine, [], inject="no-mask"), lambda: False)
    vectors, _ = worker.whole([row.tobytes() for row in rows], layout)
    return np.array([np.frombuffer(vector, np.float32) for vector in vectors])


def assert_matches(cases, encoder, tokenizer, layout):
    texts = [case["text"] for case in cases]
    vectors = encoder.encode(rows_of(tokenizer, texts), layout)
    assert [tokenizer.count(text) for text in texts] == [case["tokens"] for case in cases]
    assert vectors.dtype == np.float32
    assert np.abs(vectors - [case["vector"] for case in cases]).max() < 1e-5


@pytest.mark.parametrize("layout", [OWN, LONGEST, Layout.fixed(300)], ids=lambda it: it.kind)
def test_vectors_match_sentence_transformers(encoder, tokenizer, layout):
    assert_matches(golden("minilm")["cases"], encoder, tokenizer, layout)


def test_vectors_match_reference_vectors_from_another_script(encoder, tokenizer, shared):
    cases = json.loads(shared("golden/minilm.json").read_text())["cases"]
    assert_matches(cases, encoder, tokenizer, OWN)


@pytest.mark.parametrize("lengths", [[9], [9, 9, 9], [2, 2]], ids=str)
@pytest.mark.parametrize("layout", [LONGEST, Layout.fixed(16)], ids=lambda it: it.kind)
def test_batches_of_one_and_of_equal_lengths_are_right(encoder, tokenizer, lengths, layout):
    rows = rows_of(tokenizer, [tokenizer.text_of_length(n, i) for i, n in enumerate(lengths)])
    assert np.abs(encoder.encode(rows, layout) - encoder.encode(rows, OWN)).max() < 1e-5


@settings(max_examples=15)
@given(st.lists(st.text("ab é泵[PAD].\n", max_size=20), min_size=1, max_size=4))
def test_a_vector_does_not_depend_on_its_neighbours(encoder, tokenizer, texts):
    rows = rows_of(tokenizer, texts)
    assert np.abs(encoder.encode(rows, LONGEST) - encoder.encode(rows, OWN)).max() < 1e-5


def test_without_a_mask_padded_members_go_wrong(encoder, tokenizer):
    rows = rows_of(tokenizer, ["a pump", "the valve closes when the tank is full"])
    errors = np.abs(unmasked(encoder, rows, LONGEST) - encoder.encode(rows, OWN))
    assert errors[0].max() > 0.01
    assert errors[1].max() < 1e-5


def test_dynamic_int8_depends_on_neighbours_beyond_its_tolerance(tokenizer):
    manifest = load_manifest("minilm-int8")
    encoder = engine_for(manifest)
    rows = rows_of(tokenizer, [tokenizer.text_of_length(n, n) for n in (5, 20, 40)])
    difference = np.abs(encoder.encode(rows, LONGEST) - encoder.encode(rows, OWN)).max()
    assert difference > 100 * manifest.tolerance


def test_synthetic_texts_have_clearly_different_vectors(encoder, tokenizer):
    rows = rows_of(tokenizer, [tokenizer.text_of_length(100, salt) for salt in range(8)])
    vectors = encoder.encode(rows, OWN)
    assert np.triu(vectors @ vectors.T, 1).max() < 0.8


@pytest.mark.parametrize("int32", [False, True])
@pytest.mark.parametrize(
    "inputs", [(), ("token_type_ids",), ("position_ids",), ("position_ids", "token_type_ids")]
)
def test_the_graph_gets_the_inputs_that_it_asks_for(tiny, inputs, int32):
    manifest = replace(tiny(extra_inputs=inputs, int32=int32), position_offset=2, pad_id=1)
    expected = [expected_states(row, inputs, offset=2).mean(axis=0) for row in ROWS]
    np.testing.assert_allclose(engine_for(manifest).encode(ROWS, LONGEST), expected, atol=1e-5)


@pytest.mark.parametrize(("pooling", "position"), [("cls", 0), ("last", -1)])
def test_token_pooling_takes_a_real_token_and_never_padding(tiny, pooling, position):
    manifest = replace(tiny(output="hidden"), pooling=pooling, normalize=True)
    expected = np.array([expected_states(row)[position] for row in ROWS])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    vectors = engine_for(manifest).encode(ROWS, Layout.fixed(12))
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


def test_rows_are_padded_with_the_manifests_id_to_the_layouts_width(tiny):
    encoder = engine_for(replace(tiny(), pad_id=1))
    (vector,) = unmasked(encoder, [ROWS[1]], Layout.fixed(4))
    np.testing.assert_allclose(vector, expected_states([2, 3, 1, 1]).mean(axis=0), atol=1e-5)
    ids, mask = pad([ROWS[1]], 4, encoder.model.manifest)
    assert (ids.tolist(), mask.tolist()) == ([[2, 3, 1, 1]], [[True, True, False, False]])


def test_a_graph_may_do_its_own_pooling(tiny):
    manifest = tiny(output="sentence_embedding")
    expected = [expected_states(row).sum(axis=0) / (len(row) + 1) for row in ROWS]
    assert manifest.pooling == "none"
    np.testing.assert_allclose(engine_for(manifest).encode(ROWS, LONGEST), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "width", "message"),
    [
        ({"output": "last_hidden"}, 8, "Did you mean last_hidden_state"),
        ({"pooling": "none"}, 8, "does not fit output"),
        ({}, 40, "failed on a batch of 3 × 40 tokens"),
    ],
)
def test_a_manifest_that_does_not_fit_its_graph_is_explained(tiny, change, width, message):
    manifest = replace(tiny(extra_inputs=["position_ids"]), **change)
    with pytest.raises(InputError, match=message):
        engine_for(manifest).encode(ROWS, Layout.fixed(width))


def test_a_graph_that_cannot_be_loaded_or_fed_is_explained(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_text("not a graph")
    with pytest.raises(InputError, match=r"cannot load .*model\.onnx"):
        PaddedSession(path, MINILM, 1)
    write_graph(path, extra_inputs=["task_id"])
    with pytest.raises(InputError, match="takes task_id"):
        PaddedSession(path, MINILM, 1)


def test_sessions_have_the_published_settings_unless_told_otherwise(tiny):
    path = fetch(tiny()).model
    options = open_session(path, MINILM, engine_for(MINILM).threads).get_session_options()
    assert (options.intra_op_num_threads, options.inter_op_num_threads) == (1, 1)
    assert options.execution_mode.name == "ORT_SEQUENTIAL"
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert open_session(path, MINILM, 2).get_session_options().intra_op_num_threads == 2


def test_the_layout_or_the_manifest_chooses_the_packed_graph():
    assert Model(MINILM).layout(LONGEST) == LONGEST
    assert Model(MINILM).layout(Layout.packed()) == Layout.packed()
    assert Model(replace(MINILM, graph="packed")).layout(OWN) == Layout.packed()


def test_telemetry_is_off_before_onnx_runtime_loads(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    script = """
import os, sys
def watch(event, args):
    if event == "import" and args[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))
        sys.exit()
sys.addaudithook(watch)
import harness.model.engines.onnxruntime
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


def test_a_worker_imports_only_what_the_model_needs(encoder):
    script = """
import pickle, sys
heavy = {"numpy", "onnxruntime", "onnx", "tokenizers", "huggingface_hub"}
report = lambda: print(*sorted(heavy & set(sys.modules)))
from harness.measuring.workers.process import Layout
report()
pickle.load(sys.stdin.buffer).load(Layout.own())
report()
"""
    engine = open_engine(Model(load_manifest("minilm")))
    assert engine.model.files  # The command fetches them, before it starts a worker.
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(engine))
    assert printed.decode().splitlines() == ["numpy", "numpy onnxruntime"]
