"""Small random BERT models, in the spellings of several exporters, against their stock graphs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper

from harness.model import sessions
from harness.model.download import sha256_of
from harness.model.manifest import Manifest, PinnedFile
from harness.model.model import Model
from harness.model.packed import cache, writer
from harness.model.packed.cache import NotPackable
from harness.scheduling.batch import Layout
from harness.system.errors import InputError, MachineError
from tests.model.tiny import engine_for

HIDDEN, INNER, WORDS, POSITIONS = 48, 80, 400, 24
ROWS = [np.random.default_rng(n).integers(WORDS, size=n, dtype=np.int32) for n in (5, 20, 1, 5, 9)]


def write_bert(path, heads=4, modern=False, activation="Gelu", epsilon=1e-12, scale=1.0, **given):
    """`modern` is opset 23, with fused operators, weights to transpose and -1 for the heads."""
    nodes, tensors, draw = [], [], np.random.default_rng(0)

    def op(kind, *operands, **attributes):
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                value = np.asarray(operand)
                value = value.astype(np.float32) if value.dtype.kind == "f" else value
                tensors.append(numpy_helper.from_array(value, operand := f"c{len(tensors)}"))
            names.append(operand)
        nodes.append(helper.make_node(kind, names, [f"n{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def dense(x, inputs, outputs):
        weight = draw.normal(size=(inputs, outputs)) / inputs**0.5
        weight = op("Transpose", weight.T) if modern else weight
        return op("Add", draw.normal(size=outputs) / 4, op("MatMul", x, weight))

    def norm(x):
        gamma, beta = draw.uniform(0.5, 1.5, HIDDEN), draw.normal(size=HIDDEN) / 4
        if modern:
            return op("LayerNormalization", x, gamma, beta, epsilon=epsilon)
        centred = op("Sub", x, op("ReduceMean", x, axes=[-1]))
        variance = op("ReduceMean", op("Pow", centred, 2.0), axes=[-1])
        unit = op("Div", centred, op("Sqrt", op("Add", variance, epsilon)))
        return op("Add", op("Mul", unit, gamma), beta)

    def split(x, perm):
        shape = [0, 0, -1 if modern else heads, HIDDEN // heads]
        return op("Transpose", op("Reshape", dense(x, HIDDEN, HIDDEN), shape), perm=perm)

    def activate(x):
        if activation == "tanh":
            return op("Gelu", x, approximate="tanh")
        if modern or activation != "Gelu":
            return op(activation, x)
        return op("Mul", op("Mul", x, op("Add", op("Erf", op("Div", x, 2**0.5)), 1.0)), 0.5)

    inputs = ["input_ids", "attention_mask", *given.get("inputs", ["token_type_ids"])]
    places = "position_ids"
    if places not in inputs:
        places = op("Range", 0, op("Gather", op("Shape", "input_ids"), 1), 1)
    x = op("Gather", draw.normal(size=(WORDS, HIDDEN)), "input_ids")
    x = op("Add", x, op("Gather", draw.normal(size=(POSITIONS, HIDDEN)), places))
    if "token_type_ids" in inputs:
        x = op("Add", x, op("Gather", draw.normal(size=(2, HIDDEN)), "token_type_ids"))
    x = norm(x)
    for _ in range(2):
        if given.get("fused_attention"):
            context = op("Attention", *(split(x, [0, 2, 1, 3]) for _ in "qkv"))
        else:
            key, value, query = (split(x, p) for p in ([0, 2, 3, 1], [0, 2, 1, 3], [0, 2, 1, 3]))
            scores = op("Mul", op("MatMul", query, key), scale * (HIDDEN // heads) ** -0.5)
            context = op("MatMul", op("Softmax", scores, axis=3), value)
        context = op("Reshape", op("Transpose", context, perm=[0, 2, 1, 3]), [0, 0, HIDDEN])
        x = norm(op("Add", dense(context, HIDDEN, HIDDEN), x))
        x = norm(op("Add", dense(activate(dense(x, HIDDEN, INNER)), INNER, HIDDEN), x))
    nodes[-1].output[0] = "last_hidden_state"
    graph = helper.make_graph(
        nodes,
        "bert",
        [helper.make_tensor_value_info(name, TensorProto.INT64, ["b", "t"]) for name in inputs],
        [helper.make_tensor_value_info("last_hidden_state", TensorProto.FLOAT, None)],
        tensors,
    )
    opsets = [helper.make_opsetid("", 23 if modern else 11)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    onnx.save(model, path, save_as_external_data=given.get("external", False), size_threshold=2048)


@pytest.fixture
def make(tmp_path, monkeypatch):
    """A model's manifest, with a cache of its own."""
    monkeypatch.setenv("BATCH_BUDGET_CACHE", str(tmp_path / "cache"))

    def make(settings=None, **spelling):
        path = tmp_path / "model.onnx"
        write_bert(path, **spelling)
        pinned = PinnedFile(file=str(path), sha256=sha256_of(path))
        base = {"name": "small", "max_length": 20, "pooling": "mean", "normalize": True}
        return Manifest(format=1, model=pinned, tokenizer=pinned, **base | (settings or {}))

    return make


