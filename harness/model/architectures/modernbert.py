"""ModernBERT: rotary positions, a gated feed-forward, and a local window in most layers."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np

from harness.model.architectures.config import (
    ACTIVATIONS,
    Config,
    Positive,
    Size,
    Weights,
    rotary_base,
)
from harness.model.architectures.network import Attention, Dense, FeedForward, Layer, Network, Norm

_LayerType = Literal["full_attention", "sliding_attention"]


class ModernBert(Config, kw_only=True):
    PREFIX = "model"
    WORDS = "embeddings.tok_embeddings.weight"
    SUPPORTED: ClassVar = {
        "hidden_activation": tuple(ACTIVATIONS),
        "is_causal": (False,),
        "head_dim": (),
        "sliding_window": (),
    }

    hidden_activation: str = "gelu"
    norm_eps: Positive = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Size = 128
    global_attn_every_n_layers: Size = 3
    layer_types: list[_LayerType] | None = None
    global_rope_theta: Positive = 160_000
    local_rope_theta: Positive = 10_000
    rope_parameters: dict[_LayerType, dict[str, Any] | None] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have an entry for each layer")
        given = self.rope_parameters or {}
        self.global_rope_theta = rotary_base(given.get("full_attention"), self.global_rope_theta)
        self.local_rope_theta = rotary_base(given.get("sliding_attention"), self.local_rope_theta)

    def describe(self, weights: Weights) -> Network:
        first, last = self._norm(weights, "embeddings.norm"), self._norm(weights, "final_norm")
        network = super().describe(weights)
        return replace(network, embedding_norm=first, norm_first=True, final_norm=last)

    def layer(self, weights: Weights, number: int) -> Layer:
        hidden, inner, at = self.hidden_size, self.intermediate_size, f"layers.{number}"
        is_local = bool(number % self.global_attn_every_n_layers)
        if self.layer_types:
            is_local = self.layer_types[number] == "sliding_attention"
        joined = weights.dense(f"{at}.attn.Wqkv", hidden, 3 * hidden, self.attention_bias)
        query, key, value = _split(joined, 3)
        gate, up = _split(weights.dense(f"{at}.mlp.Wi", hidden, 2 * inner, self.mlp_bias), 2)
        down = weights.dense(f"{at}.mlp.Wo", inner, hidden, self.mlp_bias)
        attention = Attention(
            query,
            key,
            value,
            weights.dense(f"{at}.attn.Wo", hidden, hidden, self.attention_bias),
            self.num_attention_heads,
            window=self.local_attention // 2 if is_local else None,
            rotary_base=self.local_rope_theta if is_local else self.global_rope_theta,
        )
        return Layer(
            attention,
            self._norm(weights, f"{at}.attn_norm") if number else None,
            FeedForward(up, ACTIVATIONS[self.hidden_activation], down, gate),
            self._norm(weights, f"{at}.mlp_norm"),
        )

    def _norm(self, weights: Weights, name: str) -> Norm:
        return weights.norm(name, self.hidden_size, self.norm_eps, self.norm_bias)


def _split(dense: Dense, parts: int) -> list[Dense]:
    biases = [None] * parts if dense.bias is None else np.split(dense.bias, parts)
    return list(map(Dense, np.split(dense.weight, parts, axis=1), biases))
