"""From a state for each token to a vector for each text."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from harness.model.manifest import Manifest

Floats = NDArray[np.float32]
_SMALLEST_NORM = 1e-12  # As in PyTorch: a zero vector stays zero.


def pool(states: Iterable[Floats], manifest: Manifest) -> Floats:
    """Each item holds one text's own positions, [length, dim], so padding cannot leak in."""
    if manifest.pooling == "mean":
        vectors = [own.sum(axis=0, dtype=np.float32) / len(own) for own in states]
    else:
        vectors = [own[0 if manifest.pooling == "cls" else -1] for own in states]
    return finish(np.array(vectors, np.float32), manifest)


def finish(vectors: Floats, manifest: Manifest) -> Floats:
    """Pooled vectors as the manifest promises them: float32, and of unit length if it says so."""
    vectors = vectors.astype(np.float32, copy=False)
    if manifest.normalize:
        norms = np.sqrt(np.square(vectors).sum(axis=1, keepdims=True))
        vectors /= np.maximum(norms, _SMALLEST_NORM)
    return vectors
