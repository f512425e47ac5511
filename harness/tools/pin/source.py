"""A model's files, in a folder or on the hub, and the sentence-transformers steps that they
list.

Every key of those files is followed, known to be harmless, refused, or listed as an assumption.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from msgspec import Struct

from harness.model.download import hub_failure, hub_file, retrying
from harness.model.manifest import DenseActivation, is_repository_name
from harness.model.tensors import Tensors
from harness.system.errors import InputError, MachineError
from harness.system.outputs import check_input

_DEPTH = 3  # Deep enough for onnx/fp32/model.onnx, and no walk through a whole home folder.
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


@dataclass(frozen=True)
class ModelSource:
    name: str
    """The repository, or the folder as typed."""
    files: frozenset[str]
    revision: str | None = None
    """None for a folder."""
    base_model: str | None = None
    """The repository that the model's card names as its origin."""
    task: str | None = None
    """The card's pipeline_tag."""

    @property
    def graphs(self) -> list[str]:
        return sorted(file for file in self.files if file.endswith(".onnx"))

    def path(self, file: str) -> Path:
        if self.revision:
            return hub_file(self.name, self.revision, file)
        check_input(path := Path(self.name, file))
        return path

    def text(self, file: str) -> str:
        """Read a file's text, which is empty if the file is not there."""
        return self.path(file).read_text("utf-8-sig", "replace") if file in self.files else ""

    def read(self, file: str, kind: Any) -> Any:
        """A JSON file as `kind`, or None for one that is not there."""
        if file not in self.files:
            return None
        try:
            return msgspec.json.decode(self.text(file), type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise self._unreadable(file, error) from error

    def convert(self, file: str, document: object, kind: Any) -> Any:
        """What was read from `file`, as `kind`."""
        try:
            return msgspec.convert(document, kind)
        except msgspec.ValidationError as error:
            raise self._unreadable(file, error) from error

    def _unreadable(self, file: str, error: Exception) -> InputError:
        return InputError(
            f"cannot read {file} of {self.name}: {error}. Restore the model's own file."
        )


def open_source(model: str, revision: str | None = None) -> ModelSource:
    """The folder of that name if there is one, or else the repository."""
    folder = Path(model)
    if model and folder.is_dir():
        if revision:
            raise InputError(f"--revision is for a repository, and {model} is a folder. Drop it.")
        found = (path for depth in range(_DEPTH) for path in folder.glob("*/" * depth + "*"))
        return ModelSource(
            model, frozenset(p.relative_to(folder).as_posix() for p in found if p.is_file())
        )
    if folder.is_file():
        raise InputError(
            f"{model} is a file. Give the model's folder, and name its graph with --onnx-file."
        )
    repository = model.removeprefix("https://huggingface.co/").rstrip("/")
    if not is_repository_name(repository):
        raise InputError(
            f"{model!r} is neither a folder nor a repository's name, such as intfloat/e5-small-v2."
        )
    return open_repository(repository, revision)


def open_repository(name: str, revision: str | None = None) -> ModelSource:
    from huggingface_hub import constants, model_info

    try:
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        info = retrying(lambda: model_info(name, revision=revision, timeout=timeout))
    except Exception as error:  # The client's network errors share no narrower base class.
        at = f" at {revision}" if revision else ""
        raise MachineError(
            f"{name} is not a folder here, and cannot be looked up{at} on the hub: "
            f"{hub_failure(error)}"
        ) from error
    card: Any = info.card_data or {}
    base = card.get("base_model")
    if isinstance(base, list):
        base = base[0] if len(base) == 1 else None  # A merge of several has no one origin.
    files = frozenset(file.rfilename for file in info.siblings or ())
    return ModelSource(name, files, info.sha, base, card.get("pipeline_tag"))


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]

    def file(self, name: str) -> str:
        return str(PurePosixPath(self.path, name))


class _TextSettings(Struct):
    max_length: int | None = None


class _Processing(Struct):
    text: _TextSettings | None = None
    common: _TextSettings | None = None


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
    """The steps that sentence-transformers takes for a model, read from the files it saves."""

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
        """Find one of the transformer's files, which may be in a folder such as 0_Transformer."""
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
        """List the Dense modules. Raise `Unsupported` for other modules, or another order."""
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
