"""A model's files, in a folder or on the hub, and the sentence-transformers steps that they list.

Every key of those files is followed, known to be harmless, refused, or listed as an assumption.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from harness.model.download import ask_hub, hub_file, sha256_of
from harness.model.manifest import is_repository_name
from harness.model.tensors import Tensors
from harness.system.errors import InputError
from harness.system.outputs import check_input

_DEPTH = 3  # Deep enough for onnx/fp32/model.onnx, and no walk through a whole home folder.
MODEL_FILE = "config_sentence_transformers.json"
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_OLD_KEYS = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


def _any_value(*keys: str) -> dict[str, Any]:
    return dict.fromkeys(keys, Any)


# What each file may hold: a key has any value, one of a few, or a table of its own.
_CALL = _any_value("max_length", "padding", "pad_to_multiple_of", "return_tensors") | {
    "truncation": (True, "longest_first", "only_first"),
    "add_special_tokens": (True,),
}
_TRANSFORMER_KEYS = _any_value("max_seq_length", "do_lower_case", "unpad_inputs") | {
    "transformer_task": ("feature-extraction",),
    "module_output_name": ("token_embeddings",),
    "modality_config": {
        "text": {"method": ("forward",), "method_output_name": ("last_hidden_state",)}
    },
    "processing_kwargs": {"text": _CALL, "common": _CALL},
    "processor_kwargs": _any_value(
        "model_max_length", "truncation_side", "padding_side", "use_fast", "trust_remote_code"
    ),
    "model_kwargs": _any_value(
        "dtype", "torch_dtype", "attn_implementation", "add_pooling_layer", "trust_remote_code"
    ),
    "config_kwargs": _any_value("trust_remote_code"),
}
_ON_VECTORS = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))
_DENSE_KEYS = ("in_features", "out_features", "bias", "activation_function", "use_residual")
_POOLING_KEYS = ("word_embedding_dimension", "embedding_dimension", "include_prompt")
_MODEL_KEYS = (
    *("__version__", "model_type", "similarity_fn_name", "requirements"),
    *("prompts", "default_prompt_name", "truncate_dim"),
)


class Document:
    """One of a model's JSON files, which is empty if the model lacks it."""

    def __init__(self, source: "ModelSource", file: str, kind: Any = dict[str, Any]) -> None:
        self.file, self.place = file, f"{file} of {source.name}"
        self.content: Any = {}
        if file in source.files:
            with self.reading("it"):
                self.content = msgspec.json.decode(source.text(file), type=kind)

    def get(self, *keys: str, kind: Any = Any, default: Any = None) -> Any:
        """The value of the first key that has one. Dots in a key lead into nested tables."""
        for key in keys:
            value = self.content
            for part in key.split("."):
                value = value.get(part) if isinstance(value, dict) else None
            if value is not None:
                with self.reading(key):
                    return msgspec.convert(value, kind)
        return default

    def refuse_unknown(self, known: Mapping[str, Any], within: str = "") -> None:
        for key, value in (self.get(within[:-1]) if within else self.content).items():
            allowed = known.get(key, ())
            if value in (None, {}) or allowed is Any:
                continue
            if isinstance(allowed, dict) and isinstance(value, dict):
                self.refuse_unknown(allowed, f"{within}{key}.")
            elif isinstance(allowed, dict) or value not in allowed:
                raise InputError(
                    f"{self.place} has {within}{key} = {json.dumps(value)[:80]}, which may change "
                    "vectors and which batch-budget does not follow. If you know that it changes "
                    "none, pin a copy of the model's folder without it."
                )

    @contextmanager
    def reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(
                f"cannot read {self.place}: {part} is not as usual ({error}). "
                "Restore the model's own file."
            ) from error


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]

    def file(self, name: str) -> str:
        return str(PurePosixPath(self.path, name))


class Unsupported(InputError):
    """A step after the transformer that only an exported graph can take."""

    def __init__(self, source: "ModelSource", cause: str) -> None:
        super().__init__(
            f"{source.name} {cause}. Built in are mean, cls and last pooling, then Dense modules "
            "in safetensors, then Normalize. Put other steps in an exported graph: install "
            "'sentence-transformers<6' beside the exporter, and export with "
            "--library-name sentence_transformers."
        )


