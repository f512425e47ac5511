"""Reading an ONNX file: its outputs and precision and, for a BERT encoder, its weights.

The weights are found by following the flow of data, since exporters agree on that and on no names.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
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
    ranks: dict[str, int]
    """The number of dimensions of each output; 0 where the graph does not say."""
    widths: dict[str, int]
    """The last dimension of each output; 0 where the graph does not say."""
    dtype: Dtype
    external_data: tuple[str, ...]


def read_graph(path: Path) -> GraphFacts:
    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except DecodeError:
        graph = onnx.GraphProto()
    if not graph.output:
        raise InputError(
            f"{path} is not an ONNX graph. Export or download it again; "
            "in a git clone, run `git lfs pull`."
        )
    tensors = list(_tensors(graph))
    kinds = {_DTYPES.get(t.data_type) for t in tensors if len(t.dims) > 1}
    # Quantisers leave some matrices in float32, so any narrower one decides.
    dtype: Dtype = "int8" if "int8" in kinds else "float16" if "float16" in kinds else "float32"
    locations = {e.value for t in tensors for e in t.external_data if e.key == "location"}
    shapes = {output.name: output.type.tensor_type.shape.dim for output in graph.output}
    ranks = {name: len(shape) for name, shape in shapes.items()}
    widths = {name: shape[-1].dim_value if shape else 0 for name, shape in shapes.items()}
    return GraphFacts(ranks, widths, dtype, tuple(sorted(locations)))


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from _tensors(attribute.g)


class StockGraph:
    """The nodes that one output depends on, in the order in which they run."""

    def __init__(self, path: Path, output: str) -> None:
        try:
            graph = onnx.load(path, format="protobuf").graph
        except Exception as error:  # Protobuf's and onnx's errors share no narrower base class.
            raise UnknownArchitecture(f"{path.name} is not an ONNX graph ({error})") from error
        self.inputs = {value.name for value in graph.input}
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {name: node for node in graph.node for name in node.output}
        if output not in self._producers:
            raise UnknownArchitecture(f"its graph has no output {output}")
        needed, self.nodes = {output}, list[NodeProto]()
        for node in reversed(graph.node):
            if needed.intersection(node.output):
                needed.update(node.input)
                self.nodes.append(node)
        self.nodes.reverse()
        self._consumers = defaultdict[str, list[NodeProto]](list)
        for node in self.nodes:
            for name in node.input:
                self._consumers[name].append(node)

    def of_type(self, *op_types: str) -> list[NodeProto]:
        return [node for node in self.nodes if node.op_type in op_types]

    def producer(self, name: str) -> NodeProto | None:
        return self._producers.get(name)

    def constant(self, name: str) -> NDArray[Any] | None:
        """A value that no input affects, also where the exporter left it to be folded."""
        if name in self._tensors:
            return numpy_helper.to_array(self._tensors[name])
        node = self.producer(name)
        if node is None:
            return None
        if node.op_type == "Constant":
            value = helper.get_attribute_value(node.attribute[0])
            is_tensor = isinstance(value, onnx.TensorProto)
            return numpy_helper.to_array(value) if is_tensor else np.array(value)
        if node.op_type in ("Identity", "Cast", "CastLike", "Unsqueeze", "Reshape", "Transpose"):
            value = self.constant(node.input[0])
            if value is None or node.op_type in ("Identity", "Cast", "CastLike"):
                return value
            if node.op_type == "Transpose":
                return value.transpose(attribute(node, "perm", None))
            return value.ravel() if value.size == 1 else None
        return None

    def applied(self, name: str, op_type: str) -> tuple[NDArray[Any], str] | None:
        """The constant that an `op_type` node applies to a value, and the name of the result."""
        for node in self._consumers[name]:
            if node.op_type in ("Reshape", "Identity") and node.input[0] == name:
                if found := self.applied(node.output[0], op_type):
                    return found
            elif node.op_type == op_type:
                for operand in map(self.constant, node.input):
                    if operand is not None:
                        return operand, node.output[0]
        return None

    def upstream(self, name: str, stop: Container[str] = ()) -> Iterator[NodeProto]:
        """The nodes whose values flow into `name`, nearest first, as far as operators in `stop`.

        A node that lends only its shape is left out.
        """
        queue, seen = [name], {name}
        for value in queue:
            node = self.producer(value)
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
        raise UnknownArchitecture(f"its graph has no {op_types[0]} where BERT has one")


def read_bert(path: Path, output: str, position_offset: int) -> Network:
    source = StockGraph(path, output)
    for node in source.nodes:
        if any(mark in node.op_type for mark in _QUANTISED):
            raise UnknownArchitecture(f"its graph is already quantised (it holds {node.op_type})")
    for node in source.nodes:
        if node.domain not in ("", "ai.onnx"):
            raise UnknownArchitecture(
                f"its graph holds the fused or custom operator {node.op_type}"
            )
    denses = [node for node in source.of_type(*_PRODUCTS) if _is_dense(source, node)]
    norms = [norm for node in source.nodes if (norm := _norm(source, node))]
    attentions = source.of_type("Softmax", "Attention")
    count = len(attentions)
    if not count or (len(denses), len(norms)) != (6 * count, 2 * count + 1):
        raise UnknownArchitecture(
            f"its architecture is unknown: {count} attention layers with {len(denses)} dense "
            f"layers and {len(norms)} layer norms, where BERT has 6 and 2 for each, and 1 norm more"
        )
    words, positions = _embeddings(source, len(norms[0].scale), position_offset)
    layers = tuple(
        _layer(source, node, denses[6 * at : 6 * at + 6], norms[2 * at + 1 : 2 * at + 3])
        for at, node in enumerate(attentions)
    )
    return Network(
        words=words,
        positions=positions,
        embedding_norm=norms[0],
        max_length=len(positions),
        depth=count,
        layer=layers.__getitem__,
    )


def _embeddings(source: StockGraph, hidden: int, position_offset: int) -> tuple[Floats, Floats]:
    if source.of_type("CumSum"):
        raise UnknownArchitecture(
            "its architecture is unknown: positions depend on the tokens, as in RoBERTa and MPNet"
        )
    words, others = [], []
    for node in source.of_type("Gather"):
        table = source.constant(node.input[0])
        if table is not None and table.ndim == 2 and table.dtype.kind == "f":
            feeders = [node, *source.upstream(node.input[1])]
            if any("input_ids" in feeder.input for feeder in feeders):
                words.append(table)
            else:
                others.append(table)
    tables = words + others
    if len(words) != 1 or len(others) not in (1, 2) or {t.shape[1] for t in tables} != {hidden}:
        raise UnknownArchitecture(
            "its architecture is unknown: its embeddings are not BERT's word, position and type"
        )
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
        raise UnknownArchitecture("its architecture is unknown: its attention is not BERT's")
    q, k, v, output, up, down = (_dense(source, node) for node in (query, key, *rest, *denses[3:]))
    hidden, inner = len(norms[0].scale), up.weight.shape[1]
    shapes = [dense.weight.shape for dense in (q, k, v, output, up, down)]
    if shapes != [(hidden, hidden)] * 4 + [(hidden, inner), (inner, hidden)]:
        raise UnknownArchitecture(f"its architecture is unknown: a layer's sizes are {shapes}")
    heads = attribute(attention, "q_num_heads", 0) or _heads(source, scores.input[0], hidden)
    feed_forward = FeedForward(up, _activation(source, denses[5]), down)
    return Layer(Attention(q, k, v, output, heads), norms[0], feed_forward, norms[1])


def _heads(source: StockGraph, query: str, hidden: int) -> int:
    """Count the heads, from the queries' shape [batch, tokens, heads, size]. One may be -1."""
    shape = source.nearest(query, "Reshape").input[1]
    whole, parts = source.constant(shape), source.producer(shape)
    if whole is not None:
        given = list(whole)
    else:
        pieces = map(source.constant, parts.input if parts else [])
        given = [size for piece in pieces for size in ([-1] if piece is None else piece.ravel())]
    heads, size = map(int, [-1, -1, *given][-2:])
    heads = hidden // size if size > 0 else heads
    if heads < 1 or hidden % heads:
        raise UnknownArchitecture("its graph does not show how many attention heads it has")
    return heads


