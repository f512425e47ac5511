"""Tiny random models, saved by the real libraries, against sentence-transformers' own vectors."""

from typing import get_args

import numpy as np
import pytest
from msgspec.structs import replace

from harness.measuring.metrics.equality import cosines
from harness.model import batches, sessions
from harness.model.architectures.registry import ARCHITECTURES, read_config
from harness.model.manifest import Quantize
from harness.model.model import load_manifest
from harness.model.packed import cache, graph
from harness.model.tokenizer import Tokenizer
from harness.scheduling.batch import Layout
from harness.tools.pin.init import pin
from tests.model.tiny import SAVED, engine_for, expected_of, in_steps, rows_of

pytestmark = pytest.mark.usefixtures("shared_builds")
each_model = pytest.mark.parametrize("name", sorted(path.name for path in SAVED.iterdir()))


@pytest.fixture
def manifest(name, tmp_path):
    pinned = pin(str(SAVED / name), out=tmp_path / "m.toml", given={"overlong": "truncate"})
    assert not pinned.doubts
    return load_manifest(pinned.path)


def test_every_description_has_a_saved_model():
    configs = (path for path in SAVED.rglob("config.json") if "model_type" in path.read_text())
    assert {type(read_config(path)) for path in configs} == set(ARCHITECTURES.values())


@each_model
def test_every_graph_gives_the_vectors_of_sentence_transformers(name, manifest, monkeypatch, capfd):
    monkeypatch.setattr(sessions, "_FATAL_ONLY", 2)  # Warnings too.
    (texts, by_prompt), engine = expected_of(name), engine_for(manifest)
    for prompt_name, expected in by_prompt.items():
        rows = rows_of(Tokenizer(manifest), texts, prompt_name)
        for layout in (Layout.own(), Layout.longest(), Layout.packed()):
            np.testing.assert_allclose(engine.encode(rows, layout), expected, atol=1e-5, rtol=0)
        assert np.array_equal(in_steps(engine, rows), engine.encode(rows, Layout.packed()))
    assert engine.model.dimensions == expected.shape[1]
    assert capfd.readouterr().err == ""


@each_model
@pytest.mark.parametrize("recipe", get_args(Quantize))
def test_int8_is_near_float32_and_the_same_in_any_batch(name, manifest, recipe):
    texts, by_prompt = expected_of(name)
    engine = engine_for(replace(manifest, graph="packed", quantize=recipe))
    rows = rows_of(Tokenizer(manifest), texts)
    together = engine.encode(rows, Layout.packed())
    assert np.array_equal(together, engine.encode(rows, Layout.own()))
    assert np.array_equal(together, in_steps(engine, rows))
    # The random Qwen3 magnifies any rounding for two texts, and fixed scales round more coarsely.
    least = 0.95 if (name, recipe) == ("qwen3", "int8-calibrated") else 0.99
    similar = cosines(together, by_prompt[None])
    assert similar.min() > least
    assert np.median(similar) > 0.995
    assert np.abs(together - by_prompt[None]).max() > 1e-4


@pytest.mark.parametrize("name", ["modernbert", "qwen3"])
def test_the_graphs_for_other_processors_give_the_same_vectors(name, manifest, monkeypatch):
    monkeypatch.setattr(cache.platform, "machine", lambda: "arm64")
    texts, by_prompt = expected_of(name)
    for layout in (Layout.longest(), Layout.packed()):
        found = engine_for(manifest).encode(rows_of(Tokenizer(manifest), texts), layout)
        np.testing.assert_allclose(found, by_prompt[None], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["xlm-roberta", "mpnet", "modernbert", "qwen3"])
def test_long_texts_in_blocks_of_queries_give_the_same_vectors(name, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("BATCH_BUDGET_CACHE", str(tmp_path))  # These graphs differ from the usual.
    for module in (graph, batches):
        monkeypatch.setattr(module, "LONG_TOKENS", 5)
        monkeypatch.setattr(module, "BLOCK_TOKENS", 3)
    monkeypatch.setattr(sessions, "_FATAL_ONLY", 2)
    manifest = pin(str(SAVED / name), out=tmp_path / "m", given={"overlong": "truncate"}).manifest
    texts, by_prompt = expected_of(name)
    engine, rows = engine_for(manifest), rows_of(Tokenizer(manifest), texts)
    for layout in (Layout.longest(), Layout.packed()):
        found = engine.encode(rows, layout)
        np.testing.assert_allclose(found, by_prompt[None], atol=1e-5, rtol=0)
    np.testing.assert_allclose(in_steps(engine, rows), found, atol=1e-6, rtol=0)
    assert capfd.readouterr().err == ""
