"""BERT and its close relatives: DistilBERT, RoBERTa, XLM-RoBERTa, CamemBERT and MPNet."""

from dataclasses import replace
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta, field

from harness.model.architectures.config import ACTIVATIONS, Config, Positive, Size, Weights
from harness.model.architectures.network import Attention, FeedForward, Layer, Network

_BUCKET_STARTS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)
"""Distances in one direction: one by one up to 8, and then in steps of √2."""


class Bert(Config, kw_only=True):
    PREFIX = "bert"
    WORDS = "embeddings.word_embeddings.weight"
    SUPPORTED: ClassVar = {
        "hidden_act": tuple(ACTIVATIONS),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "is_causal": (False,),
    }
    HAS_TOKEN_TYPES: ClassVar[bool] = True
    LAYERS: ClassVar[str] = "encoder.layer"
    ATTENTION: ClassVar[tuple[str, ...]] = (
        *("attention.self.query", "attention.self.key", "attention.self.value"),
        *("attention.output.dense", "attention.output.LayerNorm"),
    )
    FEED_FORWARD: ClassVar = ("intermediate.dense", "output.dense", "output.LayerNorm")

    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-12
    type_vocab_size: Size = 2

    def describe(self, weights: Weights) -> Network:
        hidden, name = self.hidden_size, "embeddings.position_embeddings.weight"
        positions = weights.tensor(name, self.max_position_embeddings, hidden)
        if self.HAS_TOKEN_TYPES:
            name = "embeddings.token_type_embeddings.weight"
            positions = positions + weights.tensor(name, self.type_vocab_size, hidden)[:1]
        norm = weights.norm("embeddings.LayerNorm", hidden, self.layer_norm_eps)
        return replace(super().describe(weights), positions=positions, embedding_norm=norm)

    def layer(self, weights: Weights, number: int) -> Layer:
        hidden, inner, at = self.hidden_size, self.intermediate_size, f"{self.LAYERS}.{number}."
        *projections, attention_norm = (at + name for name in self.ATTENTION)
        up, down, final_norm = (at + name for name in self.FEED_FORWARD)
        query, key, value, output = (weights.dense(name, hidden, hidden) for name in projections)
        return Layer(
            Attention(query, key, value, output, self.num_attention_heads),
            weights.norm(attention_norm, hidden, self.layer_norm_eps),
            FeedForward(
                weights.dense(up, hidden, inner),
                ACTIVATIONS[self.hidden_act],
                weights.dense(down, inner, hidden),
            ),
            weights.norm(final_norm, hidden, self.layer_norm_eps),
        )


class DistilBert(Bert, kw_only=True):
    PREFIX = "distilbert"
    SUPPORTED: ClassVar = {"activation": tuple(ACTIVATIONS), "is_causal": (False,)}
    HAS_TOKEN_TYPES = False
    LAYERS = "transformer.layer"
    ATTENTION = (*(f"attention.{name}_lin" for name in ("q", "k", "v", "out")), "sa_layer_norm")
    FEED_FORWARD = ("ffn.lin1", "ffn.lin2", "output_layer_norm")

    hidden_size: Size = field(name="dim")
    intermediate_size: Size = field(name="hidden_dim")
    num_hidden_layers: Size = field(name="n_layers")
    num_attention_heads: Size = field(name="n_heads")
    hidden_act: str = field(name="activation", default="gelu")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.layer_norm_eps = 1e-12  # Whatever the file says.


class Roberta(Bert, kw_only=True):
    PREFIX = "roberta"

    pad_token_id: Annotated[int, Meta(ge=0)] = 1

    def describe(self, weights: Weights) -> Network:
        longest = self.max_position_embeddings - self.pad_token_id - 1
        return replace(super().describe(weights), padding_id=self.pad_token_id, max_length=longest)


class MPNet(Roberta, kw_only=True):
    PREFIX = "mpnet"
    SUPPORTED: ClassVar = Roberta.SUPPORTED | {"relative_attention_num_buckets": (32,)}
    HAS_TOKEN_TYPES = False
    ATTENTION = (*(f"attention.attn.{name}" for name in "qkvo"), "attention.LayerNorm")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pad_token_id = 1  # Whatever the file says.

    def describe(self, weights: Weights) -> Network:
        network, half = super().describe(weights), len(_BUCKET_STARTS)
        name = "encoder.relative_attention_bias.weight"
        table = weights.tensor(name, 2 * half, self.num_attention_heads)
        places = np.arange(network.max_length)
        ahead = places - places[:, None]
        buckets = np.searchsorted(_BUCKET_STARTS, np.abs(ahead), side="right") - 1
        return replace(network, distance_bias=table.T[:, buckets + half * (ahead > 0)])
