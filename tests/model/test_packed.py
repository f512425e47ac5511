"""The packed graph of the real model."""

import json
import platform
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from msgspec.structs import replace

from harness.measuring.metrics.equality import cosines
from harness.model.architectures.network import UnknownArchitecture
from harness.model.download import sha256_of
from harness.model.model import Model, load_manifest
from harness.model.onnx_file import read_bert
from harness.model.packed.cache import NotPackable
from harness.model.packed.int8 import TEXTS_FILE, quantize_weight
from harness.model.tokenizer import Tokenizer
from harness.scheduling.batch import Layout
from harness.system.places import builtins
from harness.traces.corpus import read_retrieval
from tests.conftest import ROOT
from tests.model.tiny import engine_for, in_steps, write_graph

PACKED = Layout.packed()


@pytest.fixture(scope="module")
def minilm():
    return engine_for(load_manifest("minilm"))


@pytest.fixture(scope="module", params=["minilm-int8-stable", "minilm-int8-fast"])
def stable(request):
    return engine_for(load_manifest(request.param))


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(load_manifest("minilm"))


def rows_of(tokenizer, lengths):
    texts = [tokenizer.text_of_length(length, salt) for salt, length in enumerate(lengths)]
    return [tokens.ids for tokens in tokenizer.encode(texts)]


def in_batches(encoder, rows, size=8):
    starts = range(0, len(rows), size)
    return np.concatenate([encoder.encode(rows[at : at + size], PACKED) for at in starts])


@pytest.mark.parametrize(
    "lengths",
    [
        [7],
        [12, 12, 12],
        [162, 2, 7, 256, 7, 33, 3, 129],
        pytest.param(np.random.default_rng(0).permutation(range(2, 257)), marks=pytest.mark.slow),
    ],
    ids=["alone", "equal", "mixed", "every length"],
)
def test_packed_vectors_equal_the_stock_graphs(minilm, tokenizer, lengths):
    rows = rows_of(tokenizer, map(int, lengths))
    assert np.abs(in_batches(minilm, rows) - minilm.encode(rows, Layout.own())).max() <= 1e-5


def test_packed_vectors_equal_those_of_sentence_transformers(minilm, tokenizer, shared):
    cases = json.loads(shared("golden/minilm.json").read_text())["cases"]
    cases = [case for case in cases if case["tokens"] <= 256]
    rows = [tokens.ids for tokens in tokenizer.encode([case["text"] for case in cases])]
    assert np.abs(minilm.encode(rows, PACKED) - [case["vector"] for case in cases]).max() <= 1e-5


def test_layer_by_layer_gives_the_same_bits(minilm, stable, tokenizer):
    rows = rows_of(tokenizer, [7, 20, 7])
    for engine in (minilm, stable):
        assert np.array_equal(in_steps(engine, rows), engine.encode(rows, PACKED))


@pytest.fixture(scope="module")
def alone(stable, tokenizer):
    rows = rows_of(tokenizer, [2, 3, 3, 7, 7, 16, 17, 45, 130])
    return list(zip(rows, stable.encode(rows, Layout.own()), strict=True))


@settings(max_examples=15)
@given(places=st.lists(st.integers(0, 8), min_size=2, max_size=6))
def test_no_neighbour_changes_an_int8_stable_vector(stable, alone, places):
    rows, vectors = zip(*(alone[place] for place in places), strict=True)
    assert np.array_equal(stable.encode(rows, PACKED), vectors)


def test_int8_stable_is_the_same_in_every_layout_and_on_two_threads(stable, tokenizer):
    rows = rows_of(tokenizer, [7, 200, 12])
    threaded = engine_for(stable.model.manifest, threads=2)
    for layout in (Layout.longest(), Layout.fixed(256), Layout.own()):
        assert np.array_equal(threaded.encode(rows, layout), stable.encode(rows, PACKED))


