"""Real models against sentence-transformers' vectors: by their name, and by way of an export."""

import json
import os
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

from harness.model.download import fetch
from harness.model.model import load_manifest
from harness.model.pooling import unit_length
from harness.model.tokenizer import Tokenizer
from harness.scheduling.batch import Layout
from harness.tools.pin.infer import EXPORT_SETUP, export_command
from harness.tools.pin.init import pin
from tests.model.tiny import engine_for, golden

pytestmark = pytest.mark.slow
REAL = ["minilm", "e5", "multilingual", "mpnet", "granite", "distilbert", "roberta", "xlm-roberta"]
PADDED = [Layout.own(), Layout.longest()]


@pytest.fixture(scope="module")
def export_env(tmp_path_factory):
    if ready := os.environ.get("EXPORT_ENV"):
        return ready
    folder = tmp_path_factory.mktemp("export")
    for command in EXPORT_SETUP:
        subprocess.run(shlex.split(command), cwd=folder, check=True)
    return folder / "export-env"


@pytest.mark.parametrize("name", ["e5", "mpnet", "multilingual"])
def test_an_exported_model_matches_sentence_transformers(name, export_env, tmp_path, cli):
    reference = golden(name)
    (tmp_path / "export-env").symlink_to(export_env)
    subprocess.run(export_command(reference["model"], "exported"), cwd=tmp_path, check=True)
    flags = ["--settings-from", reference["model"], "--prefix", reference["prefix"], "--json"]
    ran = cli("manifest", "init", "exported", *flags)
    assert (ran.status, ran.json["assumed"]) == (0, [])

    assert_matches(load_manifest(tmp_path / "exported.toml"), reference, PADDED)


@pytest.mark.parametrize("name", REAL)
def test_a_model_by_its_name_matches_sentence_transformers(name):
    reference = golden(name)
    manifest = replace(load_manifest(reference["model"]), prefix=reference["prefix"])
    assert (manifest.model.file, manifest.model.revision) == (
        "model.safetensors",
        reference["revision"],
    )
    assert_matches(manifest, reference, [*PADDED, Layout.packed()])


@pytest.mark.parametrize("name", REAL)
def test_stable_int8_passes_verify(name, cli):
    flags = ["--quantize", "int8-per-token", "--max-length", 128, "--out", "int8.toml"]
    assert cli("manifest", "init", golden(name)["model"], *flags).status == 0
    assert cli("verify", "--manifest", "int8.toml", timeout=900).status == 0


def test_weights_above_2_gb_match_sentence_transformers(tmp_path, monkeypatch):
    """MiniLM with so many unused words that its layers lie beyond 2 GB in the graph's weights."""
    monkeypatch.setenv("BATCH_BUDGET_CACHE", str(tmp_path / "cache"))
    reference, words = golden("minilm"), 1_500_000
    original = fetch(load_manifest(reference["model"])).model.parent
    folder = shutil.copytree(original, tmp_path / "large")
    tensors, name = load_file(folder / "model.safetensors"), "embeddings.word_embeddings.weight"
    tensors[name] = np.resize(tensors[name], (words, 384))
    save_file(tensors, folder / "model.safetensors")
    del tensors
    config = json.loads((folder / "config.json").read_text()) | {"vocab_size": words}
    (folder / "config.json").write_text(json.dumps(config))
    manifest = pin(str(folder), out=tmp_path / "large.toml").manifest
    assert_matches(manifest, reference, [*PADDED, Layout.packed()])


def test_a_reranker_is_refused(cli):
    ran = cli("manifest", "init", "cross-encoder/ms-marco-MiniLM-L6-v2")
    assert (ran.status, "not an embedding model" in ran.err) == (2, True)


def assert_matches(manifest, reference, layouts):
    manifest = replace(manifest, overlong="truncate", normalize=True)
    tokenizer, engine = Tokenizer(manifest), engine_for(manifest)
    cases = reference["cases"]
    assert manifest.max_length == reference["max_length"]
    assert [tokenizer.count(case["text"]) for case in cases] == [case["tokens"] for case in cases]
    rows = [tokens.ids for tokens in tokenizer.encode([case["text"] for case in cases])]
    expected = unit_length(np.array([case["vector"] for case in cases], np.float32))
    for layout in layouts:
        difference = np.abs(engine.encode(rows, layout) - expected).max()
        print(f"{reference['model']}, layout {layout.kind}: largest difference {difference:.1e}")
        assert difference < 1e-5
    for length in range(tokenizer.min_length, 40):
        assert tokenizer.count(tokenizer.text_of_length(length, length)) == length
