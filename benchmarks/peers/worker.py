"""One contender of benchmarks/peers, in a process of its own.

It reads a JSON request a line, embeds the texts, saves the vectors and answers with the time.
A peer's environment has no `harness`, so each contender imports what it needs.

A setting is a list: a batch's size, then options. Without "shared", each thread runs batches of its
own. With it, the threads split every product among them. The empty setting is the default.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import numpy as np


def ours(folder, threads, quantize=None):
    from msgspec.structs import replace

    from harness.model.engines.registry import open_engine
    from harness.model.model import Model, load_manifest
    from harness.model.tokenizer import Tokenizer
    from harness.scheduling.batch import Layout
    from harness.serving.embedding.texts import Offline

    manifest = load_manifest(folder / "manifest.toml")
    if quantize:
        manifest = replace(manifest, graph="packed", quantize=quantize)
    tokenizer = Tokenizer(manifest)
    offline, encoder = Offline(manifest, threads, prompt_name="none"), open_engine(Model(manifest))

    def embed(texts, setting, tokens):
        if len(texts) == 1:  # As a server's worker runs it, with no pool of threads to start.
            return encoder.encode([tokenizer.encode(texts)[0].ids], Layout.packed())
        return offline.vectors(texts)

    return embed, ["batch-budget", "onnxruntime", "tokenizers"]


def fastembed(folder, threads):
    from fastembed import TextEmbedding

    name, path = "sentence-transformers/all-MiniLM-L6-v2", str(folder)
    model = TextEmbedding(name, specific_model_path=path, cache_dir=path, threads=threads)

    def embed(texts, setting, tokens):
        return np.array(list(model.embed(texts, **_batch_size(setting))))

    return embed, ["fastembed", "onnxruntime", "tokenizers"]


def sentence_transformers(folder, threads, backend):
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    packages, options = ["sentence-transformers", "transformers", "torch"], {}
    if backend == "onnx":
        import onnxruntime as ort

        session = ort.SessionOptions()
        session.intra_op_num_threads = threads
        options = {"session_options": session, "file_name": "model.onnx"}
        packages += ["optimum-onnx", "onnxruntime"]
    model = SentenceTransformer(str(folder), device="cpu", backend=backend, model_kwargs=options)

    def embed(texts, setting, tokens):
        return model.encode(texts, **_batch_size(setting))

    return embed, packages


def ctranslate2(folder, threads, precision):
    import ctranslate2

    @cache
    def load(shared):
        inter, intra = (1, threads) if shared else (threads, 1)
        path = str(folder / "ctranslate2")
        encoder = ctranslate2.Encoder(
            path, compute_type=precision, inter_threads=inter, intra_threads=intra
        )
        return lambda rows: np.asarray(encoder.forward_batch(rows).last_hidden_state)

    return _engine(folder, threads, load), ["ctranslate2", "tokenizers"]


def openvino(folder, threads, precision):
    """On a CPU with bfloat16, OpenVINO's default is not float32. Int8 may use it as an option."""
    import threading

    import openvino as ov

    core = ov.Core()

    @cache
    def load(shared, *options):
        config = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": 1 if shared else threads}
        config |= {} if "bf16" in options else {"INFERENCE_PRECISION_HINT": "f32"}
        model = core.compile_model(folder / f"openvino/{precision}.xml", "CPU", config)
        own = threading.local()

        def run(rows):
            if not hasattr(own, "request"):
                own.request = model.create_infer_request()
            return own.request.infer(_padded(rows), share_outputs=True)[0]

        run([[0]])  # Its Python binding can deadlock if two threads make the first call together.
        return run

    return _engine(folder, threads, load), ["openvino", "nncf", "tokenizers"]


def onnxruntime_int8(folder, threads):
    """The dynamic int8 file that `minilm-int8` pins, on ONNX Runtime alone."""
    import onnxruntime as ort

    from harness.model.download import fetch
    from harness.model.model import load_manifest

    @cache
    def load(shared, *chosen):
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads if shared else 1
        options.enable_cpu_mem_arena = "no arena" not in chosen
        session = ort.InferenceSession(fetch(load_manifest("minilm-int8")).model, options)
        return lambda rows: session.run(None, _padded(rows))[0]

    return _engine(folder, threads, load), ["onnxruntime", "tokenizers"]


