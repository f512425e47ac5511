"""A BERT with MiniLM's tokenizer, limit, depth and size of vector, and few weights, all random."""

import hashlib
import json

import numpy as np
from safetensors.numpy import save_file

from tests.conftest import ROOT

WORDS, HIDDEN, LAYERS, SIZE = 30522, 32, 6, 384


def write_miniature(folder):
    random, tensors = np.random.default_rng(0), {}

    def dense(name, rows=HIDDEN, columns=HIDDEN):
        tensors[f"{name}.weight"] = random.normal(0, columns**-0.5, (rows, columns))
        tensors[f"{name}.bias"] = random.normal(0, 0.01, rows)

    def norm(name):
        tensors[f"{name}.weight"], tensors[f"{name}.bias"] = np.ones(HIDDEN), np.zeros(HIDDEN)

    for name, rows in (("word", WORDS), ("position", 512), ("token_type", 2)):
        tensors[f"embeddings.{name}_embeddings.weight"] = random.normal(0, 1, (rows, HIDDEN))
    norm("embeddings.LayerNorm")
    for at in (f"encoder.layer.{number}." for number in range(LAYERS)):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            dense(f"{at}attention.{name}")
        dense(f"{at}intermediate.dense")
        dense(f"{at}output.dense")
        norm(f"{at}attention.output.LayerNorm")
        norm(f"{at}output.LayerNorm")
    _save(tensors, folder / "model.safetensors")
    tensors.clear()
    dense("linear", rows=SIZE)
    _save(tensors, folder / "dense.safetensors")
    config = {
        "model_type": "bert",
        "vocab_size": WORDS,
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "max_position_embeddings": 512,
    }
    (folder / "config.json").write_text(json.dumps(config))
    real = (ROOT / "manifests/minilm.toml").read_text()
    text = real[: real.index("# An ONNX export")] + real[real.index("[tokenizer]") :]
    for table, name in (
        ("[model]", "model.safetensors"),
        ("[config]", "config.json"),
        ("[[dense]]", "dense.safetensors"),
    ):
        digest = hashlib.sha256((folder / name).read_bytes()).hexdigest()
        text += f'\n{table}\nfile = {json.dumps(str(folder / name))}\nsha256 = "{digest}"\n'
    (folder / "minilm.toml").write_text(text + 'activation = "identity"\n')
    return folder / "minilm.toml"


def _save(tensors, path):
    save_file({name: values.astype(np.float32) for name, values in tensors.items()}, path)
