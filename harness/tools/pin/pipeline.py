"""The steps that sentence-transformers takes for a model, read from the files that it saves.

Every key of those files is followed, known to be harmless, refused, or listed as an assumption.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from msgspec import Struct

from harness.model.manifest import DenseActivation
from harness.model.tensors import Tensors
from harness.system.errors import InputError
from harness.tools.pin.source import ModelSource

MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_OLD_KEYS = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
_ACTIVATIONS: Mapping[str, DenseActivation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "Sigmoid": "sigmoid",
    "SiLU": "silu",
}

# What each file may hold: a key has any value, one of a few, or a table of its own.
_ANY = object()
_CALL = {
    "max_length": _ANY,
    "truncation": (True, "longest_first", "only_first"),
    "add_special_tokens": (True,),
    **dict.fromkeys(("padding", "pad_to_multiple_of", "return_tensors"), _ANY),
}
_TRANSFORMER_KEYS = {
    **dict.fromkeys(("max_seq_length", "do_lower_case", "unpad_inputs"), _ANY),
    "transformer_task": ("feature-extraction",),
    "module_output_name": ("token_embeddings",),
    "modality_config": {
        "text": {"method": ("forward",), "method_output_name": ("last_hidden_state",)}
    },
    "processing_kwargs": {"text": _CALL, "common": _CALL},
    "processor_kwargs": dict.fromkeys(
        ("model_max_length", "truncation_side", "padding_side", "use_fast", "trust_remote_code"),
        _ANY,
    ),
    "model_kwargs": dict.fromkeys(
        ("dtype", "torch_dtype", "attn_implementation", "add_pooling_layer", "trust_remote_code"),
        _ANY,
    ),
    "config_kwargs": {"trust_remote_code": _ANY},
}
_ON_VECTORS = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))
_DENSE_KEYS = _ON_VECTORS | dict.fromkeys(
    ("in_features", "out_features", "bias", "activation_function", "use_residual"), _ANY
)
_POOLING_KEYS = ("word_embedding_dimension", "embedding_dimension", "include_prompt")
_MODEL_KEYS = (
    *("__version__", "model_type", "similarity_fn_name", "requirements"),
    *("prompts", "default_prompt_name", "truncate_dim"),
)


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]

    def file(self, name: str) -> str:
        return str(PurePosixPath(self.path, name))


class _Call(Struct):
    max_length: int | None = None


class _Processing(Struct):
    text: _Call | None = None
    common: _Call | None = None


class _Processor(Struct):
    model_max_length: int | None = None
    truncation_side: str | None = None


class TransformerConfig(Struct):
    max_seq_length: int | None = None
    do_lower_case: bool | None = None
    processing_kwargs: _Processing | None = None
    processor_kwargs: _Processor | None = None

    @property
    def max_length(self) -> int | None:
        calls, processor = self.processing_kwargs or _Processing(), self.processor_kwargs
        lengths = [call.max_length for call in (calls.common, calls.text) if call]
        lengths += [processor.model_max_length if processor else None, self.max_seq_length]
        return next(filter(None, lengths), None)


class ModelConfig(Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class _DenseConfig(Struct):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


@dataclass(frozen=True)
class DenseStep:
    file: str
    activation: DenseActivation
    residual: bool


class Unsupported(InputError):
    """A step after the transformer that only an exported graph can take."""

    def __init__(self, source: ModelSource, cause: str) -> None:
        super().__init__(
            f"{source.name} {cause}. Built in are mean, cls and last pooling, then Dense modules "
            "in safetensors, then Normalize. Put other steps in an exported graph: install "
            "'sentence-transformers<6' beside the exporter, and export with "
            "--library-name sentence_transformers."
        )


class Pipeline:
    def __init__(self, source: ModelSource) -> None:
        self.source = source
        lone = [_Module("sentence_transformers.Pooling", "1_Pooling")]
        self._modules: list[_Module] = source.read("modules.json", list[_Module]) or (
            lone if "1_Pooling/config.json" in source.files else []
        )
        self.model: ModelConfig = source.read(MODEL_FILE, ModelConfig) or ModelConfig()

    def has(self, kind: str) -> bool:
        return any(module.kind == kind for module in self._modules)

    def transformer_file(self, name: str) -> str:
        """Older models keep the transformer's files in a folder, such as 0_Transformer."""
        files = (module.file(name) for module in self._modules if module.kind == "Transformer")
        return next((file for file in files if file in self.source.files), name)

    @cached_property
    def transformer(self) -> tuple[str, TransformerConfig]:
        """The file that sets the length, and what it says."""
        for file in map(self.transformer_file, _TRANSFORMER_FILES):
            if document := self.source.read(file, dict[str, Any]):
                document = {_OLD_KEYS.get(key, key): value for key, value in document.items()}
                self._refuse_unknown(file, document, _TRANSFORMER_KEYS)
                return file, self.source.convert(file, document, TransformerConfig)
        return _TRANSFORMER_FILES[0], TransformerConfig()

    @cached_property
    def pooling(self) -> tuple[str, str, bool]:
        """The file, the mode (several are joined by +), and whether a prompt is pooled."""
        file, config = self._config(next(m for m in self._modules if m.kind == "Pooling"))
        modes = [key for key in config if key.startswith("pooling_mode")]
        self._refuse_unknown(file, config, dict.fromkeys([*_POOLING_KEYS, *modes], _ANY))
        flags = [key.removeprefix("pooling_mode_") for key in modes if config[key]]
        stated = config.get("pooling_mode") or flags or "mean"
        mode = "+".join(map(str, stated)) if isinstance(stated, list) else str(stated)
        return file, mode, bool(config.get("include_prompt", True))

    def dense_steps(self) -> list[DenseStep]:
        """Raises `Unsupported` unless the modules are ones that we have, in the usual order."""
        expected, steps = ["Transformer", "Pooling", "Dense", "Normalize"], []
        for module in self._modules:
            if module.kind == "Dropout":  # It does nothing outside training.
                continue
            if module.kind not in expected:
                raise Unsupported(self.source, f"has a {module.kind} module where we have none")
            del expected[: expected.index(module.kind) + (module.kind != "Dense")]
            if module.kind == "Dense":
                steps.append(self._dense_step(module))
            elif module.kind == "Normalize" and module.file("config.json") in self.source.files:
                self._refuse_unknown(*self._config(module), _ON_VECTORS)
        return steps

    def assumptions(self) -> Iterator[str]:
        for module in self._modules:
            if not module.type.startswith("sentence_transformers."):
                yield f"{module.type} in modules.json is sentence-transformers' {module.kind}"
        for key in self.source.read(MODEL_FILE, dict[str, Any]) or ():
            if key not in _MODEL_KEYS:
                yield f"the unknown key {key} in {MODEL_FILE} changes no vector"

    def own_code(self) -> str | None:
        """A file of the repository's in which a module is defined."""
        files = (f"{m.type.rpartition('.')[0].replace('.', '/')}.py" for m in self._modules)
        return next((file for file in files if file in self.source.files), None)

    def _dense_step(self, module: _Module) -> DenseStep:
        weights = module.file("model.safetensors")
        if weights not in self.source.files:
            raise Unsupported(self.source, f"has a Dense module without {weights}")
        file, document = self._config(module)
        self._refuse_unknown(file, document, _DENSE_KEYS)
        config: _DenseConfig = self.source.convert(file, document, _DenseConfig)
        name = config.activation_function.rpartition(".")[2]
        if not config.activation_function.startswith("torch.") or name not in _ACTIVATIONS:
            raise Unsupported(self.source, f"has the activation {name} in {file}")
        tensors = Tensors(self.source.path(weights))
        tensors.read("linear.weight", config.out_features, config.in_features)
        if config.bias != ("linear.bias" in tensors.shapes):
            raise InputError(
                f"{file} and {weights} of {self.source.name} disagree on whether there is a "
                "tensor linear.bias. Restore the model's own files."
            )
        return DenseStep(weights, _ACTIVATIONS[name], config.use_residual)

    def _config(self, module: _Module) -> tuple[str, dict[str, Any]]:
        file = module.file("config.json")
        if file not in self.source.files:
            raise InputError(
                f"modules.json of {self.source.name} names {file}, which is missing. Copy it."
            )
        return file, self.source.read(file, dict[str, Any])

    def _refuse_unknown(
        self, file: str, document: Mapping[str, Any], known: Mapping[str, Any], within: str = ""
    ) -> None:
        for key, value in document.items():
            allowed = known.get(key, ())
            if value in (None, {}) or allowed is _ANY:
                continue
            if isinstance(allowed, dict) and isinstance(value, dict):
                self._refuse_unknown(file, value, allowed, f"{within}{key}.")
            elif isinstance(allowed, dict) or value not in allowed:
                raise InputError(
                    f"{file} of {self.source.name} has {within}{key} = {json.dumps(value)[:80]}, "
                    "which may change vectors and which batch-budget does not follow. If you know "
                    "that it changes none, pin a copy of the model's folder without it."
                )
