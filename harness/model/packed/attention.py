"""Attention: the only part of a layer that knows where a text ends.

Queries, keys and values arrive with a row for each token. They are cut into rectangles of
[texts, length]: one for each run of equally long texts when packed, and a single one when padded.
"""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from harness.model.architectures.network import Attention, Network
from harness.model.packed.writer import GraphWriter, Operand
from harness.scheduling.batch import BLOCK_TOKENS, LONG_TOKENS

_UNSEEN = np.float32(-1e30)  # Finite, since a padding token may see nothing, and must not be NaN.
_SEEN = np.float32(0)


class _Span(NamedTuple):
    """A stretch of positions. Both ends are values of shape [1]."""

    start: str
    end: str


class AttentionWriter:
    def __init__(self, op: GraphWriter, network: Network) -> None:
        self._op = op
        self._max_length = network.max_length
        bias = network.distance_bias
        self._distance_bias = "" if bias is None else op.constant(bias[None])
        self._rotations: dict[tuple[float, int], list[str]] = {}

    def rotate(self, rows: str, positions: str, base: float, heads: int, size: int) -> str:
        op = self._op
        if (base, size) not in self._rotations:
            # Rounded to float32 at the same points as in PyTorch, or far positions would differ.
            exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
            speeds = 1 / (base ** exponents.astype(np.float64)).astype(np.float32)
            angles = np.arange(self._max_length, dtype=np.float32)[:, None] * speeds
            self._rotations[base, size] = [op.constant(wave(angles)) for wave in (np.cos, np.sin)]
        # The tables' rows are picked here: given positions, the operator takes no more tokens
        # than the table has rows, and a packed batch may hold more.
        places = op("Unsqueeze", positions, [0])
        waves = [op("Gather", table, places) for table in self._rotations[base, size]]
        line = op("Reshape", rows, [1, -1, heads * size])
        return op("Flatten", op("RotaryEmbedding", line, *waves, num_heads=heads), axis=2)

    def share(self, rows: str, attention: Attention) -> str:
        """Keys or values, with a head for each query's. ONNX Runtime 1.23 pairs them wrongly."""
        op, heads, size = self._op, attention.heads, attention.head_size
        if attention.key_heads == heads:
            return rows
        shared = np.arange(heads) // (heads // attention.key_heads)
        each_head = op("Reshape", rows, [-1, attention.key_heads, size])
        return op("Reshape", op("Gather", each_head, shared, axis=1), [-1, heads * size])

    def packed(self, whole: list[str], attention: Attention, groups: str, positions: str) -> str:
        """`groups` has a pair (texts, length) for each run. A lone run is not copied out.

        Of a lone long text, the queries may be only those at `positions`.
        """
        op = self._op

        def one_group() -> str:
            skipped = op("Cast", op("Gather", positions, [0]), to=TensorProto.INT64)
            return self._attend(whole, attention, op("Reshape", groups, [2]), skipped=skipped)

        def each_group() -> str:
            sizes = op("ReduceProd", groups, [1])
            ends = op("CumSum", sizes, 0)
            tables = (op("Sub", ends, sizes), ends, groups)

            def group(index: str) -> str:
                start, end, shape = (op("Gather", table, index) for table in tables)
                parts = [op("Slice", part, start, end) for part in whole]
                return self._attend(parts, attention, shape)

            return op.loop(op("Size", sizes), group, axis=0)

        return op.branch(op("Equal", op("Size", groups), 2), one_group, each_group)

    def padded(self, whole: list[str], attention: Attention, mask: str) -> str:
        """`mask` is [texts, length], and true for a text's own tokens."""
        op = self._op
        padding = op("Unsqueeze", op("Where", mask, _SEEN, _UNSEEN), [1, 2])
        return self._attend(whole, attention, op("Shape", mask), padding)

    def _attend(
        self,
        parts: list[str],
        attention: Attention,
        shape: str,
        padding: str = "",
        skipped: Operand = (0,),
    ) -> str:
        """One rectangle. `padding` is [texts, 1, 1, length], and is added to the scores."""
        op = self._op
        width = attention.heads * attention.head_size
        cube = op("Concat", op("Gather", shape, [0]), [-1, width], axis=0)
        shaped = [op("Reshape", part, cube) for part in parts]
        length = op("Gather", shape, [1])

        def at_once() -> str:
            text = _Span(op.constant([0]), length)
            bias = self._bias(attention, text, text, padding, causal=False)
            return self._kernel(shaped, attention, bias, attention.causal)

        def in_blocks() -> str:
            return self._in_blocks(shaped, attention, length, padding, skipped)

        if self._max_length <= LONG_TOKENS:
            return op("Flatten", at_once(), axis=2)
        is_short = op("LessOrEqual", length, LONG_TOKENS)
        return op("Flatten", op.branch(is_short, at_once, in_blocks), axis=2)

    def _in_blocks(
        self, shaped: list[str], attention: Attention, length: str, padding: str, skipped: Operand
    ) -> str:
        """A few queries at a time, each block with only the keys that it can see.

        The kernel holds all of its scores at once: gigabytes, for a text of 8,192 tokens.
        """
        op = self._op
        behind = self._max_length if attention.window is None else attention.window
        ahead = 0 if attention.causal else behind
        given = op("Shape", shaped[0], start=1, end=2)

        def block(index: str) -> str:
            start = op("Mul", index, [BLOCK_TOKENS])
            rows = _Span(start, op("Min", op("Add", start, BLOCK_TOKENS), given))
            queries = _Span(*(op("Add", end, skipped) for end in rows))
            first, last = op("Sub", queries.start, behind), op("Add", queries.end, ahead)
            keys = _Span(op("Max", first, 0), op("Min", last, length))
            spans = zip(shaped, (rows, keys, keys), strict=True)
            parts = [op("Slice", part, *span, [1]) for part, span in spans]
            bias = self._bias(attention, queries, keys, padding, attention.causal)
            return self._kernel(parts, attention, bias, causal=False)

        count = op("Squeeze", op("Div", op("Add", given, BLOCK_TOKENS - 1), BLOCK_TOKENS))
        return op.loop(count, block, axis=1)

    def _kernel(self, parts: list[str], attention: Attention, bias: str, causal: bool) -> str:
        op, heads = self._op, attention.heads
        # Attention's shape inference takes an unknown width for 0.
        declared = [op.declare(part, [None, None, heads * attention.head_size]) for part in parts]
        return op(
            "Attention",
            *declared,
            bias,
            q_num_heads=heads,
            kv_num_heads=heads,
            is_causal=int(causal),
        )

    def _bias(
        self, attention: Attention, queries: _Span, keys: _Span, padding: str, causal: bool
    ) -> str:
        """What is added to the scores of these queries for these keys; empty if nothing is."""
        op, terms = self._op, []
        starts, ends = (op("Concat", *pair, axis=0) for pair in zip(queries, keys, strict=True))
        if padding:
            terms.append(op("Expand", op("Slice", padding, *keys, [3]), op("Sub", ends, starts)))
        if self._distance_bias:
            terms.append(op("Slice", self._distance_bias, starts, ends, [2, 3]))
        if causal or attention.window is not None:
            ahead = op("Sub", self._places(keys), op("Unsqueeze", self._places(queries), [1]))
            if causal:
                terms.append(op("Where", op("Greater", ahead, np.float32(0)), _UNSEEN, _SEEN))
            if attention.window is not None:
                is_far = op("Greater", op("Abs", ahead), np.float32(attention.window))
                terms.append(op("Where", is_far, _UNSEEN, _SEEN))
        return op("Sum", *terms) if len(terms) > 1 else "".join(terms)

    def _places(self, span: _Span) -> str:
        op = self._op
        places = op("Range", op("Squeeze", span.start), op("Squeeze", span.end), 1)
        return op("Cast", places, to=TensorProto.FLOAT)
