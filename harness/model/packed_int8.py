"""Matrix products in int8, with a scale for each token and one for each column of weights.

Integer sums are exact and no scale looks beyond its own row, so no row depends on another.
"""

import numpy as np
from numpy.typing import NDArray

from harness.model.packed_weights import Norm
from harness.model.packed_writer import CONTRIB, GraphWriter
from harness.model.pooling import Floats

_TINY = np.float32(1e-12)
_SIGNED_ZERO = 128
_ACTIVATION_ZERO = 16
"""An activation is never below GELU's least value, so nearly all steps go to the positive side."""
_LEAST_ACTIVATION = -0.171


class Int8Products:
    def __init__(self, op: GraphWriter, rows: str) -> None:
        """For inputs with as many rows as the value `rows` has."""
        self._op = op
        count = op("Shape", rows, end=1)
        self._zeros = {
            zero: op("Expand", np.uint8(zero), count) for zero in (_SIGNED_ZERO, _ACTIVATION_ZERO)
        }

    def of_rows(self, rows: str, weight: Floats, gains: Floats | None = None) -> str:
        """`gains` evens out the channels, and the weights undo it.

        A few channels of BERT's states are huge, and would use up each token's whole range.
        """
        op = self._op
        if gains is not None:
            gains = np.maximum(gains, _TINY)
            rows, weight = op("Mul", rows, gains), weight / gains[:, None]
        step = op("Mul", op("ReduceMax", op("Abs", rows), [1]), np.float32(1 / 127))
        return self._multiply(rows, op("Max", step, _TINY), _SIGNED_ZERO, weight)

    def of_states(self, states: str, weight: Floats) -> str:
        """A layer's input. Where a channel is huge, attention's weights for it are tiny."""
        return self.of_rows(states, weight, np.sqrt(np.square(weight).sum(axis=1)))

    def of_normed(self, states: str, weight: Floats, norm: Norm) -> str:
        """The feed-forward block's input, whose huge channels come from the norm's own scale."""
        sizes = np.abs(norm.scale)
        return self.of_rows(states, weight, 1 / np.maximum(sizes, np.median(sizes) + _TINY))

    def of_activations(self, activations: str, weight: Floats) -> str:
        op = self._op
        largest = op("ReduceMax", activations, [1])
        step = op("Mul", largest, np.float32(1 / (255 - _ACTIVATION_ZERO)))
        step = op("Max", step, np.float32(-_LEAST_ACTIVATION / _ACTIVATION_ZERO))
        return self._multiply(activations, step, _ACTIVATION_ZERO, weight)

    def _multiply(self, rows: str, step: str, zero: int, weight: Floats) -> str:
        op = self._op
        steps = op("QuantizeLinear", rows, op("Reshape", step, [-1]), self._zeros[zero], axis=0)
        whole, scales = quantize_weight(weight)
        operands = (steps, whole, np.float32(1), scales, np.uint8(zero))
        return op("Mul", op("MatMulIntegerToFloat", *operands, domain=CONTRIB), step)


def quantize_weight(weight: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Whole numbers and each column's scale, such that no CPU's kernel can overflow.

    Without VNNI, x86 adds the products of rows 2i and 2i + 1 in 16 bits, and clips. An input is
    at most 255, so that is safe if the two weights' sum is within 128: a bound that costs far less
    accuracy than 7-bit weights do.
    """
    pairs = np.add.reduceat(weight, np.arange(0, len(weight), 2))
    largest = np.maximum(np.abs(weight).max(axis=0), np.abs(pairs).max(axis=0))
    scales = np.maximum(largest, _TINY) / np.float32(127)
    return np.rint(weight / scales).astype(np.int8), scales
