"""The OpenVINO engines on tiny models, against sentence-transformers and ONNX Runtime."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

if not find_spec("openvino"):  # `importorskip` would import it with its usage report.
    pytest.skip("needs the openvino extra", allow_module_level=True)

import harness
from harness.measuring.metrics.equality import cosines
from harness.model import batches
from harness.model.download import sha256_of
from harness.model.engines.openvino import engine, graphs, layers
from harness.model.engines.openvino.engine import OpenVino, OpenVinoBfloat16
from harness.model.manifest import Manifest, PinnedFile
from harness.model.model import Model, load_manifest
from harness.scheduling.batch import Layout
from harness.system.errors import InputError, MachineError
from harness.tools.pin.init import pin
from tests.model.test_packed_bert import ROWS, write_bert
from tests.model.tiny import SAVED, engine_for, expected_of, golden, in_steps, write_model

QUICK = ("bert", "modernbert", "mpnet", "qwen3")
"""Between them, they have every kind of position and attention."""
each_model = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK))
        for name in sorted(path.name for path in SAVED.iterdir())
    ],
)
needs_bfloat16 = pytest.mark.skipif(not graphs.has_bfloat16(), reason="this CPU has no bfloat16")
PACKED = Layout.packed()
REAL = ["minilm", "e5", "mpnet", "granite", "distilbert", "distilroberta", "roberta"]
LEAST_COSINE = {"roberta": 0.9997, "distilroberta": 0.9998}
"""These magnify rounding on one text. PyTorch's own bfloat16 gives roberta-base 0.99983, and the
emulation on a CPU with AVX2 alone 0.99977."""


@pytest.fixture
def saved(builds, tmp_path):
    def model_of(folder, **changes):
        pinned = pin(str(SAVED / folder), out=tmp_path / "m.toml", given={"overlong": "truncate"})
        return Model(replace(load_manifest(pinned.path), **changes))

    return model_of


def rows_of(model, texts, prompt_name=None):
    return [tokens.ids for tokens in model.tokenizer.encode(texts, prompt_name)]


def in_every_way(running, rows, expected):
    """Pairs of what the engine gives and what it should."""
    widest = Layout.fixed(running.model.manifest.max_length)
    for layout in (Layout.own(), Layout.longest(), widest, PACKED):
        yield running.encode(rows, layout), expected
    yield running.encode([rows[1]] * 3, PACKED), expected[[1] * 3]
    # After each layer the batch is turned round and loses a member, and another overtakes it.
    paused, left = running.begin(rows), np.arange(len(rows))
    for _ in range(running.layers):
        paused.step()
        places = list(range(len(left)))[::-1][: max(len(left) - 1, 2)]
        paused.keep(places)
        left = left[places]
        yield running.encode(rows[:1], PACKED), expected[:1]
    yield paused.vectors(), expected[left]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=0)


@each_model
def test_every_layout_gives_the_vectors_of_sentence_transformers(name, saved, monkeypatch, capfd):
    running, (texts, by_prompt) = OpenVino(saved(name), 1), expected_of(name)
    for prompt_name, expected in by_prompt.items():
        rows = rows_of(running.model, texts, prompt_name)
        for pair in in_every_way(running, rows, expected):
            assert_close(*pair)
    assert np.array_equal(in_steps(running, rows), running.encode(rows, PACKED))

    # As for long texts and large batches.
    rows, expected = rows[:4], expected[:4]
    monkeypatch.setattr(batches, "LONG_TOKENS", 5)
    monkeypatch.setattr(batches, "BLOCK_TOKENS", 7)
    monkeypatch.setattr(layers, "_MOST_ROWS", 24)
    for layout in (Layout.longest(), PACKED):
        assert_close(running.encode(rows, layout), expected)
    assert capfd.readouterr().err == ""


@needs_bfloat16
@each_model
def test_bfloat16_is_near_float32_and_within_its_tolerance(name, saved):
    running = OpenVinoBfloat16(saved(name, normalize=True), 1)
    rows = rows_of(running.model, expected_of(name)[0])
    exact = OpenVino(running.model, 1).encode(rows, PACKED)
    # Random weights, 16 wide, magnify rounding far more than a trained model does.
    for found, expected in in_every_way(running, rows, exact):
        assert cosines(found, expected).min() > 0.99
    together = running.encode(rows, PACKED)
    assert np.abs(together - exact).max() > 1e-4
    assert np.abs(together - running.encode(rows, Layout.own())).max() < running.tolerance


def test_bfloat16_is_refused_on_a_cpu_without_it(saved, monkeypatch):
    if graphs.has_bfloat16():
        monkeypatch.setattr(graphs, "has_bfloat16", lambda: False)
    refusing = OpenVinoBfloat16(saved("bert"), 1)
    for start in (refusing.prepare, refusing.load):
        with pytest.raises(MachineError, match=r"needs a CPU with bfloat16.*Use engine openvino,"):
            start(PACKED)


def test_an_onnx_export_gives_the_vectors_of_its_stock_graph(builds, tmp_path):
    write_bert(path := tmp_path / "model.onnx")
    pinned = PinnedFile(file=str(path), sha256=sha256_of(path))
    settings = {"max_length": 20, "pooling": "mean", "normalize": True}
    manifest = Manifest(format=1, model=pinned, tokenizer=pinned, **settings)
    expected = engine_for(manifest).encode(ROWS, Layout.own())
    for pair in in_every_way(OpenVino(Model(manifest), 1), ROWS, expected):
        assert_close(*pair)


def test_a_workers_copy_serves_several_threads_and_works_on_theirs(saved):
    running, (texts, by_prompt) = OpenVino(saved("roberta"), 1), expected_of("roberta")
    running.prepare(PACKED)
    copy, rows = pickle.loads(pickle.dumps(running)), rows_of(running.model, texts)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda row: copy.encode([row], PACKED)[0], rows * 4))
    assert_close(found, np.tile(by_prompt[None], (4, 1)))

    # A worker's time is read from its thread's clock.
    own, whole = time.thread_time(), time.process_time()
    copy.encode(rows * 30, Layout.longest())
    assert time.thread_time() - own > 0.8 * (time.process_time() - whole)


def test_a_damaged_cache_is_written_again(saved, tmp_path):
    model, (texts, by_prompt) = saved("bert"), expected_of("bert")
    OpenVino(model, 1).prepare(PACKED)
    (file,) = tmp_path.glob("cache/packed/*/weights.bin")
    file.write_bytes(bytes(2000) + file.read_bytes()[2000:])
    later = OpenVino(Model(model.manifest), 1)
    assert_close(later.encode(rows_of(model, texts), PACKED), by_prompt[None])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"graph": "packed", "quantize": "int8-per-token"}, "it asks for int8.*onnxruntime"),
        ({"max_length": 5000}, "lower max_length"),
    ],
)
def test_a_manifest_that_it_cannot_honour_is_refused(saved, changes, cause):
    with pytest.raises(InputError, match=cause):
        OpenVino(saved("bert", **changes), 1).prepare(Layout.longest())


def test_a_graph_that_is_int8_or_no_bert_is_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"openvino cannot run.*already quantised.*onnxruntime"):
        OpenVino(Model(load_manifest("minilm-int8")), 1).prepare(Layout.longest())
    monkeypatch.setenv("BATCH_BUDGET_CACHE", str(tmp_path / "cache"))
    given = {"pooling": "mean", "normalize": True}
    pinned = pin(str(write_model(tmp_path / "other")), out=tmp_path / "m.toml", given=given)
    with pytest.raises(InputError, match=r"openvino cannot run.*architecture is unknown"):
        OpenVino(Model(load_manifest(pinned.path)), 1).prepare(Layout.longest())


def test_a_token_or_a_width_beyond_the_model_is_refused(saved):
    running = OpenVino(saved("bert"), 1)
    for row, layout in (([1, 9999], PACKED), ([1, 2], Layout.fixed(5000))):
        with pytest.raises(InputError, match="Check that the tokenizer is the model's own"):
            running.encode([np.array(row, np.int32)], layout)


def test_a_missing_extra_is_named(saved, monkeypatch):
    monkeypatch.setattr(engine, "find_spec", lambda name: None)
    with pytest.raises(MachineError, match=r"pip install '\.\[openvino\]'"):
        OpenVino(saved("bert"), 1)


def test_no_usage_report_is_sent(saved, tmp_path):
    """A stand-in hides the real reporter, and prints what it is asked to send."""
    stand_in = tmp_path / "path/openvino_telemetry"
    stand_in.mkdir(parents=True)
    (stand_in / "backend.py").write_text("backend_ga4 = None")
    (stand_in / "__init__.py").write_text(
        "from unittest.mock import Mock\n"
        "Telemetry = Mock()\n"
        "Telemetry().send_event = lambda *args, **options: print('sent')\n"
    )

    def sent(code, given=b""):
        env = os.environ | {"PYTHONPATH": str(stand_in.parent)}
        command = [sys.executable, "-c", code]
        return subprocess.run(command, input=given, env=env, capture_output=True, check=True).stdout

    assert b"sent" in sent("import openvino")
    work = pickle.dumps((OpenVino(saved("bert"), 1), [np.array([2, 3], np.int32)], PACKED))
    code = "import pickle, sys; e, *args = pickle.load(sys.stdin.buffer); print(len(e.run(*args)))"
    assert sent(code, work) == b"1\n"


@pytest.mark.parametrize("name", ["modernbert", "qwen3"])
@pytest.mark.parametrize("length", [769, pytest.param(8192, marks=pytest.mark.slow)])
def test_a_long_text_agrees_with_onnx_runtime_in_blocks(name, length, saved, tmp_path, monkeypatch):
    """The text of one token goes first, where it could leave OpenVINO with a wrong kernel."""
    largest, run = 0, graphs.Graph.run
    folder = shutil.copytree(SAVED / name, tmp_path / "long")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": length}))

    def counting(graph, inputs, outputs):
        nonlocal largest
        if inputs[0].ndim == 4:
            largest = max(largest, inputs[0].shape[1] * inputs[1].shape[1])
        run(graph, inputs, outputs)

    monkeypatch.setattr(graphs.Graph, "run", counting)
    model, draw = saved(folder, max_length=length), np.random.default_rng(0).integers
    rows = [draw(16, size=size, dtype=np.int32) for size in (length, 7, 513, 1)]
    expected = engine_for(model.manifest).encode(rows, PACKED)
    assert_close(OpenVino(model, 1).encode(rows, PACKED), expected)
    assert 0 < largest <= length * 256  # Scores for each head in one call.


def real(name):
    reference = golden(name)
    changes = {"prefix": reference["prefix"], "overlong": "truncate", "normalize": True}
    model = Model(replace(load_manifest(reference["model"]), **changes))
    expected = np.array([case["vector"] for case in reference["cases"]], np.float32)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    return model, rows_of(model, [case["text"] for case in reference["cases"]]), expected


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_a_real_model_matches_sentence_transformers(name):
    model, rows, expected = real(name)
    running = OpenVino(model, 1)
    short = [place for place, row in enumerate(rows) if len(row) < 100]
    padded = running.encode([rows[place] for place in short], Layout.longest())
    errors = [padded - expected[short], in_steps(running, rows) - expected]
    print(f"{name}: largest difference {np.abs(np.concatenate(errors)).max():.1e}")
    assert_close(np.concatenate(errors), 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("kind", [pytest.param("real", marks=needs_bfloat16), "emulated"])
def test_a_real_model_in_bfloat16_keeps_its_cosine(name, kind, monkeypatch):
    model, rows, expected = real(name)
    running = OpenVinoBfloat16(model, 1)
    if kind == "emulated":
        emulate_bfloat16(monkeypatch)
        running, tolerance = OpenVino(model, 1), running.tolerance
    else:
        tolerance = running.tolerance
    together = running.encode(rows, PACKED)
    cosine = cosines(together, expected).min()
    apart = np.abs(together - running.encode(rows, Layout.own())).max()
    off = np.abs(together - expected).max()
    print(f"{name}, {kind}: cosine {cosine:.6f}, from float32 {off:.1e}, from alone {apart:.1e}")
    assert off > 1e-4
    # Rounding is relative, and one of RoBERTa's components is twenty times the typical size.
    np.testing.assert_allclose(together, expected, rtol=0.02, atol=tolerance)
    assert cosine > LEAST_COSINE.get(name, 0.9999)
    assert apart < tolerance
    assert np.abs(together[0] - together[1]).max() > 5 * tolerance  # A swap would be caught.


def emulate_bfloat16(monkeypatch):
    """Float32 graphs that round to 8 bits whatever enters or leaves a dense layer, and whatever
    enters attention's products. It estimates accuracy, and says nothing of speed.
    """
    op, product, dense = graphs.op, graphs._product, graphs._dense

    def rounded(node):
        size = op.maximum(op.abs(node), np.float32(1e-30))
        exponent = op.floor(op.divide(op.log(size), np.log(np.float32(2))))
        step = op.power(np.float32(2), op.subtract(exponent, np.float32(7)))
        return op.multiply(op.round(op.divide(node, step)), step)

    def rounding_product(left, right, transposed=True):
        return product(rounded(left), rounded(right), transposed)

    monkeypatch.setattr(graphs, "_product", rounding_product)
    monkeypatch.setattr(graphs, "_dense", lambda *args: rounded(dense(*args)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "fault"),
    [
        ("continuous", None),
        ("continuous", "wrong-resume"),
        ("longest", "no-mask"),
        ("longest", "swap"),
        ("packed", "truncate"),
    ],
)
def test_the_tolerance_of_bfloat16_lets_no_fault_through(policy, fault, tmp_path):
    """On a CPU without it, float32 is held to that tolerance."""
    manifest, engine = load_manifest("minilm"), "openvino-bf16"
    if not graphs.has_bfloat16():
        loose = replace(manifest, tolerance=OpenVinoBfloat16(Model(manifest), 1).tolerance)
        manifest, engine = loose, "openvino"
    stated = {key: value for key, value in msgspec.to_builtins(manifest).items() if value}
    (path := tmp_path / "m.toml").write_bytes(msgspec.toml.encode(stated))
    found = harness.verify(manifest=path, engine=engine, policy=policy, inject=fault)
    assert found.failed == bool(fault)
