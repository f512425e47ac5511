"""BERT: learnt positions, and a layer norm after each half of a layer."""

from functools import partial
from typing import ClassVar

from harness.model.architectures.config import ACTIVATIONS, Config, Positive, Size, Weights
from harness.model.architectures.network import Attention, FeedForward, Layer, Network
from harness.model.pooling import Floats


class Bert(Config, kw_only=True):
    PREFIX = "bert"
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
    FEED_FORWARD: ClassVar[tuple[str, ...]] = (
        "intermediate.dense",
        "output.dense",
        "output.LayerNorm",
    )

    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-12
    type_vocab_size: Size = 2

    def __post_init__(self) -> None:
        self.check_heads_divide()

    def describe(self, weights: Weights) -> Network:
        hidden = self.hidden_size
        return Network(
            words=weights.tensor("embeddings.word_embeddings.weight", self.vocab_size, hidden),
            positions=self._positions(weights),
            embedding_norm=weights.norm("embeddings.LayerNorm", hidden, self.layer_norm_eps),
            max_length=self.max_position_embeddings,
            depth=self.num_hidden_layers,
            layer=partial(self._layer, weights),
        )

    def _positions(self, weights: Weights) -> Floats:
        name = "embeddings.position_embeddings.weight"
        positions = weights.tensor(name, self.max_position_embeddings, self.hidden_size)
        if not self.HAS_TOKEN_TYPES:
            return positions
        name = "embeddings.token_type_embeddings.weight"
        return positions + weights.tensor(name, self.type_vocab_size, self.hidden_size)[:1]

    def _layer(self, weights: Weights, number: int) -> Layer:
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
