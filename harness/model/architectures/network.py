"""The parts that an architecture is described with. Every graph is written from a `Network`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from harness.model.pooling import Floats

Activation = Literal["gelu", "gelu-tanh", "relu", "silu"]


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


@dataclass(frozen=True)
class Layer:
    attention: Attention
    attention_norm: Norm | None
    feed_forward: FeedForward
    feed_forward_norm: Norm


@dataclass(frozen=True, kw_only=True)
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

    def for_length(self, length: int) -> "Network":
        """Rotary positions come from no table, so any length will do."""
        if self.positions is None and self.distance_bias is None:
            return replace(self, max_length=length)
        return self
