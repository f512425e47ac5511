"""Writing and compiling a layer as three graphs: before attention, attention, and after it.

The first and the last take a row for each token, and hold the weights. Attention has none, so all
layers share its graph, and the kernels that OpenVINO compiles for each length.

In bfloat16, OpenVINO leaves in float32 whatever reaches an output without passing a product. Cut
this way, that is the states from layer to layer, with their sums and norms, and the heads' norms
and rotation. Positions and the rotation's angles are worked out in NumPy.

This is the one place that imports OpenVINO and sets its options.
"""

import sys
from functools import cache
from importlib import import_module
from threading import Lock
from typing import Any, Literal

import numpy as np

from harness.model.architectures.network import Activation, Attention, Dense, Layer, Network, Norm
from harness.model.pooling import Floats
from harness.system.errors import MachineError

Precision = Literal["f32", "bf16"]
_REPORTER = "openvino_telemetry"
_KERNELS_KEPT = 512
"""By each graph. OpenVINO compiles some for each new shape, and would keep 5,000."""
Node = Any


def _import_without_reports() -> Any:
    """Import OpenVINO with its usage reporter hidden, or the import would send a report."""
    before = {_REPORTER: sys.modules[_REPORTER]} if _REPORTER in sys.modules else {}
    sys.modules[_REPORTER] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    except ImportError as error:
        raise MachineError(f"cannot import OpenVINO: {error}. Install it again.") from error
    finally:
        del sys.modules[_REPORTER]
        sys.modules.update(before)


ov = _import_without_reports()
op = ov.opset13
# The subclass's `infer` wraps its results in dictionaries, which takes as long as a small graph.
_infer = ov._pyopenvino.InferRequest.infer


@cache
def core() -> Any:
    return ov.Core()


def has_bfloat16() -> bool:
    """Whether the CPU has bfloat16. Without it, OpenVINO silently emulates it or runs float32."""
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class Graph:
    """A compiled graph. It runs on its caller's thread, for one caller at a time."""

    def __init__(self, model: Any, precision: Precision, threads: int) -> None:
        options = {
            "INFERENCE_PRECISION_HINT": precision,  # The default is bfloat16 where a CPU has it.
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": 1,
            "ENABLE_HYPER_THREADING": True,  # Or it would use fewer threads than it is given.
            "ENABLE_CPU_PINNING": False,  # Every worker would choose the same CPU.
            "CPU_RUNTIME_CACHE_CAPACITY": str(_KERNELS_KEPT),
        }
        self.compiled = core().compile_model(model, "CPU", options)
        self._request, self._lock = self.compiled.create_infer_request(), Lock()

    def run(self, inputs: list[Floats], outputs: list[Floats]) -> None:
        """Run the graph on the arrays where they lie, so each must be contiguous."""
        request = self._request
        with self._lock:
            for place, array in enumerate(inputs):
                request.set_input_tensor(place, ov.Tensor(array, True))
            for place, array in enumerate(outputs):
                request.set_output_tensor(place, ov.Tensor(array, True))
            _infer(request, {}, True, False)


def before_attention(network: Network, layer: Layer) -> Any:
    """Write the graph from states, and any rotation's tables, to queries, keys and values."""
    attention, states = layer.attention, _input(-1, network.words.shape[1])
    size = attention.head_size
    waves = [_input(-1, 1, size // 2), _input(-1, 1, size // 2)] if attention.rotary_base else []
    entered = _norm(states, layer.attention_norm) if network.norm_first else states
    queries, keys, values = (
        op.reshape(_dense(entered, dense), [0, dense.weight.shape[1] // size, size], True)
        for dense in (attention.query, attention.key, attention.value)
    )
    if attention.head_norms:
        queries, keys = map(_norm, (queries, keys), attention.head_norms)
    if waves:
        queries, keys = _rotate(queries, *waves), _rotate(keys, *waves)
    if attention.key_heads != attention.heads:
        shared = np.arange(attention.heads) // (attention.heads // attention.key_heads)
        keys, values = op.gather(keys, shared, 1), op.gather(values, shared, 1)
    return ov.Model([queries, keys, values], [states, *waves])


def attend(attention: Attention, biased: bool) -> Any:
    """Write attention for [texts, length, heads, size], with any bias added to the scores.

    OpenVINO fuses the products and the softmax into one kernel.
    """
    inputs = [_input(-1, -1, attention.heads, attention.head_size) for _ in range(3)]
    queries, keys, values = (op.transpose(each, [0, 2, 1, 3]) for each in inputs)
    scores = op.multiply(_product(queries, keys), np.float32(attention.head_size**-0.5))
    if biased:
        inputs.append(_input(-1, -1, -1, -1))
        scores = op.add(scores, inputs[-1])
    context = _product(op.softmax(scores, 3), values, transposed=False)
    return ov.Model([op.transpose(context, [0, 2, 1, 3])], inputs)


def after_attention(network: Network, layer: Layer, is_last: bool) -> Any:
    """Write the graph from a layer's input states and its attention's result to its output."""
    attention, block = layer.attention, layer.feed_forward
    inputs = [_input(-1, size) for size in reversed(attention.output.weight.shape)]
    states = op.add(_dense(inputs[1], attention.output), inputs[0])
    entered = _norm(states, layer.feed_forward_norm if network.norm_first else layer.attention_norm)
    inner = _activate(_dense(entered, block.gate or block.up), block.activation)
    if block.gate:
        inner = op.multiply(inner, _dense(entered, block.up))
    change = _dense(inner, block.down)
    if network.norm_first:
        states = op.add(change, states)
    else:
        states = _norm(op.add(change, entered), layer.feed_forward_norm)
    return ov.Model([_norm(states, network.final_norm if is_last else None)], inputs)


def norm_alone(norm: Norm) -> Any:
    rows = _input(-1, len(norm.scale))
    return ov.Model([_norm(rows, norm)], [rows])


def _input(*shape: int) -> Node:
    return op.parameter(list(shape), np.float32)


def _product(left: Node, right: Node, transposed: bool = True) -> Node:
    return op.matmul(left, right, False, transposed)


def _dense(rows: Node, dense: Dense) -> Node:
    product = _product(rows, op.constant(dense.weight.T, shared_memory=True))
    return _plus(product, dense.bias)


def _plus(rows: Node, bias: Floats | None) -> Node:
    return rows if bias is None else op.add(rows, bias[None])


def _norm(rows: Node, norm: Norm | None) -> Node:
    if norm is None:
        return rows
    if norm.rms:
        squares = op.reduce_mean(op.power(rows, np.float32(2)), [-1], True)
        root = op.sqrt(op.add(squares, np.float32(norm.epsilon)))
        rows = op.multiply(rows, op.power(root, np.float32(-1)))
    else:
        rows = op.mvn(rows, [-1], True, norm.epsilon, "inside_sqrt")
    return _plus(op.multiply(rows, norm.scale[None]), norm.bias)


def _rotate(heads: Node, cosines: Node, sines: Node) -> Node:
    left, right = op.split(heads, 2, 2).outputs()
    turned = [
        op.subtract(op.multiply(left, cosines), op.multiply(right, sines)),
        op.add(op.multiply(right, cosines), op.multiply(left, sines)),
    ]
    return op.concat(turned, 2)


def _activate(rows: Node, activation: Activation) -> Node:
    if activation in ("relu", "silu"):
        return op.relu(rows) if activation == "relu" else op.swish(rows)
    return op.gelu(rows, "erf" if activation == "gelu" else "tanh")
