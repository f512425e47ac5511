"""Dense layers in int8 whose result does not depend on the batch.

`int8-per-token` has a scale for each token and one for each column of weights. `int8-calibrated`
has a fixed scale for each channel of its input, found on a fixed sample of texts.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from harness.model.architectures.network import Dense, FeedForward, Layer, Network, Norm
from harness.model.manifest import NO_MODEL, Manifest
from harness.model.packed.writer import CONTRIB, GraphWriter
from harness.model.pooling import Floats, Rows
from harness.model.tokenizer import Tokenizer

TINY = np.float32(1e-12)
SIGNED_ZERO = 128
_ACTIVATION_ZERO = 16
"""An activation is never below GELU's least value, so nearly all steps go to the positive side."""
_LEAST_ACTIVATION = -0.171
TEXTS_FILE = Path(__file__).with_name("calibration.txt")
_LONGEST = 256
_RANDOM_LENGTHS = (1,) * 32 + (2,) * 16 + (4,) * 8 + (8, 32, 64)
"""Attention averages least over the shortest rows, so those give its largest outputs."""
_ROOM_OVER_PEAK = 1.25
_ROOM_OVER_MEDIAN = 2.0
"""Other texts go beyond the sample's peaks, above all in channels that were quiet in the sample."""


class Int8Layers:
    def __init__(self, op: GraphWriter, rows: str) -> None:
        """Write `int8-per-token` layers, for inputs with as many rows as the value `rows`."""
        self._op = op
        count = op("Shape", rows, end=1)
        self._zeros = {
            zero: op("Expand", np.uint8(zero), count) for zero in (SIGNED_ZERO, _ACTIVATION_ZERO)
        }

    def project(self, states: str, denses: list[Dense]) -> list[str]:
        # Where a channel of a layer's input is huge, attention's weights for it are tiny.
        sizes = [np.sqrt(np.square(dense.weight).sum(axis=1)) for dense in denses]
        return [self._evened(states, *pair) for pair in zip(denses, sizes, strict=True)]

    def mix(self, context: str, output: Dense) -> str:
        return self._signed(context, output)

    def widen(self, states: str, denses: list[Dense], norm_before: Norm | None) -> list[str]:
        # Here the huge channels come from the scale of the norm before.
        sizes = np.abs(norm_before.scale) if norm_before else np.ones(1, np.float32)
        gains = np.reciprocal(np.maximum(sizes, np.median(sizes) + TINY))
        return [self._evened(states, dense, gains) for dense in denses]

    def narrow(self, inner: str, block: FeedForward) -> str:
        op = self._op
        if block.gate or block.activation == "silu":
            return self._signed(inner, block.down)
        step = op("Mul", op("ReduceMax", inner, [1]), np.float32(1 / (255 - _ACTIVATION_ZERO)))
        step = op("Max", step, np.float32(-_LEAST_ACTIVATION / _ACTIVATION_ZERO))
        return self._multiply(inner, step, _ACTIVATION_ZERO, block.down)

    def _evened(self, states: str, dense: Dense, gains: Floats) -> str:
        """Multiply, with each channel scaled by its gain and the weights scaled to undo that.

        Otherwise a few channels of BERT's states would use up each token's whole range.
        """
        gains = np.maximum(gains, TINY)
        return self._signed(self._op("Mul", states, gains), undoing(dense, gains))

    def _signed(self, rows: str, dense: Dense) -> str:
        op = self._op
        step = op("Mul", op("ReduceMax", op("Abs", rows), [1]), np.float32(1 / 127))
        return self._multiply(rows, op("Max", step, TINY), SIGNED_ZERO, dense)

    def _multiply(self, rows: str, step: str, zero: int, dense: Dense) -> str:
        op = self._op
        # The same kernel as the standard operator's, which ONNX Runtime 1.23 lacks at our opset.
        scale = (op("Reshape", step, [-1]), self._zeros[zero])
        steps = op("QuantizeLinear", rows, *scale, axis=0, domain=CONTRIB)
        whole, scales = quantize_weight(dense.weight)
        operands = (steps, whole, np.float32(1), scales, np.uint8(zero))
        product = op("MatMulIntegerToFloat", *operands, domain=CONTRIB)
        scaled = op("Mul", product, step)
        return scaled if dense.bias is None else op("Add", scaled, dense.bias)


def undoing(dense: Dense, gains: Floats) -> Dense:
    """Adapt a layer to inputs whose channels have been multiplied by these gains."""
    return Dense(dense.weight / gains[:, None], dense.bias)


