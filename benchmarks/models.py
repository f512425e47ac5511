"""Real models by their name: speed beside sentence-transformers, int8's cost, and build memory.

python -m benchmarks.models xquad.en.json --out results/models.json

Speed: all contenders run on one and the same CPU, and take turns on the same 32 questions and 8
passages, which are drawn afresh for each round. A first round, which does not count, picks
sentence-transformers' two best batch sizes. The figure is the median over the rounds of its CPU
time divided by ours, at the batch size for which that is lowest. Tokenisation is included.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from math import prod
from pathlib import Path
from statistics import median

import msgspec
import numpy as np
from msgspec.structs import replace

from harness.measuring.metrics.equality import cosines
from harness.measuring.records.provenance import provenance
from harness.model.download import fetch
from harness.model.engines.registry import open_engine
from harness.model.model import Model, load_manifest
from harness.model.pooling import unit_length
from harness.model.tensors import Tensors
from harness.model.tokenizer import Tokenizer
from harness.scheduling.batch import Layout
from harness.system.outputs import write_atomically
from harness.system.places import cache_folder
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
BATCH_SIZES = (1, 2, 4, 8)
"""A larger batch would pad questions to a passage's length."""
TOKENS_A_BATCH = 512  # As in `embed`.
PEER = """
import json, sys, time, torch
from sentence_transformers import SentenceTransformer
torch.set_num_threads(1)
model = SentenceTransformer(
    sys.argv[1], revision=sys.argv[2], device="cpu", model_kwargs={"dtype": torch.float32}
)
model.encode("Warm up.")
for line in sys.stdin:
    texts, size = json.loads(line)
    started = time.process_time()
    vectors = model.encode(texts, batch_size=size)
    print(json.dumps([time.process_time() - started, vectors.tolist()]), flush=True)
"""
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
        self.embed(["Warm up."])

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

    def timed(self, texts):
        started = time.process_time()
        vectors = self.embed(texts)
        return time.process_time() - started, vectors


def in_int8(manifest):
    return replace(manifest, graph="packed", quantize="int8-per-token")


@contextmanager
def peer_on_our_cpu(python, manifest):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    quiet |= {"TRANSFORMERS_VERBOSITY": "error", "OMP_NUM_THREADS": "1"}
    command = [python, "-c", PEER, manifest.model.repository, manifest.model.revision]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def timed(size, texts):
        print(json.dumps([texts, size]), file=peer.stdin, flush=True)
        seconds, vectors = json.loads(peer.stdout.readline() or sys.exit("The peer has ended."))
        return seconds, np.array(vectors, np.float32)

    try:
        with subprocess.Popen(command, env=os.environ | quiet, **pipes) as peer:
            yield timed
    finally:
        os.sched_setaffinity(0, allowed)


def speed(manifest, xquad, args):
    from benchmarks.peers.install import python_for

    python = args.python or python_for("st-torch", cache_folder())
    draw = random.Random(0)

    def mix():
        return draw.sample(xquad.questions, 32) + draw.sample(xquad.passages, 8)

    contenders = {"float32": Ours(manifest).timed, "int8": Ours(in_int8(manifest)).timed}
    with peer_on_our_cpu(python, manifest) as peer:
        texts = mix()
        sizes = sorted(BATCH_SIZES, key=lambda size: peer(size, texts)[0])[:2]
        contenders |= {f"batch {size}": partial(peer, size) for size in sizes}
        seconds, difference = {name: [] for name in contenders}, 0.0
        for _ in range(args.rounds):
            texts, vectors = mix(), {}
            for name in draw.sample(list(contenders), len(contenders)):
                took, vectors[name] = contenders[name](texts)
                seconds[name].append(took)
            ours, theirs = (unit_length(vectors[n]) for n in ("float32", f"batch {sizes[0]}"))
            difference = max(difference, float(np.abs(ours - theirs).max()))

    def ratio(ours, size):
        return median(np.divide(seconds[f"batch {size}"], seconds[ours]).tolist())

    best = min(sizes, key=partial(ratio, "float32"))
    return {
        "peer_batch_size": best,
        "float32_speedup": ratio("float32", best),
        "int8_speedup": ratio("int8", best),
        "largest_difference": difference,
        "cpu_seconds": seconds,
    }


def int8(manifest, xquad, _args):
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


def memory(manifest, _xquad, _args):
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
    parts = {part.__name__: part for part in (speed, int8, memory)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("xquad", type=Path)
    parser.add_argument("--out", type=Path, help="figures that are not measured again stay in it")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", nargs="+", default=EMBEDDERS)
    parser.add_argument("--pretrained", action="store_true", help="add three bare encoders")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--python", help="one with sentence-transformers; by default, install one")
    args = parser.parse_args()
    xquad = read_retrieval(args.xquad)
    stored = json.loads(args.out.read_text()) if args.out and args.out.exists() else {}
    for part in args.parts:
        for model in args.models + PRETRAINED * args.pretrained:
            manifest = replace(load_manifest(model), overlong="truncate")
            row = parts[part](manifest, xquad, args)
            figures = (f"{k} {v:.5g}" for k, v in row.items() if isinstance(v, int | float))
            print(f"{part}, {model}: {', '.join(figures)}", flush=True)
            table = stored.setdefault(part, {"models": {}})
            table["provenance"], table["models"][model] = provenance(None), row
            if args.out:
                document = msgspec.json.encode(stored)
                write_atomically(args.out, msgspec.json.format(document, indent=1))


if __name__ == "__main__":
    main()
