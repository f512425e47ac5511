"""A batch's rows as any engine's graphs take them: padded, packed, or a layer at a time."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.model.manifest import Manifest
from harness.model.pooling import Floats, Pooler, Rows, token_ids
from harness.scheduling.batch import BLOCK_TOKENS, LONG_TOKENS


def pad(rows: Rows, width: int, manifest: Manifest) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return the token IDs, padded on the right, and the mask."""
    ids = np.full((len(rows), width), manifest.pad_id, np.int64)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row)] = token_ids(row, manifest)
    # From lengths, never from IDs: the text "a [PAD] b" holds a real token with the padding ID.
    return ids, np.arange(width) < np.array([len(row) for row in rows])[:, None]


class Piece(NamedTuple):
    """Whole texts of a packed batch, or one block of a long text."""

    rows: slice
    keys: slice
    """The rows of its texts, whole."""
    inputs: dict[str, NDArray[Any]]
    """`ids` and `positions` for its own rows, and `groups` for its texts."""

    def share_of(self, carried: Sequence[Floats]) -> list[Floats]:
        """Cut out this piece's rows of states and queries, and its texts' keys and values."""
        spans = self.rows, self.rows, self.keys, self.keys
        return [rows[span] for rows, span in zip(carried, spans, strict=False)]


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
        self.whole = Piece(slice(0, len(ids)), slice(0, len(ids)), self.inputs)

    def pieces(self) -> list[Piece]:
        """Split the batch: the short texts together, and then each long one in blocks."""
        if self.lengths[-1] <= LONG_TOKENS:
            return [self.whole]
        groups, found = self.inputs["groups"], []
        short = groups[groups[:, 1] <= LONG_TOKENS]
        if end := int(short.prod(axis=1).sum()):
            found.append(self._piece(slice(0, end), slice(0, end), short))
        for length in self.lengths[short[:, 0].sum() :]:
            text, end = slice(end, end + length), end + length
            found += [
                self._piece(slice(at, min(at + BLOCK_TOKENS, end)), text, np.array([[1, length]]))
                for at in range(text.start, end, BLOCK_TOKENS)
            ]
        return found

    def _piece(self, rows: slice, keys: slice, groups: NDArray[np.int64]) -> Piece:
        own = {name: self.inputs[name][rows] for name in ("ids", "positions")}
        return Piece(rows, keys, own | {"groups": groups})

    def vectors(self, states: Floats, pooler: Pooler) -> Floats:
        """Pool the last layer's states into vectors, in the rows' order."""
        if self._manifest.pools_first_token:  # The graph has picked each text's first state.
            return pooler.finish(states[np.argsort(self.order)])
        spans = sorted(zip(self.order, accumulate(self.lengths), self.lengths, strict=True))
        return pooler.pool((states[end - length : end] for _, end, length in spans), self.rows)


Stage = Callable[[Piece, list[Floats]], list[Floats]]
"""From what the stage before gave for the whole batch, to its own arrays for a piece's rows.

The first gives the embeddings, and the second adds queries, keys and values. Then each layer is
one: its attention, its dense layers, and the next layer's queries, keys and values. Cut so, a
stage needs no result of its own for any other row.
"""
OPENING_STAGES = 2


class Pass:
    """One batch on its way through the layers, a step at a time."""

    def __init__(
        self, rows: Rows, stages: Sequence[Stage], manifest: Manifest, pooler: Pooler
    ) -> None:
        self.layers = len(stages) - OPENING_STAGES
        self._stages, self._manifest, self._pooler = stages, manifest, pooler
        self._stage, self._carried = 0, list[Floats]()
        self.done: float = 0
        """In layers. The queries, keys and values that open the first count as half of it."""
        self._lay_out(rows)

    def step(self) -> None:
        """Run the next layer or, for a long text, the next block of it."""
        if self._stage == len(self._stages):
            raise ValueError("the pass has no layer left to run")
        # The embeddings are no step of their own, and for short texts no opening stage is.
        while self._stage < (OPENING_STAGES if len(self._pieces) == 1 else 1):
            self._run()
        self._run()
        stages = self._stage - 1 + len(self._parts) / len(self._pieces)
        self.done = max(stages - 1, stages / OPENING_STAGES)

    def keep(self, places: Sequence[int]) -> None:
        """Go on with the current rows at `places`, in that order. A begun stage restarts."""
        old = self._batch
        self._lay_out([old.rows[place] for place in places])
        is_picked = self._stage == len(self._stages) and self._manifest.pools_first_token
        cuts = list(accumulate([1] * len(old.lengths) if is_picked else old.lengths))[:-1]
        for number, rows in enumerate(self._carried):
            own = dict(zip(old.order, np.split(rows, cuts), strict=True))
            self._carried[number] = np.concatenate([own[places[n]] for n in self._batch.order])

    @property
    def states(self) -> Floats:
        """The last layer's states."""
        if self._stage < len(self._stages):
            raise ValueError("the pass has layers left to run")
        return self._carried[0]

    def vectors(self) -> Floats:
        """Pool and normalise a vector for each row, in order, after the last step."""
        return self._batch.vectors(self.states, self._pooler)

    def _lay_out(self, rows: Rows) -> None:
        self._batch = PackedBatch(rows, self._manifest)
        self._pieces, self._parts = self._batch.pieces(), list[list[Floats]]()

    def _run(self) -> None:
        pieces, stage = self._pieces, self._stages[self._stage]
        if len(pieces) == 1 or not self._stage:
            self._stage, self._carried = self._stage + 1, stage(self._batch.whole, self._carried)
            return
        if self._stage == len(self._stages) - 1 and self._manifest.pools_first_token:
            pieces = [piece for piece in pieces if piece.rows.start == piece.keys.start]
        self._parts.append(stage(pieces[len(self._parts)], self._carried))
        if len(self._parts) == len(pieces):
            self._carried = list(map(np.concatenate, zip(*self._parts, strict=True)))
            self._stage, self._parts = self._stage + 1, []