def _activation(source: StockGraph, down: NodeProto) -> Activation:
    for node in source.upstream(down.input[0], stop=_PRODUCTS):
        if node.op_type == "Tanh" or attribute(node, "approximate", b"") == b"tanh":
            return "gelu-tanh"
        if node.op_type in ("Erf", "Gelu"):
            return "gelu"
        if node.op_type == "Relu":
            return "relu"
    raise UnknownArchitecture("its architecture is unknown: its activation is not GELU or ReLU")


def _is_dense(source: StockGraph, product: NodeProto) -> bool:
    weight = source.constant(product.input[1])
    return weight is not None and weight.ndim == 2


def _dense(source: StockGraph, product: NodeProto) -> Dense:
    weight = source.constant(product.input[1])
    if weight is None:
        raise UnknownArchitecture("its architecture is unknown: its attention is not BERT's")
    if attribute(product, "transB", 0):
        weight = weight.T
    if len(product.input) > 2:
        bias = source.constant(product.input[2])
    else:
        added = source.applied(product.output[0], "Add")
        bias = added[0] if added else None
    return Dense(weight, _or_zeros(bias, weight.shape[1]))


def _norm(source: StockGraph, node: NodeProto) -> Norm | None:
    """The layer norm at a node: one operator from opset 17 on, and before that spelled out."""
    if node.op_type == "LayerNormalization":
        scale, bias = (*map(source.constant, node.input[1:]), None)[:2]
        epsilon = attribute(node, "epsilon", 1e-5)
        return None if scale is None else Norm(scale, _or_zeros(bias, len(scale)), epsilon)
    root = source.producer(node.input[1]) if node.op_type == "Div" else None
    if root is None or root.op_type != "Sqrt" or not (variance := source.producer(root.input[0])):
        return None
    epsilons = [value for value in map(source.constant, variance.input) if value is not None]
    scaled = source.applied(node.output[0], "Mul")
    if variance.op_type != "Add" or not epsilons or not scaled:
        return None
    added = source.applied(scaled[1], "Add")
    bias = _or_zeros(added[0] if added else None, scaled[0].size)
    return Norm(scaled[0].ravel(), bias, float(epsilons[0].item()))


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    found = (helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)


def _or_zeros(bias: Floats | None, size: int) -> Floats:
    """Return the bias, or zeros: an optimising exporter drops a bias that is all zeros."""
    if bias is not None and bias.size != size:
        raise UnknownArchitecture("its architecture is unknown: a bias has another layer's size")
    return np.zeros(size, np.float32) if bias is None else bias.ravel()
