"""What benchmarks/peers needs before it measures: environments, model folders and texts."""

import json
import math
import os
import random
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.measuring.trials.contender import ContenderResolver
from harness.model.download import fetch, hub_file
from harness.model.model import load_manifest
from harness.model.tokenizer import Tokenizer
from harness.scheduling.batch import Layout
from harness.system.places import locate
from harness.traces.corpus import read_retrieval

MAX_LENGTH = 256
QUERY_TOKENS = 15
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}

# The ONNX back end needs an older transformers, so it has an environment of its own.
ENVIRONMENTS = {"st-onnx": "peers-onnx"} | dict.fromkeys(
    ("fastembed", "st-torch", "ctranslate2", "ctranslate2-int8", "openvino", "openvino-int8"),
    "peers",
)
_TORCH = "torch==2.13.0"
_REQUIREMENTS = {
    "peers": [
        "fastembed==0.10.0",
        "sentence-transformers==6.3.0",
        "ctranslate2==4.9.4",
        "openvino==2026.5.1",
        "nncf==3.4.0",
    ],
    "peers-onnx": ["optimum-onnx[onnxruntime]==0.1.0", "sentence-transformers==5.7.0"],
}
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
class Model:
    repository: str
    revision: str
    workloads: dict[str, tuple[int, int]]
    """How many questions and passages make one turn."""
    manifest: str | None = None
    """A built-in one. Only such a model meets the libraries, most of which need its ONNX file."""


MODELS = {
    "minilm": Model(
        "sentence-transformers/all-MiniLM-L6-v2",
        "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
        {"questions": (128, 0), "passages": (0, 12), "mix": (40, 10)},
        "minilm",
    ),
    "e5-base": Model(
        "intfloat/e5-base-v2", "f52bf8ec8c7124536f0efb74aca902b2995e5bcd", {"mix": (12, 3)}
    ),
}


@dataclass(frozen=True)
class Workload:
    texts: list[str]
    tokens: int
    expected: np.ndarray
    """In float32, from the stock graph, one text a call."""


def python_for(contender: str, environments: Path) -> Path | None:
    """A contender's interpreter, installed on first use; None if it does not install."""
    if contender not in ENVIRONMENTS:
        return Path(sys.executable)
    name = ENVIRONMENTS[contender]
    python, ready = environments / name / "bin/python", environments / name / "installed.txt"
    wanted = "\n".join([_TORCH, *_REQUIREMENTS[name]])
    if not ready.is_file() or ready.read_text() != wanted:
        print(f"Installing {contender} in {environments / name}.", file=sys.stderr)
        pip = [python, "-m", "pip", "--quiet"]
        steps = [] if python.exists() else [[sys.executable, "-m", "venv", environments / name]]
        steps += [[*pip, "install", _TORCH], [*pip, "install", *_REQUIREMENTS[name]]]
        for step in (*steps, [*pip, "uninstall", "--yes", "openvino-telemetry"]):
            if subprocess.run(step, stdout=sys.stderr).returncode:
                return None
        ready.write_text(wanted)
    return python


def fill_model_folder(folder: Path, model: Model = MODELS["minilm"]) -> None:
    """The pinned weights as the peers load them, with our maximum length."""
    (folder / "1_Pooling").mkdir(parents=True, exist_ok=True)
    for name in _ORIGINAL_FILES:
        shutil.copyfile(hub_file(model.repository, model.revision, name), folder / name)
    config = folder / "tokenizer_config.json"
    limits = dict.fromkeys(("model_max_length", "max_length"), MAX_LENGTH)
    config.write_text(json.dumps(json.loads(config.read_text()) | limits))
    if model.manifest:
        shutil.copyfile(fetch(load_manifest(model.manifest)).model, folder / "model.onnx")


def model_folder(model: Model, environments: Path) -> Path:
    """A folder that is kept between runs, with the peers' files and our manifest."""
    folder = environments / "peers-models" / model.revision
    if (folder / "manifest.toml").exists():
        return folder
    fill_model_folder(folder, model)
    if model.manifest:
        shutil.copyfile(locate("manifest", model.manifest), folder / "manifest.toml")
    else:
        pin = [sys.executable, "-m", "harness", "manifest", "init", model.repository]
        pin += ["--revision", model.revision, "--prefix", "", "--max-length", str(MAX_LENGTH)]
        subprocess.run([*pin, "--out", folder / "manifest.toml"], stdout=sys.stderr, check=True)
    return folder


def convert(folder: Path, python: Path, texts: list[str]) -> None:
    """Once for each folder: the files of CTranslate2 and OpenVINO. `texts` calibrate int8."""
    done, wanted = folder / "converted.txt", "\n".join(_REQUIREMENTS["peers"])
    if not done.is_file() or done.read_text() != wanted:
        print(f"Converting the model in {folder}.", file=sys.stderr)
        command = [python, Path(__file__).with_name("convert.py"), folder]
        given = json.dumps(texts).encode()
        subprocess.run(
            command, input=given, stdout=sys.stderr, env=os.environ | OFFLINE, check=True
        )
        done.write_text(wanted)


class Texts:
    """XQuAD's questions and passages that fit the model. Those that calibrate are never timed."""

    def __init__(self, xquad: Path, folder: Path) -> None:
        manifest = load_manifest(folder / "manifest.toml")
        self._tokenizer, self._encoder = Tokenizer(manifest), ContenderResolver(manifest).engine()
        found = read_retrieval(xquad)
        self._questions, self._passages = map(self._shuffled, (found.questions, found.passages))
        self.calibration = self._questions[-100:] + self._passages[-28:]
        del self._questions[-100:], self._passages[-28:]

    def workload(self, questions: int, passages: int, scale: float) -> Workload:
        texts = self._questions[: math.ceil(questions * scale)]
        texts += self._passages[: math.ceil(passages * scale)]
        random.Random(0).shuffle(texts)
        return self._with_vectors(texts)

    def queries(self, count: int) -> Workload:
        fitting = [text for text in self._questions if self._tokenizer.count(text) == QUERY_TOKENS]
        return self._with_vectors(fitting[:count])

    def _shuffled(self, texts: list[str]) -> list[str]:
        fitting = [" ".join(t.split()) for t in texts if self._tokenizer.count(t) <= MAX_LENGTH]
        return random.Random(0).sample(fitting, len(fitting))

    def _with_vectors(self, texts: list[str]) -> Workload:
        rows = [tokens.ids for tokens in self._tokenizer.encode(texts)]
        return Workload(texts, sum(map(len, rows)), self._encoder.encode(rows, Layout.own()))
