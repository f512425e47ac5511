"""Running a compiled network. Padded, packed and paused batches all go through the same graphs."""

import mmap
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from harness.model.architectures.network import (
    SEEN,
    UNSEEN,
    Attention,
    Layer,
    Network,
    rotary_tables,
)
from harness.model.batches import Piece, Stage
from harness.model.engines.openvino import graphs
from harness.model.engines.openvino.graphs import Graph, Precision
from harness.model.manifest import Manifest
from harness.model.packed.cache import NETWORK_FILE, WEIGHTS_FILE
from harness.model.pooling import Floats
from harness.system.errors import InputError

_rotary_tables = lru_cache(maxsize=4)(rotary_tables)
Mask = NDArray[np.bool_] | None
_MOST_ROWS = 256
"""In one call. Each graph keeps buffers for its largest, and more rows are no faster."""


class Layers:
    """A network's compiled graphs, offered as the stages of a `Pass`."""

    def __init__(
        self, folder: Path, manifest: Manifest, precision: Precision, threads: int
    ) -> None:
        with (folder / WEIGHTS_FILE).open("rb") as file:
            # OpenVINO shares only arrays that can be written to. It writes to none.
            weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

        def mapped(_kind: type, place: Any) -> Any:
            if place is None:
                return lambda number: layers[number]
            offset, shape, order = place
            return np.ndarray(shape, np.float32, weights, offset, order=order)

        network, layers = msgspec.json.decode(
            (folder / NETWORK_FILE).read_bytes(), type=tuple[Network, list[Layer]], dec_hook=mapped
        )
        self._network, self._manifest, norm = network, manifest, network.embedding_norm
        build, first = partial(Graph, precision=precision, threads=threads), layers[0].attention
        self._embedding_norm = norm and Graph(graphs.norm_alone(norm), "f32", threads)
        self._plain, self._biased = (build(graphs.attend(first, bias)) for bias in (False, True))
        self._layers: list[tuple[Attention, Graph, Graph]] = []
        for number, layer in enumerate(layers, 1):
            before = build(graphs.before_attention(network, layer))
            after = build(graphs.after_attention(network, layer, number == network.depth))
            self._layers.append((layer.attention, before, after))
            weights.madvise(mmap.MADV_DONTNEED)  # OpenVINO has made its own copies.

    def stages(self, mask: Mask = None) -> list[Stage]:
        """List the stages of a pass. `mask` is for a batch that is padded to one length."""
        layers = [partial(self._layer, number, mask) for number in range(len(self._layers))]
        return [self._embed, self._open, *layers]

    def _open(self, piece: Piece, carried: list[Floats]) -> list[Floats]:
        return self._project(0, piece, _padded_rows(carried[0][piece.rows]))

    def _layer(self, number: int, mask: Mask, piece: Piece, carried: list[Floats]) -> list[Floats]:
        attention, _, after = self._layers[number]
        states, *parts = piece.share_of(carried)
        inputs = [states, self._attend(attention, piece, parts, mask)]
        is_last = number == len(self._layers) - 1
        if is_last and self._manifest.pools_first_token:  # From here on no token affects another.
            inputs = [rows[piece.inputs["positions"] == 0] for rows in inputs]
        (states,) = _by_rows(after, list(map(_padded_rows, inputs)), [states.shape[1:]])
        return [states[: len(inputs[0])]] if is_last else self._project(number + 1, piece, states)

    def _attend(
        self, attention: Attention, piece: Piece, parts: list[Floats], mask: Mask
    ) -> Floats:
        """Attend over a piece, whose queries, keys and values are `parts`.

        A padded batch is one rectangle, and its `mask` is true for each text's own tokens.
        """
        context, start = np.empty_like(parts[0]), 0
        skipped = piece.rows.start - piece.keys.start
        for texts, length in piece.inputs["groups"].tolist():
            end, shape = start + texts * length, (texts, -1, *context.shape[1:])
            *inputs, out = (rows[start:end].reshape(shape) for rows in (*parts, context))
            queries = slice(skipped, skipped + out.shape[1])
            behind = length if attention.window is None else attention.window
            ahead = 0 if attention.causal else behind
            keys = slice(max(queries.start - behind, 0), min(queries.stop + ahead, length))
            start = end
            inputs[1:] = [each[:, keys] for each in inputs[1:]]
            if keys.stop - keys.start == 1:
                # If OpenVINO's first call has one key, it reuses that kernel for more, wrongly.
                out[:] = inputs[2]
                continue
            own = None if mask is None else mask.ravel()[piece.keys].reshape(texts, 1, 1, length)
            bias = self._bias(attention, queries, keys, own)
            (self._biased if bias else self._plain).run(inputs + bias, [out])
        return context.reshape(len(context), -1)

    def _bias(self, attention: Attention, queries: slice, keys: slice, mask: Mask) -> list[Floats]:
        """What is added to the scores of these queries for these keys, if anything is."""
        terms = [] if mask is None else [np.where(mask[..., keys], SEEN, UNSEEN)]
        if self._network.distance_bias is not None:
            terms.append(self._network.distance_bias[None, :, queries, keys])
        if attention.causal or attention.window is not None:
            ahead = np.arange(keys.start - queries.stop + 1, keys.stop - queries.start)
            unseen = attention.causal & (ahead > 0)
            if attention.window is not None:
                unseen |= np.abs(ahead) > attention.window
            if unseen.any():  # Each query's row is the one before, moved on by one key.
                line = np.where(unseen, UNSEEN, SEEN)
                terms.append(sliding_window_view(line, keys.stop - keys.start)[None, None, ::-1])
        return [np.array(sum(terms[1:], terms[0]), order="C")] if terms else []

    def _project(self, number: int, piece: Piece, filled: Floats) -> list[Floats]:
        """The piece's states, with their queries, keys and values in that layer."""
        attention, before, _ = self._layers[number]
        positions, inputs = piece.inputs["positions"], [filled]
        if attention.rotary_base:
            tables = _rotary_tables(
                attention.rotary_base, attention.head_size, self._network.max_length
            )
            inputs += [_padded_rows(table[positions, None]) for table in tables]
        parts = _by_rows(before, inputs, [(attention.heads, attention.head_size)] * 3)
        return [rows[: len(positions)] for rows in (filled, *parts)]

    def _embed(self, piece: Piece, _carried: list[Floats]) -> list[Floats]:
        network, ids, places = self._network, piece.inputs["ids"], piece.inputs["positions"]
        if ids.max() >= len(network.words) or places.max() >= network.max_length:
            raise InputError(
                f"manifest {self._manifest.name}: a batch has token IDs up to {ids.max()} and a "
                f"width of {places.max() + 1}, and the model has {len(network.words)} tokens and "
                f"{network.max_length} positions. Check that the tokenizer is the model's own, "
                "and the policy's width."
            )
        if network.padding_id is not None:
            counted = ids != network.padding_id
            before = np.cumsum(counted) - counted
            before_text = before[np.arange(len(ids)) - places]
            places = network.padding_id + counted * (before - before_text + 1)
        states = network.words[ids]
        if network.positions is not None:
            states += network.positions[places]
        if self._embedding_norm:
            (states,) = _by_rows(self._embedding_norm, [_padded_rows(states)], [states.shape[1:]])
        return [states[: len(ids)]]


def _padded_rows(rows: Floats) -> Floats:
    """Add rows of zeros up to one of a few counts, since each new count costs a compilation."""
    step = min(max(1 << (len(rows) - 1).bit_length() >> 4, 1), 8)
    if spare := -len(rows) % step:
        return np.concatenate([rows, np.zeros((spare, *rows.shape[1:]), np.float32)])
    return rows


def _by_rows(graph: Graph, inputs: list[Floats], shapes: list[tuple[int, ...]]) -> list[Floats]:
    """Run a graph on a few hundred rows at a time. Its outputs' rows have these shapes."""
    count = len(inputs[0])
    outputs = [np.empty((count, *shape), np.float32) for shape in shapes]
    for start in range(0, count, _MOST_ROWS):
        some = slice(start, start + _MOST_ROWS)
        graph.run([each[some] for each in inputs], [each[some] for each in outputs])
    return outputs