def quantize_weight(weight: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Round weights to int8, with a scale for each column, so that no kernel can overflow.

    Without VNNI, x86 adds the products of rows 2i and 2i + 1 in 16 bits, and clips. An input is
    at most 255, so that is safe if the two weights' sum is within 128: a bound that costs far less
    accuracy than 7-bit weights do.
    """
    pairs = np.add.reduceat(weight, np.arange(0, len(weight), 2))
    largest = np.maximum(np.abs(weight).max(axis=0), np.abs(pairs).max(axis=0))
    scales = np.maximum(largest, TINY) / np.float32(127)
    return np.rint(weight / scales).astype(np.int8), scales


class Channels(NamedTuple):
    """The statistics of one value in the graph: each channel's largest magnitude, and its mean."""

    peak: Floats
    mean: Floats
    in_steps: bool = False
    """The value has been scaled for rounding already."""

    @classmethod
    def of(cls, rows: Floats) -> "Channels":
        return cls(np.abs(rows).max(axis=0), rows.mean(axis=0))


class LayerInputs(NamedTuple):
    """The inputs of a layer's dense layers, in the order in which they run."""

    attention: Channels
    context: Channels
    feed_forward: Channels
    inner: Channels


def sample_rows(manifest: Manifest, network: Network) -> Rows:
    """Make the calibration sample: texts, and random tokens that stand for unlike text.

    Of the manifest only the tokenizer counts, so that manifests with other prompts share graphs.
    """
    longest, vocabulary = min(network.max_length, _LONGEST), len(network.words)
    plain = msgspec.structs.replace(
        NO_MODEL,
        name=manifest.name,
        tokenizer=manifest.tokenizer,
        max_length=longest,
        overlong="truncate",
    )
    texts = Tokenizer(plain).encode(TEXTS_FILE.read_text(encoding="utf-8").splitlines())
    # NumPy promises that this generator's numbers never change.
    draw = np.random.RandomState(1).randint
    rows = [draw(vocabulary, size=min(n, longest), dtype=np.int32) for n in _RANDOM_LENGTHS]
    return rows + [text.ids % np.int32(vocabulary) for text in texts if not text.refusal]


class CalibratedLayers(Int8Layers):
    def __init__(self, op: GraphWriter, rows: str, inputs: LayerInputs) -> None:
        """Write a layer that `fold` returned, for inputs with as many rows as `rows` has."""
        super().__init__(op, rows)
        self._inputs = inputs

    def project(self, states: str, denses: list[Dense]) -> list[str]:
        return self._calibrated(states, self._inputs.attention, denses)

    def mix(self, context: str, output: Dense) -> str:
        return self._calibrated(context, self._inputs.context, [output])[0]

    def widen(self, states: str, denses: list[Dense], norm_before: Norm | None) -> list[str]:
        return self._calibrated(states, self._inputs.feed_forward, denses)

    def _calibrated(self, rows: str, channels: Channels, denses: list[Dense]) -> list[str]:
        """Round the input once, and multiply it by each layer. Values out of range are clipped."""
        op, one, zero = self._op, np.float32(1), np.uint8(SIGNED_ZERO)
        if not channels.in_steps:
            gains = _gains(channels)
            rows, channels = op("Mul", rows, gains), _in_steps(channels)
            denses = [undoing(dense, gains) for dense in denses]
        steps = op("QuantizeLinear", rows, one, zero, domain=CONTRIB)
        products = []
        for dense in denses:
            whole, scales = quantize_weight(dense.weight)
            operands = (steps, whole, one, scales, zero, None, _corrected_bias(dense, channels))
            products.append(op("MatMulIntegerToFloat", *operands, domain=CONTRIB))
        return products


def fold(layer: Layer, inputs: LayerInputs, norm_first: bool) -> tuple[Layer, LayerInputs]:
    """Move a gain and a bias into a layer's weights, so that it takes fewer passes."""
    attention, block, norm = layer.attention, layer.feed_forward, layer.attention_norm
    if attention.key_heads == attention.heads:  # Each channel of the context has its own value.
        gains, value = _gains(inputs.context), attention.value
        value = Dense(value.weight * gains, None if value.bias is None else value.bias * gains)
        attention = replace(attention, value=value, output=undoing(attention.output, gains))
        inputs = inputs._replace(context=_in_steps(inputs.context))
    bias = _corrected_bias(block.down, inputs.inner)
    block = replace(block, down=Dense(block.down.weight, bias))
    if not norm_first and not block.gate and norm and norm.bias is not None:
        # The norm's result is added to the block's, so it can carry the bias if `up` takes it off.
        norm, up = replace(norm, bias=norm.bias + bias), block.up
        extra = (bias[:, None] * up.weight).sum(axis=0)
        up = Dense(up.weight, -extra if up.bias is None else up.bias - extra)
        block = replace(block, up=up, down=Dense(block.down.weight, None))
        seen = inputs.feed_forward
        inputs = inputs._replace(feed_forward=Channels(seen.peak + np.abs(bias), seen.mean + bias))
    return replace(layer, attention=attention, attention_norm=norm, feed_forward=block), inputs


def _gains(channels: Channels) -> Floats:
    """What turns each channel's values into steps, from -127 to 127."""
    least = np.median(channels.peak) * _ROOM_OVER_MEDIAN + TINY
    gains: Floats = 127 / np.maximum(channels.peak * _ROOM_OVER_PEAK, least)
    return gains


def _in_steps(channels: Channels) -> Channels:
    gains = _gains(channels)
    return Channels(channels.peak * gains, channels.mean * gains, in_steps=True)


def _corrected_bias(dense: Dense, channels: Channels) -> Floats:
    """Return a bias that makes up for what rounding the weights does to the mean input."""
    whole, scales = quantize_weight(dense.weight)
    lost: Floats = (channels.mean[:, None] * (dense.weight - whole * scales)).sum(axis=0)
    return lost if dense.bias is None else dense.bias + lost
