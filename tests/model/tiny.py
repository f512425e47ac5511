"""A hand-built model, small enough to work out in NumPy, and the real one's reference vectors."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from harness.model.engines.registry import open_engine
from harness.model.model import Model

SAVED = Path(__file__).parent / "saved"
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefgh"]
POSITIONS, DIM = 18, 64
_random = np.random.default_rng(0)
TABLES = {
    name: _random.normal(size=(rows, DIM)).astype(np.float32)
    for name, rows in [("input_ids", 12), ("token_type_ids", 2), ("position_ids", POSITIONS)]
}


def golden(name):
    return json.loads((Path(__file__).parent / "golden" / f"{name}.json").read_text())


def engine_for(manifest, threads=None):
    return open_engine(Model(manifest), threads)


def expected_of(name):
    """A saved model's texts, and sentence-transformers' vectors of them under each prompt."""
    document = json.loads((SAVED / name / "expected.json").read_text())
    by_prompt = document["vectors"].items()
    return document["texts"], {key or None: np.array(rows, np.float32) for key, rows in by_prompt}


def rows_of(tokenizer, texts, prompt_name=None):
    return [tokens.ids for tokens in tokenizer.encode(texts, prompt_name)]


def in_steps(engine, rows):
    return finished(engine.begin(rows))


def finished(running):
    while running.done < running.layers:
        running.step()
    return running.vectors()


def expected_states(ids, extra_inputs=(), offset=0):
    """Each token's embeddings plus the sum over the text, so that a wrong mask shows."""
    states = TABLES["input_ids"][ids]
    if "token_type_ids" in extra_inputs:
        states = states + TABLES["token_type_ids"][0]
    if "position_ids" in extra_inputs:
        states = states + TABLES["position_ids"][offset : offset + len(ids)]
    return states + states.sum(axis=0)


def write_graph(path, extra_inputs=(), output="last_hidden_state", external=False, int32=False):
    node, info = helper.make_node, helper.make_tensor_value_info
    looked_up = ["input_ids", *(name for name in extra_inputs if name in TABLES)]
    nodes = [
        *(node("Gather", [f"{name}.table", name], [f"{name}.rows"]) for name in looked_up),
        node("Sum", [f"{name}.rows" for name in looked_up], ["embedded"]),
        node("Cast", ["attention_mask"], ["mask"], to=TensorProto.FLOAT),
        node("Unsqueeze", ["mask"], ["weights"], axes=[1]),
        node("MatMul", ["weights", "embedded"], ["context"]),
        node("Add", ["embedded", "context"], ["states"]),
    ]
    pooled = output == "sentence_embedding"
    if pooled:
        nodes.append(node("Squeeze", ["context"], [output], axes=[1]))
    else:
        nodes.append(node("Identity", ["states"], [output]))
    integer = TensorProto.INT32 if int32 else TensorProto.INT64
    graph = helper.make_graph(
        nodes,
        "tiny",
        [info(n, integer, ["b", "t"]) for n in ("input_ids", "attention_mask", *extra_inputs)],
        [info(output, TensorProto.FLOAT, ["b", DIM] if pooled else ["b", "t", DIM])],
        [numpy_helper.from_array(TABLES[name], f"{name}.table") for name in looked_up],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=8)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="weights.data")


def write_model(folder, configs=None, **graph_options):
    """A model's folder. `configs` maps the names of JSON files to their contents."""
    write_graph(folder / "model.onnx", **graph_options)
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(VOCABULARY)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(VOCABULARY[:4])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": "bert", "pad_token_id": 0, "max_position_embeddings": POSITIONS}
    for name, content in ({"config.json": config} | (configs or {})).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder
