"""`int8-per-token`: dense layers with a scale for each token and one for each column of weights.

Integer sums are exact and no scale looks beyond its own row, so no row depends on another.
Users store these vectors, so a recipe that rounds otherwise needs a new value of `quantize`.
"""

import numpy as np
from numpy.typing import NDArray

from harness.model.architectures.network import Dense, FeedForward, Norm
from harness.model.packed.writer import CONTRIB, GraphWriter
from harness.model.pooling import Floats

TINY = np.float32(1e-12)
SIGNED_ZERO = 128
_ACTIVATION_ZERO = 16
"""An activation is never below GELU's least value, so nearly all steps go to the positive side."""
_LEAST_ACTIVATION = -0.171


class Int8Layers:
    def __init__(self, op: GraphWriter, rows: str) -> None:
        """For inputs with as many rows as the value `rows` has."""
        self._op = op
        count = op("Shape", rows, end=1)
        self._zeros = {
            zero: op("Expand", np.uint8(zero), count) for zero in (SIGNED_ZERO, _ACTIVATION_ZERO)
        }

    def project(self, states: str, denses: list[Dense]) -> list[str]:
        # Where a channel of a layer's input is huge, attention's weights for it are tiny.
        sizes = [np.sqrt(np.square(dense.weight).sum(axis=1)) for dense in denses]
        return [self._evened(states, *pair) for pair in zip(denses, sizes, strict=True)]

    def mix(self, context: str, output: Dense) -> str:
        return self._signed(context, output)

    def feed_forward(self, states: str, block: FeedForward, norm_before: Norm | None) -> str:
        op = self._op
        # Here the huge channels come from the scale of the norm before.
        sizes = np.abs(norm_before.scale) if norm_before else np.ones(1, np.float32)
        gains = np.reciprocal(np.maximum(sizes, np.median(sizes) + TINY))
        inner = op.activate(self._evened(states, block.gate or block.up, gains), block.activation)
        if block.gate:
            inner = op("Mul", inner, self._evened(states, block.up, gains))
        return self.down(inner, block)

    def down(self, inner: str, block: FeedForward) -> str:
        op = self._op
        if block.gate or block.activation == "silu":
            return self._signed(inner, block.down)
        step = op("Mul", op("ReduceMax", inner, [1]), np.float32(1 / (255 - _ACTIVATION_ZERO)))
        step = op("Max", step, np.float32(-_LEAST_ACTIVATION / _ACTIVATION_ZERO))
        return self._multiply(inner, step, _ACTIVATION_ZERO, block.down)

    def _evened(self, states: str, dense: Dense, gains: Floats) -> str:
        """A few channels of BERT's states would use up each token's whole range.

        So each channel is multiplied by its gain, and the weights undo that.
        """
        gains = np.maximum(gains, TINY)
        return self._signed(self._op("Mul", states, gains), undoing(dense, gains))

    def _signed(self, rows: str, dense: Dense) -> str:
        op = self._op
        step = op("Mul", op("ReduceMax", op("Abs", rows), [1]), np.float32(1 / 127))
        return self._multiply(rows, op("Max", step, TINY), SIGNED_ZERO, dense)

    def _multiply(self, rows: str, step: str, zero: int, dense: Dense) -> str:
        op = self._op
        # The same kernel as the standard operator's, which ONNX Runtime 1.23 lacks at our opset.
        scale = (op("Reshape", step, [-1]), self._zeros[zero])
        steps = op("QuantizeLinear", rows, *scale, axis=0, domain=CONTRIB)
        whole, scales = quantize_weight(dense.weight)
        operands = (steps, whole, np.float32(1), scales, np.uint8(zero))
        product = op("MatMulIntegerToFloat", *operands, domain=CONTRIB)
        scaled = op("Mul", product, step)
        return scaled if dense.bias is None else op("Add", scaled, dense.bias)


def undoing(dense: Dense, gains: Floats) -> Dense:
    """The same layer, for inputs whose channels have been multiplied by these gains."""
    return Dense(dense.weight / gains[:, None], dense.bias)


def quantize_weight(weight: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Whole numbers and each column's scale, such that no CPU's kernel can overflow.

    Without VNNI, x86 adds the products of rows 2i and 2i + 1 in 16 bits, and clips. An input is
    at most 255, so that is safe if the two weights' sum is within 128: a bound that costs far less
    accuracy than 7-bit weights do.
    """
    pairs = np.add.reduceat(weight, np.arange(0, len(weight), 2))
    largest = np.maximum(np.abs(weight).max(axis=0), np.abs(pairs).max(axis=0))
    scales = np.maximum(largest, TINY) / np.float32(127)
    return np.rint(weight / scales).astype(np.int8), scales
