"""Attention, a rectangle of equally long texts at a time, so that no text meets another."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from harness.model.architectures.network import Attention, Network
from harness.model.batches import Piece
from harness.model.engines.openvino.runtime import Graph
from harness.model.pooling import Floats

_UNSEEN = np.float32(-1e30)  # Finite, since a padding token may see nothing, and must not be NaN.
_SEEN = np.float32(0)


class Attender:
    """One layer's attention. `graphs` has one without a bias, and one with."""

    def __init__(self, network: Network, attention: Attention, graphs: list[Graph]) -> None:
        self._attention, self._distance_bias = attention, network.distance_bias
        self._plain, self._biased = graphs

    def run(self, piece: Piece, parts: list[Floats], mask: NDArray[np.bool_] | None) -> Floats:
        """`parts` are the piece's queries, keys and values.

        A padded batch is one rectangle, and its `mask` is true for each text's own tokens.
        """
        context, start = np.empty_like(parts[0]), 0
        skipped = piece.rows.start - piece.keys.start
        for texts, length in piece.inputs["groups"].tolist():
            end, shape = start + texts * length, (texts, -1, *context.shape[1:])
            *inputs, out = (rows[start:end].reshape(shape) for rows in (*parts, context))
            queries = slice(skipped, skipped + out.shape[1])
            keys, start = self._seen(queries, length), end
            inputs[1:] = [each[:, keys] for each in inputs[1:]]
            if keys.stop - keys.start == 1:
                # If OpenVINO's first call has one key, it reuses that kernel for more, wrongly.
                out[:] = inputs[2]
                continue
            own = None if mask is None else mask.ravel()[piece.keys].reshape(texts, 1, 1, length)
            bias = self._bias(queries, keys, None if own is None else np.where(own, _SEEN, _UNSEEN))
            (self._biased if bias else self._plain).run(inputs + bias, [out])
        return context.reshape(len(context), -1)

    def _seen(self, queries: slice, length: int) -> slice:
        """The keys that any of these queries can see."""
        behind = length if self._attention.window is None else self._attention.window
        ahead = 0 if self._attention.causal else behind
        return slice(max(queries.start - behind, 0), min(queries.stop + ahead, length))

    def _bias(self, queries: slice, keys: slice, padding: Floats | None) -> list[Floats]:
        """What is added to the scores of these queries for these keys, if anything is."""
        attention, terms = self._attention, []
        if padding is not None:
            terms.append(padding[..., keys])
        if self._distance_bias is not None:
            terms.append(self._distance_bias[None, :, queries, keys])
        if attention.causal or attention.window is not None:
            ahead = np.arange(keys.start - queries.stop + 1, keys.stop - queries.start)
            unseen = attention.causal & (ahead > 0)
            if attention.window is not None:
                unseen |= np.abs(ahead) > attention.window
            if unseen.any():  # Each query's row is the one before, moved on by one key.
                line = np.where(unseen, _UNSEEN, _SEEN)
                terms.append(sliding_window_view(line, keys.stop - keys.start)[None, None, ::-1])
        return [np.array(sum(terms[1:], terms[0]), order="C")] if terms else []
