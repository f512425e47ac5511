"""ONNX graphs written as nested calls, with their large weights in one file beside them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

CONTRIB = "com.microsoft"
_OPSET = 23
_IR_VERSION = 11
_PAGE_BYTES = 1 << 16  # A multiple of every page size, so that ONNX Runtime can map the weights.
_LINE_BYTES = 64
_LOOP_INPUTS = (
    helper.make_tensor_type_proto(TensorProto.INT64, []),
    helper.make_tensor_type_proto(TensorProto.BOOL, []),
    helper.make_sequence_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, None)),
)

Operand = Any
"""The name of a value in the graph, a constant, or None for an input that is left out."""


class GraphWriter:
    """Collects nodes, of which any number of graphs can be cut."""

    def __init__(self, weights: BinaryIO, weights_name: str) -> None:
        self._weights = weights
        self._weights_name = weights_name
        self._nodes: list[NodeProto] = []
        self._declared: dict[str, ValueInfoProto] = {}
        self._tensors: list[TensorProto] = []
        self.stored: dict[object, tuple[int, NDArray[Any]]] = {}
        """Each array's offset, by its place in memory. It keeps them alive until it is cleared."""
        self._names = (f"v{number}" for number in count())

    def __call__(self, op_type: str, *operands: Operand, name: str = "", **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        inputs = [self.constant(each) for each in operands]
        while inputs and not inputs[-1]:
            inputs.pop()
        name = name or next(self._names)
        self._nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def constant(self, given: Operand) -> str:
        """The name by which nodes refer to an operand."""
        if given is None or isinstance(given, str):
            return given or ""
        value, name = np.asarray(given), next(self._names)
        is_small = value.nbytes < _PAGE_BYTES
        tensor = numpy_helper.from_array(value, name) if is_small else self._external(value, name)
        self._tensors.append(tensor)
        return name

    def store(self, value: NDArray[Any]) -> int:
        """Put an array in the weights' file, once for all who use it, and return its offset."""
        value = value.squeeze()
        place = value.ctypes.data, value.dtype, value.shape, value.strides
        if place not in self.stored:
            alignment = _LINE_BYTES if value.nbytes < _PAGE_BYTES else _PAGE_BYTES
            self._weights.write(bytes(-self._weights.tell() % alignment))
            self.stored[place] = self._weights.tell(), value
            self._weights.write(np.ascontiguousarray(value).data)
        return self.stored[place][0]

    def declare(self, name: str, shape: Sequence[int | None]) -> str:
        """State the sizes of a float32 value, where ONNX cannot infer them."""
        self._declared[name] = helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        return name

    def branch(self, condition: str, then: Callable[[], str], otherwise: Callable[[], str]) -> str:
        """The value of `then` or of `otherwise`. Only the chosen one's nodes run."""
        yes, no = self._subgraph(lambda: [then()]), self._subgraph(lambda: [otherwise()])
        return self("If", condition, then_branch=yes, else_branch=no)

    def loop(self, times: str, part: Callable[[str], str], axis: int) -> str:
        """The value of `part` for each index below `times`, joined along an axis."""

        def step(index: str, go_on: str, done: str) -> list[str]:
            made = part(index)
            return [self("Identity", go_on), self("SequenceInsert", done, made)]

        body = self._subgraph(step, _LOOP_INPUTS)
        parts = self("Loop", times, None, self("SequenceEmpty"), body=body)
        return self("ConcatFromSequence", parts, axis=axis)

    def serialize(self, inputs: Sequence[ValueInfoProto], *outputs: ValueInfoProto) -> bytes:
        """The graph that leads to `outputs`, from those of `inputs` that it needs."""
        self._weights.flush()
        graph, needed = self._cut(inputs, outputs)
        del graph.input[:]
        graph.input.extend(value for value in inputs if value.name in needed)
        graph.initializer.extend(tensor for tensor in self._tensors if tensor.name in needed)
        opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(CONTRIB, 1)]
        model = helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=opsets)
        return bytes(model.SerializeToString())

    def _subgraph(
        self, body: Callable[..., Sequence[str]], inputs: Sequence[TypeProto] = ()
    ) -> GraphProto:
        """The nodes that `body` adds, as a branch or a loop. It is given its inputs' names."""
        outer, self._nodes = self._nodes, []
        values = [helper.make_value_info(next(self._names), kind) for kind in inputs]
        outputs = body(*(value.name for value in values))
        graph, _ = self._cut(values, list(map(helper.make_empty_tensor_value_info, outputs)))
        self._nodes = outer
        return graph

    def _cut(
        self, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]
    ) -> tuple[GraphProto, set[str]]:
        """The nodes between these values, and the names of all values that they read."""
        given, needed = ({value.name for value in values} for values in (inputs, outputs))
        nodes: list[NodeProto] = []
        for node in reversed(self._nodes):
            if node.output[0] in needed and node.output[0] not in given:
                needed.update(_reads(node))
                nodes.insert(0, node)
        declared = [self._declared[n.output[0]] for n in nodes if n.output[0] in self._declared]
        graph = helper.make_graph(nodes, next(self._names), inputs, outputs, value_info=declared)
        return graph, needed

    def _external(self, value: NDArray[Any], name: str) -> TensorProto:
        tensor = TensorProto(
            name=name,
            dims=value.shape,
            data_type=helper.np_dtype_to_tensor_dtype(value.dtype),
            data_location=TensorProto.EXTERNAL,
        )
        tensor.external_data.add(key="location", value=self._weights_name)
        tensor.external_data.add(key="offset", value=str(self.store(value)))
        tensor.external_data.add(key="length", value=str(value.nbytes))
        return tensor


def _reads(node: NodeProto) -> Iterator[str]:
    """A node's inputs, and those of the nodes in its branches and loops."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)
