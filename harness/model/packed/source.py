"""A stock ONNX graph, seen as data flow. Exporters agree on that, and on no names."""

from collections import defaultdict
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from harness.model.architectures.network import UnknownArchitecture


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


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    found = (helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)
