"""Reading an ONNX file: its outputs and precision and, for a BERT encoder, its weights.

The weights are found by following the flow of data, since exporters agree on that and on no names.
That may mistake another network for BERT, so the builder compares the vectors afterwards.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from harness.model.architectures.network import (
    Activation,
    Attention,
    Dense,
    FeedForward,
    Layer,
    Network,
    Norm,
    UnknownArchitecture,
)
from harness.model.manifest import Dtype
from harness.model.pooling import Floats
from harness.system.errors import InputError

_DTYPES: dict[int, Dtype] = {
    onnx.TensorProto.FLOAT16: "float16",
    onnx.TensorProto.INT8: "int8",
    onnx.TensorProto.UINT8: "int8",
}
_PRODUCTS = ("MatMul", "Gemm")
_QUANTISED = ("Quantize", "Dequantize", "Integer", "QLinear", "QAttention", "QGemm", "NBits")


@dataclass(frozen=True)
class GraphFacts:
    shapes: dict[str, list[int]]
    """Of the outputs. A size is 0, and a shape is empty, where the graph does not say."""
    dtype: Dtype
    external_data: tuple[str, ...]


def _load(path: Path, with_weights: bool) -> onnx.GraphProto:
    try:
        graph = onnx.load(path, format="protobuf", load_external_data=with_weights).graph
        if graph.output:
            return graph
        cause = "it has no output"
    except Exception as error:  # Protobuf's and onnx's errors share no narrower base class.
        cause = str(error)
    raise InputError(
        f"{path} is not an ONNX graph ({cause}). Export or download it again; "
        "in a git clone, run `git lfs pull`."
    )


def read_graph(path: Path) -> GraphFacts:
    graph = _load(path, with_weights=False)
    tensors = list(_tensors(graph))
    kinds = {_DTYPES.get(t.data_type) for t in tensors if len(t.dims) > 1}
    # Quantisers leave some matrices in float32, so any narrower one decides.
    dtype: Dtype = "int8" if "int8" in kinds else "float16" if "float16" in kinds else "float32"
    locations = {e.value for t in tensors for e in t.external_data if e.key == "location"}
    shapes = {o.name: [d.dim_value for d in o.type.tensor_type.shape.dim] for o in graph.output}
    return GraphFacts(shapes, dtype, tuple(sorted(locations)))


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from _tensors(attribute.g)


class _NotBert(UnknownArchitecture):
    def __init__(self, cause: str) -> None:
        super().__init__(f"its architecture is unknown: {cause}")


class StockGraph:
    """The nodes that one output depends on, in the order in which they run."""

    def __init__(self, path: Path, output: str) -> None:
        graph = _load(path, with_weights=True)
        self.inputs = {value.name for value in graph.input}
        self.producers = {name: node for node in graph.node for name in node.output}
        if output not in self.producers:
            raise UnknownArchitecture(f"its graph has no output {output}")
        needed = {node.output[0] for node in self.upstream(output)}
        self.nodes = [node for node in graph.node if node.output[0] in needed]
        self.constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        """The values that no input affects, also where the exporter left them to be folded."""
        for node in graph.node:
            if (value := self._folded(node)) is not None:
                self.constants[node.output[0]] = value

    def of_type(self, *op_types: str) -> list[NodeProto]:
        return [node for node in self.nodes if node.op_type in op_types]

    def operands(self, node: NodeProto) -> list[NDArray[Any]]:
        """Those of a node's inputs that are constants."""
        return [self.constants[name] for name in node.input if name in self.constants]

    def upstream(self, name: str, stop: Container[str] = ()) -> Iterator[NodeProto]:
        """The nodes whose values flow into `name`, nearest first, as far as operators in `stop`.

        A node that lends only its shape is left out.
        """
        queue, seen = [name], {name}
        for value in queue:
            node = self.producers.get(value)
            if node is None or node.op_type == "Shape":
                continue
            yield node
            if node.op_type not in stop:
                queue += [each for each in dict.fromkeys(node.input) if each not in seen]
                seen.update(node.input)

    def nearest(self, name: str, *op_types: str) -> NodeProto:
        for node in self.upstream(name):
            if node.op_type in op_types:
                return node
        raise _NotBert(f"its graph has no {op_types[0]} where BERT has one")

    def weight_and_bias(self, node: NodeProto) -> tuple[Floats, Floats]:
        """A dense layer's or a norm's weights. An optimising exporter drops a bias of zeros."""
        weight, *biases = self.operands(node)
        weight = weight.T if attribute(node, "transB", 0) else weight
        results = {node.output[0]}
        for later in self.of_type("Reshape", "Identity", "Add"):
            if later.op_type != "Add" and later.input[0] in results:
                results.add(later.output[0])
            elif later.op_type == "Add" and results.intersection(later.input):
                biases += self.operands(later)
        bias = biases[0].ravel() if biases else np.zeros(weight.shape[-1], np.float32)
        if len(bias) != weight.shape[-1]:
            raise _NotBert("a bias has another layer's size")
        return weight, bias

    def _folded(self, node: NodeProto) -> NDArray[Any] | None:
        if node.op_type == "Constant":
            given = helper.get_attribute_value(node.attribute[0])
            is_tensor = isinstance(given, onnx.TensorProto)
            return numpy_helper.to_array(given) if is_tensor else np.array(given)
        value = self.constants.get(node.input[0]) if node.input else None
        if value is None or node.op_type in ("Identity", "Cast", "CastLike"):
            return value
        if node.op_type == "Transpose":
            return value.transpose(attribute(node, "perm", None))
        is_scalar = node.op_type in ("Unsqueeze", "Reshape") and value.size == 1
        return value.ravel() if is_scalar else None


