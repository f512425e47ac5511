"""ModernBERT and Qwen3, which have rotary positions, norms that come first, and a gate."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np

from harness.model.architectures.config import ACTIVATIONS, Config, Positive, Size, Weights
from harness.model.architectures.network import (
    Attention,
    Dense,
    FeedForward,
    Layer,
    Network,
    Norm,
    UnknownArchitecture,
)

_LayerType = Literal["full_attention", "sliding_attention"]


class ModernBert(Config, kw_only=True):
    """Most of its layers attend within a window."""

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
        self.global_rope_theta = _rotary_base(given.get("full_attention"), self.global_rope_theta)
        self.local_rope_theta = _rotary_base(given.get("sliding_attention"), self.local_rope_theta)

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


class Qwen3(Config, kw_only=True):
    """It has causal attention, shared keys and RMS norms."""

    PREFIX = "model"
    WORDS = "embed_tokens.weight"
    SUPPORTED: ClassVar = {"hidden_act": tuple(ACTIVATIONS), "use_sliding_window": (False,)}

    num_key_value_heads: Size
    head_dim: Size = 128
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    is_causal: bool = True
    layer_types: list[Literal["full_attention"]] | None = None
    rope_theta: Positive = 10_000
    rope_parameters: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is no multiple of num_key_value_heads")
        self.rope_theta = _rotary_base(self.rope_parameters, self.rope_theta)

    def describe(self, weights: Weights) -> Network:
        last = weights.rms_norm("norm", self.hidden_size, self.rms_norm_eps)
        return replace(super().describe(weights), norm_first=True, final_norm=last)

    def layer(self, weights: Weights, number: int) -> Layer:
        hidden, inner, size = self.hidden_size, self.intermediate_size, self.head_dim
        wide, narrow = size * self.num_attention_heads, size * self.num_key_value_heads
        at, bias, epsilon = f"layers.{number}", self.attention_bias, self.rms_norm_eps
        attention = Attention(
            weights.dense(f"{at}.self_attn.q_proj", hidden, wide, bias),
            weights.dense(f"{at}.self_attn.k_proj", hidden, narrow, bias),
            weights.dense(f"{at}.self_attn.v_proj", hidden, narrow, bias),
            weights.dense(f"{at}.self_attn.o_proj", wide, hidden, bias),
            self.num_attention_heads,
            causal=self.is_causal,
            rotary_base=self.rope_theta,
            head_norms=(
                weights.rms_norm(f"{at}.self_attn.q_norm", size, epsilon),
                weights.rms_norm(f"{at}.self_attn.k_norm", size, epsilon),
            ),
        )
        feed_forward = FeedForward(
            weights.dense(f"{at}.mlp.up_proj", hidden, inner, bias=False),
            ACTIVATIONS[self.hidden_act],
            weights.dense(f"{at}.mlp.down_proj", inner, hidden, bias=False),
            gate=weights.dense(f"{at}.mlp.gate_proj", hidden, inner, bias=False),
        )
        return Layer(
            attention,
            weights.rms_norm(f"{at}.input_layernorm", hidden, epsilon),
            feed_forward,
            weights.rms_norm(f"{at}.post_attention_layernorm", hidden, epsilon),
        )


def _split(dense: Dense, parts: int) -> list[Dense]:
    biases = [None] * parts if dense.bias is None else np.split(dense.bias, parts)
    return list(map(Dense, np.split(dense.weight, parts, axis=1), biases))


def _rotary_base(parameters: Mapping[str, Any] | None, default: float) -> float:
    """Read the rotary base from `rope_parameters`, which newer files have for a bare number."""
    rest = dict(parameters or {})
    base = rest.pop("rope_theta", default)
    for key, value in rest.items():
        if (key, value) not in (("rope_type", "default"), ("partial_rotary_factor", 1)):
            raise UnknownArchitecture(f"its rope_parameters have {key} = {value!r}")
    if not isinstance(base, int | float) or not base > 0:
        raise UnknownArchitecture(f"its rope_theta is {base!r}")
    return float(base)
