"""`int8-calibrated`: dense layers whose inputs have a fixed scale for each channel.

A product then applies scale and bias as it writes its result, which saves several passes. Only the
activations keep a scale for each token, since their size varies too much for a fixed one.
Users store these vectors, so a recipe that rounds otherwise needs a new value of `quantize`.
"""

from dataclasses import replace

import numpy as np

from harness.model.architectures.network import Dense, FeedForward, Layer, Norm
from harness.model.packed.calibration import Channels, LayerInputs
from harness.model.packed.int8 import SIGNED_ZERO, TINY, Int8Layers, quantize_weight, undoing
from harness.model.packed.writer import CONTRIB, GraphWriter
from harness.model.pooling import Floats

_ROOM_OVER_PEAK = 1.25
_ROOM_OVER_MEDIAN = 2.0
"""Other texts go beyond the sample's peaks, above all in channels that were quiet in the sample."""


class CalibratedLayers:
    def __init__(self, op: GraphWriter, rows: str, inputs: LayerInputs) -> None:
        """For a layer that `fold` returned, and inputs with as many rows as the value `rows`."""
        self._op, self._inputs, self._per_token = op, inputs, Int8Layers(op, rows)

    def project(self, states: str, denses: list[Dense]) -> list[str]:
        return self._multiply(states, self._inputs.attention, denses)

    def mix(self, context: str, output: Dense) -> str:
        return self._multiply(context, self._inputs.context, [output])[0]

    def feed_forward(self, states: str, block: FeedForward, _norm_before: Norm | None) -> str:
        op, denses = self._op, [block.gate, block.up] if block.gate else [block.up]
        first, *gated = self._multiply(states, self._inputs.feed_forward, denses)
        inner = op.activate(first, block.activation)
        return self._per_token.down(op("Mul", inner, *gated) if gated else inner, block)

    def _multiply(self, rows: str, channels: Channels, denses: list[Dense]) -> list[str]:
        """The products share one rounded input. A value beyond its channel's range is clipped."""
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
    """The same layer in fewer passes: a gain and a bias move into existing weights."""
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
    """It makes up for what rounding the weights does to the mean input."""
    whole, scales = quantize_weight(dense.weight)
    lost: Floats = (channels.mean[:, None] * (dense.weight - whole * scales)).sum(axis=0)
    return lost if dense.bias is None else dense.bias + lost
