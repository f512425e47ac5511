"""DistilBERT: BERT under other names, with no token types."""

from typing import ClassVar

from msgspec import field

from harness.model.architectures.bert import Bert
from harness.model.architectures.config import ACTIVATIONS, Size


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
