"""Real models by their name: what int8 costs in accuracy, and the memory that a build needs.

python -m benchmarks.models xquad.en.json --out results/models.json
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import prod
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from harness.measuring.metrics.equality import cosines
from harness.measuring.records.provenance import provenance
from harness.model.download import fetch
from harness.model.engines.registry import open_engine
from harness.model.model import Model, load_manifest
from harness.model.tensors import Tensors
from harness.model.tokenizer import Tokenizer
from harness.scheduling.batch import Layout
from harness.system.outputs import write_atomically
from harness.tools.retrieval.scoring import rank
from harness.traces.corpus import read_retrieval

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "ibm-granite/granite-embedding-small-english-r2",
]
PRETRAINED = [
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
]
TOKENS_A_BATCH = 512  # As in `embed`.
BUILD = """
import resource, sys, msgspec
from harness.model.manifest import Manifest
from harness.model.model import Model
manifest = msgspec.json.decode(sys.argv[1], type=Manifest)
Model(manifest).packed_graphs()
unit = 1 if sys.platform == "darwin" else 1024
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit)
"""


class Ours:
    def __init__(self, manifest):
        self.tokenizer, self.encoder = Tokenizer(manifest), open_engine(Model(manifest))

    def embed(self, texts, prompt_name=None, each=map):
        rows = [tokens.ids for tokens in self.tokenizer.encode(texts, prompt_name)]
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        batches = [[]]
        for row in (rows[index] for index in order):
            if batches[-1] and sum(map(len, batches[-1])) + len(row) > TOKENS_A_BATCH:
                batches.append([])
            batches[-1].append(row)
        vectors = each(partial(self.encoder.encode, layout=Layout.packed()), batches)
        return np.concatenate(list(vectors))[np.argsort(order)]


def in_int8(manifest):
    return replace(manifest, graph="packed", quantize="int8-per-token")


def int8(manifest, xquad):
    names = ("query", "passage") if "passage" in manifest.prompts else (None, None)
    recall, vectors = [], []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for each in (manifest, in_int8(manifest)):
            embed = partial(Ours(each).embed, each=pool.map)
            questions, passages = map(embed, (xquad.questions, xquad.passages), names)
            recall.append(100 * rank(questions, passages, xquad.relevant).recall[10])
            vectors.append(np.concatenate([questions, passages]))
    similarity = cosines(*vectors)
    return {
        "least_cosine": float(similarity.min()),
        "mean_cosine": float(similarity.mean()),
        "float32_recall_at_10": recall[0],
        "int8_recall_at_10": recall[1],
        "sha256": manifest.model.sha256,
    }


def memory(manifest, _xquad):
    """The builder's whole peak RSS, its interpreter included, from an empty cache."""
    size = 4 * sum(map(prod, Tensors(fetch(manifest).model).shapes.values()))
    row = {"float32_weights_mb": size / 1e6}
    with tempfile.TemporaryDirectory() as cache:
        for name, each in (("float32", manifest), ("int8", in_int8(manifest))):
            command = [sys.executable, "-c", BUILD, msgspec.json.encode(each)]
            peak = subprocess.check_output(command, env=os.environ | {"BATCH_BUDGET_CACHE": cache})
            row[f"{name}_peak_over_weights"] = int(peak) / size
    return row


def main():
    parts = {part.__name__: part for part in (int8, memory)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("xquad", type=Path)
    parser.add_argument("--out", type=Path, help="figures that are not measured again stay in it")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", nargs="+", default=EMBEDDERS)
    parser.add_argument("--pretrained", action="store_true", help="add three bare encoders")
    args = parser.parse_args()
    xquad = read_retrieval(args.xquad)
    stored = json.loads(args.out.read_text()) if args.out and args.out.exists() else {}
    for part in args.parts:
        for model in args.models + PRETRAINED * args.pretrained:
            manifest = replace(load_manifest(model), overlong="truncate")
            row = parts[part](manifest, xquad)
            figures = (f"{k} {v:.5g}" for k, v in row.items() if isinstance(v, int | float))
            print(f"{part}, {model}: {', '.join(figures)}", flush=True)
            table = stored.setdefault(part, {"models": {}})
            table["provenance"], table["models"][model] = provenance(None), row
            if args.out:
                document = msgspec.json.encode(stored)
                write_atomically(args.out, msgspec.json.format(document, indent=1))


if __name__ == "__main__":
    main()
