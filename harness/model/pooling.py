"""Turning a state for each token into a vector for each text: pooling, Dense layers, shortening."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.model.download import ModelFiles
from harness.model.manifest import DenseActivation, Manifest, PinnedDense
from harness.model.tensors import Tensors
from harness.system.errors import InputError

Floats = NDArray[np.float32]
Row = NDArray[np.int32]
Rows = Sequence[Row]
_SMALLEST_NORM = 1e-12  # As in PyTorch: a zero vector stays zero.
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


class Pooler:
    def __init__(self, manifest: Manifest, files: ModelFiles) -> None:
        self._manifest = manifest
        self.dense = list(map(DenseModule, manifest.dense, files.dense))

    def pool(self, states: Iterable[Floats], rows: Rows) -> Floats:
        """Pool each text's states, [length, dim]. They hold no padding, so none can leak in."""
        if not self._manifest.include_prompt:
            states = map(self._without_prompt, states, rows)
        if self._manifest.pooling == "mean":
            vectors = [own.sum(axis=0, dtype=np.float32) / len(own) for own in states]
        else:
            vectors = [own[0 if self._manifest.pooling == "cls" else -1] for own in states]
        return self.finish(np.array(vectors, np.float32))

    def finish(self, vectors: Floats) -> Floats:
        """Apply Dense layers, normalise and cut, in sentence-transformers' order."""
        vectors = vectors.astype(np.float32, copy=False)
        for module in self.dense:
            vectors = module.apply(vectors)
        return scale_and_cut(vectors, self._manifest)

    def _without_prompt(self, own: Floats, row: Row) -> Floats:
        rest = own[np.count_nonzero(row < 0) :]
        if len(rest):
            return rest
        # Nothing but prompt: sentence-transformers then takes the first token, or zeros.
        return own[:1] if self._manifest.pooling == "cls" else np.zeros_like(own[:1])


def scale_and_cut(vectors: Floats, manifest: Manifest) -> Floats:
    """Normalise and cut vectors. A live call can choose these steps, so its workers skip them."""
    if manifest.normalize:
        vectors = unit_length(vectors)
    return np.ascontiguousarray(vectors[:, : manifest.truncate_dim])


def token_ids(marked: Row, manifest: Manifest) -> Row:
    """The IDs that the graph takes, without the marks of unpooled tokens."""
    return marked if manifest.include_prompt else np.maximum(marked, ~marked)


def unit_length(vectors: Floats) -> Floats:
    norms = np.sqrt(np.square(vectors).sum(axis=-1, keepdims=True))
    scaled: Floats = vectors / np.maximum(norms, _SMALLEST_NORM)
    return scaled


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
        """Transform one vector without BLAS: the same bits in any batch, and no threads."""
        result = self._activate(np.einsum("oi,i->o", self._weight, vector) + self._bias)
        if self._resize is not None:
            return result + np.einsum("oi,i->o", self._resize, vector)
        return result + vector if self._residual else result


def shorten(vectors: Floats, dimensions: int | None, manifest: Manifest) -> Floats:
    """The first components of a vector or of each row, rescaled if the manifest normalises."""
    if dimensions in (None, vectors.shape[-1]):
        return vectors
    cut = vectors[..., :dimensions]
    return unit_length(cut) if manifest.normalize else cut.copy()
