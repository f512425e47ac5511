"""MPNet: RoBERTa with no token types, and a learnt bias for the distance between two tokens."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from harness.model.architectures.config import Weights
from harness.model.architectures.network import Network
from harness.model.architectures.roberta import Roberta

_BUCKET_STARTS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)
"""Distances in one direction: one by one up to 8, and then in steps of √2."""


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
