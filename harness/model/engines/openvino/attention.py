"""Attention, a rectangle of equally long texts at a time, so that no text meets another."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from harness.model.architectures.network import Attention, Network
from harness.model.engines.openvino.runtime import Graph
from harness.model.pooling import Floats

_UNSEEN = np.float32(-1e30)  # Finite, since a padding token may see nothing, and must not be NaN.
_SEEN = np.float32(0)
_LONGEST_AT_ONCE = 512
_BLOCK = 256


class Attender:
    """One layer's attention. `graphs` has one without a bias, and one with."""

    def __init__(self, network: Network, attention: Attention, graphs: list[Graph]) -> None:
        self._attention, self._distance_bias = attention, network.distance_bias
        self._plain, self._biased = graphs

    def run(
        self, parts: list[Floats], groups: list[list[int]], mask: NDArray[np.bool_] | None
    ) -> Floats:
        """`parts` are queries, keys and values. `groups` has (texts, length) for each rectangle.

        A padded batch is one rectangle, and its `mask` is true for each text's own tokens.
        """
        context, start = np.empty_like(parts[0]), 0
        padding = None if mask is None else np.where(mask, _SEEN, _UNSEEN)[:, None, None]
        for texts, length in groups:
            end, shape = start + texts * length, (texts, length, *context.shape[1:])
            *shaped, out = (rows[start:end].reshape(shape) for rows in (*parts, context))
            for some, queries, keys in self._pieces(texts, length):
                spans = zip(shaped, (queries, keys, keys), strict=True)
                inputs = [each[some, span] for each, span in spans]
                if keys.stop - keys.start == 1:
                    # If OpenVINO's first call has one key, it reuses that kernel for more, wrongly.
                    out[some, queries] = inputs[2]
                    continue
                bias = self._bias(queries, keys, None if padding is None else padding[some])
                (self._biased if bias else self._plain).run(inputs + bias, [out[some, queries]])
            start = end
        context[start:] = 0
        return context.reshape(len(context), -1)

    def _pieces(self, texts: int, length: int) -> Iterator[tuple[slice, slice, slice]]:
        """Texts, queries and keys. A long text goes a block of queries at a time, each with only
        the keys that it can see, so that memory does not grow with the square of its length.
        """
        if length <= _LONGEST_AT_ONCE:
            yield slice(texts), slice(0, length), slice(0, length)
            return
        behind = length if self._attention.window is None else self._attention.window
        ahead = 0 if self._attention.causal else behind
        for text, start in np.ndindex(texts, -(-length // _BLOCK)):
            queries = slice(start * _BLOCK, min((start + 1) * _BLOCK, length))
            keys = slice(max(queries.start - behind, 0), min(queries.stop + ahead, length))
            yield slice(text, text + 1), queries, keys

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
