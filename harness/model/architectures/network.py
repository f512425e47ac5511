"""The parts that an architecture is described with. Every graph is written from a `Network`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from harness.model.pooling import Floats

Activation = Literal["gelu", "gelu-tanh", "relu", "silu"]
SEEN, UNSEEN = np.float32(0), np.float32(-1e30)
"""Masks for scores. They are finite, as a padding token may see nothing and must not be NaN."""


class UnknownArchitecture(Exception):
    """The model is not one that our graphs can stand in for. The message says why."""


@dataclass(frozen=True)
class Dense:
    weight: Floats
    """[inputs, outputs]"""
    bias: Floats | None


@dataclass(frozen=True)
class Norm:
    scale: Floats
    bias: Floats | None
    epsilon: float
    rms: bool = False
    """Divide by the root mean square, and leave the mean in."""


@dataclass(frozen=True)
class Attention:
    query: Dense
    key: Dense
    value: Dense
    output: Dense
    heads: int
    """Of the queries. Narrower keys and values have fewer, each shared by neighbouring queries."""
    causal: bool = False
    window: int | None = None
    """The greatest distance at which a token sees another."""
    rotary_base: float | None = None
    head_norms: tuple[Norm, Norm] | None = None
    """For each head of the queries and of the keys, before the rotation."""

    @property
    def head_size(self) -> int:
        return int(self.query.weight.shape[1]) // self.heads

    @property
    def key_heads(self) -> int:
        return int(self.key.weight.shape[1]) // self.head_size


@dataclass(frozen=True)
class FeedForward:
    """down(activation(up(x))), or with a gate down(activation(gate(x)) * up(x))."""

    up: Dense
    activation: Activation
    down: Dense
    gate: Dense | None = None

    @property
    def widening(self) -> list[Dense]:
        """The layers that read x. The first one's result is activated."""
        return [self.gate, self.up] if self.gate else [self.up]


@dataclass(frozen=True)
class Layer:
    attention: Attention
    attention_norm: Norm | None
    feed_forward: FeedForward
    feed_forward_norm: Norm


@dataclass(frozen=True)
class Network:
    words: Floats
    max_length: int
    depth: int
    layer: Callable[[int], Layer]
    """Reads a layer when it is asked for, so that a build holds one at a time."""
    positions: Floats | None = None
    """Added to the words, with the embedding of token type 0 in it."""
    padding_id: int | None = None
    """Positions count on from this ID, and a token that has it takes it as its position."""
    distance_bias: Floats | None = None
    """[heads, max_length, max_length], added to every layer's attention scores."""
    embedding_norm: Norm | None = None
    norm_first: bool = False
    """A layer's norms come before its two halves, where BERT's come after."""
    final_norm: Norm | None = None


def rotary_tables(base: float, head_size: int, length: int) -> tuple[Floats, Floats]:
    """Compute the cosines and sines that rotate a head, with a row for each position."""
    # Rounded to float32 at the same points as in PyTorch, or far positions would differ.
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    speeds = 1 / (base ** exponents.astype(np.float64)).astype(np.float32)
    angles = np.arange(length, dtype=np.float32)[:, None] * speeds
    return np.cos(angles), np.sin(angles)
