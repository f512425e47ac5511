"""From a state for each token to a vector for each text.

A row has one entry for each token. Under `include_prompt = false`, the tokens that are not pooled
stand in it as ~ID, which is negative, so that a row needs nothing beside it on its way here.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from harness.model.download import ModelFiles
from harness.model.manifest import Manifest

Floats = NDArray[np.float32]
Row = NDArray[np.int32]
Rows = Sequence[Row]
_SMALLEST_NORM = 1e-12  # As in PyTorch: a zero vector stays zero.


class Pooler:
    def __init__(self, manifest: Manifest, files: ModelFiles) -> None:
        self._manifest = manifest
        self.dense = []
        if manifest.dense:
            from harness.model.dense import DenseModule

            self.dense = list(map(DenseModule, manifest.dense, files.dense))

    def pool(self, states: Iterable[Floats], rows: Rows) -> Floats:
        """Each item holds one text's own positions, [length, dim], so padding cannot leak in."""
        if not self._manifest.include_prompt:
            states = map(self._without_prompt, states, rows)
        if self._manifest.pooling == "mean":
            vectors = [own.sum(axis=0, dtype=np.float32) / len(own) for own in states]
        else:
            vectors = [own[0 if self._manifest.pooling == "cls" else -1] for own in states]
        return self.finish(np.array(vectors, np.float32))

    def finish(self, vectors: Floats) -> Floats:
        """Pooled vectors as the manifest promises them, in sentence-transformers' order."""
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
    """The last steps. A live call can choose them, so there the workers leave them out."""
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
