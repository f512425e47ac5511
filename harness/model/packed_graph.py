"""The packed graph: every dense layer is one product over all tokens, and only attention loops.

Inputs: `ids` and `positions` for each token, and `groups`, a row of (texts, length) for each run
of equally long texts. Output: `states`, a row for each token, or under CLS pooling for each text.

States stay two-dimensional, which keeps ONNX Runtime from fusing a sum and a layer norm into
SkipLayerNormalization: that kernel takes five times as long as the two apart.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from harness.files.atomic import atomic_writer, write_atomically
from harness.model.manifest import Manifest
from harness.model.packed import WEIGHTS_FILE
from harness.model.packed_int8 import Int8Products
from harness.model.packed_weights import Bert, Layer, Norm
from harness.model.packed_writer import GraphWriter
from harness.model.pooling import Floats

_LOOP_INPUTS = (
    helper.make_tensor_type_proto(TensorProto.INT64, []),
    helper.make_tensor_type_proto(TensorProto.BOOL, []),
    helper.make_sequence_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, None)),
)


class FloatProducts:
    """Rows times weights. The methods differ in what the rows are, which matters in int8."""

    def __init__(self, op: GraphWriter) -> None:
        self._op = op

    def of_rows(self, rows: str, weight: Floats) -> str:
        return self._op("MatMul", rows, weight)

    def of_normed(self, states: str, weight: Floats, norm: Norm) -> str:
        return self.of_rows(states, weight)

    of_states = of_activations = of_rows


Products = FloatProducts | Int8Products


@dataclass(frozen=True)
class _Groups:
    """Values that every layer's attention shares. Each of the first three has a row a group."""

    starts: str
    ends: str
    shapes: str
    count: str
    is_one: str
    first_shape: str


def write_graph(bert: Bert, manifest: Manifest, path: Path) -> None:
    hidden = bert.words.shape[1]
    with atomic_writer(path.with_name(WEIGHTS_FILE)) as weights:
        op = GraphWriter(weights, WEIGHTS_FILE)

        def choose_products(rows: str) -> Products:
            return Int8Products(op, rows) if manifest.quantize else FloatProducts(op)

        products = choose_products("ids")
        groups = _groups(op, hidden)
        words = op("Gather", bert.words, "ids")
        states = _norm(op, words, op("Gather", bert.positions, "positions"), bert.norm)
        for layer in bert.layers:
            context = _attention(op, products, states, layer, groups)
            if manifest.pooling == "cls" and layer is bert.layers[-1]:
                # From here on no token affects another, and only each text's first is wanted.
                is_first = op("Equal", "positions", np.int32(0))
                states, context = (op("Compress", x, is_first, axis=0) for x in (states, context))
                products = choose_products(states)
            states = _feed_forward(op, products, states, context, layer)
        op("Identity", states, name="states")
    value = helper.make_tensor_value_info
    inputs = [
        value("ids", TensorProto.INT32, ["tokens"]),
        value("positions", TensorProto.INT32, ["tokens"]),
        value("groups", TensorProto.INT64, ["groups", 2]),
    ]
    write_atomically(path, op.serialize(inputs, value("states", TensorProto.FLOAT, [None, hidden])))


def _groups(op: GraphWriter, hidden: int) -> _Groups:
    sizes = op("ReduceProd", "groups", [1])
    ends = op("CumSum", sizes, 0)
    shapes = op("Pad", "groups", [0, 0, 0, 1], hidden)
    count = op("Size", sizes)
    return _Groups(
        op("Sub", ends, sizes), ends, shapes, count, op("Equal", count, 1), op("Gather", shapes, 0)
    )


def _attention(
    op: GraphWriter,
    products: Products,
    states: str,
    layer: Layer,
    groups: _Groups,
) -> str:
    """Without the keys' bias, which softmax cancels, and the values', which is added later."""
    denses = (layer.query, layer.key, layer.value)
    query, key, value = (products.of_states(states, dense.weight) for dense in denses)
    whole = [op("Add", query, layer.query.bias), key, value]

    def attend(parts: list[str], shape: str) -> str:
        shaped = [op("Reshape", part, shape) for part in parts]
        context = op("Attention", *shaped, q_num_heads=layer.heads, kv_num_heads=layer.heads)
        return op("Flatten", context, axis=2)

    def step(index: str, go_on: str, done: str) -> list[str]:
        start, end, shape = (
            op("Gather", table, index) for table in (groups.starts, groups.ends, groups.shapes)
        )
        context = attend([op("Slice", part, start, end) for part in whole], shape)
        return [op("Identity", go_on), op("SequenceInsert", done, context)]

    def each_group() -> list[str]:
        body = op.subgraph(step, _LOOP_INPUTS)
        contexts = op("Loop", groups.count, "", op("SequenceEmpty"), body=body)
        return [op("ConcatFromSequence", contexts, axis=0)]

    one_group = op.subgraph(lambda: [attend(whole, groups.first_shape)])
    return op("If", groups.is_one, then_branch=one_group, else_branch=op.subgraph(each_group))


def _feed_forward(
    op: GraphWriter, products: Products, states: str, context: str, layer: Layer
) -> str:
    # Attention's weights sum to one, so the values' bias passes through it unchanged.
    passed = (layer.value.bias[:, None] * layer.output.weight.astype(np.float64)).sum(axis=0)
    bias = (layer.output.bias + passed).astype(np.float32)
    attended = op("Add", products.of_rows(context, layer.output.weight), bias)
    states = _norm(op, attended, states, layer.attention_norm)
    inner = products.of_normed(states, layer.up.weight, layer.attention_norm)
    inner = op("Add", inner, layer.up.bias)
    if layer.activation == "relu":
        inner = op("Relu", inner)
    else:
        inner = op("Gelu", inner, approximate="none" if layer.activation == "gelu" else "tanh")
    outer = op("Add", products.of_activations(inner, layer.down.weight), layer.down.bias)
    return _norm(op, outer, states, layer.final_norm)


def _norm(op: GraphWriter, rows: str, skip: str, norm: Norm) -> str:
    total = op("Add", rows, skip)
    return op("LayerNormalization", total, norm.scale, norm.bias, epsilon=norm.epsilon)
