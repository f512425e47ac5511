"""The packed graph, written with stock ONNX Runtime operators."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from harness.files.atomic import atomic_writer, write_atomically
from harness.model.manifest import Manifest
from harness.model.packed import WEIGHTS_FILE
from harness.model.packed_weights import Bert, Dense, Norm

MS = "com.microsoft"


class Writer:
    def __init__(self, weights: BinaryIO) -> None:
        self.nodes: list[Any] = []
        self.tensors: list[Any] = []
        self.count = 0
        self.weights = weights

    def name(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def const(self, value: Any) -> str:
        value = np.asarray(value)
        if value.nbytes < 65536:
            tensor = numpy_helper.from_array(value, self.name())
        else:
            self.weights.write(bytes(-self.weights.tell() % 65536))
            tensor = TensorProto(
                name=self.name(),
                dims=value.shape,
                data_location=TensorProto.EXTERNAL,
                data_type=helper.np_dtype_to_tensor_dtype(value.dtype),
            )
            for key, entry in (
                ("location", WEIGHTS_FILE),
                ("offset", self.weights.tell()),
                ("length", value.nbytes),
            ):
                tensor.external_data.add(key=key, value=str(entry))
            self.weights.write(np.ascontiguousarray(value).data)
        self.tensors.append(tensor)
        return tensor.name

    def op(self, kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        names = [self.name() for _ in range(outputs)]
        given = [each if isinstance(each, str) else self.const(each) for each in inputs]
        domain, _, kind = kind.rpartition(":")
        self.nodes.append(
            helper.make_node(kind, given, names, domain=MS if domain else "", **attributes)
        )
        return names[0] if outputs == 1 else names


def write_graph(bert: Bert, manifest: Manifest, path: Path) -> None:
    info = helper.make_tensor_value_info
    with atomic_writer(path.with_name(WEIGHTS_FILE)) as weights:
        w = Writer(weights)

        def product(x: str, weight: Any) -> Any:
            if not manifest.quantize:
                return w.op("MatMul", x, weight)
            columns = np.maximum(np.abs(weight).max(axis=0), 1e-12) / np.float32(63)
            top = w.op("Max", w.op("ReduceMax", w.op("Abs", x), axes=[-1]), np.float32(1e-12))
            q = w.op("QuantizeLinear", w.op("Div", x, top), np.float32(1 / 127), np.uint8(128))
            y = w.op(
                "ms:MatMulIntegerToFloat",
                q,
                np.rint(weight / columns).astype(np.int8),
                np.float32(1 / 127),
                columns,
                np.uint8(128),
            )
            return w.op("Mul", y, top)

        def norm(x: str, skip: str, n: Norm, *bias: Any) -> Any:
            return w.op(
                "ms:SkipLayerNormalization", x, skip, n.scale, n.bias, *bias, epsilon=n.epsilon
            )

        hidden = bert.words.shape[1]
        sizes = w.op("ReduceProd", "groups", axes=[1], keepdims=0)
        shapes = w.op(
            "SplitToSequence", w.op("Pad", "groups", [0, 0, 0, 1], np.int64(-1)), keepdims=0
        )
        x = norm(
            w.op("Gather", bert.words, "ids"),
            w.op("Gather", bert.positions, "positions"),
            bert.norm,
        )
        for layer in bert.layers:
            parts: list[Dense] = [layer.query, layer.key, layer.value]
            qkv = w.op(
                "Add",
                product(x, np.hstack([d.weight for d in parts])),
                np.hstack([d.bias for d in parts]),
            )
            outer, w.nodes = w.nodes, []
            a, s = w.name(), w.name()
            q, k, v = w.op("Split", w.op("Reshape", a, s), axis=2, outputs=3)
            o = w.op(
                "Reshape",
                w.op("ms:MultiHeadAttention", q, k, v, num_heads=layer.heads),
                [-1, hidden],
            )
            body = helper.make_graph(
                w.nodes,
                "attention",
                [info(a, 1, [None, 3 * hidden]), info(s, 7, [3])],
                [info(o, 1, [None, hidden])],
            )
            w.nodes = outer
            context = w.op(
                "ConcatFromSequence",
                w.op("SequenceMap", w.op("SplitToSequence", qkv, sizes), shapes, body=body),
                axis=0,
            )
            x = norm(
                product(context, layer.output.weight), x, layer.attention_norm, layer.output.bias
            )
            up = product(x, layer.up.weight)
            if layer.activation == "relu":
                up = w.op("Relu", w.op("Add", up, layer.up.bias))
            else:
                up = w.op(
                    "ms:BiasGelu" if layer.activation == "gelu" else "ms:FastGelu",
                    up,
                    layer.up.bias,
                )
            x = norm(product(up, layer.down.weight), x, layer.final_norm, layer.down.bias)
    w.nodes[-1].output[0] = "states"
    graph = helper.make_graph(
        w.nodes,
        "packed",
        [
            info("ids", 6, ["tokens"]),
            info("positions", 6, ["tokens"]),
            info("groups", 7, ["groups", 2]),
        ],
        [info("states", 1, ["tokens", hidden])],
        w.tensors,
    )
    model = helper.make_model(
        graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(MS, 1)]
    )
    write_atomically(path, model.SerializeToString())
