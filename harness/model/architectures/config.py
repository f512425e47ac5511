"""What every description starts from: its part of config.json, and the weights by name."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from harness.model.architectures.network import Activation, Dense, Layer, Network, Norm
from harness.model.pooling import Floats
from harness.model.tensors import Tensors
from harness.system.errors import InputError

Size = Annotated[int, Meta(ge=1, lt=1 << 31)]
Positive = Annotated[float, Meta(gt=0)]
ACTIVATIONS: Mapping[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu-tanh",
    "gelu_fast": "gelu-tanh",
    "gelu_pytorch_tanh": "gelu-tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


class Weights:
    """A base model's tensors, also where they were saved inside a model with a head."""

    def __init__(self, tensors: Tensors, prefix: str) -> None:
        self._tensors = tensors
        is_nested = any(name.startswith(f"{prefix}.") for name in tensors.shapes)
        self._prefix = f"{prefix}." if is_nested else ""
        self._unread = set(tensors.shapes)

    def tensor(self, name: str, *shape: int) -> Floats:
        name = self._prefix + name
        for new, old in _OLD_NAMES.items():
            if name.replace(new, old) in self._tensors.shapes:
                name = name.replace(new, old)
        self._unread.discard(name)
        return self._tensors.read(name, *shape)

    def dense(self, name: str, inputs: int, outputs: int, bias: bool = True) -> Dense:
        weight = self.tensor(f"{name}.weight", outputs, inputs).T
        return Dense(weight, self.tensor(f"{name}.bias", outputs) if bias else None)

    def norm(self, name: str, size: int, epsilon: float, bias: bool = True) -> Norm:
        scale = self.tensor(f"{name}.weight", size)
        return Norm(scale, self.tensor(f"{name}.bias", size) if bias else None, epsilon)

    def rms_norm(self, name: str, size: int, epsilon: float) -> Norm:
        return Norm(self.tensor(f"{name}.weight", size), None, epsilon, rms=True)

    def refuse_unread_layers(self) -> None:
        """Refuse a layer's weight that nothing has read. Heads and buffers may go unread."""
        for name in sorted(self._unread):
            if re.search(r"\blayers?\.\d+\..*\.(weight|bias)$", name):
                raise InputError(
                    f"{self._tensors.path} holds tensor {name}, for which the model's "
                    "config.json has no place. Take both files from the same model."
                )


class Config(Struct, kw_only=True):
    """An architecture's settings: config.json's keys, with the defaults of transformers."""

    PREFIX: ClassVar[str]
    """What a model with a head calls its base model."""
    WORDS: ClassVar[str]
    """The tensor that holds the tokens' embeddings."""
    SUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """Keys that change the computation, with the values that the description covers."""

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    intermediate_size: Size

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("the hidden size is no multiple of the number of heads")

    def describe(self, weights: Weights) -> Network:
        """Describe the words and the layers. An architecture adds whatever else it has."""

        def layer(number: int) -> Layer:
            found = self.layer(weights, number)
            if number == self.num_hidden_layers - 1:
                weights.refuse_unread_layers()
            return found

        words = weights.tensor(self.WORDS, self.vocab_size, self.hidden_size)
        return Network(words, self.max_position_embeddings, self.num_hidden_layers, layer)

    def layer(self, weights: Weights, number: int) -> Layer:
        raise NotImplementedError
