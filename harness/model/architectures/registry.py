"""From a model's config.json and safetensors to the description of its architecture."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from harness.model.architectures.bert import Bert, DistilBert, MPNet, Roberta
from harness.model.architectures.config import Config, Weights
from harness.model.architectures.network import Network, UnknownArchitecture
from harness.model.architectures.rotary import ModernBert, Qwen3
from harness.model.tensors import Tensors
from harness.system.errors import InputError

ARCHITECTURES: Mapping[str, type[Config]] = {
    "bert": Bert,
    "camembert": Roberta,
    "distilbert": DistilBert,
    "modernbert": ModernBert,
    "mpnet": MPNet,
    "qwen3": Qwen3,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
_NEVER_SUPPORTED = ("quantization_config", "rope_scaling", "pruned_heads")


def parse_config(document: Mapping[str, Any]) -> Config:
    """Parse config.json. Raise `UnknownArchitecture` unless we compute what transformers does."""
    model_type = document.get("model_type")
    if (kind := ARCHITECTURES.get(str(model_type))) is None:
        raise UnknownArchitecture(
            f"its model_type is {json.dumps(model_type)}, and graphs are built for "
            f"{', '.join(ARCHITECTURES)}"
        )
    if isinstance(classes := document.get("auto_map"), dict) and "AutoModel" in classes:
        raise UnknownArchitecture("its config.json has an auto_map, so it runs code of its own")
    for key, values in (dict.fromkeys(_NEVER_SUPPORTED, ()) | dict(kind.SUPPORTED)).items():
        if document.get(key) not in (None, {}, *values):
            raise UnknownArchitecture(
                f"its config.json has {key} = {json.dumps(document[key])[:80]}, which our "
                f"{model_type} graphs do not compute"
            )
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise UnknownArchitecture(
            f"its config.json is not a usual {model_type}'s: {error}"
        ) from None


def read_config(path: Path) -> Config:
    try:
        text = path.read_text("utf-8-sig", "replace")
        return parse_config(msgspec.json.decode(text, type=dict[str, Any]))
    except (msgspec.DecodeError, RecursionError, UnknownArchitecture) as error:
        raise InputError(
            f"no graph can be built from {path}: {error}. "
            "Use --engine sentence-transformers, or see what `batch-budget manifest init` says."
        ) from error


def read_network(config_path: Path, weights_path: Path) -> Network:
    config = read_config(config_path)
    return config.describe(Weights(Tensors(weights_path), config.PREFIX))
