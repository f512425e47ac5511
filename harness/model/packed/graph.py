"""Writing a network's ONNX graphs: packed, padded, and one for each step.

Each dense layer is one product over all tokens. Only attention knows where a text ends.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from onnx import TensorProto, helper

from harness.model.architectures.network import (
    SEEN,
    UNSEEN,
    Activation,
    Attention,
    Dense,
    FeedForward,
    Layer,
    Network,
    Norm,
    rotary_tables,
)
from harness.model.batches import PackedBatch
from harness.model.manifest import Manifest
from harness.model.packed import cache
from harness.model.packed.int8 import (
    CalibratedLayers,
    Channels,
    Int8Layers,
    LayerInputs,
    fold,
    sample_rows,
)
from harness.model.packed.writer import GraphWriter, Operand
from harness.model.sessions import open_session, release_freed_memory
from harness.scheduling.batch import BLOCK_TOKENS, LONG_TOKENS
from harness.system.outputs import atomic_writer, write_atomically

_value = helper.make_tensor_value_info
_PACKED_INPUTS = (
    _value("ids", TensorProto.INT32, ["tokens"]),
    _value("positions", TensorProto.INT32, ["tokens"]),
    _value("groups", TensorProto.INT64, ["groups", 2]),
)
_PADDED_INPUTS = (
    _value("input_ids", TensorProto.INT32, ["texts", "length"]),
    _value("attention_mask", TensorProto.BOOL, ["texts", "length"]),
)


class _Batch(NamedTuple):
    """The values by which one graph knows its tokens. Only a padded one has a mask."""

    ids: str
    positions: str
    mask: str = ""


_PACKED = _Batch("ids", "positions")


def write_graphs(
    network: Network, manifest: Manifest, folder: Path, report: Callable[[str], object]
) -> None:
    """Write the graphs, their weights, and for float32 the network itself."""
    calibration = []
    if manifest.quantize == "int8-calibrated":
        report("calibrating")
        calibration = _calibrate(network, manifest, folder)
        release_freed_memory()
    hidden, files, widths = network.words.shape[1], {}, dict[str, int]()
    with atomic_writer(folder / cache.WEIGHTS_FILE) as weights:
        op = GraphWriter(weights, cache.WEIGHTS_FILE)
        writer = _NetworkWriter(op, network)
        described = [] if manifest.quantize else [_described(op, network, "C")]
        padded = writer.padded_batch() if manifest.config and not manifest.quantize else None
        states, padded_states = writer.embed(_PACKED), writer.embed(padded) if padded else ""
        cuts = [[], [states]]
        dense: Callable[[str], DenseLayers] = partial(Int8Layers, op)
        for number in range(network.depth):
            op.stored.clear()
            layer = network.layer(number)
            if calibration:
                layer, seen = fold(layer, calibration[number], network.norm_first)
                dense = partial(CalibratedLayers, op, inputs=seen)
            elif not manifest.quantize:
                dense = partial(FloatLayers, op, blocked=cache.is_blocked())
                described.append(_described(op, layer, "F"))
            first_only = number == network.depth - 1 and manifest.pools_first_token
            states, cut = writer.layer(states, layer, dense, _PACKED, first_only)
            cuts.append(cut)
            widths |= dict.fromkeys(cut[1:], layer.attention.heads * layer.attention.head_size)
            if padded:
                padded_states, _ = writer.layer(padded_states, layer, dense, padded)
            report(f"layer {number + 1} of {network.depth}")
        cuts.append([writer.norm(states, network.final_norm)])
        values = [
            [_value(name, TensorProto.FLOAT, [None, widths.get(name, hidden)]) for name in cut]
            for cut in cuts
        ]
        for number, (inputs, outputs) in enumerate(pairwise(values)):
            files[f"step-{number:04}.onnx"] = op.serialize([*inputs, *_PACKED_INPUTS], *outputs)
        files[cache.GRAPH_FILE] = op.serialize(_PACKED_INPUTS, *values[-1])
        if padded:
            shape = op("Concat", op("Shape", "input_ids"), [hidden], axis=0)
            rows = writer.norm(padded_states, network.final_norm)
            name = op("Reshape", rows, shape, name="last_hidden_state")
            output = _value(name, TensorProto.FLOAT, ["texts", "length", hidden])
            files[cache.PADDED_FILE] = op.serialize(_PADDED_INPUTS, output)
        if described:
            files[cache.NETWORK_FILE] = msgspec.json.encode([described[0], described[1:]])
    for name, content in files.items():
        write_atomically(folder / name, content)


def _described(op: GraphWriter, part: Network | Layer, order: Literal["C", "F"]) -> Any:
    """Describe a part as JSON can, with each array's offset, shape and order in the weights' file.

    The graphs take tables by rows and layers by columns, so no large array is stored again.
    """

    def place(value: Any) -> Any:
        if callable(value):
            return None
        stored = np.asarray(value.T if order == "F" else value, np.float32)
        return op.store(stored), value.shape, order

    return msgspec.to_builtins(part, enc_hook=place)


def _calibrate(network: Network, manifest: Manifest, folder: Path) -> list[LayerInputs]:
    """Run the sample through the network in float32, with one layer in memory at a time."""
    feed, found = PackedBatch(sample_rows(manifest, network), manifest).inputs, []
    # Named like any unfinished file, so that the build removes them.
    weights_path, graph_path = folder / ".weights.partial", folder / ".graph.partial"
    with weights_path.open("wb") as weights:
        op = GraphWriter(weights, weights_path.name)
        writer, dense = _NetworkWriter(op, network), FloatLayers(op)
        states, inputs = writer.embed(_PACKED), _PACKED_INPUTS
        for number in range(network.depth):
            op.stored.clear()
            dense.inputs.clear()
            states, _ = writer.layer(states, network.layer(number), lambda _: dense, _PACKED)
            output = _value(states, TensorProto.FLOAT, [None, network.words.shape[1]])
            read = [_value(op("Identity", x), TensorProto.FLOAT, None) for x in dense.inputs]
            graph_path.write_bytes(op.serialize(inputs, output, *read))
            session = open_session(graph_path, manifest, 1, derived=True)
            given = {each.name: feed[each.name] for each in session.get_inputs()}
            feed[states], *seen = session.run(None, given)
            found.append(LayerInputs(*map(Channels.of, seen)))
            inputs = (output, *_PACKED_INPUTS[1:])
    return found


class FloatLayers:
    """Dense layers as matrix products or, if `blocked`, as 1 × 1 convolutions over a row of pixels.

    ONNX Runtime's blocked convolution adds the bias in the same pass, and for a handful of tokens
    it streams the weights a fifth faster than MatMul does.
    """

    def __init__(self, op: GraphWriter, _rows: str = "", blocked: bool = False) -> None:
        self._op, self._blocked = op, blocked
        self.inputs: list[str] = []
        """What each product so far has read, for calibration. Products may share an input."""

    def project(self, states: str, denses: list[Dense]) -> list[str]:
        return list(map(self._leave, self.widen(states, denses, None), denses))

    def mix(self, context: str, output: Dense) -> str:
        return self.project(context, [output])[0]

    def widen(self, states: str, denses: list[Dense], norm_before: Norm | None) -> list[str]:
        """Multiply by each layer. If `blocked`, the results stay pixels."""
        if self._blocked:
            pixels = self._op("Reshape", states, [1, 1, -1, denses[0].weight.shape[0]])
            states = self._op("Transpose", pixels, perm=[0, 3, 1, 2])
        return [self._dense(states, dense) for dense in denses]

    def narrow(self, inner: str, block: FeedForward) -> str:
        return self._leave(self._dense(inner, block.down), block.down)

    def _dense(self, values: str, dense: Dense) -> str:
        if values not in self.inputs:
            self.inputs.append(values)
        if self._blocked:
            return self._op("Conv", values, dense.weight.T[:, :, None, None], dense.bias)
        return self._op("Gemm", values, dense.weight.T, dense.bias, transB=1)

    def _leave(self, values: str, last: Dense) -> str:
        if not self._blocked:
            return values
        pixels = self._op("Transpose", values, perm=[0, 2, 3, 1])
        return self._op("Reshape", pixels, [-1, last.weight.shape[1]])


DenseLayers = FloatLayers | Int8Layers


class _NetworkWriter:
    def __init__(self, op: GraphWriter, network: Network) -> None:
        self._op, self._network = op, network
        self._attention = AttentionWriter(op, network)
        self._words = op.constant(network.words)
        self._rotations: dict[tuple[float, int], list[str]] = {}

    def padded_batch(self) -> _Batch:
        op = self._op
        shape = op("Shape", "input_ids")
        places = op("Cast", op("Range", 0, op("Gather", shape, 1), 1), to=TensorProto.INT32)
        positions = op("Reshape", op("Expand", places, shape), [-1])
        return _Batch(op("Reshape", "input_ids", [-1]), positions, "attention_mask")

    def embed(self, batch: _Batch) -> str:
        op, network = self._op, self._network
        states = op("Gather", self._words, batch.ids)
        if network.positions is not None:
            states = op("Add", states, op("Gather", network.positions, self._places(batch)))
        return self.norm(states, network.embedding_norm)

    def layer(
        self,
        states: str,
        layer: Layer,
        dense_for: Callable[[str], DenseLayers],
        batch: _Batch,
        first_only: bool = False,
    ) -> tuple[str, list[str]]:
        """Write a layer. Return its output, and the states, queries, keys and values within it.

        `dense_for` gives the dense layers for inputs with as many rows as a value has.
        """
        op, attention, norm_first = self._op, layer.attention, self._network.norm_first
        dense, block = dense_for(states), layer.feed_forward
        entered = self.norm(states, layer.attention_norm) if norm_first else states
        *turned, values = dense.project(entered, [attention.query, attention.key, attention.value])
        queries, keys = self._turn(turned, attention, batch)
        cut = [states, queries, self._share(keys, attention), self._share(values, attention)]
        context = self._attention.attend(cut[1:], attention, batch.mask)
        if first_only:  # From here on no token affects another.
            is_first = op("Equal", batch.positions, np.int32(0))
            states, context = (op("Compress", x, is_first, axis=0) for x in (states, context))
            dense = dense_for(states)
        states = op("Add", dense.mix(context, attention.output), states)
        norm = layer.feed_forward_norm if norm_first else layer.attention_norm
        entered = self.norm(states, norm)
        inner, *gated = dense.widen(entered, block.widening, norm)
        inner = self._activate(inner, block.activation)
        change = dense.narrow(op("Mul", inner, *gated) if gated else inner, block)
        if norm_first:
            return op("Add", change, states), cut
        return self.norm(op("Add", change, entered), layer.feed_forward_norm), cut

    def norm(self, rows: str, norm: Norm | None) -> str:
        if norm is None:
            return rows
        kind = "RMSNormalization" if norm.rms else "LayerNormalization"
        return self._op(kind, rows, norm.scale, norm.bias, epsilon=norm.epsilon)

    def _activate(self, values: str, activation: Activation) -> str:
        if activation == "relu":
            return self._op("Relu", values)
        if activation == "silu":
            return self._op("Mul", values, self._op("Sigmoid", values))
        return self._op("Gelu", values, approximate="none" if activation == "gelu" else "tanh")

    def _places(self, batch: _Batch) -> str:
        """Each token's row in the table of positions."""
        op = self._op
        if self._network.padding_id is None:
            return batch.positions
        padding = np.int32(self._network.padding_id)
        is_padding = op("Equal", batch.ids, padding)
        counted = op("Cast", op("Not", is_padding), to=TensorProto.INT32)
        before = op("CumSum", counted, 0, exclusive=1)
        tokens = op("Cast", op("Range", 0, op("Size", batch.ids), 1), to=TensorProto.INT32)
        before_text = op("Gather", before, op("Sub", tokens, batch.positions))
        places = op("Add", op("Sub", before, before_text), padding + 1)
        return op("Where", is_padding, padding, places)

    def _turn(self, parts: list[str], attention: Attention, batch: _Batch) -> list[str]:
        """Queries and keys, normed head by head and rotated, where the layer does either."""
        op, size, base = self._op, attention.head_size, attention.rotary_base
        if base and (base, size) not in self._rotations:
            tables = rotary_tables(base, size, self._network.max_length)
            self._rotations[base, size] = list(map(op.constant, tables))
        norms, turned = attention.head_norms or (None, None), []
        counts = attention.heads, attention.key_heads
        for rows, heads, norm in zip(parts, counts, norms, strict=True):
            if norm:
                each_head = self.norm(op("Reshape", rows, [-1, size]), norm)
                rows = op("Reshape", each_head, [-1, heads * size])
            if base:
                # The tables' rows are picked here: given positions, the operator takes no more
                # tokens than the table has rows, and a packed batch may hold more.
                places = op("Unsqueeze", batch.positions, [0])
                waves = [op("Gather", table, places) for table in self._rotations[base, size]]
                line = op("Reshape", rows, [1, -1, heads * size])
                rows = op("Flatten", op("RotaryEmbedding", line, *waves, num_heads=heads), axis=2)
            turned.append(rows)
        return turned

    def _share(self, rows: str, attention: Attention) -> str:
        """Repeat keys or values for each query's head. ONNX Runtime 1.23 pairs them wrongly."""
        op, heads, size = self._op, attention.heads, attention.head_size
        if attention.key_heads == heads:
            return rows
        shared = np.arange(heads) // (heads // attention.key_heads)
        each_head = op("Reshape", rows, [-1, attention.key_heads, size])
        return op("Reshape", op("Gather", each_head, shared, axis=1), [-1, heads * size])


