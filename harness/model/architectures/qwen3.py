"""Qwen3: causal attention with rotary positions, shared keys, RMS norms and a gate."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from harness.model.architectures.config import (
    ACTIVATIONS,
    Config,
    Positive,
    Size,
    Weights,
    rotary_base,
)
from harness.model.architectures.network import Attention, FeedForward, Layer, Network


class Qwen3(Config, kw_only=True):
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
        self.rope_theta = rotary_base(self.rope_parameters, self.rope_theta)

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
