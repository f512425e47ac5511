"""What an ONNX file says of itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from harness.model.manifest import Dtype
from harness.system.errors import InputError

_DTYPES: dict[int, Dtype] = {
    onnx.TensorProto.FLOAT16: "float16",
    onnx.TensorProto.INT8: "int8",
    onnx.TensorProto.UINT8: "int8",
}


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
