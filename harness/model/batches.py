"""A batch's rows as any engine's graphs take them: padded, packed, or a layer at a time."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.model.manifest import Manifest
from harness.model.pooling import Floats, Pooler, Rows, token_ids


def pad(rows: Rows, width: int, manifest: Manifest) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The token IDs, padded on the right, and the mask."""
    ids = np.full((len(rows), width), manifest.pad_id, np.int64)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row)] = token_ids(row, manifest)
    # From lengths, never from IDs: the text "a [PAD] b" holds a real token with the padding ID.
    return ids, np.arange(width) < np.array([len(row) for row in rows])[:, None]


class PackedBatch:
    """A batch's texts laid end to end."""

    def __init__(self, rows: Rows, manifest: Manifest) -> None:
        self.rows, self._manifest = rows, manifest
        # Texts of one length lie side by side, and share a call of the attention kernel.
        self.order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        self.lengths = [len(rows[index]) for index in self.order]
        groups = [(len(list(members)), length) for length, members in groupby(self.lengths)]
        positions = np.arange(self.lengths[-1], dtype=np.int32)
        ids = np.concatenate([rows[index] for index in self.order], dtype=np.int32)
        self.inputs: dict[str, NDArray[Any]] = {
            "ids": token_ids(ids, manifest),
            "positions": np.concatenate([positions[:length] for length in self.lengths]),
            "groups": np.array(groups, np.int64),
        }

    def vectors(self, states: Floats, pooler: Pooler) -> Floats:
        """From the last layer's states, in the rows' order."""
        if self._manifest.pools_first_token:  # The graph has picked each text's first state.
            return pooler.finish(states[np.argsort(self.order)])
        spans = sorted(zip(self.order, accumulate(self.lengths), self.lengths, strict=True))
        return pooler.pool((states[end - length : end] for _, end, length in spans), self.rows)


Step = Callable[[PackedBatch, Floats | None], Floats]
"""One layer: from the batch and the states of the layer before, to its own states."""


class Pass:
    """One batch on its way through the layers. It holds a row of states for each token."""

    def __init__(
        self, rows: Rows, steps: Sequence[Step], manifest: Manifest, pooler: Pooler
    ) -> None:
        self.layers = len(steps)
        self.done = 0
        self._rows, self._steps, self._manifest, self._pooler = rows, steps, manifest, pooler
        self._batch: PackedBatch | None = None
        self._states: Floats | None = None

    def step(self) -> None:
        """Run the next layer. The first includes the embeddings."""
        if self.done == self.layers or not self._rows:
            raise ValueError("the pass has no layer left to run, or no row")
        if self._batch is None:
            self._batch = PackedBatch(self._rows, self._manifest)
        self._states = self._steps[self.done](self._batch, self._states)
        self.done += 1

    def keep(self, places: Sequence[int]) -> None:
        """Go on with the current rows at `places`, in that order, and drop the others."""
        self._rows = [self._rows[place] for place in places]
        old, states = self._batch, self._states
        self._batch = self._states = None
        if old is None or states is None or not self._rows:
            return
        self._batch = PackedBatch(self._rows, self._manifest)
        is_picked = self.done == self.layers and self._manifest.pools_first_token
        sizes = [1] * len(old.lengths) if is_picked else old.lengths
        own = dict(zip(old.order, np.split(states, list(accumulate(sizes))[:-1]), strict=True))
        self._states = np.concatenate([own[places[index]] for index in self._batch.order])

    def vectors(self) -> Floats:
        """After the last step: a vector for each row, pooled and normalised, in the rows' order."""
        if self.done < self.layers or self._batch is None or self._states is None:
            raise ValueError("the pass has layers left to run, or no row")
        return self._batch.vectors(self._states, self._pooler)