@dataclass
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

    def __post_init__(self) -> None:
        self.graphs = sorted(file for file in self.files if file.endswith(".onnx"))
        self._modules: list[_Module] = Document(self, "modules.json", list[_Module]).content
        if not self._modules and "1_Pooling/config.json" in self.files:
            self._modules = [_Module("sentence_transformers.Pooling", "1_Pooling")]
        self.model = Document(self, MODEL_FILE)
        self.config = Document(self, self.transformer_file("config.json"))
        self.tokenizer_config = Document(self, self.transformer_file("tokenizer_config.json"))

    @property
    def short_name(self) -> str:
        return Path(self.name).name if self.revision else Path(self.name).resolve().name

    def path(self, file: str) -> Path:
        if self.revision:
            return hub_file(self.name, self.revision, file)
        check_input(path := Path(self.name, file))
        return path

    def text(self, file: str) -> str:
        """Read a file's text, which is empty if the file is not there."""
        return self.path(file).read_text("utf-8-sig", "replace") if file in self.files else ""

    def pinned(self, file: str) -> dict[str, Any]:
        """A file's table in a manifest."""
        path = self.path(file)
        place = {"repository": self.name, "revision": self.revision, "file": file}
        if self.revision is None:
            place = {"file": str(path.parent.resolve() / path.name)}
        return place | {"sha256": sha256_of(path)}

    def has(self, kind: str) -> bool:
        return any(module.kind == kind for module in self._modules)

    def transformer_file(self, name: str) -> str:
        """Find one of the transformer's files, which may be in a folder such as 0_Transformer."""
        files = (module.file(name) for module in self._modules if module.kind == "Transformer")
        return next((file for file in files if file in self.files), name)

    @cached_property
    def transformer(self) -> Document:
        """The settings of the Transformer module, such as the length."""
        for family in _FAMILIES:
            found = Document(self, self.transformer_file(f"sentence_{family}_config.json"))
            if found.content:
                break
        found.content = {_OLD_KEYS.get(key, key): value for key, value in found.content.items()}
        found.refuse_unknown(_TRANSFORMER_KEYS)
        return found

    @cached_property
    def pooling(self) -> Document | None:
        """The settings of the Pooling module, if there is one."""
        for config in (self._config(each) for each in self._modules if each.kind == "Pooling"):
            modes = [key for key in config.content if key.startswith("pooling_mode")]
            config.refuse_unknown(_any_value(*_POOLING_KEYS, *modes))
            return config
        return None

    def dense_modules(self) -> list[dict[str, Any]]:
        """Pin the Dense modules. Raise `Unsupported` for other modules, or another order."""
        expected, tables = ["Transformer", "Pooling", "Dense", "Normalize"], []
        for module in self._modules:
            if module.kind == "Dropout":  # It does nothing outside training.
                continue
            if module.kind not in expected:
                raise Unsupported(self, f"has a {module.kind} module where we have none")
            del expected[: expected.index(module.kind) + (module.kind != "Dense")]
            if module.kind == "Dense":
                tables.append(self._dense(module))
            elif module.kind == "Normalize":
                Document(self, module.file("config.json")).refuse_unknown(_ON_VECTORS)
        return tables

    def assumptions(self) -> Iterator[str]:
        for module in self._modules:
            if not module.type.startswith("sentence_transformers."):
                yield f"{module.type} in modules.json is sentence-transformers' {module.kind}"
        for key in self.model.content:
            if key not in _MODEL_KEYS:
                yield f"the unknown key {key} in {MODEL_FILE} changes no vector"

    def own_code(self) -> str | None:
        """A file of the repository's in which a module is defined."""
        files = (f"{m.type.rpartition('.')[0].replace('.', '/')}.py" for m in self._modules)
        return next((file for file in files if file in self.files), None)

    def _dense(self, module: _Module) -> dict[str, Any]:
        if (weights := module.file("model.safetensors")) not in self.files:
            raise Unsupported(self, f"has a Dense module without {weights}")
        config = self._config(module)
        config.refuse_unknown(_ON_VECTORS | _any_value(*_DENSE_KEYS))
        function = config.get("activation_function", kind=str, default="torch.nn.Tanh")
        name = function.rpartition(".")[2]
        if not function.startswith("torch.") or name not in _ACTIVATIONS:
            raise Unsupported(self, f"has the activation {name} in {config.file}")
        tensors = Tensors(self.path(weights))
        tensors.read("linear.weight", config.get("out_features"), config.get("in_features"))
        if config.get("bias", kind=bool, default=True) != ("linear.bias" in tensors.shapes):
            raise InputError(
                f"{config.place} and {weights} disagree on whether there is a "
                "tensor linear.bias. Restore the model's own files."
            )
        residual = config.get("use_residual", kind=bool, default=False)
        return self.pinned(weights) | {"activation": name.lower(), "residual": residual}

    def _config(self, module: _Module) -> Document:
        if (file := module.file("config.json")) not in self.files:
            raise InputError(
                f"modules.json of {self.name} names {file}, which is missing. Copy it."
            )
        return Document(self, file)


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
    name = model.removeprefix("https://huggingface.co/").rstrip("/")
    if not is_repository_name(name):
        raise InputError(
            f"{model!r} is neither a folder nor a repository's name, such as intfloat/e5-small-v2."
        )
    at = f" at {revision}" if revision else ""
    info = ask_hub(
        lambda hub: hub.model_info(
            name, revision=revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT
        ),
        f"{name} is not a folder here, and cannot be looked up{at} on the hub",
    )
    card = info.card_data or {}
    base = card.get("base_model")
    if isinstance(base, list):
        base = base[0] if len(base) == 1 else None  # A merge of several has no one origin.
    files = frozenset(file.rfilename for file in info.siblings or ())
    return ModelSource(name, files, info.sha, base, card.get("pipeline_tag"))
