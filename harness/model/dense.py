"""sentence-transformers' Dense module: a layer between pooling and normalisation."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.core.errors import InputError
from harness.model.manifest import DenseActivation, PinnedDense
from harness.model.tensors import Tensors

_WEIGHT, _BIAS, _RESIDUAL = "linear.weight", "linear.bias", "residual.weight"
_erf = np.vectorize(math.erf, otypes=[np.float32])
_ACTIVATIONS: dict[DenseActivation, Callable[[Any], Any]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


class DenseModule:
    def __init__(self, pinned: PinnedDense, path: Path) -> None:
        weights, self._path = Tensors(path), path
        shape = weights.shapes.get(_WEIGHT, ())
        if len(shape) != 2:
            raise InputError(f"{path} has no matrix {_WEIGHT}. Pin a Dense module's weights.")
        self.outputs, self.inputs = shape
        self._weight = weights.read(_WEIGHT, *shape)
        self._bias = weights.read(_BIAS, self.outputs) if _BIAS in weights.shapes else 0
        self._activate, self._residual = _ACTIVATIONS[pinned.activation], pinned.residual
        resized = pinned.residual and self.inputs != self.outputs
        self._resize = weights.read(_RESIDUAL, *shape) if resized else None

    def apply(self, vectors: NDArray[np.float32]) -> NDArray[np.float32]:
        if vectors.shape[1] != self.inputs:
            raise InputError(
                f"tensor {_WEIGHT} in {self._path} takes {self.inputs} dimensions, and gets "
                f"{vectors.shape[1]}. Pin the model's own Dense modules, in their order."
            )
        return np.array([self._apply(vector) for vector in vectors], np.float32)

    def _apply(self, vector: NDArray[np.float32]) -> Any:
        """One vector at a time and without BLAS: the same bits in any batch, and no threads."""
        result = self._activate(np.einsum("oi,i->o", self._weight, vector) + self._bias)
        if self._resize is not None:
            return result + np.einsum("oi,i->o", self._resize, vector)
        return result + vector if self._residual else result
