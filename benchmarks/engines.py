"""The engines beside each other and beside stock OpenVINO, on one thread. For Linux.

    python -m benchmarks.engines xquad.en.json --out results/engines.json

All contenders take short turns on one CPU, in a shuffled order, on the same token IDs. Ours cut
batches as `embed` does. Stock OpenVINO converts the stock graph itself, and gets sorted batches of
the size that was best in trial turns. Trials do not count, and leave every shape compiled. A figure
is the median over the rounds of the ratio of two times in one round, with a 95% interval.
"""

import argparse
import os
import random
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from msgspec.structs import replace

from benchmarks.common import publish
from benchmarks.peers.report import paired_ratio
from harness.measuring.metrics.equality import cosines
from harness.model.batches import pad
from harness.model.engines.onnxruntime import OnnxRuntime
from harness.model.engines.openvino import graphs
from harness.model.engines.openvino.engine import OpenVino, OpenVinoBfloat16
from harness.model.model import Model, load_manifest
from harness.scheduling.batch import Layout
from harness.serving.embedding.texts import BATCH_POSITIONS, cut_sorted
from harness.traces.corpus import read_retrieval

MODELS = {
    "minilm": {"questions": (64, 0), "passages": (0, 6), "mix": (24, 6), "lone queries": (12, 0)},
    "intfloat/e5-base-v2": {"questions": (20, 0), "passages": (0, 2), "mix": (8, 2)},
}
"""How many questions and passages make one turn."""
MAX_LENGTH = 256
STOCK_POSITIONS = (128, 256, 512, 1024)
PAIRS = [
    ("openvino", "onnxruntime"),
    ("openvino", "stock f32"),
    ("openvino-bf16", "onnxruntime"),
    ("openvino-bf16", "stock bf16"),
]


def stock(model, precision):
    options = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 1}
    compiled = graphs.core().compile_model(model.stock_graph(), "CPU", options)
    request, types = compiled.create_infer_request(), {i.any_name: i for i in compiled.inputs}

    def run(rows, layout):
        ids, mask = pad(rows, max(map(len, rows)), model.manifest)
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        typed = {name: feed[name].astype(i.element_type.to_dtype()) for name, i in types.items()}
        states = request.infer(typed, share_inputs=True, share_outputs=True)[0]
        return model.pooler.pool(
            (own[own_mask] for own, own_mask in zip(states, mask, strict=True)), rows
        )

    return run


def contenders_of(model):
    """Each is a function of a batch, and the layout that its batches are cut for."""
    kinds = [OnnxRuntime, OpenVino, *[OpenVinoBfloat16] * graphs.has_bfloat16()]
    found = {kind.name: (kind(model, 1).run, Layout.packed()) for kind in kinds}
    for precision in ["f32", *["bf16"] * graphs.has_bfloat16()]:
        found[f"stock {precision}"] = stock(model, precision), Layout.longest()
    return found


def turn(run, layout, rows, clock, positions):
    """The time in ms, and the vectors."""
    started = clock()
    batches = list(cut_sorted(list(map(len, rows)), layout, positions))
    vectors = [run([rows[place] for place in batch], layout) for batch in batches]
    return (clock() - started) * 1000, np.concatenate(vectors)[np.argsort(np.concatenate(batches))]


def measure(contenders, rows, alone, clock, rounds):
    turns, found, expected = {}, {}, None
    for name, (run, layout) in contenders.items():
        take = turns[name] = partial(turn, run, layout, rows, clock)
        sizes = [1] if alone else STOCK_POSITIONS if "stock" in name else [BATCH_POSITIONS]
        best = sizes[0]
        if len(sizes) > 1:
            best = min(sizes, key=lambda size: min(take(size)[0] for _ in range(2)))
        vectors = take(best)[1]
        expected = vectors if expected is None else expected
        off, cosine = np.abs(vectors - expected).max(), cosines(vectors, expected).min()
        if not (cosine > 0.999 if "bf16" in name else off <= 1e-5):
            sys.exit(f"{name} gave wrong vectors: a difference of {off}, a cosine of {cosine}")
        found[name] = {"positions": best, "difference": float(off), "cosine": float(cosine)}
    times, draw = {name: [] for name in contenders}, random.Random(0)
    for _ in range(rounds):
        for name in draw.sample(list(turns), len(turns)):
            times[name].append(turns[name](found[name]["positions"])[0])
    return found, times


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("xquad", type=Path, help="xquad.en.json, from github.com/google-deepmind/xquad")
    add("--models", nargs="+", choices=MODELS, default=MODELS, help="models to run")
    add("--rounds", type=int, default=11, help="turns that count, for each contender")
    add("--cpu-clock", action="store_true", help="time by CPU use, on a busy machine")
    add("--out", type=Path, help="write the result here, as JSON")
    args = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    clock = time.process_time if args.cpu_clock else time.perf_counter
    texts, turns, ratios = read_retrieval(args.xquad), [], []
    for name in args.models:
        model = Model(replace(load_manifest(name), max_length=MAX_LENGTH, prefix=""))
        contenders, tokenizer = contenders_of(model), model.tokenizer
        pools = [
            [text for text in pool if tokenizer.count(text) <= MAX_LENGTH]
            for pool in (texts.questions, texts.passages)
        ]
        for title, counts in MODELS[name].items():
            print(f"{name}, {title}.", file=sys.stderr)
            questions, passages = map(random.Random(0).sample, pools, counts)
            rows = [tokens.ids for tokens in tokenizer.encode(questions + passages)]
            found, times = measure(contenders, rows, title == "lone queries", clock, args.rounds)
            cell = {"model": name, "texts": title}
            turns += [cell | {"engine": n, "ms": median(times[n])} | found[n] for n in found]
            ratios += [
                cell | {"engine": ours, "over": other} | paired_ratio(times[other], times[ours])
                for ours, other in PAIRS
                if ours in times
            ]
    setting = {"openvino": graphs.ov.__version__, "bfloat16": graphs.has_bfloat16()}
    setting |= {"rounds": args.rounds, "clock": "cpu" if args.cpu_clock else "wall"}
    publish(args.out, setting=[setting], turns=turns, speed=ratios)
    if not graphs.has_bfloat16():
        print("This CPU has no bfloat16, so openvino-bf16 is left out.")


if __name__ == "__main__":
    main()