def stock_vectors(manifest):
    return engine_for(replace(manifest, graph="stock", quantize=None)).encode(ROWS, Layout.own())


def packed_vectors(manifest, rows=ROWS):
    return engine_for(manifest).encode(rows, Layout.packed())


def prepare_packed(manifest):
    return Model(manifest).packed_graphs() / cache.GRAPH_FILE


@pytest.mark.parametrize(
    ("settings", "spelling"),
    [
        ({}, {}),
        ({}, {"heads": 3, "epsilon": 0.1}),
        ({}, {"modern": True, "heads": 6, "epsilon": 0.1}),
        ({}, {"modern": True, "fused_attention": True}),
        ({}, {"modern": True, "activation": "tanh"}),
        ({}, {"activation": "Relu", "inputs": []}),
        ({}, {"external": True}),
        ({"position_offset": 2}, {"inputs": ["position_ids"]}),
        ({"pooling": "cls"}, {}),
        ({"pooling": "last", "normalize": False}, {}),
    ],
)
def test_sizes_and_operators_come_from_the_model(make, builds, settings, spelling):
    manifest = make(settings, **spelling)
    found = packed_vectors(manifest)
    assert found.dtype == np.float32
    assert np.abs(found - stock_vectors(manifest)).max() <= 1e-5


def test_the_graph_for_other_processors_gives_the_same_vectors(make, builds, monkeypatch):
    manifest = make()
    graphs = set()
    for machine in ("x86_64", "arm64"):
        monkeypatch.setattr(cache.platform, "machine", lambda name=machine: name)
        found = packed_vectors(manifest)
        assert np.abs(found - stock_vectors(manifest)).max() <= 1e-5
        graphs.add(prepare_packed(manifest).read_bytes())
    assert len(graphs) == 2


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_int8_is_near_float32_and_alike_in_any_batch(make, builds, pooling):
    manifest = make({"graph": "packed", "quantize": "int8-per-token", "pooling": pooling})
    encoder = engine_for(manifest)
    together, expected = encoder.encode(ROWS, Layout.packed()), stock_vectors(manifest)
    assert np.array_equal(together, encoder.encode(ROWS, Layout.own()))
    assert (together * expected).sum(axis=1).min() > 0.995
    assert np.abs(together - expected).max() > 1e-4


@pytest.mark.parametrize(
    ("settings", "spelling", "cause"),
    [
        ({}, {"scale": 1.01}, "differ from the stock graph's"),
        ({}, {"scale": float("nan")}, "differ from the stock graph's by nan"),
        ({"graph": "packed", "quantize": "int8-per-token"}, {"scale": -5.0}, "cosine"),
        ({}, {"activation": "Sigmoid"}, "activation is not GELU or ReLU"),
        ({"max_length": POSITIONS + 1}, {}, "lower max_length"),
        ({"output": "pooled"}, {}, "no output pooled"),
    ],
)
def test_a_model_that_only_looks_like_bert_leaves_no_graph(
    make, builds, tmp_path, settings, spelling, cause
):
    with pytest.raises(NotPackable, match=cause):
        prepare_packed(make(settings, **spelling))
    assert [path.name for path in tmp_path.glob("cache/packed/*/*")] == ["lock"]