@pytest.fixture(scope="module", params=[40, pytest.param(1, marks=pytest.mark.slow)])
def in_float32(request, minilm, shared):
    step, xquad = request.param, read_retrieval(shared("data/xquad.en.json"))
    tokenizer = Tokenizer(replace(minilm.model.manifest, overlong="truncate"))
    asked = xquad.questions[::step]
    rows = [tokens.ids for tokens in tokenizer.encode([*asked, *xquad.passages[::step]])]
    return step, xquad, asked, rows, in_batches(minilm, rows)


def test_int8_stable_keeps_cosine_and_recall_on_xquad(stable, in_float32):
    step, xquad, asked, rows, exact = in_float32
    rounded = in_batches(stable, rows)
    assert cosines(rounded, exact).min() >= 0.995

    def recall(vectors):
        top = np.argsort(-vectors[: len(asked)] @ vectors[len(asked) :].T)[:, :10]
        return np.mean([bool(set(row) & own) for row, own in zip(top, xquad.relevant, strict=True)])

    if step == 1:
        assert abs(recall(rounded) - recall(exact)) <= 0.005


def test_the_calibration_texts_never_change():
    """Other texts would give other vectors under the same digest."""
    assert (
        sha256_of(TEXTS_FILE) == "6bc092826e2c8bcdde590c0a36f8c73038b838de2e0899253bb0b5b4cbf0243e"
    )


def test_built_in_manifests_keep_their_digests_and_are_in_the_manual():
    digests = {name: load_manifest(name).digest[:16] for name in builtins("manifest")}
    assert digests == {
        "minilm": "33b1a699cb052615",
        "minilm-int8": "0bf4604a8ce33213",
        "minilm-int8-stable": "977cf80e69161d21",
        "minilm-int8-fast": "20f4857a3499ffbf",
    }
    manual = (ROOT / "docs/models.md").read_text()
    assert set(
        re.findall(
            r"^\| `(minilm[\w-]*)`[^|]*\| [^|]* \| [^|]* \|$",
            manual.partition("\n## ")[0],
            re.MULTILINE,
        )
    ) == set(digests)


@given(arrays(np.float32, (6, 3), elements=st.floats(-100, 100, width=32)))
def test_no_pair_of_int8_weights_can_overflow_16_bits(weight):
    whole, scales = quantize_weight(weight)
    first, second = whole[::2].astype(int), whole[1::2].astype(int)
    assert 255 * np.abs([first, second, first + second]).max() < 2**15
    assert (np.abs(whole * scales - weight) <= 0.501 * scales).all()


@pytest.mark.slow
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_int8_stable_holds_on_a_cpu_without_vnni(minilm, stable, tokenizer):
    rows = [tokens.ids for tokens in tokenizer.encode(["Where is the pump?", "Inspect the seal."])]
    stable.prepare(PACKED)
    code = f"""
import numpy as np
from harness import Layout
from harness.measuring.trials.contender import ContenderResolver as Lineup
engine = Lineup("{stable.model.manifest.name}").engine()
rows = [np.array(row, np.int32) for row in {[row.tolist() for row in rows]}]
print([engine.encode(rows, layout).tolist() for layout in (Layout.packed(), Layout.own())])
"""
    emulated = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", code]
    together, alone = json.loads(subprocess.run(emulated, capture_output=True, check=True).stdout)
    assert together == alone
    assert cosines(np.array(together), minilm.encode(rows, PACKED)).min() >= 0.998


def test_a_quantised_graph_is_refused_whatever_its_manifest_says(builds):
    manifest = load_manifest("minilm-int8")
    for each in (manifest, replace(manifest, dtype="float32")):
        with pytest.raises(NotPackable, match="already quantised"):
            Model(each).packed_graphs()


def test_another_architecture_is_refused(tmp_path):
    write_graph(tmp_path / "model.onnx")
    with pytest.raises(UnknownArchitecture, match="0 attention layers"):
        read_bert(tmp_path / "model.onnx", "last_hidden_state", 0)
