"""Matrix products in int8, with a scale for each token and one for each column of weights.

Integer sums are exact and no scale looks beyond its own row, so no row depends on another.
"""

import numpy as np
from numpy.typing import NDArray

from harness.model.packed_writer import CONTRIB, GraphWriter
from harness.model.pooling import Floats

_TINY = np.float32(1e-12)
_SIGNED_ZERO = 128
_ACTIVATION_ZERO = 8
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

    def of_rows(self, rows: str, weight: Floats) -> str:
        return self._signed(rows, [weight])[0]

    def of_states(self, states: str, weights: list[Floats]) -> list[str]:
        """A few channels of a layer's input are huge, and its weights for them are tiny.

        Scaling each channel by its weights' size keeps those from using up the token's range.
        """
        sizes = np.sqrt(np.square(np.hstack(weights)).sum(axis=1)) + _TINY
        evened = [weight / sizes[:, None] for weight in weights]
        return self._signed(self._op("Mul", states, sizes), evened)

    def of_activations(self, activations: str, weight: Floats) -> str:
        op = self._op
        step = op(
            "Mul", op("ReduceMax", activations, [1]), np.float32(1 / (255 - _ACTIVATION_ZERO))
        )
        step = op("Max", step, np.float32(-_LEAST_ACTIVATION / _ACTIVATION_ZERO))
        return self._multiply(activations, step, _ACTIVATION_ZERO, [weight])[0]

    def _signed(self, rows: str, weights: list[Floats]) -> list[str]:
        op = self._op
        step = op("Mul", op("ReduceMax", op("Abs", rows), [1]), np.float32(1 / 127))
        return self._multiply(rows, op("Max", step, _TINY), _SIGNED_ZERO, weights)

    def _multiply(self, rows: str, step: str, zero: int, weights: list[Floats]) -> list[str]:
        op = self._op
        steps = op("QuantizeLinear", rows, op("Reshape", step, [-1]), self._zeros[zero], axis=0)
        results = []
        for weight in weights:
            whole, scales = quantize_weight(weight)
            operands = (steps, whole, np.float32(1), scales, np.uint8(zero))
            results.append(op("Mul", op("MatMulIntegerToFloat", *operands, domain=CONTRIB), step))
        return results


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
