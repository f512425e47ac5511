"""What benchmarks/peers.py needs before it measures: environments, a model folder and texts."""

import json
import random
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.core.batch import Layout
from harness.model.download import fetch, hub_file
from harness.model.encoder import Encoder
from harness.model.manifest import load_manifest
from harness.model.tokenizer import Tokenizer
from harness.workloads.corpus import read_retrieval

# The ONNX back end needs an older transformers, so it has an environment of its own.
ENVIRONMENTS = {"fastembed": "peers", "st-torch": "peers", "st-onnx": "peers-onnx"}
_TORCH = "torch==2.13.0"
_REQUIREMENTS = {
    "peers": ["fastembed==0.10.0", "sentence-transformers==6.3.0"],
    "peers-onnx": ["optimum-onnx[onnxruntime]==0.1.0", "sentence-transformers==5.7.0"],
}
_ORIGINAL = ("sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41")
_ORIGINAL_FILES = (
    "1_Pooling/config.json",
    "config.json",
    "model.safetensors",
    "modules.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
)


@dataclass(frozen=True)
class Workload:
    texts: list[str]
    tokens: int
    expected: np.ndarray
    """From the stock graph, one text a call."""


def python_for(contender: str, environments: Path) -> Path | None:
    """A contender's interpreter, installed on first use; None if it does not install."""
    if contender not in ENVIRONMENTS:
        return Path(sys.executable)
    name = ENVIRONMENTS[contender]
    python, ready = environments / name / "bin/python", environments / name / "installed.txt"
    wanted = "\n".join([_TORCH, *_REQUIREMENTS[name]])
    if not ready.is_file() or ready.read_text() != wanted:
        print(f"Installing {contender} in {environments / name}.", file=sys.stderr)
        install = [python, "-m", "pip", "install", "--quiet"]
        steps = [] if python.exists() else [[sys.executable, "-m", "venv", environments / name]]
        for step in (*steps, [*install, _TORCH], [*install, *_REQUIREMENTS[name]]):
            if subprocess.run(step, stdout=sys.stderr).returncode:
                return None
        ready.write_text(wanted)
    return python


def fill_model_folder(folder: Path) -> None:
    """The pinned weights as the peers load them, with our maximum length."""
    manifest = load_manifest("minilm")
    (folder / "1_Pooling").mkdir(parents=True)
    shutil.copyfile(fetch(manifest).model, folder / "model.onnx")
    for name in _ORIGINAL_FILES:
        shutil.copyfile(hub_file(*_ORIGINAL, name), folder / name)
    config = folder / "tokenizer_config.json"
    limits = dict.fromkeys(("model_max_length", "max_length"), manifest.max_length)
    config.write_text(json.dumps(json.loads(config.read_text()) | limits))


def make_workloads(xquad: Path, names: list[str], scale: float) -> dict[str, Workload]:
    manifest = load_manifest("minilm")
    tokenizer, encoder = Tokenizer(manifest), Encoder(manifest, fetch(manifest))
    found, draw = read_retrieval(xquad), random.Random(0)
    questions, passages = (
        [" ".join(text.split()) for text in texts if tokenizer.count(text) <= manifest.max_length]
        for texts in (found.questions, found.passages)
    )
    workloads = {}
    for name, counts in {"questions": (192, 0), "passages": (0, 24), "mix": (80, 20)}.items():
        texts = []
        for pool, count in zip((questions, passages), counts, strict=True):
            texts += draw.sample(pool, min(len(pool), int(np.ceil(count * scale))))
        draw.shuffle(texts)
        if name in names:
            rows = [tokens.ids for tokens in tokenizer.encode(texts)]
            expected = encoder.encode(rows, Layout.own())
            workloads[name] = Workload(texts, sum(map(len, rows)), expected)
    return workloads