def read_bert(path: Path, output: str, position_offset: int) -> Network:
    source = StockGraph(path, output)
    for kind in (node.op_type for node in source.nodes):
        if any(mark in kind for mark in _QUANTISED):
            raise UnknownArchitecture(f"its graph is already quantised (it holds {kind})")
    for kind in (node.op_type for node in source.nodes if node.domain not in ("", "ai.onnx")):
        raise UnknownArchitecture(f"its graph holds the fused or custom operator {kind}")
    products = source.of_type(*_PRODUCTS)
    denses = [node for node in products if np.ndim(source.constants.get(node.input[1], 0)) == 2]
    norms = [norm for node in source.nodes if (norm := _norm(source, node))]
    attentions = source.of_type("Softmax", "Attention")
    count = len(attentions)
    if not count or (len(denses), len(norms)) != (6 * count, 2 * count + 1):
        raise _NotBert(
            f"{count} attention layers with {len(denses)} dense layers and {len(norms)} layer "
            "norms, where BERT has 6 and 2 for each, and 1 norm more"
        )
    words, positions = _embeddings(source, len(norms[0].scale), position_offset)
    layers = [
        _layer(source, node, denses[6 * at : 6 * at + 6], norms[2 * at + 1 : 2 * at + 3])
        for at, node in enumerate(attentions)
    ]
    layer = layers.__getitem__
    return Network(words, len(positions), count, layer, positions, embedding_norm=norms[0])


def _embeddings(source: StockGraph, hidden: int, position_offset: int) -> tuple[Floats, Floats]:
    if source.of_type("CumSum"):
        raise _NotBert("positions depend on the tokens, as in RoBERTa and MPNet")
    words, others = list[Floats](), list[Floats]()
    for node in source.of_type("Gather"):
        table = source.constants.get(node.input[0])
        if table is not None and table.ndim == 2 and table.dtype.kind == "f":
            reads_ids = any("input_ids" in each.input for each in source.upstream(node.output[0]))
            (words if reads_ids else others).append(table)
    widths = {table.shape[1] for table in words + others}
    if len(words) != 1 or len(others) not in (1, 2) or widths != {hidden}:
        raise _NotBert("its embeddings are not BERT's word, position and type")
    if words[0].dtype != np.float32:
        raise UnknownArchitecture(f"its weights are {words[0].dtype}")
    *types, positions = sorted(others, key=len)
    if "position_ids" in source.inputs:
        positions = positions[position_offset:]
    return words[0], positions + types[0][0] if types else positions


def _layer(
    source: StockGraph, attention: NodeProto, denses: list[NodeProto], norms: list[Norm]
) -> Layer:
    is_fused = attention.op_type == "Attention"
    scores = attention if is_fused else source.nearest(attention.input[0], "MatMul")
    query, key = (source.nearest(name, *_PRODUCTS) for name in scores.input[:2])
    rest = [node for node in denses[:3] if node not in (query, key)]
    if len(rest) != 1:
        raise _NotBert("its attention is not BERT's")
    found = [Dense(*source.weight_and_bias(node)) for node in (query, key, *rest, *denses[3:])]
    q, k, v, output, up, down = found
    hidden, inner = len(norms[0].scale), up.weight.shape[1]
    shapes = [dense.weight.shape for dense in found]
    if shapes != [(hidden, hidden)] * 4 + [(hidden, inner), (inner, hidden)]:
        raise _NotBert(f"a layer's sizes are {shapes}")
    heads = attribute(attention, "q_num_heads", 0) or _heads(source, scores.input[0], hidden)
    feed_forward = FeedForward(up, _activation(source, denses[5]), down)
    return Layer(Attention(q, k, v, output, heads), norms[0], feed_forward, norms[1])


def _heads(source: StockGraph, query: str, hidden: int) -> int:
    """Count the heads, from the queries' shape [batch, tokens, heads, size]. One may be -1."""
    shape = source.nearest(query, "Reshape").input[1]
    joined = None if shape in source.constants else source.producers.get(shape)
    pieces = (source.constants.get(name, -1) for name in (joined.input if joined else [shape]))
    heads, size = map(int, np.hstack([-1, -1, *pieces])[-2:])
    heads = hidden // size if size > 0 else heads
    if heads < 1 or hidden % heads:
        raise UnknownArchitecture("its graph does not show how many attention heads it has")
    return heads


def _activation(source: StockGraph, down: NodeProto) -> Activation:
    for node in source.upstream(down.input[0], stop=_PRODUCTS):
        if node.op_type == "Tanh" or attribute(node, "approximate", b"") == b"tanh":
            return "gelu-tanh"
        if node.op_type in ("Erf", "Gelu", "Relu"):
            return "relu" if node.op_type == "Relu" else "gelu"
    raise _NotBert("its activation is not GELU or ReLU")


def _norm(source: StockGraph, node: NodeProto) -> Norm | None:
    """The layer norm at a node: one operator from opset 17 on, and before that spelled out.

    There it is known by its scale, since nothing else in BERT is multiplied by a vector.
    """
    if node.op_type not in ("LayerNormalization", "Mul"):
        return None
    floats = [each for each in source.operands(node) if each.ndim and each.dtype.kind == "f"]
    if not any(each.size == each.shape[-1] > 1 for each in floats):
        return None
    epsilon = attribute(node, "epsilon", 1e-5)
    if node.op_type == "Mul":
        variance = source.nearest(source.nearest(node.output[0], "Sqrt").input[0], "Add")
        epsilon = sum(float(each.flat[0]) for each in source.operands(variance))
    scale, bias = source.weight_and_bias(node)
    return Norm(scale.ravel(), bias, epsilon)


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    found = (helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)