def _engine(folder, threads, load):
    """What a bare engine lacks: a tokenizer, batches of like lengths, threads and pooling.

    A batch's size is its most positions, padding included.
    """
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    pool = ThreadPoolExecutor(threads)

    def embed(texts, setting, tokens):
        size, *options = setting or [512]
        shared = "shared" in options
        run = load(shared, *(option for option in options if option != "shared"))
        rows = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(rows)), key=lambda place: -len(rows[place]))
        batches = []
        for row in (rows[place] for place in order):
            if not batches or (len(batches[-1]) + 1) * len(batches[-1][0]) > size:
                batches.append([])
            batches[-1].append(row)

        def sums(batch):
            return [own[: len(row)].sum(axis=0) for own, row in zip(run(batch), batch, strict=True)]

        each = map if shared or threads == 1 else pool.map
        vectors = np.concatenate(list(each(sums, batches)))[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def _padded(rows):
    ids, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
    for place, row in enumerate(rows):
        ids[place, : len(row)], mask[place, : len(row)] = row, 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def floor(folder, threads, default):
    """The dense layers' products alone, with weights that ONNX Runtime has packed beforehand.

    A setting's option is the operator.
    """
    import onnxruntime as ort

    config = json.loads((folder / "config.json").read_text())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    layer = [(hidden, hidden)] * 4 + [(hidden, inner), (inner, hidden)]
    pool = ThreadPoolExecutor(threads)

    @cache
    def load(op):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        return ort.InferenceSession(_products(op, layer * config["num_hidden_layers"]), options)

    @cache
    def feed(op, tokens):
        draw = np.random.default_rng(0)
        if op == "MatMulInteger":
            return {f"x{n}": draw.integers(256, size=(tokens, n), dtype="u1") for n in layer[-1]}
        shape = (tokens, hidden) if op == "MatMul" else (1, hidden, 1, tokens)
        return {f"x{hidden}": draw.standard_normal(shape, np.float32)}

    def embed(texts, setting, tokens):
        size, op = setting or [512, default]
        session = load(op)
        count = threads * max(1, round(tokens / size / threads))
        feeds = [feed(op, len(batch)) for batch in np.array_split(np.arange(tokens), count)]
        each = map if threads == 1 else pool.map
        return list(each(lambda given: len(session.run(None, given)), feeds))

    return embed, ["onnxruntime"]


def _products(op, shapes):
    """A float product reads the one before. Integer ones cannot, so each reads an input."""
    from onnx import TensorProto, helper, numpy_helper

    draw, nodes, weights = np.random.default_rng(0), [], []
    is_integer = op == "MatMulInteger"
    for at, shape in enumerate(shapes):
        if is_integer:
            weight = draw.integers(-64, 64, size=shape, dtype=np.int8)
        else:
            weight = (draw.random(shape, np.float32) - 0.5) * (12 / shape[0]) ** 0.5
        weight = weight.T[:, :, None, None] if op == "Conv" else weight
        weights.append(numpy_helper.from_array(weight, f"w{at}"))
        source = f"x{shape[0]}" if is_integer or not at else f"y{at - 1}"
        nodes.append(helper.make_node(op, [source, f"w{at}"], [f"y{at}"]))
        if is_integer:  # Only a corner is kept, so that the next product reuses the memory.
            nodes.append(helper.make_node("Slice", [f"y{at}", "from", "to"], [f"corner{at}"]))
    value, hidden = helper.make_tensor_value_info, shapes[0][0]
    if is_integer:
        weights += [numpy_helper.from_array(np.full(2, n), k) for k, n in (("from", 0), ("to", 1))]
        inputs = [value(f"x{n}", TensorProto.UINT8, [None, n]) for n in shapes[-1]]
        outputs = [value(node.output[0], TensorProto.INT32, None) for node in nodes[1::2]]
    else:
        shape = [1, hidden, 1, None] if op == "Conv" else [None, hidden]
        inputs = [value(f"x{hidden}", TensorProto.FLOAT, shape)]
        outputs = [value(nodes[-1].output[0], TensorProto.FLOAT, shape)]
    graph = helper.make_graph(nodes, "floor", inputs, outputs, weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return model.SerializeToString()


def _batch_size(setting):
    return {"batch_size": setting[0]} if setting else {}


CONTENDERS = {
    "ours": ours,
    "ours-int8-stable": partial(ours, quantize="int8-per-token"),
    "ours-int8-fast": partial(ours, quantize="int8-calibrated"),
    "floor": partial(floor, default="Conv"),
    "floor-int8": partial(floor, default="MatMulInteger"),
    "fastembed": fastembed,
    "st-torch": partial(sentence_transformers, backend="torch"),
    "st-onnx": partial(sentence_transformers, backend="onnx"),
    "ctranslate2": partial(ctranslate2, precision="float32"),
    "ctranslate2-int8": partial(ctranslate2, precision="int8"),
    "openvino": partial(openvino, precision="float32"),
    "openvino-int8": partial(openvino, precision="int8"),
    "onnxruntime-int8": onnxruntime_int8,
}


def main():
    name, threads, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    # Libraries print, and the answers need the stream to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    embed, packages = CONTENDERS[name](folder, threads)
    print(json.dumps({package: version(package) for package in packages}), file=answers)
    for line in sys.stdin:
        request = json.loads(line)
        clock = time.process_time if request["cpu_clock"] else time.perf_counter
        started = clock()
        vectors = [embed(call, request["setting"], request["tokens"]) for call in request["calls"]]
        elapsed_ms = (clock() - started) * 1000
        np.save(request["out"], np.concatenate(vectors))
        print(json.dumps(elapsed_ms), file=answers)


if __name__ == "__main__":
    main()