class _Span(NamedTuple):
    """A stretch of positions. Both ends are values of shape [1]."""

    start: str
    end: str


class AttentionWriter:
    """Writes attention, on queries, keys and values that have a row for each token.

    They are cut into rectangles of [texts, length]: one for each run of equally long texts when
    packed, and a single one when padded.
    """

    def __init__(self, op: GraphWriter, network: Network) -> None:
        self._op = op
        self._max_length = network.max_length
        bias = network.distance_bias
        self._distance_bias = "" if bias is None else op.constant(bias[None])

    def attend(self, whole: list[str], attention: Attention, mask: str) -> str:
        """Attend within each text. If padded, `mask` is [texts, length], and true for real tokens.

        If packed, the input `groups` has a pair (texts, length) for each run. Of a lone long text,
        the queries may be only those at the input `positions`.
        """
        op, groups = self._op, "groups"
        if mask:
            padding = op("Unsqueeze", op("Where", mask, SEEN, UNSEEN), [1, 2])
            return self._rectangle(whole, attention, op("Shape", mask), padding)

        def one_group() -> str:
            skipped = op("Cast", op("Gather", "positions", [0]), to=TensorProto.INT64)
            return self._rectangle(whole, attention, op("Reshape", groups, [2]), skipped=skipped)

        def each_group() -> str:
            sizes = op("ReduceProd", groups, [1])
            ends = op("CumSum", sizes, 0)
            tables = (op("Sub", ends, sizes), ends, groups)

            def group(index: str) -> str:
                start, end, shape = (op("Gather", table, index) for table in tables)
                parts = [op("Slice", part, start, end) for part in whole]
                return self._rectangle(parts, attention, shape)

            return op.loop(op("Size", sizes), group, axis=0)

        return op.branch(op("Equal", op("Size", groups), 2), one_group, each_group)

    def _rectangle(
        self,
        parts: list[str],
        attention: Attention,
        shape: str,
        padding: str = "",
        skipped: Operand = (0,),
    ) -> str:
        """Attend over one rectangle. `padding`, [texts, 1, 1, length], is added to the scores."""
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
        """Attend for a few queries at a time, each block with only the keys that it can see.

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
        options: dict[str, Any] = {"q_num_heads": heads, "kv_num_heads": heads}
        return op("Attention", *declared, bias, is_causal=int(causal), **options)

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
                terms.append(op("Where", op("Greater", ahead, np.float32(0)), UNSEEN, SEEN))
            if attention.window is not None:
                is_far = op("Greater", op("Abs", ahead), np.float32(attention.window))
                terms.append(op("Where", is_far, UNSEEN, SEEN))
        return op("Sum", *terms) if len(terms) > 1 else "".join(terms)

    def _places(self, span: _Span) -> str:
        op = self._op
        places = op("Range", op("Squeeze", span.start), op("Squeeze", span.end), 1)
        return op("Cast", places, to=TensorProto.FLOAT)