def test_a_refusal_names_the_manifest_the_cause_and_the_remedy(make):
    with pytest.raises(NotPackable, match=r"small cannot be packed: .*activation.*token-budget"):
        prepare_packed(make(activation="Sigmoid"))


def test_a_graph_that_pools_by_itself_is_refused(make):
    with pytest.raises(NotPackable, match='pooling = "none"'):
        prepare_packed(make({"pooling": "none"}))


def test_the_cache_is_keyed_by_source_and_builder(make, builds, monkeypatch):
    manifest = make()
    first = prepare_packed(manifest)
    assert prepare_packed(replace(manifest, name="renamed", threads=2)) == first
    assert len(builds) == 1
    other_source = prepare_packed(make(heads=3))
    monkeypatch.setattr(cache, "BUILDER_VERSION", cache.BUILDER_VERSION + 1)
    assert len({first, other_source, prepare_packed(make())}) == 3


def test_a_stricter_manifest_gets_its_own_check_and_spoils_no_other(make, builds):
    manifest = make()
    prepare_packed(manifest)
    with pytest.raises(NotPackable, match="tolerance is 0"):
        prepare_packed(replace(manifest, tolerance=0.0))
    prepare_packed(manifest)
    assert len(builds) == 2


@pytest.mark.parametrize(
    "pattern", ["graph.onnx", "step-0001.onnx", "weights.bin", "network.json", "*.seal"]
)
@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_a_damaged_cache_is_built_again(make, builds, pattern, damage):
    manifest = make()
    (victim,) = prepare_packed(manifest).parent.glob(pattern)
    sound = victim.read_bytes()
    victim.unlink()
    if damage != "delete":
        victim.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]) * (damage == "flip"))
    prepare_packed(manifest)
    assert victim.read_bytes() == sound


def test_two_builders_at_once_agree(make, builds):
    manifest = make()
    with ThreadPoolExecutor(2) as pool:
        one, two = pool.map(lambda _: packed_vectors(manifest), range(2))
    assert np.array_equal(one, two)


def test_a_cache_that_cannot_be_written_is_the_machines_fault(make, builds, tmp_path):
    manifest = make()
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(MachineError, match="BATCH_BUDGET_CACHE"):
        prepare_packed(manifest)


def test_an_id_beyond_the_vocabulary_blames_the_tokenizer(make, builds):
    with pytest.raises(InputError, match="tokenizer is the model's own"):
        packed_vectors(make(), [np.array([WORDS], np.int32)])


@pytest.mark.parametrize("settings", [{}, {"graph": "packed", "quantize": "int8-per-token"}])
def test_the_packed_graph_loads_and_runs_without_a_warning(
    make, builds, monkeypatch, capfd, settings
):
    manifest = make(settings)
    prepare_packed(manifest)
    monkeypatch.setattr(sessions, "_FATAL_ONLY", 2)  # Warnings too.
    capfd.readouterr()
    encoder = engine_for(manifest)
    for rows in (ROWS, ROWS[:1]):
        encoder.encode(rows, Layout.packed())
    assert capfd.readouterr().err == ""


def test_a_graph_of_ours_that_does_not_load_is_not_blamed_on_the_model(make, builds, monkeypatch):
    monkeypatch.setattr(writer, "_OPSET", 999)
    with pytest.raises(MachineError, match=r"that batch-budget built.*not at fault"):
        prepare_packed(make())


def test_running_the_packed_graph_needs_no_onnx_package():
    code = "import sys, harness.model.engines.onnxruntime; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
